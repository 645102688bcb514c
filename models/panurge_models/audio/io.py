"""Reads any audio or video file as 16 kHz mono samples, and converts their format and speed."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soxr

from panurge_models.audio.downmix import Downmixer, split_windows
from panurge_models.audio.source import AudioSource
from panurge_models.errors import InputError

SAMPLE_RATE = 16_000
# The first convolution of wav2vec2 needs this many; no encoder needs more.
MIN_SAMPLES = 400
# Stored samples depend on it. `AudioReader.is_revised` tells which files version 1 decoded differently.
DECODER_VERSION = 2
_PCM_SCALE = 32768
# Lossy codecs and resampling overshoot full scale. Up to this peak the overshoot is clipped, as players do.
_MAX_OVERSHOOT_PEAK = 2.0
_WINDOW_SECONDS = 0.5
# A longer recording is decoded twice, so that it is held once, and only if it is within the limit.
_MAX_BUFFERED_SAMPLES = 4 * 3600 * SAMPLE_RATE


class AudioReader:
    """Iterates over a file's float32 samples in chunks. Channels are averaged, unless `channel` selects one."""

    def __init__(self, path: Path, channel: int | None = None, max_seconds: float = math.inf) -> None:
        self.path = path
        self.channel = channel
        self.peak = 0.0
        """The largest magnitude read so far."""
        self.peak_limit = _MAX_OVERSHOOT_PEAK
        """The peak above which samples are scaled down instead of clipped."""
        self._source = AudioSource(path, max_seconds)
        self._is_inverted = False

    @property
    def is_revised(self) -> bool:
        """Whether decoder version 1 gave another result than what was read so far."""
        return self._source.is_revised or self._is_inverted or self.peak_limit < self.peak <= _MAX_OVERSHOOT_PEAK

    def __iter__(self) -> Iterator[np.ndarray]:
        sample_count = 0
        runs = itertools.groupby(self._source, lambda block: (block.sample_rate, block.samples.shape[1]))
        for (sample_rate, _), run in runs:
            for chunk in self._convert_blocks((block.samples for block in run), sample_rate):
                sample_count += len(chunk)
                self._source.check_duration(sample_count / SAMPLE_RATE)
                self.peak = max(self.peak, float(np.abs(chunk).max(initial=0)))
                yield chunk

    def _convert_blocks(self, blocks: Iterable[np.ndarray], sample_rate: int) -> Iterator[np.ndarray]:
        resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1)
        downmixer = Downmixer()
        for window in split_windows(blocks, math.ceil(sample_rate * _WINDOW_SECONDS)):
            if not np.isfinite(window).all():
                raise InputError(f"{self.path} holds samples that are not numbers (NaN or infinity). Export it again.")
            if self.channel is not None and self.channel >= window.shape[1]:
                raise InputError(f"{self.path} has no channel {self.channel}: its channel count is {window.shape[1]}.")
            mono = downmixer.mix(window) if self.channel is None else window[:, self.channel]
            self._is_inverted |= downmixer.has_inverted
            if self._source.is_float_pcm and np.abs(mono).max() > 1:
                self.peak_limit = 1.0
            yield resampler.resample_chunk(np.ascontiguousarray(mono))
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def stream_audio(path: Path, channel: int | None = None) -> Iterator[np.ndarray]:
    return iter(AudioReader(path, channel))


def read_audio(path: Path, channel: int | None = None) -> np.ndarray:
    """Return float32 samples. Channels are averaged, unless `channel` selects one."""
    reader = AudioReader(path, channel)
    samples = np.concatenate([np.zeros(0, np.float32), *reader])
    return limit_peak(samples, reader.peak_limit)


def read_pcm(reader: AudioReader) -> np.ndarray:
    """Return `to_pcm(read_audio(...))`, without holding the float samples."""
    chunks = [np.zeros(0, np.int16)]
    sample_count = 0
    for chunk in reader:
        sample_count += len(chunk)
        chunks.append(to_pcm(chunk))
        if sample_count > _MAX_BUFFERED_SAMPLES:
            chunks.clear()
    divisor = reader.peak if reader.peak > reader.peak_limit else 1
    if chunks and divisor == 1:
        return np.concatenate(chunks)
    chunks.clear()
    pcm = np.zeros(sample_count, np.int16)
    start = 0
    for chunk in reader:
        target = pcm[start : start + len(chunk)]  # shorter than `chunk` only if the file has grown since
        target[:] = to_pcm(chunk[: len(target)] / divisor)
        start += len(chunk)
    return pcm


def limit_peak(samples: np.ndarray, peak_limit: float) -> np.ndarray:
    """Scale `samples` to a peak of 1 if their peak exceeds `peak_limit`. Float PCM may hold any scale."""
    peak = np.abs(samples).max(initial=0)
    return samples / peak if peak > peak_limit else samples


def to_pcm(samples: np.ndarray) -> np.ndarray:
    """Convert float `samples` to int16, clipping those outside [-1, 1]."""
    return np.clip(np.rint(samples * _PCM_SCALE), -_PCM_SCALE, _PCM_SCALE - 1).astype(np.int16)


def from_pcm(pcm: np.ndarray) -> np.ndarray:
    return pcm.astype(np.float32) / _PCM_SCALE


def count_samples_at_speed(sample_counts: np.ndarray, speed: float | np.ndarray) -> np.ndarray:
    """Return the lengths that `change_speed` gives to waveforms of `sample_counts`."""
    return np.floor(sample_counts / speed).astype(np.int64)


def change_speed(samples: np.ndarray, speed: float) -> np.ndarray:
    """Resample `samples` to play at `speed`, which also shifts the pitch, as in Kaldi's speed perturbation."""
    if speed == 1:
        return samples
    sample_count = int(count_samples_at_speed(np.array(len(samples)), speed))
    resampled = soxr.resample(samples, SAMPLE_RATE * speed, SAMPLE_RATE)[:sample_count]
    return np.pad(resampled, (0, sample_count - len(resampled)))
