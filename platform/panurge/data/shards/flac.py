"""Encodes an utterance's samples as FLAC, and describes them for a split's index."""

import hashlib
import logging
import os
import tempfile
from io import BytesIO
from typing import NamedTuple

import numpy as np
import soundfile

from panurge_models.audio.io import SAMPLE_RATE

logger = logging.getLogger(__name__)

_MAX_UTTERANCE_SECONDS = 3600
# A clip whose 16-bit samples span less than this is silent. It corresponds to a peak of -70 dBFS.
_MIN_PEAK_TO_PEAK = 20


class Clip(NamedTuple):
    """The index entry of an utterance. The field names are stored, as Arrow columns.

    Attributes:
        size_bytes: The size of its FLAC data.
        samples: The number of samples.
        sound: A hash of the samples.
        is_silent: Whether the samples are nearly constant.
        flaw: The error message, if the audio could not be read.
    """

    size_bytes: int = 0
    samples: int = 0
    sound: int = 0
    is_silent: bool = False
    flaw: str = ""


class EncodedClip(NamedTuple):
    clip: Clip
    data: bytes = b""


def encode_flac(pcm: np.ndarray) -> bytes:
    file = BytesIO()
    soundfile.write(file, pcm, SAMPLE_RATE, format="FLAC")
    return file.getvalue()


def encode_clip(pcm: np.ndarray) -> EncodedClip:
    """Return the index entry and the FLAC data of the 16-bit samples `pcm`."""
    if len(pcm) > _MAX_UTTERANCE_SECONDS * SAMPLE_RATE:
        return EncodedClip(Clip(flaw="it lasts more than an hour, the limit of an utterance. Give it segments."))
    if not len(pcm):
        return EncodedClip(Clip())
    data = encode_flac(pcm)
    is_silent = int(pcm.max()) - int(pcm.min()) < _MIN_PEAK_TO_PEAK
    return EncodedClip(Clip(len(data), len(pcm), _hash_samples(pcm), is_silent), data)


def decode_clip(data: bytes | None, expected_hash: int) -> np.ndarray | None:
    """Return the 16-bit samples in `data`, or None if it cannot be decoded or their hash is not `expected_hash`."""
    try:
        # Use a file descriptor: a Python file object takes the GIL for each block, which stalls GPU kernel launches.
        with tempfile.TemporaryFile() as file:
            file.write(data or b"")
            file.seek(0)
            pcm, _ = soundfile.read(os.dup(file.fileno()), dtype="int16")
    except soundfile.LibsndfileError, ValueError, MemoryError:
        logger.debug("Failed to decode a stored clip", exc_info=True)
        return None
    return pcm if _hash_samples(pcm) == expected_hash else None


def _hash_samples(pcm: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(pcm.tobytes()).digest()[:8], signed=True)
