"""Averages channels into one, without cancelling those that are in opposite phase."""

from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np

# Polarity is corrected when that gains 10 dB: for equal levels, at a correlation below -0.82.
_MIN_POWER_GAIN = 10
_MIN_POWER = 1e-6  # -60 dBFS: a noise floor does not decide polarity


class Downmixer:
    """Chooses each channel's sign per window, so that a talk in opposite phase may follow music that is in phase."""

    def __init__(self) -> None:
        self.has_inverted = False
        self._signs = np.ones(0, np.float32)

    def mix(self, window: np.ndarray) -> np.ndarray:
        """Return the mean of the columns of `window`, which has shape (sample_count, channel_count)."""
        channel_count = window.shape[1]
        if channel_count == 1:
            return window[:, 0]
        channels = np.ascontiguousarray(window.T)
        self._update_signs(channels)
        if (self._signs < 0).any():
            self.has_inverted = True
            channels = channels * self._signs[:, None]
        return reduce(np.add, channels) / channel_count

    def _update_signs(self, channels: np.ndarray) -> None:
        unchanged = np.ones(len(channels), np.float32)
        if len(self._signs) != len(channels):
            self._signs = unchanged
        centered = channels - channels.mean(axis=1, keepdims=True)
        covariance = np.vecdot(centered[:, None], centered) / channels.shape[1]
        aligned = np.where(covariance[covariance.diagonal().argmax()] < 0, -unchanged, unchanged)
        aligned_power, current_power, unchanged_power = (
            signs @ covariance @ signs / len(channels) ** 2 for signs in (aligned, self._signs, unchanged)
        )
        if aligned_power < _MIN_POWER:
            return
        if aligned_power > _MIN_POWER_GAIN * current_power:
            self._signs = aligned * aligned[0]
        elif unchanged_power > current_power:
            self._signs = unchanged


def split_windows(blocks: Iterable[np.ndarray], window_length: int) -> Iterator[np.ndarray]:
    """Regroup `blocks` into windows of `window_length` rows, whatever the decoder's block size. The last is shorter."""
    pending: list[np.ndarray] = []
    pending_length = 0
    for block in blocks:
        pending.append(block)
        pending_length += len(block)
        if pending_length >= window_length:
            *windows, remainder = np.split(
                np.concatenate(pending), range(window_length, pending_length + 1, window_length)
            )
            yield from windows
            pending = [remainder]
            pending_length = len(remainder)
    if pending_length:
        yield np.concatenate(pending)
