"""SpecAugment, sampled for each utterance from its own seed, so that its batch does not matter."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout, concatenate_ranges, to_device
from panurge_models.ops.seeded_random import Seeds as Seeds  # extension heads import it from here
from panurge_models.ops.seeded_random import Stream, sample_uniform


@dataclass(frozen=True)
class Masks:
    """The base class, which masks nothing. `seeds`, one for each utterance, also seed a head's other sampling."""

    seeds: Seeds

    def apply(self, features: PackedBatch, per_second: float, fill: Tensor | None = None) -> Tensor:
        """Return the masked values of `features`, (frames, ..., channels), which have `per_second` frames a second.

        `fill` is the encoder's embedding of a masked frame, if it has one.
        """
        return features.values

    def prefetch(self, layout: SequenceLayout, per_second: float, channels: int) -> None:
        """Do the host work of a later `apply` with these sizes. It may run in another thread."""

    def __call__(self, features: Tensor, frames: Tensor, per_second: float, fill: Tensor | None = None) -> Tensor:
        """Mask padded `features`, (batch, frames, ..., channels), whose lengths are `frames`. See `apply`."""
        packed = PackedBatch.from_padded(features, frames)
        masked = features.clone()
        masked[packed.layout.sequence_indices, packed.layout.positions] = self.apply(packed, per_second, fill)
        return masked


@dataclass(frozen=True)
class _SampledMasks(Masks, ABC):
    _samples: dict[object, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False, compare=False)

    @abstractmethod
    def _sample_masks(self, frames: np.ndarray, bins: np.ndarray, per_second: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the time masks and the frequency masks, each concatenated, of utterances with these sizes."""

    def prefetch(self, layout: SequenceLayout, per_second: float, channels: int) -> None:
        self._sample_batch(layout, per_second, channels)

    def _sample_batch(self, layout: SequenceLayout, per_second: float, channels: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the time mask, (frames,), and the frequency mask, (utterances, channels)."""
        key = layout.lengths.tobytes(), per_second, channels
        if key not in self._samples:
            time_mask, frequency_mask = self._sample_masks(layout.lengths, np.full(len(layout), channels), per_second)
            self._samples[key] = time_mask, frequency_mask.reshape(-1, channels)
        return self._samples[key]

    def _fill_masks(
        self, features: PackedBatch, per_second: float, time_fill: Tensor, frequency_fill: Tensor
    ) -> Tensor:
        values = features.values
        layout = features.layout
        time_mask, frequency_mask = self._sample_batch(layout, per_second, values.shape[-1])
        shape = len(values), *[1] * (values.ndim - 2), -1
        values = torch.where(to_device(time_mask, layout.device).view(shape), time_fill.to(values.dtype), values)
        if not frequency_mask.any():
            return values
        is_masked = layout.broadcast(to_device(frequency_mask, layout.device)).view(shape)
        return torch.where(is_masked, frequency_fill.to(values.dtype), values)


@dataclass(frozen=True)
class CountedMasks(_SampledMasks):
    """A fixed number of masks of random widths, filled with the utterance's mean, as in the SpecAugment paper.

    The fields are the keys of `train.augment.spec_augment`.
    """

    time_masks: int
    time_share: float
    frequency_masks: int
    frequency_bins: int

    def _sample_masks(self, frames: np.ndarray, bins: np.ndarray, per_second: float) -> tuple[np.ndarray, np.ndarray]:
        max_frames = (self.time_share * frames).astype(int)
        max_bins = np.minimum(self.frequency_bins, bins // 2)
        return (
            self._sample_spans(frames, self.time_masks, max_frames, Stream.TIME_MASKS),
            self._sample_spans(bins, self.frequency_masks, max_bins, Stream.FREQUENCY_MASKS),
        )

    def _sample_spans(self, lengths: np.ndarray, count: int, max_widths: np.ndarray, stream: Stream) -> np.ndarray:
        samples = sample_uniform(self.seeds, stream, 2 * count)
        widths = (samples[:, :count] * (max_widths[:, None] + 1)).astype(int)
        starts = (samples[:, count:] * (lengths[:, None] - widths + 1)).astype(int)
        return _mark_spans(lengths, starts, widths)

    def apply(self, features: PackedBatch, per_second: float, fill: Tensor | None = None) -> Tensor:
        layout = features.layout
        mean = layout.broadcast(layout.average_rows(features.values.detach().mean(1, True, dtype=torch.float32)))
        return self._fill_masks(features, per_second, mean if fill is None else fill, mean)


@dataclass(frozen=True)
class FractionMasks(_SampledMasks):
    """Spans of one width, up to a fraction of the frames and of the channels, filled with zeros."""

    time_fraction: float
    time_span_seconds: float
    frequency_fraction: float

    def _sample_masks(self, frames: np.ndarray, bins: np.ndarray, per_second: float) -> tuple[np.ndarray, np.ndarray]:
        return (
            self._sample_spans(
                frames, self.time_fraction, round(self.time_span_seconds * per_second), Stream.TIME_MASKS
            ),
            self._sample_spans(bins, self.frequency_fraction, bins[0] // 16, Stream.FREQUENCY_MASKS),
        )

    def _sample_spans(self, lengths: np.ndarray, fraction: float, max_width: int, stream: Stream) -> np.ndarray:
        """Sample spans that do not overlap, so that `fraction` of each sequence is masked on average."""
        if not fraction:
            return np.zeros(lengths.sum(), bool)
        sizes = lengths[:, None]
        widths = np.minimum(max_width, sizes // 2).clip(min=1)
        mean_counts = fraction * sizes / widths
        samples = sample_uniform(self.seeds, stream, int(mean_counts.max()) + 2)
        counts = np.minimum((mean_counts + samples[:, :1]).astype(int), (sizes - 1) // widths)
        indices = np.arange(samples.shape[1] - 1)
        is_used = indices < counts
        # The number of unmasked entries before each span. Unused columns sort last.
        gaps = np.sort(np.where(is_used, (samples[:, 1:] * (sizes - counts * widths + 1)).astype(int), sizes))
        return _mark_spans(lengths, (gaps + indices * widths) * is_used, widths * is_used)

    def apply(self, features: PackedBatch, per_second: float, fill: Tensor | None = None) -> Tensor:
        if not self.time_fraction and not self.frequency_fraction:
            return features.values
        zero = features.values.new_zeros(())
        return self._fill_masks(features, per_second, zero if fill is None else fill, zero)


def _mark_spans(lengths: np.ndarray, starts: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return the concatenated masks of sequences with `lengths`. `starts` and `widths` are (sequences, spans)."""
    mask = np.zeros(lengths.sum(), bool)
    first_rows = (starts + (lengths.cumsum() - lengths)[:, None]).flatten()
    mask[concatenate_ranges(first_rows, widths.flatten())] = True
    return mask
