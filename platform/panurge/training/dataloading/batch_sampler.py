"""Assigns utterances to updates and micro-batches, as a pure function of the recipe, the seed and the metadata.

The shuffled epochs form one endless stream, which is cut into pools of consecutive updates. Within a pool, utterances
are sorted by duration and divided into buckets, and each update receives one group from each bucket. Every update
therefore holds both short and long utterances, and about the same amount of audio.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from panurge.config.recipe import Recipe
from panurge.training.dataloading.load_balancing import assign_tasks_to_workers
from panurge_models.audio.batching import group_each_by_length
from panurge_models.audio.io import SAMPLE_RATE, count_samples_at_speed

# Utterances are shuffled within windows of this many shards, so that streaming needs few shards at a time.
_WINDOW_SHARDS = 32
_POOL_UTTERANCES = 4096
_GROUP_UTTERANCES = 16
_MIN_BUCKET_COUNT = 4
# Pools that exceed a whole number of windows by less than this fraction of one seldom read a further window.
_WINDOW_ROUNDING = 0.25
# At about this duration, a Transformer's attention costs as much as the rest of it.
_ATTENTION_SECONDS = 100

# Each use of randomness has its own stream. Changing these values changes what every trial trains on.
_ORDER_STREAM = 0
_SPEED_STREAM = 1
_BUCKET_STREAM = 2
_MASK_STREAM = 3
_DROPOUT_STREAM = 4

# The columns of the utterance stream.
_ROW = 0
_EPOCH = 1
_SPEED_INDEX = 2


class BatchItem(NamedTuple):
    """One occurrence of an utterance in an epoch."""

    row: int
    epoch: int
    speed: float
    seconds: float
    """The duration at `speed`."""


def _estimate_cost[Seconds: (float, np.ndarray)](seconds: Seconds) -> Seconds:
    """Return the relative compute cost of an utterance, which has a linear and a quadratic term."""
    return seconds * (1 + seconds / _ATTENTION_SECONDS)


@dataclass(frozen=True)
class MicroBatch:
    items: list[BatchItem]
    mask_seeds: list[tuple[int, ...]]
    """One seed for each item, independent of the micro-batch that holds it."""
    dropout_seed: int
    weight: float = 1.0
    """The multiplier of the loss. It is 0 for a filler, which only keeps a rank in step with the others."""
    is_padded: bool = False

    @property
    def seconds(self) -> float:
        return sum(item.seconds for item in self.items)

    @property
    def padded_seconds(self) -> float:
        return len(self.items) * max(item.seconds for item in self.items) if self.is_padded else self.seconds

    @property
    def cost(self) -> float:
        if self.is_padded:
            return len(self.items) * _estimate_cost(max(item.seconds for item in self.items))
        return sum(_estimate_cost(item.seconds) for item in self.items)


@dataclass(frozen=True)
class MicroBatching:
    """How an update is split into micro-batches. Together with the job and the seed, it determines the dropout."""

    max_seconds: float
    is_padded: bool = False
    """True for a model that pads its batches. Each micro-batch then holds utterances of similar durations."""
    worker_count: int | None = None
    """If given, the number of packed micro-batches in an update is a multiple of it."""

    def split_updates(self, durations: list[np.ndarray]) -> Iterable[list[np.ndarray]]:
        """For each update's `durations`, yield the indices of each micro-batch, longest utterance first."""
        if self.is_padded:
            return group_each_by_length(durations, self.max_seconds)
        return map(self._split_packed_update, durations)

    def _split_packed_update(self, durations: np.ndarray) -> list[np.ndarray]:
        """Return the fewest micro-batches of equal cost that each fit `max_seconds` or hold one utterance."""
        order = np.argsort(-durations, kind="stable")
        sorted_durations = durations[order]
        batch_count = max(1, math.ceil(sorted_durations.clip(max=self.max_seconds).sum() / self.max_seconds))
        while True:
            batch_count = min(len(order), self._round_up_batch_count(batch_count))
            if batch_count > 1:
                batch_indices = assign_tasks_to_workers(_estimate_cost(sorted_durations), batch_count)
            else:
                batch_indices = np.zeros(len(order), int)
            fits = np.bincount(batch_indices, sorted_durations) <= self.max_seconds
            is_single_utterance = np.bincount(batch_indices) == 1
            if (fits | is_single_utterance).all():
                return [order[batch_indices == index] for index in np.unique(batch_indices)]
            batch_count += 1

    def _round_up_batch_count(self, batch_count: int) -> int:
        if self.worker_count:
            multiple = self.worker_count
        elif batch_count <= 2:
            multiple = 1
        else:
            # With a configured size the split must not depend on the workers, so it is made to suit 2, 4 and 8.
            multiple = 4 if batch_count <= 12 else 8
        return math.ceil(batch_count / multiple) * multiple


@dataclass(frozen=True)
class Update:
    number: int
    """Starts at 1."""
    micro_batches: list[MicroBatch]
    shards: tuple[int, ...] = ()
    """The shards that this update's pool reads, followed by those of the next pool."""

    def get_worker_batches(self, rank: int, worker_count: int, equal_counts: bool) -> list[MicroBatch]:
        """Return the micro-batches of `rank`.

        Zero-weight fillers are added so that each rank has at least one or, with `equal_counts`, the same number.
        """
        if worker_count == 1:
            return self.micro_batches
        batches = sorted(self.micro_batches, key=lambda batch: -batch.cost)
        if equal_counts:
            # Ranks in lockstep wait for each other at each micro-batch, so similar costs run at the same time.
            ranks = np.arange(len(batches)) % worker_count
        else:
            ranks = assign_tasks_to_workers([batch.cost for batch in batches], worker_count)
        batches_by_rank = [list(itertools.compress(batches, ranks == other)) for other in range(worker_count)]

        last_batch = self.micro_batches[-1]
        filler = MicroBatch(last_batch.items[-1:], last_batch.mask_seeds[-1:], dropout_seed=0, weight=0.0)
        min_count = max(map(len, batches_by_rank)) if equal_counts else 1
        return batches_by_rank[rank] + [filler] * (min_count - len(batches_by_rank[rank]))


def compute_updates_per_epoch(
    sample_counts: np.ndarray, effective_batch: int | None, effective_seconds: float | None
) -> float:
    """Return the updates in an epoch, where an update holds `effective_seconds` or `effective_batch` utterances."""
    if effective_seconds:
        return sample_counts.sum() / SAMPLE_RATE / effective_seconds
    return len(sample_counts) / (effective_batch or 1)


class _Pool(NamedTuple):
    update_indices: np.ndarray
    """Consecutive zero-based indices of updates."""
    entries: np.ndarray
    """(utterances, 3): the utterances of those updates, with the columns `_ROW`, `_EPOCH` and `_SPEED_INDEX`."""


class BatchSampler:
    """Generates any range of updates without iterating over the earlier ones.

    Args:
        sample_counts: The number of audio samples in each row of the split.
        shards: The shard of each row of the split.
        rows: The rows to train on.
        recipe: Gives the size of an update and the speeds.
        seed: The trial's seed.
        batching: How to split each update into micro-batches.
    """

    def __init__(
        self,
        sample_counts: np.ndarray,
        shards: np.ndarray,
        rows: np.ndarray,
        recipe: Recipe,
        seed: int,
        batching: MicroBatching,
    ) -> None:
        self._sample_counts = sample_counts
        self._shards = shards
        self._rows = rows
        self._speeds = np.array(recipe.augment.speeds)
        self._seed = seed
        self._batching = batching

        # Sizes count utterances or audio samples. They are integers, so that no rounding error moves a boundary.
        if recipe.effective_batch_seconds:
            self._row_sizes = sample_counts
            min_group_size = 2 * int(sample_counts[rows].max())
        else:
            self._row_sizes = np.ones(len(sample_counts), np.int8)
            min_group_size = 1
        self._update_size = recipe.effective_batch or round((recipe.effective_batch_seconds or 0) * SAMPLE_RATE)
        self._epoch_size = int(self._row_sizes[rows].sum())

        utterances_per_update = self._update_size * len(rows) / self._epoch_size
        self._updates_per_pool = max(1, round(_POOL_UTTERANCES / utterances_per_update))
        preferred_bucket_count = max(_MIN_BUCKET_COUNT, round(utterances_per_update / _GROUP_UTTERANCES))
        self._bucket_count = max(1, min(preferred_bucket_count, self._update_size // min_group_size))

    def iterate_updates(self, completed_updates: int, last_update: int) -> Iterator[Update]:
        """Yield the updates numbered from `completed_updates` + 1 to `last_update`, inclusive."""
        for pool, next_pool in itertools.pairwise(self._iterate_pools(completed_updates)):
            upcoming_rows = pool.entries[:, _ROW]
            if pool.update_indices[-1] + 1 < last_update:
                upcoming_rows = np.concatenate([upcoming_rows, next_pool.entries[:, _ROW]])
            shards = tuple(dict.fromkeys(self._shards[upcoming_rows].tolist()))

            items_by_update = self._distribute_pool(pool)
            durations = [np.array([item.seconds for item in items]) for items in items_by_update]
            splits = self._batching.split_updates(durations)
            for index, items, batch_indices in zip(pool.update_indices.tolist(), items_by_update, splits, strict=True):
                if index >= last_update:
                    return
                if index >= completed_updates:
                    yield self._build_update(index + 1, items, batch_indices, shards)

    def estimate_window_bytes(self, shard_bytes: np.ndarray) -> int:
        """Return an approximate upper bound on the bytes of shards that two consecutive pools read."""
        epochs_per_pool = self._updates_per_pool * self._update_size / self._epoch_size
        # The two pools fill some shuffle windows, and straddle one more.
        window_count = 1 + math.ceil(2 * epochs_per_pool * len(shard_bytes) / _WINDOW_SHARDS - _WINDOW_ROUNDING)
        shard_count = _WINDOW_SHARDS * window_count
        # The mean size of a random set of shards seldom exceeds the overall mean by three standard errors.
        max_mean_bytes = shard_bytes.mean() + 3 * shard_bytes.std() / math.sqrt(shard_count)
        return int(min(shard_bytes.sum(), shard_count * max_mean_bytes))

    def _iterate_pools(self, completed_updates: int) -> Iterator[_Pool]:
        """Yield pools without end, from the one that holds the first update after `completed_updates`."""
        shuffle_epoch = lru_cache(2)(self._shuffle_epoch)
        first_epoch = max(0, completed_updates * self._update_size // self._epoch_size - 1)
        for epoch in itertools.count(first_epoch):
            # An update belongs to the epoch in which it ends, so the first starts with the previous epoch's remainder.
            start_index = epoch * self._epoch_size // self._update_size
            stop_index = (epoch + 1) * self._epoch_size // self._update_size
            if stop_index <= completed_updates:
                continue
            epochs = range(max(0, epoch - 1), epoch + 1)
            stream = np.concatenate(list(map(shuffle_epoch, epochs)))
            sizes = self._row_sizes[stream[:, _ROW]]
            stream_offsets = np.cumsum(sizes) - sizes + epochs[0] * self._epoch_size

            pool_count = max(1, math.ceil((stop_index - start_index) / self._updates_per_pool))
            for update_indices in np.array_split(np.arange(start_index, stop_index), pool_count):
                if len(update_indices) and update_indices[-1] >= completed_updates:
                    bounds = [update_indices[0] * self._update_size, (update_indices[-1] + 1) * self._update_size]
                    start, stop = np.searchsorted(stream_offsets, bounds)
                    yield _Pool(update_indices, stream[start:stop].copy())

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        """Return the entries of `epoch` in training order: shuffled by window of shards, then within each window."""
        order_rng = np.random.default_rng([self._seed, _ORDER_STREAM, epoch])
        shard_windows = order_rng.permutation(self._shards.max() + 1) // _WINDOW_SHARDS
        row_windows = shard_windows[self._shards[self._rows]]
        rows = self._rows[np.lexsort((order_rng.random(len(self._rows)), row_windows))]
        speed_rng = np.random.default_rng([self._seed, _SPEED_STREAM, epoch])
        speed_indices = speed_rng.integers(len(self._speeds), size=len(self._sample_counts))
        return np.stack([rows, np.full_like(rows, epoch), speed_indices[rows]], axis=1, dtype=np.int32)

    def _distribute_pool(self, pool: _Pool) -> list[list[BatchItem]]:
        """Return the items of each update of `pool`: one group of similar durations from each bucket."""
        update_count = len(pool.update_indices)
        rows = pool.entries[:, _ROW]
        speeds = self._speeds[pool.entries[:, _SPEED_INDEX]]
        durations = count_samples_at_speed(self._sample_counts[rows], speeds) / SAMPLE_RATE
        order = np.argsort(durations, kind="stable")

        # Each bucket has one group for each update, in a random order.
        rng = np.random.default_rng([self._seed, _BUCKET_STREAM, int(pool.update_indices[0])])
        group_updates = np.concatenate([rng.permutation(update_count) for _ in range(self._bucket_count)])
        size_per_bucket = np.diff(np.arange(self._bucket_count + 1) * self._update_size // self._bucket_count)
        group_sizes = np.repeat(size_per_bucket, update_count)

        # The sorted utterances are laid end to end, scaled to the groups' total, and cut at the groups' boundaries.
        sizes = self._row_sizes[rows[order]]
        offsets = (np.cumsum(sizes) - sizes) * (group_sizes.sum() / sizes.sum())
        item_updates = group_updates[np.searchsorted(np.cumsum(group_sizes), offsets, "right")]

        columns = [column[order].tolist() for column in (rows, pool.entries[:, _EPOCH], speeds, durations)]
        items_by_update: list[list[BatchItem]] = [[] for _ in range(update_count)]
        for item, update_index in zip(map(BatchItem, *columns, strict=True), item_updates.tolist(), strict=True):
            items_by_update[update_index].append(item)
        return items_by_update

    def _build_update(
        self, number: int, items: list[BatchItem], batch_indices: list[np.ndarray], shards: tuple[int, ...]
    ) -> Update:
        batches = []
        for position, indices in enumerate(batch_indices):
            batch_items = [items[index] for index in indices.tolist()]
            mask_seeds: list[tuple[int, ...]] = [
                (self._seed, _MASK_STREAM, item.epoch, item.row) for item in batch_items
            ]
            dropout_seed = np.random.SeedSequence([self._seed, _DROPOUT_STREAM, number, position]).generate_state(1)[0]
            batches.append(MicroBatch(batch_items, mask_seeds, int(dropout_seed), is_padded=self._batching.is_padded))
        return Update(number, batches, shards)
