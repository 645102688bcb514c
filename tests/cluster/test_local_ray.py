"""The demo on embedded Ray, shortened to a few updates, interrupted with Ctrl-C and run again."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from panurge.cluster.local_ray import count_usable_cores
from panurge.results.ranking import make_report
from panurge.results.records import read_job
from panurge.runner import demo
from panurge.storage import open_store

DEMO_COMMAND = [sys.executable, "-m", "panurge", "demo"]


def count_unroutable_packets():
    """Return the kernel's count of attempts to reach another network, where loopback is the only one."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    ipv6 = dict(line.split() for path in Path("/proc/net").glob("snmp6") for line in path.read_text().splitlines())
    return int(values[names.index("OutNoRoutes")]) + int(ipv6.get("Ip6OutNoRoutes", 0))


def list_tagged_processes(tag):
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_TAG") == tag:
                processes.append(process)
    return processes


def list_surviving_processes(tag):
    _, alive = psutil.wait_procs(list_tagged_processes(tag), timeout=10)
    return alive


def list_listening_addresses(tag):
    pids = {process.pid for process in list_tagged_processes(tag)}
    return {entry.laddr for entry in psutil.net_connections() if entry.status == "LISTEN" and entry.pid in pids}


def write_short_demo(directory):
    job = yaml.safe_load((demo.BUNDLED_DEMO_DIRECTORY / "demo.yaml").read_text())
    job["train"] |= {"max_updates": 120, "effective_batch": 8, "eval_every_updates": 120, "learning_rate": 4e-3}
    job |= {"sweep": {"seeds": [1]}, "cluster": {"workers": 2}}
    (directory / demo.DEMO_DIRECTORY).mkdir()
    (directory / demo.DEMO_DIRECTORY / "demo.yaml").write_text(yaml.dump(job))


def restore_default_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Observations of an interrupted run of the demo, and of the run that resumes it."""
    directory = tmp_path_factory.mktemp("demo")
    write_short_demo(directory)
    tag = uuid.uuid4().hex
    # Without SPT_NOENV, Ray's process titles overwrite the environment that psutil reads.
    variables = os.environ | {"TEST_TAG": tag, "SPT_NOENV": "1"}
    options = {"cwd": directory, "env": variables, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    initial_unroutable_count = count_unroutable_packets()
    observed = SimpleNamespace()

    with subprocess.Popen(DEMO_COMMAND, preexec_fn=restore_default_sigint, start_new_session=True, **options) as first:
        while not any('"training"' in path.read_text() for path in directory.glob("runs/trials/*/trial.json")):
            assert first.poll() is None, first.communicate()
            time.sleep(0.1)
        observed.listening_addresses = list_listening_addresses(tag)
        # Each signal reaches Ray's processes too, as it does from a terminal and from `timeout`.
        os.killpg(first.pid, signal.SIGINT)
        os.killpg(first.pid, signal.SIGTERM)
        _, observed.interrupt_stderr = first.communicate(timeout=90)
    observed.interrupt_status = first.returncode
    store = open_store(str(directory / "runs"))
    observed.interrupted_trial = make_report(store, read_job(store, "demo")).trials[0]
    observed.survivors_of_interrupt = list_surviving_processes(tag)

    observed.resumed = subprocess.run(DEMO_COMMAND, timeout=400, **options)
    observed.survivors_of_completion = list_surviving_processes(tag)
    observed.unroutable_count = count_unroutable_packets() - initial_unroutable_count
    return observed


@pytest.mark.slow
def test_ctrl_c_and_sigterm_checkpoint_the_trial(runs):
    assert runs.interrupt_status == 130
    assert "Traceback" not in runs.interrupt_stderr
    assert runs.interrupted_trial.status == "stopped"
    assert runs.interrupted_trial.updates > 0
    assert not runs.interrupted_trial.interventions


@pytest.mark.slow
def test_next_run_resumes_the_interrupted_trial(runs):
    assert runs.resumed.returncode == 0, runs.resumed.stderr
    assert f"resumed at {runs.interrupted_trial.updates} " in runs.resumed.stderr


@pytest.mark.slow
@pytest.mark.parametrize("expected", ["dev BLEU", "Synthetic", "one seed", "audio shuffled", "translated:"])
def test_demo_prints_a_table_and_a_translation_labelled_as_synthetic(runs, expected):
    assert expected in runs.resumed.stdout


@pytest.mark.slow
def test_no_process_outlives_the_run(runs):
    assert runs.survivors_of_interrupt == []
    assert runs.survivors_of_completion == []


@pytest.mark.slow
def test_embedded_ray_listens_only_on_loopback(runs):
    hosts = {address.ip.removeprefix("::ffff:") for address in runs.listening_addresses}
    assert hosts == {"127.0.0.1"}, runs.listening_addresses


@pytest.mark.slow
def test_embedded_ray_contacts_no_outside_address(runs):
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        pytest.skip("needs the network namespace of scripts/test")
    assert runs.unroutable_count == 0


def test_core_count_respects_the_cpu_affinity():
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(affinity)])
    try:
        assert count_usable_cores() == 1
    finally:
        os.sched_setaffinity(0, affinity)


def test_cores_are_counted_on_a_system_without_cpu_affinity(monkeypatch):
    core_count = count_usable_cores()
    monkeypatch.delattr(os, "sched_getaffinity")
    assert count_usable_cores() >= core_count
