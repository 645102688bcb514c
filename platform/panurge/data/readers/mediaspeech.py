"""MediaSpeech, and any directory where each recording has its transcript beside it: NAME.flac and NAME.txt."""

import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from panurge.data.parsing.text import clean_text, read_lines
from panurge.data.splits import assign_splits, list_split_directories
from panurge.data.types import UNSPLIT, Corpus, ListFileError, Utterance
from panurge.storage.filesystem import AUDIO_EXTENSIONS, Directory, get_stem
from panurge_models.errors import InputError

_DOCUMENTATION_NAME = re.compile(r"about|read_?me|licen[cs]e|copying|notes?\b", re.IGNORECASE)
# On S3, each text file is a request.
_THREAD_COUNT = 16


class _FilePair(NamedTuple):
    audio_name: str
    text_name: str | None


def _find_pairs(directory: Directory) -> list[_FilePair]:
    """Return each recording with its text file, or an empty list unless most recordings have one.

    A text file without a recording is paired with the expected name, so that the audio is reported as missing.
    """
    text_names = {get_stem(name): name for name in directory.file_names if name.lower().endswith(".txt")}
    audio_names = [name for name in directory.file_names if name.lower().endswith(AUDIO_EXTENSIONS)]
    pairs = [_FilePair(name, text_names.get(get_stem(name))) for name in audio_names]
    if 2 * sum(bool(pair.text_name) for pair in pairs) <= len(pairs):
        return []
    audio_stems = set(map(get_stem, audio_names))
    extension = audio_names[0].rpartition(".")[2]
    return pairs + [
        _FilePair(f"{stem}.{extension}", text_name)
        for stem, text_name in text_names.items()
        if stem not in audio_stems and not _DOCUMENTATION_NAME.match(stem)
    ]


def has_sidecar_texts(directory: Directory) -> bool:
    return bool(_find_pairs(directory))


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return has_sidecar_texts(directory) or bool(list_split_directories(directory, has_sidecar_texts))


def read_splits(directory: Directory, corpus: Corpus) -> None:
    assignments = assign_splits(list_split_directories(directory, has_sidecar_texts), directory, corpus)
    if not assignments:
        _read_directory(directory, UNSPLIT, corpus)
    elif has_sidecar_texts(directory):
        raise InputError(
            f"{directory} has recordings both in {assignments[0][1]}/ and beside it. Put each in its split's directory."
        )
    for split, name in assignments:
        _read_directory(directory / name, split, corpus)


def _read_directory(directory: Directory, split: str, corpus: Corpus) -> None:
    pairs = _find_pairs(directory)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        texts = [pool.submit(_read_text, directory, pair.text_name) for pair in pairs]
        for (audio_name, text_name), text in zip(pairs, texts, strict=True):
            make_utterance = partial(_make_utterance, directory.get_file_uri(audio_name))
            corpus.add_rows(split, directory.get_file_uri(text_name or audio_name), [(1, text)], make_utterance)


def _read_text(directory: Directory, name: str | None) -> str:
    """Return the file's text. Raise ValueError if it is unreadable, which is a problem of that row only."""
    try:
        return " ".join(read_lines(directory.get_file_uri(name))) if name else ""
    except InputError as error:
        raise ValueError(error.reason if isinstance(error, ListFileError) else str(error)) from error


def _make_utterance(audio: str, text: Future[str], location: str) -> Utterance:
    return Utterance(clean_text(get_stem(audio)), audio, transcript=clean_text(text.result()), location=location)
