"""Atomic writes of local files and directories, and the store that is built on them."""

import errno
import io
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from panurge.storage.base import Store, StoredObject, StoreError, UnfinishedUpload
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

# Matches the temporary files of `write_atomically`, and captures the final name.
_TEMPORARY_NAME_PATTERN = re.compile(r"\.(.+)\.[0-9a-f]{32}\.partial")
_COPY_BUFFER_BYTES = 1 << 22
_MAX_CREATE_ATTEMPTS = 20


class DirectoryStoreError(StoreError):
    """The file system of a `DirectoryStore` raised the `OSError` in `__cause__`."""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def write_atomically(path: Path, replace: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file, which is synced and renamed to `path` if the block succeeds.

    Raises:
        FileExistsError: `path` exists and `replace` is False.
    """
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    file = _create_with_parents(temporary_path)
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            temporary_path.replace(path)
        else:
            _link_exclusively(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _create_with_parents(path: Path) -> BinaryIO:
    """Open `path` for writing. Another process may remove its directory while that is empty, as `delete` does."""
    for _ in range(_MAX_CREATE_ATTEMPTS):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return path.open("wb")
        except (FileNotFoundError, FileExistsError) as error:
            logger.debug("Failed to create %s", path, exc_info=True)
            last_error = error
    if isinstance(last_error, FileExistsError):  # callers take that type to mean that the target exists
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), last_error.filename) from last_error
    raise last_error


def _link_exclusively(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if target.exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target)) from error
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        source.replace(target)  # this file system has no hard links


@contextmanager
def create_directory_atomically(destination: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose files are moved to `destination` if the block succeeds.

    Raises:
        InputError: `destination` exists and is not an empty directory, or it cannot be written.
    """
    destination = destination.resolve()
    already_exists = destination.exists()
    if already_exists and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty directory. Remove it, or name another.")
    # An existing directory may be a mount point or a working directory, so it is filled and not replaced.
    parent = destination if already_exists else destination.parent
    temporary_directory = parent / f".panurge-{uuid.uuid4().hex}.partial"
    try:
        temporary_directory.mkdir(parents=True)
        yield temporary_directory
        if already_exists:
            # The config file marks a model directory as complete, so it is moved last.
            for path in sorted(temporary_directory.iterdir(), key=lambda path: path.name.endswith("config.json")):
                path.rename(destination / path.name)
        else:
            temporary_directory.rename(destination)
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror}.") from error
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


class DirectoryStore(Store):
    """A store that keeps each key as a file under `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.uri = str(root)

    def read(self, key: str) -> bytes | None:
        with self._translate_errors(), suppress(FileNotFoundError):
            return (self.root / key).read_bytes()
        return None

    def read_range(self, key: str, start: int, size: int) -> bytes | None:
        with self._translate_errors(), suppress(FileNotFoundError), (self.root / key).open("rb") as file:
            file.seek(start)
            return file.read(size)
        return None

    def write(self, key: str, data: bytes) -> None:
        self._write_stream(key, io.BytesIO(data), replace=True)

    def create(self, key: str, data: bytes) -> bool:
        return self._write_stream(key, io.BytesIO(data), replace=False)

    def download(self, key: str, path: Path) -> bool:
        with self._translate_errors():
            try:
                source = (self.root / key).open("rb")
            except FileNotFoundError:
                return False
        # Errors are not translated here: a full disk would be that of `path`, not the store's.
        with source, path.open("wb") as file:
            shutil.copyfileobj(source, file, _COPY_BUFFER_BYTES)
        return True

    def upload(self, path: Path, key: str, replace: bool = True) -> bool:
        with path.open("rb") as source:
            return self._write_stream(key, source, replace)

    def list_keys(self, prefix: str) -> list[str]:
        paths = self._list_relative_paths(prefix)
        return sorted(path.as_posix() for path in paths if not _TEMPORARY_NAME_PATTERN.fullmatch(path.name))

    def list_objects(self, prefix: str) -> list[StoredObject]:
        now = self._read_clock(prefix)
        objects = []
        for key in self.list_keys(prefix):
            with self._translate_errors(), suppress(FileNotFoundError):
                stat = (self.root / key).stat()
                objects.append(StoredObject(key, stat.st_size, now - stat.st_mtime))
        return objects

    def list_unfinished_uploads(self, prefix: str) -> list[UnfinishedUpload]:
        return [
            UnfinishedUpload(key=path.with_name(match[1]).as_posix(), handle=path.as_posix())
            for path in self._list_relative_paths(prefix)
            if (match := _TEMPORARY_NAME_PATTERN.fullmatch(path.name))
        ]

    def abort_upload(self, upload: UnfinishedUpload) -> None:
        self.delete(upload.handle)

    def delete(self, key: str) -> None:
        path = self.root / key
        with self._translate_errors():
            path.unlink(missing_ok=True)
        # Top-level directories are kept, since all drivers write to them.
        if len(Path(key).parts) > 2:
            with suppress(OSError):  # the directory is not empty
                path.parent.rmdir()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if is_disk_full(error):
                raise DirectoryStoreError(
                    f"The disk of the store {self.uri} is full. Free some space (see `panurge gc`), and run again."
                ) from error
            raise DirectoryStoreError(f"The store {self.uri} cannot be used: {error}.") from error

    def _write_stream(self, key: str, source: BinaryIO, replace: bool) -> bool:
        with self._translate_errors():
            try:
                with write_atomically(self.root / key, replace) as file:
                    shutil.copyfileobj(source, file, _COPY_BUFFER_BYTES)
            except FileExistsError:
                return False
        return True

    def _list_relative_paths(self, prefix: str) -> list[Path]:
        return [
            Path(parent, name).relative_to(self.root)
            for parent, _, names in os.walk(self.root / prefix)
            for name in names
        ]

    def _read_clock(self, prefix: str) -> float:
        """Return the time on the clock that sets modification times under `prefix`: on NFS, the server's."""
        directory = self.root / prefix
        try:
            # Without explicit times, the file system supplies them. Unlike a new file, this works on a full disk.
            os.utime(directory)
            return directory.stat().st_mtime
        except OSError:  # a caller without write access can neither acquire a lease nor delete a trial
            logger.debug("Using the local clock for %s", directory, exc_info=True)
            return time.time()
