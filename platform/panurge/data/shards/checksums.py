"""The SHA-256 of files, cached on the node. A file is hashed again only if its stamp has changed."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from panurge.data.executors import MapFunction, batch_by_weight
from panurge.data.shards.input_cache import record_file_digest, verify_entry
from panurge.storage.base import is_s3_uri
from panurge.storage.cache_eviction import get_cache_root, translate_cache_errors
from panurge.storage.filesystem import (
    FileStamp,
    FileStamps,
    is_readable,
    open_uri,
    read_blocks,
    read_stamp,
    read_stamps,
)
from panurge.storage.hashing import compute_value_digest
from panurge.storage.local import write_atomically

UNREADABLE_DIGEST = "-"
_MEAN_FILES_PER_TASK = 1024
_MEAN_BYTES_PER_TASK = 5e8
_S3_BLOCK_BYTES = 1 << 23
_LOCAL_BLOCK_BYTES = 1 << 18


def compute_cached_digests(stamps: FileStamps, map_function: MapFunction = map) -> dict[str, str]:
    """Return the SHA-256 of each file in `stamps` by URI, or `UNREADABLE_DIGEST` if it cannot be read.

    The results of each task are cached as they arrive, so little is lost if the process is killed.
    """
    digests = dict.fromkeys(stamps, UNREADABLE_DIGEST)
    uncached_tasks = {}
    for uris in _split_into_tasks(stamps):
        path = _get_cache_path(uris, stamps)
        if verify_entry(path):
            digests.update(zip(uris, path.read_text().split(), strict=True))
        else:
            uncached_tasks[path] = uris

    results = map_function(_compute_digests, list(uncached_tasks.values()))
    for (path, uris), task_digests in zip(uncached_tasks.items(), results, strict=True):
        digests.update(zip(uris, task_digests, strict=True))
        if UNREADABLE_DIGEST not in task_digests:  # the fault may be transient
            _write_cache_entry(path, task_digests)
    return digests


def compute_files_digest(files: dict[str, Path]) -> str:
    """Return one digest of the names and contents of `files`."""
    uris = {name: str(path.resolve()) for name, path in files.items()}
    digests = compute_cached_digests(read_stamps(uris.values()))
    return compute_value_digest({name: digests[uri] for name, uri in uris.items()})


def is_unchanged(uri: str, stamp: FileStamp | None, digest: str) -> bool:
    """Return whether `uri` still has `stamp` or, failing that, the SHA-256 `digest`."""
    return read_stamp(uri) == stamp or _compute_digest(uri) == digest


def _split_into_tasks(stamps: FileStamps) -> Iterator[list[str]]:
    """Group the existing files. Boundaries depend on each file's own URI and size, so a new file changes one task."""

    def is_boundary(uri: str) -> float:
        stamp = stamps[uri]
        probability = 1 / _MEAN_FILES_PER_TASK + (stamp.size_bytes if stamp else 0) / _MEAN_BYTES_PER_TASK
        return zlib.crc32(os.fsencode(uri)) / 2**32 < probability

    return batch_by_weight(filter(stamps.get, stamps), is_boundary)


def _get_cache_path(uris: list[str], stamps: FileStamps) -> Path:
    name = compute_value_digest([(uri, stamps[uri]) for uri in uris], 32)
    # The suffix identifies the file's format, since other releases may share the cache.
    return get_cache_root() / "digests" / f"{name}.sha256"


@translate_cache_errors()
def _write_cache_entry(path: Path, digests: list[str]) -> None:
    with write_atomically(path) as file:
        file.write(" ".join(digests).encode())
    record_file_digest(path)


def _compute_digests(uris: list[str]) -> list[str]:
    return [_compute_digest(uri) for uri in uris]


def _compute_digest(uri: str) -> str:
    if not is_readable(uri):
        return UNREADABLE_DIGEST
    digest = hashlib.sha256()
    with open_uri(uri) as file:
        for block in read_blocks(file, _S3_BLOCK_BYTES if is_s3_uri(uri) else _LOCAL_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
