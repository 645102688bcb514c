"""Audio and video files in which every second has its own pitch."""

from fractions import Fraction

import av
import numpy as np

RATE = 16_000


def make_scale(seconds, rate=RATE, first_second=0):
    """Return a signal whose second N holds a tone of 300 + 200 N Hz."""
    times = np.arange(seconds * rate) / rate
    return (0.3 * np.sin(2 * np.pi * (300 + 200 * (np.floor(times) + first_second)) * times)).astype(np.float32)


def identify_second(samples):
    """Return the second of `make_scale` that `samples` come from, or None for silence."""
    frequency = np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)
    return round((frequency - 300) / 200) if samples.std() > 0.01 else None


def identify_seconds(samples):
    starts = range(0, len(samples) - RATE // 2, RATE)
    return [identify_second(samples[start + RATE // 4 : start + RATE * 3 // 4]) for start in starts]


def write_media(
    path, tracks, codec="aac", rate=RATE, video_seconds=0, dropped_seconds=(), default_track=None, **options
):
    """Write `tracks`, each of shape ([channel_count,] sample_count), to `path`. `options` go to the muxer."""
    tracks = [np.atleast_2d(track) for track in tracks]
    with av.open(path, "w", options=options) as container:
        if video_seconds:
            video = container.add_stream("mpeg4", rate=5)
            video.cctx.width = video.cctx.height = 32
        streams = [container.add_stream(codec, rate=rate, layout=f"{len(track)}c") for track in tracks]
        if default_track is not None:
            streams[default_track].disposition = av.stream.Disposition.default
        packets = []
        for index in range(5 * video_seconds):
            picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), format="rgb24")
            picture.pts = index
            packets += video.encode(picture)
        for stream, track in zip(streams, tracks, strict=True):
            encoded = []
            for start in range(0, track.shape[1], 1000):
                samples = track[:, start : start + 1000].copy()
                frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=f"{len(track)}c")
                frame.sample_rate = rate
                frame.time_base = Fraction(1, rate)
                frame.pts = start
                encoded += stream.encode(frame)
            encoded += stream.encode(None)
            packets += [packet for packet in encoded if int(packet.pts * packet.time_base) not in dropped_seconds]
        container.mux(sorted(packets, key=lambda packet: packet.pts * packet.time_base))
    return path


def truncate_to_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path


def write_joined_mp3(path, formats):
    """Concatenate one 3-second MP3 for each (sample_rate, channel_count) in `formats`."""
    parts = []
    for index, (rate, channel_count) in enumerate(formats):
        track = np.tile(make_scale(3, rate, 3 * index), (channel_count, 1))
        parts.append(write_media(path, [track], "mp3", rate).read_bytes())
    path.write_bytes(b"".join(parts))
    return path


def make_modulated_noise(seconds):
    """Return a stand-in for speech without pauses: noise whose amplitude varies four times a second."""
    times = np.arange(int(seconds * RATE)) / RATE
    noise = np.random.default_rng(0).normal(0, 0.1, len(times))
    return (noise * (1.3 + np.sin(25 * times))).astype(np.float32)


def make_silence(seconds):
    return np.zeros(int(seconds * RATE), np.float32)
