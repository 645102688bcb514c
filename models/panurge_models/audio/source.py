"""Decodes a file with libsndfile or FFmpeg, at its own sample rate and channel count, and detects truncation."""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import soundfile

from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

_MIN_GAP_SECONDS = 0.1
_MAX_GAP_SECONDS = 3600
# libsndfile reports a frame count above this for a streamed FLAC, whose length is unknown.
_UNKNOWN_FRAME_COUNT = 1 << 60
# FFmpeg writes this stream length in an AVI header when its output is a pipe.
_UNKNOWN_AVI_LENGTH = 1 << 30
_MAX_PREFIX_BYTES = 1 << 24
_READ_BLOCK_FRAMES = 1 << 18


class SourceBlock(NamedTuple):
    samples: np.ndarray
    """float32, of shape (sample_count, channel_count)."""
    sample_rate: int


class AudioSource:
    """Iterates over the blocks of a file's default audio track, with silence wherever its timeline has no audio."""

    def __init__(self, path: Path, max_seconds: float = math.inf) -> None:
        self.path = path
        self.max_seconds = max_seconds
        self.is_float_pcm = False
        self.is_revised = False
        """Whether the blocks so far, or the error raised, differ from those of decoder version 1."""

    def __iter__(self) -> Iterator[SourceBlock]:
        if not self.path.is_file():
            raise InputError(f"{self.path} is not a file.")
        try:
            file = soundfile.SoundFile(self.path)
        except soundfile.LibsndfileError, TypeError:  # TypeError: any name that ends in .raw
            logger.debug("libsndfile cannot open %s, so FFmpeg decodes it", self.path, exc_info=True)
            yield from self._decode_with_ffmpeg()
            return
        with file:
            # libsndfile stops, with no error, at an MP3's estimated length or at the end of the first Ogg stream.
            if file.format == "MP3" or (file.format == "OGG" and _is_chained_ogg(self.path)):
                yield from self._decode_with_ffmpeg()
            else:
                yield from self._decode_with_libsndfile(file)

    def check_duration(self, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise InputError(
                f"{self.path} lasts more than {self.max_seconds / 3600:g} hours, the limit. Split it into parts."
            )

    def _make_truncation_error(self, end_seconds: float) -> InputError:
        return InputError(f"{self.path} is cut short: it ends at {end_seconds:.2f} s. Copy it again.")

    def _decode_with_libsndfile(self, file: soundfile.SoundFile) -> Iterator[SourceBlock]:
        self.is_float_pcm = file.subtype in ("FLOAT", "DOUBLE")
        declared_seconds = file.frames / file.samplerate if file.frames < _UNKNOWN_FRAME_COUNT else 0
        self.check_duration(declared_seconds)
        sample_count = 0
        try:
            while len(samples := file.read(_READ_BLOCK_FRAMES, dtype="float32", always_2d=True)):
                sample_count += len(samples)
                yield SourceBlock(samples, file.samplerate)
        except soundfile.LibsndfileError as error:
            raise InputError(f"{self.path} is cut short or damaged: {error.error_string}") from error
        end_seconds = sample_count / file.samplerate
        if end_seconds < declared_seconds - 0.1 or _has_truncation_log(file):
            raise self._make_truncation_error(end_seconds)

    def _decode_with_ffmpeg(self) -> Iterator[SourceBlock]:
        import av

        try:
            with self.path.open("rb") as file, _open_container(file) as container:
                stream = self._select_stream(container)
                self.is_float_pcm = stream.cctx.name.startswith(("pcm_f", "wavpack"))
                if _get_duration(container, stream) > self.max_seconds and self._is_duration_declared(container):
                    self.check_duration(_get_duration(container, stream))
                frames = self._convert_to_float(self._decode_frames(container, stream), stream.cctx.rate)
                # MP3 stores no timestamps: FFmpeg counts packets, including those that hold only a tag.
                if container.format.name == "mp3":
                    yield from map(_to_block, frames)
                else:
                    start_seconds = (container.start_time or 0) / av.time_base
                    duration = (container.duration or 0) / av.time_base
                    yield from self._fill_gaps(frames, start_seconds, duration)
        except (av.FFmpegError, OSError, ValueError) as error:
            raise InputError(f"{self.path} cannot be read as audio: {getattr(error, 'strerror', error)}.") from error

    def _select_stream(self, container: Any) -> Any:
        """Return the first default audio track, or the first track. `streams.best` would break ties by bit rate."""
        from av.stream import Disposition

        if not (streams := container.streams.audio):
            raise InputError(f"{self.path} has no audio track.")
        stream = next((stream for stream in streams if stream.disposition & Disposition.default), streams[0])
        self.is_revised |= stream.index != streams[0].index
        if stream.cctx is None:
            raise InputError(f"{self.path} cannot be read as audio: FFmpeg has no decoder for track {stream.index}.")
        return stream

    def _decode_frames(self, container: Any, stream: Any) -> Iterator[Any]:
        """Yield the frames of `stream`, then raise if all tracks end before the declared duration."""
        import av

        end_seconds = 0.0
        for packet in container.demux():
            # A timecode track's only packet spans the whole file, and would hide a truncation.
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None and packet.stream.type != "data":
                end_seconds = max(end_seconds, float((timestamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                try:
                    yield from packet.decode()
                except av.InvalidDataError as error:
                    if packet.is_corrupt:  # the demuxer could not read all of it
                        raise InputError(f"{self.path} is cut short or damaged at {end_seconds:.2f} s.") from error
                    # Joined MP3 files have tags between their frames.
                    if not bytes(packet).startswith((b"ID3", b"TAG", b"APETAGEX")):
                        raise
                    logger.debug("Skipped a tag between the frames of %s", self.path, exc_info=True)
        duration = _get_duration(container, stream)
        # Muxers round the duration, and may include a last picture whose packet has no duration.
        tolerance_seconds = min(max(0.1 * duration, 0.2), 2)
        if end_seconds < duration - tolerance_seconds and self._is_duration_declared(container):
            self.is_revised = True
            raise self._make_truncation_error(end_seconds)

    def _is_duration_declared(self, container: Any) -> bool:
        """Whether the duration comes from a header. PyAV does not say, but an estimate depends on the file's size."""
        import av

        if container.format.name.startswith(("mov", "avi")):
            return True
        with self.path.open("rb") as file:
            prefix = BytesIO(file.read(min(self.path.stat().st_size * 7 // 8, _MAX_PREFIX_BYTES)))
        try:
            with _open_container(prefix) as prefix_container:
                return bool(prefix_container.duration == container.duration)
        except av.FFmpegError:
            logger.debug("FFmpeg cannot open a prefix of %s", self.path, exc_info=True)
            return False

    def _convert_to_float(self, frames: Iterable[Any], header_sample_rate: int) -> Iterator[Any]:
        import av

        runs = itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name))
        for run_index, ((sample_rate, *_), run) in enumerate(runs):
            self.is_revised |= run_index > 0 or sample_rate != header_sample_rate
            converter = av.AudioResampler(format="fltp")  # it accepts only the format of its first frame
            for frame in run:
                yield from converter.resample(frame)

    def _fill_gaps(self, frames: Iterable[Any], start_seconds: float, duration: float) -> Iterator[SourceBlock]:
        """Yield `frames` as blocks, with silence for each gap in their timestamps, which start at `start_seconds`."""
        position_seconds = 0.0
        for frame in frames:
            block = _to_block(frame)
            samples, sample_rate = block
            frame_seconds = (frame.time or 0) - start_seconds
            gap_seconds = frame_seconds - position_seconds
            # A timestamp past the duration is a discontinuity of the recorder's clock, not a gap.
            if _MIN_GAP_SECONDS < gap_seconds <= _MAX_GAP_SECONDS and frame_seconds <= (duration or math.inf):
                self.is_revised = True
                for remaining in range(round(gap_seconds * sample_rate), 0, -sample_rate):
                    silence = np.zeros((min(sample_rate, remaining), samples.shape[1]), np.float32)
                    yield SourceBlock(silence, sample_rate)
                position_seconds = frame_seconds
            position_seconds += len(samples) / sample_rate
            yield block


def _open_container(file: BinaryIO) -> Any:
    import av

    # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
    return av.open(file, "r", options={"protocol_whitelist": "none"})


def _to_block(frame: Any) -> SourceBlock:
    return SourceBlock(frame.to_ndarray().T, frame.sample_rate)


def _get_duration(container: Any, stream: Any) -> float:
    """Return the declared or estimated seconds of `stream`, or else of `container`; 0 if unknown."""
    import av

    if container.format.name == "avi":  # FFmpeg scales `duration` down to the size of a truncated AVI
        return float(stream.frames * stream.time_base) if stream.frames < _UNKNOWN_AVI_LENGTH else 0
    return float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / av.time_base


def _has_truncation_log(file: soundfile.SoundFile) -> bool:
    """libsndfile reads a truncated WAV or Ogg file without an error, and reports it only in its log."""
    match = re.search(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
    if match:
        declared_bytes, actual_bytes = map(int, match.groups())
        # Programs that write WAV to a pipe cannot know its size, and declare about 2 or 4 GB.
        if actual_bytes + 8 < declared_bytes < 0x7FFF0000:
            return True
    return "lacks an end-of-stream" in file.extra_info


def _is_chained_ogg(path: Path) -> bool:
    """Whether the first and last pages have different serial numbers."""
    with path.open("rb") as file:
        first_page = file.read(18)
        file.seek(max(0, path.stat().st_size - (1 << 16)))
        last_page = b"OggS\0" + file.read().rpartition(b"OggS\0")[2]
    return len(last_page) >= 18 and first_page[14:18] != last_page[14:18]
