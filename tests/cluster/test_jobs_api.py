"""Jobs submitted to two real Ray nodes, each with its own directory and cache, and a real S3 server.

The tests share one cluster and kill its nodes, so they depend on their order.
"""

import json
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import panurge
from infra.local_cluster import LocalCluster
from infra.seaweed import find_free_ports
from panurge.cluster.local_ray import override_environment
from panurge.results.records import get_last_checkpoint_update
from tests.support.fault_injection_run import FaultInjectionRun, compute_max_trial_difference, run_panurge, wait_until
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, isolated_environment):
    with LocalCluster(tmp_path_factory.mktemp("cluster")) as cluster, override_environment(cluster.variables):
        yield cluster


@pytest.fixture(scope="module")
def faulty_sweep(cluster, tmp_path_factory, corpus, encoder):
    """A sweep of two trials with every fault injected. Its file extends another, and only one node has its corpus."""
    directory = tmp_path_factory.mktemp("faults")
    shutil.copytree(corpus, cluster.directory / "worker/tones")
    # This path resolves to a different directory on each node.
    run = FaultInjectionRun(cluster, directory, "/proc/self/cwd/tones", encoder())
    run.job.path.rename(directory / "base.yaml")
    (directory / "space.yaml").write_text("model.dropout: [0.2]")
    run.job.path.write_text("extends: base.yaml\nsweep: {space: space.yaml}")
    run.submit()

    wait_until(run.list_workers)
    # This is the trial's driver. The next attempt can start only if the slots of its workers are released.
    assert run.kill_on_head("ray::ImplicitFunc")
    first_trial = run.wait_until_training(0, worker_count=2)
    run.interrupt_store(5)
    run.wait_until_training(0, after_update=get_last_checkpoint_update(run.store, first_trial.id))
    run.kill_workers_during_upload()

    run.wait_until_training(1, worker_count=2)
    first_trial_state = run.snapshot_trial_state(first_trial)
    run.kill_head()
    run.submit()
    last_checkpoint_update = get_last_checkpoint_update(run.store, run.read_records()[1].id)
    run.wait_until_training(1, after_update=last_checkpoint_update, worker_count=2)
    recovery_seconds = run.kill_node(1)
    log = run.follow_logs()
    return SimpleNamespace(run=run, first_trial_state=first_trial_state, recovery_seconds=recovery_seconds, log=log)


@pytest.fixture
def storage_uri(faulty_sweep):
    """The store of `faulty_sweep`, after which only the head node is alive."""
    return faulty_sweep.run.store.uri


def test_weights_match_a_run_without_faults(faulty_sweep, tmp_path, corpus):
    run = faulty_sweep.run
    expected = run.compute_reference_weights(tmp_path, f"data.corpus={corpus}")
    assert compute_max_trial_difference(run.load_weights(), expected) < 1e-5
    assert run.job.read_report().succeeded


def test_finished_trial_is_not_run_again(faulty_sweep):
    run = faulty_sweep.run
    assert run.snapshot_trial_state(run.read_records()[0]) == faulty_sweep.first_trial_state
    assert "reused" in faulty_sweep.log


def test_trial_resumes_with_fewer_workers_within_a_minute_of_losing_a_node(faulty_sweep):
    assert faulty_sweep.recovery_seconds < 60


def test_each_restart_is_reported_with_its_node_and_the_store_outage_causes_none(faulty_sweep):
    for record in faulty_sweep.run.read_records():
        assert [incident.kind for incident in record.incidents] == ["restart"]
        assert "127.0.0." in record.incidents[0].cause
    assert len(faulty_sweep.run.read_records()) == 2
    assert "Training resumed from update" in faulty_sweep.log


def test_job_leaks_no_resource(faulty_sweep):
    run = faulty_sweep.run
    wait_until(lambda: not run.list_leaked_resources(), 30)
    assert run.get_status()["state"] == "done"


def test_gc_deletes_the_interrupted_upload(faulty_sweep):
    store = faulty_sweep.run.store
    assert store.list_unfinished_uploads("trials")
    assert "abandoned upload" in run_panurge("gc", "--yes", "--storage", store.uri).stdout
    assert not store.list_unfinished_uploads("trials")


def test_no_credential_is_in_a_ray_record_a_log_or_a_stored_file(faulty_sweep, cluster):
    store = faulty_sweep.run.store
    prefixes = ("jobs", "trials", "inputs", "drivers")
    stored_files = [store.read(key) for prefix in prefixes for key in store.list_keys(prefix)]
    logs = {str(path): path.read_bytes() for path in cluster.ray_directory.rglob("*") if path.is_file()}
    ray_records = json.dumps([cluster.list_state(resource) for resource in ("jobs", "actors", "runtime_envs")]).encode()
    assert len(stored_files) > 20
    assert len(logs) > 20
    assert b"panurge drive" in ray_records
    contents = logs | {"the store": b"".join(stored_files), "Ray's records": ray_records}
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN"):
        assert [source for source, data in contents.items() if cluster.variables[name].encode() in data] == [], name


def test_waiting_job_reports_its_reason_and_stopped_jobs_keep_their_checkpoints(storage_uri, cluster, tmp_path, corpus):
    settings = {
        "storage": storage_uri,
        "sweep.seeds": [1],
        "cluster.workers": 1,
        "model.encoder_layer": None,
        "train.max_updates": 99_999,
        "train.eval_every_updates": 99_999,
        "train.freeze_encoder_updates": None,
        "train.checkpoint_every_updates": None,
    }
    running = FaultInjectionRun(cluster, tmp_path, corpus, "log-mel", settings | {"name": "long"})
    queued = FaultInjectionRun(cluster, tmp_path, corpus, "log-mel", settings | {"name": "late", "sweep.seeds": [2]})
    running.submit()
    wait_until(lambda: any(record.activity == "starting" for record in running.read_records()))
    queued.submit()
    wait_until(lambda: any(record.activity for record in queued.read_records()))
    status_output = run_panurge("status").stdout
    assert "waiting  " in status_output
    assert "for 1 worker slot; 0 of 1 are free" in status_output

    run_panurge("stop", "late")
    assert queued.get_status()["state"] == "stopped"
    assert queued.read_records()[0].status == "stopped"
    queued.submit("--until", "+5s")
    assert "Stopping" in queued.follow_logs()
    assert queued.get_status()["note"] == "the --until deadline was reached"

    wait_until(lambda: running.read_records()[0].updates)
    run_panurge("stop", "long")
    record = running.read_records()[0]
    assert record.status == "stopped"
    assert record.updates > 0
    assert get_last_checkpoint_update(running.store, record.id) == record.updates
    wait_until(lambda: not running.list_leaked_resources(), 30)


def test_check_times_updates_on_a_node_and_an_all_reduce_across_nodes(storage_uri, cluster, tmp_path, corpus, encoder):
    cluster.start_node("worker", HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    job = LocalJob(tmp_path, corpus, {"model.encoder": encoder("hubert"), "storage": storage_uri})
    output = run_panurge("check", job.path, "--address", cluster.address).stdout
    assert "Estimate: " in output
    assert float(re.search(r"All-reduce across 2 nodes with Gloo: (\S+) Gbit/s", output)[1]) > 0.01


def test_check_names_the_node_that_cannot_download_the_encoder(storage_uri, cluster, tmp_path, corpus):
    """The previous test started the worker node with an empty Hugging Face cache."""
    job = LocalJob(tmp_path, corpus, {"model.encoder": "openai/whisper-tiny", "storage": storage_uri})
    output = run_panurge("check", job.path, "--address", cluster.address, expected_status=2).stdout
    last_line = output.splitlines()[-1]
    assert "(127.0.0.3): openai/whisper-tiny" in last_line
    assert "hf auth login" in last_line


def test_check_names_the_node_and_the_interface_that_fail_an_all_reduce(cluster, tmp_path, corpus):
    cluster.kill_node("worker")
    cluster.start_node("worker", interface="missing0")
    wait_until(lambda: sum(node["state"] == "ALIVE" for node in cluster.list_state("nodes")) == 2)
    job = LocalJob(tmp_path, corpus, {"storage": cluster.variables["PANURGE_STORAGE"], "cluster.workers": 2})
    output = run_panurge("check", job.path, "--address", cluster.address, expected_status=2).stdout
    assert "Unable to find address for: missing0" in output
    assert "(127.0.0.3), GLOO_SOCKET_IFNAME is 'missing0', but Ray uses the interface lo" in output
    assert output.count("but Ray uses") == 1


def test_node_with_another_panurge_version_is_named(storage_uri, cluster, tmp_path, corpus):
    modified_package = shutil.copytree(Path(panurge.__file__).parent, tmp_path / "other/panurge")
    (modified_package / "added.py").write_text("changed = True")
    cluster.kill_node("worker")
    cluster.start_node("worker", PYTHONPATH=str(modified_package.parent))
    job = LocalJob(tmp_path, corpus, {"storage": storage_uri, "name": "mixed"})
    run_panurge("submit", job.path)
    assert "(127.0.0.3) has Panurge" in run_panurge("logs", "-f", "mixed", expected_status=2).stdout
    assert "Install the same one everywhere" in run_panurge("status").stdout


@pytest.mark.parametrize(
    ("variables", "argument", "message"),
    [
        ({"RAY_AUTH_TOKEN": "wrong"}, "name=any", "rejected the token"),
        ({"RAY_AUTH_TOKEN": "", "RAY_AUTH_MODE": "disabled"}, "name=any", "requires a token"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "name=any", "Check AWS_SECRET_ACCESS_KEY"),
        ({}, "storage=s3://speach/panurge", "Create the bucket"),
        ({"PANURGE_ADDRESS": f"127.0.0.1:{find_free_ports(1)[0]}"}, "name=any", "No Ray cluster answers"),
        ({}, "--until=25:00", "--until takes a time"),
    ],
)
def test_invalid_setup_fails_fast_with_one_line_and_submits_nothing(
    cluster, tmp_path, corpus, variables, argument, message
):
    job = LocalJob(tmp_path, corpus, {"storage": cluster.variables["PANURGE_STORAGE"]})
    start_time = time.monotonic()
    stderr = run_panurge("submit", job.path, "name=any", argument, expected_status=2, **variables).stderr
    assert time.monotonic() - start_time < 15
    assert message in stderr
    assert stderr.count("\n") == 1
    submission_ids = [entry["submission_id"] or "" for entry in cluster.list_state("jobs")]
    assert not any(submission_id.startswith("any") for submission_id in submission_ids)
    assert [bucket["Name"] for bucket in cluster.store.client.list_buckets()["Buckets"]] == ["speech"]
