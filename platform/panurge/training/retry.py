"""Supervises one trial from the driver's side: takes its lease, waits for workers, and retries after failures."""

import logging
import time
from dataclasses import replace
from typing import Any, Protocol

from panurge.results.leases import LeaseLostError, TrialLease, acquire_lease, read_driver
from panurge.results.records import get_last_checkpoint_update, read_scores, read_trial, write_trial
from panurge.results.schemas import Intervention, TrialRecord
from panurge.results.store_keys import get_traceback_key
from panurge.storage import open_store
from panurge.storage.base import OUTAGE_TIMEOUT_SECONDS, StoreError
from panurge.training.failures import Failure, FailureKind
from panurge.training.trial_spec import TrialSpec

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
# Both limits count consecutive failures with no new checkpoint between them.
_MAX_RESTARTS = 5
_MAX_MICRO_BATCH_HALVINGS = 4


class WorkerLauncher(Protocol):
    def find_wait_reason(self, spec: TrialSpec, /) -> str | None:
        """Return the resources that the trial must wait for, as a noun phrase, or None if it can start."""

    def run_attempt(self, spec: TrialSpec, /) -> Failure | None:
        """Call `run_trial` on a group of workers, and return how they failed, if they did."""

    def exclude_node(self, trial_id: str, node_id: str, /) -> bool:
        """Keep the trial off that node. Returns False if no other node could run it."""


def run_trial_with_retries(spec: TrialSpec, driver_id: str, launcher: WorkerLauncher) -> None:
    """Run attempts until the trial is scored, has failed or is stopped. Its record gives the outcome."""
    supervisor = _TrialSupervisor(spec, driver_id, launcher)
    while not supervisor.is_driver_stopping():
        with acquire_lease(supervisor.store, spec.trial_id, driver_id) as lease:
            try:
                if lease and supervisor.attempt_trial(lease):
                    return
            except LeaseLostError:
                logger.debug("Lost the lease on trial %s", spec.trial_id, exc_info=True)
                continue
        time.sleep(_POLL_SECONDS)


class _TrialSupervisor:
    def __init__(self, spec: TrialSpec, driver_id: str, launcher: WorkerLauncher) -> None:
        self.spec = spec
        self.trial_id = spec.trial_id
        self.driver_id = driver_id
        self.launcher = launcher
        self.store = open_store(spec.storage_uri, OUTAGE_TIMEOUT_SECONDS)
        self._incidents_since_checkpoint: list[Intervention] = []

    def is_driver_stopping(self) -> bool:
        driver = read_driver(self.store, self.driver_id)
        return driver is None or driver.is_stopping

    def attempt_trial(self, lease: TrialLease) -> bool:
        """Run at most one attempt. Returns True if the outcome is final, and False if another attempt is needed."""
        record = self._read_record()
        pending_protocols = {
            protocol_id: settings
            for protocol_id, settings in self.spec.protocols.items()
            if not read_scores(self.store, self.trial_id, protocol_id)
        }
        if record.is_trained and not (pending_protocols and record.best_update):
            self._write_status(lease, record.status, error=None)
            return True

        previous_stage = read_trial(self.store, record.follows) if record.follows else None
        if previous_stage and previous_stage.status != "finished":
            error = f"The previous stage, trial {previous_stage.id}, has the status {previous_stage.status}."
            self._write_status(lease, "failed", error=f"{error} {previous_stage.error or ''}".strip())
            return True

        spec = replace(self.spec, protocols=pending_protocols, lease=lease)
        if not self._wait_for_workers(spec, lease):
            self._write_status(lease, "stopped")
            return True
        self._write_status(lease, "running", activity="starting", error=None)
        failure = self.launcher.run_attempt(spec)
        return failure is None or self._handle_failure(failure, lease)

    def _wait_for_workers(self, spec: TrialSpec, lease: TrialLease) -> bool:
        """Block until the trial can start. Returns False if the driver stops first."""
        reported_reason = None
        while reason := self.launcher.find_wait_reason(spec):
            if self.is_driver_stopping():
                return False
            if reason != reported_reason:
                self._write_status(lease, "pending", activity=f"waiting for {reason}", is_waiting=True, error=None)
                reported_reason = reason
            time.sleep(_POLL_SECONDS)
        return True

    def _handle_failure(self, failure: Failure, lease: TrialLease) -> bool:
        """Record `failure` and prepare the next attempt, if there is one. Returns True if the outcome is final."""
        logger.debug("An attempt at trial %s ended as %s:\n%s", self.trial_id, failure.kind.name, failure.details)
        record = self._read_record()
        saved_update = get_last_checkpoint_update(self.store, self.trial_id)
        if failure.kind is FailureKind.STOPPED or self.is_driver_stopping():
            self._write_status(lease, "stopped", updates=saved_update)
            return True
        if failure.kind is FailureKind.LEASE_LOST or not failure.cause:
            return False
        lease.check(self.store)
        self.store.write(get_traceback_key(self.trial_id), failure.details.encode())

        self._incidents_since_checkpoint = [
            incident for incident in self._incidents_since_checkpoint if incident.back_to == saved_update
        ]
        incident = self._make_incident(failure, record, saved_update)
        if self._can_retry(failure, incident):
            self._incidents_since_checkpoint.append(incident)
            self._write_status(
                lease,
                "running",
                activity="restarting",
                incidents=[*record.incidents, incident],
                micro_batch_seconds=incident.micro_batch_seconds or record.micro_batch_seconds,
            )
            return False
        return self._move_or_fail_trial(failure, record, saved_update, lease)

    def _make_incident(self, failure: Failure, record: TrialRecord, saved_update: int) -> Intervention:
        if failure.kind is not FailureKind.OUT_OF_MEMORY:
            return Intervention(kind="restart", update=record.updates, cause=failure.cause, back_to=saved_update)
        return Intervention(
            kind="memory",
            update=record.updates,
            cause="out of memory",
            back_to=saved_update,
            micro_batch_seconds=self._get_micro_batch_seconds(record) / 2,
        )

    def _can_retry(self, failure: Failure, incident: Intervention) -> bool:
        if failure.kind is FailureKind.PERMANENT:
            return False
        max_retries = _MAX_MICRO_BATCH_HALVINGS if failure.kind is FailureKind.OUT_OF_MEMORY else _MAX_RESTARTS
        retry_count = sum(earlier.kind == incident.kind for earlier in self._incidents_since_checkpoint)
        return retry_count < max_retries

    def _move_or_fail_trial(self, failure: Failure, record: TrialRecord, saved_update: int, lease: TrialLease) -> bool:
        """Move the trial off the failing node if that may help, or else fail it. Returns True if it has failed."""
        error = self._format_final_error(failure, record)
        # Halvings that did not help are dropped, so that another node or the next run starts at the full size.
        incidents = [
            incident
            for incident in record.incidents
            if incident.kind != "memory" or incident not in self._incidents_since_checkpoint
        ]
        if failure.node_id and self.launcher.exclude_node(self.trial_id, failure.node_id):
            self._incidents_since_checkpoint = []
            cause = f"moved to another node: {error}"
            incidents.append(Intervention(kind="restart", update=record.updates, cause=cause, back_to=saved_update))
            self._write_status(lease, "running", activity="restarting", incidents=incidents)
            return False
        self._write_status(lease, "failed", error=error, incidents=incidents)
        return True

    def _format_final_error(self, failure: Failure, record: TrialRecord) -> str:
        if failure.kind is FailureKind.OUT_OF_MEMORY:
            return (
                f"Out of memory, even with micro-batches of {self._get_micro_batch_seconds(record):g} s. "
                "If no other process is using the device, set cluster.activation_checkpointing or "
                "cluster.offload_optimizer, or lower data.max_seconds."
            )
        if failure.kind is FailureKind.PERMANENT:
            return failure.cause
        return f"{_MAX_RESTARTS + 1} consecutive attempts failed without a new checkpoint. Last error: {failure.cause}"

    def _get_micro_batch_seconds(self, record: TrialRecord) -> float:
        return record.micro_batch_seconds or self.spec.micro_batch_seconds

    def _read_record(self) -> TrialRecord:
        record = read_trial(self.store, self.trial_id)
        if record is None:
            raise StoreError(f"Trial {self.trial_id} was removed from {self.store.uri}.")
        return record

    def _write_status(self, lease: TrialLease, status: str, **changes: Any) -> None:
        """Write `status` and `changes`. A trained trial keeps its status, and a collapsed one its diagnosis."""
        record = self._read_record()
        fields = {"activity": "", "is_waiting": False, **changes}
        fields["status"] = record.status if record.is_trained else status
        if record.status == "collapsed":
            fields["error"] = record.error
        lease.check(self.store)
        write_trial(self.store, record.model_copy(update=fields))
