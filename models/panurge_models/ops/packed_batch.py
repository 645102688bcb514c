"""Sequences of unequal length, concatenated along dimension 0 without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from panurge_models.audio.io import MIN_SAMPLES
from panurge_models.ops.kernels import Kernels

Boundary = Literal["zeros", "replicate", "reflect"]
CPU = torch.device("cpu")


def pin_for_device(values: Tensor, device: torch.device) -> Tensor:
    """Page-lock host `values` if `device` is a GPU. A copy from pageable memory can wait for queued kernels."""
    if device.type != "cuda" or not values.is_cpu:
        return values
    with torch.cuda.device(device):  # a reader thread would otherwise create a context on GPU 0
        return values.pin_memory()


def allocate_on_host(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized host tensor that `to_device` can send to `device` without a further copy."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype)
    with torch.cuda.device(device):
        return torch.empty(shape, dtype=dtype, pin_memory=True)


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy `values` to `device` without synchronizing."""
    return pin_for_device(torch.as_tensor(values), device).to(device, non_blocking=device.type == "cuda")


class HostCopy:
    """A copy from the device that waits for the kernels queued before it, and not for those queued after."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.to("cpu", non_blocking=values.is_cuda)
        self._event = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def wait(self) -> list[float]:
        if self._event:
            self._event.synchronize()
        return self._values.tolist()


def make_valid_frame_mask(lengths: Tensor, padded: Tensor) -> Tensor:
    """Return a (batch, time) mask that is true where `padded` is not padding. `lengths` is on the host."""
    return torch.arange(padded.shape[1], device=padded.device) < to_device(lengths, padded.device)[:, None]


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + length)` over `starts` and `lengths`, without a Python loop."""
    output_offsets = lengths.cumsum() - lengths
    return np.arange(lengths.sum()) + np.repeat(starts - output_offsets, lengths)


class SequenceLayout:
    """The lengths of packed sequences. They stay on the host, where reading them needs no synchronization.

    Every device tensor derives from `offsets`, so a CUDA graph can replay on other lengths with the same totals.
    """

    def __init__(
        self, lengths: Sequence[int] | np.ndarray, device: torch.device = CPU, kernels: Kernels = Kernels.FAST
    ) -> None:
        self.lengths = np.asarray(lengths, np.int64)
        self.device = device
        self.kernels = kernels
        self.host_offsets = np.concatenate([[0], self.lengths.cumsum()])
        self.row_count = int(self.host_offsets[-1])
        self.max_length = int(self.lengths.max())

    def __len__(self) -> int:
        return len(self.lengths)

    def tolist(self) -> list[int]:
        """Return the lengths, as a padded batch's tensor of lengths does."""
        return self.lengths.tolist()

    @cached_property
    def offsets(self) -> Tensor:
        """(sequences + 1,) int32: the first row of each sequence, then `row_count`."""
        return to_device(self.host_offsets.astype(np.int32), self.device)

    @cached_property
    def device_lengths(self) -> Tensor:
        return self.offsets.diff()

    @cached_property
    def sequence_indices(self) -> Tensor:
        """(rows,): the sequence that each row belongs to."""
        rows = torch.arange(self.row_count, dtype=torch.int32, device=self.device)
        return torch.searchsorted(self.offsets[1:], rows, right=True)

    @cached_property
    def positions(self) -> Tensor:
        """(rows,): the position of each row in its sequence."""
        return torch.arange(self.row_count, device=self.device) - self.broadcast(self.offsets)

    def with_lengths(self, lengths: Sequence[int] | np.ndarray) -> SequenceLayout:
        """Return a layout of `lengths` with the same device and kernels."""
        return SequenceLayout(lengths, self.device, self.kernels)

    def downsample(self, stride: int) -> SequenceLayout:
        """Return the layout with one row for every `stride` rows of a sequence, rounded up."""
        if stride == 1:
            return self
        layout = self.with_lengths(-(-self.lengths // stride))
        layout.offsets = F.pad(((self.device_lengths + stride - 1) // stride).cumsum(0, dtype=torch.int32), (1, 0))
        layout.max_length = -(-self.max_length // stride)
        return layout

    def get_row_indices(self, sequences: np.ndarray) -> np.ndarray:
        """Return the rows of `sequences`, concatenated in that order."""
        return concatenate_ranges(self.host_offsets[sequences], self.lengths[sequences])

    def broadcast(self, per_sequence: Tensor) -> Tensor:
        """Map (sequences, ...) to (rows, ...)."""
        return per_sequence.index_select(0, self.sequence_indices)

    def sum_rows(self, values: Tensor) -> Tensor:
        """Map (rows, ...) to the sum over each sequence, (sequences, ...)."""
        return values.new_zeros(len(self), *values.shape[1:]).index_add_(0, self.sequence_indices, values)

    def average_rows(self, values: Tensor) -> Tensor:
        """Map (rows, ...) to the mean over each sequence, (sequences, ...)."""
        return self.sum_rows(values) / self.device_lengths.view(-1, *[1] * (values.ndim - 1))

    def pad(self, values: Tensor) -> Tensor:
        """Map (rows, ...) to (sequences, max_length, ...), with zeros as padding."""
        padded = values.new_zeros(len(self) * self.max_length, *values.shape[1:])
        rows = self.sequence_indices * self.max_length + self.positions
        return padded.index_copy(0, rows, values).unflatten(0, (len(self), self.max_length))

    def unpad(self, padded: Tensor) -> Tensor:
        """Map (sequences, time, ...) to (rows, ...)."""
        return padded.flatten(0, 1).index_select(0, self.sequence_indices * padded.shape[1] + self.positions)


@dataclass(frozen=True)
class PackedBatch:
    """The concatenated rows of several sequences, and their layout."""

    values: Tensor
    """(rows, ...)"""
    layout: SequenceLayout

    @classmethod
    def from_sequences(cls, sequences: Sequence[Tensor]) -> PackedBatch:
        values = torch.cat(list(sequences))
        return cls(values, SequenceLayout([len(sequence) for sequence in sequences], values.device))

    @classmethod
    def from_padded(cls, padded: Tensor, lengths: Tensor) -> PackedBatch:
        layout = SequenceLayout(lengths.tolist(), padded.device)
        return cls(layout.unpad(padded), layout)

    @classmethod
    def concatenate(cls, batches: Sequence[PackedBatch]) -> PackedBatch:
        if len(batches) == 1:
            return batches[0]
        layout = batches[0].layout.with_lengths(np.concatenate([batch.layout.lengths for batch in batches]))
        return cls(torch.cat([batch.values for batch in batches]), layout)

    def to_padded(self) -> tuple[Tensor, Tensor]:
        """Return (sequences, max_length, ...) and the lengths, on the host."""
        return self.layout.pad(self.values), torch.from_numpy(self.layout.lengths)

    def to(self, device: torch.device, kernels: Kernels = Kernels.FAST) -> PackedBatch:
        return PackedBatch(to_device(self.values, device), SequenceLayout(self.layout.lengths, device, kernels))

    def with_values(self, values: Tensor) -> PackedBatch:
        return PackedBatch(values, self.layout)

    def split(self) -> tuple[Tensor, ...]:
        return self.values.split(self.layout.tolist())

    def gather(self, target: SequenceLayout, positions: Tensor, boundary: Boundary = "zeros") -> Tensor:
        """Read `positions`, (target rows, count), from the sequence of each row of `target`.

        Returns (target rows, count, ...). `boundary` gives the value of positions outside the sequence.
        """
        last = target.broadcast(self.layout.device_lengths - 1)[:, None]
        if boundary == "reflect":
            positions = last - (last - positions.abs()).abs()
        clamped = positions.clamp(min=0).minimum(last)
        rows = clamped + target.broadcast(self.layout.offsets)[:, None]
        gathered = self.values.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        if boundary == "zeros":
            gathered.masked_fill_((clamped != positions).view(*rows.shape, *[1] * (gathered.ndim - 2)), 0)
        return gathered

    def gather_windows(
        self, target: SequenceLayout, size: int, stride: int, left_padding: int = 0, boundary: Boundary = "zeros"
    ) -> Tensor:
        """Return (target rows, size, ...): the window that a convolution with these parameters reads for each row."""
        window = torch.arange(-left_padding, size - left_padding, device=self.layout.device)
        return self.gather(target, target.positions[:, None] * stride + window, boundary)


def pack_waveforms(waveforms: Sequence[np.ndarray], device: torch.device = CPU) -> PackedBatch:
    """Concatenate `waveforms` on the host, to be sent to `device`. Each is extended with silence to MIN_SAMPLES."""
    extended = [
        waveform if len(waveform) >= MIN_SAMPLES else np.pad(waveform, (0, MIN_SAMPLES - len(waveform)))
        for waveform in waveforms
    ]
    layout = SequenceLayout(list(map(len, extended)))
    samples = allocate_on_host([layout.row_count], torch.float32, device)
    np.concatenate(extended, out=samples.numpy())
    return PackedBatch(samples, layout)
