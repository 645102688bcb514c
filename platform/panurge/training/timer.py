"""Attributes a worker's time to activities, such as loading, compute and communication."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from panurge.results.throughput import Activity, ThroughputStats
from panurge.training.dataloading.batch_sampler import Update


class _HostEvent:
    """The subset of `torch.cuda.Event` that the timer uses, implemented with the host's clock."""

    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: _HostEvent) -> float:
        return 1000 * (end.seconds - self.seconds)


class _Interval(NamedTuple):
    activity: Activity
    start_event: Any
    end_event: Any


class ActivityTimer:
    """Charges each interval to the innermost active activity. Only the training thread may use it.

    On a GPU it records CUDA events, so it measures when kernels ran without waiting for them.

    Args:
        device: The device whose time is measured.
        previous: The totals of the trial's earlier attempts, to add to.
    """

    def __init__(self, device: torch.device, previous: ThroughputStats | None = None) -> None:
        self._device = device
        self._totals = (previous or ThroughputStats()).model_copy(deep=True)
        self._activity: Activity = "setup"
        self._start_event = self._record_event()
        self._pending: deque[_Interval] = deque()

    @contextmanager
    def measure(self, activity: Activity) -> Iterator[None]:
        """Charge the block to `activity`, then return to the enclosing activity."""
        outer_activity = self.switch_activity(activity)
        try:
            yield
        finally:
            self.switch_activity(outer_activity)

    def switch_activity(self, activity: Activity) -> Activity:
        """Start `activity`, and return the previous one."""
        previous = self._activity
        if activity != previous:
            self._end_interval()
            self._activity = activity
        return previous

    def count_audio(self, update: Update) -> None:
        """Add the audio of `update`, over all workers, to the totals."""
        self._totals.audio_seconds += sum(batch.seconds for batch in update.micro_batches)
        self._totals.padded_seconds += sum(batch.padded_seconds for batch in update.micro_batches)

    def get_throughput(self, synchronize: bool = False) -> ThroughputStats:
        """Return the totals so far. Without `synchronize`, they omit intervals that the GPU has not finished."""
        self._end_interval()
        if synchronize and self._device.type == "cuda":
            self._start_event.synchronize()
        seconds = self._totals.seconds
        while self._pending and self._pending[0].end_event.query():
            activity, start_event, end_event = self._pending.popleft()
            seconds[activity] = seconds.get(activity, 0) + start_event.elapsed_time(end_event) / 1000
        return self._totals.model_copy(update={"seconds": dict(seconds)})

    def _record_event(self) -> Any:
        if self._device.type != "cuda":
            return _HostEvent()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _end_interval(self) -> None:
        end_event = self._record_event()
        self._pending.append(_Interval(self._activity, self._start_event, end_event))
        self._start_event = end_event
