"""Measures planning and data preparation at scale.

plan:    plans on synthetic metadata of the size of Sténo's corpus, and of a tenth of it. It writes a table and its
         index, with empty shards. Each figure comes from a new process.
prepare: times the preparation of 48 kHz stereo FLAC, made from the speech of CORPUS. Run it under scripts/offline.
"""

import multiprocessing
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import soundfile
import soxr

from benchmarks.commands import make_parser, resolve_path
from panurge.data.registry import read_corpus
from panurge.data.shards.dataset import (
    INDEX_FILE,
    Mix,
    PreparedSplit,
    format_shard_name,
    get_shards_prefix,
    make_index,
    write_index,
)
from panurge.data.shards.flac import Clip
from panurge.data.shards.writer import SplitWriter, assign_rows_to_shards
from panurge.storage.hashing import compute_file_digest
from panurge.storage.local import DirectoryStore
from panurge.storage.manifest import MANIFEST_FILE, Manifest
from panurge.training.dataloading.batch_sampler import BatchSampler, MicroBatching, compute_updates_per_epoch
from panurge_models.audio.io import SAMPLE_RATE, read_audio
from tests.support.corpora import write_tsv_corpus
from tests.support.recipes import make_test_recipe

# Sténo's corpus has 3,200 hours.
STENO_UTTERANCE_COUNT = 2_500_000
MEAN_SECONDS = 3200 * 3600 / STENO_UTTERANCE_COUNT
SEGMENTS_PER_RECORDING = 100
CHARACTERS_PER_SECOND = 13
SOURCE_SAMPLE_RATE = 48_000
BATCH_SETTINGS = {"64 utterances": {"effective_batch": 64}, "1,000 s": {"effective_batch_seconds": 1000.0}}


class Measurement(NamedTuple):
    result: Any
    seconds: float
    peak_megabytes: float


def measure_call(function: Callable[..., Any], *arguments: Any) -> Measurement:
    start_time = time.monotonic()
    result = function(*arguments)
    seconds = time.monotonic() - start_time
    peak_line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return Measurement(result, seconds, int(peak_line.split()[1]) / 1000)


def measure_in_new_process(function: Callable[..., Any], *arguments: Any) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_call, function, *arguments).result()


def write_train_table(corpus: Path, utterance_count: int) -> np.ndarray:
    """Write a train.tsv of segments, and placeholders for their recordings. Return each segment's duration."""
    rng = np.random.default_rng(0)
    durations = rng.lognormal(0, 0.6, utterance_count)
    durations = (durations * MEAN_SECONDS / durations.mean()).clip(0.5, 30).round(2)
    # Words of five letters and a space. Each transcript starts at a random one.
    text = "".join("".join(letters) + " " for letters in rng.choice(list("abcdeéfgilmnoprstu"), (200_000, 5)))
    text_starts = 6 * rng.integers(0, 190_000, utterance_count)
    with (corpus / "train.tsv").open("w") as file:
        file.write("id\taudio\toffset\tduration\tspeaker\ttranscript\n")
        for row, (duration, start) in enumerate(zip(durations.tolist(), text_starts.tolist(), strict=True)):
            transcript = text[start : start + int(CHARACTERS_PER_SECOND * duration)].strip().capitalize()
            recording, segment = divmod(row, SEGMENTS_PER_RECORDING)
            fields = [f"utterance-{row:012d}", f"audio/{recording}.flac", segment * 30, duration, f"s{row // 500}"]
            print(*fields, f"{transcript}.", sep="\t", file=file)
    for recording in range(utterance_count // SEGMENTS_PER_RECORDING + 1):
        (corpus / f"audio/{recording}.flac").write_text(str(recording))
    return durations


def write_synthetic_split(directory: Path, utterance_count: int) -> str:
    """Write a corpus, and a store in which its train split is prepared, with empty shards. Return its fingerprint."""
    corpus = write_tsv_corpus(directory / "corpus", 1, 500, 500)
    sample_counts = (write_train_table(corpus, utterance_count) * SAMPLE_RATE).astype(int).tolist()
    utterances = read_corpus(corpus).splits["train"]
    shards = assign_rows_to_shards(utterance_count)
    fingerprint = SplitWriter(utterances).compute_fingerprint(map)
    split_directory = directory / "runs" / get_shards_prefix(fingerprint)
    split_directory.mkdir(parents=True)
    clips = ([Clip(sample_counts[row], sample_counts[row], row) for row in rows] for rows in shards)
    write_index(make_index(utterances, shards, clips), split_directory / INDEX_FILE)
    digests = {format_shard_name(index): f"{index:064x}" for index in range(len(shards))}
    for name in digests:
        (split_directory / name).touch()
    digests[INDEX_FILE] = compute_file_digest(split_directory / INDEX_FILE)
    (split_directory / MANIFEST_FILE).write_bytes(Manifest(sha256=digests).to_bytes())
    return fingerprint


class EpochPlanner:
    """The batch sampler of the synthetic split in `directory`."""

    def __init__(self, directory: Path, fingerprint: str, batch_settings: dict[str, Any]) -> None:
        self.split = Mix([PreparedSplit(DirectoryStore(directory / "runs"), fingerprint)])
        recipe = make_test_recipe(**batch_settings)
        samples = self.split.samples
        self.updates_per_epoch = int(
            compute_updates_per_epoch(samples, recipe.effective_batch, recipe.effective_batch_seconds)
        )
        rows = np.arange(len(self.split.rows))
        self.sampler = BatchSampler(samples, self.split.shards, rows, recipe, 1, MicroBatching(120))


def plan_epoch(directory: Path, fingerprint: str, batch_settings: dict[str, Any]) -> None:
    """Plan the third epoch as the first of eight workers does, which includes looking up its rows."""
    planner = EpochPlanner(directory, fingerprint, batch_settings)
    for update in planner.sampler.iterate_updates(2 * planner.updates_per_epoch, 3 * planner.updates_per_epoch):
        for batch in update.get_worker_batches(0, 8, False):
            for item in batch.items:
                _ = planner.split.rows[item.row]


def plan_first_update(directory: Path, fingerprint: str, batch_settings: dict[str, Any], epoch: float) -> None:
    """Plan the first update after resuming at `epoch`."""
    planner = EpochPlanner(directory, fingerprint, batch_settings)
    completed_updates = max(0, int(epoch * planner.updates_per_epoch) - 1)
    next(planner.sampler.iterate_updates(completed_updates, 10**9))


def run_job_preflight(directory: Path) -> None:
    from tests.support.steno import make_steno_job  # imports torch, which the other measurements must not count

    make_steno_job(directory, directory / "corpus").make_plan()


def measure_planning(directory: Path, utterance_count: int) -> None:
    os.environ["PANURGE_CACHE"] = str(directory / "cache")
    fingerprint = measure_in_new_process(write_synthetic_split, directory, utterance_count).result
    print(f"{utterance_count:,} utterances, {utterance_count * MEAN_SECONDS / 3600:,.0f} h")
    for name, batch_settings in BATCH_SETTINGS.items():
        arguments = directory, fingerprint, batch_settings
        epoch = measure_in_new_process(plan_epoch, *arguments)
        resume_seconds = max(
            measure_in_new_process(plan_first_update, *arguments, start_epoch).seconds
            for start_epoch in (0, 1, 7.5, 1000)
        )
        print(
            f"  updates of {name}: an epoch in {epoch.seconds:.1f} s and {epoch.peak_megabytes:.0f} MB; "
            f"resumed in {resume_seconds:.1f} s",
            flush=True,
        )
    for name in ("first", "second"):
        preflight = measure_in_new_process(run_job_preflight, directory)
        print(
            f"  the driver's {name} preflight: {preflight.seconds:.0f} s and {preflight.peak_megabytes:.0f} MB",
            flush=True,
        )


def write_stereo_corpus(directory: Path, source: Path, is_segmented: bool) -> float:
    """Write an hour of the speech of `source` as 48 kHz stereo FLAC, and return its duration in seconds.

    With `is_segmented`, utterances are segments of long recordings. Otherwise each has its own file.
    """
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    clip_samples = round(MEAN_SECONDS * SOURCE_SAMPLE_RATE)
    clip_seconds = clip_samples / SOURCE_SAMPLE_RATE
    source_paths = dict.fromkeys(utterance.audio for utterance in read_corpus(source).splits["train"])
    rows = []
    for recording, path in enumerate(source_paths):
        speech = soxr.resample(read_audio(Path(path)), SAMPLE_RATE, SOURCE_SAMPLE_RATE)
        # Independent noise keeps FLAC from compressing the second channel away.
        stereo = speech[:, None] * np.float32([1, 0.8]) + rng.normal(0, 1e-3, (len(speech), 2)).astype(np.float32)
        if is_segmented:
            soundfile.write(directory / f"{recording}.flac", stereo, SOURCE_SAMPLE_RATE)
        for index, start in enumerate(range(0, len(stereo) - clip_samples, clip_samples)):
            if is_segmented:
                rows.append(f"{recording}.flac\t{start / SOURCE_SAMPLE_RATE}\t{clip_seconds}\tx")
            else:
                name = f"{recording}-{index}.flac"
                soundfile.write(directory / name, stereo[start : start + clip_samples], SOURCE_SAMPLE_RATE)
                rows.append(f"{name}\t\t\tx")
        if len(rows) * clip_seconds > 3600:
            break
    (directory / "train.tsv").write_text("\n".join(["audio\toffset\tduration\ttranscript", *rows]))
    return len(rows) * clip_seconds


def measure_preparation(output_directory: Path, source: Path) -> None:
    from panurge.cluster.connection import open_cluster
    from panurge.cluster.ray_data import RayDataExecutor

    def time_preparation(name: str, executor: Any) -> Measurement:
        for subdirectory in ("cache/digests", "store"):
            shutil.rmtree(output_directory / subdirectory, ignore_errors=True)
        store = DirectoryStore(output_directory / "store")
        corpus = output_directory / name
        return measure_call(lambda: SplitWriter(read_corpus(corpus).splits["train"]).run(store, executor))

    os.environ["PANURGE_CACHE"] = str(output_directory / "cache")
    audio_seconds = {
        name: write_stereo_corpus(output_directory / name, source, is_segmented=name == "talks")
        for name in ("clips", "talks")
    }
    process = psutil.Process()
    cores = process.cpu_affinity()
    process.cpu_affinity(cores[:1])
    for name, seconds in audio_seconds.items():
        measurement = time_preparation(name, map)
        hours = seconds / 3600
        print(
            f"{name}, {hours:.2f} h, on one core: {seconds / measurement.seconds:.0f} x real time; "
            f"{measurement.result.shard_bytes.sum() / 1e6 / hours:.0f} MB an hour"
        )
    process.cpu_affinity(cores)

    with open_cluster() as cluster:
        executor = RayDataExecutor(list(cluster.ensure_started()))
        time_preparation("clips", executor)  # starts Ray's workers
        for name, seconds in audio_seconds.items():
            speed = seconds / time_preparation(name, executor).seconds / len(cores)
            print(f"{name}, on Ray Data: {speed:.0f} x real time per core, on {len(cores)} cores")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("mode", choices=["plan", "prepare"])
    parser.add_argument("output_directory", metavar="OUT", type=resolve_path)
    parser.add_argument("corpus", metavar="CORPUS", type=Path, nargs="?")
    parser.add_argument("--utterances", type=int, default=STENO_UTTERANCE_COUNT)
    arguments = parser.parse_args()
    if arguments.mode == "plan":
        for utterance_count in (arguments.utterances // 10, arguments.utterances):
            measure_planning(arguments.output_directory / str(utterance_count), utterance_count)
    elif arguments.corpus is None:
        parser.error("prepare needs CORPUS.")
    else:
        measure_preparation(arguments.output_directory, arguments.corpus)


if __name__ == "__main__":
    main()
