import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile

from panurge_models.inference.long_form import transcribe_recordings
from tests.support.media import RATE, make_modulated_noise, make_silence


def decode_loud_spans(blocks):
    """Stand in for a model: return one word for each block, from its first loud sample to its last."""
    spans = [np.flatnonzero(np.abs(block) > 0.05)[[0, -1]] / RATE for block in blocks]
    return [[{"word": "bruit", "start": start, "end": end, "conf": 1.0}] for start, end in spans]


def transcribe(recording, **options):
    (transcript,) = transcribe_recordings([recording], 30, decode_loud_spans, **options)
    return transcript


NON_SPEECH_SIGNALS = {
    "zeros": lambda rng: make_silence(70),
    "offset": lambda rng: make_silence(0.5) + 0.2,
    "hiss": lambda rng: rng.normal(0, 0.01, 70 * RATE),
    "click": lambda rng: rng.normal(0, 0.01, 70 * RATE) + (np.arange(70 * RATE) == 800),
    "rumble": lambda rng: rng.normal(0, 1e-4, 70 * RATE).cumsum(),
    "hum": lambda rng: 0.1 * np.sin(np.arange(70 * RATE) * 2 * np.pi * 50 / RATE),
}


@pytest.mark.parametrize("signal", NON_SPEECH_SIGNALS)
def test_silence_and_stationary_noise_give_no_words(signal):
    transcript = transcribe(NON_SPEECH_SIGNALS[signal](np.random.default_rng(0)))
    assert transcript.words == []
    assert transcript.error is None


def test_timestamps_include_the_removed_silences():
    parts = [make_silence(100), make_modulated_noise(2), make_silence(5), make_modulated_noise(3), make_silence(40)]
    words = transcribe(np.concatenate(parts)).words
    assert [word["start"] for word in words] == pytest.approx([100, 107], abs=0.05)
    assert [word["end"] for word in words] == pytest.approx([102, 110], abs=0.05)


def test_timestamps_follow_a_video_whose_audio_starts_late_and_has_a_gap(tmp_path):
    with av.open(tmp_path / "talk.mkv", "w") as container:
        video = container.add_stream("mpeg4", rate=1)
        audio = container.add_stream("pcm_s16le", rate=RATE, layout="mono")
        video.cctx.width = video.cctx.height = 32
        for second in range(14):
            picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), format="rgb24")
            picture.pts = second
            container.mux(video.encode(picture))
            if second in (4, 10):
                frame = av.AudioFrame.from_ndarray(make_modulated_noise(1)[None], format="flt", layout="mono")
                frame.sample_rate = RATE
                frame.time_base = Fraction(1, RATE)
                frame.pts = second * RATE
                container.mux(audio.encode(frame))
        container.mux([*video.encode(None), *audio.encode(None)])
    words = transcribe(tmp_path / "talk.mkv").words
    assert [word["start"] for word in words] == pytest.approx([4, 10], abs=0.05)


def test_unreadable_files_get_an_error_and_the_others_are_transcribed(tmp_path):
    for name, seconds in (("a.wav", 2), ("truncated.wav", 150), ("b.flac", 3), ("empty.wav", 0)):
        soundfile.write(tmp_path / name, np.tile(make_modulated_noise(1), seconds), RATE)
    (tmp_path / "truncated.wav").write_bytes((tmp_path / "truncated.wav").read_bytes()[:-100_000])
    names = ["a.wav", "truncated.wav", "missing.wav", "b.flac", "empty.wav"]
    # With this pool size, part of the truncated file is decoded before its error is raised.
    results = transcribe_recordings([tmp_path / name for name in names], 30, decode_loud_spans, pool_seconds=60)
    transcripts = dict(zip(names, results, strict=True))
    end_seconds = [[round(word["end"]) for word in transcript.words] for transcript in transcripts.values()]
    assert end_seconds == [[2], [], [], [3], []]
    names_in_errors = [name for name, transcript in transcripts.items() if name in str(transcript.error)]
    assert names_in_errors == ["truncated.wav", "missing.wav", "empty.wav"]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_recording(tmp_path):
    path = tmp_path / "long.wav"

    def measure_peak_bytes(minutes):
        soundfile.write(path, np.tile(make_modulated_noise(60), minutes), RATE)
        tracemalloc.start()
        try:
            transcript = transcribe(path, pool_seconds=90)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert transcript.words[-1]["end"] == pytest.approx(minutes * 60, abs=0.1)
        return peak_bytes

    assert measure_peak_bytes(40) < 1.2 * measure_peak_bytes(4)
