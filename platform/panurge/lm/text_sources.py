"""Streams paragraphs from text files and WikiExtractor output, and splits them into sentences."""

import bz2
import gzip
import html
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import IO, Any

import regex

from panurge_models.errors import InputError
from panurge_models.words import ABBREVIATION_PATTERN

_OPENERS_BY_SUFFIX: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MAX_LINE_LENGTH = 10_000_000
_TEXT_FILE_NAME = re.compile(r"(wiki_\d+|[^.].*\.(txt|jsonl))(\.(gz|bz2|xz))?", re.IGNORECASE)
_SENTENCE_BOUNDARY = regex.compile(
    rf"""(?<=[.!?…])(?<!{ABBREVIATION_PATTERN})(?: ?[»"”)])* (?=[«"“(\p{{Pd}}]* ?\p{{Lu}})"""
)


class _TextFormat(Enum):
    PLAIN = auto()
    JSON_LINES = auto()
    WIKIEXTRACTOR = auto()


def split_sentences(paragraph: str) -> list[str]:
    return _SENTENCE_BOUNDARY.split(" ".join(paragraph.split()))


def list_text_files(source: Path) -> list[Path]:
    """Return `source` if it is a file, or else the text files under it at any depth."""
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f"{source} is neither a file nor a directory.")
    paths = [path for path in sorted(source.rglob("*")) if _TEXT_FILE_NAME.fullmatch(path.name) and path.is_file()]
    if not paths:
        raise InputError(
            f"{source} is not detected as a corpus, and has no .txt, .jsonl or wiki_NN files. "
            "If it is a corpus, name its layout with --layout."
        )
    return paths


def read_paragraphs(path: Path) -> Iterator[str]:
    """Yield each line of plain text, of WikiExtractor's <doc> format, or of the `text` field of JSON Lines."""
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if suffixes & {".tsv", ".csv"}:
        raise InputError(f"{path} is a table. Pass its corpus directory, or save its text column as a .txt file.")
    text_format = _TextFormat.JSON_LINES if suffixes & {".json", ".jsonl"} else None
    for line_number, line in _read_non_empty_lines(path):
        text_format = text_format or _detect_format(line)
        if text_format is _TextFormat.JSON_LINES:
            try:
                text = html.unescape(json.loads(line)["text"])
                yield from text.split("\n")
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise InputError(f'{path}:{line_number}: each line must be a JSON object with a "text".') from error
        elif text_format is _TextFormat.WIKIEXTRACTOR:
            if not line.startswith(("<doc ", "</doc>")):
                yield html.unescape(line)
        elif line.startswith("<mediawiki"):
            raise InputError(f"{path} is a raw Wikipedia dump. Extract its text first, with WikiExtractor.")
        else:
            yield line


def _detect_format(first_line: str) -> _TextFormat:
    if first_line.startswith('{"'):
        return _TextFormat.JSON_LINES
    if first_line.startswith("<doc "):
        return _TextFormat.WIKIEXTRACTOR
    return _TextFormat.PLAIN


def _read_non_empty_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each non-empty line of `path`, which may be compressed."""
    open_file = _OPENERS_BY_SUFFIX.get(path.suffix.lower(), open)
    line_number = 0
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            # The size limit keeps a file without newlines from being read into memory whole.
            while line := file.readline(_MAX_LINE_LENGTH + 1):
                line_number += 1
                if len(line) > _MAX_LINE_LENGTH:
                    raise InputError(f"{path}:{line_number}: a line may have {_MAX_LINE_LENGTH:,} characters at most.")
                if "\0" in line:
                    raise UnicodeError("The text contains NUL characters, as UTF-16 does.")
                if line := line.strip():
                    yield line_number, line
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text, near line {line_number + 1}. Save it as UTF-8.") from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
