import hashlib
import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from panurge.training.dataloading.batch_sampler import MicroBatching
from tests.support.training import PACKED_BATCHING, build_sampler, compute_worker_costs

PADDED_BATCHING = MicroBatching(120, is_padded=True)


def get_items(update):
    return sorted(item for batch in update.micro_batches for item in batch.items)


def sample_items(sampler, update_count):
    """Return the sorted items of each of the first `update_count` updates."""
    return [get_items(update) for update in sampler.iterate_updates(0, update_count)]


@given(st.integers(1, 200), st.integers(1, 70))
def test_every_update_is_full_and_every_epoch_has_each_utterance_once(row_count, effective_batch):
    effective_batch = min(effective_batch, row_count)
    sampler = build_sampler(row_count, effective_batch=effective_batch)
    updates = sample_items(sampler, 3 * row_count // effective_batch + 1)
    assert {len(items) for items in updates} == {effective_batch}
    use_counts = Counter((item.epoch, item.row) for items in updates for item in items)
    assert set(use_counts.values()) == {1}
    assert use_counts.keys() >= set(itertools.product(range(2), range(row_count)))


@given(st.integers(0, 40), st.sampled_from([{"effective_batch": 16}, {"effective_batch_seconds": 100.0}]))
def test_update_depends_only_on_its_number(completed_updates, size_settings):
    sampler = build_sampler(100, augment={"speeds": [0.9, 1.1]}, **size_settings)
    last_update = completed_updates + 3
    expected = list(sampler.iterate_updates(0, last_update))[completed_updates:]
    assert len(expected) == 3
    assert list(sampler.iterate_updates(completed_updates, last_update)) == expected


def test_update_depends_on_the_seed_and_not_on_the_micro_batching():
    expected = sample_items(build_sampler(300), 6)
    assert sample_items(build_sampler(300, MicroBatching(7)), 6) == expected
    assert sample_items(build_sampler(300, PADDED_BATCHING), 6) == expected
    assert sample_items(build_sampler(300, seed=2), 6) != expected


@pytest.mark.parametrize("batching", [PACKED_BATCHING, PADDED_BATCHING, MicroBatching(4000, worker_count=2)])
@pytest.mark.parametrize(
    ("size_settings", "expected_digest"),
    [({"effective_batch": 64}, "89187d2406e92908"), ({"effective_batch_seconds": 400.0}, "0adc9baa986fc7cd")],
)
def test_updates_have_the_utterances_speeds_and_mask_seeds_of_release_0_8_0(batching, size_settings, expected_digest):
    """The digests come from that release's sampler. Trial ids assume that they never change."""
    sampler = build_sampler(6000, batching, augment={"speeds": [0.9, 1.0, 1.1]}, **size_settings)
    contents = [
        sorted(
            (item.row, item.epoch, item.speed, mask_seed)
            for batch in update.micro_batches
            for item, mask_seed in zip(batch.items, batch.mask_seeds, strict=True)
        )
        for update in sampler.iterate_updates(0, 200)
    ]
    assert hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:16] == expected_digest


def test_batch_size_in_seconds_holds_on_average_and_drops_no_utterance():
    updates = sample_items(build_sampler(3000, effective_batch_seconds=400.0), 100)
    durations = [sum(item.seconds for item in items) for items in updates]
    assert np.mean(durations) == pytest.approx(400, rel=0.01)
    assert np.std(durations) < 40
    assert sorted(item.row for items in updates for item in items if item.epoch == 0) == list(range(3000))


@pytest.mark.parametrize("effective_batch", [64, 128, 256])
def test_padding_stays_under_six_percent_while_updates_mix_durations(effective_batch):
    updates = list(build_sampler(30_000, PADDED_BATCHING, effective_batch=effective_batch).iterate_updates(0, 100))
    batches = [batch for update in updates for batch in update.micro_batches]
    audio_seconds = sum(item.seconds for batch in batches for item in batch.items)
    assert 1 - audio_seconds / sum(batch.padded_seconds for batch in batches) < 0.06
    assert max(batch.padded_seconds for batch in batches) <= 120
    assert min(np.ptp([item.seconds for item in get_items(update)]) for update in updates) > 4


@pytest.mark.parametrize("worker_count", [None, 1])
def test_update_that_fits_is_one_micro_batch_without_padding(worker_count):
    sampler = build_sampler(30_000, MicroBatching(4000, worker_count=worker_count), effective_batch=64)
    for update in sampler.iterate_updates(0, 100):
        (batch,) = update.micro_batches
        assert len(batch.items) == 64
        assert not batch.is_padded
        assert batch.padded_seconds == sum(item.seconds for item in batch.items)


@pytest.mark.parametrize(("effective_batch", "worker_count"), [(64, 2), (64, 3), (64, 4), (256, 8)])
def test_each_worker_gets_one_micro_batch_with_costs_within_three_percent(effective_batch, worker_count):
    sampler = build_sampler(30_000, MicroBatching(4000, worker_count=worker_count), effective_batch=effective_batch)
    for update in sampler.iterate_updates(0, 100):
        assert len(update.micro_batches) == worker_count
        for rank, equal_counts in itertools.product(range(worker_count), (False, True)):
            assert [batch.weight for batch in update.get_worker_batches(rank, worker_count, equal_counts)] == [1]
        costs = compute_worker_costs(update, worker_count)
        assert max(costs) < 1.03 * min(costs)


@given(st.floats(0.5, 500), st.booleans(), st.sampled_from([None, 1, 2, 3, 8]), st.integers(1, 70))
def test_micro_batch_fits_max_seconds_or_is_one_utterance(max_seconds, is_padded, worker_count, effective_batch):
    sampler = build_sampler(300, MicroBatching(max_seconds, is_padded, worker_count), effective_batch=effective_batch)
    for update in sampler.iterate_updates(0, 3):
        items = get_items(update)
        assert len(items) == effective_batch
        assert len(set(items)) == effective_batch
        for batch in update.micro_batches:
            assert batch.is_padded == is_padded
            if len(batch.items) != 1:
                assert 0 < batch.padded_seconds <= max_seconds + 1e-9


@given(st.integers(1, 9), st.booleans(), st.sampled_from([5, 60, 5000]), st.booleans())
def test_workers_receive_each_utterance_of_an_update_once(worker_count, equal_counts, max_seconds, is_padded):
    update = next(build_sampler(50, MicroBatching(max_seconds, is_padded), effective_batch=20).iterate_updates(0, 1))
    batches_by_rank = [update.get_worker_batches(rank, worker_count, equal_counts) for rank in range(worker_count)]
    items = [item for batches in batches_by_rank for batch in batches if batch.weight for item in batch.items]
    assert sorted(items) == get_items(update)
    batch_counts = set(map(len, batches_by_rank))
    assert min(batch_counts) > 0
    if equal_counts:
        assert len(batch_counts) == 1
