"""A worker's channel to its driver, through the store: it writes the trial's progress and reads stop requests."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from panurge.results.leases import LeaseLostError, TrialLease, read_driver
from panurge.results.records import write_trial
from panurge.results.schemas import Intervention, TrialRecord
from panurge.storage.base import Store, StoreError

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 2.0
# An unchanged record is rewritten this often, to keep its `worker_seconds` current.
_MAX_RECORD_AGE_SECONDS = 30.0


class StopRequestedError(Exception):
    """The driver requested a stop, and the trial has no unsaved updates."""


class TrialReporter:
    """Holds the trial's record. On rank 0, a background thread writes it, so training never waits for the store.

    Args:
        store: The job's store.
        record: The trial's record as this attempt found it.
        lease: The lease that permits this attempt to write.
        is_rank_zero: Only rank 0 writes the record and sees stop requests.
        device_name: The type of device to which the attempt's time is charged.
        device_count: The number of devices that all workers hold together, which may be fractional.
    """

    def __init__(
        self,
        store: Store,
        record: TrialRecord,
        lease: TrialLease,
        is_rank_zero: bool,
        device_name: str,
        device_count: float,
    ) -> None:
        self.store = store
        self.record = record
        self.lease = lease
        self.is_rank_zero = is_rank_zero
        self.is_stop_requested = False
        self._device_name = device_name
        self._device_count = device_count
        self._previous_worker_seconds = {name: 3600 * hours for name, hours in record.worker_hours.items()}
        self._start_time = time.monotonic()
        self._write_lock = threading.Lock()
        self._written_record = record
        self._write_time = self._start_time
        self._lease_error: LeaseLostError | None = None

    def update_record(self, **changes: Any) -> None:
        """Change fields of the record, which the next heartbeat writes. Raises if a heartbeat found the lease lost."""
        if self._lease_error:
            raise self._lease_error
        self.record = self.record.model_copy(update=changes)

    def record_incident(self, incident: Intervention) -> None:
        """Append `incident` to the record, unless it is already there."""
        if incident not in self.record.incidents:
            self.update_record(incidents=[*self.record.incidents, incident])

    def write_record(self) -> None:
        """On rank 0, write the record to the store now if it has changed or is stale."""
        if not self.is_rank_zero:
            return
        with self._write_lock:
            record = self.record
            now = time.monotonic()
            if record is self._written_record and now <= self._write_time + _MAX_RECORD_AGE_SECONDS:
                return
            worker_seconds = dict(self._previous_worker_seconds)
            attempt_seconds = self._device_count * (now - self._start_time)
            worker_seconds[self._device_name] = worker_seconds.get(self._device_name, 0) + attempt_seconds
            self.lease.check(self.store)
            write_trial(self.store, record.model_copy(update={"worker_seconds": worker_seconds}))
            self._written_record = record
            self._write_time = now

    def raise_if_stop_requested(self) -> None:
        if self.is_stop_requested:
            raise StopRequestedError

    @contextmanager
    def run_heartbeat(self) -> Iterator[None]:
        """Run the heartbeat thread for the duration of the block, and write the record when the block exits."""
        finished = threading.Event()
        if self.is_rank_zero:
            threading.Thread(target=self._send_heartbeats, args=(finished,), daemon=True).start()
        try:
            yield
        except BaseException:
            try:
                self.write_record()
            except StoreError, LeaseLostError:
                # This must not replace the error that ended the attempt.
                logger.debug("Failed to write the final record of trial %s", self.record.id, exc_info=True)
            raise
        else:
            self.write_record()
        finally:
            finished.set()

    def _send_heartbeats(self, finished: threading.Event) -> None:
        while not finished.wait(_HEARTBEAT_SECONDS):
            try:
                driver = read_driver(self.store, self.lease.driver_id)
                self.is_stop_requested = bool(driver and driver.is_stopping)
                self.write_record()
            except StoreError:
                # A missed progress report is no reason to fail the trial.
                logger.debug("A heartbeat of trial %s failed", self.record.id, exc_info=True)
            except LeaseLostError as error:
                self._lease_error = error
