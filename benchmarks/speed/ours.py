"""Times a job's first updates through Panurge's own loop, engine and store, in this process and without Ray.

usage: python ours.py JOB UPDATE_COUNT [MODEL_DIRECTORY]

It plans the job, prints "ready", and trains once it reads a line. If the job ends within UPDATE_COUNT updates, its
model is written to MODEL_DIRECTORY.

This script uses internal APIs, so `--baseline` runs the other checkout's own copy of it. Keep its arguments and its
output compatible with those copies.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from panurge.artifacts.export import write_bundle
from panurge.artifacts.selection import read_initial_model_settings
from panurge.config.error_locations import open_writable_store
from panurge.config.loading import load_job
from panurge.planning.input_directories import InputDirectories
from panurge.results.leases import Driver, acquire_lease
from panurge.results.records import read_trial
from panurge.results.throughput import ThroughputStats
from panurge.runner.preflight import run_preflight
from panurge.runner.registration import register_trials
from panurge.training.devices import detect_local_machine
from panurge.training.heartbeat import TrialReporter
from panurge.training.loop import preload_libraries, run_trial
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.settings import DecodeSettings


class _ProgressEvent(NamedTuple):
    time: float
    activity: str
    throughput: ThroughputStats | None
    loss: float | None


class _UpdatesDoneError(Exception):
    """Ends the trial without a checkpoint."""


def _record_progress(stop_update: int | None) -> list[_ProgressEvent]:
    """Return a list that receives each change of a trial's activity, and each update up to `stop_update`."""
    events: list[_ProgressEvent] = []
    update_record = TrialReporter.update_record

    def update_and_record(reporter: TrialReporter, **changes: Any) -> None:
        update_record(reporter, **changes)
        if activity := changes.get("activity"):
            events.append(_ProgressEvent(time.perf_counter(), activity, changes.get("pace"), changes.get("loss")))
            if activity == "training" and changes["updates"] == stop_update:
                raise _UpdatesDoneError

    TrialReporter.update_record = update_and_record
    return events


def _summarize_events(events: list[_ProgressEvent], train_audio_seconds: float) -> dict[str, Any]:
    """Compute the speeds of a trial, without its first quarter of updates, its evaluations and its checkpoints."""
    updates = [event for event in events if event.activity == "training"]
    first = updates[len(updates) // 4]
    last = updates[-2]  # a job's last update is followed by its evaluation
    seconds_by_activity = {
        name: seconds - first.throughput.seconds.get(name, 0) for name, seconds in last.throughput.seconds.items()
    }
    excluded_seconds = seconds_by_activity.get("evaluation", 0) + seconds_by_activity.get("checkpoints", 0)
    seconds = last.time - first.time - excluded_seconds
    summary = {
        "audio_seconds_per_second": (last.throughput.audio_seconds - first.throughput.audio_seconds) / seconds,
        "loading_fraction": seconds_by_activity["loading"] / seconds,
        "padding": last.throughput.padding,
        "first_loss": updates[0].loss,
        "last_loss": last.loss,
        "start_seconds": updates[0].time - events[0].time,
    }
    if fill_indices := [index for index, event in enumerate(events) if event.activity.startswith("encoding train")]:
        fill_seconds = events[fill_indices[-1] + 1].time - events[fill_indices[0]].time
        summary["fill_audio_seconds_per_second"] = train_audio_seconds / fill_seconds
    return summary


def time_job(job: Path, update_count: int, model_directory: Path | None) -> dict[str, Any]:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    os.environ.update(DS_ACCELERATOR=device.type, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    loaded = load_job(job, []).resolve(read_initial_model_settings)
    cluster = SimpleNamespace(machines=[detect_local_machine()], is_embedded=True, find_nodes=lambda _: [])
    plan = run_preflight(loaded, cluster, open_writable_store(loaded), InputDirectories())
    with Driver(plan.store, loaded.job.name).run_heartbeat() as driver, tempfile.TemporaryDirectory() as scratch:
        (spec,) = register_trials(plan, driver.id)
        preload_libraries(spec)
        print("ready", flush=True)
        sys.stdin.readline()
        torch.set_num_threads(plan.placement.cores_per_worker)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{scratch}/rendezvous", rank=0, world_size=1)
        stops_early = update_count < spec.recipe.max_updates
        events = _record_progress(update_count if stops_early else None)
        with acquire_lease(plan.store, spec.trial_id, driver.id) as lease, suppress(_UpdatesDoneError):
            run_trial(replace(spec, lease=lease, protocols={}), device)
        dist.destroy_process_group()
    record = read_trial(plan.store, spec.trial_id)
    if model_directory and not stops_early:
        model_directory.mkdir()
        write_bundle(plan.store, record, model_directory, DecodeSettings(), standalone=True)
    train_audio_seconds = plan.dataset.splits["train"].samples.sum() / SAMPLE_RATE
    return _summarize_events(events, train_audio_seconds) | {
        "micro_batch_seconds": record.micro_batch_seconds,
        "peak_gibibytes": torch.cuda.max_memory_allocated() / 2**30 if device.type == "cuda" else None,
    }


def main() -> None:
    model_directory = Path(sys.argv[3]) if len(sys.argv) > 3 else None
    print(json.dumps(time_job(Path(sys.argv[1]), int(sys.argv[2]), model_directory)))


if __name__ == "__main__":
    main()
