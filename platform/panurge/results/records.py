"""Reads and writes the records of a store."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from panurge.results.schemas import JobRecord, ScoresRecord, TrialRecord
from panurge.results.store_keys import (
    JOBS_PREFIX,
    get_checkpoints_prefix,
    get_job_key,
    get_scores_prefix,
    get_trial_key,
)
from panurge.storage.base import Store
from panurge.storage.manifest import MANIFEST_FILE
from panurge_models.errors import InputError
from panurge_models.records import DamagedRecordError, Record

logger = logging.getLogger(__name__)

READ_THREAD_COUNT = 16
_MAX_LISTED_JOBS = 20


def read_record[AnyRecord: Record](store: Store, key: str, record_type: type[AnyRecord]) -> AnyRecord | None:
    """Return the record at `key`, or None if there is none. Raise `DamagedRecordError` if it cannot be parsed."""
    data = store.read(key)
    return None if data is None else record_type.from_bytes(data, f"{store.uri}/{key}")


def read_trial(store: Store, trial_id: str) -> TrialRecord | None:
    try:
        return read_record(store, get_trial_key(trial_id), TrialRecord)
    except DamagedRecordError as error:
        advice = f"Restore it, or delete the trial with `panurge rm NAME --trial {trial_id} --scores`."
        raise DamagedRecordError(f"{error} {advice}") from error


def write_trial(store: Store, record: TrialRecord) -> None:
    store.write(get_trial_key(record.id), record.to_bytes())


def read_trials(store: Store, trial_ids: Iterable[str]) -> dict[str, TrialRecord]:
    """Return the records of the `trial_ids` that exist, by id. Raise `DamagedRecordError` if one is damaged."""
    records, errors = _read_concurrently(partial(read_trial, store), trial_ids)
    if errors:
        raise next(iter(errors.values()))
    return records


def read_intact_trials(store: Store, trial_ids: Iterable[str]) -> tuple[dict[str, TrialRecord], dict[str, str]]:
    """Return the records that can be parsed, and an error message for each damaged one, both by trial id."""
    records, errors = _read_concurrently(partial(read_trial, store), trial_ids)
    return records, {trial_id: str(error) for trial_id, error in errors.items()}


def read_scores(store: Store, trial_id: str, protocol: str) -> ScoresRecord | None:
    return read_record(store, f"{get_scores_prefix(trial_id, protocol)}/scores.json", ScoresRecord)


def list_checkpoints(store: Store, trial_id: str) -> dict[int, bool]:
    """Return whether each stored checkpoint is complete, by update in ascending order."""
    is_complete: dict[int, bool] = {}
    for key in store.list_keys(get_checkpoints_prefix(trial_id)):
        directory_name, file_name = key.split("/")[-2:]
        if directory_name.isdigit():
            update = int(directory_name)
            is_complete[update] = is_complete.get(update, False) or file_name == MANIFEST_FILE
    return is_complete


def get_last_checkpoint_update(store: Store, trial_id: str) -> int:
    """Return the update of the trial's latest complete checkpoint, or 0 if it has none."""
    checkpoints = list_checkpoints(store, trial_id)
    return max((update for update, is_complete in checkpoints.items() if is_complete), default=0)


def list_job_names(store: Store) -> list[str]:
    keys = store.list_keys(JOBS_PREFIX)
    return [key.removeprefix(f"{JOBS_PREFIX}/").removesuffix(".json") for key in keys if key.endswith(".json")]


def read_job(store: Store, name: str) -> JobRecord:
    """Return the record of the job `name`. Raise `InputError`, listing the store's jobs, if there is none."""
    names = list_job_names(store)
    record = read_record(store, get_job_key(name), JobRecord) if name in names else None
    if record is None:
        hint = f"It has {', '.join(names[:_MAX_LISTED_JOBS])}." if names else "It has no jobs: check --storage."
        raise InputError(f"The store {store.uri} has no job named {name}. {hint}")
    return record


def read_intact_jobs(store: Store) -> tuple[dict[str, JobRecord], dict[str, str]]:
    """Return the records that can be parsed, and an error message for each damaged one, both by job name."""

    def read_by_name(name: str) -> JobRecord | None:
        return read_record(store, get_job_key(name), JobRecord)

    records, errors = _read_concurrently(read_by_name, list_job_names(store))
    return records, {name: str(error) for name, error in errors.items()}


def _read_concurrently[AnyRecord: Record](
    read: Callable[[str], AnyRecord | None], names: Iterable[str]
) -> tuple[dict[str, AnyRecord], dict[str, DamagedRecordError]]:
    """Call `read` on each distinct name. Return the records and the errors by name, omitting missing records."""
    with ThreadPoolExecutor(READ_THREAD_COUNT) as pool:
        futures = {name: pool.submit(read, name) for name in dict.fromkeys(names)}
    records = {}
    errors = {}
    for name, future in futures.items():
        try:
            if record := future.result():
                records[name] = record
        except DamagedRecordError as error:
            logger.debug("The record of %s is damaged", name, exc_info=True)
            errors[name] = error
    return records, errors
