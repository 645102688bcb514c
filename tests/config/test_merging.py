import pytest

from panurge.config.recipe import make_recipe
from tests.support.recipes import TRANSLATOR_JOB, list_learning_rates

GROUPED_SWEEP = """sweep.space:
  train.clip_norm: [3, 4]
  train: [{max_updates: 5, learning_rate: 1}, {learning_rate: 2}]
"""


def test_later_layer_replaces_an_equivalent_key_and_a_sweep_and_clears_with_null(tmp_path, load_job_text):
    base_text = "train: {max_updates: 9, clip_norm: 5}\nsweep: {space: {train.learning_rate: [1, 2]}}"
    (tmp_path / "base.yaml").write_text(TRANSLATOR_JOB + base_text)
    loaded = load_job_text("extends: base.yaml\ntrain: {max_epochs: 2, clip_norm: null}", "train.learning_rate=3")
    recipe = make_recipe(loaded.configurations[0], updates_per_epoch=50, precision="fp32")
    assert recipe.max_updates == 100
    assert recipe.clip_norm == 1.0
    assert list_learning_rates(loaded) == [3]


@pytest.mark.parametrize(
    ("overrides", "expected_rates"),
    [
        ([], [1, 2, 1, 2]),
        (["train.learning_rate=9"], [9] * 4),
        (["train.learning_rate=9", "train.max_epochs=1"], [9] * 2),
        (["sweep.space.train.learning_rate=[7, 8]", "train.max_updates=9"], [7, 8] * 2),
        (["sweep.space.train=null"], [2e-4] * 2),
        (["sweep=null"], [2e-4]),
    ],
)
def test_override_replaces_keys_that_are_swept_together(load_job_text, overrides, expected_rates):
    assert list_learning_rates(load_job_text(TRANSLATOR_JOB + GROUPED_SWEEP, *overrides)) == expected_rates
