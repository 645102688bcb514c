"""The state of the jobs that were submitted to a cluster, from its Jobs API and their stores."""

import logging
from collections import Counter
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

from panurge.cluster.jobs_api import JobsApi, Submission
from panurge.reports.formatting import format_columns, format_interventions
from panurge.results.leases import DriverRecord, read_driver
from panurge.results.records import read_intact_trials, read_record
from panurge.results.schemas import JobRecord, TrialRecord
from panurge.results.store_keys import get_job_key
from panurge.runner.progress import format_progress_table
from panurge.runner.submission import CHECK_NAME_SUFFIX, SubmissionOutcome, get_outcome_key, read_last_log_line
from panurge.storage import open_store
from panurge.storage.base import StoreError
from panurge_models.records import DamagedRecordError

logger = logging.getLogger(__name__)

_TRIAL_FAILED_EXIT_STATUS = 1
_COMMAND_NOT_FOUND_EXIT_STATUS = 127


@dataclass
class _StoredState:
    """What the store holds about one submission."""

    driver: DriverRecord | None = None
    """Only for a training job that is still active."""
    job: JobRecord | None = None
    trials: list[TrialRecord] = field(default_factory=list)
    is_checking: bool = False
    is_unfinished: bool = False
    """Whether running the job again would do more work."""
    store_error: str = ""
    """Why the store, or some of the submission's records, could not be read."""


def _read_stored_state(submission: Submission) -> _StoredState:
    store = open_store(submission.metadata["storage"])
    driver_id = submission.metadata.get("driver", "")
    if "labels" in submission.metadata:
        outcome = read_record(store, get_outcome_key(driver_id), SubmissionOutcome)
        return _StoredState(is_unfinished=outcome is not None and outcome.reached_deadline)

    driver = read_driver(store, driver_id) if submission.is_active else None
    job = read_record(store, get_job_key(submission.name), JobRecord)
    trial_ids = job.last_run_trial_ids if job else []
    # Until its driver has finished preflight, the job record is that of an earlier run.
    if driver and set(trial_ids).isdisjoint(driver.trials or ()):
        return _StoredState(driver, job, is_checking=True)
    records, errors = read_intact_trials(store, trial_ids)
    trials = list(records.values())
    is_unfinished = job is not None and _is_unfinished(job, trials)
    return _StoredState(driver, job, trials, is_unfinished=is_unfinished, store_error=" ".join(errors.values()))


def _is_unfinished(job: JobRecord, trials: list[TrialRecord]) -> bool:
    required_ids = {
        trial_id
        for configuration in job.configurations
        if not configuration.set_aside
        for trial_id in configuration.trials
    }
    return job.is_searching or any(trial.status == "stopped" and trial.id in required_ids for trial in trials)


def read_job_status(api: JobsApi, submission: Submission) -> dict[str, Any]:
    """Return the fields of `submission`, its trials, and a `note` on what it waits for or why it ended."""
    try:
        stored = _read_stored_state(submission)
    except (StoreError, DamagedRecordError) as error:
        logger.debug("Failed to read the store of submission %s", submission.id, exc_info=True)
        stored = _StoredState(store_error=str(error))

    if submission.is_active:
        state, note = _describe_active_submission(submission, stored)
    elif submission.state == "failed":
        state = "failed"
        note = _describe_failure(api, submission, stored.trials)
    else:
        state, note = _describe_ended_submission(submission, stored)
    return asdict(submission) | {"state": state, "note": note, "trials": stored.trials}


def _describe_active_submission(submission: Submission, stored: _StoredState) -> tuple[str, str]:
    """Return the state and the note."""
    note = stored.store_error
    if not note and "until" in submission.metadata:
        deadline = datetime.fromisoformat(submission.metadata["until"]).astimezone()
        note = f"until {deadline:%Y-%m-%d %H:%M}"
    if stored.driver is None:
        return submission.state, note
    if stored.driver.is_stopping:
        return "stopping", note
    if stored.is_checking:
        return "checking", note
    busy_trials = [trial for trial in stored.trials if trial.activity]
    if busy_trials and all(trial.is_waiting for trial in busy_trials):
        return "waiting", busy_trials[0].activity
    return submission.state, note


def _describe_ended_submission(submission: Submission, stored: _StoredState) -> tuple[str, str]:
    """Return the state and the note."""
    if submission.state == "done" and stored.is_unfinished:
        if stored.job and stored.job.is_out_of_budget:
            return "stopped", "sweep.max_gpu_hours was reached"
        if "until" in submission.metadata:
            return "stopped", "the --until deadline was reached"
    return submission.state, stored.store_error


def _describe_failure(api: JobsApi, submission: Submission, trials: list[TrialRecord]) -> str:
    if submission.exit_status == _COMMAND_NOT_FOUND_EXIT_STATUS:
        return "the head node has no `python` on its PATH. Start Ray from the environment that has Panurge"
    trial_errors = [trial.error for trial in trials if trial.error]
    if submission.exit_status == _TRIAL_FAILED_EXIT_STATUS and trial_errors:
        return trial_errors[0]
    return read_last_log_line(api, submission)


def read_job_statuses(api: JobsApi, name: str | None) -> list[dict[str, Any]]:
    """Return the status of each job's active submissions, or of its latest one if none is active.

    With `name`, only that job or submission id is listed.
    """
    submissions = api.list_submissions(name)
    if not name:
        submissions = [submission for submission in submissions if not submission.name.endswith(CHECK_NAME_SUFFIX)]
    # The sort is stable, so the last entry for a name is an active one, or else the newest.
    latest = {submission.name: submission for submission in sorted(submissions, key=lambda item: item.is_active)}
    return [
        read_job_status(api, submission)
        for submission in submissions
        if submission.is_active or submission is latest[submission.name]
    ]


def format_job_statuses(jobs: list[dict[str, Any]], with_trials: bool) -> str:
    """Format the statuses in `jobs` as a table. `with_trials` adds the last job's trials and their events."""
    if not jobs:
        return "No job was submitted."
    rows = [
        [job["name"], job["state"], f"{job['submitted']:%Y-%m-%d %H:%M}", _count_by_status(job["trials"]), job["note"]]
        for job in jobs
    ]
    lines = [format_columns(["job", "state", "submitted", "trials", "note"], rows)]
    trials: list[TrialRecord] = jobs[-1]["trials"]
    if with_trials and trials:
        lines += ["", format_progress_table(trials)]
        for trial in trials:
            messages = [*format_interventions(trial.interventions + trial.incidents), trial.error]
            lines += [f"{trial.id}: {message}" for message in messages if message]
    return "\n".join(lines)


def _count_by_status(trials: list[TrialRecord]) -> str | None:
    counts = Counter(trial.status for trial in trials)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) or None
