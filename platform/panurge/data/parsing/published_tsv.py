"""Reads the TSV files that publishers' scripts write: no quoting, and the backslash escapes of Python's csv module."""

import re
from collections.abc import Callable, Iterator, Sequence

from panurge.data.parsing.csv import NumberedRow
from panurge.data.parsing.text import QUOTED_CELL, read_first_lines, read_numbered_lines
from panurge.data.types import Corpus, Utterance
from panurge_models.errors import InputError

_ESCAPED_CELL = re.compile(r"((?:\\.|\\$|[^\t\\])*)(?:\t|$)")
_ESCAPE = re.compile(r'\\(["\\\t])')


def _split_header(line: str) -> list[str]:
    return [name.strip() for name in line.split("\t")]


def read_header(uri: str) -> list[str]:
    return _split_header("".join(read_first_lines(uri)[:1]))


def has_columns(uri: str, column_names: Sequence[str]) -> bool:
    return set(column_names) <= set(read_header(uri))


def split_escaped_cells(line: str, column_count: int = 0) -> list[str]:
    """Return the unescaped cells of `line`. `column_count` is that of the header, if it is known."""
    if "\\" not in line:
        return line.split("\t")
    if line.count("\t") + 1 == column_count:
        # No tab is escaped, so a text may end in a backslash.
        return [_ESCAPE.sub(r"\1", cell) for cell in line.split("\t")]
    cells = [_ESCAPE.sub(r"\1", cell) for cell in _ESCAPED_CELL.findall(line)]
    return cells if line.endswith("\t") else cells[:-1]


def strip_csv_quotes(text: str) -> str:
    """Remove the CSV quoting that some sentences had when their publisher imported them."""
    match = QUOTED_CELL.fullmatch(text)
    return match[1].replace('""', '"') if match and '""' in match[1] else text


def read_rows(uri: str, required_columns: Sequence[str]) -> tuple[list[str], Iterator[NumberedRow]]:
    """Return the header and the rows of the file. Raise InputError if it lacks one of `required_columns`."""
    lines = read_numbered_lines(uri)
    header_line_number, header_line = next(lines, (1, ""))
    header = _split_header(header_line)
    if missing_columns := [name for name in required_columns if name not in header]:
        raise InputError(f"{uri}:{header_line_number}: there is no column named {missing_columns[0]}.")
    return header, ((line_number, split_escaped_cells(line, len(header))) for line_number, line in lines)


def map_cells(header: Sequence[str], row: Sequence[str], required_columns: Sequence[str]) -> dict[str, str]:
    """Return the cells of `row` by column name. Raise ValueError if it has extra cells or lacks a required one.

    Other cells may be missing, since an editor may have trimmed the empty ones at the end of a line.
    """
    cells = dict(zip(header, row, strict=False))
    if any(row[len(header) :]) or not all(map(cells.__contains__, required_columns)):
        raise ValueError(f"it has {len(row)} cells, and the header {len(header)}. Look for a stray or lost tab.")
    return cells


def add_published_rows(
    corpus: Corpus,
    split: str,
    uri: str,
    required_columns: Sequence[str],
    make_utterance: Callable[[dict[str, str], str], Utterance],
) -> None:
    """Add the rows of the file at `uri` to `split`. `make_utterance` takes a row's cells and its location."""
    header, rows = read_rows(uri, required_columns)
    corpus.add_rows(
        split, uri, rows, lambda row, location: make_utterance(map_cells(header, row, required_columns), location)
    )
