"""Live progress, read from the trials' records: a table on a terminal, and periodic lines in a log."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.live import Live

from panurge.reports.console import progress
from panurge.reports.formatting import format_columns, format_interventions, format_number
from panurge.results.metrics import METRIC_NAMES
from panurge.results.records import read_intact_trials
from panurge.results.schemas import TrialRecord
from panurge.storage import open_store
from panurge.storage.base import Store, StoreError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2
_LOG_INTERVAL_SECONDS = 20


def format_progress_table(records: Sequence[TrialRecord]) -> str:
    """Format one row for each of `records`, which are trials of one job."""
    score_label = _format_score_label(records[0]) if records else "best dev score (greedy)"
    rows = [
        [
            record.id,
            record.seed,
            _format_state(record),
            _format_updates(record),
            format_number(record.loss, 3),
            format_number(record.greedy_dev),
        ]
        for record in records
    ]
    return format_columns(["trial", "seed", "state", "update", "loss", score_label], rows)


def format_progress_line(record: TrialRecord) -> str:
    return (
        f"{record.id} seed {record.seed}: {_format_state(record)}, update {_format_updates(record)}, "
        f"loss {format_number(record.loss, 3)}, {_format_score_label(record)} {format_number(record.greedy_dev)}"
    )


@contextmanager
def show_live_progress(storage: str, trial_ids: Sequence[str]) -> Iterator[None]:
    """Show the progress of `trial_ids` from a background thread, until the block ends."""
    block_ended = threading.Event()

    def poll(display: _ProgressDisplay) -> None:
        while not block_ended.wait(_POLL_SECONDS):
            display.refresh()
        display.refresh()

    with Live(console=progress, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        thread = threading.Thread(
            target=poll, args=[_ProgressDisplay(open_store(storage), trial_ids, live)], daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            block_ended.set()
            thread.join()


class _ProgressDisplay:
    def __init__(self, store: Store, trial_ids: Sequence[str], live: Live) -> None:
        self.store = store
        self.trial_ids = trial_ids
        self.live = live
        self.records: dict[str, TrialRecord] = {}
        self.printed_events: set[str] = set()
        self.logged_states: dict[str, str] = {}
        self.logged_times: dict[str, float] = {}

    def refresh(self) -> None:
        try:
            records, _ = read_intact_trials(self.store, self.trial_ids)
            self.records |= records
        except StoreError:  # the workers report an outage that lasts, or a damaged record
            logger.debug("Failed to read the trials' progress", exc_info=True)
        for record in self.records.values():
            self._print_new_events(record)
        if progress.is_terminal:
            self.live.update(format_progress_table(list(self.records.values())), refresh=True)
        else:
            for record in self.records.values():
                self._log_if_due(record)

    def _print_new_events(self, record: TrialRecord) -> None:
        events = [event for event in record.interventions + record.incidents if event.kind != "skip"]
        for description in format_interventions(events):
            line = f"{record.id}: {description}"
            if line not in self.printed_events:
                progress.print(line)
                self.printed_events.add(line)

    def _log_if_due(self, record: TrialRecord) -> None:
        """Print a line when the trial's state changes, and periodically while it trains."""
        state = _format_state(record)
        has_changed = state != self.logged_states.get(record.id, "pending")
        is_overdue = time.monotonic() > self.logged_times.get(record.id, 0) + _LOG_INTERVAL_SECONDS
        if has_changed or (record.activity == "training" and is_overdue):
            progress.print(format_progress_line(record))
            self.logged_states[record.id] = state
            self.logged_times[record.id] = time.monotonic()


def _format_state(record: TrialRecord) -> str:
    if record.activity == "training" and record.workers != 1:
        return f"training on {record.workers} workers"
    return record.activity or record.status


def _format_updates(record: TrialRecord) -> str:
    return f"{record.updates}/{record.recipe['max_updates']}"


def _format_score_label(record: TrialRecord) -> str:
    return f"best dev {METRIC_NAMES[record.recipe['select_by']]} (greedy)"
