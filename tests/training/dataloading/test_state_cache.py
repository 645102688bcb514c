"""Frozen stages of the encoder are computed once, and caching them changes no result."""

import pytest
import torch
from filelock import FileLock

from panurge.storage.cache_eviction import get_manifest_path
from panurge.training.dataloading import state_cache
from panurge.training.dataloading.feature_sources import FeatureSource, OnTheFlyFeatureSource
from panurge.training.dataloading.state_cache import CachedStates, ResidentStates
from panurge_models.ops.kernels import Kernels
from panurge_models.ops.packed_batch import CPU
from tests.support import faults
from tests.support.comparison import compute_max_difference
from tests.support.encoders import load_test_encoder
from tests.support.training import STOCHASTIC_SETTINGS, train_job
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

TWO_SPEEDS = {"speeds": [0.9, 1.1]}
UNFROZEN_SETTINGS = STOCHASTIC_SETTINGS | {
    "train.freeze_encoder_updates": 0,
    "train.freeze_convolutions": None,
    "train.max_updates": 8,
}
TOP_LAYER_SETTINGS = {"train.tune_encoder_layers": 1, "train.augment": {"time_mask": 0.0} | TWO_SPEEDS}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def make_empty_cache(tmp_path, corpus, encoder):
    """Return a factory of an unfilled `CachedStates` with two files: one shard at two speeds."""

    def make_cache(precision="fp32", layers="last"):
        (trial,) = LocalJob(tmp_path, corpus).make_plan().trials.values()
        model = load_test_encoder(encoder(), layers)
        live = OnTheFlyFeatureSource(FeatureSource(trial.stage.dataset.splits["train"], CPU), lambda: model, precision)
        return CachedStates(live, model.spec, [0.9, 1.0], tuning_key=[str(tmp_path)])

    return make_cache


def fill_cache(cached):
    cached.fill(Kernels.FAST, lambda *_: None)


def count_state_files(cache_directory):
    return len(list(cache_directory.glob("states/*/*.npy")))


def get_largest_file_bytes(cache_directory):
    return max(path.stat().st_size for path in cache_directory.glob("states/*/*"))


def test_resident_states_equal_the_cached_files(make_empty_cache):
    cached = make_empty_cache("bf16", "all")
    fill_cache(cached)
    utterances = [(7, 0.9), (0, 1.0), (28, 0.9), (7, 1.0)]
    resident, stored, live = (
        source.load(source.read(utterances), Kernels.FAST) for source in (ResidentStates(cached), cached, cached.live)
    )
    assert torch.equal(resident.values, stored.values)
    assert resident.layout.tolist() == live.layout.tolist()
    torch.testing.assert_close(resident.values, live.values, atol=0.2, rtol=0.05)


@pytest.mark.parametrize("damage", ["zeroed", "truncated", "without manifest"])
def test_only_damaged_files_are_recomputed(make_empty_cache, damage):
    cached = make_empty_cache()
    fill_cache(cached)
    damaged_path, intact_path = cached.shards
    expected = damaged_path.read_bytes()
    intact_inode = intact_path.stat().st_ino
    first_half = expected[: len(expected) // 2]
    damaged_path.write_bytes(first_half if damage == "truncated" else first_half.ljust(len(expected), b"\0"))
    if damage == "without manifest":
        get_manifest_path(damaged_path).unlink()

    fill_cache(cached)
    assert damaged_path.read_bytes() == expected
    assert intact_path.stat().st_ino == intact_inode


def test_warm_cache_verifies_each_file_once(make_empty_cache, monkeypatch):
    cached = make_empty_cache()
    fill_cache(cached)
    verified_paths = []
    verify_entry = state_cache.verify_entry

    def record_and_verify(path):
        verified_paths.append(path)
        return verify_entry(path)

    monkeypatch.setattr(state_cache, "verify_entry", record_and_verify)
    fill_cache(cached)
    assert sorted(verified_paths) == sorted(cached.shards)


def test_locked_file_is_deferred_and_then_computed(make_empty_cache):
    cached = make_empty_cache()
    locked_path, free_path = cached.shards
    lock = FileLock(locked_path.with_suffix(".lock"))
    lock.acquire()

    def release_once_free_file_exists(done_count, total_count):
        if free_path.exists():
            assert not locked_path.exists()
            lock.release()

    cached.fill(Kernels.FAST, release_once_free_file_exists)
    assert not lock.is_locked
    assert state_cache.verify_entry(locked_path)


def test_frozen_encoder_output_is_shared_by_trials_and_matches_live_states(
    tmp_path, corpus, encoder, cache_directory, monkeypatch
):
    settings = {"model.encoder": encoder(), "train.freeze_encoder_updates": "always", "train.max_updates": 8}
    cached_job = train_job(tmp_path / "cached", corpus, settings)
    assert count_state_files(cache_directory) == 3
    other_job = LocalJob(tmp_path / "other", corpus, settings)
    assert other_job.run("sweep.seeds=[2]", worker_setup=faults.forbid_encoder_loading()) == [0]

    small_cache_directory = tmp_path / "small"
    monkeypatch.setenv("PANURGE_CACHE", str(small_cache_directory))
    monkeypatch.setenv("PANURGE_CACHE_GB", "7e-5")
    live_job = train_job(tmp_path / "live", corpus, settings)
    assert get_largest_file_bytes(small_cache_directory) < get_largest_file_bytes(cache_directory), "train was cached"
    assert live_job.read_history().losses == pytest.approx(cached_job.read_history().losses, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "overrides", "zero_stage", "max_difference"),
    [
        ("pantagruel", {}, 3, 0),
        ("wav2vec2", {"train.precision": "bf16"}, 1, 0),
        ("hubert", TOP_LAYER_SETTINGS, 3, 1e-5),
        ("gemma", TOP_LAYER_SETTINGS, 2, 1e-5),
    ],
)
def test_cached_prefix_changes_no_weight_and_serves_the_next_trial(
    tmp_path, corpus, encoder, cache_directory, family, overrides, zero_stage, max_difference
):
    augment = STOCHASTIC_SETTINGS["train.augment"] | TWO_SPEEDS
    settings = UNFROZEN_SETTINGS | {"model.encoder": encoder(family), "train.augment": augment} | overrides
    cluster = {"worker_count": 2, "zero_stage": zero_stage}
    live_job = train_job(tmp_path / "live", corpus, settings, worker_setup=faults.disable_state_cache(0, 1), **cluster)
    assert not list(cache_directory.glob("states/*/*"))

    job = train_job(tmp_path / "cached", corpus, settings, **cluster)
    assert count_state_files(cache_directory) == 3, "train at two speeds, and dev"
    assert compute_max_difference(job.load_checkpoint().weights, live_job.load_checkpoint().weights) <= max_difference
    assert job.read_history().evaluations == live_job.read_history().evaluations
    assert job.run("sweep.seeds=[2]", worker_setup=faults.forbid_frozen_encoding()) == [0]


def test_zero3_ranks_do_not_deadlock_when_only_one_has_disk_space(tmp_path, corpus, encoder):
    settings = UNFROZEN_SETTINGS | {
        "model.encoder": encoder("pantagruel"),
        "train.tune_encoder_layers": 1,
        "train.max_updates": 4,
        "train.augment": {"time_mask": 0.0},
    }
    job = LocalJob(tmp_path, corpus, settings)
    assert job.run(worker_count=2, zero_stage=3, worker_setup=faults.disable_state_cache(1)) == [0, 0]


def test_cache_key_distinguishes_weights_stages_and_precisions(tmp_path, corpus, encoder, cache_directory):
    settings = {"model.encoder": encoder(), "train.freeze_encoder_updates": 0, "train.max_updates": 1}
    job = LocalJob(tmp_path, corpus, settings)
    expected_file_counts = {
        "sweep.seeds=[1]": 1,
        "model.encoder_layer=1": 1,  # the convolutions' output is the same whichever layer is read
        "train.tune_encoder_layers=1": 2,
        "train.precision=bf16": 3,
        f"model.encoder={encoder('xls-r')}": 4,
    }
    for override, expected_count in expected_file_counts.items():
        job.run(override)
        assert count_state_files(cache_directory) == expected_count, override


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fusion_reuses_the_main_encoders_states_bit_identically(tmp_path, corpus, encoder, monkeypatch, precision):
    settings = {
        "model.encoder": encoder(),
        "model.fuse": ["log-mel", str(encoder("whisper"))],
        "train.freeze_encoder_updates": "always",
        "train.precision": precision,
        "train.max_updates": 8,
    }
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "warm/cache"))
    warm_job = LocalJob(tmp_path / "warm", corpus, settings)
    warm_job.run("model.fuse=[]")
    warm_job.run(worker_setup=faults.forbid_main_encoder())

    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "cold/cache"))
    cold_job = train_job(tmp_path / "cold", corpus, settings)
    assert compute_max_difference(warm_job.load_checkpoint().weights, cold_job.load_checkpoint().weights) == 0
    assert warm_job.read_history().evaluations == cold_job.read_history().evaluations
