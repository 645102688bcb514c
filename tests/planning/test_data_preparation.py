import threading

import numpy as np
import pytest

from panurge.data.registry import read_corpus
from panurge.data.shards import dataset
from panurge.planning.data_preparation import prepare_scored_split
from panurge.storage.cache_eviction import CacheCapacityError


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def prepare_test_split(corpus):
    return prepare_scored_split(read_corpus(corpus), "test", None, "translation")


def reverse_bytes(path):
    path.write_bytes(path.read_bytes()[::-1])


@pytest.mark.parametrize("pattern", ["digests/*.sha256", "digests/*.manifest", "inputs/*/shards/000000"])
def test_a_scored_split_is_rebuilt_from_damaged_checksums_and_shards(corpus, cache_directory, pattern):
    original = prepare_test_split(corpus)
    expected_waveform = original.read_waveform(0)
    paths = list(cache_directory.glob(pattern))
    assert paths
    for path in paths:
        reverse_bytes(path)
    rebuilt = prepare_test_split(corpus)
    assert rebuilt.fingerprint == original.fingerprint
    np.testing.assert_array_equal(rebuilt.read_waveform(0), expected_waveform)


def test_two_commands_that_find_a_damaged_split_delete_it_once(corpus, cache_directory, monkeypatch):
    prepare_test_split(corpus)
    reverse_bytes(next(cache_directory.glob("inputs/*/shards/000000")))
    other_command = threading.Thread(target=prepare_test_split, args=[corpus])
    deleted_prefixes = []
    delete_prefix = dataset.delete_prefix

    def delete_after_the_other_command(store, prefix):
        deleted_prefixes.append(prefix)
        if len(deleted_prefixes) == 1:
            other_command.start()
            other_command.join(timeout=0.5)
        delete_prefix(store, prefix)

    monkeypatch.setattr(dataset, "delete_prefix", delete_after_the_other_command)
    prepare_test_split(corpus)
    other_command.join()
    assert len(deleted_prefixes) == 1


def test_a_failed_write_of_a_scored_split_is_reported_as_the_caches(corpus, cache_directory):
    shards_directory = cache_directory / "inputs" / prepare_test_split(corpus).fingerprint / "shards"
    shards_directory.rename(shards_directory.with_name("moved"))
    shards_directory.touch()
    with pytest.raises(CacheCapacityError, match=r"Not a directory.*move it with PANURGE_CACHE"):
        prepare_test_split(corpus)
