"""Hugging Face's Parquet files. The audio is in a cell, or in the file that a cell names."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from panurge.data.accounting import mark_blind_test, mark_read
from panurge.data.parsing.columns import (
    ColumnError,
    LanguageColumns,
    RowParser,
    detect_split_column,
    has_audio_column,
    has_text_column,
    is_split_column,
    is_time_column,
)
from panurge.data.shards.audio_loading import format_parquet_cell
from panurge.data.splits import find_split_in_name, is_split_name
from panurge.data.types import MAX_UTTERANCE_COUNT, UNSPLIT, Corpus, ListFileError, Utterance
from panurge.storage.filesystem import Directory, get_stem, open_uri
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

_MAX_DEPTH = 3
_MAX_SUBDIRECTORY_COUNT = 200
_MAX_ROW_GROUP_TEXT_BYTES = 10**9
# YODAS-Granary divides one language into fr000 and fr100, and each of those into asr_only and ast.
_PART_NAME = re.compile(r"\d+$|^(asr_only|ast|data)$")


class _DataFile(NamedTuple):
    directory: Directory
    path: tuple[str, ...]
    """The components of its path, relative to the corpus."""

    @property
    def uri(self) -> str:
        return self.directory.get_file_uri(self.path[-1])

    @property
    def split(self) -> str | None:
        """The split in the innermost component of `path` that has one."""
        return next(filter(None, map(find_split_in_name, reversed(self.path))), None)


class _Row(NamedTuple):
    cells: dict[str, Any]
    part: str
    """The position of the cell that holds the audio, or "" if the row names an audio file."""


def _find_files(directory: Directory, path: tuple[str, ...] = ()) -> Iterator[_DataFile]:
    for name in directory.file_names:
        if name.lower().endswith(".parquet"):
            yield _DataFile(directory, (*path, name))
    if len(path) < _MAX_DEPTH and len(directory.subdirectory_names) <= _MAX_SUBDIRECTORY_COUNT:
        for name in directory.subdirectory_names:
            yield from _find_files(directory / name, (*path, name))


@contextmanager
def _open_parquet(uri: str) -> Iterator[ParquetFile]:
    with open_uri(uri) as file:
        try:
            yield ParquetFile(file)
        except pa.ArrowException as error:
            message = f"{uri} is not a Parquet file, or is truncated. Download it again, with Git LFS."
            raise InputError(message) from error


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    data_file = next(_find_files(directory), None)
    if data_file is None:
        return False
    try:
        with _open_parquet(data_file.uri) as file:
            return has_audio_column(file.schema_arrow.names, columns)
    except InputError:
        # `read_splits` raises the error again, which says more than "no known layout".
        logger.debug("Failed to open %s", data_file.uri, exc_info=True)
        return True


def has_named_splits(directory: Directory, columns: Mapping[str, str]) -> bool:
    return any(data_file.split for data_file in _find_files(directory))


def _get_subset_key(path: tuple[str, ...]) -> tuple[str, ...]:
    """Return what `path` says other than a split and a part number, such as a language or `clean`."""
    *directory_names, file_name = path
    words = []
    if find_split_in_name(file_name):
        words = re.findall("[a-z]+", re.sub(r"-of-\d.*", "", get_stem(file_name).lower()))
    subset_names = (_PART_NAME.sub("", name) for name in directory_names if not is_split_name(name))
    return *filter(None, subset_names), " ".join(word for word in words if not is_split_name(word))


def _reject_mixed_subsets(directory: Directory, data_files: list[_DataFile]) -> None:
    paths_by_subset = {_get_subset_key(data_file.path): data_file.path for data_file in data_files}
    if len(paths_by_subset) > 1:
        are_directories = len({key[:-1] for key in paths_by_subset}) > 1
        names = ["/".join(path[:-1] if are_directories else path) or "." for path in paths_by_subset.values()]
        kind = "directories" if are_directories else "files"
        raise InputError(f"{directory} holds {', '.join(names[:8])}. Name one of those {kind}, or keep them apart.")


def read_splits(directory: Directory, corpus: Corpus) -> None:
    all_files = list(_find_files(directory))
    # A file that is named for no split, such as MLS's 9_hours, repeats a part of train.
    data_files = [data_file for data_file in all_files if data_file.split] or all_files
    _reject_mixed_subsets(directory, data_files)
    # The Hub names all of a data set train when it has no splits.
    is_unsplit = {data_file.split for data_file in data_files} <= {"train", None}
    for data_file in data_files:
        split = UNSPLIT if is_unsplit else data_file.split or UNSPLIT
        with _open_parquet(data_file.uri) as file:
            mark_read(data_file.uri)
            if split == "test" and not has_text_column(file.schema_arrow.names, corpus.columns):
                mark_blind_test(corpus, data_file.uri)
            else:
                _add_rows(file, data_file, split, corpus)


def _build_parser(file: ParquetFile, uri: str, split: str, columns: Mapping[str, str]) -> RowParser:
    schema = file.schema_arrow
    names = schema.names
    if any(pa.types.is_struct(field.type) for field in schema if has_audio_column([field.name], columns)):
        # Audio in a cell is already cut. Times such as MLS's begin_time refer to the source recording.
        names = [name for name in names if not is_time_column(name) or name in columns.values()]
    try:
        parser = RowParser(names, columns)
    except ColumnError as error:
        raise ListFileError(uri, str(error), error.key) from error
    if split == UNSPLIT and "split" not in parser.columns:
        candidates = filter(is_split_column, schema.names)
        if column := detect_split_column(uri, candidates, lambda name: file.read([name])[name].to_pylist()):
            parser.columns["split"] = column
    if "raw_transcription" in schema.names and "id" not in parser.mapped_columns:
        # FLEURS' id is that of the sentence, which several utterances share.
        parser.columns.pop("id", None)
    return parser


def _read_rows(file: ParquetFile, uri: str, audio_column: str, other_columns: set[str]) -> Iterator[_Row]:
    """Yield the cells of `other_columns` and the path in `audio_column`. The audio's bytes are not read."""
    audio_type = file.schema_arrow.field(audio_column).type
    is_path = pa.types.is_string(audio_type) or pa.types.is_large_string(audio_type)
    leaves = [file.schema.column(index).path for index in range(len(file.schema))]
    bytes_leaf = f"{audio_column}.bytes"
    if not is_path and bytes_leaf not in leaves and not pa.types.is_binary(audio_type):
        reason = f"its column {audio_column} must hold paths, or files as bytes, and not {str(audio_type)[:80]}."
        raise ListFileError(uri, reason)
    if file.metadata.num_rows > MAX_UTTERANCE_COUNT:
        raise InputError(f"{uri} has more than {MAX_UTTERANCE_COUNT:,} utterances, the limit. Divide it.")
    path_leaf = audio_column if is_path else f"{audio_column}.path"
    selected_leaves = [leaf for leaf in leaves if leaf in other_columns or leaf == path_leaf]

    for group_index in range(file.num_row_groups):
        group = file.metadata.row_group(group_index)
        text_bytes = sum(group.column(leaves.index(leaf)).total_uncompressed_size for leaf in selected_leaves)
        if text_bytes > _MAX_ROW_GROUP_TEXT_BYTES:
            raise InputError(f"{uri} has more than 1 GB of text in a row group, the limit.")
        statistics = group.column(leaves.index(bytes_leaf)).statistics if bytes_leaf in leaves else None
        has_bytes = not is_path and not (statistics and statistics.null_count == group.num_rows)
        rows = file.read_row_group(group_index, selected_leaves, use_threads=False).to_pylist()
        for row_index, cells in enumerate(rows):
            if isinstance(cells.setdefault(audio_column, None), dict):
                cells[audio_column] = cells[audio_column]["path"]
            yield _Row(cells, format_parquet_cell(audio_column, group_index, row_index) if has_bytes else "")


def _add_rows(file: ParquetFile, data_file: _DataFile, split: str, corpus: Corpus) -> None:
    uri = data_file.uri
    parser = _build_parser(file, uri, split, corpus.columns)
    corpus.mapped_columns |= parser.mapped_columns
    language_columns = LanguageColumns.from_names(file.schema_arrow.names)
    audio_column = parser.columns["audio"]
    other_columns = {*parser.columns.values(), *filter(None, language_columns), "normalized_text"} - {audio_column}
    id_prefix = "/".join([*data_file.path[:-1], get_stem(uri)])
    audio_directory: Directory | None = None

    def make_utterance(row: _Row, location: str) -> Utterance:
        nonlocal audio_directory
        if not row.part and audio_directory is None:
            audio_directory = data_file.directory.find_base_directory([parser.get_text(row.cells, "audio")])
        default_id = f"{id_prefix}-{location.rpartition(':')[2]}"
        utterance = parser.make_utterance(row.cells, None if row.part else audio_directory, default_id, location)
        language_columns.declare_languages(corpus, row.cells, utterance)
        if not row.part:
            return utterance
        if utterance.offset_seconds and "offset" not in parser.mapped_columns:
            # Audio in a cell is already cut, so the offset refers to the source recording.
            utterance = utterance._replace(offset_seconds=None)
        return utterance._replace(audio=uri, part=row.part)

    def get_row_split(row: _Row) -> str:
        return parser.get_split(row.cells, split)

    uses_split_column = split == UNSPLIT and "split" in parser.columns
    rows = enumerate(_read_rows(file, uri, audio_column, other_columns), 1)
    corpus.add_rows(get_row_split if uses_split_column else split, uri, rows, make_utterance)
