import shutil

import numpy as np
import pytest
import soundfile

from panurge.results.sentence_counts import read_lines
from panurge.training.devices import Machine
from panurge_models.errors import InputError
from tests.support import faults
from tests.support.corpora import add_clip, synthesize_speech
from tests.support.trials import LocalJob


def plan_trial_ids(job, *overrides):
    return list(job.make_plan(*overrides).trials)


def plan_trial_states(job, *overrides):
    return [trial.state for trial in job.make_plan(*overrides).trials.values()]


def copy_corpus_with_extra_clip(corpus, destination, split):
    shutil.copytree(corpus, destination)
    add_clip(destination, split, "extra", synthesize_speech(["un"], np.random.default_rng(0)))
    return destination


@pytest.mark.slow
def test_trial_id_ignores_paths_the_cluster_decoding_and_the_test_set(tmp_path, corpus, encoder):
    job = LocalJob(tmp_path, corpus, {"model.encoder": encoder()})
    overrides = [
        "name=other",
        f"storage={tmp_path}/elsewhere",
        f"data.corpus={copy_corpus_with_extra_clip(corpus, tmp_path / 'moved', 'test')}",
        f"model.encoder={shutil.copytree(encoder(), tmp_path / 'renamed')}",
        "model.encoder_layer=2",
        "model.dropout=0.1",
        "train.checkpoint_every_updates=1",
        "decode.beam_size=7",
        "cluster={workers: 2, zero_stage: 3, micro_batch_seconds: 9, kernels: reference}",
    ]
    assert plan_trial_ids(job, *overrides) == plan_trial_ids(job)


@pytest.mark.slow
def test_trial_id_changes_with_every_setting_that_affects_training(tmp_path, corpus, encoder):
    job = LocalJob(tmp_path, corpus, {"model.encoder": encoder()})
    overrides = [
        "name=baseline",
        "sweep.seeds=[2]",
        f"data.corpus={copy_corpus_with_extra_clip(corpus, tmp_path / 'other', 'dev')}",
        "data.max_seconds=0.9",
        f"model.encoder={encoder('hubert')}",
        "model.encoder_layer=1",
        "model.dropout=0",
        "model.vocabulary=22",
        "train.max_updates=5",
        "train.precision=fp16",
        "train.augment.speeds=[0.9]",
        "train.patience=never",
    ]
    trial_ids = {plan_trial_ids(job, override)[0] for override in overrides}
    assert len(trial_ids) == len(overrides)


@pytest.mark.slow
@pytest.mark.parametrize("value", ["true", "false"])
def test_trial_id_of_pantagruel_ignores_trust_remote_code(tmp_path, corpus, encoder, value):
    """The encoder's directory holds a Python file that raises if it is imported."""
    job = LocalJob(tmp_path, corpus, {"model.encoder": encoder("pantagruel")})
    assert plan_trial_ids(job, f"model.trust_remote_code={value}") == plan_trial_ids(job)


@pytest.mark.slow
def test_rerun_trains_only_what_is_new(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus, {"train.checkpoint_every_updates": 2})
    job.run(worker_setup=faults.kill_before_update(4))
    assert plan_trial_states(job) == ["resumed"]

    job.run()
    assert plan_trial_states(job, "sweep.seeds=[1, 2]") == ["reused", "new"]
    assert job.run() == []

    assert plan_trial_states(job, "decode.beam_size=3") == ["rescored"]
    assert job.run("decode.beam_size=3", worker_setup=faults.kill_before_update(1)) == [0], "rescoring makes no update"
    assert job.read_report().succeeded


@pytest.mark.slow
def test_auto_settings_keep_their_first_values_on_other_hardware(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus, {"train.precision": None, "cluster.micro_batch_seconds": None})
    job.run()
    original_plan = job.make_plan()
    bf16_plan = job.make_plan("cluster.workers=2", machines=[Machine(8, [], cpu_has_bf16=True)])
    assert bf16_plan.scheduler.planner.precision == "fp32"
    assert bf16_plan.micro_batch_seconds == original_plan.micro_batch_seconds
    assert list(bf16_plan.trials) == list(original_plan.trials)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("storage", "tones.yaml/runs", "cannot be used"),
        ("train.effective_batch", 64, "larger than the training set"),
        ("model.vocabulary", 5000, "at most"),
        ("model.encoder", "./", "needs a config.json"),
        ("model.init_from", "nothing", "model.init_from: .*nothing"),
        ("data.min_seconds", 20, "No training utterance is left"),
    ],
)
def test_job_that_cannot_run_is_rejected_with_a_line_number(tmp_path, corpus, key, value, message):
    with pytest.raises(InputError, match=rf"tones.yaml:\d+: .*{message}"):
        LocalJob(tmp_path, corpus, {key: value}).make_plan()


def test_error_raised_in_the_models_package_gets_the_line_of_its_key(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus, {"model.vocabulary": 5000})
    line_number = job.path.read_text().splitlines().index("  vocabulary: 5000") + 1
    with pytest.raises(InputError, match=f"tones.yaml:{line_number}: "):
        job.make_plan()


@pytest.mark.slow
def test_test_set_limited_by_duration_adds_a_named_score_to_the_same_trial(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus)
    job.run()
    original_trial = job.read_report().trials[0]
    override = "data.test=[{name: test}, {name: lab, min_seconds: 0.3, max_seconds: 0.8}]"
    assert plan_trial_states(job, override) == ["rescored"]

    job.run(override)
    row = job.read_report().configurations[0]
    scored_ids = read_lines(job.store, original_trial.id, row.protocol, "lab-0.3-0.8s.ids")
    test_paths = sorted(corpus.glob("audio/test*"))
    assert scored_ids == [path.stem for path in test_paths if 0.3 <= soundfile.info(path).duration <= 0.8]
    assert 0 < len(scored_ids) < len(test_paths)
    assert row.scores["test"] == original_trial.scores["test"]
    assert len({scored_set.fingerprint for scored_set in row.trials[0].sets.values()}) == 3


def test_test_set_without_an_utterance_in_its_duration_range_is_rejected(tmp_path, corpus):
    with pytest.raises(InputError, match="no utterance is left in test-from-9s"):
        LocalJob(tmp_path, corpus).make_plan("data.test=[{min_seconds: 9}]")
