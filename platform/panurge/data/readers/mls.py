"""Multilingual LibriSpeech: SPLIT/transcripts.txt, and SPLIT/audio/SPEAKER/BOOK/ID.flac or .opus."""

import re
from collections.abc import Mapping
from functools import partial

from panurge.data.parsing.text import clean_text, read_numbered_lines, split_key
from panurge.data.types import SPLITS, Corpus, Utterance
from panurge.storage.filesystem import Directory

_LIST_NAME = "transcripts.txt"
_DIRECTORY_NAME = re.compile(r"mls_(?P<language>[a-z]{4,})(_opus)?")


def _list_splits(directory: Directory) -> list[str]:
    return [split for split in SPLITS if split in directory.subdirectory_names and _is_split(directory / split)]


def _is_split(directory: Directory) -> bool:
    return _LIST_NAME in directory.file_names and "audio" in directory.subdirectory_names


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return bool(_list_splits(directory))


def read_splits(directory: Directory, corpus: Corpus) -> None:
    if match := _DIRECTORY_NAME.fullmatch(directory.name):
        corpus.declare_languages(match["language"])
    for split in _list_splits(directory):
        audio_directory = directory / split / "audio"
        uri = (directory / split).get_file_uri(_LIST_NAME)
        parse_utterance = partial(_parse_utterance, audio_directory, _detect_extension(audio_directory))
        corpus.add_rows(split, uri, read_numbered_lines(uri), parse_utterance)


def _detect_extension(audio_directory: Directory) -> str:
    """Return the extension of the first audio file, since MLS is published in both FLAC and Opus."""
    for speaker in audio_directory.subdirectory_names:
        for book in (audio_directory / speaker).subdirectory_names:
            for name in (audio_directory / speaker / book).file_names:
                if name.endswith((".flac", ".opus")):
                    return name[name.rindex(".") :]
    return ".flac"


def _parse_utterance(audio_directory: Directory, extension: str, line: str, location: str) -> Utterance:
    utterance_id, text = split_key(line)
    if utterance_id.count("_") != 2:
        raise ValueError(f"it must start with an id such as 4800_10003_000000, not {utterance_id[:40]}.")
    speaker, book, _ = utterance_id.split("_")
    audio = audio_directory.resolve_listed_path(f"{speaker}/{book}/{utterance_id}{extension}")
    return Utterance(utterance_id, audio, transcript=clean_text(text), speaker=speaker, location=location)
