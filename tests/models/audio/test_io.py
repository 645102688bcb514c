import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile

from panurge_models.audio import io
from panurge_models.audio.io import AudioReader, change_speed, from_pcm, read_audio, read_pcm, to_pcm
from panurge_models.errors import InputError
from panurge_models.inference.long_form import transcribe_recordings
from tests.support.media import RATE, identify_seconds, make_scale, truncate_to_half, write_joined_mp3, write_media


def make_tone(rate, seconds=2):
    times = np.arange(rate * seconds) / rate
    return (0.5 * np.sin(2 * np.pi * 440 * times) * np.hanning(len(times))).astype(np.float32)


def measure_pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 16_000 / len(samples)


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100, 48_000])
@pytest.mark.parametrize("channels", [1, 2])
def test_rate_and_channels_do_not_change_the_signal(tmp_path, rate, channels):
    soundfile.write(tmp_path / "a.wav", np.tile(make_tone(rate)[:, None], channels), rate)
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav"), make_tone(16_000), atol=1e-3)


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.webm", "libopus"), ("a.mp3", "mp3")])
def test_compressed_formats_are_decoded(tmp_path, name, codec):
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, rate=48_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.tile(make_tone(48_000), (2, 1)), format="fltp", layout="stereo")
        frame.sample_rate = 48_000
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    samples = read_audio(tmp_path / name)
    assert len(samples) == pytest.approx(32_000, abs=800)
    assert measure_pitch(samples) == pytest.approx(440, abs=2)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg"])
def test_truncated_file_is_rejected_by_name(tmp_path, name):
    path = tmp_path / name
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 160_000), 16_000)
    truncate_to_half(path)
    with pytest.raises(InputError, match=f"{name} is cut short"):
        read_audio(path)


def test_wav_written_to_a_pipe_is_not_reported_as_truncated(tmp_path):
    soundfile.write(tmp_path / "a.wav", make_tone(16_000), 16_000)
    data = bytearray((tmp_path / "a.wav").read_bytes())
    data[4:8] = data[40:44] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(data)
    assert len(read_audio(tmp_path / "a.wav")) == 32_000


@pytest.mark.parametrize("content", [b"", b"not audio", b"ffconcat version 1.0\nfile other.wav\n"])
def test_non_audio_file_is_rejected_without_opening_other_files(tmp_path, monkeypatch, content):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", make_tone(16_000), 16_000)
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.wav"):
        read_audio(tmp_path / "a.wav")


def test_headerless_samples_are_rejected_by_name(tmp_path):
    (tmp_path / "a.raw").write_bytes(bytes(32_000))
    with pytest.raises(InputError, match=r"a\.raw"):
        read_audio(tmp_path / "a.raw")


@pytest.mark.parametrize("speed", [0.9, 1.1])
def test_speed_changes_length_and_pitch(speed):
    changed = change_speed(make_tone(16_000), speed)
    assert len(changed) == int(32_000 / speed)
    assert measure_pitch(changed) == pytest.approx(440 * speed, abs=1)


@pytest.mark.parametrize(
    ("container_format", "codec", "options", "copy_count"),
    [("mp3", "mp3", {"write_xing": "0"}, 1), ("mp3", "mp3", {}, 3), ("ogg", "libopus", {}, 2)],
    ids=["no length", "joined", "chained"],
)
@pytest.mark.slow
def test_file_is_read_past_its_estimated_duration(tmp_path, container_format, codec, options, copy_count):
    # At a variable rate, a loud start makes an estimate of the length far too short.
    signal = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 48_000), make_tone(48_000, 9) / 999])
    with (tmp_path / "joined").open("wb") as joined_file:
        for _ in range(copy_count):
            with av.open(tmp_path / "part", "w", container_format, options) as container:
                stream = container.add_stream(codec, rate=48_000, layout="mono", options={"abr": "1"})
                frame = av.AudioFrame.from_ndarray(signal[None].astype(np.float32), format="fltp", layout="mono")
                frame.sample_rate = 48_000
                frame.pts = 0
                container.mux([*stream.encode(frame), *stream.encode(None)])
            joined_file.write((tmp_path / "part").read_bytes())
    assert len(read_audio(tmp_path / "joined")) / 16_000 == pytest.approx(10 * copy_count, abs=0.2)


def read_for_corpus(path, **options):
    return from_pcm(read_pcm(AudioReader(path, **options)))


def read_for_transcription(path):
    blocks = []

    def collect_blocks(batch):
        blocks.extend(batch)
        return [[] for _ in batch]

    (transcript,) = transcribe_recordings([path], 30, collect_blocks)
    if transcript.error:
        raise transcript.error
    return np.concatenate(blocks)


@pytest.fixture(params=[read_audio, read_for_corpus, read_for_transcription])
def read_samples(request):
    return request.param


@pytest.mark.parametrize(("name", "dropped"), [("a.mkv", [0]), ("a.mp4", [0]), ("a.mkv", [2]), ("a.ts", [0, 3])])
def test_samples_follow_the_video_timeline(tmp_path, read_samples, name, dropped):
    path = write_media(tmp_path / name, [make_scale(5)], video_seconds=5, dropped_seconds=dropped)
    assert identify_seconds(read_samples(path)) == [None if second in dropped else second for second in range(5)]


def test_a_selected_channel_is_read_across_a_gap(tmp_path):
    stereo = [make_scale(3), make_scale(3, first_second=5)]
    path = write_media(tmp_path / "a.mkv", [stereo], video_seconds=3, dropped_seconds=[1])
    assert identify_seconds(read_audio(path, channel=1)) == [5, None, 7]


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.8), (-1, 1), (1, 1, -1, -1), (1, -1, 0, 0, 0, 0)])
def test_channels_in_opposite_phase_do_not_cancel(tmp_path, read_samples, gains):
    soundfile.write(tmp_path / "a.wav", make_scale(2)[:, None] * gains, RATE)
    expected = make_scale(2) * np.abs(gains).mean() * gains[0]
    np.testing.assert_allclose(read_samples(tmp_path / "a.wav"), expected, atol=1e-3)


def test_polarity_is_corrected_after_a_louder_passage_in_phase_and_through_a_codec(tmp_path):
    left = make_scale(6) * np.repeat(np.float32([3, 3, 0.3, 0.3, 3, 3]), RATE)
    right = left * np.repeat(np.float32([1, 1, -1, -1, 1, 1]), RATE)
    assert identify_seconds(read_audio(write_media(tmp_path / "a.mp3", [[left, right]], "mp3"))) == list(range(6))


def test_independent_channels_are_averaged_despite_a_noise_floor_in_opposite_phase(tmp_path):
    rng = np.random.default_rng(0)
    stereo = np.concatenate([rng.normal(0, 3e-4, (RATE, 1)) * [1, -1], rng.normal(0, 0.1, (3 * RATE, 2))])
    soundfile.write(tmp_path / "a.wav", stereo, RATE, "FLOAT")
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav"), stereo.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
@pytest.mark.parametrize(("default_track", "expected"), [(None, [0, 1]), (0, [0, 1]), (1, [5, 6])])
def test_the_default_track_is_read(tmp_path, name, default_track, expected):
    tracks = [make_scale(2), [make_scale(2, first_second=5)] * 2]
    path = write_media(tmp_path / name, tracks, video_seconds=2, default_track=default_track)
    assert identify_seconds(read_audio(path)) == expected


@pytest.mark.parametrize(
    ("name", "codec", "video_seconds", "seconds"),
    [
        ("a.mp3", "mp3", 0, 10),
        ("a.mp3", "mp3", 0, 1),
        ("a.mkv", "aac", 10, 10),
        ("a.webm", "libopus", 0, 10),
        ("a.avi", "mp3", 10, 10),
    ],
)
@pytest.mark.slow
def test_a_truncated_container_is_rejected(tmp_path, read_samples, name, codec, video_seconds, seconds):
    path = write_media(tmp_path / name, [make_scale(seconds)], codec, video_seconds=video_seconds)
    assert len(read_audio(path)) / RATE == pytest.approx(seconds, abs=0.3)
    with pytest.raises(InputError, match=f"{name} is cut short: it ends at"):
        read_samples(truncate_to_half(path))


def test_a_truncated_mp4_with_its_index_at_the_start_is_rejected(tmp_path):
    path = write_media(tmp_path / "a.mp4", [make_scale(10)], video_seconds=10, movflags="faststart")
    data = path.read_bytes()
    for size in range(len(data) // 2, len(data) // 2 + 1000, 100):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match=r"a\.mp4 is cut short"):
            read_audio(path)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.mkv", "aac", {}), ("a.mp4", "aac", {}), ("a.avi", "mp3", {}), ("a.mkv", "pcm_s16le", {"live": "1"})],
)
def test_a_video_that_outlasts_its_audio_is_not_truncated(tmp_path, name, codec, options):
    path = write_media(tmp_path / name, [make_scale(2)], codec, video_seconds=20, **options)
    assert identify_seconds(read_audio(path)) == [0, 1]


def test_an_overestimated_duration_is_neither_a_truncation_nor_over_the_limit(tmp_path):
    """With no Xing header, FFmpeg divides the file's size by the bit rate of its first frames."""
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 3 * 48_000).astype(np.float32)
    low_bit_rate, high_bit_rate = (
        write_media(tmp_path / "a.mp3", [noise], "mp3", rate, write_xing="0").read_bytes() for rate in (8000, 48_000)
    )
    path = tmp_path / "a.mp3"
    path.write_bytes(low_bit_rate + high_bit_rate * 3)
    with av.open(path) as container:
        assert container.duration / av.time_base > 35
    assert len(read_for_corpus(path, max_seconds=30)) / RATE == pytest.approx(27, abs=0.5)


@pytest.mark.parametrize("peak", [1.1, 1.9, 32_768])
@pytest.mark.parametrize("name", ["a.wav", "a.mkv"])
def test_float_pcm_above_full_scale_is_not_clipped(tmp_path, read_samples, name, peak):
    expected = make_tone(RATE) / np.abs(make_tone(RATE)).max()
    path = write_media(tmp_path / name, [expected * peak], "pcm_f32le")
    np.testing.assert_allclose(read_samples(path), expected, atol=1e-4)


@pytest.mark.parametrize(
    "formats", [[(44_100, 1), (22_050, 1)], [(16_000, 1), (48_000, 2)], [(48_000, 2), (48_000, 1)]]
)
@pytest.mark.slow
def test_joined_mp3s_of_different_formats_are_read_whole(tmp_path, read_samples, formats):
    assert identify_seconds(read_samples(write_joined_mp3(tmp_path / "a.mp3", formats))) == list(range(6))


def write_25_hour_wav(path):
    """Write a sparse file, which takes no disk space."""
    soundfile.write(path, np.zeros(0), 8000, "PCM_U8")
    data_size = 25 * 3600 * 8000
    header = bytearray(path.read_bytes())
    header[4:8] = (data_size + 36).to_bytes(4, "little")
    header[40:44] = data_size.to_bytes(4, "little")
    with path.open("wb") as file:
        file.write(header)
        file.truncate(44 + data_size)


def write_25_hour_mkv(path):
    """Write one second of audio at the start of every hour."""
    with av.open(path, "w") as container:
        stream = container.add_stream("pcm_s16le", rate=RATE, layout="mono")
        for hour in range(26):
            frame = av.AudioFrame.from_ndarray(make_scale(1)[None], format="flt", layout="mono")
            frame.sample_rate = RATE
            frame.time_base = Fraction(1, RATE)
            frame.pts = hour * 3600 * RATE
            container.mux(stream.encode(frame))


@pytest.mark.parametrize(("name", "write"), [("a.wav", write_25_hour_wav), ("a.mkv", write_25_hour_mkv)])
def test_a_recording_over_the_limit_is_rejected_from_its_header(tmp_path, name, write):
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} lasts more than 24 hours"):
        next(iter(AudioReader(tmp_path / name, max_seconds=24 * 3600)))


@pytest.mark.slow
def test_a_recording_of_unknown_duration_is_measured_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(io, "_MAX_BUFFERED_SAMPLES", 10 * RATE)
    path = write_media(tmp_path / "a.mkv", [np.tile(make_scale(2), 60)], "flac", live="1")
    np.testing.assert_array_equal(read_pcm(AudioReader(path)), to_pcm(read_audio(path)))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="lasts more than"):
            read_pcm(AudioReader(path, max_seconds=100))
        assert tracemalloc.get_traced_memory()[1] < 100 * RATE, "half the size of the 16-bit samples"
    finally:
        tracemalloc.stop()
