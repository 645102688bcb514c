import numpy as np
import pytest

from panurge_models.ops.seeded_random import Stream, _hash_counters, sample_uniform


def test_the_hash_gives_the_published_sequence_of_splitmix64():
    actual = _hash_counters(np.array([1234567], np.uint64), np.arange(3, dtype=np.uint64))
    assert actual.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_adjacent_seeds_and_streams_are_uniform_and_uncorrelated():
    samples = np.concatenate(
        [
            sample_uniform([(seed, 3, epoch, row) for row in range(5000)], stream, 2)
            for seed in (0, 1, 1 << 70 | 2)
            for epoch in (0, 1)
            for stream in Stream
        ],
        axis=1,
    )
    assert len(np.unique(samples)) == samples.size
    assert np.histogram(samples, 10, (0, 1))[0] / samples.size == pytest.approx(0.1, abs=0.003)
    correlations = np.corrcoef(np.hstack([samples[1:], samples[:-1]]).T)
    assert np.abs(np.triu(correlations, 1)).max() < 0.07
