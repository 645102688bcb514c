"""Writes and reads a trial's checkpoints in the store.

A checkpoint holds fp32 weights and Adam's state by parameter name, and the loop's history. It is independent of the
worker count and the ZeRO stage. It is complete once its manifest exists.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from panurge.results.history import History
from panurge.results.leases import TrialLease
from panurge.results.records import list_checkpoints
from panurge.results.schemas import TrialRecord
from panurge.results.store_keys import OPTIMIZER_FILE, get_average_prefix, get_checkpoint_prefix
from panurge.storage.base import Store, StoreError, StoreUnavailableError
from panurge.storage.cache_eviction import open_scratch_directory
from panurge.storage.manifest import (
    DamagedDataError,
    delete_prefix,
    download_verified,
    list_files,
    upload_with_manifest,
)
from panurge_models.pretrained.model_files import WEIGHTS_FILE
from panurge_models.records import DamagedRecordError

logger = logging.getLogger(__name__)

DAMAGED_CHECKPOINT_ERRORS = (DamagedDataError, DamagedRecordError)
_HISTORY_FILE = "state.json"
_MAX_UPLOAD_ATTEMPTS = 3


@dataclass
class Checkpoint:
    history: History
    weights: dict[str, Tensor]
    """The head's weights, and those of the encoder that differ from the pretrained ones."""
    optimizer: dict[str, Tensor] = field(default_factory=dict)


class CheckpointStore:
    """The checkpoints of one trial. Each method that writes takes the trial's lease, and raises if it is lost."""

    def __init__(self, store: Store, trial_id: str) -> None:
        self.store = store
        self.trial_id = trial_id

    def list_complete_updates(self) -> list[int]:
        """Return the updates whose checkpoints have a manifest, in ascending order."""
        return [update for update, is_complete in list_checkpoints(self.store, self.trial_id).items() if is_complete]

    def save_checkpoint(self, checkpoint: Checkpoint, lease: TrialLease) -> None:
        """Write `checkpoint` to local files and upload them, replacing any checkpoint of the same update."""
        with open_scratch_directory() as directory:
            save_file(checkpoint.weights, directory / WEIGHTS_FILE)
            save_file(checkpoint.optimizer, directory / OPTIMIZER_FILE)
            (directory / _HISTORY_FILE).write_bytes(checkpoint.history.to_bytes())
            self._upload_checkpoint(checkpoint.history.update, list_files(directory), lease)

    def save_average(self, weights: dict[str, Tensor], lease: TrialLease) -> None:
        """Write `weights` as the trial's checkpoint average."""
        prefix = get_average_prefix(self.trial_id)
        with open_scratch_directory() as directory:
            save_file(weights, directory / WEIGHTS_FILE)
            lease.check(self.store)
            delete_prefix(self.store, prefix)
            if not upload_with_manifest(self.store, prefix, list_files(directory), replace=False):
                raise StoreUnavailableError(f"Another process wrote to {self.store.uri}/{prefix} during the upload.")

    def copy_checkpoints_from(self, source: CheckpointStore, lease: TrialLease) -> None:
        """Copy the checkpoints of `source` that are still missing, unless this trial already has others of its own."""
        own_updates = self.list_complete_updates()
        source_updates = source.list_complete_updates()
        if own_updates != source_updates[: len(own_updates)]:
            return
        for update in source_updates[len(own_updates) :]:
            with open_scratch_directory() as directory:
                download_verified(source.store, get_checkpoint_prefix(source.trial_id, update), directory)
                self._upload_checkpoint(update, list_files(directory), lease)

    def prune_checkpoints(self, should_keep: Callable[[int], bool], lease: TrialLease) -> None:
        """Delete each checkpoint, complete or not, for whose update `should_keep` is false."""
        # Listing precedes the lease check, so the list cannot include a checkpoint of a later lease holder.
        updates = list_checkpoints(self.store, self.trial_id)
        lease.check(self.store)
        for update in reversed(updates):
            if not should_keep(update):
                delete_prefix(self.store, get_checkpoint_prefix(self.trial_id, update))

    def load_checkpoint(self, update: int, with_optimizer: bool = True) -> Checkpoint:
        """Download and verify the checkpoint of `update`. Damage raises one of `DAMAGED_CHECKPOINT_ERRORS`."""
        prefix = get_checkpoint_prefix(self.trial_id, update)
        uri = f"{self.store.uri}/{prefix}"
        file_names = [WEIGHTS_FILE, _HISTORY_FILE]
        if with_optimizer:
            file_names.append(OPTIMIZER_FILE)
        # The tensors are memory-mapped, so they stay valid after the directory is deleted.
        with open_scratch_directory() as directory:
            download_verified(self.store, prefix, directory, file_names)
            for file_name in file_names:
                if not (directory / file_name).is_file():
                    raise DamagedDataError(f"{uri} has no {file_name}.")
            history = History.from_bytes((directory / _HISTORY_FILE).read_bytes(), f"{uri}/{_HISTORY_FILE}")
            optimizer = load_file(directory / OPTIMIZER_FILE) if with_optimizer else {}
            return Checkpoint(history, load_file(directory / WEIGHTS_FILE), optimizer)

    def load_latest_valid_checkpoint(
        self, damage_causes: dict[int, str] | None = None, candidate_updates: Collection[int] = ()
    ) -> Checkpoint | None:
        """Return the latest checkpoint that is not damaged, or None if there is none.

        Args:
            damage_causes: If given, it receives the error message of each skipped checkpoint, by update.
            candidate_updates: The updates to try. By default, all that have a complete checkpoint.
        """
        for update in sorted(candidate_updates or self.list_complete_updates(), reverse=True):
            try:
                return self.load_checkpoint(update)
            except DAMAGED_CHECKPOINT_ERRORS as error:
                logger.debug("Skipping the damaged checkpoint of update %d", update, exc_info=True)
                if damage_causes is not None:
                    damage_causes[update] = str(error)
        return None

    def _upload_checkpoint(self, update: int, files: Mapping[str, Path], lease: TrialLease) -> None:
        prefix = get_checkpoint_prefix(self.trial_id, update)
        for _ in range(_MAX_UPLOAD_ATTEMPTS):
            self.prune_checkpoints(lambda other_update: other_update != update, lease)
            # No file is overwritten, so an upload that outlives its lease cannot corrupt the next holder's checkpoint.
            if upload_with_manifest(self.store, prefix, files, replace=False):
                return
        raise StoreError(
            f"Another process wrote to {self.store.uri}/{prefix} during each of {_MAX_UPLOAD_ATTEMPTS} uploads."
        )


def load_model_weights(store: Store, record: TrialRecord) -> dict[str, Tensor]:
    """Return the weights of a trained trial's model: its checkpoint average if that was kept, or else its best."""
    with open_scratch_directory() as directory:
        download_verified(store, record.model_prefix, directory, [WEIGHTS_FILE])
        return load_file(directory / WEIGHTS_FILE)
