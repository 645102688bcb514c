"""A trial's throughput, and the time that it spent on each activity."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, computed_field

Activity = Literal["loading", "compute", "communication", "evaluation", "checkpoints", "encoding", "setup"]
_UPDATE_ACTIVITIES: tuple[Activity, ...] = ("loading", "compute", "communication")


class ThroughputStats(BaseModel):
    """Totals over all of a trial's attempts, including updates that were later lost or rolled back."""

    audio_seconds: float = 0.0
    """The audio that all workers trained on."""
    padded_seconds: float = 0.0
    """`audio_seconds` plus padding."""
    seconds: dict[Activity, float] = {}
    """Wall time on rank 0. `encoding` precomputes frozen features, and `setup` is all the time not listed otherwise."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def audio_seconds_per_second(self) -> float | None:
        """The throughput during updates."""
        update_seconds = sum(self.seconds.get(activity, 0) for activity in _UPDATE_ACTIVITIES)
        return self.audio_seconds / update_seconds if self.audio_seconds and update_seconds else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def padding(self) -> float | None:
        """The fraction of `padded_seconds` that is padding."""
        return max(0.0, 1 - self.audio_seconds / self.padded_seconds) if self.padded_seconds else None


def sum_throughput(all_stats: Iterable[ThroughputStats | None]) -> ThroughputStats:
    total = ThroughputStats()
    for stats in filter(None, all_stats):
        total.audio_seconds += stats.audio_seconds
        total.padded_seconds += stats.padded_seconds
        for activity, seconds in stats.seconds.items():
            total.seconds[activity] = total.seconds.get(activity, 0) + seconds
    return total
