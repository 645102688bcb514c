"""The tables of `panurge ls`."""

from collections import Counter

from panurge.artifacts.garbage_collection import list_objects_by_prefix, sum_size_bytes
from panurge.reports.formatting import format_bytes, format_columns, format_number, strip_control_characters
from panurge.results.leases import read_live_drivers
from panurge.results.metrics import METRIC_NAMES
from panurge.results.ranking import DAMAGED, make_report
from panurge.results.records import read_intact_jobs, read_intact_trials, read_job
from panurge.results.store_keys import get_trial_prefix
from panurge.storage.base import Store

_JOB_HEADER = ["job", "last run", "trials", "metric", "mean dev", "mean test", "size", "corpus"]
_TRIAL_HEADER = ["trial", "seed", "status", "updates", "run", "size", "configuration"]


def format_job_listing(store: Store) -> str:
    """Return a table of the jobs in `store`, followed by its total size and any damaged records."""
    objects_by_prefix = list_objects_by_prefix(store)
    active_ids = _read_active_trial_ids(store)
    jobs, job_errors = read_intact_jobs(store)
    errors = list(job_errors.values())
    rows = []
    for name, job in jobs.items():
        report = make_report(store, job)
        errors += report.damaged_records
        status_counts = Counter(_get_display_status(trial.status, trial.id in active_ids) for trial in report.trials)
        leader = report.configurations[0]
        size_bytes = sum(
            sum_size_bytes(objects_by_prefix.get(get_trial_prefix(trial_id), [])) for trial_id in job.all_trial_ids
        )
        row = [
            name,
            job.updated,
            ", ".join(f"{count} {status}" for status, count in status_counts.items()),
            METRIC_NAMES[job.metric],
            format_number(leader.dev),
            format_number(leader.test),
            format_bytes(size_bytes),
            job.about_corpus,
        ]
        rows.append(row)
    if not rows and not errors:
        return f"{store.uri} holds no jobs."

    def format_total_size(top_prefix: str) -> str:
        groups = (objects for prefix, objects in objects_by_prefix.items() if prefix.startswith(top_prefix))
        return format_bytes(sum(map(sum_size_bytes, groups)))

    total = f"In all, {format_total_size('trials')} of trials and {format_total_size('inputs')} of inputs."
    return "\n".join([format_columns(_JOB_HEADER, rows), total, *map(strip_control_characters, dict.fromkeys(errors))])


def format_trial_listing(store: Store, name: str) -> str:
    """Return a table of the trials of the job `name`, followed by any damaged records."""
    job = read_job(store, name)
    objects_by_prefix = list_objects_by_prefix(store)
    active_ids = _read_active_trial_ids(store)
    records, errors = read_intact_trials(store, job.all_trial_ids)
    rows = []
    for run, configurations in (("last", job.stages + job.configurations), ("earlier", job.earlier)):
        for configuration in configurations:
            for trial_id in configuration.trials:
                size = format_bytes(sum_size_bytes(objects_by_prefix.get(get_trial_prefix(trial_id), [])))
                if record := records.get(trial_id):
                    status = _get_display_status(record.status, trial_id in active_ids)
                    if not record.has_weights:
                        size += " (scores only)"
                    rows.append([trial_id, record.seed, status, record.updates, run, size, configuration.label])
                elif trial_id in errors:
                    rows.append([trial_id, None, DAMAGED, None, run, size, configuration.label])
    return "\n".join([format_columns(_TRIAL_HEADER, rows), *map(strip_control_characters, errors.values())])


def _read_active_trial_ids(store: Store) -> set[str]:
    return {trial_id for driver in read_live_drivers(store).values() for trial_id in driver.trials or ()}


def _get_display_status(status: str, has_live_driver: bool) -> str:
    """Return "interrupted" for a trial whose cluster died, since nothing updated its record."""
    return "interrupted" if status in ("pending", "running") and not has_live_driver else status
