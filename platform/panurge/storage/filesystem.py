"""Read-only access to a corpus' files by URI: an absolute path, or s3://bucket/key.

S3 goes through `S3Store`, and so has its credentials, endpoint, retries and error messages.
"""

import io
import os
import posixpath
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from panurge.storage.base import S3_SCHEME, is_s3_uri, split_s3_uri
from panurge_models.errors import InputError

if TYPE_CHECKING:
    from panurge.storage.s3 import S3Store

AUDIO_EXTENSIONS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".sph", ".aif", ".aiff", ".wma")
MEDIA_EXTENSIONS = (*AUDIO_EXTENSIONS, ".mp4", ".mkv", ".webm", ".mov", ".avi", ".mka", ".m4b", ".oga", ".amr")
# "__MACOSX" comes from a zip made on macOS, and "~$" is the lock file of an open spreadsheet.
_HIDDEN_PREFIXES = (".", "__MACOSX", "~$")
_MAX_BASE_DIRECTORY_LEVELS = 5
_MAX_OBJECT_BYTES = 1 << 42


class FileStamp(NamedTuple):
    """Metadata that changes whenever a file's content does."""

    size_bytes: int
    version: str
    """The ETag on S3, or the modification and change times of a local file."""


FileStamps = dict[str, FileStamp | None]


def resolve_uri(path: str | Path) -> str:
    """Return `path` as an absolute path or an s3:// URI."""
    text = str(path)
    if is_s3_uri(text):
        return text.rstrip("/")
    if "://" in text:
        raise InputError(f"{path} is neither a path nor an s3:// URI. Download it first.")
    local_path = Path(path).expanduser()
    return str(local_path.resolve() if ".." in local_path.parts else local_path.absolute())


def get_basename(uri: str) -> str:
    return uri.rpartition("/")[2]


def get_stem(uri: str) -> str:
    return posixpath.splitext(get_basename(uri))[0]


def _open_bucket(uri: str) -> tuple[S3Store, str]:
    """Return a store for the whole bucket of `uri`, and the key of `uri` in it."""
    from panurge.storage.s3 import get_shared_s3_store  # boto3 is slow to import

    bucket, key = split_s3_uri(uri)
    return get_shared_s3_store(S3_SCHEME + bucket), key


def read_stamps(uris: Iterable[str]) -> FileStamps:
    """Return the stamp of each of `uris`, or None if it is not a file. Each bucket is listed once."""
    stamps: FileStamps = dict.fromkeys(uris)
    directories_by_bucket = defaultdict(set)
    for uri in stamps:
        if is_s3_uri(uri):
            bucket_name, _ = split_s3_uri(uri)
            directories_by_bucket[bucket_name].add(uri.rpartition("/")[0].removeprefix(S3_SCHEME))
        else:
            stamps[uri] = _read_local_stamp(uri)
    for bucket_name, directories in directories_by_bucket.items():
        bucket, prefix = _open_bucket(S3_SCHEME + posixpath.commonpath(directories))
        for stored in bucket.list_objects(prefix):
            uri = f"{S3_SCHEME}{bucket_name}/{stored.key}"
            if uri in stamps:
                stamps[uri] = FileStamp(stored.size_bytes, stored.version)
    return stamps


def read_stamp(uri: str) -> FileStamp | None:
    """Return the stamp of `uri`, or None if it is not a file."""
    if not is_s3_uri(uri):
        return _read_local_stamp(uri)
    bucket, key = _open_bucket(uri)
    size_and_etag = bucket.read_size_and_etag(key) if key else None
    return FileStamp(*size_and_etag) if size_and_etag else None


def _read_local_stamp(path: str) -> FileStamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - three times as fast as `Path.stat`
    except OSError, ValueError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return FileStamp(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")


def read_file_size(uri: str) -> int | None:
    stamp = read_stamp(uri)
    return stamp.size_bytes if stamp else None


def is_readable(uri: str) -> bool:
    """Return whether this user may read `uri`. Permissions on S3 are not checked."""
    return is_s3_uri(uri) or os.access(uri, os.R_OK)


class _S3File(io.RawIOBase):
    """A seekable file that makes one range request for each read."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._position = 0
        self._bucket, self._key = _open_bucket(uri)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += read_file_size(self._uri) or 0
        elif whence == os.SEEK_CUR:
            offset += self._position
        self._position = offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        if size == 0:
            return b""
        data = self._bucket.read_range(self._key, self._position, size if size > 0 else _MAX_OBJECT_BYTES)
        if data is None:
            raise FileNotFoundError(0, "No such file")
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def open_uri(uri: str) -> Iterator[BinaryIO]:
    """Open `uri` for binary reading, and translate `OSError` to `InputError`. On S3, each read is one request."""
    try:
        file: Any = _S3File(uri) if is_s3_uri(uri) else Path(uri).open("rb")  # noqa: SIM115
        with file:
            yield file
    except OSError as error:
        raise InputError(f"{uri} cannot be read: {error.strerror or error}.") from error


def read_blocks(file: BinaryIO, block_bytes: int = 1 << 23) -> Iterator[bytes]:
    """Yield the rest of `file` in blocks. A short block is the last one, which saves a request on S3."""
    while True:
        block = file.read(block_bytes)
        yield block
        if len(block) < block_bytes:
            return


class _Listing(NamedTuple):
    file_names: list[str]
    subdirectory_names: list[str]


class Directory:
    """A local or S3 directory. It is listed once, and hidden entries are omitted.

    Args:
        uri: Its absolute path or s3:// URI, without a trailing slash.
        only_file: If it is given, the directory appears to contain only the file of this name.
    """

    def __init__(self, uri: str, only_file: str | None = None) -> None:
        self.uri = uri
        self.name = get_basename(uri)
        self._only_file = only_file
        self._subdirectories: dict[str, Directory] = {}

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> Directory:
        if name not in self._subdirectories:
            self._subdirectories[name] = Directory(self.get_file_uri(name))
        return self._subdirectories[name]

    @property
    def is_single_file(self) -> bool:
        return self._only_file is not None

    @property
    def file_names(self) -> list[str]:
        return [self._only_file] if self._only_file else self._listing.file_names

    @property
    def subdirectory_names(self) -> list[str]:
        return [] if self._only_file else self._listing.subdirectory_names

    @property
    def parent(self) -> Directory:
        """The enclosing directory. The parent of a bucket is the bucket itself."""
        parent_uri = self.uri.rpartition("/")[0]
        return Directory(self.uri if f"{parent_uri}/" == S3_SCHEME else parent_uri)

    def get_file_uri(self, name: str) -> str:
        return f"{self.uri}/{name}"

    def walk(self) -> list[str]:
        """Return the sorted relative paths of its files, at any depth."""
        if is_s3_uri(self.uri):
            bucket, prefix = _open_bucket(self.uri)
            paths = [key.removeprefix(f"{prefix}/") for key in bucket.list_keys(prefix)]
        else:
            paths = list(_walk_local_directory(self.uri))
        return sorted(path for path in paths if all(map(_is_visible, path.split("/"))))

    def resolve_listed_path(self, listed_path: str) -> str:
        """Return the URI of the file that a corpus' list names as `listed_path`, relative to this directory.

        Raises:
            ValueError: `listed_path` is empty, or is a URL that is not on S3.
        """
        path = listed_path.replace("\\", "/").removeprefix("./")
        if not path:
            raise ValueError("it names no audio.")
        if "://" in path:
            if not is_s3_uri(path):
                raise ValueError(f"{listed_path[:200]} is a URL, which is never fetched. Download it first.")
            return path
        if not path.isascii():
            uri = self._resolve_unicode_path(path)
        elif path.startswith("/"):
            uri = path
        else:
            uri = self.get_file_uri(path)
        if "./" in uri and is_s3_uri(uri):
            return S3_SCHEME + posixpath.normpath(uri.removeprefix(S3_SCHEME))
        return uri

    def find_base_directory(self, listed_paths: Iterable[str]) -> Directory:
        """Return this directory or the nearest ancestor in which one of the relative `listed_paths` exists.

        Kaldi's, Lhotse's and fairseq's paths are relative to where the recipe ran. The default is this directory.
        """
        relative_paths = [path for path in listed_paths if path and not path.startswith("/") and "://" not in path]
        directory = self
        for _ in range(_MAX_BASE_DIRECTORY_LEVELS):
            if any(read_file_size(directory.resolve_listed_path(path)) is not None for path in relative_paths):
                return directory
            directory = directory.parent
        return self

    @cached_property
    def _listing(self) -> _Listing:
        file_names: list[str] = []
        subdirectory_names: list[str] = []
        if is_s3_uri(self.uri):
            bucket, prefix = _open_bucket(self.uri)
            file_names, subdirectory_names = bucket.list_children(prefix)
        else:
            with suppress(OSError, ValueError), os.scandir(self.uri or "/") as entries:
                for entry in entries:
                    (subdirectory_names if entry.is_dir() else file_names).append(entry.name)
        return _Listing(sorted(filter(_is_visible, file_names)), sorted(filter(_is_visible, subdirectory_names)))

    @cached_property
    def _names_by_unicode_form(self) -> dict[str, str]:
        """Each non-ASCII entry's name, by its NFC form, by its NFD form and, with priority, by itself."""
        names = [name for group in self._listing for name in group if not name.isascii()]
        by_normal_form = {unicodedata.normalize(form, name): name for name in names for form in ("NFC", "NFD")}
        return by_normal_form | {name: name for name in names}

    def _get_stored_name(self, name: str) -> str:
        return name if name.isascii() else self._names_by_unicode_form.get(name, name)

    def _resolve_unicode_path(self, path: str) -> str:
        """Match each component of `path` in either normal form: macOS decomposes accents, and a list may or may not."""
        *parent_names, file_name = path.split("/")
        directory = self
        if path.startswith("/"):
            directory = self._subdirectories.setdefault("/", Directory(""))
            parent_names = parent_names[1:]
        for name in parent_names:
            directory = directory / directory._get_stored_name(name)
        return directory.get_file_uri(directory._get_stored_name(file_name))


def _walk_local_directory(root: str) -> Iterator[str]:
    """Yield the relative paths of the files under `root`. Symbolic links are followed, to each directory once."""
    visited_directories = set()
    for parent, subdirectory_names, file_names in os.walk(root, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(real_path)
        subdirectory_names.sort()
        for name in file_names:
            yield f"{parent}/{name}".removeprefix(f"{root}/")


def _is_visible(name: str) -> bool:
    return bool(name) and not name.startswith(_HIDDEN_PREFIXES)
