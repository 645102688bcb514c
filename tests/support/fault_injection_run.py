"""A job on the two-node local cluster, and the faults that the tests and benchmarks/faults.py inject into it."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from infra.local_cluster import NODE_ADDRESSES
from panurge.results.leases import get_leases_prefix, read_live_drivers
from panurge.results.records import get_last_checkpoint_update, list_job_names, read_job, read_trials
from panurge.storage.manifest import has_manifest
from panurge.training.checkpointing.checkpoints import CheckpointStore
from tests.support.comparison import compute_max_difference
from tests.support.corpora import write_tsv_corpus
from tests.support.encoders import write_encoder
from tests.support.trials import LocalJob

# As in the reproducibility tests, dropout, masks and speed perturbation are on, and Adam's eps is 1e-3.
# The decoder is wide enough for Adam's state to need a multipart upload.
_SETTINGS = {
    "model.encoder_layer": "all",
    "model.ctc_weight": 0.3,
    "model.decoder.width": 256,
    "train.augment": {"time_mask": 0.2, "time_mask_seconds": 0.06, "frequency_mask": 0.1, "speeds": [0.9, 1.0, 1.1]},
    "train.adam_eps": 1e-3,
    "train.learning_rate": 1e-3,
    "train.effective_batch": 24,
    "train.max_updates": 40,
    "train.freeze_encoder_updates": 7,
    "train.checkpoint_every_updates": 4,
    "cluster.workers": 2,
    "sweep.seeds": [1, 2],
}
_JOB_PROCESS_TITLES = (
    "ray::RayTrain",
    "ray::Train",
    "ray::Implicit",
    "ray::Synchronization",
    "ray::Caller",
    "ray::create_actor",
    "ray::Placement",
    "panurge drive",
)


def wait_until(condition, timeout_seconds=240, poll_seconds=0.1):
    """Poll `condition` until its result is true, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(poll_seconds)
    return result


def run_panurge(*arguments, expected_status=0, **variables):
    """Run the command in a subprocess with extra environment `variables`. An `expected_status` of None accepts any."""
    command = [sys.executable, "-m", "panurge", *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=3600)
    output = result.stdout + result.stderr
    assert expected_status in (None, result.returncode), output
    assert "Traceback" not in output, output
    return result


def write_job_inputs(directory):
    """Write a corpus and an encoder, and return their directories."""
    write_encoder(directory / "encoder", "wav2vec2")
    return write_tsv_corpus(directory / "tones"), directory / "encoder"


def compute_max_trial_difference(actual, expected):
    """Return the largest difference between two sets of weights by trial id."""
    assert expected
    assert actual.keys() == expected.keys()
    return max(compute_max_difference(actual[trial_id], expected[trial_id]) for trial_id in expected)


def _kill_processes(processes):
    for process in processes:
        with suppress(psutil.Error):  # it may have exited
            process.kill()


class FaultInjectionRun:
    """A job for `cluster`, whose environment variables must already be set."""

    def __init__(self, cluster, directory, corpus, encoder, settings=()):
        self.cluster = cluster
        self.overrides = []
        storage_uri = f"{cluster.variables['PANURGE_STORAGE']}-{directory.name}"
        own_settings = {"storage": storage_uri, "model.encoder": encoder}
        self.job = LocalJob(directory, corpus, _SETTINGS | own_settings | dict(settings))
        self.store = self.job.store

    def submit(self, *arguments):
        run_panurge("submit", self.job.path, *self.overrides, *arguments)

    def get_status(self):
        """Return the `status --json` entry of the job's latest submission."""
        return json.loads(run_panurge("status", self.job.name, "--json").stdout)[-1]

    def follow_logs(self):
        """Block until the job ends, and return its log."""
        return run_panurge("logs", "-f", self.job.name).stdout

    def read_records(self):
        if self.job.name not in list_job_names(self.store):
            return []
        trial_ids = read_job(self.store, self.job.name).all_trial_ids
        return list(read_trials(self.store, trial_ids).values())

    def wait_until_training(self, trial_index, after_update=0, worker_count=None):
        """Wait until that trial is training and has a checkpoint later than `after_update`. Returns its record."""

        def find_training_record():
            records = self.read_records()
            if trial_index >= len(records):
                return None
            record = records[trial_index]
            assert not record.error, record
            assert not record.is_trained, record
            is_training = record.activity == "training" and worker_count in (None, record.workers)
            return record if is_training and get_last_checkpoint_update(self.store, record.id) > after_update else None

        return wait_until(find_training_record)

    def list_workers(self):
        return [process for node in NODE_ADDRESSES for process in self._find_processes(node, "ray::RayTrainWorker")]

    def kill_worker(self, index=0):
        """Kill one worker, or all if `index` is None. Returns whether any worker was running."""
        workers = self.list_workers()
        _kill_processes(workers if index is None else workers[index:][:1])
        return bool(workers)

    def kill_on_head(self, title):
        """Kill the head node's processes whose command line contains `title`. Returns whether there were any."""
        processes = self._find_processes("head", title)
        _kill_processes(processes)
        return bool(processes)

    def kill_workers_during_upload(self):
        """Kill the workers while a multipart upload of a checkpoint is unfinished."""
        workers = self.list_workers()
        earlier_uploads = set(self.store.list_unfinished_uploads("trials"))

        def list_new_uploads():
            return set(self.store.list_unfinished_uploads("trials")) - earlier_uploads

        def kill_if_uploading():
            if not list_new_uploads():
                return None
            # The upload may finish before the workers are suspended, so it is listed again afterward.
            for worker in workers:
                worker.suspend()
            time.sleep(0.5)
            uploads = list_new_uploads()
            for worker in workers:
                if uploads:
                    worker.kill()
                else:
                    worker.resume()
            return uploads

        upload = wait_until(kill_if_uploading, timeout_seconds=60, poll_seconds=0.005).pop()
        checkpoint_prefix = upload.key.rpartition("/")[0]
        assert not has_manifest(self.store, checkpoint_prefix)

    def kill_node(self, trial_index):
        """Kill the worker node. Returns the seconds until that trial has made an update on the remaining node."""
        self.cluster.kill_node("worker")
        start_time = time.monotonic()

        def has_resumed():
            record = self.read_records()[trial_index]
            return record.workers == 1 and (record.activity == "training" or record.is_trained)

        wait_until(has_resumed)
        return time.monotonic() - start_time

    def kill_head(self):
        """Kill and restart the head. The other node restarts too, as its service would after losing the head."""
        for node in NODE_ADDRESSES:
            self.cluster.kill_node(node)
        for node in NODE_ADDRESSES:
            self.cluster.start_node(node)

    def interrupt_store(self, seconds):
        self.cluster.store.kill()
        time.sleep(seconds)
        self.cluster.store.start()

    def snapshot_trial_state(self, record):
        """Return a value that changes if the trial's record changes or its lease is acquired again."""
        return self.store.list_keys(get_leases_prefix(record.id)), read_trials(self.store, [record.id])

    def load_weights(self):
        return _load_latest_weights(self.store, self.read_records())

    def compute_reference_weights(self, directory, *overrides):
        """Train the same job in forked processes without any fault, and return its weights by trial id."""
        reference = LocalJob(directory, "unused")
        reference.path = self.job.path
        reference.run(f"storage={reference.storage}", *self.overrides, *overrides, worker_count=2)
        return _load_latest_weights(reference.store, reference.read_report().trials)

    def list_leaked_resources(self):
        """Return the actors, placement groups, processes and drivers that a finished job should have released."""
        live_actors = [actor["class_name"] for actor in self.cluster.list_state("actors") if actor["state"] != "DEAD"]
        # Ray Train starts one detached coordinator for the whole cluster, which outlives jobs by design.
        actors = [class_name for class_name in live_actors if "AutoscalingCoordinator" not in class_name]
        placement_groups = [
            group["placement_group_id"]
            for group in self.cluster.list_state("placement_groups")
            if group["state"] != "REMOVED"
        ]
        processes = [
            process
            for node in NODE_ADDRESSES
            for title in _JOB_PROCESS_TITLES
            for process in self._find_processes(node, title)
        ]
        return actors + placement_groups + processes + list(read_live_drivers(self.store))

    def _find_processes(self, node, title):
        matches = []
        for process in self.cluster.list_processes(node):
            with suppress(psutil.Error):  # it may have exited
                if title in " ".join(process.cmdline()):
                    matches.append(process)
        return matches


def _load_latest_weights(store, trials):
    return {trial.id: CheckpointStore(store, trial.id).load_latest_valid_checkpoint().weights for trial in trials}
