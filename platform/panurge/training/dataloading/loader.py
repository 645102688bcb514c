"""Loads the sampler's updates as tensors, prefetching them in a background thread."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from panurge.config.recipe import Recipe
from panurge.config.schema.job import Augment
from panurge.data.shards.streaming import Prefetcher
from panurge.training.dataloading.batch_sampler import MicroBatch, Update
from panurge.training.dataloading.feature_sources import FeatureSource, OnTheFlyFeatureSource
from panurge.training.timer import ActivityTimer
from panurge_models.kinds import Texts
from panurge_models.masking import CountedMasks, FractionMasks, Masks, Seeds
from panurge_models.model import SpeechModel
from panurge_models.ops.kernels import Kernels, autocast
from panurge_models.ops.packed_batch import PackedBatch

_PREFETCH_UPDATES = 2


@dataclass(frozen=True)
class Batch:
    """The tensors, texts and randomness of one micro-batch."""

    inputs: PackedBatch
    texts: Sequence[Texts]
    masks: Masks
    dropout_seed: int
    weight: float
    graph_inputs: Any = None
    """The `GraphInputs` of this batch, if a CUDA graph replays its pass."""


class _LoadedUpdate(NamedTuple):
    update: Update
    batches: list[Batch]
    """The micro-batches of this rank."""


class UpdateLoader:
    """Yields each update's number and this rank's micro-batches. It has no state to checkpoint but that number.

    Args:
        updates: The sampler's updates.
        source: Provides the model's inputs.
        augment: The settings of the masks.
        kernels: The kernels that the batches will use.
        timer: Receives the time spent waiting for the reader thread, and the amount of audio.
        equal_counts: Whether every rank must get the same number of micro-batches.
        prepare_batch: Does the engine's host work on each micro-batch, in the reader thread.
    """

    def __init__(
        self,
        updates: Iterable[Update],
        source: FeatureSource,
        augment: Augment,
        kernels: Kernels,
        timer: ActivityTimer,
        equal_counts: bool,
        prepare_batch: Callable[[Batch], Batch],
    ) -> None:
        self._updates = iter(updates)
        self._source = source
        self._augment = augment
        self._kernels = kernels
        self._timer = timer
        self._equal_counts = equal_counts
        self._prepare_batch = prepare_batch
        self._reader = ThreadPoolExecutor(1)
        self._pending: deque[Future[_LoadedUpdate | None]] = deque()
        self._peeked: _LoadedUpdate | None = None

    def prefetch(self) -> None:
        """Start reading further updates. Call it just before waiting for the device: reading holds the GIL."""
        while len(self._pending) < _PREFETCH_UPDATES:
            self._pending.append(self._reader.submit(self._read_next_update))

    def peek_batches(self) -> list[Batch] | None:
        """Return the batches that the iteration yields next, or None after the last update."""
        self._peeked = self._peeked or self._load_next_update()
        return self._peeked.batches if self._peeked else None

    def __iter__(self) -> Iterator[tuple[int, list[Batch]]]:
        while loaded := self._peeked or self._load_next_update():
            self._peeked = None
            self._timer.count_audio(loaded.update)
            yield loaded.update.number, loaded.batches

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _read_next_update(self) -> _LoadedUpdate | None:
        """Read the next update on the host. This runs in the reader thread."""
        update = next(self._updates, None)
        if update is None:
            return None
        micro_batches = update.get_worker_batches(dist.get_rank(), dist.get_world_size(), self._equal_counts)
        batches = [
            self._prepare_batch(read_batch(self._source, self._augment, micro_batch)) for micro_batch in micro_batches
        ]
        return _LoadedUpdate(update, batches)

    def _load_next_update(self) -> _LoadedUpdate | None:
        """Wait for the reader thread's next update, and move it to the device."""
        if not self._pending:
            self.prefetch()
        with self._timer.measure("loading"):
            on_host = self._pending.popleft().result()
        if on_host is None:
            return None
        batches = [load_batch(self._source, self._augment, batch, self._kernels) for batch in on_host.batches]
        return _LoadedUpdate(on_host.update, batches)


def read_batch(source: FeatureSource, augment: Augment, micro_batch: MicroBatch) -> Batch:
    """Read `micro_batch` on the host."""
    inputs = source.read([(item.row, item.speed) for item in micro_batch.items])
    texts = [source.split.rows[item.row] for item in micro_batch.items]
    masks = build_masks(augment, micro_batch.mask_seeds)
    return Batch(inputs, texts, masks, micro_batch.dropout_seed, micro_batch.weight)


def load_batch(source: FeatureSource, augment: Augment, batch: Batch, kernels: Kernels) -> Batch:
    """Move `batch` to the device, and run the frozen stages of the encoder that are not cached."""
    if isinstance(source, OnTheFlyFeatureSource) and augment.spec_augment.is_enabled:
        # The frozen encoder applies the masks, so the model must not apply them again.
        inputs = source.load(batch.inputs, kernels, batch.masks)
        return replace(batch, inputs=inputs, masks=Masks(batch.masks.seeds))
    return replace(batch, inputs=source.load(batch.inputs, kernels))


def compute_loss(model: SpeechModel, batch: Batch, recipe: Recipe) -> tuple[Tensor, int]:
    """Return the summed loss of a loaded `batch`, and its count."""
    with autocast(batch.inputs.layout.device, recipe.precision):
        return model(batch.inputs, batch.texts, batch.masks, recipe.label_smoothing)


def prefetch_shards(updates: Iterable[Update], sources: Mapping[str, FeatureSource]) -> Generator[Update]:
    """Yield `updates`, while downloading the next pool's shards and keeping dev's in the node's cache.

    A split whose encoder states are cached needs no shards.
    """
    train_source = sources["train"]
    dev_source = sources["dev"]
    dev_shard_count = len(dev_source.split.shard_bytes) if dev_source.reads_audio else 0
    dev_shards = [dev_source.split.get_shard(number) for number in range(dev_shard_count)]
    requested_numbers = None
    with closing(Prefetcher()) as prefetcher:
        for update in updates:
            if update.shards != requested_numbers:
                train_shards = map(train_source.split.get_shard, update.shards) if train_source.reads_audio else ()
                prefetcher.prefetch([*train_shards, *dev_shards])
                requested_numbers = update.shards
            yield update


def build_masks(augment: Augment, seeds: Seeds) -> Masks:
    """Return the masks that `augment` configures, for a batch with one of `seeds` per utterance."""
    if augment.spec_augment.is_enabled:
        return CountedMasks(seeds, **augment.spec_augment.model_dump())
    return FractionMasks(seeds, augment.time_mask, augment.time_mask_seconds, augment.frequency_mask)
