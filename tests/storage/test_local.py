import errno
import os
from pathlib import Path

import pytest

from panurge.storage.base import StoreError
from panurge.storage.local import DirectoryStore


@pytest.mark.parametrize("method", ["write", "create"])
def test_a_write_succeeds_if_another_process_removes_its_empty_directory(tmp_path, monkeypatch, method):
    store = DirectoryStore(tmp_path)
    store.write("inputs/a/other", b"")
    pending_deletions = ["inputs/a/other"]
    open_path = Path.open

    def delete_then_open(path, *arguments, **keywords):
        if pending_deletions:
            store.delete(pending_deletions.pop())
        return open_path(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", delete_then_open)
    getattr(store, method)("inputs/a/new", b"data")
    assert not pending_deletions
    assert store.read("inputs/a/new") == b"data"


def test_a_write_is_not_lost_if_its_directory_disappears_during_mkdir(tmp_path, monkeypatch):
    """`Path.mkdir(exist_ok=True)` raises FileExistsError if the directory that it ran into is gone when it checks."""
    store = DirectoryStore(tmp_path)
    (tmp_path / "inputs").mkdir()
    pending_errors = [FileExistsError(errno.EEXIST, "File exists")]
    make_directory = os.mkdir

    def fail_once(path, *arguments):
        if pending_errors:
            raise pending_errors.pop()
        make_directory(path, *arguments)

    monkeypatch.setattr(os, "mkdir", fail_once)
    store.write("inputs/a/new", b"data")
    assert store.read("inputs/a/new") == b"data"


def test_a_file_in_place_of_a_directory_is_an_error(tmp_path):
    store = DirectoryStore(tmp_path)
    store.write("inputs", b"")
    with pytest.raises(StoreError, match=r"Not a directory: .*inputs"):
        store.create("inputs/new", b"data")
