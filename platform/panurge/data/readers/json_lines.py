"""NeMo's manifests, and any other JSON Lines file that has an object for each utterance."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from panurge.data.accounting import mark_blind_test
from panurge.data.parsing.columns import (
    LanguageColumns,
    RowParser,
    detect_split_column,
    has_audio_column,
    is_blind_list,
    is_split_column,
    reject_untimed_segments,
)
from panurge.data.parsing.json_files import JSON_SUFFIXES, detect_document_type, parse_first_objects, read_entries
from panurge.data.parsing.text import clean_text, parse_json_object
from panurge.data.splits import (
    SplitList,
    add_sibling_lists,
    find_split_in_name,
    find_split_lists,
    has_split_lists,
    is_split_name,
)
from panurge.data.types import SPLITS, UNSPLIT, Corpus, ListFileError, Utterance
from panurge.storage.filesystem import Directory

_MAX_FILE_COUNT = 5000
_SAMPLE_ENTRY_COUNT = 30
_MAX_CACHED_KEY_SET_COUNT = 256

# Lines of JSON, each with its line number.
Entries = Sequence[tuple[int, str]]


def list_json_files(directory: Directory) -> list[str]:
    names = [name for name in directory.file_names if name.lower().endswith(JSON_SUFFIXES)]
    return names if len(names) <= _MAX_FILE_COUNT else list(filter(find_split_in_name, names))[:_MAX_FILE_COUNT]


def _is_manifest(uri: str, columns: Mapping[str, str]) -> bool:
    has_audio = any(has_audio_column(row, columns) for row in parse_first_objects(uri))
    # The last element of an array, written one per line, is a valid line of JSON Lines.
    return has_audio and detect_document_type(uri) != "array"


def find_manifests(directory: Directory, columns: Mapping[str, str]) -> list[str]:
    candidates = list_json_files(directory)
    names = [name for name in candidates if _is_manifest(directory.get_file_uri(name), columns)]
    return add_sibling_lists(names, candidates)


def has_named_splits(directory: Directory, columns: Mapping[str, str]) -> bool:
    return has_split_lists(directory, partial(find_manifests, columns=columns))


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return bool(find_manifests(directory, columns)) or has_named_splits(directory, columns)


def check_candidates(directory: Directory, columns: Mapping[str, str]) -> None:
    """Raise InputError for the first file in `directory` that is named like a manifest and is not one."""
    for name in list_json_files(directory):
        if len(directory.file_names) == 1 or find_split_in_name(name) or "manifest" in name or ".jsonl" in name:
            uri = directory.get_file_uri(name)
            for line_number, line in read_entries(uri)[:1]:
                try:
                    RowParser(parse_json_object(line), columns)
                except ValueError as error:
                    raise ListFileError(f"{uri}:{line_number}", str(error), getattr(error, "key", None)) from error


def read_splits(directory: Directory, corpus: Corpus) -> None:
    manifests = find_split_lists(directory, corpus, partial(find_manifests, columns=corpus.columns))
    listed_splits = {manifest.split for manifest in manifests}
    for manifest in manifests:
        add_entries(corpus, manifest, read_entries(manifest.uri), listed_splits)
        if manifest.name.startswith("metadata."):
            corpus.layout = "audiofolder"


def add_entries(corpus: Corpus, manifest: SplitList, entries: Entries, listed_splits: Collection[str] = ()) -> None:
    """Add an utterance for each of the `entries` of `manifest`. `listed_splits` are the splits that have a list."""
    split = manifest.split
    # An export may omit empty keys, and sort its rows by split, so the last entries are sampled too.
    last_entries = entries[_SAMPLE_ENTRY_COUNT:][-_SAMPLE_ENTRY_COUNT:]
    sample = _parse_valid_entries([*entries[:_SAMPLE_ENTRY_COUNT], *last_entries])
    if split == "test" and is_blind_list(sample, corpus.columns):
        mark_blind_test(corpus, manifest.uri)
        return

    detected_split_key = None

    # Rows may differ in their keys, so there is a parser for each set of keys.
    @lru_cache(_MAX_CACHED_KEY_SET_COUNT)
    def get_parser(*keys: str) -> RowParser:
        parser = RowParser(keys, corpus.columns)
        corpus.mapped_columns |= parser.mapped_columns
        if detected_split_key and detected_split_key in keys:
            parser.columns["split"] = detected_split_key
        return parser

    audio_paths = []
    has_split_key = False
    for row in sample:
        # An invalid row is reported when all rows are read.
        with suppress(ValueError):
            audio_paths.append(get_parser(*row).get_text(row, "audio"))
            has_split_key |= "split" in get_parser(*row).columns
    lacks_split_lists = not set(SPLITS).issubset(listed_splits)
    if lacks_split_lists and not has_split_key and split in ("train", UNSPLIT):
        detected_split_key = _detect_split_key(manifest.uri, entries, sample)
        has_split_key = detected_split_key is not None
        get_parser.cache_clear()

    audio_directory = manifest.directory.find_base_directory(audio_paths)
    id_prefix = "row" if split == UNSPLIT else split
    row_numbers = itertools.count(len(corpus.splits.get(split, ())) + 1)
    # Both functions below are called for each line.
    parse_line = lru_cache(1)(parse_json_object)
    get_language_columns = lru_cache(_MAX_CACHED_KEY_SET_COUNT)(LanguageColumns.from_names)

    def get_row_split(line: str) -> str:
        row = parse_line(line)
        return get_parser(*row).get_split(row, split, listed_splits)

    def make_utterance(line: str, location: str) -> Utterance:
        default_id = f"{id_prefix}-{next(row_numbers)}"
        row = parse_line(line)
        utterance = get_parser(*row).make_utterance(row, audio_directory, default_id, location)
        utterance = _apply_canary_keys(utterance, row)
        get_language_columns(tuple(row)).declare_languages(corpus, row, utterance)
        return utterance

    uses_split_key = lacks_split_lists and has_split_key
    utterances = corpus.add_rows(get_row_split if uses_split_key else split, manifest.uri, entries, make_utterance)
    reject_untimed_segments(manifest.uri, utterances)


def _apply_canary_keys(utterance: Utterance, row: Mapping[str, Any]) -> Utterance:
    """Set the translation of a row in Canary's format.

    There, `text` is the transcript and `answer` its translation. With no answer, `text` is in `target_lang`.
    """
    if row.get("source_lang") == row.get("target_lang") or utterance.translation:
        return utterance
    answer = row.get("answer")
    if isinstance(answer, str) and answer != "na":
        translation = clean_text(answer)
        is_text_a_copy = translation == utterance.transcript and "dataset_source" not in row
        return utterance._replace(translation=translation, transcript="" if is_text_a_copy else utterance.transcript)
    if row.get("source_lang") and row.get("target_lang"):
        return utterance._replace(transcript="", translation=utterance.transcript)
    return utterance


def _parse_valid_entries(entries: Entries) -> list[dict[str, Any]]:
    rows = []
    for _, line in entries:
        # An invalid line is reported when all rows are read.
        with suppress(ValueError):
            rows.append(parse_json_object(line))
    return rows


def _detect_split_key(uri: str, entries: Entries, sample: list[dict[str, Any]]) -> str | None:
    """Return the key whose values in `entries` are splits, among those that look like it in `sample`."""
    keys = {
        key
        for row in sample
        for key, value in row.items()
        if is_split_column(key) or (isinstance(value, str) and is_split_name(value))
    }
    if not keys:
        return None
    values: dict[str, list[Any]] = {key: [] for key in sorted(keys)}
    # One entry at a time, so that a large manifest is never parsed into memory whole.
    for entry in entries:
        for row in _parse_valid_entries([entry]):
            for key in keys & row.keys():
                values[key].append(row[key])
    return detect_split_column(uri, values, values.__getitem__)
