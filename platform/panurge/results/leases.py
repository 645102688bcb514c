"""Heartbeats of the drivers that use a store, and their leases on trials. A driver is one `run` or `submit`.

A trial is written only under a lease. Leases are numbered and each is created with a conditional write, so only one
of two drivers gets it. A higher number revokes every lower one, so a disconnected worker notices before it writes.
"""

import logging
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from panurge.results.records import read_record
from panurge.results.store_keys import get_trial_prefix
from panurge.storage.base import Store, StoreError
from panurge_models.records import DamagedRecordError, Record

logger = logging.getLogger(__name__)

DRIVERS_PREFIX = "drivers"
_HEARTBEAT_INTERVAL_SECONDS = 5


class DriverRecord(Record):
    id: str
    job: str
    lapses_after_seconds: float = 30
    """The driver is presumed dead after this long without a heartbeat."""
    trials: list[str] | None = None
    """The trials that the driver writes or reads. This and `inputs` are None until the job is planned."""
    inputs: list[str] | None = None
    is_stopping: bool = False


class LeaseLostError(Exception):
    """Another attempt has taken over the trial."""


def get_driver_key(driver_id: str) -> str:
    return f"{DRIVERS_PREFIX}/{driver_id}.json"


def read_driver(store: Store, driver_id: str) -> DriverRecord | None:
    return _read_intact_driver(store, get_driver_key(driver_id))


def _read_intact_driver(store: Store, key: str) -> DriverRecord | None:
    try:
        return read_record(store, key, DriverRecord)
    except DamagedRecordError:
        # A live driver replaces its record at each heartbeat, so this driver has ended.
        logger.debug("Ignoring the damaged driver record %s", key, exc_info=True)
        return None


def read_live_drivers(store: Store) -> dict[str, DriverRecord]:
    """Return the drivers whose heartbeats have not lapsed, by id."""
    drivers = {}
    for stored in store.list_objects(DRIVERS_PREFIX):
        record = _read_intact_driver(store, stored.key)
        if record and stored.age_seconds < record.lapses_after_seconds:
            drivers[record.id] = record
    return drivers


class Driver:
    """Maintains this process's `DriverRecord` in `store`."""

    def __init__(self, store: Store, job: str, driver_id: str | None = None, **fields: Any) -> None:
        self.store = store
        self.id = driver_id or uuid.uuid4().hex
        self.record = DriverRecord(id=self.id, job=job, **fields)
        self._write_lock = threading.Lock()

    def write_heartbeat(self, **changes: Any) -> None:
        """Write the record, after applying `changes` to its fields."""
        with self._write_lock:
            self.record = self.record.model_copy(update=changes)
            self.store.write(get_driver_key(self.id), self.record.to_bytes())

    @contextmanager
    def run_heartbeat(self) -> Iterator[Driver]:
        """Write heartbeats from a background thread, and delete the record on exit."""
        stop_event = threading.Event()
        thread = threading.Thread(target=self._write_heartbeats_until, args=[stop_event], daemon=True)
        self.write_heartbeat()
        thread.start()
        try:
            yield self
        finally:
            stop_event.set()
            thread.join(_HEARTBEAT_INTERVAL_SECONDS)
            try:
                self.store.delete(get_driver_key(self.id))
            except StoreError:
                logger.debug("Failed to delete the record of driver %s, which will lapse", self.id, exc_info=True)

    def _write_heartbeats_until(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            try:
                self.write_heartbeat()
            except StoreError:
                # The next operation that needs the store reports the outage.
                logger.debug("Failed to write the heartbeat of driver %s", self.id, exc_info=True)


class _LeaseRecord(Record):
    driver: str | None
    """The holder's id, or None in the record that releases a lease."""


@dataclass(frozen=True)
class TrialLease:
    trial_id: str
    number: int
    driver_id: str

    @property
    def key(self) -> str:
        return f"{get_leases_prefix(self.trial_id)}/{self.number:08d}.json"

    def check(self, store: Store) -> None:
        """Raise `LeaseLostError` unless this is the trial's latest lease."""
        keys = store.list_keys(get_leases_prefix(self.trial_id))
        if not keys or keys[-1] != self.key:
            raise LeaseLostError(f"Another run has taken over {self.trial_id}.")


def get_leases_prefix(trial_id: str) -> str:
    return f"{get_trial_prefix(trial_id)}/claims"


@contextmanager
def acquire_lease(store: Store, trial_id: str, driver_id: str) -> Iterator[TrialLease | None]:
    """Yield a lease on `trial_id` and release it on exit, or yield None if another live driver holds the trial."""
    lease = _try_create_lease(store, trial_id, driver_id)
    try:
        yield lease
    finally:
        if lease is not None:
            _release_lease(store, lease)


def _try_create_lease(store: Store, trial_id: str, driver_id: str) -> TrialLease | None:
    number = 1
    if keys := store.list_keys(get_leases_prefix(trial_id)):
        number = int(PurePosixPath(keys[-1]).stem) + 1
        latest = read_record(store, keys[-1], _LeaseRecord)
        holder_id = latest.driver if latest else None
        if holder_id not in (None, driver_id) and holder_id in read_live_drivers(store):
            return None
    lease = TrialLease(trial_id, number, driver_id)
    is_created = store.create(lease.key, _LeaseRecord(driver=driver_id).to_bytes())
    return lease if is_created else None


def _release_lease(store: Store, lease: TrialLease) -> None:
    # A new number, instead of a change to this record, makes surviving workers stop writing.
    next_key = replace(lease, number=lease.number + 1).key
    try:
        store.create(next_key, _LeaseRecord(driver=None).to_bytes())
    except StoreError:
        logger.debug("Failed to release the lease on %s, which lapses with its driver", lease.trial_id, exc_info=True)
