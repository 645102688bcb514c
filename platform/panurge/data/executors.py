"""Divides work on many files into tasks, for whichever `map` function the caller has."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

# It returns results in order. It may run the function in other processes, and must start none for an empty list.
MapFunction = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]


class TaskError(Exception):
    """A task's worker died or failed repeatedly, for a reason other than its input."""


def make_lazy_map(create_map: Callable[[], MapFunction]) -> MapFunction:
    """Return a map function that calls `create_map` once, when it is first given items."""
    get_map = cache(create_map)
    return lambda function, items: get_map()(function, items) if items else []


def batch_by_weight[Item](items: Iterable[Item], get_weight: Callable[[Item], float]) -> Iterator[list[Item]]:
    """Yield consecutive batches of `items`. A batch ends when its total weight reaches 1."""
    batch = []
    total_weight = 0.0
    for item in items:
        batch.append(item)
        total_weight += get_weight(item)
        if total_weight >= 1:
            yield batch
            batch = []
            total_weight = 0.0
    if batch:
        yield batch
