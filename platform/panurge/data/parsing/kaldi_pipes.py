"""Kaldi's and Lhotse's lists may give a command in place of a file. None is ever run."""

import re
import shlex
from typing import NamedTuple

from panurge.storage.filesystem import get_basename

_MAX_COMMAND_LENGTH = 5000
_FILE = r"(?P<file>[^\0$`|;&<>*?-][^\0$`|;&<>*?]*)"
_NUMBER = r"\d+k?"


class AudioSource(NamedTuple):
    path: str
    channel: int | None
    """The 0-based channel to read, or None for all."""


def _build_options_pattern(*choices: str) -> str:
    """Return a pattern for any number of the options in `choices`, where a space separates words."""
    return rf"(?:\0(?:{'|'.join(choices)}))*".replace(" ", r"\x00")


_SOX = _build_options_pattern(r"-t \.?\w+", rf"-[rb] {_NUMBER}", "-c 1", r"-e [\w-]+", "-[GqR]", r"-V\d?")
_FFMPEG = _build_options_pattern(
    "-f wav", rf"-a[rb] {_NUMBER}", "-ac 1", "-(?:acodec|c:a) pcm_s16le", r"-(?:loglevel|v|threads) \w+", "-nostdin"
)
_FLAC = _build_options_pattern("-[cds]+", "--(?:stdout|decode|silent|totally-silent)")
_SPH2PIPE = _build_options_pattern("-f (?:wav|rif)", "-p", "-c (?P<channel>[12])")
# By program, the arguments that only convert one file, as Panurge's decoder does. NUL precedes each word.
_CONVERSIONS = {
    "cat": rf"\0{_FILE}",
    "flac": rf"{_FLAC}\0{_FILE}",
    "sox": rf"{_SOX}\0{_FILE}{_SOX}\0-",
    "ffmpeg": rf"{_FFMPEG}\0-i\0{_FILE}{_FFMPEG}\0(?:-|pipe:1)",
    "sph2pipe": rf"{_SPH2PIPE}\0{_FILE}",
}


def parse_conversion_command(command: str) -> AudioSource:
    """Return the file and channel that a plain conversion reads. Raise ValueError for any other command."""
    program, *arguments = shlex.split(command[:_MAX_COMMAND_LENGTH]) or [""]
    pattern = _CONVERSIONS.get(get_basename(program))
    match = pattern and re.fullmatch(pattern, "".join(f"\0{argument}" for argument in arguments))
    if not match:
        raise ValueError(
            f"its audio is a command, which is never run: {command.strip()[:120]}. Save its output as a file."
        )
    channel_number = match.groupdict().get("channel")
    return AudioSource(match["file"], int(channel_number) - 1 if channel_number else None)
