"""SHA-256 digests of files and JSON values. Stored data is addressed by them, so their results must never change."""

import hashlib
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_DEFAULT_DIGEST_LENGTH = 16
_ITEMS_PER_BATCH = 10_000
_encode_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_value_digest(value: Any, length: int = _DEFAULT_DIGEST_LENGTH) -> str:
    """Return the first `length` hexadecimal digits of the digest of `value` as canonical JSON."""
    return hashlib.sha256(_encode_json(value).encode()).hexdigest()[:length]


def compute_list_digest(items: Iterable[Any]) -> str:
    """Return `compute_value_digest(list(items))` without holding all `items` in memory."""
    digest = hashlib.sha256(b"[")
    separator = ""
    for batch in itertools.batched(items, _ITEMS_PER_BATCH):  # noqa: B911 - the last batch may be shorter
        encoded_items = _encode_json(batch)[1:-1]
        digest.update(f"{separator}{encoded_items}".encode())
        separator = ","
    digest.update(b"]")
    return digest.hexdigest()[:_DEFAULT_DIGEST_LENGTH]
