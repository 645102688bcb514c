"""Caches a frozen encoder's output: on each node's disk and, where it fits, in GPU memory."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from panurge.data.shards.dataset import Mix, PreparedSplit
from panurge.data.shards.input_cache import record_file_digest, verify_entry
from panurge.storage.cache_eviction import ensure_capacity, get_cache_root, pin_entry
from panurge.storage.hashing import compute_value_digest
from panurge.storage.local import write_atomically
from panurge.training.dataloading.feature_sources import FeatureSource, OnTheFlyFeatureSource, RowAtSpeed
from panurge_models.audio.batching import group_by_length, group_by_total_duration
from panurge_models.audio.io import MIN_SAMPLES, SAMPLE_RATE, count_samples_at_speed
from panurge_models.encoders.loading import needs_padded_batches
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.inference.batched import get_encoding_batch_seconds
from panurge_models.ops.kernels import DTYPES, Kernels
from panurge_models.ops.packed_batch import (
    PackedBatch,
    SequenceLayout,
    allocate_on_host,
    concatenate_ranges,
    pin_for_device,
)

logger = logging.getLogger(__name__)

_FILE_SUFFIX = ".npy"
_MAX_MAPPED_FILES = 256
# On a GPU, other shards are read, written and hashed while one is encoded.
_GPU_FILL_THREADS = 8


class _Shard(NamedTuple):
    part: PreparedSplit
    number: int
    speed: float


class _FrameRange(NamedTuple):
    path: Path
    start: int
    stop: int


class CachedStates(FeatureSource):
    """The output of `live`, in one file per shard and speed that the node's trials share. Call `fill` before `read`.

    A file holds the frames of its shard's utterances, concatenated in row order.

    Args:
        live: Computes the states that are missing.
        spec: The encoder.
        speeds: The speeds at which each utterance is cached.
        tuning_key: The part of the cache key that identifies tuned weights and where the frozen layers end.
    """

    reads_audio = False

    def __init__(
        self, live: OnTheFlyFeatureSource, spec: EncoderSpec, speeds: Sequence[float], tuning_key: Sequence[object]
    ) -> None:
        super().__init__(live.split, live.device)
        self.live = live
        self.spec = spec
        self.shards: dict[Path, _Shard] = {}
        self._unfused_directories: dict[str, Path] = {}  # by fingerprint
        self._frame_ranges: dict[tuple[str, float], np.ndarray] = {}  # by fingerprint and speed
        self._device_lock = threading.Lock()
        self._map_file = lru_cache(_MAX_MAPPED_FILES)(partial(_map_file, dtype=DTYPES[live.precision]))

        ignored_fields = {"name", "hub_id", "fused"}
        fused_key = [fused_spec.model_dump(exclude=ignored_fields) for fused_spec in spec.fused]
        if live.stage == "convolutions":
            ignored_fields.add("layers")  # the convolutions' output is the same whichever layers are read
        encoder_key = spec.model_dump(exclude=ignored_fields)

        unique_parts = {part.fingerprint: part for part in self.split.parts}
        for fingerprint, part in unique_parts.items():
            key = [_FILE_SUFFIX, encoder_key, live.precision, live.device.type, fingerprint, live.stage, *tuning_key]
            self._unfused_directories[fingerprint] = get_cache_root() / "states" / compute_value_digest(key)
            directory = get_cache_root() / "states" / compute_value_digest(key + fused_key)
            pin_entry(directory)
            directory.mkdir(parents=True, exist_ok=True)
            for number, speed in itertools.product(np.unique(part.shards).tolist(), speeds):
                self.shards[directory / _get_file_name(number, speed)] = _Shard(part, number, speed)
            for speed in speeds:
                self._frame_ranges[fingerprint, speed] = _compute_frame_ranges(part, speed, spec)
        self._paths = {(shard.part.fingerprint, shard.number, shard.speed): path for path, shard in self.shards.items()}

    def reserve_disk_space(self, headroom_bytes: int) -> bool:
        """Evict entries until the missing files fit with `headroom_bytes` left. Returns False if they cannot."""
        shard_samples = {part.fingerprint: np.bincount(part.shards, part.samples) for part in self.split.parts}
        missing = (shard for path, shard in self.shards.items() if not path.exists())
        sample_count = sum(shard_samples[shard.part.fingerprint][shard.number] / shard.speed for shard in missing)
        required_bytes = self.live.estimate_bytes(sample_count) if sample_count else 0
        return ensure_capacity(required_bytes, is_optional=True, headroom_bytes=headroom_bytes)

    def fill(self, kernels: Kernels, report_progress: Callable[[int, int], None]) -> None:
        """Compute the files that are missing or damaged, sharing the work with other processes on the node.

        `report_progress` receives the number of finished files and the total before each file, and may raise to abort.
        """
        pool = ThreadPoolExecutor(_GPU_FILL_THREADS)
        try:
            is_intact = dict(zip(self.shards, pool.map(verify_entry, self.shards), strict=True))
            pending = [path for path in self.shards if not is_intact[path]]
            # The first round skips the files that another process has locked, and the second waits for them.
            for blocking in (False, True):
                write_file = partial(self._write_file, kernels=kernels, blocking=blocking)
                results = pool.map(write_file, pending) if self.device.type == "cuda" else map(write_file, pending)
                skipped = []
                for done_count, path in enumerate(pending, start=len(self.shards) - len(pending)):
                    report_progress(done_count, len(self.shards))
                    if not next(results):
                        skipped.append(path)
                pending = skipped
        finally:
            pool.shutdown(cancel_futures=True)

    def locate_frames(self, utterance: RowAtSpeed) -> _FrameRange:
        """Return the file that holds `utterance`, and the range of its frames there."""
        split_row, speed = utterance
        part, part_row = self.split.locate_row(split_row)
        start, stop = self._frame_ranges[part.fingerprint, speed][part_row].tolist()
        return _FrameRange(self._paths[part.fingerprint, int(part.shards[part_row]), speed], start, stop)

    def read(self, utterances: Sequence[RowAtSpeed]) -> PackedBatch:
        frames = [self._map_file(path)[start:stop] for path, start, stop in map(self.locate_frames, utterances)]
        layout = SequenceLayout(list(map(len, frames)))
        buffer = allocate_on_host([layout.row_count, *frames[0].shape[1:]], frames[0].dtype, self.device)
        return PackedBatch(torch.cat(frames, out=buffer), layout)

    def get_size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.shards)

    def _write_file(self, path: Path, kernels: Kernels, blocking: bool) -> bool:
        """Make sure that `path` is intact. Returns False if it is locked and `blocking` is false."""
        try:
            with FileLock(path.with_suffix(".lock"), blocking=blocking):
                if not verify_entry(path):  # another process may have written it in the meantime
                    states = self._encode_shard(self.shards[path], kernels)
                    with write_atomically(path) as file:
                        np.save(file, states.view(torch.uint8).numpy())  # NumPy has no bf16
                    record_file_digest(path)
        except Timeout:
            logger.debug("Another process is writing %s", path, exc_info=True)
            return False
        return True

    def _find_main_states(self, shard: _Shard) -> Tensor | None:
        """Return the main encoder's states of `shard`, if a trial without fused encoders has cached them."""
        path = self._unfused_directories[shard.part.fingerprint] / _get_file_name(shard.number, shard.speed)
        try:
            return _map_file(path, DTYPES[self.live.precision]) if verify_entry(path) else None
        except FileNotFoundError:
            # The file is not pinned, so it can be evicted between the verification and the mapping.
            logger.debug("The cached states %s were evicted", path, exc_info=True)
            return None

    def _encode_shard(self, shard: _Shard, kernels: Kernels) -> Tensor:
        """Return the frames of all utterances of `shard`, on the host."""
        rows = np.flatnonzero(shard.part.shards == shard.number)
        ranges = self._frame_ranges[shard.part.fingerprint, shard.speed][rows]
        audio = FeatureSource(Mix([shard.part]), self.device)
        main_states = self._find_main_states(shard)
        group_batches = group_by_length if needs_padded_batches(self.spec) else group_by_total_duration
        durations = shard.part.samples[rows] / SAMPLE_RATE / shard.speed

        states = None
        for indices in group_batches(durations, get_encoding_batch_seconds(self.device)):
            waveforms = audio.read([(row, shard.speed) for row in rows[indices]])
            with self._device_lock:
                if main_states is None:
                    encoded = self.live.load(waveforms, kernels)
                else:
                    main = PackedBatch.from_sequences([main_states[start:stop] for start, stop in ranges[indices]])
                    encoded = self.live.fuse_states(main, waveforms, kernels)
            host_values = allocate_on_host(encoded.values.shape, encoded.values.dtype, self.device)
            encoded = encoded.with_values(host_values.copy_(encoded.values))  # this frees the device's copy
            if states is None:
                states = torch.empty(int(ranges[-1, 1]), *host_values.shape[1:], dtype=host_values.dtype)
            for (start, stop), frames in zip(ranges[indices].tolist(), encoded.split(), strict=True):
                assert len(frames) == stop - start, "the frame count differs from the one that `read` expects"
                states[start:stop] = frames
        assert states is not None
        return states


class ResidentStates(FeatureSource):
    """Holds all of a `CachedStates` in device memory. `read` returns only the indices of the frames."""

    reads_audio = False

    def __init__(self, cached: CachedStates) -> None:
        super().__init__(cached.split, cached.device)
        self.cached = cached
        dtype = DTYPES[cached.live.precision]
        # One file is mapped at a time, since each mapping holds a file descriptor.
        shapes = [_map_file(path, dtype).shape for path in cached.shards]
        lengths = [shape[0] for shape in shapes]
        self.states = torch.empty(sum(lengths), *shapes[0][1:], dtype=dtype, device=self.device)
        self.file_offsets = dict(zip(cached.shards, itertools.accumulate(lengths, initial=0), strict=False))
        for destination, path in zip(self.states.split(lengths), cached.shards, strict=True):
            destination.copy_(_map_file(path, dtype))

    def read(self, utterances: Sequence[RowAtSpeed]) -> PackedBatch:
        ranges = list(map(self.cached.locate_frames, utterances))
        layout = SequenceLayout([stop - start for _, start, stop in ranges])
        starts = np.array([self.file_offsets[path] + start for path, start, _ in ranges])
        indices = torch.from_numpy(concatenate_ranges(starts, layout.lengths))
        return PackedBatch(pin_for_device(indices, self.device), layout)

    def load(self, batch: PackedBatch, kernels: Kernels) -> PackedBatch:
        indices = batch.to(self.device, kernels)
        return indices.with_values(self.states.index_select(0, indices.values))


def _get_file_name(shard_number: int, speed: float) -> str:
    return f"{shard_number:05d}-x{speed}{_FILE_SUFFIX}"


def _map_file(path: Path, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.load(path, mmap_mode="c")).view(dtype)


def _compute_frame_ranges(part: PreparedSplit, speed: float, spec: EncoderSpec) -> np.ndarray:
    """Return (rows, 2): the start and the stop of each row's frames in the file of its shard."""
    sample_counts = np.maximum(count_samples_at_speed(part.samples, speed), MIN_SAMPLES)
    frame_counts = spec.frames(sample_counts).astype(np.int64)
    shard_frame_counts = np.bincount(part.shards, frame_counts).astype(np.int64)
    shard_offsets = shard_frame_counts.cumsum() - shard_frame_counts
    order = np.argsort(part.shards, kind="stable")
    stops = np.empty_like(frame_counts)
    stops[order] = frame_counts[order].cumsum() - shard_offsets[part.shards[order]]
    return np.stack([stops - frame_counts, stops], axis=1)
