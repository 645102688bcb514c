"""Chooses and validates the paths of subtitle files before any recording is decoded, and writes them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from panurge.storage.local import write_atomically
from panurge_models.errors import InputError
from panurge_models.text.subtitles import to_srt, to_vtt
from panurge_models.words import Word


def plan_subtitle_paths(
    recordings: Sequence[Path], directories_by_extension: Mapping[str, Path | None], overwrite: bool
) -> dict[Path, list[Path]]:
    """Return the subtitle paths of each of `recordings`, one for each extension whose directory is not None.

    Raises InputError if two paths collide, if a directory is not writable, or if a path exists without `overwrite`.
    """
    directories = {extension: directory for extension, directory in directories_by_extension.items() if directory}
    paths_by_recording = {
        recording: [directory / f"{recording.stem}.{extension}" for extension, directory in directories.items()]
        for recording in recordings
    }
    recordings_by_path: dict[str, Path] = {}
    for recording, paths in paths_by_recording.items():
        for path in paths:
            # Some filesystems are case-insensitive.
            first_recording = recordings_by_path.setdefault(str(path).casefold(), recording)
            if first_recording.resolve() != recording.resolve():
                raise InputError(
                    f"{first_recording} and {recording} would both be subtitled as {path}. Give each its own directory."
                )
            if path.exists() and not overwrite:
                raise InputError(f"{path} exists, and may have been edited. To replace it, pass --overwrite.")
    for directory in directories.values():
        _check_directory_writable(directory)
    return paths_by_recording


def write_subtitles(words: Sequence[Word], paths: Sequence[Path]) -> None:
    """Write `words` to each of `paths`, as SRT or WebVTT according to its suffix."""
    for path in paths:
        text = to_srt(words) if path.suffix == ".srt" else to_vtt(words)
        try:
            with write_atomically(path) as file:
                file.write(text.encode())
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from error


def _check_directory_writable(directory: Path) -> None:
    """Raise InputError unless `directory` is a writable directory, or can be created."""
    absolute_directory = directory.absolute()
    nearest_existing = next(path for path in (absolute_directory, *absolute_directory.parents) if path.exists())
    if not nearest_existing.is_dir() or not os.access(nearest_existing, os.W_OK):
        raise InputError(f"{directory} is not a writable directory. --srt and --vtt take a directory, not a file.")
