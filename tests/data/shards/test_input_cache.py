"""A damaged entry of the node's cache is rebuilt, and never used."""

import os
import time

import psutil
import pytest

from panurge.data.registry import read_corpus
from panurge.data.shards import input_cache
from panurge.data.shards.dataset import INDEX_FILE, PreparedSplit, remove_split_if_damaged
from panurge.data.shards.input_cache import fetch_input, get_cached_directory, record_file_digest, verify_entry
from panurge.data.shards.writer import SplitWriter
from panurge.planning.input_staging import upload_input_bytes
from panurge.storage import open_store
from panurge.storage.cache_eviction import get_manifest_path
from panurge.storage.manifest import list_files

FILES = {"weights": b"1234", "nested/vocabulary": b"abcd"}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_files(directory):
    (directory / "nested").mkdir()
    for name, data in FILES.items():
        (directory / name).write_bytes(data)


def read_files(directory):
    return {name: path.read_bytes() for name, path in list_files(directory).items()}


def reject_refill(_):
    pytest.fail("an intact entry was filled again")


def overwrite_keeping_mtime(path, data):
    original = path.stat()
    time.sleep(0.02)  # the resolution of ctime
    path.write_bytes(data)
    os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))


def remove_manifest_and_empty_a_file(entry):
    get_manifest_path(entry).unlink()
    (entry / "weights").write_bytes(b"")


CORRUPTIONS = {
    "changed byte": lambda entry: overwrite_keeping_mtime(entry / "weights", b"1235"),
    "empty file": lambda entry: (entry / "nested/vocabulary").write_bytes(b""),
    "missing file": lambda entry: (entry / "weights").unlink(),
    "extra file": lambda entry: (entry / "config.json").write_text("{}"),
    "empty manifest": lambda entry: get_manifest_path(entry).write_bytes(b""),
    "no manifest": remove_manifest_and_empty_a_file,
}


@pytest.mark.parametrize("always_hashed_bytes", [0, 100], ids=["large", "small"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_damaged_entry_is_rebuilt_once(monkeypatch, corruption, always_hashed_bytes):
    monkeypatch.setattr(input_cache, "_ALWAYS_HASHED_BYTES", always_hashed_bytes)
    CORRUPTIONS[corruption](get_cached_directory("entry", write_files))
    assert read_files(get_cached_directory("entry", write_files)) == FILES
    assert read_files(get_cached_directory("entry", reject_refill)) == FILES


@pytest.mark.parametrize(("module", "clock"), [(psutil, "boot_time"), (time, "time")], ids=["reboot", "next day"])
def test_a_large_entry_is_hashed_again_only_after_a_reboot_or_a_day(monkeypatch, module, clock):
    monkeypatch.setattr(input_cache, "_ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr(time, "time", lambda: 1e9)
    monkeypatch.setattr(psutil, "boot_time", lambda: 1.0)
    get_cached_directory("entry", write_files)
    hashed_paths = []
    compute_file_digest = input_cache.compute_file_digest

    def record_hashed_path(path):
        hashed_paths.append(path)
        return compute_file_digest(path)

    monkeypatch.setattr(input_cache, "compute_file_digest", record_hashed_path)
    get_cached_directory("entry", reject_refill)
    assert not hashed_paths

    monkeypatch.setattr(module, clock, lambda: 1e9 + 86_400)
    for _ in range(2):
        get_cached_directory("entry", reject_refill)
        assert len(hashed_paths) == len(FILES)


def record_fsyncs(monkeypatch):
    """Return a dict that receives the path of each synced file, by inode."""
    synced_paths = {}
    fsync = os.fsync

    def record_fsync(descriptor):
        synced_paths[os.fstat(descriptor).st_ino] = os.path.realpath(f"/proc/self/fd/{descriptor}")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    return synced_paths


@pytest.mark.slow
def test_entries_and_shards_are_synced_before_they_are_renamed(monkeypatch, corpus, s3):
    split = SplitWriter(read_corpus(corpus).splits["dev"]).run(open_store(s3))
    synced_paths = record_fsyncs(monkeypatch)
    split.read_waveform(0)
    entry_paths = list_files(get_cached_directory("entry", write_files)).values()
    for path in [*entry_paths, split.get_shard(0).path]:
        assert synced_paths[path.stat().st_ino] != str(path)


def test_a_damaged_input_is_fetched_again(tmp_path):
    store = open_store(str(tmp_path / "store"))
    digest = upload_input_bytes(store, "weights", b"1234")
    (fetch_input(store, digest) / "weights").write_bytes(b"12\0\0")
    assert read_files(fetch_input(store, digest)) == {"weights": b"1234"}


def test_a_changed_byte_in_the_cached_index_changes_no_reference(tmp_path, corpus, cache_directory):
    store = open_store(str(tmp_path / "store"))
    split = SplitWriter(read_corpus(corpus).splits["test"]).run(store)
    expected = split.list_texts("translation")
    (path,) = cache_directory.glob(f"inputs/*/{INDEX_FILE}")
    text = expected[0].encode()
    path.write_bytes(path.read_bytes().replace(text, b"#" + text[1:]))
    assert PreparedSplit(store, split.fingerprint).list_texts("translation") == expected


@pytest.mark.parametrize("file_name", [INDEX_FILE, "000000", "manifest.json"])
def test_a_damaged_split_in_the_cache_is_prepared_again(corpus, cache_directory, file_name):
    store = open_store(str(cache_directory))
    writer = SplitWriter(read_corpus(corpus).splits["test"])
    fingerprint = writer.run(store).fingerprint
    directory = cache_directory / "inputs" / fingerprint / "shards"
    expected = read_files(directory)
    remove_split_if_damaged(store, fingerprint)
    assert read_files(directory) == expected

    (directory / file_name).write_bytes(expected[file_name][:-9])
    remove_split_if_damaged(store, fingerprint)
    writer.run(store)
    assert read_files(directory) == expected


@pytest.mark.parametrize("damaged_content", [b"abd", b"ab", b""])
def test_a_single_file_entry_is_valid_only_with_its_recorded_content(tmp_path, damaged_content):
    path = tmp_path / "entry"
    assert not verify_entry(path)
    path.write_bytes(b"abc")
    assert not verify_entry(path)
    record_file_digest(path)
    assert verify_entry(path)
    overwrite_keeping_mtime(path, damaged_content)
    assert not verify_entry(path)
