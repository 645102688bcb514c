import pytest

from panurge.training.dataloading.cache_policy import select_cached_stages
from tests.support.encoders import load_test_encoder
from tests.support.recipes import make_test_recipe

pytestmark = pytest.mark.slow  # it imports and builds five families of encoders

TWO_SPEEDS = {"augment": {"speeds": [0.9, 1.1]}}
UNMASKED = {"augment": {"time_mask": 0.0}}
SPEC_AUGMENT = {"augment": {"spec_augment": {"time_masks": 2}}}


@pytest.mark.parametrize(
    ("family", "is_frozen", "train_settings", "expected_train_stage", "expected_dev_stage"),
    [
        ("wav2vec2", True, {}, "encoder", "encoder"),
        ("wav2vec2", True, SPEC_AUGMENT, "convolutions", "encoder"),
        ("gemma", True, SPEC_AUGMENT, None, "encoder"),
        ("wav2vec2", False, {}, "convolutions", "convolutions"),
        ("wav2vec2", False, {"freeze_convolutions": False}, None, None),
        ("whisper", False, {}, None, None),
        ("wav2vec2", False, {"tune_encoder_layers": 1}, "convolutions", "lower layers"),
        ("wav2vec2", False, {"tune_encoder_layers": 2} | UNMASKED, "convolutions", "convolutions"),
        ("pantagruel", False, {"tune_encoder_layers": 1} | UNMASKED, "lower layers", "lower layers"),
        ("wavlm", False, {"tune_encoder_layers": 1} | UNMASKED, "convolutions", "convolutions"),
        ("gemma", False, {"tune_encoder_layers": 1} | UNMASKED, "lower layers", "lower layers"),
        ("gemma", False, {"tune_encoder_layers": 1} | SPEC_AUGMENT, None, "lower layers"),
        ("wav2vec2", False, {"max_updates": 19}, None, "convolutions"),
        ("wav2vec2", True, TWO_SPEEDS, None, "encoder"),
    ],
)
def test_cached_stage_precedes_all_masks_and_is_read_at_least_once(
    encoder, family, is_frozen, train_settings, expected_train_stage, expected_dev_stage
):
    settings = make_test_recipe(**{"max_updates": 20, "freeze_encoder_updates": 10} | train_settings)
    stages = select_cached_stages(settings, load_test_encoder(encoder(family)).spec, is_frozen, epochs_per_update=0.1)
    assert next(iter(stages["train"]), None) == expected_train_stage
    assert next(iter(stages["dev"]), None) == expected_dev_stage
