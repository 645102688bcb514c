"""FLEURS: one language's train.tsv, dev.tsv and test.tsv, which have no header, and audio/SPLIT."""

import re
from collections.abc import Mapping
from functools import partial

from panurge.data.parsing.published_tsv import strip_csv_quotes
from panurge.data.parsing.text import clean_text, parse_seconds, read_first_lines, read_numbered_lines
from panurge.data.types import SPLITS, Corpus, Utterance
from panurge.storage.filesystem import Directory, get_stem
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.errors import InputError

_COLUMN_COUNT = 7
_ROW = re.compile(r"\d+\t[^\t]+\.wav(\t[^\t]*){3}\t\d+\t[A-Z]+")
_CONFIGURATION_NAME = re.compile(r"[a-z]{2,3}(_han[st])?_([a-z]{2}|419)")


def _find_lists(directory: Directory) -> dict[str, str]:
    """Return the URI of each split's list."""
    return {split: directory.get_file_uri(f"{split}.tsv") for split in SPLITS if f"{split}.tsv" in directory.file_names}


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return any(_ROW.fullmatch(line) for uri in _find_lists(directory).values() for line in read_first_lines(uri, 1))


def read_splits(directory: Directory, corpus: Corpus) -> None:
    if _CONFIGURATION_NAME.fullmatch(directory.name) and re.search("^data$|fleurs", directory.parent.name.lower()):
        corpus.declare_languages(directory.name)
    for split, uri in _find_lists(directory).items():
        # The Hub's archives unpack into whichever directory they are opened in.
        audio_root = directory if split in directory.subdirectory_names else directory / "audio"
        if split not in audio_root.subdirectory_names and f"{split}.tar.gz" in audio_root.file_names:
            raise InputError(f"{audio_root.get_file_uri(split)}.tar.gz is an archive. Unpack it where it is.")
        corpus.add_rows(split, uri, read_numbered_lines(uri), partial(_parse_utterance, audio_root / split))


def _parse_utterance(audio_directory: Directory, line: str, location: str) -> Utterance:
    cells = line.split("\t")
    if len(cells) != _COLUMN_COUNT:
        raise ValueError(f"it has {len(cells)} cells, and FLEURS {_COLUMN_COUNT}. Look for a stray or lost tab.")
    # The first cell is the id of the sentence, which several speakers share.
    _, file_name, raw_text, _, _, sample_count, _ = cells
    duration_seconds = parse_seconds(sample_count, "its sixth cell") / SAMPLE_RATE
    return Utterance(
        get_stem(file_name),
        audio_directory.resolve_listed_path(file_name),
        duration_seconds=duration_seconds,
        transcript=clean_text(strip_csv_quotes(raw_text)),
        location=location,
    )
