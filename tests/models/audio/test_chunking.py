import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from panurge_models.audio.chunking import split_into_blocks
from tests.support.media import RATE, make_modulated_noise, make_silence


@pytest.mark.slow
@given(st.floats(0.1, 40), st.sampled_from([1, 3.5, 30]), st.sampled_from([1000, 100_000, 10**7]))
def test_blocks_partition_the_audio_within_the_duration_limits(seconds, max_seconds, chunk_samples):
    audio = make_modulated_noise(seconds)
    max_samples = max_seconds * RATE
    blocks = list(split_into_blocks(np.array_split(audio, 1 + len(audio) // chunk_samples), max_seconds))
    lengths = [len(block.samples) for block in blocks]
    assert np.array_equal(np.concatenate([block.samples for block in blocks]), audio)
    assert [block.start for block in blocks] == [0, *itertools.accumulate(lengths[:-1])]
    assert max(lengths) <= max_samples
    if len(audio) <= max_samples:
        assert len(blocks) == 1
    else:
        assert min(lengths) >= max_samples / 4


def test_split_falls_in_a_pause_and_not_in_a_shorter_silence():
    short_silence = make_silence(0.05)
    pause = make_modulated_noise(0.3) / 20
    parts = [make_modulated_noise(18), short_silence, make_modulated_noise(4), pause, make_modulated_noise(25)]
    first, second = split_into_blocks([np.concatenate(parts)], 30)
    assert first.start == 0
    assert 22.05 < second.start / RATE < 22.35


def test_quiet_speech_is_kept():
    blocks = split_into_blocks([make_modulated_noise(5) / 100], 30)
    assert sum(len(block.samples) for block in blocks) == 5 * RATE


def test_speech_is_kept_under_a_hum_ten_times_as_loud():
    hum = np.sin(np.arange(20 * RATE) * 2 * np.pi * 50 / RATE) / 2
    assert len(list(split_into_blocks([make_modulated_noise(20) / 4 + hum], 30))) == 1
