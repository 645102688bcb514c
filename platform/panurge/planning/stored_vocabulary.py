"""Stores each trial's vocabulary, and repairs a stored one that no checkpoint depends on."""

import logging

from panurge.planning.data_filtering import load_vocabulary
from panurge.planning.planner import PlannedTrial
from panurge.results.leases import acquire_lease
from panurge.results.records import get_last_checkpoint_update
from panurge.results.store_keys import get_vocabulary_prefix
from panurge.storage.base import Store
from panurge.storage.cache_eviction import open_scratch_directory
from panurge.storage.manifest import DamagedDataError, download_verified, has_manifest, list_files, upload_with_manifest
from panurge_models.errors import InputError
from panurge_models.records import DamagedRecordError

logger = logging.getLogger(__name__)


def store_vocabulary(store: Store, trial: PlannedTrial, driver_id: str) -> None:
    """Ensure that `store` has the vocabulary that the workers of `trial` load.

    A stored vocabulary is replaced only if the trial has no checkpoint: weights depend on it, and SentencePiece
    versions learn different ones. Its manifest does not prove it intact, since earlier releases computed the manifest
    from an unverified cache entry.

    Raises:
        InputError: The stored vocabulary is damaged, and the trial has trained with it.
    """
    prefix = get_vocabulary_prefix(trial.record.id)
    if not has_manifest(store, prefix):
        _upload_files(store, prefix, _read_expected_files(store, trial))
        return
    if _has_trained(store, trial):
        _check_stored_vocabulary(store, trial)
        return

    expected_files = _read_expected_files(store, trial)
    try:
        if _download_files(store, prefix) == expected_files:
            return
    except DamagedDataError, DamagedRecordError:
        logger.debug("Replacing the damaged vocabulary %s/%s", store.uri, prefix, exc_info=True)
    with acquire_lease(store, trial.record.id, driver_id) as lease:
        # Another driver may have written a checkpoint before the lease was acquired.
        if lease and not _has_trained(store, trial):
            _upload_files(store, prefix, expected_files)


def _has_trained(store: Store, trial: PlannedTrial) -> bool:
    return trial.record.is_trained or get_last_checkpoint_update(store, trial.record.id) > 0


def _read_expected_files(store: Store, trial: PlannedTrial) -> dict[str, bytes]:
    """Return the vocabulary of the trial that `trial` continues or follows, or else the planned one."""
    record = trial.record
    if record.continues:
        return _download_files(store, get_vocabulary_prefix(record.continues))
    if record.follows:
        files = _download_files(store, get_vocabulary_prefix(record.follows))
        return {name: data for name, data in files.items() if name in record.settings.vocabulary_files}
    return trial.stage.training_set.vocabulary


def _check_stored_vocabulary(store: Store, trial: PlannedTrial) -> None:
    trial_id = trial.record.id
    stage = trial.stage
    job = stage.configuration.job
    prefix = get_vocabulary_prefix(trial_id)

    def make_error(cause: object) -> InputError:
        return InputError(
            f"The vocabulary {store.uri}/{prefix} is damaged, and trial {trial_id} has weights that depend on it: "
            f"{str(cause).rstrip('.')}. Restore it, or delete the trial with "
            f"`panurge rm {job.name} --trial {trial_id} --scores` and run the job again."
        )

    try:
        files = _download_files(store, prefix)
    except (DamagedDataError, DamagedRecordError) as error:
        raise make_error(error) from error
    planned_files = stage.training_set.vocabulary
    if files == planned_files:
        return
    # SentencePiece accepts an empty model, and fails only when it encodes.
    for name, data in files.items():
        if not data and planned_files.get(name):
            raise make_error(f"{name} is empty")
    try:
        load_vocabulary(job.model, stage.model_source, stage.training_set.has_neutral_targets, files)
    except Exception as error:  # each model kind has its own parser, with its own exceptions
        raise make_error(f"{type(error).__name__}: {error}") from error


def _download_files(store: Store, prefix: str) -> dict[str, bytes]:
    with open_scratch_directory() as directory:
        download_verified(store, prefix, directory)
        return {name: path.read_bytes() for name, path in list_files(directory).items()}


def _upload_files(store: Store, prefix: str, files: dict[str, bytes]) -> None:
    with open_scratch_directory() as directory:
        for name, data in files.items():
            (directory / name).write_bytes(data)
        upload_with_manifest(store, prefix, list_files(directory))
