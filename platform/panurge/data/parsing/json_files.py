"""Reads the entries of a JSON manifest, whether it is JSON Lines or one JSON document."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any, Literal

from panurge.data.parsing.text import parse_json_object, read_first_lines, read_lines, read_numbered_lines
from panurge_models.errors import InputError

JSON_SUFFIXES = tuple(f".{suffix}{packed}" for suffix in ("jsonl", "json", "ndjson") for packed in ("", ".gz"))
_ARRAY_START = re.compile(r"\s*\[\s*\{")
_MAPPING_START = re.compile(r'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{')
_KEY = re.compile(r'"([^"\\]{1,100})"\s*:')


def parse_first_objects(uri: str) -> list[dict[str, Any]]:
    """Return the objects among the first lines of a JSON Lines file."""
    objects = []
    for line in read_first_lines(uri):
        # The file may not be JSON Lines, and its last line may be truncated.
        with suppress(ValueError):
            objects.append(parse_json_object(line))
    return objects


def scan_first_keys(uri: str) -> set[str]:
    """Return the keys at any depth near the start of a JSON file, without parsing it."""
    return set(_KEY.findall("\n".join(read_first_lines(uri, line_count=200))))


def detect_document_type(uri: str) -> Literal["array", "mapping"] | None:
    """Return whether the file starts as an array of objects or as a mapping from ids to objects."""
    head = "\n".join(read_first_lines(uri))
    if _ARRAY_START.match(head):
        return "array"
    return "mapping" if _MAPPING_START.match(head) else None


def load_document(uri: str) -> Any:
    try:
        return json.loads("\n".join(read_lines(uri)), object_pairs_hook=_build_object)
    except json.JSONDecodeError as error:
        raise InputError(f"{uri}:{error.lineno}: this is not valid JSON ({error.msg}).") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{uri}: {error}") from error


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        ((key, count),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:80]} occurs {count} times in one object. Keep one.")
    return result


def read_entries(uri: str) -> list[tuple[int, str]]:
    """Return each entry as a line of JSON, with its line number or, in an array, its 1-based index."""
    if detect_document_type(uri) == "array":
        return list(enumerate(map(json.dumps, load_document(uri)), 1))
    return list(read_numbered_lines(uri))
