"""A user's own tables, and Hugging Face's audio folders.

There is one table for each split, in the corpus' directory or in the split's, or one table for all splits.
"""

import itertools
import logging
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

from panurge.data.accounting import mark_blind_test, mark_read, mark_unread
from panurge.data.parsing.columns import (
    TIME_FIELDS,
    ColumnError,
    LanguageColumns,
    RowParser,
    detect_split_column,
    has_audio_column,
    has_text_column,
    is_blind_list,
    reject_untimed_segments,
    select_native_columns,
)
from panurge.data.parsing.csv import DELIMITER_NAMES, NumberedRow, parse_rows, split_cells
from panurge.data.parsing.text import read_first_lines, read_lines
from panurge.data.parsing.workbooks import is_workbook, read_sheets
from panurge.data.splits import (
    ListFinder,
    add_sibling_lists,
    find_split_in_name,
    find_split_lists,
    get_name_pattern,
    has_split_lists,
    is_numbered_split_name,
    is_split_name,
)
from panurge.data.types import SPLITS, UNSPLIT, Corpus, ListFileError, Utterance
from panurge.storage.filesystem import Directory, get_basename, get_stem
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

TABLE_SUFFIXES = (".tsv", ".csv", ".tab")
_MAX_HEADER_LINE_NUMBER = 20
_MAX_TABLE_COUNT = 200
_SAMPLE_ROW_COUNT = 20
# A number such as 1.200, whose separator may mark thousands or decimals.
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")


class _Header(NamedTuple):
    line_number: int
    delimiter: str
    names: list[str]


class _Table(NamedTuple):
    uri: str
    """For one of several sheets, `FILE[SHEET]`."""
    split: str
    lines: list[str]
    sheet_rows: list[list[str]] | None = None


def _list_header_candidates(lines: list[str], columns: Mapping[str, str]) -> list[_Header]:
    """Return each first line and delimiter that give several cells, one of which names the audio column."""
    candidates = (
        _Header(line_number, delimiter, split_cells(line, delimiter))
        for line_number, line in enumerate(lines[:_MAX_HEADER_LINE_NUMBER], 1)
        for delimiter in DELIMITER_NAMES
    )
    return [header for header in candidates if len(header.names) > 1 and has_audio_column(header.names, columns)]


def _format_sheet_lines(rows: list[list[str]]) -> list[str]:
    """Return the first rows of a sheet as tab-separated lines, for header detection."""
    first_rows = rows[: _MAX_HEADER_LINE_NUMBER + _SAMPLE_ROW_COUNT]
    return ["\t".join(" ".join(cell.split()) for cell in row) for row in first_rows]


def _has_text_header(lines: list[str], columns: Mapping[str, str]) -> bool:
    return any(has_text_column(header.names, columns) for header in _list_header_candidates(lines, columns))


def is_table(uri: str, columns: Mapping[str, str]) -> bool:
    """Return whether a text file, or any sheet of a workbook, has a header with audio and text columns."""
    if not is_workbook(uri):
        return _has_text_header(read_first_lines(uri), columns)
    try:
        return any(_has_text_header(_format_sheet_lines(rows), columns) for rows in read_sheets(uri).values())
    except InputError:
        logger.debug("Failed to open the workbook %s", uri, exc_info=True)
        return False


def _list_candidate_files(directory: Directory) -> list[str]:
    text_names = [name for name in directory.file_names if name.lower().endswith(".txt")]
    # A spreadsheet saves TSV as .txt, but a directory of transcripts has thousands of .txt files.
    if len(text_names) >= 10:
        text_names = [name for name in text_names if is_split_name(get_stem(name))]
    table_names = [name for name in directory.file_names if name.lower().endswith(TABLE_SUFFIXES)]
    return (table_names + text_names)[:_MAX_TABLE_COUNT]


def _is_native_header(names: list[str]) -> bool:
    lowercase_names = {name.strip().lower() for name in names}
    return "audio" in lowercase_names and not lowercase_names.isdisjoint(("transcript", "translation"))


def has_native_tsv(directory: Directory) -> bool:
    """Return whether a `SPLIT.tsv` uses Panurge's own column names. It takes priority over any other list."""
    uris = [directory.get_file_uri(f"{split}.tsv") for split in SPLITS if f"{split}.tsv" in directory.file_names]
    return any(
        _is_native_header(header.names) for uri in uris for header in _list_header_candidates(read_first_lines(uri), {})
    )


def _find_native_tables(directory: Directory, columns: Mapping[str, str]) -> list[str]:
    """Return `train.tsv` and its siblings. A split that has no TSV takes a table of any format named for it."""
    tsv_names = [name for name in directory.file_names if name.endswith(".tsv")]
    names_by_split = {find_split_in_name(name): name for name in tsv_names if is_split_name(get_stem(name))}
    names_by_split |= {split: f"{split}.tsv" for split in SPLITS if f"{split}.tsv" in tsv_names}
    other_names = [
        name
        for name in (*_list_candidate_files(directory), *filter(is_workbook, directory.file_names))
        if is_numbered_split_name(name)
        and find_split_in_name(name) not in names_by_split
        and is_table(directory.get_file_uri(name), columns)
    ]
    return _drop_exported_workbooks([*names_by_split.values(), *other_names])


def _drop_exported_workbooks(names: list[str]) -> list[str]:
    """Drop `train.xlsx` if `names` has the `train.csv` that was exported from it."""
    exported_stems = {get_stem(name).lower() for name in names if not is_workbook(name)}
    return [name for name in names if not is_workbook(name) or get_stem(name).lower() not in exported_stems]


def find_tables(directory: Directory, columns: Mapping[str, str]) -> list[str]:
    """Return the directory's text tables, and the workbooks that are named as further splits or parts of them."""
    if has_native_tsv(directory):
        return _find_native_tables(directory, columns)
    candidates = _list_candidate_files(directory)
    names_with_audio = []
    names_with_text = []
    for name in candidates:
        headers = _list_header_candidates(read_first_lines(directory.get_file_uri(name)), columns)
        if name.lower().endswith(".txt") and not find_split_in_name(name):
            # A README may list the column names, with commas.
            headers = [header for header in headers if header.delimiter == "\t"]
        if headers:
            names_with_audio.append(name)
        if any(has_text_column(header.names, columns) for header in headers):
            names_with_text.append(name)
    tables = add_sibling_lists(names_with_text or names_with_audio, candidates)
    patterns = set(map(get_name_pattern, tables))
    workbooks = [name for name in directory.file_names if is_workbook(name) and get_name_pattern(name) in patterns]
    return _drop_exported_workbooks(tables + workbooks)


def has_named_splits(directory: Directory, columns: Mapping[str, str]) -> bool:
    return has_split_lists(directory, partial(find_tables, columns=columns))


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return bool(find_tables(directory, columns)) or has_named_splits(directory, columns)


def check_header(uri: str, columns: Mapping[str, str]) -> None:
    """Raise InputError with the cause if the table at `uri` has no usable header."""
    if not is_workbook(uri):
        _parse_header(uri, read_first_lines(uri), columns)
    elif not is_table(uri, columns):
        first_sheet = next(iter(read_sheets(uri).values()), [])
        _parse_header(uri, _format_sheet_lines(first_sheet), columns)


def check_candidates(directory: Directory, columns: Mapping[str, str]) -> None:
    """Raise InputError for the first file in `directory` that has a table's extension and no usable header."""
    for name in directory.file_names:
        if name.lower().endswith(TABLE_SUFFIXES) or is_workbook(name):
            check_header(directory.get_file_uri(name), columns)


def read_splits(directory: Directory, corpus: Corpus) -> None:
    read_tables(directory, corpus, partial(find_tables, columns=corpus.columns))


def read_tables(directory: Directory, corpus: Corpus, find_lists: ListFinder) -> None:
    """Add the rows of the text tables and workbooks that `find_lists` finds to `corpus`."""
    split_lists = find_split_lists(directory, corpus, find_lists)
    listed_splits = {split_list.split for split_list in split_lists}
    for split, list_directory, name in split_lists:
        uri = list_directory.get_file_uri(name)
        tables = _read_workbook(uri, split, corpus) if is_workbook(name) else [_Table(uri, split, read_lines(uri))]
        listed_splits |= {table.split for table in tables}
        for table in tables:
            if table.split == "test" and _is_blind(table.lines, corpus.columns):
                mark_blind_test(corpus, table.uri)
            else:
                _TableReader(table, list_directory, corpus).add_rows(listed_splits)


def _read_workbook(uri: str, split: str, corpus: Corpus) -> list[_Table]:
    """Return the workbook's one table or, if it has several, those whose sheets are named for splits."""
    mark_read(uri)
    sheets = read_sheets(uri)
    if not sheets:
        return [_Table(uri, split, [])]
    lines = {name: _format_sheet_lines(rows) for name, rows in sheets.items()}
    names = [name for name in sheets if _has_text_header(lines[name], corpus.columns) or is_split_name(name)]
    names = names or list(sheets)[:1]
    if len(names) == 1:
        tables = {name: _Table(uri, split, lines[name], sheets[name]) for name in names}
    else:
        tables = {
            name: _Table(f"{uri}[{name}]", sheet_split, lines[name], sheets[name])
            for name in names
            if (sheet_split := find_split_in_name(name))
        }
        if not tables or len({table.split for table in tables.values()}) < len(tables):
            raise InputError(f"{uri} has the sheets {', '.join(names)}. Keep one, or name them train, dev and test.")
    for name in sheets:
        if name not in tables:
            reason = "its name gives no split" if name in names else "it has no header with audio and text columns"
            mark_unread(corpus, f"{uri}[{name}]", reason)
    return list(tables.values())


def _is_blind(lines: list[str], columns: Mapping[str, str]) -> bool:
    """Return whether a table lists audio and no texts."""
    if _has_text_header(lines, columns):
        return False
    if headers := _list_header_candidates(lines, columns):
        line_number, delimiter, names = headers[0]
        sample_lines = lines[line_number : line_number + _SAMPLE_ROW_COUNT]
        rows = [dict(zip(names, split_cells(line, delimiter), strict=False)) for line in sample_lines]
        return is_blind_list(rows, columns)
    return has_audio_column(lines[:1], columns)


def _parse_header(uri: str, lines: list[str], columns: Mapping[str, str]) -> tuple[_Header, RowParser]:
    """Return the first valid header, since a title above it may contain the word "audio" too."""
    failures: list[tuple[_Header, ColumnError]] = []
    for candidate in _list_header_candidates(lines, columns):
        header = candidate._replace(names=[name.strip() for name in candidate.names])
        is_native = get_basename(uri).removesuffix(".tsv") in SPLITS and _is_native_header(header.names)
        names = select_native_columns(header.names, columns) if is_native else header.names
        try:
            return header, RowParser(names, columns)
        except ColumnError as error:
            failures.append((header, error))
    if failures:
        header, cause = max(failures, key=lambda failure: (len(failure[0].names), failure[0].line_number))
        raise ListFileError(f"{uri}:{header.line_number}", str(cause), cause.key) from cause
    advice = "Give it a line of names such as audio, transcript and translation, or name them in data.columns."
    raise ListFileError(f"{uri}:1", f"no header names an audio column. {advice}", "data.columns")


class _TableReader:
    """Adds the rows of one table, which is in `directory`, to `corpus`."""

    def __init__(self, table: _Table, directory: Directory, corpus: Corpus) -> None:
        self._table = table
        self._directory = directory
        self._corpus = corpus
        self._header, self._parser = _parse_header(table.uri, table.lines, corpus.columns)
        names = self._header.names
        columns = self._parser.columns
        if "offset" in columns and columns.keys().isdisjoint(("duration", "end")):
            location = f"{table.uri}:{self._header.line_number}"
            raise ListFileError(location, "an offset column needs a duration column, or an end.")

        self._rows = self._parse_rows()
        self._language_columns = LanguageColumns.from_names(names)
        audio_paths = self._list_values(columns["audio"], self._rows[:_SAMPLE_ROW_COUNT])
        self._audio_directory = directory.find_base_directory(audio_paths)
        self._time_columns = [columns[field] for field in TIME_FIELDS if field in columns]
        self._decimal_marks = {
            mark
            for column in self._time_columns
            for value in self._list_values(column, self._rows)
            for mark in ".,"
            if mark in value and not _AMBIGUOUS_NUMBER.fullmatch(value)
        }
        self._column_count = len(names)
        if self._header.delimiter != "\t":
            # In CSV, a value under an unnamed last column has overflowed from the cell before it.
            self._column_count = max(number for number, name in enumerate(names, 1) if name)
        self._id_prefix = "row" if table.split == UNSPLIT else table.split
        self._row_numbers = itertools.count(len(corpus.splits.get(table.split, ())) + 1)

    def _parse_rows(self) -> list[NumberedRow]:
        """Return the non-empty rows below the header, with their line numbers in the file."""
        header_index = self._header.line_number - 1
        if self._table.sheet_rows is None:
            lines = self._table.lines[header_index:]
            rows = parse_rows(lines, self._header.delimiter, len(self._header.names), self._parser.columns["audio"])
        else:
            rows = list(enumerate(self._table.sheet_rows[header_index:], 1))
        return [(line_number + header_index, row) for line_number, row in rows[1:] if any(row)]

    def _list_values(self, column: str, rows: list[NumberedRow]) -> list[str]:
        index = self._header.names.index(column)
        return [row[index] for _, row in rows if index < len(row)]

    def _map_cells(self, row: list[str]) -> dict[str, str]:
        _, delimiter, names = self._header
        if any(row[self._column_count :]) or any(names[len(row) :]):
            advice = f"Look for a stray or lost {DELIMITER_NAMES[delimiter]}"
            if delimiter != "\t":
                advice += ", and put a cell that holds one in quotes"
            raise ValueError(f"it has {len(row)} cells, and the header {self._column_count}. {advice}.")
        return dict(zip(names, row, strict=False))

    def _make_utterance(self, row: list[str], location: str) -> Utterance:
        default_id = f"{self._id_prefix}-{next(self._row_numbers)}"
        cells = self._map_cells(row)
        for column in self._time_columns:
            match = _AMBIGUOUS_NUMBER.fullmatch(cells[column])
            if match and self._decimal_marks - {match[1]}:
                raise ValueError(
                    f"{match[0]} may be thousands or a decimal, as other times have the other mark. Use one."
                )
        utterance = self._parser.make_utterance(cells, self._audio_directory, default_id, location)
        has_only_duration = utterance.offset_seconds is None and utterance.duration_seconds is not None
        if has_only_duration and "offset" in self._parser.columns:
            raise ValueError("its offset is empty. For the start of a recording, write 0.")
        self._language_columns.declare_languages(self._corpus, cells, utterance)
        return utterance

    def _get_layout_name(self) -> str:
        if get_basename(self._table.uri).startswith("metadata."):
            return "audiofolder"
        return "tsv" if self._header.delimiter == "\t" else "csv"

    def add_rows(self, listed_splits: Collection[str]) -> None:
        """Add the rows. A split column can move a row only to a split that is not in `listed_splits`."""
        uri, split, _, sheet_rows = self._table
        corpus = self._corpus
        columns = self._parser.columns
        if corpus.layout != "xlsx" and sheet_rows is None:
            corpus.layout = self._get_layout_name()
        corpus.mapped_columns |= self._parser.mapped_columns

        lacks_split_lists = not set(SPLITS).issubset(listed_splits)
        column_names = list(filter(None, self._header.names))
        if lacks_split_lists and "split" not in columns and split in ("train", UNSPLIT):
            unused_names = [name for name in column_names if name not in columns.values()]
            if name := detect_split_column(uri, unused_names, partial(self._list_values, rows=self._rows)):
                columns["split"] = name

        def get_row_split(row: list[str]) -> str:
            return self._parser.get_split(self._map_cells(row), split, listed_splits)

        uses_split_column = lacks_split_lists and "split" in columns
        utterances = corpus.add_rows(
            get_row_split if uses_split_column else split, uri, self._rows, self._make_utterance
        )
        if not has_native_tsv(self._directory) or len(columns) < len(column_names):
            reject_untimed_segments(uri, utterances)
