"""Manifests that are one JSON document: SpeechBrain's mapping from ids to entries, or an array of entries."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from io import BufferedReader, RawIOBase
from typing import Any, cast

import soundfile

from panurge.data.parsing.columns import has_audio_column, is_field_name
from panurge.data.parsing.csv import AUDIO_FILE_NAME
from panurge.data.parsing.json_files import detect_document_type, load_document, read_entries, scan_first_keys
from panurge.data.parsing.text import read_first_lines
from panurge.data.readers import json_lines
from panurge.data.splits import add_sibling_lists, find_split_lists, has_split_lists
from panurge.data.types import Corpus, Problem, get_problem_split
from panurge.storage.filesystem import Directory, open_uri
from panurge_models.errors import InputError

_HEADER_BYTES = 1 << 16
_DATA_ROOT = re.compile(r"^(?:\{\w+\}|\$\w+)[/\\]+")
_SPEECHBRAIN_KEYS = {"transcript": ("wrd", "words"), "speaker": ("spk_id",)}


def _is_document(uri: str, columns: Mapping[str, str]) -> bool:
    if not detect_document_type(uri) or not has_audio_column(scan_first_keys(uri), columns):
        return False
    # Configuration files have keys such as `path` too.
    return any(map(AUDIO_FILE_NAME.search, read_first_lines(uri)))


def find_documents(directory: Directory, columns: Mapping[str, str]) -> list[str]:
    names = json_lines.list_json_files(directory)
    return add_sibling_lists([name for name in names if _is_document(directory.get_file_uri(name), columns)], names)


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    find_lists = partial(find_documents, columns=columns)
    return bool(find_lists(directory)) or has_split_lists(directory, find_lists)


def read_splits(directory: Directory, corpus: Corpus) -> None:
    documents = find_split_lists(directory, corpus, partial(find_documents, columns=corpus.columns))
    listed_splits = {document.split for document in documents}
    for document in documents:
        if detect_document_type(document.uri) == "mapping":
            entries = _convert_mapping(document.directory, document.uri, document.split, corpus)
        else:
            entries = read_entries(document.uri)
        json_lines.add_entries(corpus, document, entries, listed_splits)


def _convert_mapping(directory: Directory, uri: str, split: str, corpus: Corpus) -> list[tuple[int, str]]:
    """Return SpeechBrain's entries as numbered lines of JSON with a table's field names."""

    @cache
    def read_sample_rate(path: str) -> int:
        try:
            with open_uri(directory.find_base_directory([path]).resolve_listed_path(path)) as file:
                return int(soundfile.info(BufferedReader(cast(RawIOBase, file), _HEADER_BYTES)).samplerate)
        except (InputError, soundfile.SoundFileError) as error:
            raise ValueError(f"start and stop are in samples, and the sample rate is unknown: {error}") from error

    entries = []
    for number, (key, entry) in enumerate(load_document(uri).items(), 1):
        try:
            entries.append((number, json.dumps(_convert_entry(key, entry, corpus.columns, read_sample_rate))))
        except ValueError as error:
            corpus.problems.append(Problem(f"{uri}:{number}", str(error), get_problem_split(split)))
    return entries


def _convert_entry(
    key: str, entry: object, columns: Mapping[str, str], read_sample_rate: Callable[[str], int]
) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError(f"the value of {key[:80]} must be an object.")
    if isinstance(segment := entry.get("wav"), dict):
        entry = entry | segment | {"wav": segment.get("file")}
    row = {
        name: _DATA_ROOT.sub("", value) if isinstance(value, str) and has_audio_column([name], columns) else value
        for name, value in entry.items()
    }
    for field, aliases in _SPEECHBRAIN_KEYS.items():
        alias = next((alias for alias in aliases if alias in row and alias not in columns.values()), None)
        if alias and not any(is_field_name(field, name) for name in row):
            row[field] = row[alias]
    if isinstance(row.get("wav"), str) and {"start", "stop"} <= row.keys():
        indices = [str(row[name]) for name in ("start", "stop")]
        if not all(map(str.isdecimal, indices)):
            raise ValueError(f"start and stop must be sample indices, not {' and '.join(indices)[:80]}.")
        row["start"], row["stop"] = (int(index) / read_sample_rate(str(row["wav"])) for index in indices)
    return {"id": key} | row
