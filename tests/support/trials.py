"""Runs a job's trials as `panurge run` does, but in forked processes without Ray, which start within a second."""

import multiprocessing
import os
import pickle
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
import yaml

from panurge.artifacts.selection import read_initial_model_settings
from panurge.cluster.connection import Cluster
from panurge.config.error_locations import open_writable_store
from panurge.config.loading import load_job
from panurge.config.parsing import flatten_keys, nest_keys
from panurge.planning.input_directories import InputDirectories
from panurge.results.history import read_curves
from panurge.results.leases import Driver
from panurge.results.records import list_checkpoints, read_job, read_trial
from panurge.results.verdict import make_report_with_verdict
from panurge.runner.preflight import run_preflight
from panurge.runner.registration import group_into_waves
from panurge.runner.rounds import run_rounds
from panurge.runner.shutdown import StopState
from panurge.storage import open_store
from panurge.training.checkpointing.checkpoints import CheckpointStore
from panurge.training.devices import Machine
from panurge.training.failures import WorkerLostError, classify_failure
from panurge.training.loop import run_trial
from panurge.training.retry import run_trial_with_retries

KILLED_EXIT_CODE = 9
# Generous, because some tests run at idle priority.
_WORKER_TIMEOUT_SECONDS = 500
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["tests.support.preload"])
_DEFAULT_SETTINGS = {
    "name": "tones",
    "storage": "runs",
    "model": {"kind": "translator", "encoder": "log-mel", "decoder": {"layers": 1, "heads": 2, "width": 16}},
    "train": {"effective_batch": 8, "max_updates": 4, "learning_rate": 3e-3, "eval_every_updates": 100},
    "decode": {"beam_size": 2},
    "cluster": {"micro_batch_seconds": 1.5},
}


class LocalJob:
    """A small job file in `directory`. `settings` overrides its dotted keys, and a value of None removes a key."""

    def __init__(self, directory, corpus, settings=()):
        merged = (
            dict(flatten_keys(_DEFAULT_SETTINGS)) | {"data.corpus": corpus, "train.precision": "fp32"} | dict(settings)
        )
        values = {
            key: str(value) if isinstance(value, Path) else value for key, value in merged.items() if value is not None
        }
        self.name = values["name"]
        self.path = directory / f"{self.name}.yaml"
        self.storage = values["storage"] if "://" in values["storage"] else str(directory / values["storage"])
        self.executed_trials = []
        directory.mkdir(parents=True, exist_ok=True)
        self.path.write_text(yaml.dump(nest_keys(values), sort_keys=False))

    @property
    def store(self):
        return open_store(self.storage)

    @property
    def trial_id(self):
        """The id of the first trial in the job's report. The methods that read a trial read this one."""
        return self.read_report().trials[0].id

    def make_plan(self, *overrides, machines=None):
        cluster = Cluster(machines or [Machine(4, [], False)], True)
        cluster.find_nodes = lambda _: []  # without this, a large corpus would start Ray
        loaded = load_job(self.path, overrides).resolve(read_initial_model_settings)
        return run_preflight(loaded, cluster, open_writable_store(loaded), InputDirectories())

    def run(self, *overrides, worker_count=1, zero_stage=1, worker_setup=None, retry_failures=False, machines=None):
        """Run the job, and return the exit code of every worker process that was started.

        `worker_setup` is called in each worker before it trains, to inject a fault. With `retry_failures`, failures
        are handled as a real driver handles them. Without it, a killed worker ends the run as if the whole cluster had
        been lost, and any other failure is an AssertionError.

        Afterward, `executed_trials` holds the id and the `pause_at_update` of each trial that this run dispatched.
        """
        cluster_overrides = [f"cluster.workers={worker_count}", f"cluster.zero_stage={zero_stage}"]
        plan = self.make_plan(*overrides, *cluster_overrides, machines=machines)
        launcher = _ProcessLauncher(worker_count, worker_setup, retry_failures)

        def run_trials(specs, is_budget_spent):
            for wave in group_into_waves(plan, specs):
                for spec in wave:
                    if is_budget_spent():
                        return StopState(is_requested=True)
                    run_trial_with_retries(spec, driver.id, launcher)
                    self.executed_trials.append((spec.trial_id, spec.pause_at_update))
            is_cluster_lost = KILLED_EXIT_CODE in launcher.exit_codes and not retry_failures
            return StopState(is_requested=is_cluster_lost)

        self.executed_trials = []
        with Driver(plan.store, self.name).run_heartbeat() as driver:
            run_rounds(plan, driver, run_trials)
        return launcher.exit_codes

    def read_report(self):
        return make_report_with_verdict(self.store, read_job(self.store, self.name))

    def read_record(self):
        return read_trial(self.store, self.trial_id)

    def read_history(self):
        return read_curves(self.store, self.trial_id)

    def load_checkpoint(self):
        return CheckpointStore(self.store, self.trial_id).load_latest_valid_checkpoint()

    def list_checkpoint_updates(self):
        """Return the updates that have any checkpoint file in the store, complete or not."""
        return sorted(list_checkpoints(self.store, self.trial_id))


class _ProcessLauncher:
    """A `WorkerLauncher` that forks its workers."""

    def __init__(self, worker_count, worker_setup, retry_failures):
        self.worker_count = worker_count
        self.worker_setup = worker_setup
        self.retry_failures = retry_failures
        self.exit_codes = []

    def find_wait_reason(self, spec):
        return None

    def exclude_node(self, trial_id, node_id):
        self.worker_setup = None  # the injected fault belonged to the excluded node
        return True

    def run_attempt(self, spec):
        exit_codes, errors = _run_workers(self.worker_count, spec, self.worker_setup)
        self.exit_codes += exit_codes
        if not any(exit_codes):
            return None
        was_killed = KILLED_EXIT_CODE in exit_codes
        if not self.retry_failures:
            assert was_killed, "a worker failed: see its output"
            return None
        if was_killed:
            errors.append(WorkerLostError("a worker was lost"))
        return classify_failure(errors, "the details")


def _run_workers(worker_count, spec, worker_setup):
    """Run the workers until all have exited or one has failed. Returns their exit codes and their exceptions."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = (worker_count, Path(directory), dict(os.environ), spec, worker_setup)
        processes = [_FORK_SERVER.Process(target=_run_worker, args=(rank, *arguments)) for rank in range(worker_count)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
        try:
            while not any(process.exitcode for process in processes):
                sentinels = [process.sentinel for process in processes if process.is_alive()]
                if not sentinels:
                    break
                assert wait(sentinels, deadline - time.monotonic()), "the workers hang"
        finally:
            for process in processes:
                process.join(1)
                process.kill()
                process.join()
        errors = [pickle.loads(path.read_bytes()) for path in Path(directory).glob("error-*")]
        return [process.exitcode for process in processes], errors


def _separate_reduce_scatter_buffers():
    """Make ZeRO-3's reduce-scatter correct for CUDA tensors over Gloo.

    ZeRO-3 reduce-scatters into a view of its input. For Gloo, DeepSpeed stages each CUDA tensor on the host and then
    copies both back, so the unreduced input would overwrite the result. NCCL, which Panurge uses, is not staged.
    """
    from deepspeed.runtime.comm import coalesced_collectives

    reduce_scatter = coalesced_collectives._torch_reduce_scatter_fn

    def reduce_scatter_copy(source, *args, **kwargs):
        return reduce_scatter(source.clone(), *args, **kwargs)

    coalesced_collectives._torch_reduce_scatter_fn = reduce_scatter_copy


def _run_worker(rank, worker_count, directory, environment, spec, worker_setup):
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(worker_count))
    torch.set_num_threads(1)
    device = torch.device("cuda:0" if environment.get("TEST_DEVICE") == "cuda" else "cpu")
    backend = "nccl" if device.type == "cuda" and worker_count == 1 else "gloo"  # NCCL ranks cannot share a GPU
    dist.init_process_group(backend, f"file://{directory}/rendezvous", rank=rank, world_size=worker_count)
    if device.type == "cuda" and backend == "gloo":
        _separate_reduce_scatter_buffers()
    if worker_setup:
        worker_setup()
    try:
        run_trial(spec, device)
    except Exception as error:
        (directory / f"error-{rank}").write_bytes(pickle.dumps(error))
        raise
    dist.barrier()
