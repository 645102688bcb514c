"""Stops, restarts and concurrent drivers."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from panurge.results.records import get_last_checkpoint_update
from panurge.results.store_keys import get_traceback_key
from panurge.storage.cache_eviction import make_capacity_error
from panurge.training import retry
from tests.support import faults
from tests.support.comparison import assert_bit_identical, compute_max_difference
from tests.support.trials import KILLED_EXIT_CODE, LocalJob

pytestmark = pytest.mark.slow


@pytest.fixture
def no_retry_delay(monkeypatch):
    monkeypatch.setattr(retry, "_POLL_SECONDS", 0)


def raise_in_first_attempt(marker_path, message):
    if not marker_path.exists():
        marker_path.touch()
        faults.raise_at_update(1, RuntimeError(message))()


def test_stop_saves_the_current_update(tmp_path, corpus, resumable_settings, reference_checkpoint):
    job = LocalJob(tmp_path, corpus, resumable_settings)
    job.run(worker_count=2, retry_failures=True, worker_setup=faults.request_stop_at_update(3))
    record = job.read_record()
    assert record.status == "stopped"
    assert record.error is None
    assert job.list_checkpoint_updates() == [3]

    job.run(worker_count=2)
    assert_bit_identical(job.load_checkpoint().weights, reference_checkpoint.weights)


def test_permanent_failure_is_not_retried(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus)
    exit_codes = job.run(worker_count=2, retry_failures=True, worker_setup=faults.raise_at_update(2, KeyError("a bug")))
    assert len(exit_codes) == 2
    record = job.read_record()
    assert record.status == "failed"
    assert record.error == "KeyError: 'a bug'"
    assert job.store.read(get_traceback_key(job.trial_id))


def test_restart_records_the_error_text_and_traceback(tmp_path, corpus, no_retry_delay):
    job = LocalJob(tmp_path, corpus)
    message = "gloo: Connection reset by peer"
    job.run(retry_failures=True, worker_setup=partial(raise_in_first_attempt, tmp_path / "raised", message))
    record = job.read_record()
    assert record.status == "finished"
    (incident,) = record.incidents
    assert incident.cause.endswith(message)
    assert job.store.read(get_traceback_key(job.trial_id))


@pytest.mark.parametrize(
    "error", [make_capacity_error("it is full"), MemoryError(), RuntimeError("CUDA error: uncorrectable ECC")]
)
def test_trial_moves_off_a_node_that_keeps_failing(tmp_path, corpus, error, no_retry_delay):
    error.node_id = "node-id"
    job = LocalJob(tmp_path, corpus)
    job.run(retry_failures=True, worker_setup=faults.raise_at_update(1, error))
    record = job.read_record()
    assert record.status == "finished"
    assert record.micro_batch_seconds == 1.5
    assert "moved to another node" in record.incidents[-1].cause


def test_trial_fails_after_six_attempts_without_a_checkpoint(tmp_path, corpus, no_retry_delay):
    job = LocalJob(tmp_path, corpus)
    assert job.run(retry_failures=True, worker_setup=faults.kill_before_update(1)) == [KILLED_EXIT_CODE] * 6
    record = job.read_record()
    assert record.status == "failed"
    assert "6 consecutive attempts" in record.error


@pytest.mark.parametrize(("disk", "expected_advice"), [("node", "PANURGE_CACHE"), ("store", "panurge gc")])
def test_full_disk_fails_once_with_advice_and_loses_no_checkpoint(
    tmp_path, corpus, resumable_settings, reference_checkpoint, disk, expected_advice
):
    job = LocalJob(tmp_path, corpus, resumable_settings | {"train.checkpoint_every_updates": 2})
    exit_codes = job.run(worker_count=2, retry_failures=True, worker_setup=faults.fill_disk_at_update(3, disk))
    assert len(exit_codes) == 2
    assert expected_advice in job.read_record().error
    assert get_last_checkpoint_update(job.store, job.trial_id) == 2

    job.run(worker_count=2)
    assert_bit_identical(job.load_checkpoint().weights, reference_checkpoint.weights)


def test_out_of_memory_halves_the_micro_batch_and_loses_no_utterance(tmp_path, corpus, no_retry_delay):
    settings = {
        "train.max_updates": 6,
        "train.checkpoint_every_updates": 2,
        "train.adam_eps": 1e-3,
        "model.dropout": 0.0,
        "cluster.micro_batch_seconds": 3,
    }
    expected_log = tmp_path / "expected.log"
    reference = LocalJob(tmp_path / "reference", corpus, settings)
    reference.run(worker_setup=faults.exhaust_memory_after_update(99, 0, expected_log))
    actual_log = tmp_path / "actual.log"
    job = LocalJob(tmp_path, corpus, settings)
    job.run(worker_count=2, retry_failures=True, worker_setup=faults.exhaust_memory_after_update(2, 2, actual_log))

    assert job.read_record().status == "finished"
    (incident,) = job.read_report().trials[0].interventions
    assert incident.kind == "memory"
    assert incident.micro_batch_seconds == 1.5
    assert set(actual_log.read_text().splitlines()) == set(expected_log.read_text().splitlines())
    assert compute_max_difference(job.load_checkpoint().weights, reference.load_checkpoint().weights) < 1e-5


def test_persistent_out_of_memory_fails_the_trial_and_the_next_run_starts_at_full_size(
    tmp_path, corpus, no_retry_delay
):
    job = LocalJob(tmp_path, corpus)
    job.run(retry_failures=True, worker_setup=faults.exhaust_memory_after_update(0, 0, tmp_path / "utterances.log"))
    record = job.read_record()
    assert record.status == "failed"
    assert "cluster.activation_checkpointing" in record.error

    job.run()
    record = job.read_record()
    assert record.status == "finished"
    assert record.micro_batch_seconds == 1.5


def test_two_drivers_of_one_job_train_each_trial_once(tmp_path, corpus, resumable_settings, reference_checkpoint, s3):
    settings = resumable_settings | {"storage": s3, "sweep.seeds": [1, 2], "train.checkpoint_every_updates": 1}
    job = LocalJob(tmp_path, corpus, settings)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(job.run, worker_count=2) for _ in range(2)]
    assert [exit_code for run in runs for exit_code in run.result()] == [0] * 4
    assert job.read_report().succeeded
    assert_bit_identical(job.load_checkpoint().weights, reference_checkpoint.weights)


def test_worker_writes_nothing_after_losing_its_lease(tmp_path, corpus, resumable_settings):
    job = LocalJob(tmp_path, corpus, resumable_settings | {"train.checkpoint_every_updates": 2})
    with pytest.raises(AssertionError, match="a worker failed"):
        job.run(worker_setup=faults.take_over_lease_at_update(3))
    assert job.list_checkpoint_updates() == [2]
    assert job.read_record().updates < 3


def test_store_outage_between_checkpoints_does_not_fail_the_trial(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus)
    job.run(worker_setup=faults.fail_store_writes_at_update(2))
    assert job.read_report().succeeded
