"""Two Ray nodes and an S3 store on this machine. Each node has its own directory, cache and loopback address.

usage: python -m infra.local_cluster DIRECTORY
"""

import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
import requests

from infra.seaweed import BUCKET, Seaweed, find_free_ports

NODE_ADDRESSES = {"head": "127.0.0.2", "worker": "127.0.0.3"}
# Set in every process of a node, so that `list_processes` finds those that have been reparented too.
_NODE_TAG_VARIABLE = "PANURGE_LOCAL_NODE"
_NODE_START_TIMEOUT_SECONDS = 120


class LocalCluster:
    """A context manager that runs the store and both nodes.

    Attributes:
        address: The URL of Ray's dashboard.
        variables: The environment variables that a client needs to submit jobs.
    """

    def __init__(self, directory: Path, core_counts: dict[str, int] | None = None) -> None:
        self.directory = directory.resolve()
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.core_counts = core_counts or dict.fromkeys(NODE_ADDRESSES, 1)
        self.store = Seaweed(self.directory / "store", secrets.token_hex(10).upper(), secrets.token_hex(20))
        self._id = secrets.token_hex(8)
        self._ray_port, self._dashboard_port = find_free_ports(2)
        self.address = f"http://127.0.0.1:{self._dashboard_port}"
        self._secrets = self.store.variables | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.variables = self._secrets | {"PANURGE_ADDRESS": self.address, "PANURGE_STORAGE": f"s3://{BUCKET}/panurge"}
        # Not under `directory`, since the length of a socket's path is limited.
        self._ray_files = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        self.ray_directory = Path(self._ray_files.name)
        self._launchers: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        try:
            self.store.start()
            for node in NODE_ADDRESSES:
                self.start_node(node)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for node in NODE_ADDRESSES:
            self.kill_node(node)
        self.store.kill()
        self._ray_files.cleanup()

    def start_node(self, node: str, interface: str = "lo", **variables: str) -> None:
        """Start `node` with the extra environment `variables`, and wait until the head lists it."""
        home = self.directory / node
        home.mkdir(exist_ok=True)
        log_path = home / "log"
        command = [str(Path(__file__).with_name("start-node")), node, interface, *self._build_ray_options(node)]
        environment = self._build_environment(node, home) | variables
        previous_ids = self._list_node_ids(node)
        with log_path.open("a") as log:
            launcher = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=home, env=environment, start_new_session=True
            )
        self._launchers[node] = launcher
        deadline = time.monotonic() + _NODE_START_TIMEOUT_SECONDS
        while not self._list_node_ids(node) - previous_ids:
            if launcher.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The {node} did not start:\n{log_path.read_text()[-2000:]}")
            time.sleep(0.5)

    def _build_environment(self, node: str, home: Path) -> dict[str, str]:
        node_variables = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HOME": str(home),
            "XDG_CACHE_HOME": str(home / "cache"),
            "PANURGE_CACHE": str(home / "cache/panurge"),
            "NODE_ADDRESS": NODE_ADDRESSES[node],
            _NODE_TAG_VARIABLE: f"{self._id}/{node}",
            # Without this, Ray's process titles overwrite the environment that holds the tag.
            "SPT_NOENV": "1",
        }
        return os.environ | self._secrets | node_variables

    def _build_ray_options(self, node: str) -> list[str]:
        options = [
            f"--num-cpus={self.core_counts[node]}",
            "--num-gpus=0",
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--dashboard-agent-listen-port={find_free_ports(1)[0]}",
        ]
        if node != "head":
            return [f"{NODE_ADDRESSES['head']}:{self._ray_port}", *options]
        return [
            *options,
            f"--port={self._ray_port}",
            f"--dashboard-port={self._dashboard_port}",
            f"--temp-dir={self.ray_directory}",
            f"--ray-client-server-port={find_free_ports(1)[0]}",
        ]

    def list_state(self, resource: str) -> list[dict]:
        """Return the State API's list of `resource`, such as `nodes`, `actors` or `placement_groups`."""
        headers = {"Authorization": f"Bearer {self._secrets['RAY_AUTH_TOKEN']}"}
        response = requests.get(f"{self.address}/api/v0/{resource}?limit=10000", headers=headers, timeout=30)
        return response.json()["data"]["result"]["result"]

    def _list_node_ids(self, node: str) -> set[str]:
        """Return the id of each Ray node, live or dead, at the address of `node`."""
        try:
            return {info["node_id"] for info in self.list_state("nodes") if info["node_ip"] == NODE_ADDRESSES[node]}
        except requests.RequestException, KeyError:  # the dashboard has not started yet
            return set()

    def list_processes(self, node: str) -> list[psutil.Process]:
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):  # it has exited, or belongs to another user
                if process.environ().get(_NODE_TAG_VARIABLE) == f"{self._id}/{node}":
                    processes.append(process)
        return processes

    def kill_node(self, node: str) -> None:
        """Simulate a power failure: stop all the node's processes before killing any, so that none can react."""
        while processes := self.list_processes(node):
            for signal_number in (signal.SIGSTOP, signal.SIGKILL):
                for process in processes:
                    with suppress(psutil.Error):
                        process.send_signal(signal_number)
            time.sleep(0.2)
        if launcher := self._launchers.pop(node, None):
            launcher.wait()


def main(directory: Path) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), LocalCluster(directory) as cluster:
        exports = [f"export {name}={shlex.quote(value)}\n" for name, value in cluster.variables.items()]
        variables_path = cluster.directory / "variables"
        variables_path.touch(mode=0o600)
        variables_path.write_text("".join(exports))
        print(f"The cluster runs until Ctrl-C. In another terminal: source {variables_path}", flush=True)
        signal.pause()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
