"""Counts a sweep's configurations, and rejects a sweep that is too large, or too small for its settings."""

import math
from collections.abc import Mapping

from panurge.config.mistakes import Mistake
from panurge.config.parsing import Entry
from panurge.config.schema.sweep import MAX_TRIALS, Sweep
from panurge.config.search_space import find_range, list_swept_keys
from panurge.config.stages import STAGES, split_stage


def compute_max_configurations(sweep: Sweep, axes: Mapping[str, Entry], stage_count: int) -> int:
    """Return the size of the grid or, for a sampled search, the number of configurations to sample."""
    combination_count = math.prod(_count_values(axis) for axis in axes.values())
    if sweep.is_sampled:
        return int(min(combination_count, sweep.compute_max_samples(stage_count)))
    return int(combination_count)


def _count_values(axis: Entry) -> float:
    value_range = find_range(axis)
    if value_range is None:
        return len(axis.value)
    return value_range.high - value_range.low + 1 if value_range.kind == "integer" else math.inf


def find_size_mistakes(
    sweep: Sweep, axes: Mapping[str, Entry], stage_count: int, key_locations: Mapping[str, str], default_location: str
) -> list[Mistake]:
    """Return the mistakes in the size of a sweep. If there are any, its grid may be too large to enumerate."""
    swept_keys = tuple(split_stage(key).key for axis in axes.values() for key in list_swept_keys(axis))
    range_axes = [axis for axis in axes.values() if find_range(axis)]
    if range_axes and not sweep.is_sampled:
        message = "a grid cannot try all of a range. Set sweep.search to random or optuna."
        return [Mistake(axis.location, message, swept_keys, depends_on=("sweep.search",)) for axis in range_axes]
    return [
        Mistake(key_locations.get(key, default_location), message, swept_keys, depends_on=("sweep", STAGES))
        for key, message in _check_counts(sweep, axes, stage_count).items()
    ]


def _check_counts(sweep: Sweep, axes: Mapping[str, Entry], stage_count: int) -> dict[str, str]:
    """Return a message for each key whose value does not fit the number of configurations or trials."""
    if sweep.is_sampled and not axes:
        return {"sweep.search": "sweep.search has no effect, since there is no sweep.space."}
    configuration_count = compute_max_configurations(sweep, axes, stage_count)
    trial_count = sweep.count_trials(configuration_count) * stage_count
    if trial_count > MAX_TRIALS:
        return {"sweep.space": f"this sweep has more than {MAX_TRIALS} trials. Shorten its lists."}

    messages = {}
    if sweep.max_trials and trial_count > sweep.max_trials:
        advice = "Lower sweep.configurations" if sweep.is_sampled else "Set sweep.search to random or optuna"
        messages["sweep.max_trials"] = (
            f"this sweep has {trial_count} trials, and sweep.max_trials is {sweep.max_trials}. "
            f"{advice}, or use fewer seeds."
        )
    if sweep.has_finalists and configuration_count <= sweep.finalists:
        key = "sweep.halving" if sweep.halving else "sweep.search_seeds"
        messages[key] = (
            f"{key} has no effect, since all {configuration_count} configurations are finalists. "
            "Lower sweep.finalists, or set this key to null."
        )
    if sweep.search == "optuna" and configuration_count <= sweep.parallel:
        messages["sweep.search"] = (
            f"Optuna would sample all {configuration_count} configurations at once, and learn nothing. "
            "Lower sweep.parallel, or set sweep.search to random."
        )
    return messages
