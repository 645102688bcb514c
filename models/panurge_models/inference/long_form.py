"""Transcribes recordings of any length in bounded memory. Blocks of several recordings share a batch."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from panurge_models.audio.chunking import Block, split_into_blocks
from panurge_models.audio.io import SAMPLE_RATE, AudioReader, from_pcm, limit_peak, to_pcm
from panurge_models.errors import InputError
from panurge_models.words import Word

logger = logging.getLogger(__name__)

Audio = str | Path | np.ndarray
# This much audio can be sorted into batches with little padding.
MIN_POOL_SECONDS = 480.0
_ARRAY_CHUNK_SAMPLES = 1 << 18


@dataclass
class Transcript:
    """The result for one recording. If it could not be read to its end, it has an error and no words."""

    words: list[Word] = field(default_factory=list)
    error: InputError | None = None


def transcribe_recordings(
    recordings: Iterable[Audio],
    block_seconds: float,
    decode: Callable[[Sequence[np.ndarray]], list[list[Word]]],
    pool_seconds: float = MIN_POOL_SECONDS,
) -> Iterator[Transcript]:
    """Yield one transcript for each recording, in order.

    Args:
        recordings: Paths of media files, or arrays of 16 kHz mono floats.
        block_seconds: The maximum duration of a block.
        decode: Maps blocks of samples to their words, with timestamps relative to each block.
        pool_seconds: The amount of audio that is accumulated for each call of `decode`.
    """
    pool: list[tuple[Transcript, Block]] = []
    pooled_sample_count = 0
    fully_read: deque[Transcript] = deque()

    def flush_pool() -> Iterator[Transcript]:
        pending = [(transcript, block) for transcript, block in pool if not transcript.error]
        block_words = decode([block.samples for _, block in pending])
        for (transcript, block), words in zip(pending, block_words, strict=True):
            transcript.words += [_shift_to_recording_time(word, block) for word in words]
        pool.clear()
        while fully_read:
            yield fully_read.popleft()

    for recording in recordings:
        transcript = Transcript()
        for block in _read_blocks(recording, block_seconds, transcript):
            pool.append((transcript, block))
            pooled_sample_count += len(block.samples)
            if pooled_sample_count >= pool_seconds * SAMPLE_RATE:
                pooled_sample_count = 0
                yield from flush_pool()
        fully_read.append(transcript)
    yield from flush_pool()


def _shift_to_recording_time(word: Word, block: Block) -> Word:
    """Return `word` with timestamps that are clamped to `block` and relative to the start of the recording."""
    offset_seconds = block.start / SAMPLE_RATE
    duration_seconds = len(block.samples) / SAMPLE_RATE
    return Word(
        word=word["word"],
        start=round(offset_seconds + min(word["start"], duration_seconds), 3),
        end=round(offset_seconds + min(word["end"], duration_seconds), 3),
        conf=round(word["conf"], 3),
    )


def _read_blocks(recording: Audio, block_seconds: float, transcript: Transcript) -> Iterator[Block]:
    """Yield the blocks of `recording`. If reading fails, store the error in `transcript` and discard its words."""
    source = recording if isinstance(recording, np.ndarray) else AudioReader(Path(recording))
    try:
        for start, samples in split_into_blocks(_read_chunks(source), block_seconds):
            peak_limit = source.peak_limit if isinstance(source, AudioReader) else 1
            # Corpora are stored as 16-bit PCM. The same rounding gives a test clip the hypothesis that was scored.
            yield Block(start, from_pcm(to_pcm(limit_peak(samples, peak_limit))))
    except InputError as error:
        logger.debug("Failed to read a recording", exc_info=True)
        transcript.words = []
        transcript.error = error


def _read_chunks(source: AudioReader | np.ndarray) -> Iterator[np.ndarray]:
    """Yield the float32 samples of `source` in chunks, and raise InputError if there are none."""
    chunks = source if isinstance(source, AudioReader) else _split_array(source)
    sample_count = 0
    for chunk in chunks:
        sample_count += len(chunk)
        yield chunk
    if not sample_count:
        name = source.path if isinstance(source, AudioReader) else "The array"
        raise InputError(f"{name} holds no samples.")


def _split_array(samples: np.ndarray) -> Iterator[np.ndarray]:
    if samples.ndim != 1 or samples.dtype.kind != "f" or not np.isfinite(samples).all():
        raise InputError(
            "An array must be one channel of finite floats at 16 kHz. "
            f"This one has dtype {samples.dtype} and shape {samples.shape}."
        )
    for start in range(0, len(samples), _ARRAY_CHUNK_SAMPLES):
        yield samples[start : start + _ARRAY_CHUNK_SAMPLES].astype(np.float32)
