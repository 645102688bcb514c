"""Runs the rounds of a planned job's sweep, within its budget of GPU hours."""

import logging
from collections.abc import Callable

from panurge.reports.console import progress
from panurge.results.leases import Driver
from panurge.results.records import read_intact_trials
from panurge.results.schemas import JobRecord, sum_worker_hours
from panurge.runner.preflight import JobPlan
from panurge.runner.registration import record_job, register_trials
from panurge.runner.shutdown import StopState
from panurge.storage import open_store
from panurge.storage.base import StoreError
from panurge.training.trial_spec import TrialSpec

logger = logging.getLogger(__name__)

TrainFunction = Callable[[list[TrialSpec], Callable[[], bool]], StopState]
"""Trains and scores one round's trials. It must stop early once its second argument reports a spent budget."""


def run_rounds(plan: JobPlan, driver: Driver, train: TrainFunction) -> JobRecord:
    """Call `train` for each round of `plan`, and return the job's final record.

    If a signal stops the job, this raises `KeyboardInterrupt` after the trials have written their checkpoints.
    """
    scheduler = plan.scheduler
    while not scheduler.is_finished:
        driver.write_heartbeat(
            trials=plan.trials_in_use, inputs=sorted({*plan.inputs_in_use, *(driver.record.inputs or ())})
        )
        trial_specs = register_trials(plan, driver.id)
        record_job(plan)
        if scheduler.has_rounds:
            progress.print(f"Round: {scheduler.round_description}")
        is_budget_spent = _make_budget_check(plan)
        stop_state = train(trial_specs, is_budget_spent)
        if stop_state.was_signaled:
            raise KeyboardInterrupt
        if stop_state.is_requested:
            return record_job(plan, is_out_of_budget=is_budget_spent())
        scheduler.advance_round()
    return record_job(plan)


def _make_budget_check(plan: JobPlan) -> Callable[[], bool]:
    """Return a function that reads this round's trials, and tells whether `sweep.max_gpu_hours` is spent."""
    max_hours = plan.loaded.job.sweep.max_gpu_hours
    if max_hours is None:
        return lambda: False
    store = open_store(plan.store.uri)  # without retries, so that an outage does not block the check
    records = plan.scheduler.records
    running_ids = [trial_id for trial_id, trial in plan.trials.items() if trial.has_work]

    def is_budget_spent() -> bool:
        try:
            intact_records, _ = read_intact_trials(store, running_ids)
            records.update(intact_records)
        except StoreError:  # the workers report an outage that lasts, or a damaged record
            logger.debug("Failed to read the trials' hours", exc_info=True)
        return sum_worker_hours(records.values()) >= max_hours

    return is_budget_spent
