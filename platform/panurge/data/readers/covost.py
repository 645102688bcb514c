"""CoVoST 2: covost_v2.fr_en.tsv, or the three lists that its script makes from it, in Common Voice 4's directory."""

import re
from collections.abc import Mapping
from functools import partial

from panurge.data.parsing.published_tsv import add_published_rows, map_cells, read_rows
from panurge.data.readers.common_voice import REQUIRED_COLUMNS, VALIDATED_LIST_NAME, make_clip_utterance
from panurge.data.types import Corpus, Utterance
from panurge.storage.filesystem import Directory
from panurge_models.errors import InputError

_LIST_NAME = re.compile(r"covost_v2\.(?P<pair>[\w-]+?)(?:\.(?P<split>train|dev|test))?\.tsv")
# dev_covost and test_covost belong to CoVoST 1.
_SPLIT_BY_LABEL = {"train": "train", "train_covost": "train", "dev": "dev", "test": "test"}
_TRANSLATION_COLUMNS = ("path", "translation", "split")


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return any(map(_LIST_NAME.fullmatch, directory.file_names))


def read_splits(directory: Directory, corpus: Corpus) -> None:
    matches = [match for name in directory.file_names if (match := _LIST_NAME.fullmatch(name))]
    pairs = sorted({match["pair"] for match in matches})
    if len(pairs) > 1:
        example = f"covost_v2.{pairs[0]}.tsv"
        raise InputError(f"{directory} holds {', '.join(pairs)}. Name one pair's list, such as {example}.")
    source_language, _, target_language = pairs[0].partition("_")
    corpus.declare_languages(source_language, target_language)
    uris = {match["split"]: directory.get_file_uri(match.string) for match in matches}
    if None in uris:
        _join_with_common_voice(directory, uris[None], corpus)
        return
    required_columns = (*REQUIRED_COLUMNS, "translation")
    for split, uri in uris.items():
        add_published_rows(corpus, split, uri, required_columns, partial(make_clip_utterance, directory))


def _join_with_common_voice(directory: Directory, uri: str, corpus: Corpus) -> None:
    """Add the translations at `uri`, with the transcripts and speakers of Common Voice's validated list."""
    clip_header, clip_rows = read_rows(directory.get_file_uri(VALIDATED_LIST_NAME), REQUIRED_COLUMNS)
    path_index = clip_header.index("path")
    clip_rows_by_path = {row[path_index]: row for _, row in clip_rows if len(row) > path_index}
    header, rows = read_rows(uri, _TRANSLATION_COLUMNS)

    def get_row_split(row: list[str]) -> str | None:
        return _SPLIT_BY_LABEL.get(map_cells(header, row, _TRANSLATION_COLUMNS)["split"].strip())

    def make_utterance(row: list[str], location: str) -> Utterance:
        cells = map_cells(header, row, _TRANSLATION_COLUMNS)
        path = cells["path"]
        if path not in clip_rows_by_path:
            raise ValueError(f"{VALIDATED_LIST_NAME} lacks {path}. CoVoST 2 goes with release 4 of Common Voice.")
        clip_cells = map_cells(clip_header, clip_rows_by_path[path], REQUIRED_COLUMNS)
        return make_clip_utterance(directory, clip_cells | cells, location)

    corpus.add_rows(get_row_split, uri, rows, make_utterance)
