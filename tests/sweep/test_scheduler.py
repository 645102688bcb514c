"""Sweeps that train real trials, in local processes instead of on Ray."""

import pytest

from panurge.artifacts.garbage_collection import StoreInventory, execute_deletion_plan
from panurge.cluster.searcher import suggest_points
from panurge.config.parsing import Entry
from panurge.results.history import read_curves
from panurge.results.records import read_job
from panurge.runner.plan_summary import build_plan_json, format_plan_summary
from panurge.sweep import sampler
from panurge_models.errors import InputError
from tests.support import faults
from tests.support.steno import make_steno_job
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

# Enough training for a good learning rate to score better than a poor one.
LEARNING_SETTINGS = {
    "model.reader": {"layers": 1, "heads": 0, "block_kernel": 7, "width": 32, "text_width": 16},
    "train.max_updates": 60,
    "train.eval_every_updates": 30,
    "train.select_by": "cer",
    "train.augment.time_mask": 0.0,
    "train.learning_rate": None,
    "cluster.micro_batch_seconds": 20,
}
SHORT_SETTINGS = {"train.max_updates": 2, "train.learning_rate": None, "train.warmup_updates": 1}
GOOD_LEARNING_RATE = 2e-2
LEARNING_RATE_SPACE = {"train.learning_rate": [1e-6, GOOD_LEARNING_RATE, 1e-5]}
ONE_FINALIST_SETTINGS = {"sweep.seeds": [1, 2], "sweep.search_seeds": 1, "sweep.finalists": 1}


@pytest.fixture(scope="module")
def halving_job(tmp_path_factory, tones):
    """A finished search of three learning rates and two seeds, with one rung at update 30."""
    sweep = {"sweep.seeds": [1, 2], "sweep.halving": 3, "sweep.finalists": 1, "sweep.space": LEARNING_RATE_SPACE}
    job = make_steno_job(tmp_path_factory.mktemp("halving"), tones, LEARNING_SETTINGS | sweep)
    job.run()
    job.first_run_pause_updates = [pause_update for _, pause_update in job.executed_trials]
    return job


def test_halving_pauses_all_trials_and_finishes_only_the_best_configuration(halving_job):
    report = halving_job.read_report()
    assert report.succeeded
    assert halving_job.first_run_pause_updates == [30] * 6 + [None] * 2
    updates_by_rate = {
        row.settings["train.learning_rate"]: [trial.updates for trial in row.trials] for row in report.configurations
    }
    assert updates_by_rate == {GOOD_LEARNING_RATE: [60, 60], 1e-6: [30, 30], 1e-5: [30, 30]}
    assert report.configurations[0].settings["train.learning_rate"] == GOOD_LEARNING_RATE


def test_eliminated_configuration_is_reported_with_its_mean_over_seeds(halving_job):
    report = halving_job.read_report()
    eliminated = report.configurations[1]
    scores = [read_curves(halving_job.store, trial.id).evaluations[0].scores["cer"] for trial in eliminated.trials]
    assert eliminated.set_aside.greedy_dev == pytest.approx(sum(scores) / 2)
    assert "pruned 2 configurations" in report.verdict


def test_paused_and_resumed_trial_matches_an_uninterrupted_one(halving_job, tmp_path, tones):
    seed = halving_job.read_report().trials[0].seed
    settings = LEARNING_SETTINGS | {"train.learning_rate": GOOD_LEARNING_RATE, "sweep.seeds": [seed]}
    uninterrupted_job = make_steno_job(tmp_path, tones, settings)
    uninterrupted_job.run()
    assert uninterrupted_job.trial_id == halving_job.trial_id
    assert uninterrupted_job.read_history() == halving_job.read_history()


def test_finished_search_trains_nothing_even_after_its_losers_are_deleted(halving_job):
    assert format_plan_summary(halving_job.make_plan()).count(" paused") == 4
    deletion_plan = StoreInventory(halving_job.store).plan_loser_removal([halving_job.name])
    assert len(execute_deletion_plan(halving_job.store, deletion_plan)) == 5
    assert halving_job.run() == []
    assert halving_job.read_report().succeeded


def test_only_finalists_get_more_seeds_and_a_new_seed_trains_only_itself(tmp_path, tones):
    space = {"sweep.space": {"train.learning_rate": [1e-6, GOOD_LEARNING_RATE]}}
    job = make_steno_job(tmp_path, tones, LEARNING_SETTINGS | ONE_FINALIST_SETTINGS | space)
    assert build_plan_json(job.make_plan())["trials"] == 3
    job.run()
    finalist, eliminated = job.read_report().configurations
    assert finalist.settings["train.learning_rate"] == GOOD_LEARNING_RATE
    assert len(finalist.trials) == 2
    assert len(eliminated.trials) == 1
    assert eliminated.set_aside.reason == "outranked"
    assert eliminated.versus_leader is None

    job.run("sweep.seeds=[1, 2, 3]")
    assert job.executed_trials == [(job.read_report().trials[2].id, None)]
    assert read_job(job.store, job.name).earlier == []


def test_interrupted_optuna_search_resumes_with_its_history(tmp_path, corpus):
    space = {"train.learning_rate": {"log_uniform": [1e-4, 1e-2]}, "model.decoder.heads": {"integer": [1, 4]}}
    sweep = {"sweep.search": "optuna", "sweep.configurations": 3, "sweep.parallel": 2, "sweep.space": space}
    job = LocalJob(tmp_path, corpus, SHORT_SETTINGS | sweep | {"model.decoder.heads": None})
    job.run(worker_setup=faults.kill_before_update(1))
    interrupted_report = job.read_report()
    assert len(interrupted_report.trials) == 2
    assert "the search is not over" in interrupted_report.verdict

    job.run()
    report = job.read_report()
    assert report.succeeded
    assert {trial.id for trial in interrupted_report.trials} < {trial.id for trial in report.trials}
    for row in report.configurations:
        learning_rate = row.settings["train.learning_rate"]
        assert 1e-4 <= learning_rate <= 1e-2
        assert learning_rate == float(f"{learning_rate:.3g}")
        assert row.settings["model.decoder.heads"] in (1, 2, 4)
    assert job.run() == []
    assert job.run("sweep.configurations=4") == [0]


def test_optuna_samples_near_the_best_result_and_random_search_does_not():
    axes = {"rate": Entry("rate", {"log_uniform": [1e-6, 1]}, "", None)}
    history = [({"rate": 10.0**-power}, -abs(power - 2)) for power in range(7)]

    def count_samples_near_optimum(history):
        return sum(1e-3 < next(suggest_points(axes, history, seed))["rate"] < 0.1 for seed in range(30))

    assert count_samples_near_optimum(history) > 24
    assert 5 < count_samples_near_optimum([]) < 16


def test_failed_configuration_is_reported_and_retried_by_the_next_run(tmp_path, corpus):
    space = {"sweep.space": {"model.dropout": [0.0, 0.1]}}
    job = LocalJob(tmp_path, corpus, SHORT_SETTINGS | ONE_FINALIST_SETTINGS | space)
    blocking_key = f"trials/{next(iter(job.make_plan().trials))}/checkpoints"
    job.store.write(blocking_key, b"a file in place of the checkpoint directory")
    job.run(retry_failures=True)
    report = job.read_report()
    assert [trial.status for trial in report.trials] == ["finished", "finished", "failed"]
    assert len(job.executed_trials) == 3
    assert not report.succeeded
    assert "1 failed" in report.verdict

    job.store.delete(blocking_key)
    job.run()
    assert job.read_report().succeeded


def inject_collapse_at_high_learning_rates():
    from panurge.training import divergence

    divergence.detect_collapse = lambda recipe, history: "injected collapse" if recipe.learning_rate > 1e-3 else None


def test_collapse_before_any_score_is_the_worst_result_and_not_a_failure(tmp_path, corpus, monkeypatch):
    settings = {
        "sweep.search": "optuna",
        "sweep.parallel": 1,
        "sweep.halving": 2,
        "sweep.finalists": 1,
        "sweep.space": {"train.learning_rate": [1e-4, 1e-2, 2e-2]},
        "train.eval_every_updates": 2,
        "train.max_updates": 4,
        "train.max_rollbacks": 0,
    }
    job = LocalJob(tmp_path, corpus, SHORT_SETTINGS | settings)
    history_lengths = []

    def record_history_length(axes, history, seed):
        history_lengths.append(len(history))
        return suggest_points(axes, history, seed)

    monkeypatch.setattr(sampler, "suggest_points", record_history_length)
    job.run(worker_setup=inject_collapse_at_high_learning_rates)
    report = job.read_report()
    assert [trial.status for trial in report.trials] == ["finished", "collapsed", "collapsed"]
    assert report.is_complete
    assert max(history_lengths) == 2
    assert job.run() == []


def test_spent_budget_stops_the_job_and_a_larger_one_resumes_it(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus, SHORT_SETTINGS | {"sweep.seeds": [1, 2], "sweep.max_gpu_hours": 1e-6})
    assert job.run() == [0]
    assert job.run() == []
    assert "sweep.max_gpu_hours is spent" in job.read_report().verdict
    assert job.run("sweep.seeds=[3]") == [], "the hours of the job's earlier trials count too"

    assert job.run("sweep.max_gpu_hours=1") == [0]
    report = job.read_report()
    assert report.succeeded
    assert 0 < report.hours["CPU"] < 0.1


def test_search_samples_no_more_than_its_budgets_allow(tmp_path, corpus):
    sweep = {
        "sweep.search": "random",
        "sweep.parallel": 1,
        "sweep.max_gpu_hours": 1,
        "sweep.max_trials": 1,
        "sweep.space": {"model.dropout": {"uniform": [0, 0.5]}},
    }
    job = LocalJob(tmp_path, corpus, SHORT_SETTINGS | sweep)
    job.run()
    hours_per_trial = job.read_report().hours["CPU"]
    assert job.run("sweep.max_trials=9", f"sweep.max_gpu_hours={1.5 * hours_per_trial:.9f}") == []
    report = job.read_report()
    assert report.succeeded
    assert "allowed 1 of 9" in report.notes[0]

    job.run("sweep.max_trials=2")
    with pytest.raises(InputError, match=r"allows 1 of the 2 configurations .* Raise it to 4"):
        job.make_plan("sweep.max_trials=2", "sweep.seeds=[1, 2]")


def test_halving_that_cannot_take_effect_is_rejected(tmp_path, corpus):
    sweep = {"sweep.halving": 2, "sweep.finalists": 1, "sweep.space": LEARNING_RATE_SPACE}
    job = LocalJob(tmp_path, corpus, SHORT_SETTINGS | sweep)
    with pytest.raises(InputError, match=r"tones.yaml:\d+: sweep.halving has no effect"):
        job.make_plan()
    with pytest.raises(InputError, match="all are finalists"):
        job.make_plan("train.eval_every_updates=1", "sweep.space=null", "sweep.space.decode.beam_size=[2, 3]")
