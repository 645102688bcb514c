import pytest

from panurge.config.recipe import make_recipe
from tests.support.recipes import STENO_JOB


@pytest.fixture
def make_steno_recipe(load_job_text):
    def load_recipe(text):
        (configuration,) = load_job_text(STENO_JOB + text).configurations
        return make_recipe(configuration, updates_per_epoch=50, precision="fp32")

    return load_recipe


def test_steno_defaults_to_the_recipe_of_its_model_card(make_steno_recipe):
    recipe = make_steno_recipe("train: {learning_rate: 6e-4}")
    assert recipe.encoder_learning_rate == pytest.approx(2e-5)
    assert recipe.augment.spec_augment.is_enabled
    assert recipe.freeze_encoder_updates == 2000
    assert recipe.tune_encoder_layers == 2
    assert recipe.select_by == "wer"


def test_key_in_epochs_replaces_a_kinds_default_in_updates(make_steno_recipe):
    assert make_steno_recipe("train: {freeze_encoder_epochs: 2}").freeze_encoder_updates == 100


def test_time_mask_replaces_stenos_default_spec_augment(make_steno_recipe):
    assert not make_steno_recipe("train.augment.time_mask: 0.1").augment.spec_augment.is_enabled


def test_steno_without_spec_augment_has_no_masks(make_steno_recipe):
    augment = make_steno_recipe("train.augment.spec_augment: {time_masks: 0, frequency_masks: 0}").augment
    assert not augment.spec_augment.is_enabled
    assert augment.time_mask == 0
    assert augment.frequency_mask == 0
