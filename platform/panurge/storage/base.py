"""The interface of a store, and its errors."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

S3_SCHEME = "s3://"
# How long a running job retries a request to an unavailable store before it fails.
OUTAGE_TIMEOUT_SECONDS = 30 * 60


class StoreError(Exception):
    """A request to the store failed. The message names the store and the cause."""


class StoreUnavailableError(StoreError):
    """The store did not respond, or responded with a retryable error."""


def is_s3_uri(uri: str) -> bool:
    return uri.startswith(S3_SCHEME)


def split_s3_uri(uri: str) -> tuple[str, str]:
    """Return the bucket and the key of `uri`. The key may be empty."""
    bucket, _, key = uri.removeprefix(S3_SCHEME).partition("/")
    return bucket, key


@dataclass(frozen=True)
class StoredObject:
    key: str
    size_bytes: int
    age_seconds: float
    """The time since it was last written, by the store's clock."""
    version: str = ""
    """Its ETag, on S3."""


@dataclass(frozen=True)
class UnfinishedUpload:
    """An upload that was started, and neither completed nor aborted."""

    key: str
    handle: str
    """The upload id on S3, or the temporary file's key in a directory."""


class Store(ABC):
    """A key-value store. Keys are paths with forward slashes, and every write is atomic.

    A `prefix` parameter names a directory of keys, without a trailing slash.
    """

    uri: str

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it does not exist."""

    @abstractmethod
    def read_range(self, key: str, start: int, size: int) -> bytes | None:
        """Return up to `size` bytes from offset `start`, or None if `key` does not exist."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Create or replace `key`."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write `key` only if it does not exist. Exactly one of several concurrent callers gets True."""

    @abstractmethod
    def download(self, key: str, path: Path) -> bool:
        """Copy `key` to `path`. Return False if `key` does not exist."""

    @abstractmethod
    def upload(self, path: Path, key: str, replace: bool = True) -> bool:
        """Copy `path` to `key`. Return False if `key` exists and `replace` is False."""

    @abstractmethod
    def list_objects(self, prefix: str) -> list[StoredObject]:
        """Return the objects under `prefix`, at any depth, sorted by key."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete `key` if it exists."""

    @abstractmethod
    def list_unfinished_uploads(self, prefix: str) -> list[UnfinishedUpload]: ...

    @abstractmethod
    def abort_upload(self, upload: UnfinishedUpload) -> None: ...

    def list_keys(self, prefix: str) -> list[str]:
        """Return the keys under `prefix`, at any depth, sorted."""
        return [stored.key for stored in self.list_objects(prefix)]

    def check_writable(self) -> None:
        """Write, read and delete a probe key. Raise `StoreError` if any step fails."""
        # List first, since some servers create a mistyped bucket on a write.
        self.list_keys("jobs")
        key = f"probe-{uuid.uuid4().hex}"
        expected = key.encode()
        self.write(key, expected)
        actual = self.read(key)
        self.delete(key)
        if actual != expected:
            raise StoreError(f"Write check failed for store {self.uri}: key {key} read back differently than written.")
