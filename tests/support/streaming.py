"""A corpus of many short utterances, and counters for shard downloads and for the size of a cache."""

import os
import threading
from collections import Counter
from contextlib import contextmanager, suppress

import numpy as np
import soundfile
from filelock import FileLock

from tests.support.corpora import SAMPLE_RATE, WORDS, synthesize_speech
from tests.support.s3 import run_proxy

# Encoder states of masked input cannot be cached, so training reads the shards at every update.
STREAMING_OVERRIDES = {"train.augment.spec_augment": {"time_masks": 1}, "train.eval_every_updates": 10**6}
_UTTERANCES_PER_RECORDING = 1000


def write_long_corpus(directory, train_count):
    """Write a corpus whose train split has `train_count` one-word utterances, as segments of long recordings."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for split, utterance_count in {"train": train_count, "dev": 8, "test": 8}.items():
        lines = ["audio\toffset\tduration\ttranscript\ttranslation"]
        for first_row in range(0, utterance_count, _UTTERANCES_PER_RECORDING):
            words = rng.choice(list(WORDS), min(_UTTERANCES_PER_RECORDING, utterance_count - first_row)).tolist()
            clips = [synthesize_speech([word], rng) for word in words]
            file_name = f"{split}{first_row}.wav"
            soundfile.write(directory / file_name, np.concatenate(clips), SAMPLE_RATE)
            offset = 0
            for word, clip in zip(words, clips, strict=True):
                lines.append(f"{file_name}\t{offset / SAMPLE_RATE}\t{len(clip) / SAMPLE_RATE}\t{word}\t{WORDS[word]}")
                offset += len(clip)
        (directory / f"{split}.tsv").write_text("\n".join(lines))
    return directory


@contextmanager
def count_shard_fetches(endpoint, split):
    """Yield the endpoint of a proxy, and a counter of its GET requests for each shard of `split`."""
    fetch_counts = Counter()

    def count_request(method, path, headers):
        if method == "GET" and f"/{split.fingerprint}/shards/0" in path:
            fetch_counts[path] += 1

    with run_proxy(endpoint, count_request) as proxy_endpoint:
        yield proxy_endpoint, fetch_counts


@contextmanager
def track_peak_cache_size(cache_directory):
    """Yield a list whose one item is the peak size so far, in bytes, of the cache's shards and inputs."""
    peak_bytes = [0]
    stop_event = threading.Event()

    def poll_size():
        while not stop_event.wait(0.05):
            with FileLock(cache_directory / "processes.lock"), suppress(FileNotFoundError):
                paths = [*cache_directory.glob("shards/*"), *cache_directory.glob("inputs/*/*")]
                peak_bytes[0] = max(peak_bytes[0], sum(map(os.path.getsize, paths)))

    thread = threading.Thread(target=poll_size)
    thread.start()
    try:
        yield peak_bytes
    finally:
        stop_event.set()
        thread.join()
