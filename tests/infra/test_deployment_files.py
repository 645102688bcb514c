"""Checks the deployment files without deploying: by linting, with stubs, and with setup-host writing to DESTDIR."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
STORE_SETTINGS = "AWS_ENDPOINT_URL=https://s3.example.net\nAWS_DEFAULT_REGION=gra\nAWS_ACCESS_KEY_ID=a\nAWS_SECRET_ACCESS_KEY=s3-secret"


def run_setup_host(root, *arguments):
    command = [ROOT / "infra/setup-host", *arguments]
    return subprocess.run(command, env=os.environ | {"DESTDIR": str(root)}, capture_output=True, text=True)


def test_every_shell_script_passes_shellcheck():
    paths = [
        path for directory in ("infra", "scripts", ".ci") for path in (ROOT / directory).iterdir() if path.is_file()
    ]
    scripts = [path for path in paths if path.read_text().startswith("#!/usr/bin/env bash")]
    result = subprocess.run([Path(sys.executable).with_name("shellcheck"), *scripts], capture_output=True, text=True)
    assert len(scripts) >= 9
    assert result.returncode == 0, result.stdout


def test_setup_host_requires_credentials_keeps_its_token_and_puts_no_secret_in_the_unit(tmp_path):
    settings = tmp_path / "etc/panurge/environment"
    unit = tmp_path / "etc/systemd/system/panurge.service"
    assert "Set AWS_ENDPOINT_URL" in run_setup_host(tmp_path, "head", "wg0").stderr
    settings.write_text(STORE_SETTINGS)
    assert "Set RAY_AUTH_TOKEN" in run_setup_host(tmp_path, "worker", "wg0", "10.8.0.1").stderr
    assert run_setup_host(tmp_path, "head", "wg0").returncode == 0
    head_settings = settings.read_text()
    assert run_setup_host(tmp_path, "worker", "wg0", "10.8.0.1").returncode == 0
    assert settings.read_text() == head_settings
    token = head_settings.split("s3-secret\nRAY_AUTH_TOKEN=")[1].strip()
    assert len(token) == 64
    assert "start-node worker wg0 10.8.0.1:6379\n" in unit.read_text()
    assert settings.stat().st_mode & 0o077 == 0
    assert token not in unit.read_text()
    assert "s3-secret" not in unit.read_text()


@pytest.mark.parametrize(
    "arguments", [[], ["head"], ["worker", "wg0"], ["head", 'wg0" accept'], ["worker", "wg0", "a:1"]]
)
def test_setup_host_rejects_invalid_arguments_and_writes_nothing(tmp_path, arguments):
    assert run_setup_host(tmp_path, *arguments).returncode == 2
    assert not list(tmp_path.iterdir())


def test_manifests_name_this_release_and_publish_ports_only_on_loopback():
    spec = list(yaml.safe_load_all((ROOT / "infra/kuberay.yaml").read_text()))[1]["spec"]
    assert spec["rayVersion"] == version("ray")
    assert spec["headGroupSpec"]["template"]["spec"]["containers"][0]["image"] == f"panurge:{version('panurge')}"
    services = yaml.safe_load((ROOT / "infra/compose.yaml").read_text())["services"].values()
    assert {port.split(":")[0] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}


def test_each_slurm_job_has_its_own_ray_directory(tmp_path):
    stubs = {"scontrol": "echo node1; echo node2", "ip": "echo 1: ib0 inet 127.0.0.1/8", "python": "true"}
    stubs |= dict.fromkeys(["srun", "panurge"], 'echo "$RAY_TMPDIR"')
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name, body in stubs.items():
        (tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / ".venv/bin" / name).chmod(0o755)
    variables = {"PATH": os.defpath, "PANURGE_INTERFACE": "ib0", "SLURM_SUBMIT_DIR": str(tmp_path)}
    variables |= {"SLURM_JOB_NODELIST": "nodes", "SLURM_CPUS_PER_TASK": "1"}
    command = ["bash", ROOT / "infra/panurge.sbatch", "job.yaml"]
    for job_id in ("41", "42"):
        output = subprocess.check_output(command, env=variables | {"SLURM_JOB_ID": job_id}, text=True)
        assert output.split() == [f"/tmp/panurge-{os.getuid()}-{job_id}"] * 3
