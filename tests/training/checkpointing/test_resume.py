"""Resuming past damaged and incomplete checkpoints, and continuing a shorter trial."""

import os

import pytest

from panurge.results.store_keys import get_checkpoint_prefix
from panurge.runner.plan_summary import format_plan_summary
from tests.support import faults
from tests.support.comparison import assert_bit_identical
from tests.support.s3 import run_proxy
from tests.support.training import train_job
from tests.support.trials import KILLED_EXIT_CODE, LocalJob

pytestmark = pytest.mark.slow


def test_resume_after_503s_and_a_kill_during_upload_uses_the_last_complete_checkpoint(
    tmp_path, corpus, s3, monkeypatch
):
    settings = {"train.max_updates": 6, "train.checkpoint_every_updates": 2}
    reference = train_job(tmp_path / "reference", corpus, settings)
    job = LocalJob(tmp_path, corpus, settings | {"storage": s3})
    rejected_paths = []

    def reject_two_uploads(method, path, _):
        if method == "PUT" and "00000002/model" in path and len(rejected_paths) < 2:
            rejected_paths.append(path)
            return 503
        return None

    with run_proxy(os.environ["AWS_ENDPOINT_URL"], reject_two_uploads) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert KILLED_EXIT_CODE in job.run(worker_setup=faults.kill_during_upload("00000004/optimizer.safetensors"))
        assert len(rejected_paths) == 2
        assert job.list_checkpoint_updates() == [2, 4]
        assert [trial.resume_update for trial in job.make_plan().trials.values()] == [2]

        job.run()
        assert_bit_identical(job.load_checkpoint().weights, reference.load_checkpoint().weights)
        assert job.list_checkpoint_updates() == [6]


@pytest.mark.parametrize("file_name", ["model.safetensors", "manifest.json"])
def test_damaged_checkpoint_is_skipped(tmp_path, corpus, file_name):
    settings = {"train.max_updates": 6, "train.eval_every_updates": 2}
    dev_scores = faults.stub_dev_scores({2: 9, 4: 1, 6: 1})
    reference = train_job(tmp_path / "reference", corpus, settings, worker_setup=dev_scores)
    job = LocalJob(tmp_path, corpus, settings)
    job.run(worker_setup=faults.combine_faults(dev_scores, faults.kill_before_update(5)))
    job.store.write(f"{get_checkpoint_prefix(job.trial_id, 4)}/{file_name}", b"corrupt")

    job.run(worker_setup=dev_scores)
    assert_bit_identical(job.load_checkpoint().weights, reference.load_checkpoint().weights)
    (incident,) = job.read_record().incidents
    assert (incident.kind, incident.update, incident.back_to) == ("damage", 4, 2)


def test_continuing_a_shorter_trial_matches_an_uninterrupted_run(tmp_path, corpus, encoder):
    settings = {
        "model.encoder": encoder(),
        "train.max_updates": 10,
        "train.warmup_updates": 2,
        "train.eval_every_updates": 3,
        "train.freeze_encoder_updates": 2,
        "train.encoder_warmup_updates": 2,
    }
    reference = train_job(tmp_path / "reference", corpus, settings)
    job = LocalJob(tmp_path, corpus, settings)
    job.run("train.max_updates=5")
    shorter_trial_id = job.trial_id
    assert "continued at 5" in format_plan_summary(job.make_plan())

    assert job.run(worker_setup=faults.kill_before_update(5)) == [0], "update 5 must not run again"
    assert job.trial_id == reference.trial_id
    assert job.read_record().continues == shorter_trial_id
    assert job.read_history() == reference.read_history()
    assert_bit_identical(job.load_checkpoint().weights, reference.load_checkpoint().weights)
    assert [trial.state for trial in job.make_plan("train.max_updates=5").trials.values()] == ["reused"]


@pytest.mark.parametrize(
    ("settings", "expected_reason"),
    [({"train.schedule": "cosine"}, "the cosine decay depends on the length"), ({}, "keep train.warmup_updates=1.")],
)
def test_plan_explains_why_a_trial_cannot_be_continued(tmp_path, corpus, settings, expected_reason):
    job = train_job(tmp_path, corpus, settings | {"train.max_updates": 10})
    longer_plan = job.make_plan("train.max_updates=20")
    assert expected_reason in format_plan_summary(longer_plan)
    assert [trial.state for trial in longer_plan.trials.values()] == ["new"]
    assert not job.make_plan("train.max_updates=20", "train.learning_rate=1").scheduler.planner.notes
