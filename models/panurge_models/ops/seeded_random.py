"""Random numbers that are a function of an utterance's seed, computed for a whole batch at once.

Building one NumPy generator for each utterance takes longer than a GPU's update of a small model.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

Seeds = Sequence[tuple[int, ...]]
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class Stream(IntEnum):
    """Each use of an utterance's seed has independent numbers."""

    TIME_MASKS = 0
    FREQUENCY_MASKS = 1
    ATTENTION_CHUNKS = 2


def _hash_counters(states: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Return output number `counters`, from 0, of the SplitMix64 generators that start at `states`."""
    bits = states + (counters + np.uint64(1)) * _GOLDEN_GAMMA
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def sample_uniform(seeds: Seeds, stream: Stream, count: int) -> np.ndarray:
    """Return (seeds, `count`) numbers in [0, 1). A row depends on its seed alone, and a larger `count` extends it."""
    states = np.full(len(seeds), stream, np.uint64)
    for column in np.array([[part % (1 << 64) for part in seed] for seed in seeds], np.uint64).T:
        states = _hash_counters(states, column)
    return (_hash_counters(states[:, None], np.arange(count, dtype=np.uint64)) >> 11) * 2.0**-53
