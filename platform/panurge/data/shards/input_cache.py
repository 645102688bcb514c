"""The node's cache. Each entry is named by its content, is verified before use, and can be rebuilt."""

import logging
import os
import socket
import time
from collections.abc import Callable, Collection
from pathlib import Path

import psutil
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from panurge.results.store_keys import get_input_prefix
from panurge.storage.base import Store
from panurge.storage.cache_eviction import (
    ensure_capacity,
    get_cache_root,
    get_manifest_path,
    open_scratch_directory,
    pin_entry,
    translate_cache_errors,
)
from panurge.storage.filesystem import read_stamp
from panurge.storage.hashing import compute_file_digest, compute_value_digest
from panurge.storage.local import write_atomically
from panurge.storage.manifest import download_verified, list_files

logger = logging.getLogger(__name__)

# SHA-256 runs at about 1 GB/s, so a larger entry is hashed again only once its `_compute_stamp` has changed.
_ALWAYS_HASHED_BYTES = 64 << 20
_REHASH_INTERVAL_SECONDS = 86_400

# The SHA-256 of each file, by its path within the entry.
type _Digests = dict[str, str]


class _EntryManifest(BaseModel):
    sha256: _Digests
    stamp: str
    """The result of `_compute_stamp` when the files last matched `sha256`."""


def get_cached_directory(
    name: str, fill: Callable[[Path], object], estimate_bytes: Callable[[], float] = lambda: 0
) -> Path:
    """Return the directory of the entry `name`, pinned until this process exits.

    If the entry is absent or damaged, one process evicts `estimate_bytes()` and calls `fill` on an empty directory.
    """

    def fill_and_hash(directory: Path) -> _Digests:
        fill(directory)
        return _compute_digests(directory)

    return _get_entry(name, fill_and_hash, estimate_bytes)


def fetch_input(store: Store, digest: str) -> Path:
    """Return a cached directory with the files of the input `digest` of `store`."""
    prefix = get_input_prefix(digest)
    return _get_entry(
        digest,
        fill=lambda directory: download_verified(store, prefix, directory),
        estimate_bytes=lambda: sum(stored.size_bytes for stored in store.list_objects(prefix)),
    )


def fetch_cached_files(name: str, store: Store, prefix: str, file_names: Collection[str]) -> Path:
    """Return the directory of the entry `name`, which holds `file_names` from the manifest at `prefix`."""
    return _get_entry(
        name, fill=lambda directory: download_verified(store, prefix, directory, file_names), estimate_bytes=lambda: 0
    )


def record_file_digest(path: Path) -> None:
    """Write the manifest against which `verify_entry` checks the cached file `path`."""
    _write_manifest(path, _compute_digests(path), _compute_stamp(path))


def verify_entry(entry: Path) -> bool:
    """Return whether `entry`, a directory or one file, holds exactly what its manifest lists."""
    try:
        manifest = _EntryManifest.model_validate_json(get_manifest_path(entry).read_bytes())
        stamp = _compute_stamp(entry)
        # A single file is one of many, whose total is large.
        is_large = entry.is_file() or _compute_size_bytes(entry) > _ALWAYS_HASHED_BYTES
        if is_large and stamp == manifest.stamp:
            return True
        if not entry.exists() or _compute_digests(entry) != manifest.sha256:
            return False
    except FileNotFoundError:
        return False
    except OSError, ValidationError:
        logger.debug("Failed to verify the cache entry %s", entry, exc_info=True)
        return False
    if is_large:
        with translate_cache_errors():
            _write_manifest(entry, manifest.sha256, stamp)
    return True


@translate_cache_errors()
def _get_entry(name: str, fill: Callable[[Path], _Digests], estimate_bytes: Callable[[], float]) -> Path:
    entry = get_cache_root() / get_input_prefix(name)
    pin_entry(entry)
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        if verify_entry(entry):
            return entry
        if entry.exists():
            logger.debug("Rebuilding the damaged cache entry %s", entry)
            with open_scratch_directory() as trash:
                entry.rename(trash / name)

        with open_scratch_directory() as scratch:
            ensure_capacity(estimate_bytes())
            new_entry = scratch / name
            new_entry.mkdir()
            digests = fill(new_entry)
            _sync_files(new_entry)
            _write_manifest(entry, digests, _compute_stamp(new_entry))
            new_entry.rename(entry)
        ensure_capacity(0)  # the entry may be larger than its estimate
    return entry


def _sync_files(directory: Path) -> None:
    for path in list_files(directory).values():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _list_entry_files(entry: Path) -> dict[str, Path]:
    return {entry.name: entry} if entry.is_file() else list_files(entry)


def _compute_size_bytes(entry: Path) -> int:
    return sum(path.stat().st_size for path in _list_entry_files(entry).values())


def _compute_digests(entry: Path) -> _Digests:
    return {name: compute_file_digest(path) for name, path in _list_entry_files(entry).items()}


def _compute_stamp(entry: Path) -> str:
    """Return a value that changes on any write to `entry`, on a reboot, and each `_REHASH_INTERVAL_SECONDS`.

    A crash or a failing disk can change a file's content without changing its size or timestamps.
    """
    file_stamps = {name: read_stamp(str(path)) for name, path in _list_entry_files(entry).items()}
    interval_index = time.time() // _REHASH_INTERVAL_SECONDS
    return compute_value_digest([file_stamps, socket.gethostname(), psutil.boot_time(), interval_index])


def _write_manifest(entry: Path, digests: _Digests, stamp: str) -> None:
    with write_atomically(get_manifest_path(entry)) as file:
        file.write(_EntryManifest(sha256=digests, stamp=stamp).model_dump_json().encode())
