"""Inspects the nodes of a running cluster, and calls functions on them."""

import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from panurge.cluster.addresses import format_host
from panurge.cluster.ray_internals import get_free_resources
from panurge.config.version import format_version_mismatch, get_source_version
from panurge.storage.base import StoreError
from panurge.training.devices import Machine, detect_local_machine
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

NODE_ID_LABEL = "ray.io/node-id"
_ACTOR_START_TIMEOUT_SECONDS = 30
_MAX_CONCURRENT_CALLS = 32
_BUSY_MESSAGE = "the cluster is busy"


class WorkerUnavailableError(InputError):
    """No node could run a function with a worker's resources. The message gives the reason."""


def get_live_nodes() -> dict[str, dict[str, Any]]:
    """Return Ray's description of each live node, by node id."""
    return {node_info["NodeID"]: node_info for node_info in ray.nodes() if node_info["Alive"]}


def make_node_selector(node_ids: Iterable[str]) -> dict[str, str]:
    """Return a label selector that matches any of `node_ids`."""
    return {NODE_ID_LABEL: f"in({','.join(node_ids)})"}


def get_last_error_line(error: BaseException) -> str:
    """Return the last line of `error`, where Ray gives the cause after a remote traceback."""
    return str(error).strip().rpartition("\n")[2]


def create_actor(node_id: str, resources: Mapping[str, float], expose_all_gpus: bool = False) -> Any:
    """Start an actor on `node_id` that holds `resources`. Its method `call` runs a function there.

    With `expose_all_gpus`, the actor sees the node's GPUs without reserving them, so it never waits for another job.
    """

    # A local class is pickled by value, so it also runs on a node with another version of Panurge.
    class Caller:
        def get_version(self) -> str:
            try:
                from panurge.config import version
            except ImportError:
                return "of an unknown version"
            return version.get_source_version()

        def call(self, function: Callable[[], Any]) -> Any:
            return function()

    actor_class: Any = ray.remote(Caller)
    runtime_env = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}} if expose_all_gpus else {}
    return actor_class.options(
        num_cpus=resources.get("CPU", 0),
        num_gpus=resources.get("GPU", 0),
        runtime_env=runtime_env,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
    ).remote()


class Node:
    """A handle for calls on one node. It keeps an actor there until it is closed."""

    def __init__(self, node_info: dict[str, Any]) -> None:
        self.id = node_info["NodeID"]
        self.resources = node_info["Resources"]
        self.host = format_host(node_info["NodeManagerHostname"], node_info["NodeManagerAddress"])
        self._actor = create_actor(self.id, {}, expose_all_gpus=True)

    def _get_result(self, result_ref: Any) -> Any:
        """Wait for `result_ref`, and convert a remote error to an `InputError` that names this node."""
        try:
            return ray.get(result_ref)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, InputError | StoreError):
                raise InputError(f"On {self.host}: {cause}") from error
            raise InputError(f"Panurge does not run on {self.host}: {get_last_error_line(error)}") from error

    def call[Result](self, function: Callable[[], Result]) -> Result:
        return self._get_result(self._actor.call.remote(function))

    def check_version(self) -> None:
        """Raise `InputError` unless the node has the same Panurge source as this process."""
        node_version = self._get_result(self._actor.get_version.remote())
        if node_version != get_source_version():
            raise InputError(format_version_mismatch(self.host, node_version, get_source_version()))

    def detect_machine(self) -> Machine:
        """Return the node's hardware, limited to the cores and GPUs that it offers to Ray."""
        self.check_version()
        machine = self.call(detect_local_machine)
        gpu_count = int(self.resources.get("GPU", 0))
        if gpu_count > len(machine.gpus):
            raise InputError(f"PyTorch on {self.host} cannot use its GPUs. Install a CUDA build there.")
        core_count = int(self.resources.get("CPU", 0))
        return replace(machine, core_count=core_count, gpus=machine.gpus[:gpu_count], host=self.host, node_id=self.id)

    def close(self) -> None:
        ray.kill(self._actor)


def call_with_resources[Result](
    function: Callable[[], Result], resources: dict[str, float], node_ids: Iterable[str]
) -> Result:
    """Call `function` on one of `node_ids` that has `resources` free, without waiting for them.

    Raises:
        WorkerUnavailableError: No node has `resources` free, or the call failed other than with an `InputError`.
    """
    free_resources = get_free_resources()
    available_ids = [
        node_id
        for node_id in node_ids
        if all(free_resources.get(node_id, {}).get(name, 0) >= amount for name, amount in resources.items())
    ]
    if not available_ids:
        raise WorkerUnavailableError(_BUSY_MESSAGE)
    actor = create_actor(available_ids[0], resources)
    try:
        # Another job may have taken the resources since they were listed.
        ray.get(actor.get_version.remote(), timeout=_ACTOR_START_TIMEOUT_SECONDS)
        return ray.get(actor.call.remote(function))
    except ray.exceptions.GetTimeoutError as error:
        raise WorkerUnavailableError(_BUSY_MESSAGE) from error
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, InputError):
            raise cause from error
        raise WorkerUnavailableError(f"a node failed: {get_last_error_line(error).rstrip('.')}") from error
    finally:
        ray.kill(actor)


def open_worker_nodes() -> dict[str, Node]:
    """Return a handle for each live node that offers a core, by node id. The caller closes them."""
    return {node_id: Node(info) for node_id, info in get_live_nodes().items() if info["Resources"].get("CPU")}


def map_nodes[Result](nodes: dict[str, Node], function: Callable[[Node], Result]) -> dict[str, Result]:
    """Call `function` on all `nodes` concurrently, and return the results by node id, omitting nodes that have died.

    Raises:
        InputError: With the message of every live node on which `function` raised one.
    """
    results = {}
    errors = []
    pool = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS)
    try:
        futures = {node_id: pool.submit(function, node) for node_id, node in nodes.items()}
        for node_id, future in futures.items():
            try:
                results[node_id] = future.result()
            except InputError as error:
                logger.debug("A call on the node %s failed", node_id, exc_info=True)
                if node_id in get_live_nodes():
                    errors.append(error)
    finally:
        pool.shutdown(wait=False)  # Ctrl-C must not wait for a slow node
    if errors:
        raise InputError("\n".join(map(str, errors))) from errors[0]
    return results
