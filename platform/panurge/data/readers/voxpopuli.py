"""VoxPopuli: transcribed_data/fr, with asr_SPLIT.tsv and a directory of audio for each year."""

from collections.abc import Mapping
from functools import partial

from panurge.data.parsing.published_tsv import add_published_rows, has_columns
from panurge.data.parsing.text import clean_text
from panurge.data.types import SPLITS, Corpus, Utterance
from panurge.storage.filesystem import Directory

_REQUIRED_COLUMNS = ("id", "raw_text", "normalized_text", "speaker_id")


def _find_lists(directory: Directory) -> dict[str, str]:
    """Return the URI of each split's list."""
    names = {split: f"asr_{split}.tsv" for split in SPLITS}
    return {split: directory.get_file_uri(name) for split, name in names.items() if name in directory.file_names}


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return any(has_columns(uri, _REQUIRED_COLUMNS) for uri in _find_lists(directory).values())


def read_splits(directory: Directory, corpus: Corpus) -> None:
    if directory.parent.name == "transcribed_data":
        corpus.declare_languages(directory.name)
    for split, uri in _find_lists(directory).items():
        add_published_rows(corpus, split, uri, _REQUIRED_COLUMNS, partial(_make_utterance, directory))


def _make_utterance(directory: Directory, cells: Mapping[str, str], location: str) -> Utterance:
    utterance_id = cells["id"].strip()
    year = utterance_id[:4]
    return Utterance(
        utterance_id,
        directory.resolve_listed_path(f"{year}/{utterance_id}.ogg"),
        transcript=clean_text(cells["raw_text"]) or clean_text(cells["normalized_text"]),
        speaker="" if cells["speaker_id"] == "None" else cells["speaker_id"],
        location=location,
    )
