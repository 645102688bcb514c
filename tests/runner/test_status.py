from datetime import UTC, datetime, timedelta

import pytest

from panurge.artifacts.selection import read_initial_model_settings
from panurge.config.label_loading import load_label_job
from panurge.config.loading import load_job
from panurge.results.leases import Driver, read_driver
from panurge.results.records import read_trial, write_trial
from panurge.results.store_keys import get_job_key, get_trial_key
from panurge.runner.registration import record_job, register_trials
from panurge.runner.status import format_job_statuses, read_job_statuses
from panurge.runner.submission import receive_request, record_deadline_reached, submit_job
from panurge.storage import open_store
from tests.support.jobs_api import RecordingJobsApi
from tests.support.trials import LocalJob


def read_state_and_note(api):
    (status,) = read_job_statuses(api, None)
    return status["state"], status["note"]


@pytest.fixture
def labelling_api(tmp_path):
    """The API of a cluster that runs a labelling job with a deadline."""
    path = tmp_path / "label.yaml"
    path.write_text("name: talks\nstorage: runs\nlabel: {recordings: ., held_out: [], teachers: [org/a, org/b]}")
    api = RecordingJobsApi()
    submit_job(load_label_job(path), api, datetime.now(UTC) + timedelta(hours=1))
    return api


def test_status_has_its_public_json_fields_and_renders_as_a_table(labelling_api):
    statuses = read_job_statuses(labelling_api, None)
    assert set(statuses[0]) == {"id", "name", "state", "submitted", "metadata", "exit_status", "note", "trials"}
    assert "talks" in format_job_statuses(statuses, with_trials=True)


def test_head_node_acknowledges_a_labelling_request(labelling_api):
    request = receive_request(*labelling_api.drive_arguments)
    assert request.job.job.label.teachers == ["org/a", "org/b"]
    assert read_driver(open_store(request.job.job.storage), request.driver_id) is None


def test_labelling_job_is_stopped_only_if_it_recorded_the_deadline(labelling_api):
    labelling_api.end_submission("done", 0)
    assert read_state_and_note(labelling_api) == ("done", "")
    record_deadline_reached(receive_request(*labelling_api.drive_arguments))
    assert read_state_and_note(labelling_api) == ("stopped", "the --until deadline was reached")


@pytest.mark.parametrize(("exit_status", "expected"), [(2, "label.yaml:3: wrong"), (127, "has no `python`")])
def test_failed_job_has_its_cause_as_the_note(labelling_api, exit_status, expected):
    labelling_api.log = "Starting\nlabel.yaml:3: wrong\n"
    labelling_api.end_submission("failed", exit_status)
    state, note = read_state_and_note(labelling_api)
    assert state == "failed"
    assert expected in note


@pytest.mark.slow
def test_training_job_is_checking_then_running_or_waiting(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus)
    api = RecordingJobsApi()
    submit_job(load_job(job.path).resolve(read_initial_model_settings), api, None)
    assert read_state_and_note(api) == ("checking", "")

    plan = job.make_plan()
    driver = Driver(job.store, job.name, api.submission.metadata["driver"])
    driver.write_heartbeat(trials=list(plan.trials))
    register_trials(plan, driver.id)
    record_job(plan)
    assert read_state_and_note(api) == ("running", "")

    trial = read_trial(job.store, job.trial_id)
    write_trial(job.store, trial.model_copy(update={"activity": "queued for 1 GPU", "is_waiting": True}))
    assert read_state_and_note(api) == ("waiting", "queued for 1 GPU")


@pytest.mark.slow
def test_damaged_record_is_named_and_does_not_block_the_status(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus, {"sweep.seeds": [1, 2]})
    api = RecordingJobsApi()
    submit_job(load_job(job.path).resolve(read_initial_model_settings), api, None)
    api.end_submission("done", 0)
    plan = job.make_plan()
    register_trials(plan, "driver")
    record_job(plan)
    damaged_id, intact_id = plan.trials

    job.store.write(get_trial_key(damaged_id), b'{"id": ')
    (status,) = read_job_statuses(api, None)
    assert [trial.id for trial in status["trials"]] == [intact_id]
    assert get_trial_key(damaged_id) in status["note"]

    job.store.write(get_job_key(job.name), b'{"name": ')
    (status,) = read_job_statuses(api, None)
    assert get_job_key(job.name) in status["note"]
