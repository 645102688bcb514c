"""Atomic groups of files in a store.

The files are written under a prefix first, and a manifest with their SHA-256 last. A prefix without a manifest is
incomplete, and readers ignore it.
"""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

from pydantic import Field

from panurge.storage.base import Store, StoreError
from panurge.storage.hashing import compute_file_digest
from panurge_models.records import Record

MANIFEST_FILE = "manifest.json"
_MAX_CONCURRENT_TRANSFERS = 3
# The pattern keeps a name from escaping the directory that it is downloaded to.
_FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class Manifest(Record):
    sha256: dict[_FileName, str]


class DamagedDataError(StoreError):
    """A stored file is missing, or does not match its manifest."""


def get_manifest_key(prefix: str) -> str:
    return f"{prefix}/{MANIFEST_FILE}"


def has_manifest(store: Store, prefix: str) -> bool:
    return store.read(get_manifest_key(prefix)) is not None


def list_files(directory: Path) -> dict[str, Path]:
    """Return the files under `directory`, at any depth, by relative path."""
    return {path.relative_to(directory).as_posix(): path for path in sorted(directory.rglob("*")) if path.is_file()}


def upload_with_manifest(store: Store, prefix: str, files: Mapping[str, Path], replace: bool = True) -> bool:
    """Upload `files` under `prefix`, and then their manifest.

    If `replace` is False, no existing object is changed, and the result is False if any key already exists.
    """

    def upload_file(name: str) -> str | None:
        is_uploaded = store.upload(files[name], f"{prefix}/{name}", replace)
        return compute_file_digest(files[name]) if is_uploaded else None

    with ThreadPoolExecutor(_MAX_CONCURRENT_TRANSFERS) as pool:
        digests = {name: digest for name, digest in zip(files, pool.map(upload_file, files), strict=True) if digest}
    if len(digests) < len(files):
        return False
    manifest_bytes = Manifest(sha256=digests).to_bytes()
    if not replace:
        return store.create(get_manifest_key(prefix), manifest_bytes)
    store.write(get_manifest_key(prefix), manifest_bytes)
    return True


def read_manifest(store: Store, prefix: str) -> Manifest:
    key = get_manifest_key(prefix)
    data = store.read(key)
    if data is None:
        raise DamagedDataError(f"{store.uri}/{prefix} is missing.")
    return Manifest.from_bytes(data, f"{store.uri}/{key}")


def download_verified(
    store: Store, prefix: str, destination: Path, file_names: Collection[str] | None = None
) -> dict[str, str]:
    """Download the files under `prefix`, or only `file_names`, to `destination`. Return their SHA-256, by name.

    Raises:
        DamagedDataError: The manifest or a file is missing, or a file does not match its checksum.
    """
    manifest = read_manifest(store, prefix)
    digests = {name: digest for name, digest in manifest.sha256.items() if file_names is None or name in file_names}

    def download_file(name: str) -> None:
        path = destination / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not store.download(f"{prefix}/{name}", path) or compute_file_digest(path) != digests[name]:
            raise DamagedDataError(f"{store.uri}/{prefix}/{name} is missing or does not match its checksum.")

    with ThreadPoolExecutor(_MAX_CONCURRENT_TRANSFERS) as pool:
        list(pool.map(download_file, digests))
    return digests


def list_keys_for_deletion(store: Store, prefix: str) -> list[str]:
    """Return the keys under `prefix`, manifests first, so that a partly deleted group never looks complete."""
    return sorted(store.list_keys(prefix), key=lambda key: not key.endswith(f"/{MANIFEST_FILE}"))


def delete_prefix(store: Store, prefix: str) -> None:
    for key in list_keys_for_deletion(store, prefix):
        store.delete(key)


def delete_manifest_file(store: Store, prefix: str, name: str) -> None:
    """Delete the file `name` and its entry in the manifest of `prefix`, which stays valid for the other files."""
    digests = read_manifest(store, prefix).sha256
    digests.pop(name, None)
    store.write(get_manifest_key(prefix), Manifest(sha256=digests).to_bytes())
    store.delete(f"{prefix}/{name}")
