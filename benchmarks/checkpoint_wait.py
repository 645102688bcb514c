"""Measures how long training waits for checkpoints, with 100M parameters and default `train` and `cluster` keys."""

import os

import yaml

from benchmarks.commands import parse_job_arguments, resolve_path
from infra.local_cluster import LocalCluster
from panurge.results.records import read_job, read_trial
from panurge.storage import open_store
from panurge.training.checkpointing.checkpoints import CheckpointStore
from tests.support.fault_injection_run import run_panurge

JOB_NAME = "large"
MODEL = {"kind": "translator", "encoder": "log-mel", "adapter": {"stack_frames": 8}, "decoder": {"width": 1024}}
DEADLINE_MINUTES = 6.3


def print_checkpoint_wait() -> None:
    store = open_store(None)
    record = read_trial(store, read_job(store, JOB_NAME).all_trial_ids[0])
    checkpoints = CheckpointStore(store, record.id)
    parameter_count = sum(tensor.numel() for tensor in checkpoints.load_latest_valid_checkpoint().weights.values())
    kept_updates = checkpoints.list_complete_updates()
    print(f"{parameter_count:,} parameters; {record.updates} updates; checkpoints kept: {kept_updates}")
    wait_seconds = record.checkpoint_wait_seconds
    print(
        f"Training waited {wait_seconds:.1f} s of {record.training_seconds:.0f} s, including the last upload: "
        f"{wait_seconds / record.training_seconds:.2%}"
    )


def main() -> None:
    arguments = parse_job_arguments(__doc__)
    job = {"name": JOB_NAME, "data": {"corpus": str(resolve_path(arguments.corpus))}, "model": MODEL}
    with LocalCluster(arguments.output_directory) as cluster:
        os.environ.update(cluster.variables)
        job_path = arguments.output_directory / "job.yaml"
        job_path.write_text(yaml.dump(job))
        run_panurge("submit", job_path, *arguments.overrides, "--until", f"+{DEADLINE_MINUTES}m")
        run_panurge("logs", "-f", JOB_NAME)
        print_checkpoint_wait()


if __name__ == "__main__":
    main()
