"""Splits the lines of a table that a spreadsheet saved or a person typed into cells."""

import csv
import re
from collections.abc import Iterator, Sequence

from panurge.data.parsing.text import split_tsv_lines
from panurge.storage.filesystem import MEDIA_EXTENSIONS

DELIMITER_NAMES = {"\t": "tab", ";": "semicolon", ",": "comma"}
AUDIO_FILE_NAME = re.compile(rf"({'|'.join(map(re.escape, MEDIA_EXTENSIONS))})\b", re.IGNORECASE)
_MAX_LINES_PER_ROW = 50

# The number of a row's first line, and its cells.
NumberedRow = tuple[int, list[str]]


def split_cells(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line. Quotes that are not valid CSV quoting are kept as text."""
    cells = _parse_first_row([line], delimiter)[0] if '"' in line else None
    return cells or line.split(delimiter)


def parse_rows(lines: Sequence[str], delimiter: str, column_count: int, column_name: str) -> list[NumberedRow]:
    """Return the rows of `lines`, whose first is a header with `column_count` cells, one of them `column_name`."""

    def count_malformed_rows(rows: list[NumberedRow]) -> int:
        return sum(len(cells) != column_count for _, cells in rows if any(cells))

    if delimiter != "\t":
        return list(_parse_quoted_rows(lines, delimiter))
    # In TSV, quotes are usually text. They enclose a multiline cell only if that leaves fewer malformed rows.
    plain_rows = list(enumerate(split_tsv_lines(lines, column_name.lower()), 1))
    if any('"' in line for line in lines) and count_malformed_rows(plain_rows):
        return min(plain_rows, list(_parse_quoted_rows(lines, delimiter)), key=count_malformed_rows)
    return plain_rows


def _parse_first_row(lines: Sequence[str], delimiter: str) -> tuple[list[str] | None, int]:
    """Return the first CSV row of `lines`, or None if its quoting is invalid, and the number of lines that it spans."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return None, 1


def _parse_quoted_rows(lines: Sequence[str], delimiter: str) -> Iterator[NumberedRow]:
    line_index = 0
    while line_index < len(lines):
        if '"' in lines[line_index]:
            cells, line_count = _parse_quoted_row(lines[line_index : line_index + _MAX_LINES_PER_ROW], delimiter)
        else:
            cells = lines[line_index].split(delimiter)
            line_count = 1
        yield line_index + 1, [cell.strip() for cell in cells]
        line_index += line_count


def _parse_quoted_row(lines: Sequence[str], delimiter: str) -> tuple[list[str], int]:
    """Return the cells of the first row of `lines`, which has a quote, and the number of lines that it spans."""
    cells, line_count = _parse_first_row(lines, delimiter)
    if not cells:
        # A typed table may have spaces after a closing quote.
        trimmed_line = re.sub(rf'" +(?={delimiter}|$)', '"', lines[0])
        return _parse_first_row([trimmed_line], delimiter)[0] or lines[0].split(delimiter), 1
    # A quote that was typed and never closed must not absorb the rows after it.
    multiline_text = "".join(cell for cell in cells if "\n" in cell)
    if any(delimiter in line for line in lines[1:line_count]) and AUDIO_FILE_NAME.search(multiline_text):
        return lines[0].split(delimiter), 1
    return cells, line_count
