"""Graceful shutdown. Ctrl-C, SIGTERM, `--until` and a spent budget ask the workers to checkpoint and exit."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from panurge.reports.console import progress
from panurge.results.leases import Driver
from panurge.storage.base import StoreError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_BUDGET_POLL_SECONDS = 5


@dataclass
class StopState:
    was_signaled: bool = False
    is_requested: bool = False
    """Whether the workers have been asked to stop, for any reason."""


@contextmanager
def handle_graceful_shutdown(
    driver: Driver, until: datetime | None, is_budget_spent: Callable[[], bool]
) -> Iterator[StopState]:
    """Within the block, turn a signal, the `until` deadline or a spent budget into a stop request on `driver`.

    A second Ctrl-C raises `KeyboardInterrupt` without waiting for the checkpoints.
    """
    state = StopState()
    block_ended = threading.Event()

    def handle_signal(signal_number: int, _frame: object) -> None:
        if state.was_signaled and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        state.was_signaled = True

    def wait_for_stop_condition() -> bool:
        """Return False if the block ends first."""
        last_budget_check = time.monotonic()
        while not state.was_signaled and not (until and datetime.now(UTC) >= until):
            if time.monotonic() > last_budget_check + _BUDGET_POLL_SECONDS:
                last_budget_check = time.monotonic()
                if is_budget_spent():
                    break
            if block_ended.wait(_POLL_SECONDS):
                return False
        return True

    def request_stop_when_due() -> None:
        if not wait_for_stop_condition():
            return
        state.is_requested = True
        progress.print("Stopping once each trial has a checkpoint. Run the job again to resume it.")
        try:
            driver.write_heartbeat(is_stopping=True)
        except StoreError:
            logger.debug("Failed to write the stop request; the next heartbeat will carry it", exc_info=True)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # only the main thread may set signal handlers
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    threading.Thread(target=request_stop_when_due, daemon=True).start()
    try:
        yield state
    finally:
        block_ended.set()
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
