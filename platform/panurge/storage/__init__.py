"""Key-value storage in a local directory or under an S3 prefix."""

import os
from pathlib import Path

from panurge.storage.base import Store, is_s3_uri
from panurge.storage.local import DirectoryStore
from panurge_models.errors import InputError


def resolve_storage(uri: str | None, relative_to: Path = Path()) -> str:
    """Return `uri` as an s3:// URI or an absolute path. It defaults to `PANURGE_STORAGE`, and then to "runs"."""
    uri = uri or os.environ.get("PANURGE_STORAGE") or "runs"
    if is_s3_uri(uri):
        return uri.rstrip("/")
    if "://" in uri:
        raise InputError(f"The storage {uri} is neither a directory nor an s3:// URI.", key="storage")
    return str((relative_to / Path(uri).expanduser()).resolve())


def open_store(uri: str | None, retry_timeout_seconds: float = 0) -> Store:
    """Open the store at `uri`. While S3 is unavailable, each request is retried for `retry_timeout_seconds`."""
    uri = resolve_storage(uri)
    if not is_s3_uri(uri):
        return DirectoryStore(Path(uri))
    from panurge.storage.s3 import S3Store  # boto3 is slow to import

    return S3Store(uri, retry_timeout_seconds)
