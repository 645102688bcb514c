"""Measures the memory and the word times of `panurge transcribe` on a corpus' test clips, joined at known times.

Any other option is passed to `panurge transcribe`.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from benchmarks.commands import make_parser
from panurge.data.registry import read_corpus
from panurge.data.shards.dataset import PreparedSplit
from panurge.planning.data_preparation import prepare_scored_split
from panurge.results.metrics import compute_scores
from panurge_models.audio.io import SAMPLE_RATE
from tests.support.steno import align_words_to_clips


class TimedClip(NamedTuple):
    start_seconds: float
    end_seconds: float
    transcript: str


def write_joined_clips(
    split: PreparedSplit, path: Path, hours: float | None = None, gap_seconds: float = 0
) -> list[TimedClip]:
    """Write the clips of `split` as one recording: once, or repeated until it lasts `hours`."""
    rows = range(len(split.rows))
    clips = []
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1) as file:
        for row in itertools.cycle(rows) if hours else rows:
            start_seconds = file.frames / SAMPLE_RATE
            if hours and start_seconds >= hours * 3600:
                break
            file.write(split.read_waveform(row))
            clips.append(TimedClip(start_seconds, file.frames / SAMPLE_RATE, split.rows[row].transcript))
            file.write(np.zeros(round(gap_seconds * SAMPLE_RATE), np.float32))
    return clips


def run_transcribe(model: str, path: Path, options: list[str]) -> tuple[dict[str, Any], float]:
    """Return the JSON result of `panurge transcribe` for `path`, and its peak resident memory in MB."""
    command = [sys.executable, "-m", "panurge", "transcribe", model, path, "--json", "--srt", path.parent, *options]
    with tempfile.TemporaryFile() as stdout:
        _, wait_status, usage = os.wait4(subprocess.Popen(command, stdout=stdout).pid, 0)
        if wait_status:
            sys.exit(f"panurge transcribe failed with exit status {os.waitstatus_to_exitcode(wait_status)}.")
        stdout.seek(0)
        return json.load(stdout)[0], usage.ru_maxrss / 1024


def format_word_placement(words: list[dict[str, Any]], clips: list[TimedClip]) -> str:
    aligned_words = align_words_to_clips(words, clips)
    starts, ends, clip_starts, clip_ends = np.array(aligned_words).T
    midpoints = (starts + ends) / 2
    is_inside = (clip_starts <= starts) & (ends <= clip_ends)
    is_midpoint_inside = (clip_starts <= midpoints) & (midpoints <= clip_ends)
    return (
        f"Of {len(words)} words, {len(aligned_words)} align with the references: {is_inside.mean():.1%} lie entirely "
        f"inside their own clip, and {is_midpoint_inside.mean():.1%} have their midpoint in it."
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("corpus", metavar="CORPUS", type=Path)
    parser.add_argument("--hours", type=float, nargs="+", default=[None], help="default: the test split, once")
    parser.add_argument("--gap", type=float, default=0.0, help="seconds of silence after each clip")
    arguments, transcribe_options = parser.parse_known_args()
    split = prepare_scored_split(read_corpus(arguments.corpus), "test", None, "transcript")
    for hours in arguments.hours:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "joined.flac")
            clips = write_joined_clips(split, path, hours, arguments.gap)
            start_time = time.monotonic()
            result, peak_megabytes = run_transcribe(arguments.model, path, transcribe_options)
            elapsed_seconds = time.monotonic() - start_time
        audio_seconds = clips[-1].end_seconds
        reference = " ".join(clip.transcript for clip in clips)
        wer = compute_scores([result["text"]], [reference], ["wer"], "", "fr").scores["wer"]
        print(
            f"{audio_seconds / 3600:.2f} h, {len(clips)} clips: {peak_megabytes:.0f} MB, "
            f"{audio_seconds / elapsed_seconds:.0f} x real time, WER {wer:.1f}.",
            format_word_placement(result["words"], clips),
            flush=True,
        )


if __name__ == "__main__":
    main()
