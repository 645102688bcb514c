"""Splits a stream of audio into blocks of bounded duration at its quietest points, and removes long silences."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from panurge_models.audio.io import SAMPLE_RATE

_FRAME_SAMPLES = SAMPLE_RATE // 100
# The window in which a pause is detected. It is longer than the closure of a plosive such as "p" or "t".
_PAUSE_FRAMES = 20
# A longer silence is removed, except for a margin on each side.
_MAX_SILENCE_FRAMES = 200
_MARGIN_FRAMES = 30
_SILENCE_POWER = 1e-7  # -70 dBFS

# In some octave band, speech rises tens of decibels above its background. Hiss and hum stay within 7 dB in all bands.
_OCTAVE_EDGES_HERTZ = (250, 500, 1000, 2000, 4000)
_MAX_STATIONARY_POWER_RATIO = 5
_SPECTRUM_WINDOW_SAMPLES = SAMPLE_RATE // 10


class Block(NamedTuple):
    start: int
    """The offset in samples from the start of the recording."""
    samples: np.ndarray


def split_into_blocks(chunks: Iterable[np.ndarray], max_seconds: float) -> Iterator[Block]:
    """Regroup `chunks` of 16 kHz samples into blocks of at most `max_seconds`, without long silences or steady noise.

    About one block and one chunk are in memory at a time. A recording of at most `max_seconds` is split only at its
    long silences.
    """
    for block in _split_at_pauses(chunks, round(max_seconds * SAMPLE_RATE)):
        yield from _remove_silences(block)


def _split_at_pauses(chunks: Iterable[np.ndarray], max_samples: int) -> Iterator[Block]:
    start = 0
    buffer = np.zeros(0, np.float32)
    for chunk in chunks:
        buffer = np.concatenate([buffer, chunk])
        # The extra quarter keeps the last block from being very short.
        while len(buffer) > max_samples * 5 // 4:
            split_index = _find_quietest_index(buffer, max_samples // 2, max_samples)
            yield Block(start, buffer[:split_index])
            start += split_index
            buffer = buffer[split_index:]
    if len(buffer) > max_samples:
        split_index = _find_quietest_index(buffer, len(buffer) // 4, len(buffer) * 3 // 4)
        yield Block(start, buffer[:split_index])
        start += split_index
        buffer = buffer[split_index:]
    yield Block(start, buffer)


def _split_frames(samples: np.ndarray, frame_samples: int) -> np.ndarray:
    """Reshape `samples` to (frames, `frame_samples`), and drop the remainder."""
    frame_count = len(samples) // frame_samples
    return samples[: frame_count * frame_samples].reshape(frame_count, frame_samples)


def _compute_frame_powers(samples: np.ndarray) -> np.ndarray:
    # The variance ignores a constant offset, which is inaudible.
    return _split_frames(samples, _FRAME_SAMPLES).var(axis=1)


def _find_quietest_index(samples: np.ndarray, start: int, stop: int) -> int:
    """Return the index in `samples` of the center of the quietest pause between `start` and `stop`."""
    window = np.hanning(_PAUSE_FRAMES + 2)[1:-1]
    smoothed_powers = np.convolve(_compute_frame_powers(samples[start:stop]), window, "valid")
    return start + (int(smoothed_powers.argmin()) + _PAUSE_FRAMES // 2) * _FRAME_SAMPLES


def _remove_silences(block: Block) -> Iterator[Block]:
    """Yield the parts of `block` between its long silences, except those that hold only stationary noise."""
    powers = _compute_frame_powers(block.samples)
    audible_frames = np.flatnonzero(powers > _SILENCE_POWER)
    if not len(audible_frames):
        return
    run_starts = np.flatnonzero(np.diff(audible_frames) > _MAX_SILENCE_FRAMES) + 1
    for run in np.split(audible_frames, run_starts):
        first_frame = int(run[0])
        last_frame = int(run[-1])
        if _is_stationary_noise(block.samples[first_frame * _FRAME_SAMPLES : last_frame * _FRAME_SAMPLES]):
            continue
        # A short silence at either end of the block is kept whole.
        is_at_start = first_frame <= _MAX_SILENCE_FRAMES
        is_at_end = len(powers) - last_frame <= _MAX_SILENCE_FRAMES
        start = 0 if is_at_start else (first_frame - _MARGIN_FRAMES) * _FRAME_SAMPLES
        stop = None if is_at_end else (last_frame + _MARGIN_FRAMES) * _FRAME_SAMPLES
        yield Block(block.start + start, block.samples[start:stop].copy())


def _is_stationary_noise(samples: np.ndarray) -> bool:
    """Return whether the power of every octave band is nearly constant. Less than a second is too short to tell."""
    if len(samples) < SAMPLE_RATE:
        return False
    windows = _split_frames(samples, _SPECTRUM_WINDOW_SAMPLES) * np.hanning(_SPECTRUM_WINDOW_SAMPLES).astype(np.float32)
    spectra = np.abs(np.fft.rfft(windows) / _SPECTRUM_WINDOW_SAMPLES) ** 2
    edge_bins = np.array(_OCTAVE_EDGES_HERTZ) * _SPECTRUM_WINDOW_SAMPLES // SAMPLE_RATE
    sorted_band_powers = np.sort(np.add.reduceat(spectra, edge_bins, axis=1), axis=0) + _SILENCE_POWER / 1000
    # The loudest window is skipped, because a single click would fill it.
    peak_powers = sorted_band_powers[-2]
    background_powers = sorted_band_powers[len(sorted_band_powers) // 10]
    return bool((peak_powers < _MAX_STATIONARY_POWER_RATIO * background_powers).all())
