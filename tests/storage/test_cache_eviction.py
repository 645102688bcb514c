import subprocess
import sys
from pathlib import Path

import pytest

from panurge.data.shards.input_cache import get_cached_directory
from panurge.storage.cache_eviction import ensure_capacity
from panurge_models.errors import InputError

# Pins the entries that its arguments name, creates a temporary file, and blocks.
READER_SCRIPT = """
import sys
from panurge.data.shards.input_cache import get_cached_directory
from panurge.storage.cache_eviction import open_scratch_directory
for name in sys.argv[1:]:
    get_cached_directory(name, lambda directory: (directory / "shard").write_bytes(bytes(1000)))
with open_scratch_directory() as directory:
    (directory / "temporary file").touch()
    print(flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """A cache that holds four entries."""
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path))
    monkeypatch.setenv("PANURGE_CACHE_GB", "4.5e-6")
    return tmp_path


def list_entry_names(cache_directory):
    return {path.parent.name for path in cache_directory.glob("inputs/*/shard")}


def start_reader(*names):
    command = [sys.executable, "-c", READER_SCRIPT, *names]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def use_entry(name):
    get_cached_directory(name, lambda directory: (directory / "shard").write_bytes(bytes(1000)), lambda: 1000)


@pytest.mark.slow
def test_the_least_recently_used_entry_is_evicted_unless_a_live_process_has_pinned_it(cache_directory):
    with start_reader("oldest") as live_process:
        with start_reader("old", "used again", "older", "old") as killed_process:
            killed_process.kill()
        use_entry("used again")
        use_entry("new")
        assert list_entry_names(cache_directory) == {"oldest", "old", "used again", "new"}
        assert len(list(cache_directory.rglob("temporary file"))) == 1, "that of the killed process must be removed"

        use_entry("newer")
        with pytest.raises(InputError, match=r"jobs need 5e-06 GB, and PANURGE_CACHE_GB is 4\.5e-06"):
            use_entry("too many")
        assert list_entry_names(cache_directory) == {"oldest", "used again", "new", "newer"}
        live_process.kill()


def test_an_entry_that_another_process_removes_during_a_scan_is_skipped(cache_directory, monkeypatch):
    entry = cache_directory / "inputs/damaged"
    entry.mkdir(parents=True)
    is_directory = Path.is_dir

    def check_then_remove(path):
        result = is_directory(path)
        if path == entry:
            entry.rmdir()
        return result

    monkeypatch.setattr(Path, "is_dir", check_then_remove)
    assert ensure_capacity(1000)
    assert not entry.exists()


@pytest.mark.parametrize("limit", ["200G", "0", "nan", "1,5"])
def test_a_limit_that_is_not_a_positive_number_is_rejected(monkeypatch, limit):
    monkeypatch.setenv("PANURGE_CACHE_GB", limit)
    with pytest.raises(InputError, match="takes a number of gigabytes"):
        use_entry("any")
