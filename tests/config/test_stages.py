import re

import pytest

from panurge.config.recipe import make_recipe
from panurge_models.errors import InputError
from tests.support.recipes import STENO_JOB

TWO_STAGE_JOB = f"""{STENO_JOB}train: {{max_updates: 9000}}
stages:
  first: {{}}
  second: {{train: {{max_epochs: 90, clip_norm: 3}}}}
"""


def make_stage_recipes(configuration):
    return [make_recipe(stage, updates_per_epoch=50, precision="fp32") for stage in configuration.chain]


def test_stage_inherits_earlier_stages_and_an_extending_file_appends_its_own(tmp_path, load_job_text):
    (tmp_path / "base.yaml").write_text(TWO_STAGE_JOB)
    text = "extends: base.yaml\nstages:\n  third: {train: {clip_norm: null}, model: {reader: {layers: 10}}}"
    (configuration,) = load_job_text(text).configurations
    recipes = make_stage_recipes(configuration)
    assert [stage.stage for stage in configuration.chain] == ["first", "second", "third"]
    assert [recipe.max_updates for recipe in recipes] == [9000, 4500, 4500]
    assert [recipe.clip_norm for recipe in recipes] == [1, 3, 1]
    assert [stage.job.model.reader.layers for stage in configuration.chain] == [6, 6, 10]


@pytest.mark.parametrize(
    ("override", "expected_updates"),
    [
        ("train.max_updates=5", [[5, 5]]),
        ("stages.second.train.max_updates=7", [[9000, 7]]),
        ("stages.second=null", [[9000]]),
        ("stages=null", [[9000]]),
        ("stages.more={}", [[9000, 4500, 4500]]),
        ("sweep.space.train.max_updates=[5, 6]", [[5, 5], [6, 6]]),
        ("sweep.space.stages.second.train.max_epochs=[1, 2]", [[9000, 50], [9000, 100]]),
    ],
)
def test_override_applies_to_every_stage_or_to_the_one_that_it_names(load_job_text, override, expected_updates):
    configurations = load_job_text(TWO_STAGE_JOB, override).configurations
    updates = [[recipe.max_updates for recipe in make_stage_recipes(configuration)] for configuration in configurations]
    assert updates == expected_updates


def test_override_of_an_unknown_stage_is_rejected(load_job_text):
    with pytest.raises(InputError, match=r"no stage named secnd.* first, second"):
        load_job_text(TWO_STAGE_JOB, "stages.secnd.train.clip_norm=2")


def test_adding_training_data_in_a_stage_keeps_the_dev_corpus(tmp_path, load_job_text):
    (tmp_path / "more").mkdir()
    loaded = load_job_text(STENO_JOB + "stages:\n  a: {}\n  b: {data: {corpus: [more, .]}}")
    (last_stage,) = loaded.configurations
    assert last_stage.job.data.dev == str(tmp_path)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("stages: [a, b]", 6, "takes names"),
        ("stages:\n  a:", 7, "write {}"),
        ("stages:\n  a: {train: {max_update: 1}}", 7, "Did you mean train.max_updates?"),
        ("stages:\n  a: {train: {max_updates: x}}", 7, "must be a whole number"),
        ("stages:\n  a: {train: {max_updates: 1, max_epochs: 1}}", 7, "set the same quantity"),
        ("stages:\n  a: {}\n  b: {model: {reader: {width: 24}}}", 8, "cannot change model.reader.width"),
        ("stages:\n  a: {}\n  b: {model: {reader: {layers: 5}}}", 8, "can only grow"),
        ("stages:\n  a: {cluster: {workers: 2}}", 7, "cannot change cluster.workers"),
        ("stages:\n  a: {}\n  b: {train: {hold_updates: 2}}", 8, "has no effect"),
        ("train: {clip_norm: 2}\nstages:\n  a: {train: {clip_norm: 3}}", 6, "the first stage sets it"),
        ("  decoder: {layers: 2}", 6, "a steno model has no model.decoder"),
        ("  reader: {heads: 5}", 6, "does not divide"),
        ("  vocabulary: 30001", 6, "30000"),
        ("  units: characters\n  vocabulary: 30", 7, "has no effect"),
        ("train: {label_smoothing: 0.1}", 6, "has no effect"),
        ("train: {select_by: bleu}", 6, "ranked by wer or cer"),
        ("train: {learning_rate: fast}", 6, "must be a number"),
        ("train: {learning_rate: -1}", 6, "train.learning_rate must be"),
        ("train: {max_updates: 100, tune_encoder_layers: 3}", 6, "still frozen"),
        ("train: {augment: {time_mask: 0.1, spec_augment: {time_masks: 2}}}", 6, "has no effect"),
        ("decode: {beam_size: 8}", 6, "greedily"),
        ("decode: {alpha: 0.5}", 6, "no decode.lm"),
        ("data.test: [{path: ., frist: 2}]", 6, "frist is wrong"),
        ("data.test: {path: .}", 6, "takes a directory or a list"),
        ("data.test: [nowhere]", 6, "not a directory"),
        ("sweep.space: {model.kind: [steno, translator]}", 1, "translation and transcription"),
    ],
)
def test_error_gives_the_file_the_line_and_the_fix(load_job_text, text, line, message):
    with pytest.raises(InputError, match=rf"job.yaml:{line}: .*{re.escape(message)}"):
        load_job_text(STENO_JOB + text)
