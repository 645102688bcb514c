"""Injects faults into a sweep on the local two-node cluster, and compares its weights with a fault-free run.

each:     injects one fault of each type, in a sweep of its own.
random:   kills random processes and nodes at random times, in a single sweep.
messages: prints the errors for wrong settings and a full disk. It mounts small disks, so run it under scripts/offline.
"""

import os
import random
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from benchmarks.commands import make_parser, resolve_path
from infra.local_cluster import NODE_ADDRESSES, LocalCluster
from panurge.results.records import get_last_checkpoint_update, list_checkpoints
from panurge.training.checkpointing.checkpoints import CheckpointStore
from tests.support.fault_injection_run import (
    FaultInjectionRun,
    compute_max_trial_difference,
    run_panurge,
    wait_until,
    write_job_inputs,
)

KILL_COUNT = 20
RANDOM_SEED = 0
SEEDS_PER_SUBMISSION = 3
MAX_KILL_DELAY_SECONDS = 25
HEAD_PROCESS_TITLES = {"driver": "panurge drive", "trial driver": "ray::ImplicitFunc"}
# A single worker is twice as likely as any other target.
KILL_TARGETS = ["worker", "worker", "all workers", "node", "head", *HEAD_PROCESS_TITLES]


def kill_worker_node(run: FaultInjectionRun) -> None:
    print(f"Training resumed on one worker after {run.kill_node(1):.0f} s.")


def kill_head_and_resubmit(run: FaultInjectionRun) -> None:
    run.kill_head()
    run.submit()


FAULTS: dict[str, Callable[[FaultInjectionRun], object]] = {
    "worker killed": FaultInjectionRun.kill_worker,
    "kill in mid-upload": FaultInjectionRun.kill_workers_during_upload,
    "store down for 30 s": lambda run: run.interrupt_store(30),
    "head killed": kill_head_and_resubmit,
    "node killed": kill_worker_node,
}


def wait_for_cleanup(run: FaultInjectionRun, timeout_seconds: float = 60) -> None:
    wait_until(lambda: not run.list_leaked_resources(), timeout_seconds)


def inject_each_fault(cluster: LocalCluster, output_directory: Path) -> None:
    """Inject each of FAULTS into the second trial of a sweep, after the first trial has finished."""
    inputs = write_job_inputs(output_directory)
    reference = FaultInjectionRun(cluster, output_directory / "reference", *inputs)
    reference.submit()
    reference.follow_logs()
    for index, (name, inject_fault) in enumerate(FAULTS.items()):
        run = FaultInjectionRun(cluster, output_directory / f"fault{index}", *inputs)
        run.submit()
        run.wait_until_training(1, after_update=7, worker_count=2)
        first_trial = run.read_records()[0]
        first_trial_state = run.snapshot_trial_state(first_trial)
        inject_fault(run)
        run.follow_logs()
        wait_for_cleanup(run)
        difference = compute_max_trial_difference(run.load_weights(), reference.load_weights())
        is_untouched = first_trial.is_trained and run.snapshot_trial_state(first_trial) == first_trial_state
        print(
            f"{name}: weights differ by {difference:.2g}; restarts: {len(run.read_records()[1].incidents)}; "
            f"finished trial untouched: {is_untouched}",
            flush=True,
        )


def kill_target(run: FaultInjectionRun, target: str, rng: random.Random) -> bool:
    """Kill `target`, one of KILL_TARGETS, and return whether it was running."""
    if target == "head":
        kill_head_and_resubmit(run)
        return True
    if target == "node":
        run.cluster.kill_node("worker")
        run.cluster.start_node("worker")
        return True
    if target in HEAD_PROCESS_TITLES:
        was_running = run.kill_on_head(HEAD_PROCESS_TITLES[target])
        if target == "driver":
            run.submit()
        return was_running
    if target == "worker":
        return run.kill_worker(rng.randrange(2) - 1)  # the last or the first
    return run.kill_worker(None)


def add_seeds(run: FaultInjectionRun) -> None:
    """Let the sweep finish, and submit it again with more seeds."""
    run.follow_logs()
    seed_count = len(run.read_records()) + SEEDS_PER_SUBMISSION
    run.overrides = [f"sweep.seeds={list(range(1, seed_count + 1))}"]
    run.submit()
    wait_until(lambda: len(run.read_records()) == seed_count)


def count_lost_checkpoints(run: FaultInjectionRun, saved_updates: dict[str, int]) -> int:
    """Count the trials whose latest valid checkpoint is older than their update in `saved_updates`."""
    lost_count = 0
    for trial_id, saved_update in saved_updates.items():
        checkpoint = CheckpointStore(run.store, trial_id).load_latest_valid_checkpoint()
        update = checkpoint.history.update if checkpoint else 0
        lost_count += update < saved_update
    return lost_count


def inject_random_kills(cluster: LocalCluster, output_directory: Path) -> None:
    """Kill random targets at random times after workers start. Seeds are added if the sweep would end too early."""
    rng = random.Random(RANDOM_SEED)
    settings = {"sweep.seeds": list(range(1, SEEDS_PER_SUBMISSION + 1))}
    run = FaultInjectionRun(cluster, output_directory / "random", *write_job_inputs(output_directory), settings)
    run.submit()
    kill_count = 0
    lost_count = 0
    while kill_count < KILL_COUNT:
        target = rng.choice(KILL_TARGETS)
        records = run.read_records()
        if records and records[-1].updates:
            add_seeds(run)
        wait_until(run.list_workers)
        time.sleep(rng.uniform(0, MAX_KILL_DELAY_SECONDS))

        records = run.read_records()
        saved_updates = {record.id: get_last_checkpoint_update(run.store, record.id) for record in records}
        activities = [f"{record.activity} at {record.updates}" for record in records if record.activity]
        was_running = kill_target(run, target, rng)
        kill_count += was_running
        lost_count += count_lost_checkpoints(run, saved_updates)
        label = target if was_running else f"{target} (not running)"
        print(f"{kill_count}. {label}, while {activities}; checkpoints lost so far: {lost_count}", flush=True)
        time.sleep(2)  # lets the killed workers exit
    run.follow_logs()
    wait_for_cleanup(run, 90)

    expected_weights = run.compute_reference_weights(output_directory / "plain")
    difference = compute_max_trial_difference(run.load_weights(), expected_weights)
    print(f"{len(expected_weights)} trials finished; weights differ by {difference:.2g}")
    incomplete_count = sum(
        not is_complete
        for trial_id in expected_weights
        for is_complete in list_checkpoints(run.store, trial_id).values()
    )
    print(f"Incomplete checkpoints left: {incomplete_count}")


def print_submission_errors(run: FaultInjectionRun) -> None:
    for name, overrides, variables in (
        ("missing bucket", ["storage=s3://speach/panurge"], {}),
        ("wrong key", [], {"AWS_SECRET_ACCESS_KEY": "wrong"}),
        ("wrong token", [], {"RAY_AUTH_TOKEN": "wrong"}),
    ):
        result = run_panurge("submit", run.job.path, *overrides, expected_status=2, **variables)
        print(f"{name}: {result.stderr}", end="")
    run.submit("cluster.workers=4")
    run_panurge("logs", "-f", run.job.name, expected_status=2)
    print(f"cluster too small: {run.get_status()['note']}")


def fill_disk(filler_path: Path) -> None:
    with suppress(OSError), filler_path.open("ab", buffering=0) as file:
        while file.write(bytes(1 << 20)):
            pass


def print_full_disk_error(run: FaultInjectionRun, output_directory: Path) -> None:
    """Fill the caches of all nodes until the trial fails. Then free them, and check that it resumes exactly."""
    disks = [run.cluster.directory / node / "cache/panurge" for node in NODE_ADDRESSES]
    for disk in disks:
        disk.mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", disk], check=True)
    run.submit()
    trial_id = run.wait_until_training(0, after_update=7).id
    saved_update = get_last_checkpoint_update(run.store, trial_id)

    def has_ended_on_full_disks() -> bool:
        for disk in disks:
            fill_disk(disk / "filler")  # again at each poll, since the trial frees some space
        return run.read_records()[0].status in ("failed", "finished")

    wait_until(has_ended_on_full_disks)
    run_panurge("logs", "-f", run.job.name, expected_status=1)
    print(f"full disk: {run.get_status()['note']}")
    print(f"  the last checkpoint was {saved_update}, and is {get_last_checkpoint_update(run.store, trial_id)}")

    for disk in disks:
        (disk / "filler").unlink()
    run.submit()
    run.follow_logs()
    wait_for_cleanup(run)
    expected_weights = run.compute_reference_weights(output_directory / "plain")
    difference = compute_max_trial_difference(run.load_weights(), expected_weights)
    print(f"  after resubmission, its weights differ by {difference:.2g}, and no resource is leaked")


def print_error_messages(cluster: LocalCluster, output_directory: Path) -> None:
    inputs = write_job_inputs(output_directory)
    run = FaultInjectionRun(cluster, output_directory / "messages", *inputs, {"sweep.seeds": [1]})
    print_submission_errors(run)
    print_full_disk_error(run, output_directory)


def main() -> None:
    modes = {"each": inject_each_fault, "random": inject_random_kills, "messages": print_error_messages}
    parser = make_parser(__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("output_directory", metavar="OUT", type=resolve_path)
    arguments = parser.parse_args()
    with LocalCluster(arguments.output_directory / "cluster") as cluster:
        os.environ.update(cluster.variables, PANURGE_CACHE=str(arguments.output_directory / "cache"))
        modes[arguments.mode](cluster, arguments.output_directory)


if __name__ == "__main__":
    main()
