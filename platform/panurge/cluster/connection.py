"""Opens the cluster of a job: the one at RAY_ADDRESS, the one that this process is connected to, or this machine."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import ray

from panurge.cluster.local_ray import WORKER_ENVIRONMENT, count_usable_cores, start_local_ray
from panurge.cluster.nodes import Node, call_with_resources, get_live_nodes, map_nodes, open_worker_nodes
from panurge.cluster.ray_data import find_nodes
from panurge.config.loading import is_cluster_configured
from panurge.training.devices import Machine, detect_local_machine
from panurge_models.errors import InputError

_CONNECT_TIMEOUT_SECONDS = 10


@dataclass
class Cluster:
    machines: list[Machine]
    is_embedded: bool
    """Whether this process starts its own Ray, which it does only when there is work for it."""
    nodes: dict[str, Node] = field(default_factory=dict)
    """Handles for preflight checks, by node id. `ensure_started` closes them."""
    exit_stack: ExitStack = field(default_factory=ExitStack)

    def call_on_nodes[Result](self, function: Callable[[], Result], node_ids: Sequence[str]) -> dict[str, Result]:
        """Call `function` on each of `node_ids` concurrently, and return the results by node id."""
        nodes = {node_id: self.nodes[node_id] for node_id in node_ids}
        return map_nodes(nodes, lambda node: node.call(function))

    def call_on_worker[Result](
        self, function: Callable[[], Result], resources: dict[str, float], machines: Sequence[Machine]
    ) -> Result:
        """Call `function` on one of `machines` while holding `resources`, or in this process if `is_embedded`.

        Raises:
            WorkerUnavailableError: None of `machines` has `resources` free, or the call failed.
        """
        if self.is_embedded:
            return function()
        return call_with_resources(function, resources, [machine.node_id for machine in machines])

    def ensure_started(self) -> dict[str, Machine]:
        """Start the embedded Ray if necessary, and return the machines by node id."""
        if not self.is_embedded:
            self.close_nodes()
            return {machine.node_id: machine for machine in self.machines}
        if not ray.is_initialized():
            self.exit_stack.enter_context(start_local_ray(self.machines[0]))
        return dict.fromkeys(get_live_nodes(), self.machines[0])

    def find_nodes(self, predicate: Callable[[], bool]) -> list[str]:
        """Return the ids of the nodes on which `predicate` is true. An embedded Ray's only node always qualifies."""
        return list(self.ensure_started()) if self.is_embedded else find_nodes(predicate)

    def close_nodes(self) -> None:
        while self.nodes:
            _, node = self.nodes.popitem()
            node.close()


@contextmanager
def open_cluster() -> Iterator[Cluster]:
    """Yield the cluster, and on exit shut down any Ray instance or connection that was started for it."""
    with ExitStack() as exit_stack:
        if is_cluster_configured() and not ray.is_initialized():
            exit_stack.callback(ray.shutdown)
            _connect(os.environ["RAY_ADDRESS"].strip())
        if ray.is_initialized():
            cluster = Cluster(machines=[], is_embedded=False, nodes=open_worker_nodes())
            exit_stack.callback(cluster.close_nodes)
            cluster.machines.extend(map_nodes(cluster.nodes, Node.detect_machine).values())
            yield cluster
        elif sys.platform != "linux":
            raise InputError("Training needs Linux, as DeepSpeed does. Run this job there, or `panurge submit` it.")
        else:
            machine = detect_local_machine(count_usable_cores())
            yield Cluster(machines=[machine], is_embedded=True, exit_stack=exit_stack)


def _connect(address: str) -> None:
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, which is a URL. Pass it to `panurge submit --address`, "
            "or run on a node of the cluster with RAY_ADDRESS=auto."
        )
    try:
        if address != "auto":
            # Ray would retry an unreachable address for minutes.
            url = urlsplit(f"//{address}")
            socket.create_connection((url.hostname, url.port or 0), timeout=_CONNECT_TIMEOUT_SECONDS).close()
        ray.init(
            address, log_to_driver=False, logging_level=logging.ERROR, runtime_env={"env_vars": WORKER_ENVIRONMENT}
        )
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"No Ray cluster answers at RAY_ADDRESS={address}: {reason}") from error
