"""Runs an all-reduce across nodes, to measure its bandwidth or to name the network interface at fault."""

import ipaddress
import logging
import os
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist

from panurge.cluster.addresses import create_rendezvous_url
from panurge.cluster.nodes import create_actor
from panurge.cluster.placement import group_by_torch_build
from panurge.cluster.ray_internals import get_free_resources
from panurge.training.devices import Machine
from panurge.training.failures import format_error
from panurge.training.process_group import join_process_group

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
# After one rank has failed, the time that the others get to report their own errors.
_ERROR_GRACE_SECONDS = 2
# Tried in order until one takes `_MIN_TIMED_SECONDS`, so that a slow link is not sent the largest.
_PAYLOAD_BYTES = (1 << 20, 8 << 20, 64 << 20)
_MIN_TIMED_SECONDS = 0.5


@dataclass(frozen=True)
class NetworkReport:
    text: str
    has_failed: bool = False


@dataclass(frozen=True)
class _Interfaces:
    variable: str
    """NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME."""
    configured: str | None
    """The value of `variable`."""
    used_by_ray: str | None
    """The interface of the node's Ray address, which the other nodes are known to reach."""

    @property
    def is_mismatched(self) -> bool:
        return self.used_by_ray is not None and (self.configured or "").removeprefix("=") != self.used_by_ray

    def format_setting(self) -> str:
        return f"{self.variable} is {'not set' if self.configured is None else repr(self.configured)}"


def check_network(machines: Sequence[Machine]) -> list[NetworkReport]:
    """Return a report for each set of `machines` that one trial could span."""
    return [_check_machines(group) for group in group_by_torch_build(machines).values() if len(group) > 1]


def _check_machines(machines: Sequence[Machine]) -> NetworkReport:
    free_resources = get_free_resources()
    # A CUDA context on a busy GPU could run its trial out of memory.
    use_gpu = all(machine.gpus and free_resources.get(machine.node_id, {}).get("GPU", 0) >= 1 for machine in machines)
    backend = "NCCL" if use_gpu else "Gloo"
    title = f"All-reduce across {len(machines)} nodes with {backend}"
    if machines[0].gpus and not use_gpu:
        title += " (not NCCL, since a node has no free GPU)"
    with ExitStack() as stack:
        actors = [create_actor(machine.node_id, {"GPU": 1} if use_gpu else {}) for machine in machines]
        for actor in actors:
            stack.callback(ray.kill, actor)
        try:
            read_interfaces = partial(_read_interfaces, f"{backend.upper()}_SOCKET_IFNAME")
            interfaces = ray.get([actor.call.remote(read_interfaces) for actor in actors], timeout=_TIMEOUT_SECONDS)
            url = ray.get(actors[0].call.remote(create_rendezvous_url), timeout=_TIMEOUT_SECONDS)
        except ray.exceptions.RayError as error:
            logger.debug("The all-reduce's workers did not start", exc_info=True)
            return NetworkReport(f"{title} was not run, since its workers did not start: {format_error(error)}")
        measure = partial(_measure_bandwidth, use_gpu, url, len(actors))
        calls = [actor.call.remote(partial(measure, rank)) for rank, actor in enumerate(actors)]
        errors = _collect_errors(calls)
        if not errors:
            return NetworkReport(f"{title}: {ray.get(calls[0]):.3g} Gbit/s.")
    return NetworkReport(f"{title} failed.\n{_format_failure(machines, interfaces, errors)}", has_failed=True)


def _collect_errors(calls: list[Any]) -> dict[int, str]:
    """Wait for `calls`, and return the error of each that fails or times out, by rank.

    A failed rank leaves the others waiting, so the first error shortens the timeout.
    """
    errors = {}
    pending = calls
    deadline = time.monotonic() + _TIMEOUT_SECONDS + _ERROR_GRACE_SECONDS
    while pending and time.monotonic() < deadline:
        ready, pending = ray.wait(pending, timeout=max(0, deadline - time.monotonic()))
        for call in ready:
            try:
                ray.get(call)
            except ray.exceptions.RayError as error:
                logger.debug("Rank %d failed the all-reduce", calls.index(call), exc_info=True)
                errors[calls.index(call)] = format_error(getattr(error, "cause", None) or error)
                deadline = min(deadline, time.monotonic() + _ERROR_GRACE_SECONDS)
    return errors | {calls.index(call): "no result" for call in pending}


def _format_failure(machines: Sequence[Machine], interfaces: Sequence[_Interfaces], errors: dict[int, str]) -> str:
    """Return each rank's error, then the interfaces to correct or else advice on the firewall."""
    error_lines = [
        f"On {machines[rank].host}, where {interfaces[rank].format_setting()}: {errors[rank]}"
        for rank in sorted(errors)
    ]
    corrections = [
        f"On {machine.host}, {interface.format_setting()}, but Ray uses the interface {interface.used_by_ray}. "
        "Restart that node with infra/start-node on that interface."
        for machine, interface in zip(machines, interfaces, strict=True)
        if interface.is_mismatched
    ]
    firewall_advice = "Check that every node accepts connections from the others on all ports of those interfaces."
    return "\n".join(error_lines + (corrections or [firewall_advice]))


def _read_interfaces(variable: str) -> _Interfaces:
    node_address = ipaddress.ip_address(ray.util.get_node_ip_address())
    # By subnet, since an interface may answer on addresses that it does not list. An exact match sorts first.
    candidates = [
        (address.address != str(node_address), name)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
        and node_address in ipaddress.ip_network(f"{address.address}/{address.netmask or 32}", strict=False)
    ]
    return _Interfaces(variable, os.environ.get(variable), min(candidates)[1] if candidates else None)


def _measure_bandwidth(use_gpu: bool, rendezvous_url: str, world_size: int, rank: int) -> float:
    """Return the bus bandwidth in Gbit/s: the rate at which each rank of a ring all-reduce sends."""
    device = torch.device("cuda:0" if use_gpu else "cpu")  # the actor sees only its own GPU
    join_process_group(device, rendezvous_url, rank, world_size, timedelta(seconds=_TIMEOUT_SECONDS))
    _time_all_reduce(_PAYLOAD_BYTES[0], device)  # the first collective opens the connections
    for payload_bytes in _PAYLOAD_BYTES:
        seconds = _time_all_reduce(payload_bytes, device)
        if seconds >= _MIN_TIMED_SECONDS:
            break
    return 2 * (world_size - 1) / world_size * 8 * payload_bytes / seconds / 1e9


def _time_all_reduce(payload_bytes: int, device: torch.device) -> float:
    """Return the seconds that the last rank to start took, the same value on every rank."""
    payload = torch.ones(payload_bytes // torch.float32.itemsize, dtype=torch.float32, device=device)
    start_time = time.perf_counter()
    dist.all_reduce(payload)
    payload[0].item()  # waits for the GPU
    seconds = torch.tensor([time.perf_counter() - start_time], device=device)
    dist.all_reduce(seconds, dist.ReduceOp.MIN)
    return seconds.item()
