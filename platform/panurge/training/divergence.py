"""Divergence detection (`train.guard`): skipping updates, probing dev, detecting a collapse and planning a rollback.

Every decision is a pure function of the recipe and the history, so all ranks and all replays decide alike.

A dev probe decodes a fixed subset of dev. Its score is chrF or 100 - CER, so higher is better. A rising loss triggers
a probe but never a rollback by itself, because a healthy loss also jumps when the encoder is unfrozen.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from panurge.config.recipe import Recipe
from panurge.results.history import History
from panurge.results.schemas import Intervention

DEV_PROBE_UTTERANCE_COUNT = 128

# A spike is judged against this many recent updates, of which a minimum must have been applied.
_SPIKE_WINDOW_UPDATES = 100
_MIN_SPIKE_WINDOW_UPDATES = 20
_MIN_LOSS_SPIKE = 1.0

# This many skipped updates are a collapse.
_MAX_CONSECUTIVE_SKIPS = 5
_MAX_SKIPS_IN_WINDOW = 10
_SKIP_WINDOW_UPDATES = 20

# The loss has risen when its median over a block of updates exceeds that of the lowest recent block by this much.
_LOSS_BLOCK_UPDATES = 20
_LOSS_BLOCK_COUNT = 50
_LOSS_RISE_FACTOR = 1.25
_LOSS_RISE_MARGIN = 0.05

# Dev is probed at these offsets from unfreezing, then regularly until the settling period after the encoder's warm-up.
_EARLY_PROBE_OFFSETS = (25, 50, 150)
_PROBE_INTERVAL_UPDATES = 100
_SETTLING_UPDATES = 200

# A sharp drop leaves less than this fraction of the peak score and loses this many points (fewer if the loss rose).
_SHARP_DROP_FRACTION = 0.7
_SHARP_DROP_POINTS = 10
_SHARP_DROP_POINTS_WITH_LOSS_RISE = 5
# A decoder that ignores its input scores near chance, which may be just below the peak. Its loss stays high.
_SUSTAINED_DROP_FRACTION = 0.9
# A checkpoint whose probe score is below this fraction of the peak is no rollback target.
_HEALTHY_FRACTION = 0.85
# A probe counts toward the peak score only if at most this fraction of its outputs are degenerate.
_MAX_DEGENERATE_FRACTION = 0.5

# Every model starts by giving one output for all inputs. These thresholds separate that from a collapse.
_MIN_LEARNED_SCORE = 15
_MIN_UPDATES_FOR_FINAL_DIAGNOSIS = 100
_MIN_UPDATES_BEFORE_ABORT = 1000
_DEGENERATE_EVALUATIONS_BEFORE_ABORT = 3

# After a collapse that unfreezing caused, the encoder's learning rate is divided by the first of these, and is at most
# the head's divided by the second.
_ENCODER_RATE_DIVISOR = 10
_MIN_HEAD_TO_ENCODER_RATE_RATIO = 30


class _SpikeFactors(NamedTuple):
    """A spike exceeds both of these multiples of the recent values."""

    of_median: float
    of_max: float


_LOSS_SPIKE = _SpikeFactors(of_median=3, of_max=1.5)
_GRADIENT_NORM_SPIKE = _SpikeFactors(of_median=10, of_max=3)


class _LossRise(NamedTuple):
    lowest: float
    latest: float


@dataclass(frozen=True)
class UpdateLimits:
    """An update is skipped unless its loss and gradient norm are below these limits."""

    loss: float = math.inf
    gradient_norm: float = math.inf
    rate_factors: Mapping[str, float] = field(default_factory=dict)
    """The multiplier of the scheduled learning rate, for "head" and "encoder"."""


def compute_update_limits(recipe: Recipe, history: History) -> UpdateLimits:
    """Return the limits for the update that follows `history`."""
    if not recipe.guard:
        return UpdateLimits()
    # The encoder's gradient joins the norm when it is unfrozen, so earlier values are not comparable.
    phase_start = recipe.freeze_encoder_updates if history.update >= recipe.freeze_encoder_updates else 0
    window_start = max(history.update - _SPIKE_WINDOW_UPDATES, phase_start)
    min_norm_spike = _GRADIENT_NORM_SPIKE.of_median * recipe.clip_norm
    return UpdateLimits(
        loss=_compute_spike_limit(history.losses[window_start:], _LOSS_SPIKE, _MIN_LOSS_SPIKE),
        gradient_norm=_compute_spike_limit(history.gradient_norms[window_start:], _GRADIENT_NORM_SPIKE, min_norm_spike),
        rate_factors=_get_rate_factors(history),
    )


def _compute_spike_limit(window: list[float | None], factors: _SpikeFactors, min_limit: float) -> float:
    values = [value for value in window if value is not None]
    if len(values) < _MIN_SPIKE_WINDOW_UPDATES:
        return math.inf
    return max(factors.of_median * median(values), factors.of_max * max(values), min_limit)


def _get_rate_factors(history: History) -> dict[str, float]:
    rollbacks = history.rollbacks
    return rollbacks[-1].rates if rollbacks else {"head": 1.0, "encoder": 1.0}


def make_skip_intervention(update: int, loss: float, gradient_norm: float) -> Intervention:
    is_finite = math.isfinite(loss) and math.isfinite(gradient_norm)
    cause = f"a spike: loss {loss:.3g}, gradient norm {gradient_norm:.3g}" if is_finite else "not finite"
    return Intervention(kind="skip", update=update, cause=cause)


def _find_loss_rise(history: History, block_count: int = 1) -> _LossRise | None:
    """Return the rise of the loss if each of the last `block_count` blocks is above the lowest recent block."""
    losses = [loss for loss in history.losses[-_LOSS_BLOCK_UPDATES * _LOSS_BLOCK_COUNT :] if loss is not None]
    block_ends = range(len(losses), _LOSS_BLOCK_UPDATES - 1, -_LOSS_BLOCK_UPDATES)  # latest first
    medians = [median(losses[end - _LOSS_BLOCK_UPDATES : end]) for end in block_ends]
    if medians and min(medians[:block_count]) > _LOSS_RISE_FACTOR * min(medians) + _LOSS_RISE_MARGIN:
        return _LossRise(lowest=min(medians), latest=medians[0])
    return None


def should_probe_dev(recipe: Recipe, history: History) -> bool:
    """Return whether the last update needs a dev probe, in addition to the probe that each evaluation includes."""
    if not recipe.guard:
        return False
    offset = history.update - recipe.freeze_encoder_updates
    is_settling = recipe.unfreezes_encoder and 0 <= offset <= recipe.encoder_warmup_updates + _SETTLING_UPDATES
    if is_settling and (offset in _EARLY_PROBE_OFFSETS or offset % _PROBE_INTERVAL_UPDATES == 0):
        return True
    updates_since_probe = history.update - history.looks[-1].update if history.looks else 0
    if updates_since_probe < 2 * _LOSS_BLOCK_UPDATES or history.update % _LOSS_BLOCK_UPDATES:
        return False
    return _find_loss_rise(history) is not None


def detect_collapse(recipe: Recipe, history: History) -> str | None:
    """Return the evidence, as a clause, if the last update shows that the model has collapsed."""
    if _has_too_many_skips(history):
        return "the loss or the gradient norm repeatedly spiked or was not finite"
    if not recipe.guard or not history.looks or history.looks[-1].update != history.update:
        return None

    *earlier_probes, probe = history.looks
    valid_scores = [earlier.skill for earlier in earlier_probes if earlier.flaws.total <= _MAX_DEGENERATE_FRACTION]
    peak = max(valid_scores, default=0)
    rise = _find_loss_rise(history)
    rise_clause = f", and the loss rose from {rise.lowest:.3g} to {rise.latest:.3g}" if rise else ""

    if probe.flaws.is_degenerate:
        had_learned = peak >= _MIN_LEARNED_SCORE and history.update > recipe.warmup_updates
        is_regression = bool(valid_scores) and (rise is not None or had_learned)
        if is_regression or _is_persistently_degenerate(recipe, history):
            return f"{probe.flaws}{rise_clause}"

    min_drop_points = _SHARP_DROP_POINTS_WITH_LOSS_RISE if rise else _SHARP_DROP_POINTS
    is_sharp_drop = probe.skill < min(_SHARP_DROP_FRACTION * peak, peak - min_drop_points)
    is_below_peak = probe.skill < min(_SUSTAINED_DROP_FRACTION * peak, peak - 1)
    if is_sharp_drop or (is_below_peak and _find_loss_rise(history, block_count=2)):
        return f"the character-level dev score fell from {peak:.0f} to {probe.skill:.0f}{rise_clause}"
    return None


def _has_too_many_skips(history: History) -> bool:
    consecutive_count = history.losses[-_MAX_CONSECUTIVE_SKIPS:].count(None)
    window_count = history.losses[-_SKIP_WINDOW_UPDATES:].count(None)
    return consecutive_count == _MAX_CONSECUTIVE_SKIPS or window_count >= _MAX_SKIPS_IN_WINDOW


def _is_persistently_degenerate(recipe: Recipe, history: History) -> bool:
    """Return whether the last few evaluations were all degenerate, long after training began."""
    threshold = max(recipe.warmup_end_update, _MIN_UPDATES_BEFORE_ABORT)
    flags = [evaluation.degenerate for evaluation in history.evaluations if evaluation.update > threshold]
    return flags[-_DEGENERATE_EVALUATIONS_BEFORE_ABORT:].count(True) == _DEGENERATE_EVALUATIONS_BEFORE_ABORT


def find_final_diagnosis(history: History) -> str | None:
    """Return why a trial that has ended counts as collapsed, or None if it is healthy."""
    if history.diagnosis:
        return history.diagnosis
    ends_degenerate = bool(history.evaluations) and history.evaluations[-1].degenerate
    if not ends_degenerate or history.update < _MIN_UPDATES_FOR_FINAL_DIAGNOSIS:
        return None
    evidence = history.looks[-1].flaws if history.looks else "the model gave the same output for most of dev"
    return f"At update {history.evaluations[-1].update}, {evidence}."


def _list_healthy_updates(recipe: Recipe, history: History) -> list[int]:
    """Return the valid rollback targets, in ascending order.

    Checkpoints taken on a timer are excluded, because they differ between runs.
    """
    unhealthy = set(history.lost)
    peak = 0.0
    for probe in history.looks:
        peak = max(peak, probe.skill)
        if probe.skill < min(_HEALTHY_FRACTION * peak, peak - _SHARP_DROP_POINTS_WITH_LOSS_RISE):
            unhealthy.add(probe.update)
    candidates = {evaluation.update for evaluation in history.evaluations if not evaluation.degenerate}
    if recipe.unfreezes_encoder and recipe.freeze_encoder_updates <= history.update:
        candidates.add(recipe.freeze_encoder_updates)
    return sorted((candidates - unhealthy) | {0})


def can_roll_back(recipe: Recipe, history: History) -> bool:
    return recipe.guard and len(history.rollbacks) < recipe.max_rollbacks


def plan_rollback(recipe: Recipe, history: History, cause: str) -> Intervention:
    """Choose the checkpoint to return to after a collapse, and the lower learning rates to continue with."""
    previous_targets = [rollback.back_to or 0 for rollback in history.rollbacks]
    target = _select_rollback_target(recipe, history, previous_targets)
    rate_factors = _reduce_rate_factors(recipe, history, target, is_repeated_target=target in previous_targets)
    return Intervention(kind="rollback", update=history.update, cause=cause, back_to=target, rates=rate_factors)


def _select_rollback_target(recipe: Recipe, history: History, previous_targets: list[int]) -> int:
    *earlier, latest = (update for update in _list_healthy_updates(recipe, history) if update < history.update)
    # A second collapse from one checkpoint may have begun before it. Only one earlier checkpoint is retained.
    has_just_failed = bool(previous_targets) and latest == previous_targets[-1] == max(previous_targets)
    has_earlier_checkpoint = bool(earlier) and earlier[-1] > 0
    if has_just_failed and has_earlier_checkpoint and latest != recipe.freeze_encoder_updates:
        return earlier[-1]
    return latest


def _reduce_rate_factors(recipe: Recipe, history: History, target: int, is_repeated_target: bool) -> dict[str, float]:
    factors = dict(_get_rate_factors(history))
    frozen_count = recipe.freeze_encoder_updates
    is_unfrozen = history.update > frozen_count
    is_caused_by_unfreezing = is_unfrozen and target <= frozen_count + recipe.encoder_warmup_updates + _SETTLING_UPDATES
    if not is_caused_by_unfreezing:
        factors["head"] /= 2
        if is_unfrozen:
            factors["encoder"] /= 2
        return factors

    # A tenth of a rate that is far too high would still degrade the encoder, too slowly to be detected.
    head_rate = recipe.learning_rate * factors["head"]
    max_encoder_factor = head_rate / _MIN_HEAD_TO_ENCODER_RATE_RATIO / recipe.encoder_learning_rate
    factors["encoder"] = min(factors["encoder"] / _ENCODER_RATE_DIVISOR, max_encoder_factor)
    has_head_trained_stably = 0 < frozen_count <= target
    if is_repeated_target or not has_head_trained_stably:
        factors["head"] /= 2
    return factors


def format_diagnosis(recipe: Recipe, history: History, cause: str) -> str:
    """Return the error message of a trial that ends in a collapse with this `cause`."""
    summary = f"At update {history.update}, {cause}."
    rollback_count = len(history.rollbacks)
    if not rollback_count:
        return summary
    noun = "rollback" if rollback_count == 1 else "rollbacks"
    is_unfrozen = history.update > recipe.freeze_encoder_updates
    advice_start = "Keep the encoder frozen for longer, lower" if is_unfrozen else "Lower"
    return (
        f"{summary} {rollback_count} {noun} to lower learning rates did not help. "
        f"{advice_start} train.learning_rate, lengthen the warm-up, or check the corpus."
    )


def select_retained_updates(recipe: Recipe, history: History, previous_update: int | None) -> set[int]:
    """Return the updates whose checkpoints must not be deleted yet.

    These are the checkpoints that training may resume from or roll back to, and for each of those, the best checkpoint
    and the ones to average at that point. `previous_update` is the fallback in case the latest checkpoint is damaged.
    """
    resume_points = {history.update, previous_update or 0}
    if recipe.guard:
        resume_points.update(_list_healthy_updates(recipe, history)[-2:])
    retained = set(resume_points)
    for update in resume_points:
        retained.update(*history.list_averaging_candidates(recipe, update))
        if best := history.find_best_evaluation(recipe, update):
            retained.add(best.update)
    return retained
