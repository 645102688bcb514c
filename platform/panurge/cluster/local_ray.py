"""Starts an embedded Ray on this machine: on loopback, with token authentication, and contacting no other host."""

import logging
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from panurge.cluster.ray_internals import reload_security_settings
from panurge.training.devices import Machine

# Set in every process of a run, on any cluster.
WORKER_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_LOOPBACK_ENVIRONMENT = {
    # Ray reports even that reporting is disabled, so that report goes to a closed port.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
    # Without this, Ray connects a socket to a public DNS resolver to find this host's address, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# Only trial specs and task descriptions pass through the object store.
_OBJECT_STORE_BYTES = 256 << 20


@contextmanager
def override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set `variables` in `os.environ`, and restore their previous values on exit."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _block_sigterm() -> Iterator[None]:
    """Block SIGTERM in the processes started in this context, so they can checkpoint when our group is signaled."""
    previous_handler = signal.getsignal(signal.SIGTERM)
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, previous_handler)  # `ray.init` installs its own
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def count_usable_cores() -> int:
    """Return the number of cores that the CPU affinity and the container's quota allow."""
    import joblib

    return joblib.cpu_count()


@contextmanager
def start_local_ray(machine: Machine) -> Iterator[None]:
    """Start Ray with the cores and GPUs of `machine`, and shut it down on exit."""
    # Without a token, any user of this host could run code as our user.
    authentication = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        override_environment(_LOOPBACK_ENVIRONMENT | authentication),
        tempfile.TemporaryDirectory(prefix="panurge-") as head_home,
    ):
        reload_security_settings()
        # Ray's head queries cloud metadata addresses unless its HOME has this file. Workers keep the real HOME.
        Path(head_home, "ray_bootstrap_config.yaml").write_text("{}")
        head_environment = {"HOME": head_home, "PYTHONUSERBASE": site.getuserbase()}
        worker_environment = WORKER_ENVIRONMENT | {"HOME": str(Path.home())}
        try:
            with override_environment(head_environment), _block_sigterm():
                ray.init(
                    address="local",
                    num_cpus=machine.core_count,
                    num_gpus=len(machine.gpus),
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": worker_environment},
                )
            yield
        finally:
            ray.shutdown()
