"""Reads shards: from S3 through the node's cache, which may evict any at any time, or in place from a directory."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from panurge.storage.base import Store, is_s3_uri
from panurge.storage.cache_eviction import (
    SHARDS_DIRECTORY,
    get_cache_root,
    get_reservation_path,
    reserve_shards,
    translate_cache_errors,
)

logger = logging.getLogger(__name__)

_MAX_CONCURRENT_DOWNLOADS = 4
# The shards that a read has requested since the last prefetch. If one of them is absent again, the cache is
# oversubscribed, and downloading it again would only evict another.
_requested_paths: set[Path] = set()


def is_streamed(store: Store) -> bool:
    return is_s3_uri(store.uri)


class Shard(NamedTuple):
    store: Store
    key: str
    sha256: str
    size_bytes: int

    @property
    def path(self) -> Path:
        """Its location in the node's cache."""
        return get_cache_root() / SHARDS_DIRECTORY / self.sha256

    def iterate_reads(self, start: int, size: int) -> Iterator[bytes | None]:
        """Yield `size` bytes from offset `start`: first from the cached copy, if there is one, and then from the store.

        The caller stops at the first valid result. If it continues, the cached copy is deleted as damaged.
        """
        if is_streamed(self.store):
            path = self.path
            if not path.exists() and (path not in _requested_paths or get_reservation_path(path).exists()):
                _requested_paths.add(path)
                if reserve_shards({path: self.size_bytes}):
                    self.download()
            try:
                with path.open("rb") as file:
                    os.utime(file.fileno())  # eviction is ordered by modification time
                    data = os.pread(file.fileno(), size, start)
                yield data
                path.unlink()
            except FileNotFoundError:  # it was evicted, or never fitted
                pass
            except OSError:
                logger.debug("Failed to read the cached shard %s", path, exc_info=True)
        yield self.store.read_range(self.key, start, size)

    def read_verified(self) -> bytes | None:
        """Return the whole shard from the store, or None if it is missing or damaged."""
        data = self.store.read(self.key)
        is_intact = data is not None and hashlib.sha256(data).hexdigest() == self.sha256
        return data if is_intact else None

    @translate_cache_errors()
    def download(self) -> None:
        """Download the shard into its reservation. Only one process of the node does so."""
        path = self.path
        with FileLock(get_cache_root() / "locks" / self.sha256[:2], poll_interval=0.005):
            if path.exists():
                return
            data = self.read_verified()
            if data is None:
                return
            reservation_path = get_reservation_path(path)
            try:
                with reservation_path.open("r+b") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                reservation_path.rename(path)
            except FileNotFoundError:
                logger.debug("The reservation %s was evicted", reservation_path)


class Prefetcher:
    """Downloads shards to the node's cache in background threads."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MAX_CONCURRENT_DOWNLOADS)

    def prefetch(self, shards: Iterable[Shard]) -> None:
        """Keep or download as many of `shards` as fit in the cache, in order. An error surfaces when one is read."""
        _requested_paths.clear()
        shards_by_path = {shard.path: shard for shard in shards if is_streamed(shard.store)}
        if not shards_by_path:
            return
        for path in reserve_shards({path: shard.size_bytes for path, shard in shards_by_path.items()}):
            self._pool.submit(shards_by_path[path].download)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
