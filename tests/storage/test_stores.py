"""The behavior that the directory store and the S3 store share, including manifests."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from panurge.storage import open_store
from panurge.storage.manifest import (
    DamagedDataError,
    download_verified,
    list_files,
    read_manifest,
    upload_with_manifest,
)
from panurge_models.errors import InputError

MULTIPART_BYTES = 9 << 20


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, tmp_path):
    return open_store(request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path / "store"))


@pytest.fixture
def files(tmp_path):
    directory = tmp_path / "files"
    directory.mkdir()
    (directory / "large").write_bytes(os.urandom(MULTIPART_BYTES))
    (directory / "small").write_bytes(b"small")
    return list_files(directory)


def test_keys_are_read_listed_and_deleted(store, tmp_path):
    for key in ("jobs/é 1.json", "jobs/deep/b", "jobs-2/c"):
        store.write(key, key.encode())
    assert store.list_keys("jobs") == ["jobs/deep/b", "jobs/é 1.json"]
    assert store.list_keys("none") == []

    store.delete("jobs/deep/b")
    store.delete("jobs/deep/b")
    assert store.read("jobs/deep/b") is None
    assert not store.download("jobs/deep/b", tmp_path / "b")
    assert store.read("jobs-2/c") == b"jobs-2/c"


def test_exactly_one_concurrent_writer_creates_a_key(store):
    start_time = time.monotonic()  # SeaweedFS serializes such writers, for seconds each
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda writer: store.create("a/b/c", bytes([writer])), range(4)))
    assert results.count(True) == 1
    assert store.read("a/b/c") == bytes([results.index(True)])
    (stored,) = store.list_objects("a")
    assert stored.size_bytes == 1
    assert -2 < stored.age_seconds < time.monotonic() - start_time + 2


def test_an_upload_without_replace_changes_no_existing_file(store, files, tmp_path):
    expected = files["large"].read_bytes()
    assert upload_with_manifest(store, "a", files, replace=False)
    for path in files.values():
        path.write_bytes(path.read_bytes()[::-1])
    assert not upload_with_manifest(store, "a", files, replace=False)
    download_verified(store, "a", tmp_path / "download")
    assert (tmp_path / "download/large").read_bytes() == expected


def test_a_file_that_does_not_match_its_manifest_is_rejected(store, files, tmp_path):
    upload_with_manifest(store, "a", files)
    download_verified(store, "a", tmp_path / "intact")
    assert (tmp_path / "intact/large").read_bytes() == files["large"].read_bytes()
    store.write("a/small", b"smell")
    with pytest.raises(DamagedDataError, match="a/small"):
        download_verified(store, "a", tmp_path / "damaged")


@pytest.mark.parametrize("name", ["../out", "/out", "a/../../out"])
def test_a_manifest_cannot_name_a_file_outside_its_prefix(store, tmp_path, name):
    store.write("a/manifest.json", f'{{"format_version": 1, "sha256": {{"{name}": ""}}}}'.encode())
    with pytest.raises(InputError, match="damaged"):
        download_verified(store, "a", tmp_path / "download")


def test_a_manifest_from_a_newer_release_is_rejected(store):
    store.write("a/manifest.json", b'{"format_version": 99, "sha256": {}}')
    with pytest.raises(InputError, match="newer Panurge"):
        read_manifest(store, "a")
