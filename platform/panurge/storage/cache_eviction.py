"""Keeps the node's cache within its size limit, by evicting the least recently used entries that are not pinned.

Each process has a directory under `processes/`, with a lock that it holds until it exits, its pins and its temporary
files. If the process is killed, the next one finds the lock free and removes the directory.
"""

import atexit
import itertools
import math
import os
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from panurge_models.errors import InputError

SHARDS_DIRECTORY = "shards"
_PROCESSES_DIRECTORY = "processes"
_PINS_DIRECTORY = "pins"
_LIVENESS_LOCK_FILE = "alive"
_LIMIT_VARIABLE = "PANURGE_CACHE_GB"
_OTHER_HOST_TIMEOUT_SECONDS = 7 * 86_400

# A `FileLock` is released when it is garbage-collected.
_liveness_locks: list[FileLock] = []


class CacheCapacityError(InputError):
    """The cache is too small, or cannot be written."""


def get_cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "panurge"
    return Path(os.environ.get("PANURGE_CACHE") or default).expanduser().resolve()


def get_manifest_path(entry: Path) -> Path:
    """Return the path of `entry`'s checksums. It is outside `entry`, whose readers may use every file there."""
    return entry.with_name(f"{entry.name}.manifest")


def get_reservation_path(shard_path: Path) -> Path:
    """Return the path of the sparse file that reserves a shard's space until it has been downloaded."""
    return shard_path.with_suffix(".coming")


def make_capacity_error(cause: object) -> CacheCapacityError:
    return CacheCapacityError(
        f"The cache {get_cache_root()} on {socket.gethostname()} cannot be filled: {cause}. "
        "Free some space there, or move it with PANURGE_CACHE, and run again."
    )


@contextmanager
def translate_cache_errors() -> Iterator[None]:
    """Translate `OSError` to `CacheCapacityError`."""
    try:
        yield
    except OSError as error:
        raise make_capacity_error(error) from error


@contextmanager
def open_scratch_directory() -> Iterator[Path]:
    """Yield a temporary directory on the cache's disk: /tmp is often small, and is not cleaned after a kill."""
    with tempfile.TemporaryDirectory(dir=_get_process_directory(get_cache_root(), os.getpid())) as name:
        yield Path(name)


@translate_cache_errors()
def pin_entry(entry: Path) -> None:
    """Protect `entry`, which need not exist yet, from eviction until this process exits."""
    root = get_cache_root()
    process_directory = _get_process_directory(root, os.getpid())
    with _lock_cache(root):
        (process_directory / _PINS_DIRECTORY / entry.name).touch()
        _mark_as_used(entry)


@translate_cache_errors()
def ensure_capacity(needed_bytes: float, is_optional: bool = False, headroom_bytes: float = 0) -> bool:
    """Evict entries until `needed_bytes` more fit in the cache.

    Args:
        needed_bytes: The size of what is about to be added.
        is_optional: Return False and evict nothing, unless `has_spare_capacity` holds.
        headroom_bytes: The space that an optional entry must leave for others.

    Raises:
        CacheCapacityError: `needed_bytes` do not fit even if every unpinned entry is evicted.
    """
    root = get_cache_root()
    with _lock_cache(root):
        usage = _CacheUsage(root)
        if is_optional and not usage.has_spare_capacity(needed_bytes + headroom_bytes):
            return False
        if needed_bytes > usage.available_disk_bytes:
            raise make_capacity_error(
                f"the job needs {needed_bytes / 1e9:.3g} GB more, "
                f"and its disk has {usage.available_disk_bytes / 1e9:.3g}"
            )
        required_bytes = usage.pinned_bytes + needed_bytes
        if usage.configured_limit_bytes and required_bytes > usage.configured_limit_bytes:
            raise make_capacity_error(
                f"jobs need {required_bytes / 1e9:.3g} GB, "
                f"and {_LIMIT_VARIABLE} is {usage.configured_limit_bytes / 1e9:g}"
            )
        usage.evict(needed_bytes)
    return True


@translate_cache_errors()
def has_spare_capacity(needed_bytes: float) -> bool:
    """Return whether an optional entry of `needed_bytes` would be accepted. Nothing is evicted."""
    root = get_cache_root()
    with _lock_cache(root):
        return _CacheUsage(root).has_spare_capacity(needed_bytes)


@translate_cache_errors()
def check_window_capacity(needed_bytes: float) -> None:
    """Raise `CacheCapacityError` if even an empty cache could not hold a shuffle window of `needed_bytes`."""
    root = get_cache_root()
    with _lock_cache(root):
        usage = _CacheUsage(root)
    capacity_bytes = min(usage.limit_bytes, usage.free_bytes + usage.used_bytes)
    if needed_bytes <= capacity_bytes:
        return
    if capacity_bytes == usage.configured_limit_bytes:
        cause = f"{_LIMIT_VARIABLE} is {capacity_bytes / 1e9:g}"
    else:
        cause = f"its disk allows {capacity_bytes / 1e9:.3g}"
    raise CacheCapacityError(
        f"The cache {root} on {socket.gethostname()} is too small for the shuffle window: the job needs "
        f"{needed_bytes / 1e9:.3g} GB, and {cause}. Raise {_LIMIT_VARIABLE}, move the cache with PANURGE_CACHE, "
        "or run fewer trials at once."
    )


@translate_cache_errors()
def reserve_shards(shard_sizes: Mapping[Path, int]) -> list[Path]:
    """Mark shards as recently used, and reserve space for as many as fit, in the order of `shard_sizes`.

    Returns:
        The paths of the shards that have a reservation and must still be downloaded.
    """
    root = get_cache_root()
    with _lock_cache(root):
        known_paths = set()
        for path in shard_sizes:
            # A download renames the reservation to the shard without the lock, so the shard is checked last.
            has_reservation = _mark_as_used(get_reservation_path(path))
            if _mark_as_used(path) or has_reservation:
                known_paths.add(path)

        fitting_paths = list(shard_sizes)
        if len(known_paths) < len(shard_sizes):
            (root / SHARDS_DIRECTORY).mkdir(exist_ok=True)
            usage = _CacheUsage(root)
            capacity_bytes = min(usage.limit_bytes - usage.pinned_bytes, usage.available_disk_bytes)
            totals = itertools.accumulate(shard_sizes.values())
            fitting_paths = [path for path, total in zip(shard_sizes, totals, strict=True) if total <= capacity_bytes]
            new_paths = [path for path in fitting_paths if path not in known_paths]
            protected_paths = {str(file) for path in fitting_paths for file in (path, get_reservation_path(path))}
            usage.evict(sum(shard_sizes[path] for path in new_paths), protected_paths)
            for path in new_paths:
                with get_reservation_path(path).open("wb") as reservation:
                    reservation.truncate(shard_sizes[path])
        return [path for path in fitting_paths if not path.exists()]


def _lock_cache(root: Path) -> FileLock:
    """Return the lock that serializes pinning and eviction."""
    return FileLock(root / "processes.lock")


def _mark_as_used(path: Path) -> bool:
    """Update the modification time of `path`, which orders eviction. Return whether `path` exists."""
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    return True


@cache
@translate_cache_errors()
def _get_process_directory(root: Path, pid: int) -> Path:
    """Create and lock the directory of the process `pid`. As a cache key, `pid` gives a forked child its own."""
    directory = root / _PROCESSES_DIRECTORY / f"{pid}-{uuid.uuid4().hex}@{socket.gethostname()}"
    with _lock_cache(root):
        _remove_dead_process_directories(root)
        (directory / _PINS_DIRECTORY).mkdir(parents=True)
        lock = FileLock(directory / _LIVENESS_LOCK_FILE, thread_local=False)
        lock.acquire()
        _liveness_locks.append(lock)

    def remove_directory() -> None:
        if os.getpid() == pid:  # a forked child inherits this handler
            shutil.rmtree(directory, ignore_errors=True)

    atexit.register(remove_directory)
    return directory


def _is_process_alive(directory: Path) -> bool:
    hostname = directory.name.partition("@")[2]
    # A shared file system may not show another host's locks, so its processes count as alive until a timeout.
    is_other_host = hostname not in ("", socket.gethostname())
    try:
        if is_other_host and time.time() < directory.stat().st_mtime + _OTHER_HOST_TIMEOUT_SECONDS:
            return True
        with FileLock(directory / _LIVENESS_LOCK_FILE, timeout=0):
            return False
    except Timeout, OSError:
        return True


def _remove_dead_process_directories(root: Path) -> list[Path]:
    """Remove the directories of dead processes, and return those of live ones."""
    live_directories = []
    for directory in root.glob(f"{_PROCESSES_DIRECTORY}/*"):
        if _is_process_alive(directory):
            live_directories.append(directory)
        else:
            shutil.rmtree(directory, ignore_errors=True)
    return live_directories


def _read_pinned_names(root: Path) -> set[str]:
    names: set[str] = set()
    for directory in _remove_dead_process_directories(root):
        with suppress(FileNotFoundError):
            names.update(path.name for path in (directory / _PINS_DIRECTORY).iterdir())
    return names


def _read_configured_limit_bytes() -> float | None:
    text = os.environ.get(_LIMIT_VARIABLE, "").strip()
    if not text:
        return None
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text) * 1e9
    raise InputError(f"{_LIMIT_VARIABLE} is {text}. It takes a number of gigabytes, such as 200.")


class _Entry(NamedTuple):
    """A cached directory, a shard or a reservation. Entries sort from the least recently used."""

    last_used_time: float
    path: str
    size_bytes: int


def _compute_directory_bytes(directory: Path) -> int:
    total_bytes = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                total_bytes += Path(parent, name).stat().st_size
    return total_bytes


def _list_entries(root: Path) -> list[_Entry]:
    """Return the cache's entries. Other processes remove damaged ones without the lock, so any may disappear."""
    entries = []
    for path in itertools.chain(root.glob("inputs/*"), root.glob("states/*")):
        with suppress(FileNotFoundError):
            if path.is_dir():
                entries.append(_Entry(path.stat().st_mtime, str(path), _compute_directory_bytes(path)))
    if (root / SHARDS_DIRECTORY).is_dir():
        for shard in os.scandir(root / SHARDS_DIRECTORY):
            with suppress(FileNotFoundError):
                entries.append(_Entry(shard.stat().st_mtime, shard.path, shard.stat().st_size))
    return entries


class _CacheUsage:
    """A snapshot of the cache, valid while the caller holds its lock. Shards are never pinned.

    Attributes:
        used_bytes: The size of all entries.
        pinned_bytes: The size of the entries that live processes have pinned.
        free_bytes: The free space on the cache's disk.
        available_disk_bytes: The free space if every unpinned entry were evicted.
        configured_limit_bytes: The value of `PANURGE_CACHE_GB`, if it is set.
        limit_bytes: That value, or else half of the space that the cache could take.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self.configured_limit_bytes = _read_configured_limit_bytes()
        pinned_names = _read_pinned_names(root)
        entries = sorted(_list_entries(root))
        self._evictable_entries = [entry for entry in entries if entry.path.rpartition("/")[2] not in pinned_names]
        self.used_bytes = sum(entry.size_bytes for entry in entries)
        self.pinned_bytes = self.used_bytes - sum(entry.size_bytes for entry in self._evictable_entries)
        self.free_bytes = shutil.disk_usage(root).free
        self.available_disk_bytes = self.free_bytes + self.used_bytes - self.pinned_bytes
        self.limit_bytes = self.configured_limit_bytes or (self.free_bytes + self.used_bytes) / 2

    def has_spare_capacity(self, needed_bytes: float) -> bool:
        """Return whether `needed_bytes` are within the limit, and leave half of the available disk space."""
        return needed_bytes < min(self.limit_bytes - self.pinned_bytes, self.available_disk_bytes / 2)

    def evict(self, needed_bytes: float, protected_paths: Collection[str] = ()) -> None:
        """Remove the least recently used entries, except `protected_paths`, until `needed_bytes` fit."""
        for entry in self._evictable_entries:
            if self.used_bytes + needed_bytes <= self.limit_bytes and needed_bytes <= self.free_bytes:
                return
            if entry.path not in protected_paths:
                self._remove_entry(Path(entry.path))
                self.used_bytes -= entry.size_bytes
                self.free_bytes += entry.size_bytes

    def _remove_entry(self, path: Path) -> None:
        if not path.is_dir():
            path.unlink(missing_ok=True)
            return
        # Rename first, so that a kill cannot leave a partly removed entry under its valid name.
        trash = self._root / _PROCESSES_DIRECTORY / f"evicted-{uuid.uuid4().hex}"
        trash.parent.mkdir(exist_ok=True)
        shutil.rmtree(path.rename(trash), ignore_errors=True)
        get_manifest_path(path).unlink(missing_ok=True)
