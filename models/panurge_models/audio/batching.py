"""Splits a set of utterances into batches: by total duration if they are packed, by similar length if padded."""

from collections.abc import Iterator, Sequence

import numpy as np

# The cost of one more padded batch, as a fraction of a full one. Lower gives less padding and smaller batches.
_BATCH_COST = 0.04


def group_by_total_duration(seconds: np.ndarray, batch_seconds: float) -> list[np.ndarray]:
    """Return batches of indices, longest first. A batch's total fits `batch_seconds` unless it is one utterance."""
    order = np.argsort(-seconds, kind="stable")
    batches = []
    while len(order):
        count = max(1, int(np.searchsorted(seconds[order].cumsum(), batch_seconds, "right")))
        batches.append(order[:count])
        order = order[count:]
    return batches


def group_by_length(seconds: Sequence[float] | np.ndarray, batch_seconds: float) -> list[np.ndarray]:
    """Return batches of indices, longest first, that minimize padding. Padding counts towards `batch_seconds`."""
    return group_each_by_length([seconds], batch_seconds)[0]


def group_each_by_length(sets: Sequence[Sequence[float] | np.ndarray], batch_seconds: float) -> list[list[np.ndarray]]:
    """Return `group_by_length` of each of `sets`. It is vectorized, so it takes about the time of the largest set."""
    orders = [np.argsort(-np.asarray(seconds), kind="stable") for seconds in sets]
    column_count = max(map(len, orders))
    # The sets are right-aligned, so that all end in the last column.
    sorted_seconds = np.full((len(sets), column_count), float(batch_seconds))
    for row, (seconds, order) in enumerate(zip(sets, orders, strict=True)):
        sorted_seconds[row, column_count - len(order) :] = np.maximum(np.asarray(seconds, float)[order], 1e-3)
    batch_sizes = _compute_optimal_batch_sizes(sorted_seconds, batch_seconds).tolist()
    return [
        list(_split_order(order, sizes[column_count - len(order) :]))
        for order, sizes in zip(orders, batch_sizes, strict=True)
    ]


def _compute_optimal_batch_sizes(sorted_seconds: np.ndarray, batch_seconds: float) -> np.ndarray:
    """Return the size of the optimal batch that starts at each entry of `sorted_seconds`, by dynamic programming.

    Each row of `sorted_seconds` holds the durations of one set, in descending order.
    """
    row_count, column_count = sorted_seconds.shape
    rows = np.arange(row_count)
    remaining_counts = column_count - np.arange(column_count)
    max_sizes = np.minimum(remaining_counts, np.maximum(1, batch_seconds / sorted_seconds)).astype(int)
    # min_costs[:, i] is the minimum cost of batching utterance i and those after it.
    min_costs = np.zeros((row_count, column_count + 1))
    best_sizes = np.zeros((row_count, column_count), int)
    for start in reversed(range(column_count)):
        sizes = np.arange(1, max_sizes[:, start].max() + 1)
        costs = sizes * sorted_seconds[:, start, None] + _BATCH_COST * batch_seconds + min_costs[:, start + sizes]
        best_indices = np.where(sizes <= max_sizes[:, start, None], costs, np.inf).argmin(axis=1)
        min_costs[:, start] = costs[rows, best_indices]
        best_sizes[:, start] = best_indices + 1
    return best_sizes


def _split_order(order: np.ndarray, sizes: list[int]) -> Iterator[np.ndarray]:
    """Split `order` into batches. The batch that starts at index i has `sizes[i]` entries."""
    start = 0
    while start < len(order):
        yield order[start : start + sizes[start]]
        start += sizes[start]
