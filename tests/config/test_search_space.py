import re

import pytest

from panurge.artifacts.selection import read_initial_model_settings
from panurge_models.errors import InputError
from tests.support.recipes import list_learning_rates

BASE_JOB = "name: mine\ndata: {corpus: .}\nmodel: {kind: translator, encoder: org/encoder}\n"
VARIANTS = """sweep.space:
  size:
    - {name: as-is}
    - {name: big, model: {encoder: org/big, dropout: 0.3}, train.learning_rate: 1e-5}
  model.vocabulary: [100, 200]
"""
RANDOM_SEARCH = "sweep:\n  search: random\n  space:\n    "


def test_keys_listed_under_their_section_change_together(load_job_text):
    sweep = "sweep.space.train: [{max_updates: 5, learning_rate: 1}, {max_updates: 7, learning_rate: 2}]"
    loaded = load_job_text(BASE_JOB + sweep)
    assert list_learning_rates(loaded) == [1, 2]
    assert [configuration.job.train.max_updates for configuration in loaded.configurations] == [5, 7]
    assert loaded.configurations[0].swept_values == {"train.max_updates": 5, "train.learning_rate": 1}


def test_variants_set_keys_of_any_section_and_are_displayed_by_name(load_job_text):
    configurations = load_job_text(BASE_JOB + VARIANTS).configurations
    display_values = [list(configuration.display_values.values()) for configuration in configurations]
    assert display_values == [["as-is", 100], ["as-is", 200], ["big", 100], ["big", 200]]
    assert configurations[2].job.model.encoder == "org/big"
    assert configurations[2].job.train.learning_rate == 1e-5


def test_override_replaces_one_key_of_a_variant(load_job_text):
    configuration = load_job_text(BASE_JOB + VARIANTS, "train.learning_rate=1").configurations[2]
    assert configuration.display_values["size"] == "big"
    assert configuration.job.train.learning_rate == 1
    assert configuration.job.model.dropout == 0.3


def test_null_override_removes_a_list_of_variants(load_job_text):
    assert len(load_job_text(BASE_JOB + VARIANTS, "sweep.space.size=null").configurations) == 2


def test_sampled_search_validates_each_value_but_not_each_combination(load_job_text):
    axes = [f"train.{key}: {list(range(1, 41))}" for key in ("clip_norm", "patience", "effective_batch")]
    assert len(load_job_text(BASE_JOB + RANDOM_SEARCH + "\n    ".join(axes)).configurations) == 118


def test_sampled_value_determines_the_defaults_derived_from_it(load_job_text):
    text = BASE_JOB + RANDOM_SEARCH + "train.learning_rate: {log_uniform: [1e-4, 1]}"
    job_file = load_job_text(text, "model.kind=steno").file
    configuration = job_file.build_configuration({"train.learning_rate": 0.3}, read_initial_model_settings)
    assert configuration.job.train.encoder_learning_rate == 0.01


def test_max_trials_reserves_trials_for_the_finalists_seeds(load_job_text):
    text = BASE_JOB + RANDOM_SEARCH + "model.dropout: {uniform: [0, 0.5]}"
    sweep = load_job_text(text, "sweep={seeds: [1, 2, 3], search_seeds: 1, max_trials: 20}").job.sweep
    assert sweep.compute_max_samples(stage_count=1) == 14


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("sweep.space:\n  model.dropout: {uniform: [0, 0.5]}", 5, "Set sweep.search"),
        (RANDOM_SEARCH + "model.dropout: {uniform: [0, 5]}", 7, "less than 1"),
        (RANDOM_SEARCH + "model.dropout: {uniform: [0.5, 0]}", 7, "the lower first"),
        (RANDOM_SEARCH + "model.dropout: {log_uniform: [0, 0.5]}", 7, "above 0"),
        (RANDOM_SEARCH + "model.dropout: {loguniform: [0.1, 0.5]}", 7, "A range is uniform, log_uniform or integer"),
        (RANDOM_SEARCH + "model.dropout: {uniform: [0, 0.5], log_uniform: [0.1, 0.5]}", 7, "already swept"),
        (RANDOM_SEARCH + "model.dropot: {uniform: [0, 0.5]}", 7, "Did you mean model.dropout?"),
        (RANDOM_SEARCH + "model.decoder.layers: {uniform: [2, 6]}", 7, "Make its range `integer`"),
        (RANDOM_SEARCH + "cluster.workers: {integer: [1, 2]}", 7, "cannot be swept"),
        (RANDOM_SEARCH + "model.dropout: [0, 0.1]\n  parallel: 2", 8, "no effect"),
        ("sweep: {search: optuna, space: {model.dropout: [0, 0.1]}}", 4, "learn nothing"),
        ("sweep: {search: random}", 4, "no sweep.space"),
        ("sweep: {configurations: 5}", 4, "a grid tries them all"),
        ("sweep: {finalists: 2}", 4, "no effect"),
        ("sweep: {seeds: [1], search_seeds: 1}", 4, "no more for the finalists"),
        ("sweep: {halving: 2, space: {model.dropout: [0, 0.1]}}", 4, "all 2 configurations are finalists"),
        ("sweep: {seeds: [1, 2, 3], max_trials: 2}", 4, "has 3 trials"),
        ("sweep.space:\n  variants: [{model.dropout: 0.2}]", 5, "needs a name"),
        ("sweep.space:\n  variants: {big: {model.dropout: 0.2}}", 5, "is a list"),
        ("sweep.space:\n  variants: [{name: a}, {name: a, model.dropout: 0.2}]", 5, "two items named a"),
        ("sweep.space:\n  variants: [{name: a, data.segmentation: sentence_like}]", 5, "cannot be compared"),
        ("sweep.space:\n  trian: [{max_updates: 5}]", 5, "unknown key trian"),
        ("report.references: [{name: a}]", 4, "score is wrong"),
        ("report.references: [{name: a, score: 1, metric: greedy_bleu}]", 4, "bleu or chrf"),
        ("report.references: [{name: a, score: 1, set: lab}]", 4, "no set lab"),
        ("report.references: [{name: a, score: 1, where: {model.encodr: b}}]", 4, "Did you mean model.encoder?"),
        ("train: {average_of: last}", 4, "no effect"),
        ("train: {average_checkpoints: 20}", 4, "more than training's 12 evaluations"),
    ],
)
def test_error_gives_the_file_the_line_and_the_fix(load_job_text, text, line, message):
    with pytest.raises(InputError, match=rf"job.yaml:{line}: .*{re.escape(message)}"):
        load_job_text(BASE_JOB + text)
