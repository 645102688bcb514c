"""Reads the cells of spreadsheet workbooks as text."""

import datetime
from functools import lru_cache
from io import BytesIO

from python_calamine import CalamineError, CellError, load_workbook

from panurge.data.types import ListFileError
from panurge.storage.filesystem import FileStamp, open_uri, read_stamp

WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods")
_MAX_WORKBOOK_BYTES = 200 * 10**6

Sheets = dict[str, list[list[str]]]


def is_workbook(uri: str) -> bool:
    return uri.lower().endswith(WORKBOOK_SUFFIXES)


def read_sheets(uri: str) -> Sheets:
    """Return the rows of each non-empty sheet, by sheet name. Index 0 is the sheet's row 1."""
    return _load_sheets(uri, read_stamp(uri))


@lru_cache(4)
def _load_sheets(uri: str, stamp: FileStamp | None) -> Sheets:
    """`stamp` is part of the cache key, so that a changed file is parsed again."""
    if stamp and stamp.size_bytes > _MAX_WORKBOOK_BYTES:
        raise ListFileError(uri, f"a workbook has {_MAX_WORKBOOK_BYTES // 10**6} MB at most. Save it as CSV.")
    with open_uri(uri) as file:
        content = BytesIO(file.read())
    try:
        workbook = load_workbook(content)
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False, preserve_errors=True
            )
            for name in workbook.sheet_names
        }
    except CalamineError as error:
        raise ListFileError(uri, f"the workbook is damaged or password-protected: {error}") from error
    return {name: [list(map(_format_cell, row)) for row in rows] for name, rows in sheets.items() if rows}


def _format_cell(value: object) -> str:
    match value:
        case CellError():
            return value.value
        case float():
            return f"{value:.15g}"  # Excel's own precision; it also prints 12.0 as 12.
        case datetime.timedelta():
            return str(value.total_seconds())
        case _:
            return str(value).strip()
