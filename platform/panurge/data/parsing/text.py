"""Reads text files into lines, and parses the texts, times and JSON objects in them."""

import gzip
import json
import logging
import math
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

from panurge.data.accounting import mark_read
from panurge.data.parsing.encodings import ACCEPTED_ENCODINGS, detect_encoding
from panurge.data.types import MAX_UTTERANCE_COUNT, ListFileError
from panurge.storage.filesystem import open_uri, read_blocks, read_file_size
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
MAX_SECONDS = 1e7
_MAX_FILE_BYTES = 4 * 10**9
_MAX_LINE_LENGTH = 10**7
_PREVIEW_BYTES = 1 << 16
_GZIP_WBITS = zlib.MAX_WBITS | 16
_DIGIT_GROUP_SEPARATOR = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3}\b)")  # French Excel writes 1 200,25.
_CLOCK_TIME = re.compile(r"(?:(\d+):)?([0-5]?\d):([0-5]\d(?:\.\d+)?)")


def read_lines(path: str | Path) -> list[str]:
    """Return the decoded lines of a file, which may be gzipped. U+2028 and form feeds are text, not line ends."""
    uri = str(path)
    data = _read_bytes(uri)
    mark_read(uri)
    encoding = detect_encoding(data, len(data) + 1)
    if encoding not in ACCEPTED_ENCODINGS:
        raise ListFileError(uri, f"its encoding is ambiguous, and may be {encoding}. Save the file as UTF-8.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].count(b"\n") + 1
        reason = "the text has an invalid byte sequence. Save the file as UTF-8."
        raise ListFileError(f"{uri}:{line_number}", reason) from error
    lines = _split_lines(text)
    if len(text) > _MAX_LINE_LENGTH and len(longest_line := max(lines, key=len)) > _MAX_LINE_LENGTH:
        line_number = lines.index(longest_line) + 1
        raise ListFileError(f"{uri}:{line_number}", f"a line has {_MAX_LINE_LENGTH:,} characters at most.")
    return lines


def _split_lines(text: str) -> list[str]:
    if not text:
        return []
    # A spreadsheet on a Mac may end lines with a bare carriage return.
    bare_return_count = text.count("\r") - text.count("\r\n") - text.count("\r\r\n")
    line_end = "\r" if bare_return_count > text.count("\n") else "\n"
    return [line.rstrip("\r") for line in text.removesuffix(line_end).split(line_end)]


def _read_bytes(uri: str) -> bytearray:
    size_message = (
        f"{uri} is larger than {_MAX_FILE_BYTES // 10**9} GB or {MAX_UTTERANCE_COUNT:,} lines, the limit of a list."
    )
    size_bytes = read_file_size(uri)
    if size_bytes is None:
        raise ListFileError(uri, "there is no such file.")
    if size_bytes > _MAX_FILE_BYTES:
        raise InputError(size_message)
    data = bytearray()
    line_count = 0
    try:
        with open_uri(uri) as file:
            source: Any = gzip.GzipFile(fileobj=BytesIO(file.read())) if uri.endswith(".gz") else file
            for block in read_blocks(source):
                data += block
                line_count += block.count(b"\n") or block.count(b"\r")
                if len(data) > _MAX_FILE_BYTES or line_count > MAX_UTTERANCE_COUNT:
                    raise InputError(size_message)
    except (EOFError, zlib.error) as error:
        raise InputError(f"{uri} is truncated or damaged. Copy it again.") from error
    return data


def read_first_lines(uri: str, line_count: int = 30) -> list[str]:
    """Return up to `line_count` lines, to identify the file's format.

    The last line may be truncated. Invalid bytes are replaced: rejecting them is left to `read_lines`.
    """
    with open_uri(uri) as file:
        data = file.read(_PREVIEW_BYTES)
    if uri.endswith(".gz"):
        try:
            data = zlib.decompressobj(_GZIP_WBITS).decompress(data, _PREVIEW_BYTES)
        except zlib.error:
            logger.debug("Failed to decompress the start of %s", uri, exc_info=True)
            return []
    # With `max_bytes` below the length, chardet accepts a character that the end of the block has cut.
    encoding = detect_encoding(data, _PREVIEW_BYTES - 4)
    return _split_lines(data.decode(encoding, "replace"))[:line_count]


def read_numbered_lines(uri: str) -> Iterator[tuple[int, str]]:
    """Return the file's non-blank lines, each with its 1-based number."""
    return ((number, line) for number, line in enumerate(read_lines(uri), 1) if line and not line.isspace())


def split_key(line: str) -> tuple[str, str]:
    """Return the first word of `line`, and the rest."""
    key, *rest = line.split(None, 1)
    return key, "".join(rest).strip()


def parse_json_object(line: str) -> dict[str, Any]:
    """Parse one line of JSON Lines. Raise ValueError if it is not an object."""
    try:
        # Concatenated files keep their byte-order marks.
        value = json.loads(line.lstrip("\ufeff"))
        if "\\ud" in line or "\\uD" in line:
            # This raises for an unpaired surrogate.
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is not valid text")
        raise ValueError(f"this is not valid JSON ({cause}). Each line must be one whole object.") from error
    if not isinstance(value, dict):
        raise ValueError("each line must be one JSON object.")
    return value


def split_tsv_lines(lines: Sequence[str], column_name: str) -> list[list[str]]:
    """Return the stripped cells of each line. `column_name` is a lowercase name that the header may have."""
    rows = [line.split("\t") for line in lines]
    if _has_spreadsheet_quoting([cell for row in rows for cell in row], column_name):
        rows = [[cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in row] for row in rows]
    return [[cell.strip() for cell in row] for row in rows]


def _has_spreadsheet_quoting(cells: Sequence[str], column_name: str) -> bool:
    """Return whether all quotes enclose whole cells, in a pattern that only a spreadsheet would write."""
    quoted_cells = [cell for cell in cells if '"' in cell]
    if not quoted_cells or not all(map(QUOTED_CELL.fullmatch, quoted_cells)):
        return False
    if len(quoted_cells) == len(cells):
        return True
    if any(cell.lower() == f'"{column_name}"' or '""' in cell[1:-1] for cell in quoted_cells):
        return True
    return quoted_cells == [cell for cell in cells if "," in cell]


def clean_text(text: str) -> str:
    """Compose accents (NFC) and collapse whitespace. Case, punctuation and spelling are kept."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def parse_seconds(value: object, field: str) -> float:
    """Parse a number, or a time such as 1:02:03,5. Raise a ValueError that names `field` if `value` is neither."""
    text = _DIGIT_GROUP_SEPARATOR.sub("", str(value).strip()).replace(",", ".")
    try:
        if ":" in text and (clock := _CLOCK_TIME.fullmatch(text)):
            seconds = round(3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]), 6)
        else:
            seconds = float(text)
    except ValueError, OverflowError:
        seconds = math.nan
    if not 0 <= seconds < MAX_SECONDS:
        raise ValueError(f"{field} must be a number of seconds, not {str(value)[:40]!r}.")
    return seconds


def compute_duration(start_seconds: float, end_seconds: float) -> float:
    """Return the duration in seconds. Raise ValueError if it is negative."""
    if end_seconds < start_seconds:
        raise ValueError(f"it ends at {end_seconds:g} s, before it starts at {start_seconds:g} s.")
    return round(end_seconds - start_seconds, 6)
