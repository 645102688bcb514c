"""LibriSpeech: SUBSET/SPEAKER/CHAPTER/SPEAKER-CHAPTER.trans.txt, beside each utterance's ID.flac."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from panurge.data.accounting import mark_unread
from panurge.data.parsing.text import clean_text, read_numbered_lines, split_key
from panurge.data.splits import assign_splits, find_split_in_name, list_split_directories
from panurge.data.types import UNSPLIT, Corpus, Utterance
from panurge.storage.filesystem import AUDIO_EXTENSIONS, Directory, get_stem
from panurge_models.errors import InputError

_LIST_SUFFIX = ".trans.txt"
# On S3, the list of each chapter is a request.
_THREAD_COUNT = 16


def is_subset(directory: Directory) -> bool:
    speakers = [directory / name for name in directory.subdirectory_names if name.isdecimal()][:3]
    chapters = [speaker / name for speaker in speakers for name in speaker.subdirectory_names[:1]]
    return any(name.endswith(_LIST_SUFFIX) for chapter in chapters for name in chapter.file_names)


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return is_subset(directory) or bool(list_split_directories(directory, is_subset))


def read_splits(directory: Directory, corpus: Corpus) -> None:
    corpus.declare_languages("en")
    if is_subset(directory):
        _read_subset(directory, UNSPLIT, corpus)
        return
    names = list_split_directories(directory, is_subset)
    # The training subsets are disjoint. The clean and other conditions of dev and test are scored separately.
    selected = [("train", name) for name in names if find_split_in_name(name) == "train"]
    for split in ("dev", "test"):
        candidates = [name for name in names if find_split_in_name(name) == split]
        if len(candidates) > 1 and (default := f"{split}-clean") in candidates:
            for name in (name for name in candidates if name != default):
                mark_unread(
                    corpus, directory.get_file_uri(name), f"the {split} split is {default}; list this one in data.test"
                )
            candidates = [default]
        selected += assign_splits(candidates, directory, corpus)
    for split, name in selected:
        _read_subset(directory / name, split, corpus)
    subsets = ", ".join(name for _, name in selected)
    corpus.about = f"{corpus.about} LibriSpeech subsets: {subsets}.".strip()


def _read_subset(directory: Directory, split: str, corpus: Corpus) -> None:
    paths = directory.walk()
    audio_by_id = {
        get_stem(path): directory.get_file_uri(path) for path in paths if path.lower().endswith(AUDIO_EXTENSIONS)
    }
    uris = [directory.get_file_uri(path) for path in paths if path.endswith(_LIST_SUFFIX)]
    listed_directories = {uri.rpartition("/")[0] for uri in uris}
    if unlisted := {uri.rpartition("/")[0] for uri in audio_by_id.values()} - listed_directories:
        raise InputError(f"{min(unlisted)} has audio and no *{_LIST_SUFFIX} file. Unpack the subset again.")
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for uri, lines in zip(uris, pool.map(read_numbered_lines, uris), strict=True):
            corpus.add_rows(split, uri, lines, partial(_parse_utterance, uri.rpartition("/")[0], audio_by_id))


def _parse_utterance(chapter_uri: str, audio_by_id: Mapping[str, str], line: str, location: str) -> Utterance:
    utterance_id, text = split_key(line)
    if utterance_id.count("-") != 2:
        raise ValueError(f"it must start with an id such as 19-198-0000, not {utterance_id[:40]}.")
    audio = audio_by_id.get(utterance_id, f"{chapter_uri}/{utterance_id}.flac")
    speaker = utterance_id.partition("-")[0]
    return Utterance(utterance_id, audio, transcript=clean_text(text), speaker=speaker, location=location)
