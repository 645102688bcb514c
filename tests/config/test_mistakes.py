"""All of a job file's mistakes are reported at once, and none that only follows from another."""

import pickle

import pytest

from panurge.artifacts.selection import read_initial_model_settings
from panurge.config.label_loading import load_label_job
from panurge.config.loading import load_job
from panurge.config.mistakes import JobFileError

VALID_JOB = "name: mine\ndata.corpus: .\nmodel.kind: translator\nmodel.encoder: org/encoder\n"


@pytest.fixture
def get_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_invalid_job(text, *overrides):
        path = tmp_path / "job.yaml"
        path.write_text(text)
        with pytest.raises(JobFileError) as raised:
            load_job(path.relative_to(tmp_path), overrides).resolve(read_initial_model_settings)
        return raised.value

    return load_invalid_job


def assert_lines_start_with(error, expected_starts):
    lines = str(error).splitlines()
    assert len(lines) == len(expected_starts), lines
    for line, expected_start in zip(lines, expected_starts, strict=True):
        assert line.startswith(expected_start)


def test_every_kind_of_mistake_is_listed_by_file_and_line(tmp_path, get_error):
    (tmp_path / "base.yaml").write_text(VALID_JOB + "cluster.zero_stage: 4")
    text = """extends: base.yaml
train.hold_updates: 5
train.clip_nrom: 2
train.learning_rate: fast
model.dropout: 7
data.dev: nowhere
decode.alpha: 0.5
sweep.finalists: 2
sweep.parallel: 2
train.patience: 3
train.patience: 4
train.average_checkpoints: 20
"""
    assert_lines_start_with(
        get_error(text, "train.adam_eps=-1"),
        [
            "base.yaml:5: cluster.zero_stage must be",
            "job.yaml:2: train.hold_updates has no effect",
            "job.yaml:3: unknown key train.clip_nrom",
            "job.yaml:4: train.learning_rate must be",
            "job.yaml:5: model.dropout must be",
            "job.yaml:6: data.dev names",
            "job.yaml:7: decode.alpha has no effect",
            "job.yaml:8: sweep.finalists has no effect",
            "job.yaml:9: sweep.parallel has no effect",
            "job.yaml:11: train.patience is already set",
            "job.yaml:12: train.average_checkpoints is more than",
            "the override train.adam_eps=-1: train.adam_eps must be",
        ],
    )


def test_mistakes_in_axes_and_stages_are_listed_once_each(get_error):
    text = """sweep.space:
  model.dropout: [0.1, 7, 8]
  train.clip_nrom: [1, 2]
  train.weight_decay: [0, 0.1]
stages:
  first: {train: {patience: x}}
  second: {cluster: {workers: 2}}
"""
    assert_lines_start_with(
        get_error(VALID_JOB + text),
        [
            "job.yaml:6: model.dropout must be less than 1, not 7",
            "job.yaml:6: model.dropout must be less than 1, not 8",
            "job.yaml:7: unknown key train.clip_nrom",
            "job.yaml:10: train.patience must be",
            "job.yaml:11: a stage cannot change cluster.workers",
        ],
    )


def test_missing_keys_do_not_hide_other_mistakes(get_error):
    assert_lines_start_with(
        get_error("model.kind: translator\ntrain.hold_updates: 5"),
        [
            "job.yaml:1: name is missing",
            "job.yaml:1: data.corpus is missing",
            "job.yaml:1: model.encoder is missing",
            "job.yaml:2: train.hold_updates has no effect",
        ],
    )


@pytest.mark.parametrize(
    ("text", "expected_start"),
    [
        ("train.shedule: three_stage\ntrain.hold_updates: 5", "unknown key train.shedule"),
        ("train.schedule: three-stage\ntrain.hold_updates: 5", "train.schedule must be"),
        ("sweep.space.train.schedule: three_stage\ntrain.hold_updates: 5", "under sweep.space"),
        ("train.max_updates: many\ntrain.warmup_updates: 20000\ntrain.schedule: cosine", "train.max_updates must be"),
        ("train.max_updates: 1\ntrain.max_epochs: 2", "train.max_updates and train.max_epochs"),
        ("sweep.search: randm\nsweep.configurations: 2\nsweep.space.model.dropout.uniform: [0, 0.5]", "sweep.search"),
        ("sweep.space.model.dropot: [0, 0.5]\nsweep.search: random", "unknown key model.dropot"),
        ("sweep.space: nowhere.yaml\nsweep.search: random\ntrain.hold_updates: 5", "sweep.space names"),
        ("sweep.space.model.dropout.uniform: [-5, 0.5]\nsweep.search: random", "model.dropout must be"),
        ("sweep.seeds: [1, 1]\nsweep.search_seeds: 1", "sweep.seeds"),
        ("data.max_seconds: long\ndata.min_seconds: 40", "data.max_seconds must be"),
        ("storage: gs://bucket\nmodel.init_from: other", "The storage gs://bucket"),
    ],
)
def test_a_mistake_is_not_followed_by_its_consequences(get_error, text, expected_start):
    assert_lines_start_with(get_error(VALID_JOB + text), [f"job.yaml:5: {expected_start}"])


@pytest.mark.parametrize(
    ("text", "expected_start"),
    [
        ("model.knd: steno\nmodel.encoder: org/a\nmodel.units: gemma\ntrain.select_by: wer", "unknown key model.knd"),
        ("model.kind: stenno\nmodel.encoder: org/a\ndecode.lm: .\ntrain.select_by: wer", "model.kind must be"),
        ("model.encoder: ./nowhere\nmodel.kind: steno", "model.encoder names"),
        ("model.init_from: nowhere\ntrain.select_by: wer", "model.init_from"),
        ("model.init_form: other", "unknown key model.init_form"),
        ("train.learning_rate: -1\nmodel: {kind: steno, encoder: org/a}", "train.learning_rate must be"),
        ("extends: nowhere.yaml\ntrain.hold_updates: 5", "extends names"),
    ],
)
def test_an_invalid_model_is_reported_once(get_error, text, expected_start):
    assert_lines_start_with(get_error(f"name: mine\ndata.corpus: .\n{text}"), [f"job.yaml:3: {expected_start}"])


def test_conflict_with_a_default_is_reported_in_the_section_that_causes_it(get_error):
    text = "name: mine\nmodel: {kind: translator, encoder: log-mel}\ndata: {corpus: ., max_seconds: 0.05}"
    assert_lines_start_with(get_error(text), ["job.yaml:3: data.min_seconds: it must be less than data.max_seconds"])


def test_a_labelling_job_lists_all_of_its_mistakes(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("name: a\nlabel:\n  recordings: nowhere\n  heldout: []\n  teachers: [org/a, org/b]\n  max_cer: 2")
    with pytest.raises(JobFileError) as raised:
        load_label_job(path)
    expected_starts = ["3: label.recordings names", "4: a labelling job has no key", "6: label.max_cer must be"]
    assert_lines_start_with(raised.value, [f"{path}:{start}" for start in expected_starts])


def test_error_survives_pickling(get_error):
    error = get_error(VALID_JOB + "train.patience: x\ntrain.lr: 1")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
