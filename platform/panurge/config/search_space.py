"""The axes of a sweep, which are the entries under `sweep.space`.

An axis is one of:
- a list of values or a numeric range, under a key;
- a list of mappings whose keys change together, under a section's name. Each may have a `name`;
- a list of variants, under a name of the user's choice. A variant sets any keys, and must have a `name`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from panurge.config.key_validation import KEYS, SECTIONS, SPACE, check_key, find_equivalent_key, is_replaced_by
from panurge.config.mistakes import JobFileError, Mistake, MistakeCollector, is_within, make_error
from panurge.config.parsing import Entries, Entry, flatten_keys
from panurge.config.stages import STAGES, split_stage

# The keys and sections that cannot be swept, with the reason.
_UNSWEEPABLE = {
    "data.corpus": "scores on different test sets cannot be compared. Make it two jobs",
    "data.dev": "scores on different dev sets cannot be compared. Make it two jobs",
    "data.test": "scores on different test sets cannot be compared. List them all under data.test",
    "data.layout": "scores on different corpora cannot be compared. Make it two jobs",
    "data.columns": "scores against different references cannot be compared. Make it two jobs",
    "data.segmentation": "scores on different segmentations cannot be compared. Make it two jobs",
    "train.select_by": "one report ranks by one score. Make it two jobs",
    "cluster": "the cluster changes a trial's speed, not its model",
    "sweep": "list seeds under sweep.seeds",
    "report": "a job has one report",
    "name": "a job has one name",
    "storage": "a job has one store",
}
_RANGE_KINDS = ("uniform", "log_uniform", "integer")
_MAX_RANGE_MAGNITUDE = 1e15
_MAX_VARIANT_NAME_LENGTH = 60

SearchPoint = dict[str, int | float]
"""A choice for each axis: an index into its list, or a number within its range."""


@dataclass(frozen=True)
class Range:
    """A numeric range that includes both bounds."""

    kind: str
    low: float
    high: float


def find_range(axis: Entry) -> Range | None:
    """Return the range of `axis`, or None if it is a list."""
    if not isinstance(axis.value, dict):
        return None
    ((kind, bounds),) = axis.value.items()
    return Range(kind, *bounds)


def list_choices(axis: Entry) -> list[int | float]:
    """Return the indices of a list, or the two bounds of a range."""
    if value_range := find_range(axis):
        return [value_range.low, value_range.high]
    return list(range(len(axis.value)))


def get_axis_values(axis: Entry, choice: int | float) -> dict[str, Any]:
    """Return the job keys that `choice` sets on `axis`, with their values."""
    value = choice if find_range(axis) else axis.value[int(choice)]
    if isinstance(value, dict) and axis.key not in KEYS:
        value = {key: child for key, child in value.items() if key != "name"}
    leaves = flatten_keys(value, "" if _has_variants(axis) else axis.key)
    return {key: leaf for key, leaf in leaves if leaf != {} or key not in SECTIONS}


def list_axis_values(axis: Entry) -> list[dict[str, Any]]:
    """Return `get_axis_values` for each choice of `axis`."""
    return [get_axis_values(axis, choice) for choice in list_choices(axis)]


def list_swept_keys(axis: Entry) -> list[str]:
    """Return the job keys that any choice of `axis` sets."""
    return list(dict.fromkeys(key for values in list_axis_values(axis) for key in values))


def find_choice_name(axis: Entry, choice: int | float) -> str | None:
    value = None if find_range(axis) else axis.value[int(choice)]
    return str(value["name"]) if isinstance(value, dict) and "name" in value else None


def remove_swept_key(axes: Entries, removed_key: str) -> None:
    """Remove what `removed_key` replaces from every axis, and delete an axis that then sets nothing."""
    for axis in list(axes.values()):
        original = list_axis_values(axis)
        remaining = [
            {key: value for key, value in values.items() if not is_replaced_by(key, removed_key)} for values in original
        ]
        if remaining == original:
            continue
        if not any(remaining):
            del axes[axis.key]
            continue
        items = []
        for index, values in enumerate(remaining):
            item = {key.removeprefix(f"{axis.key}."): value for key, value in values.items()}
            if name := find_choice_name(axis, index):
                item["name"] = name
            items.append(item)
        axes[axis.key] = replace(axis, value=items)


def add_axes(axes: Entries, entries: Iterable[Entry], collector: MistakeCollector) -> None:
    """Add the `sweep.space` entries of one file or override to `axes`, and the mistakes in them to `collector`.

    They replace earlier axes that set the same keys, but must not overlap each other.
    """
    axis_by_swept_key: Entries = {}
    for entry in entries:
        axis = replace(entry, key=entry.key.removeprefix(f"{SPACE}."))
        try:
            _add_axis(axes, _parse_range(axis), axis_by_swept_key)
        except JobFileError as error:
            # The whole axis is dropped, so none of its keys has the intended value.
            dropped_keys = (SPACE, *_guess_swept_keys(axis))
            for mistake in error.mistakes:
                collector.add(replace(mistake, invalid_keys=mistake.invalid_keys + dropped_keys))


def _has_variants(axis: Entry) -> bool:
    has_custom_name = "." not in axis.key and axis.key not in {*KEYS, *SECTIONS, STAGES}
    return has_custom_name and isinstance(axis.value, list) and all(isinstance(item, dict) for item in axis.value)


def _guess_swept_keys(axis: Entry) -> list[str]:
    """Return the job keys that an invalid `axis` was meant to set."""
    keys = list_swept_keys(axis) if _has_variants(axis) else [axis.key]
    return [split_stage(key).key for key in keys]


def _add_axis(axes: Entries, axis: Entry, axis_by_swept_key: Entries) -> None:
    replaced_axis = axes.pop(axis.key, None)
    if axis.value is None:
        if not replaced_axis:
            check_key(axis.key, None, axis.location)
        return
    _validate_axis(axis)
    swept_keys = list_swept_keys(axis)
    for other_key, other_axis in axis_by_swept_key.items():
        for key in swept_keys:
            if is_replaced_by(other_key, key):
                raise make_error(axis.location, f"{key} is already swept, by {other_axis.key}. Keep one of the two.")
    if any(other_axis.key == axis.key for other_axis in axis_by_swept_key.values()):
        raise make_error(
            axis.location, f"{axis.key} is already swept, by another list of that name. Keep one of the two."
        )
    for key in swept_keys:
        remove_swept_key(axes, key)
        axis_by_swept_key[key] = axis
    axes[axis.key] = axis


def _parse_range(axis: Entry) -> Entry:
    """Convert the flat entry `KEY.uniform: [low, high]` to an axis of KEY. Any other axis is returned unchanged."""
    if axis.key.startswith("variants."):
        raise make_error(axis.location, "variants is a list, such as [{name: small, model.decoder.layers: 2}].")
    key, _, kind = axis.key.rpartition(".")
    if split_stage(key).key not in KEYS or axis.value is None:
        return axis
    if kind not in _RANGE_KINDS:
        raise make_error(
            axis.location,
            f"{key} takes a list, or a range such as {{log_uniform: [1e-5, 1e-3]}}. "
            f"A range is {', '.join(_RANGE_KINDS[:-1])} or {_RANGE_KINDS[-1]}.",
        )
    bounds = axis.value
    if not _is_ordered_pair(bounds):
        raise make_error(axis.location, f"{kind} takes two numbers, the lower first, such as [1, 3].")
    if kind == "log_uniform" and bounds[0] <= 0:
        raise make_error(axis.location, "log_uniform takes numbers above 0.")
    if kind == "integer":
        if any(bound != math.floor(bound) for bound in bounds):
            raise make_error(axis.location, "integer takes whole numbers.")
        bounds = [int(bound) for bound in bounds]
    return replace(axis, key=key, value={kind: bounds})


def _is_ordered_pair(bounds: Any) -> bool:
    if not isinstance(bounds, list) or len(bounds) != 2:
        return False
    is_numeric = all(type(bound) in (int, float) and abs(bound) < _MAX_RANGE_MAGNITUDE for bound in bounds)
    return is_numeric and bounds[0] < bounds[1]


def _validate_axis(axis: Entry) -> None:
    is_list = isinstance(axis.value, list) and axis.value
    is_range = isinstance(axis.value, dict) and axis.value
    if not is_list and not is_range:
        check_key(axis.key, None, axis.location)
        raise make_error(axis.location, f"under {SPACE}, {axis.key} takes a list of values to try, such as [1, 2].")
    _validate_names(axis)

    collector = MistakeCollector()
    with collector.raise_on_exit():
        all_values = list_axis_values(axis)
        for index, values in enumerate(all_values):
            for key in values:
                with collector.collect_errors():
                    _validate_swept_key(key, values, axis.location)
            if values in all_values[:index]:
                message = f"{axis.key} lists {axis.value[index]} twice. For replicates, use sweep.seeds."
                collector.add(Mistake(axis.location, message))


def _validate_swept_key(key: str, values: dict[str, Any], location: str) -> None:
    check_key(key, values[key], location)
    inner_key = split_stage(key).key
    for unsweepable_key, reason in _UNSWEEPABLE.items():
        if is_within(inner_key, unsweepable_key):
            raise make_error(location, f"{key} cannot be swept: {reason}.")
    equivalent_key = find_equivalent_key(key)
    if equivalent_key in values:
        first_key, second_key = (name for name in values if name in (key, equivalent_key))
        raise make_error(location, f"{first_key} and {second_key} set the same quantity. Keep one.")


def _validate_names(axis: Entry) -> None:
    names = [find_choice_name(axis, choice) for choice in list_choices(axis)]
    if not any(names):
        if not _has_variants(axis):
            return
        if axis.key != "variants":
            check_key(axis.key, None, axis.location)  # without names, it is a misspelled section
    for index, name in enumerate(names):
        if not name or type(axis.value[index]["name"]) not in (str, int, float) or len(name) > _MAX_VARIANT_NAME_LENGTH:
            message = f"each item of {axis.key} needs a name, of up to {_MAX_VARIANT_NAME_LENGTH} characters."
            raise make_error(axis.location, message)
        if name in names[:index]:
            raise make_error(axis.location, f"{axis.key} has two items named {name}.")
