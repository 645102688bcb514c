"""Decodes the samples of utterances from local files, S3, byte ranges and Parquet cells, each recording once."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from panurge.data.types import Utterance
from panurge.storage.base import is_s3_uri
from panurge.storage.cache_eviction import open_scratch_directory, translate_cache_errors
from panurge.storage.filesystem import open_uri, read_blocks
from panurge_models.audio.io import SAMPLE_RATE, AudioReader, read_pcm
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

# Stands for the file's URI in an error message, since messages are stored and a corpus may move.
AUDIO_PLACEHOLDER = "{audio}"
MISSING_AUDIO_MESSAGE = f"{AUDIO_PLACEHOLDER} is missing or cannot be read."
_MAX_RECORDING_SECONDS = 24 * 3600
# Listed times are rounded, and codecs add or drop a few frames.
_TOLERANCE_SECONDS = 0.5
# A segment that ends up to this far past its recording is trimmed: a talk's last subtitle often outlasts its audio.
_MAX_OVERRUN_SECONDS = 2 + _TOLERANCE_SECONDS
# The prefixes of `Utterance.part`. They are hashed into fingerprints.
_BYTE_RANGE_PREFIX = "bytes:"
_PARQUET_CELL_PREFIX = "cell:"
_PARQUET_BATCH_ROWS = 16
_NO_SAMPLES = np.zeros(0, np.int16)


class Cut(NamedTuple):
    """The fields of an `Utterance` that determine its samples."""

    audio: str
    part: str = ""
    channel: int | None = None
    offset_seconds: float | None = None
    duration_seconds: float | None = None

    @classmethod
    def from_utterance(cls, utterance: Utterance) -> Cut:
        return cls(
            utterance.audio, utterance.part, utterance.channel, utterance.offset_seconds, utterance.duration_seconds
        )

    @property
    def source(self) -> tuple[str, str]:
        """Identifies what is read in one pass: a file, a byte range of one, or a Parquet column's row group."""
        if self.part.startswith(_PARQUET_CELL_PREFIX):
            return self.audio, self.part.rpartition(":")[0]
        return self.audio, self.part


class DecodedAudio(NamedTuple):
    """The result of decoding a recording or a cut.

    Attributes:
        pcm: The 16-bit samples. It is empty if there is an `error`.
        error: Why the audio cannot be used, with `AUDIO_PLACEHOLDER` for its file. Empty on success.
        is_revised: Whether decoder version 1 gave another result.
    """

    pcm: np.ndarray = _NO_SAMPLES
    error: str = ""
    is_revised: bool = False


def format_byte_range(start: int, size: int) -> str:
    """Return the `Utterance.part` of an audio file that is embedded in a larger file."""
    return f"{_BYTE_RANGE_PREFIX}{start}:{size}"


def format_parquet_cell(column: str, row_group: int, row: int) -> str:
    """Return the `Utterance.part` of an audio file in a Parquet cell. `row` is relative to `row_group`."""
    return f"{_PARQUET_CELL_PREFIX}{column}:{row_group}:{row}"


def find_trimmed_rows(utterances: Sequence[Utterance], sample_counts: Sequence[int] | np.ndarray) -> list[int]:
    """Return the rows of the segments that were trimmed to the end of their recording, by more than rounding."""
    return [
        row
        for row, (utterance, sample_count) in enumerate(zip(utterances, sample_counts, strict=True))
        if sample_count and (utterance.duration_seconds or 0) - sample_count / SAMPLE_RATE > _TOLERANCE_SECONDS
    ]


def decode_cuts(cuts: Sequence[Cut]) -> Iterator[tuple[int, DecodedAudio]]:
    """Yield each cut's index in `cuts` with its audio, grouped by recording."""
    indices_by_source: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for cut_index, cut in enumerate(cuts):
        indices_by_source[cut.source][cut.part].append(cut_index)

    with open_scratch_directory() as scratch:
        for (uri, _), indices_by_part in indices_by_source.items():
            for part, path in _materialize_parts(uri, list(indices_by_part), scratch / "recording"):
                indices_by_channel = defaultdict(list)
                for cut_index in indices_by_part[part]:
                    indices_by_channel[cuts[cut_index].channel].append(cut_index)
                for channel, cut_indices in indices_by_channel.items():
                    recording = _decode_recording(uri, path, channel)
                    for cut_index in cut_indices:
                        yield cut_index, _extract_cut(cuts[cut_index], recording)


def _materialize_parts(uri: str, parts: list[str], scratch_path: Path) -> Iterator[tuple[str, Path | None]]:
    """Yield each of the `parts` of one source with a local file that holds it, or with None if `uri` is damaged.

    The file may be `scratch_path`, which the next part overwrites.
    """
    # A failure to open the file is raised, not stored as the row's error: it may be transient.
    with open_uri(uri) as file:
        part = parts[0]
        if not part and not is_s3_uri(uri):
            yield part, Path(uri)
        elif part.startswith(_PARQUET_CELL_PREFIX):
            yield from _materialize_parquet_cells(file, parts, scratch_path)
        else:
            if part:
                start, size = map(int, part.removeprefix(_BYTE_RANGE_PREFIX).split(":"))
                file.seek(start)
            with translate_cache_errors(), scratch_path.open("wb") as target:
                target.writelines([file.read(size)] if part else read_blocks(file))
            yield part, scratch_path


def _materialize_parquet_cells(
    file: BinaryIO, parts: list[str], scratch_path: Path
) -> Iterator[tuple[str, Path | None]]:
    import pyarrow
    import pyarrow.parquet

    column, row_group, _ = parts[0].removeprefix(_PARQUET_CELL_PREFIX).rsplit(":", 2)
    pending_parts = {int(part.rpartition(":")[2]): part for part in parts}
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 23)
        batches = table.iter_batches(_PARQUET_BATCH_ROWS, [int(row_group)], [column], use_threads=False)
        cells = (cell for batch in batches for cell in batch.column(0))
        for row, cell in enumerate(cells):
            if part := pending_parts.pop(row, None):
                value = cell.as_py()
                data = value.get("bytes") if isinstance(value, dict) else value
                with translate_cache_errors():
                    scratch_path.write_bytes(data or b"")
                yield part, scratch_path
            if not pending_parts:
                return
    except (pyarrow.ArrowException, OSError) as error:
        # Arrow reports corrupt data as an `OSError` without an errno. One with an errno is a failure to read.
        if getattr(error, "errno", None) is not None:
            raise
        logger.debug("Failed to read row group %s of a Parquet file", row_group, exc_info=True)
    for part in pending_parts.values():
        yield part, None


def _decode_recording(uri: str, path: Path | None, channel: int | None) -> DecodedAudio:
    """Decode `path`, which is what `_materialize_parts` yielded for `uri`."""
    if path is None:
        return DecodedAudio(error=f"{AUDIO_PLACEHOLDER} is damaged. Copy it again.")
    if not path.stat().st_size:
        return DecodedAudio(error=f"{AUDIO_PLACEHOLDER} is empty.")
    reader = AudioReader(path, channel, _MAX_RECORDING_SECONDS)
    try:
        pcm = read_pcm(reader)
    except InputError as error:
        logger.debug("Failed to decode %s", uri, exc_info=True)
        return DecodedAudio(error=str(error).replace(str(path), AUDIO_PLACEHOLDER), is_revised=reader.is_revised)
    except MemoryError as error:  # raised, not stored: another machine may have enough memory
        raise InputError(f"Out of memory while decoding {uri}, at 115 MB per hour. Cut it in parts.") from error
    return DecodedAudio(pcm, is_revised=reader.is_revised)


def _extract_cut(cut: Cut, recording: DecodedAudio) -> DecodedAudio:
    if recording.error:
        return recording
    recording_seconds = len(recording.pcm) / SAMPLE_RATE
    if error := _find_timing_error(cut, recording_seconds):
        return DecodedAudio(error=error, is_revised=recording.is_revised)

    pcm = recording.pcm
    if cut.offset_seconds is not None:
        pcm = pcm[round(cut.offset_seconds * SAMPLE_RATE) :]
        if cut.duration_seconds is not None:
            pcm = pcm[: round(cut.duration_seconds * SAMPLE_RATE)]
    # Decoder version 1 rejected such a segment.
    end_seconds = (cut.offset_seconds or 0) + (cut.duration_seconds or 0)
    is_trimmed = end_seconds > recording_seconds + _TOLERANCE_SECONDS
    return DecodedAudio(pcm, is_revised=recording.is_revised or is_trimmed)


def _find_timing_error(cut: Cut, recording_seconds: float) -> str | None:
    """Return an error message if the times of `cut` do not fit a recording of `recording_seconds`."""
    offset = cut.offset_seconds
    duration = cut.duration_seconds
    actual_length = f"{AUDIO_PLACEHOLDER} lasts {recording_seconds:.2f} s."
    if offset is None:
        if duration is None or abs(duration - recording_seconds) <= _TOLERANCE_SECONDS:
            return None
        is_shorter = duration < recording_seconds
        advice = "For a part of a file, add an offset column." if is_shorter else "Is the file cut short?"
        return f"its duration is {duration:g} s, but {actual_length} {advice}"
    if duration is None:
        return f"it starts at {offset:.2f} s, but {actual_length}" if offset >= recording_seconds else None
    if offset + duration > recording_seconds + _MAX_OVERRUN_SECONDS or (duration and offset >= recording_seconds):
        return f"it ends at {offset + duration:.2f} s, but {actual_length}"
    return None
