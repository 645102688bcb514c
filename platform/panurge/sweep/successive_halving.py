"""The rungs at which successive halving compares configurations, and a trial's score at each.

A rung is measured in seconds of training audio, so that different batch sizes are compared fairly. Only a trial's own
evaluations are used, so pausing and resuming it gives the same weights as training it without interruption.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from panurge.config.recipe import Recipe
from panurge.config.schema.sweep import Sweep
from panurge.results.history import History
from panurge.results.metrics import make_ranking_key

# An evaluation within this fraction of a rung counts as being at the rung, which avoids training up to the next one.
_RUNG_TOLERANCE = 0.03


@dataclass(frozen=True)
class TrialSchedule:
    """Converts between a trial's updates and the seconds of audio that it has trained on."""

    recipe: Recipe
    update_seconds: float
    """The mean seconds of audio in an update."""

    @property
    def total_seconds(self) -> float:
        return self.recipe.max_updates * self.update_seconds

    @property
    def eval_interval_seconds(self) -> float:
        return self.recipe.eval_every_updates * self.update_seconds

    @property
    def earliest_rung(self) -> float:
        """The first evaluation that is past both warm-ups, and at least one interval past the encoder's unfreezing."""
        recipe = self.recipe
        interval = recipe.eval_every_updates
        # A ranking at the very end of the warm-up is a poor predictor of the final one.
        after_warmup = recipe.warmup_updates + min(recipe.warmup_updates, interval)
        after_unfreezing = recipe.freeze_encoder_updates + interval if recipe.unfreezes_encoder else 0
        earliest_update = max(1, after_warmup, recipe.warmup_end_update, after_unfreezing)
        return min(self.total_seconds, math.ceil(earliest_update / interval) * interval * self.update_seconds)

    def compute_rung_update(self, rung: float) -> float:
        """Return the update at `rung`, which is fractional unless an evaluation is close to it."""
        interval = self.recipe.eval_every_updates
        update = rung / self.update_seconds
        nearest_evaluation = round(update / interval) * interval
        if abs(nearest_evaluation - update) <= _RUNG_TOLERANCE * update:
            update = nearest_evaluation
        return min(self.recipe.max_updates, update)

    def compute_pause_update(self, rung: float) -> int | None:
        """Return the first evaluation at or after `rung`, or None if the trial should train to its end."""
        interval = self.recipe.eval_every_updates
        update = math.ceil(self.compute_rung_update(rung) / interval) * interval
        return update if update < self.recipe.max_updates else None

    def interpolate_best_scores(self, history: History, rung: float) -> list[float]:
        """Return the best dev scores so far, interpolated between the evaluations around `rung`. Higher is better."""
        scores_by_update = {}
        for evaluation in history.evaluations:
            if best := history.find_best_evaluation(self.recipe, max_update=evaluation.update):
                scores_by_update[evaluation.update] = make_ranking_key(best.scores, self.recipe.select_by)
        rung_update = self.compute_rung_update(rung)
        metric_curves = zip(*scores_by_update.values(), strict=True)
        return [float(np.interp(rung_update, list(scores_by_update), curve)) for curve in metric_curves]


def compute_halving_rungs(
    schedules: Sequence[TrialSchedule], configuration_count: int, factor: int, finalist_count: int
) -> list[float]:
    """Return the rungs, evenly spaced on a log scale and rounded to the longest evaluation interval in `schedules`.

    There may be fewer than it takes to reduce `configuration_count` to `finalist_count`, if training is too short.
    """
    round_count = _count_rounds(configuration_count, factor, finalist_count)
    total_seconds = max(schedule.total_seconds for schedule in schedules)
    earliest_rung = max(schedule.earliest_rung for schedule in schedules)
    interval_seconds = max(schedule.eval_interval_seconds for schedule in schedules)
    first_rung = max(earliest_rung, total_seconds / factor**round_count)

    rungs: list[float] = []
    for round_index in range(round_count):
        ideal_rung = first_rung * (total_seconds / first_rung) ** (round_index / round_count)
        rung = max(earliest_rung, round(ideal_rung / interval_seconds) * interval_seconds)
        previous_rung = rungs[-1] if rungs else 0
        if previous_rung * (1 + _RUNG_TOLERANCE) < rung < total_seconds * (1 - _RUNG_TOLERANCE):
            rungs.append(rung)
    return rungs


def compute_search_cost(sweep: Sweep, configuration_count: int, rung_fractions: Sequence[float]) -> float:
    """Return the cost of the search in full-length trials. `rung_fractions` are its rungs as fractions of a trial."""
    remaining_count = configuration_count
    cost_per_seed = 0.0
    for round_fraction in np.diff([0, *rung_fractions, 1]).tolist():
        cost_per_seed += remaining_count * round_fraction
        survivor_count = max(sweep.finalists, math.ceil(remaining_count / (sweep.halving or 1)))
        remaining_count = min(remaining_count, survivor_count)
    saving = (configuration_count - cost_per_seed) * sweep.initial_seed_count
    return sweep.count_trials(configuration_count) - saving


def _count_rounds(configuration_count: int, factor: int, finalist_count: int) -> int:
    round_count = 0
    while configuration_count > finalist_count:
        configuration_count = math.ceil(configuration_count / factor)
        round_count += 1
    return round_count
