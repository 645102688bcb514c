import itertools
import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from panurge.cli.main import app
from panurge.cluster.connection import Cluster
from panurge.runner import cost_estimate
from panurge.runner.cost_estimate import estimate_cost
from panurge.training.profiling import step_timing
from panurge.training.profiling.step_timing import PhaseTiming
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.errors import InputError
from tests.support import faults
from tests.support.corpora import write_tsv_corpus
from tests.support.steno import make_steno_job
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

LOCAL_CLUSTER = Cluster([], is_embedded=True)


@pytest.fixture
def without_trial_overhead(monkeypatch):
    monkeypatch.setattr(cost_estimate, "_TRIAL_OVERHEAD_SECONDS", 0)


def make_cluster_with_timings(*timings):
    cluster = Cluster([], is_embedded=True)
    cluster.call_on_worker = lambda *arguments: list(timings)
    return cluster


@pytest.mark.usefixtures("without_trial_overhead")
def test_estimate_is_near_the_measured_training_time(tmp_path, corpus, encoder):
    job = LocalJob(tmp_path, corpus, {"model.encoder": encoder(), "train.max_updates": 30})
    estimated_seconds = 3600 * estimate_cost(job.make_plan(), LOCAL_CLUSTER).worker_hours
    job.run()
    assert 1 / 4 < estimated_seconds / job.read_record().pace.seconds["compute"] < 4
    assert estimate_cost(job.make_plan(), LOCAL_CLUSTER) is None, "nothing is left to train"


@pytest.mark.usefixtures("without_trial_overhead")
def test_stall_in_one_measurement_does_not_change_the_estimate(tmp_path, corpus, monkeypatch):
    settings = {"train.max_updates": 1000, "train.effective_batch": 2, "cluster.micro_batch_seconds": 6}
    plan = LocalJob(tmp_path, corpus, settings).make_plan()

    def estimate_with_stall(stalled_reading):
        """Return the hours and the number of clock readings. Each reading takes 1 ms, but the stalled one 1 s."""
        clock = itertools.accumulate(1 if reading == stalled_reading else 0.001 for reading in itertools.count())
        monkeypatch.setattr(step_timing, "time", SimpleNamespace(perf_counter=clock.__next__))
        hours = estimate_cost(plan, LOCAL_CLUSTER).worker_hours
        return hours, round(next(clock) * 1000)

    expected_hours, reading_count = estimate_with_stall(None)
    assert expected_hours > 0
    assert reading_count >= 10
    for stalled_reading in range(1, reading_count, 2):
        hours, _ = estimate_with_stall(stalled_reading)
        assert hours == pytest.approx(expected_hours), stalled_reading


def test_estimate_counts_the_remaining_updates_and_shared_caching_once(tmp_path, encoder):
    settings = {
        "model.encoder": encoder(),
        "train.max_updates": None,
        "train.max_epochs": 4,
        "train.freeze_encoder_epochs": 1,
        "train.checkpoint_every_epochs": 1,
    }
    job = LocalJob(tmp_path, write_tsv_corpus(tmp_path / "tones", 16, 2, 2), settings)
    job.run(worker_setup=faults.kill_before_update(5))
    plan = job.make_plan("sweep.seeds=[1, 2]", "report.gpu_hour_price=3")
    assert [trial.resume_update for trial in plan.trials.values()] == [4, 0], "the first resumes after two epochs"

    # For each second of audio: 7 s to cache it, 10 s to train with the encoder frozen, 100 s with it unfrozen.
    cluster = make_cluster_with_timings(PhaseTiming("H100", "encoder", 7, 10, 0), PhaseTiming("H100", None, 0, 100, 0))
    epoch_audio_seconds = plan.dataset.splits["train"].samples.sum() / SAMPLE_RATE
    caching_seconds = 7 * epoch_audio_seconds
    resumed_trial_seconds = 2 * 100 * epoch_audio_seconds
    new_trial_seconds = (10 + 3 * 100) * epoch_audio_seconds
    overhead_seconds = 2 * cost_estimate._TRIAL_OVERHEAD_SECONDS
    expected_hours = (caching_seconds + resumed_trial_seconds + new_trial_seconds + overhead_seconds) / 3600

    estimate = estimate_cost(plan, cluster)
    assert estimate.worker_hours == pytest.approx(expected_hours)
    assert estimate.cost == pytest.approx(3 * expected_hours)
    assert estimate.hours == pytest.approx(new_trial_seconds / 3600, rel=0.1), "the trials run in parallel"
    assert estimate_cost(job.make_plan("sweep.max_gpu_hours=0.01"), cluster).worker_hours <= 0.01


@pytest.mark.usefixtures("without_trial_overhead")
def test_estimate_covers_all_rounds_of_a_search_less_what_halving_saves(tmp_path, corpus):
    settings = {
        "train.max_updates": 90,
        "train.eval_every_updates": 10,
        "sweep.search": "optuna",
        "sweep.configurations": 9,
        "sweep.space": {"train.clip_norm": {"uniform": [1, 2]}},
    }
    job = LocalJob(tmp_path, corpus, settings)
    cluster = make_cluster_with_timings(PhaseTiming("H100", None, 0, 0, 40))  # 40 s an update is an hour a trial
    plan = job.make_plan()
    assert len(plan.trials) < 9
    assert estimate_cost(plan, cluster).worker_hours == pytest.approx(9)
    halving_plan = job.make_plan("sweep.search=random", "sweep.halving=3")
    assert 3 < estimate_cost(halving_plan, cluster).worker_hours < 6


def test_a_failed_kernel_check_is_an_error_and_not_a_missing_estimate(tmp_path, corpus, monkeypatch):
    def fail_kernel_check(*arguments):
        raise InputError("The fast kernels give wrong results")

    monkeypatch.setattr(cost_estimate, "time_phases", fail_kernel_check)
    with pytest.raises(InputError, match="fast kernels") as raised:
        estimate_cost(LocalJob(tmp_path, corpus).make_plan(), LOCAL_CLUSTER)
    assert not isinstance(raised.value, cost_estimate.EstimateUnavailableError)


def test_stages_and_masked_inputs_are_timed(tmp_path, corpus, encoder):
    settings = {"model.encoder": encoder("gemma"), "train.freeze_encoder_updates": 2, "stages": {"one": {}, "two": {}}}
    plan = make_steno_job(tmp_path, corpus, settings).make_plan()
    assert estimate_cost(plan, LOCAL_CLUSTER).worker_hours > 2 * cost_estimate._TRIAL_OVERHEAD_SECONDS / 3600


def test_check_reports_hours_and_cost_without_registering_trials(tmp_path, corpus, command):
    job = LocalJob(tmp_path, corpus, {"report.gpu_hour_price": 2.0})
    estimate = json.loads(command("check", job.path, "--json").stdout)["estimate"]
    assert estimate["cost"] == pytest.approx(2 * estimate["worker_hours"])
    assert estimate["hours"] > 0
    without_estimate = CliRunner().invoke(app, ["check", str(job.path), "--no-estimate"], catch_exceptions=False)
    assert "Store: " in without_estimate.stdout
    assert "Estimate" not in without_estimate.stdout
    assert job.store.list_keys("trials") == []
