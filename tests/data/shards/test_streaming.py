"""The shuffle window is 1/16 of its real size here. benchmarks/streaming.py measures the real size."""

import os

import numpy as np
import pytest
import torch

from panurge.data.registry import read_corpus
from panurge.data.shards.writer import SplitWriter
from panurge.storage import open_store
from panurge.training.dataloading import batch_sampler
from panurge_models.errors import InputError
from tests.support import faults
from tests.support.streaming import STREAMING_OVERRIDES, count_shard_fetches, track_peak_cache_size, write_long_corpus
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

SMALL_WINDOW = {"_WINDOW_SHARDS": 2, "_POOL_UTTERANCES": 256}
SHARD_COUNT = 40
EPOCH_COUNT = 2


def shrink_window():
    vars(batch_sampler).update(SMALL_WINDOW)


def shrink_window_and_kill_worker():
    shrink_window()
    faults.kill_before_update(30)()


def test_a_quarter_size_cache_gives_the_weights_of_a_local_run_and_fetches_each_shard_once_per_epoch(
    tmp_path, s3, monkeypatch
):
    for name, value in SMALL_WINDOW.items():
        monkeypatch.setattr(batch_sampler, name, value)
    corpus = write_long_corpus(tmp_path / "corpus", SHARD_COUNT * 128)
    settings = STREAMING_OVERRIDES | {
        "train.effective_batch": 256,
        "train.max_updates": EPOCH_COUNT * SHARD_COUNT // 2,
        "train.checkpoint_every_updates": 4,
        "cluster.micro_batch_seconds": 12,
    }
    local_job = LocalJob(tmp_path / "local", corpus, settings)
    s3_job = LocalJob(tmp_path / "remote", corpus, settings | {"storage": s3})
    local_job.run(worker_count=2, worker_setup=shrink_window)
    (train_split,) = local_job.make_plan().dataset.splits["train"].parts
    s3_store = s3_job.store
    for key in local_job.store.list_keys("inputs"):
        s3_store.upload(local_job.store.root / key, key)

    cache_directory = tmp_path / "node"
    split_bytes = train_split.shard_bytes.sum()
    monkeypatch.setenv("PANURGE_CACHE", str(cache_directory))
    monkeypatch.setenv("PANURGE_CACHE_GB", str(split_bytes / 8 / 1e9))
    with pytest.raises(InputError, match=r"too small for the shuffle window: the job needs 0.00\d+ GB"):
        s3_job.make_plan()

    limit_bytes = split_bytes / 4
    monkeypatch.setenv("PANURGE_CACHE_GB", str(limit_bytes / 1e9))
    with (
        count_shard_fetches(os.environ["AWS_ENDPOINT_URL"], train_split) as (endpoint, fetch_counts),
        track_peak_cache_size(cache_directory) as peak_bytes,
    ):
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        s3_job.run(worker_count=2, worker_setup=shrink_window_and_kill_worker)
        s3_job.run(worker_count=2, worker_setup=shrink_window)
        actual_weights = s3_job.load_checkpoint().weights
    torch.testing.assert_close(actual_weights, local_job.load_checkpoint().weights, rtol=0, atol=0)
    assert len(fetch_counts) == SHARD_COUNT
    assert 0.8 < fetch_counts.total() / SHARD_COUNT / EPOCH_COUNT < 1.1
    assert limit_bytes / 2 < peak_bytes[0] <= limit_bytes


@pytest.mark.parametrize("fault", ["damaged copy", "no capacity"])
def test_the_store_is_read_when_the_cache_fails(corpus, s3, tmp_path, monkeypatch, fault):
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path))
    split = SplitWriter(read_corpus(corpus).splits["train"]).run(open_store(s3))
    expected = split.read_waveform(3)
    cached_path = split.get_shard(0).path
    if fault == "no capacity":
        cached_path.unlink()
        monkeypatch.setenv("PANURGE_CACHE_GB", "5e-5")
    else:
        cached_path.write_bytes(cached_path.read_bytes()[::-1])
    np.testing.assert_array_equal(split.read_waveform(3), expected)
    assert not list(tmp_path.glob("shards/*"))


def test_an_oversubscribed_cache_downloads_each_shard_only_once(tmp_path, s3, monkeypatch):
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "node"))
    corpus = write_long_corpus(tmp_path / "corpus", 4 * 128)
    split = SplitWriter(read_corpus(corpus).splits["train"]).run(open_store(s3))
    monkeypatch.setenv("PANURGE_CACHE_GB", str(split.shard_bytes.sum() / 2 / 1e9))
    downloaded_keys = []
    read = split.store.read

    def record_read(key):
        downloaded_keys.append(key)
        return read(key)

    monkeypatch.setattr(split.store, "read", record_read)
    assert all(len(split.read_waveform(row)) for row in range(100))
    assert len(downloaded_keys) == 4
