"""Tests whether two configurations differ, treating both the seeds and the test set as random samples.

The variance of a difference is that of the seeds, pooled over the sweep because three seeds estimate it poorly, plus
that of the test set, from a jackknife over its clusters. It is tested with Student's t, at a conservative form of
Satterthwaite's degrees of freedom, with a Bonferroni correction over all pairs.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel
from scipy.special import chdtri, fdtri, stdtr, stdtrit

from panurge.results.metrics import get_metric_sign

ALPHA = 0.05
MAX_EXTRA_SEEDS = 50
# The confidence, in an F-test, above which a configuration uses its own seed variance instead of the pooled one.
_UNEQUAL_VARIANCE_LEVEL = 2 / 3
# The confidence level of the upper bounds that weight each variance in `_combine_variances`.
_VARIANCE_BOUND_LEVEL = 0.75


@dataclass(frozen=True)
class ScoreSample:
    """The scores of one system on one set."""

    trial_ids: tuple[str, ...]
    scores: np.ndarray
    """(seeds,): the score of each seed."""
    jackknife_scores: np.ndarray
    """(seeds, clusters): the score without each cluster of the test set."""
    test_degrees_of_freedom: float
    """The degrees of freedom of the jackknife's variance."""
    has_collapse: bool = False
    can_add_seeds: bool = True
    """False for a hypothesis file, which cannot be rerun with more seeds."""


class Variance(NamedTuple):
    value: float
    degrees_of_freedom: float

    @property
    def sum_of_squares(self) -> float:
        return self.value * self.degrees_of_freedom


class Difference(BaseModel):
    value: float
    interval: tuple[float, float] | None = None
    p: float | None = None
    """Bonferroni-corrected, as `interval` is. Both are None unless some configuration has two seeds."""
    test_margin: float
    """The half-width of the 95% interval from test-set noise alone."""
    more_seeds: int | None = None
    """The extra seeds on each side that would make this difference significant, if `MAX_EXTRA_SEEDS` would do."""

    @property
    def is_significant(self) -> bool:
        return self.p is not None and self.p < ALPHA


def compute_mean_interval(scores: Sequence[float], metric: str) -> tuple[float, float]:
    """Return Student's 95% interval for the mean of the seeds' `scores`, clipped to the range of `metric`."""
    margin = stdtrit(len(scores) - 1, 1 - ALPHA / 2) * np.std(scores, ddof=1) / math.sqrt(len(scores))
    max_score = 100 if get_metric_sign(metric) > 0 else None  # an error rate can exceed 100
    low, high = np.clip(np.mean(scores) + np.array([-margin, margin]), 0, max_score)
    return float(low), float(high)


def pool_seed_variance(samples: Iterable[ScoreSample]) -> Variance | None:
    """Return the variance of one seed's score, pooled over `samples`, or None if none has two seeds."""
    # Several decodings of the same trials are not more seeds.
    distinct_samples = {sample.trial_ids: sample for sample in samples}.values()
    replicated_samples = [sample for sample in distinct_samples if len(sample.scores) > 1]
    # A collapse would hide every other difference, so it counts only if there is no other estimate.
    pooled_samples = [sample for sample in replicated_samples if not sample.has_collapse] or replicated_samples
    variances = [variance for sample in pooled_samples if (variance := _estimate_variance(sample.scores))]
    if not variances:
        return None
    degrees_of_freedom = sum(variance.degrees_of_freedom for variance in variances)
    return Variance(sum(variance.sum_of_squares for variance in variances) / degrees_of_freedom, degrees_of_freedom)


def compute_difference(
    first: ScoreSample, second: ScoreSample, pooled_variance: Variance | None, pair_count: int = 1
) -> Difference:
    """Test the mean of `first` minus the mean of `second`.

    Args:
        first: The scores of one system.
        second: The scores of the other, on the same clusters.
        pooled_variance: The result of `pool_seed_variance` for all the systems compared.
        pair_count: The number of comparisons that could have been made, for the Bonferroni correction.
    """
    gap = float(first.scores.mean() - second.scores.mean())
    jackknife_gaps = first.jackknife_scores.mean(0) - second.jackknife_scores.mean(0)
    test_variance = Variance(float(jackknife_gaps.var() * (len(jackknife_gaps) - 1)), first.test_degrees_of_freedom)
    test_margin = stdtrit(test_variance.degrees_of_freedom, 1 - ALPHA / 2) * math.sqrt(test_variance.value)
    difference = Difference(value=gap, test_margin=test_margin)

    seed_variances = _compute_seed_variances(first, second, pooled_variance, extra_seeds=0)
    if seed_variances is None:
        return difference
    standard_error, degrees_of_freedom = _combine_variances([*seed_variances, test_variance])
    margin = float(stdtrit(degrees_of_freedom, 1 - ALPHA / 2 / pair_count) * standard_error)
    difference.interval = (gap - margin, gap + margin)
    if standard_error:
        difference.p = min(1.0, pair_count * 2 * float(stdtr(degrees_of_freedom, -abs(gap) / standard_error)))
    else:
        difference.p = float(gap == 0)
    if not difference.is_significant:
        difference.more_seeds = _estimate_extra_seeds(first, second, pooled_variance, pair_count, test_variance)
    return difference


def _estimate_variance(scores: np.ndarray) -> Variance | None:
    return Variance(float(scores.var(ddof=1)), len(scores) - 1) if len(scores) > 1 else None


def _compute_seed_variances(
    first: ScoreSample, second: ScoreSample, pooled_variance: Variance | None, extra_seeds: Any
) -> list[Variance] | None:
    """Return the independent components of the difference's seed variance, or None if it cannot be estimated.

    `extra_seeds`, an integer or an array of them, is added to the seed count of each side.
    """
    if first.trial_ids == second.trial_ids:  # one model, decoded in two ways
        paired_variance = _estimate_variance(first.scores - second.scores)
        if paired_variance is None:
            return None
        seed_count = len(first.scores) + extra_seeds
        return [Variance(paired_variance.value / seed_count, paired_variance.degrees_of_freedom + extra_seeds)]
    if pooled_variance is None:
        return None

    components = []
    remaining_pool = pooled_variance
    pool_weight = 0.0
    pool_extra_seeds = 0
    for sample in (first, second):
        variance = _estimate_variance(sample.scores)
        added_seeds = extra_seeds if sample.can_add_seeds else 0
        seed_count = len(sample.scores) + added_seeds
        if variance and _is_noisier_than_pool(variance, pooled_variance, sample.has_collapse):
            components.append(Variance(variance.value / seed_count, variance.degrees_of_freedom + added_seeds))
            if not sample.has_collapse:
                remaining_pool = _remove_from_pool(variance, remaining_pool) or remaining_pool
        else:
            pool_weight = pool_weight + 1 / seed_count
            pool_extra_seeds = pool_extra_seeds + added_seeds
    pooled_part = Variance(remaining_pool.value * pool_weight, remaining_pool.degrees_of_freedom + pool_extra_seeds)
    return [*components, pooled_part]


def _remove_from_pool(variance: Variance, pool: Variance) -> Variance | None:
    """Return `pool` without the contribution of `variance`, or None if that leaves nothing."""
    degrees_of_freedom = pool.degrees_of_freedom - variance.degrees_of_freedom
    if degrees_of_freedom <= 0:
        return None
    return Variance(max(0, pool.sum_of_squares - variance.sum_of_squares) / degrees_of_freedom, degrees_of_freedom)


def _is_noisier_than_pool(variance: Variance, pool: Variance, has_collapse: bool) -> bool:
    """Compare `variance` with the rest of `pool` in an F-test, or directly for a collapse, which is not pooled."""
    if has_collapse:
        return variance.value > pool.value
    rest = _remove_from_pool(variance, pool)
    if rest is None:
        return False
    critical_ratio = fdtri(variance.degrees_of_freedom, rest.degrees_of_freedom, _UNEQUAL_VARIANCE_LEVEL)
    return variance.value > max(1, critical_ratio) * rest.value


def _combine_variances(components: Sequence[Variance]) -> tuple[Any, Any]:
    """Return the standard error of a sum of independent components, and its degrees of freedom.

    Satterthwaite's formula overstates them whenever a variance from a few seeds is low by chance. So each component is
    weighted by an upper confidence bound of its variance, not by the estimate.
    """
    bounds = [
        component.sum_of_squares / chdtri(component.degrees_of_freedom, _VARIANCE_BOUND_LEVEL)
        for component in components
    ]
    denominator = sum(
        bound**2 / component.degrees_of_freedom for bound, component in zip(bounds, components, strict=True)
    )
    standard_error = np.sqrt(sum(component.value for component in components))
    degrees_of_freedom = np.maximum(1, sum(bounds) ** 2 / np.maximum(denominator, 1e-300))
    return standard_error, degrees_of_freedom


def _estimate_extra_seeds(
    first: ScoreSample, second: ScoreSample, pooled_variance: Variance | None, pair_count: int, test_variance: Variance
) -> int | None:
    """Return the fewest extra seeds on each side that would make the observed difference significant."""
    extra_seeds = np.arange(1, MAX_EXTRA_SEEDS + 1)
    if first.trial_ids == second.trial_ids:
        sides = [(first.jackknife_scores - second.jackknife_scores, first.can_add_seeds)]
    else:
        sides = [(sample.jackknife_scores, sample.can_add_seeds) for sample in (first, second)]

    # Seeds err on different utterances. That part of the test set's variance averages out, and the rest does not.
    variance_reduction = np.zeros(len(extra_seeds))
    for jackknife_scores, can_add_seeds in sides:
        seed_count, cluster_count = jackknife_scores.shape
        if seed_count > 1 and can_add_seeds:
            residuals = jackknife_scores - jackknife_scores.mean(1, keepdims=True)
            interaction_variance = residuals.var(0, ddof=1).mean() * (cluster_count - 1)
            variance_reduction += interaction_variance * (1 / seed_count - 1 / (seed_count + extra_seeds))
    reduced_values: Any = np.maximum(0, test_variance.value - variance_reduction)
    reduced_test_variance = Variance(reduced_values, test_variance.degrees_of_freedom)

    seed_variances = _compute_seed_variances(first, second, pooled_variance, extra_seeds) or []
    standard_errors, degrees_of_freedom = _combine_variances([*seed_variances, reduced_test_variance])
    t_values = abs(first.scores.mean() - second.scores.mean()) / np.maximum(standard_errors, 1e-150)
    is_significant = 2 * pair_count * stdtr(degrees_of_freedom, -t_values) < ALPHA
    return int(extra_seeds[is_significant.argmax()]) if is_significant.any() else None
