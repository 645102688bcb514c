"""Chart geometry for the HTML report, in percent, so that a chart fits any width and its text keeps its size."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from panurge.results.history import History
from panurge.results.ranking import ConfigurationRow, TrialRow

_MAX_LOSS_POINTS = 150
_MIN_AXIS_RANGE = 0.5
_TARGET_STEP_COUNT = 4
# The x axis spans at least this many updates, so that its ticks are integers.
_MIN_UPDATE_RANGE = 4

Points = list[tuple[int, float]]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float

    @classmethod
    def from_values(cls, values: Iterable[float]) -> Axis:
        """Return an axis that covers `values`, with a step of 1, 2 or 5 times a power of ten."""
        all_values = list(values) or [0]
        low = min(all_values)
        high = max(*all_values, low + _MIN_AXIS_RANGE)
        magnitude = 10 ** math.floor(math.log10((high - low) / _TARGET_STEP_COUNT))
        candidate_steps = [magnitude * factor for factor in (1, 2, 5, 10)]
        step = next(step for step in candidate_steps if (high - low) / step <= _TARGET_STEP_COUNT + 0.5)
        return cls(math.floor(low / step) * step, math.ceil(high / step) * step, step)

    def to_percent(self, value: float) -> float:
        """Return the position of `value` along the axis, clipped to its ends."""
        percent = 100 * (value - self.low) / (self.high - self.low)
        return round(min(100, max(0, percent)), 2)

    def contains(self, value: float) -> bool:
        return self.low - 1e-9 <= value <= self.high + 1e-9

    @property
    def ticks(self) -> list[tuple[str, float]]:
        """The label and the position of each tick."""
        step_count = round((self.high - self.low) / self.step)
        values = [self.low + index * self.step for index in range(step_count + 1)]
        return [(self._format_tick(value), self.to_percent(value)) for value in values]

    def _format_tick(self, value: float) -> str:
        if self.step >= 1000 and value:
            return f"{value / 1000:g}k"
        return f"{round(value, 9):g}"


@dataclass(frozen=True)
class Marker:
    """A vertical line at an event. `kind` is also its CSS class."""

    kind: Literal["unfreeze", "skip", "rollback", "restart"]
    update: int
    label: str


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    lines: list[Points]
    """One for each seed."""
    markers: list[Marker]

    def format_points(self, line: Points) -> str:
        """Return the `points` attribute of an SVG polyline, without the points that are off the y axis."""
        return " ".join(
            f"{self.x.to_percent(update)},{100 - self.y.to_percent(value):.2f}"
            for update, value in line
            if self.y.contains(value)
        )


@dataclass(frozen=True)
class CurveCharts:
    row: ConfigurationRow
    dev_score: Chart
    loss: Chart


def compute_block_means(values: Sequence[float | None], max_points: int) -> Points:
    """Downsample per-update `values` to block means, each at its block's last update. None marks a skipped update."""
    block_size = max(1, math.ceil(len(values) / max_points))
    points = []
    for start in range(0, len(values), block_size):
        end = min(len(values), start + block_size)
        block = [value for value in values[start:end] if value is not None]
        if block:
            points.append((end, statistics.fmean(block)))
    return points


def build_curve_charts(rows: Sequence[ConfigurationRow], histories: Mapping[str, History]) -> list[CurveCharts]:
    """Return the charts of each of `rows`, with shared y axes. `histories` is by trial id."""
    metric = rows[0].metric
    score_lines = {
        trial_id: [(evaluation.update, evaluation.scores[metric]) for evaluation in history.evaluations]
        for trial_id, history in histories.items()
    }
    loss_lines = {
        trial_id: compute_block_means(history.losses, _MAX_LOSS_POINTS) for trial_id, history in histories.items()
    }
    score_axis = Axis.from_values(score for line in score_lines.values() for _, score in line)
    # The loss in the first 5% of the updates would flatten the rest of the curve.
    loss_axis = Axis.from_values(loss for line in loss_lines.values() for _, loss in line[len(line) // 20 :])

    charts = []
    for row in rows:
        markers = {(marker.kind, marker.update): marker for trial in row.trials for marker in _list_markers(trial)}
        last_updates = [histories[trial.id].update for trial in row.trials if trial.id in histories]
        event_updates = [marker.update for marker in markers.values() if marker.kind != "unfreeze"]
        update_axis = Axis.from_values([0, _MIN_UPDATE_RANGE, *last_updates, *event_updates])
        visible_markers = [marker for marker in markers.values() if update_axis.contains(marker.update)]
        scores = [score_lines.get(trial.id, []) for trial in row.trials]
        losses = [loss_lines.get(trial.id, []) for trial in row.trials]
        score_chart = Chart(update_axis, score_axis, scores, visible_markers)
        loss_chart = Chart(update_axis, loss_axis, losses, visible_markers)
        charts.append(CurveCharts(row, score_chart, loss_chart))
    return charts


def _list_markers(trial: TrialRow) -> list[Marker]:
    markers = []
    if trial.release is not None:
        markers.append(Marker("unfreeze", trial.release, "The encoder is unfrozen"))
    for intervention in trial.interventions:
        label = f"Seed {trial.seed}: {intervention.cause}"
        match intervention.kind:
            case "skip" | "rollback":
                markers.append(Marker(intervention.kind, intervention.update, label))
            case _:
                markers.append(Marker("restart", intervention.update, label))
    return markers
