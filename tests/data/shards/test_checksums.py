import os

from panurge.data.shards import checksums
from panurge.data.shards.checksums import UNREADABLE_DIGEST, compute_cached_digests
from panurge.storage.filesystem import read_stamps


def test_a_new_file_causes_few_others_to_be_hashed_and_a_transient_fault_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_MEAN_FILES_PER_TASK", 10)
    paths = [tmp_path / str(index) for index in reversed(range(1001))]
    for path in paths:
        path.write_text(path.name)
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, _: not path.endswith("/7"))
        assert UNREADABLE_DIGEST in compute_cached_digests(read_stamps(map(str, paths[1:]))).values()
    hashed_uris = []

    def map_and_record(function, tasks):
        hashed_uris.extend(uri for task in tasks for uri in task)
        return map(function, tasks)

    digests = compute_cached_digests(read_stamps(map(str, paths)), map_and_record)
    assert len(set(digests.values()) - {UNREADABLE_DIGEST}) == 1001
    assert len(hashed_uris) < 300
