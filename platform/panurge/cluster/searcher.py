"""Samples points of a search space with Tune's Optuna searcher.

A Tuner would report single trials to the searcher. Here the driver queries it, and reports means over seeds.
"""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from panurge.config.parsing import Entry
from panurge.config.search_space import SearchPoint, find_range, list_choices

# Optuna's default of 10 random points would be most of a search whose trials take hours.
_STARTUP_POINT_COUNT = 4


def suggest_points(
    axes: Mapping[str, Entry], history: Sequence[tuple[SearchPoint, float]], seed: int
) -> Iterator[SearchPoint]:
    """Yield points indefinitely, possibly with repeats.

    Args:
        axes: The values or the range of each job key.
        history: Evaluated points with their objectives, where higher is better. If it is empty, points are random.
        seed: The sampler's seed.
    """
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # Tune would read a slash in a key as nesting.
    aliases = {key: f"axis{index}" for index, key in enumerate(sorted(axes))}
    with warnings.catch_warnings(action="ignore"):
        # `constant_liar=True` stops TPE from suggesting near-identical points within one batch.
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_STARTUP_POINT_COUNT, constant_liar=True)
    space = {alias: _make_distribution(axes[key]) for key, alias in aliases.items()}
    searcher = OptunaSearch(space, metric="objective", mode="max", sampler=sampler)
    for point, objective in history:
        searcher.add_evaluated_point({aliases[key]: value for key, value in point.items()}, objective)
    for index in itertools.count():
        suggestion = searcher.suggest(str(index))
        yield {key: _round_value(axes[key], suggestion[alias]) for key, alias in aliases.items()}


def _make_distribution(axis: Entry) -> Any:
    from optuna import distributions

    value_range = find_range(axis)
    if not value_range:
        return distributions.CategoricalDistribution(list_choices(axis))
    if value_range.kind == "integer":
        return distributions.IntDistribution(int(value_range.low), int(value_range.high))
    return distributions.FloatDistribution(value_range.low, value_range.high, log=value_range.kind == "log_uniform")


def _round_value(axis: Entry, value: int | float) -> int | float:
    """Round a continuous `value` to three significant digits, so that the value in a report gives the same trial id."""
    value_range = find_range(axis)
    if not value_range or value_range.kind == "integer":
        return value
    return min(value_range.high, max(value_range.low, float(f"{value:.3g}")))
