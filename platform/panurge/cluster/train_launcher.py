"""Launches one attempt at a trial, as a Ray Train run on the nodes that can take it now."""

import logging
import tempfile
import time
import traceback
import zlib
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from panurge.cluster.nodes import Node, get_last_error_line, get_live_nodes, make_node_selector
from panurge.cluster.placement import (
    Allocation,
    Placement,
    Shortage,
    allocate_workers,
    count_slots_by_build,
    is_suitable,
)
from panurge.cluster.ray_internals import create_trainer, get_free_resources, is_startup_timeout, is_train_error
from panurge.training.devices import Machine
from panurge.training.failures import Failure, FailureKind, WorkerLostError, classify_failure
from panurge.training.node_checks import NodeRequirements
from panurge.training.trial_spec import TrialSpec
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

_NODE_RECHECK_SECONDS = 120
# Less than a trial's driver reserves, so that a tag never matches the placement group of a driver.
_MAX_MEMORY_TAG_BYTES = (16 << 20) - 1


@dataclass(frozen=True)
class _NodeRejection:
    checked_at: float
    reason: str


@dataclass
class TrainLauncher:
    """Implements `WorkerLauncher`. `run_attempt` uses the allocation made by the last `find_wait_reason`."""

    placement: Placement
    target_worker_count: int
    machines: dict[str, Machine | None]
    """By node id. None for a node that the job cannot use."""
    requirements: NodeRequirements
    is_embedded: bool
    _allocation: Allocation | None = None
    _candidate_node_ids: list[str] = field(default_factory=list)
    _rejections: dict[str, _NodeRejection] = field(default_factory=dict)
    _excluded_node_ids: dict[str, set[str]] = field(default_factory=dict)
    """By trial id."""

    def find_wait_reason(self, spec: TrialSpec) -> str | None:
        """Allocate workers for `spec` and return None, or return what it must wait for."""
        _remove_placement_group(spec.trial_id)
        nodes = get_live_nodes()
        for node_id in nodes.keys() - self.machines.keys():
            self._check_new_node(nodes[node_id])
        suitable_ids = [node_id for node_id in nodes if self._is_node_suitable(node_id, spec)]
        excluded_ids = self._excluded_node_ids.get(spec.trial_id, set())
        self._candidate_node_ids = [node_id for node_id in suitable_ids if node_id not in excluded_ids] or suitable_ids

        free_resources = get_free_resources()
        node_ids = self._candidate_node_ids
        outcome = allocate_workers(
            self.placement,
            self.target_worker_count,
            total_slots=[self.placement.count_slots(nodes[node_id]["Resources"]) for node_id in node_ids],
            free_slots=[self.placement.count_slots(free_resources.get(node_id, {})) for node_id in node_ids],
            torch_builds=[self._get_torch_build(node_id) for node_id in node_ids],
        )
        if isinstance(outcome, Shortage):
            self._allocation = None
            reasons = [rejection.reason for node_id, rejection in self._rejections.items() if node_id in nodes]
            return ". ".join([outcome.description, *reasons])
        self._allocation = outcome
        return None

    def exclude_node(self, trial_id: str, node_id: str) -> bool:
        """Keep `trial_id` off `node_id`. Return False if it already was, or if the other nodes cannot run it."""
        excluded_ids = self._excluded_node_ids.setdefault(trial_id, set())
        if node_id in excluded_ids:
            return False
        excluded_ids.add(node_id)
        nodes = get_live_nodes()
        remaining_ids = [other for other in self._candidate_node_ids if other != node_id and other in nodes]
        slots_by_build = count_slots_by_build(
            [self.placement.count_slots(nodes[other]["Resources"]) for other in remaining_ids],
            [self._get_torch_build(other) for other in remaining_ids],
        )
        settings = self.placement.settings
        min_workers = 1 if isinstance(settings.workers, int) else settings.min_workers
        return max(slots_by_build.values(), default=0) >= min_workers

    def run_attempt(self, spec: TrialSpec) -> Failure | None:
        """Run `spec` on the allocated workers, and return its failure, if any."""
        from ray.train import FailureConfig, RunConfig

        from panurge.cluster.train_backend import RendezvousConfig
        from panurge.cluster.train_worker import run_worker

        with tempfile.TemporaryDirectory(prefix="panurge-") as scratch_directory:
            rendezvous = RendezvousConfig(Path(scratch_directory), use_file_store=self.is_embedded)
            trainer = create_trainer(
                # The controller would unpickle a `train_loop_config`, and so import torch.
                partial(run_worker, spec, self.placement.cores_per_worker),
                scaling_config=self.build_scaling_config(_compute_memory_tag(spec.trial_id)),
                backend_config=rendezvous,
                run_config=RunConfig(
                    name=spec.trial_id,
                    storage_path=scratch_directory,
                    # By default, Train would request the same workers again indefinitely.
                    failure_config=FailureConfig(controller_failure_limit=0),
                ),
            )
            try:
                trainer.fit()
            except Exception as error:
                logger.debug("An attempt at %s failed", spec.trial_id, exc_info=True)
                _remove_placement_group(spec.trial_id)
                return _classify_train_error(error, rendezvous.read_worker_hosts())
        return None

    def build_scaling_config(self, memory_bytes: int) -> Any:
        """Return the `ScalingConfig` that requests the allocated workers, each with `memory_bytes` of memory."""
        from ray.train import ScalingConfig

        allocation = self._allocation
        assert allocation is not None
        node_ids = self._candidate_node_ids
        if not allocation.on_one_host:
            node_ids = [node_id for node_id in node_ids if self._get_torch_build(node_id) == allocation.torch_build]
        return ScalingConfig(
            num_workers=allocation.worker_count,
            use_gpu=self.placement.use_gpu,
            resources_per_worker=self.placement.resources | {"memory": memory_bytes},
            placement_strategy="STRICT_PACK" if allocation.on_one_host else "PACK",
            label_selector=make_node_selector(node_ids),
        )

    def _is_node_suitable(self, node_id: str, spec: TrialSpec) -> bool:
        machine = self.machines.get(node_id)
        if machine is None:
            return False
        return is_suitable(machine, self.placement.settings, self.placement.use_gpu, spec.recipe.precision)

    def _get_torch_build(self, node_id: str) -> str:
        machine = self.machines[node_id]
        assert machine is not None
        return machine.torch_build

    def _check_new_node(self, node_info: dict[str, Any]) -> None:
        """Run the preflight checks on a node that joined later. A node that fails is checked again periodically."""
        if not node_info["Resources"].get("CPU"):
            return
        rejection = self._rejections.get(node_info["NodeID"])
        if rejection and time.monotonic() < rejection.checked_at + _NODE_RECHECK_SECONDS:
            return
        with closing(Node(node_info)) as node:
            try:
                machine = node.detect_machine()
                node.call(self.requirements.check_node)
            except InputError as error:
                logger.debug("Rejected the node %s", node.host, exc_info=True)
                self._rejections[node.id] = _NodeRejection(time.monotonic(), str(error))
            else:
                self.machines[node.id] = machine
                self._rejections.pop(node.id, None)


def _compute_memory_tag(trial_id: str) -> int:
    """Return the bytes of memory that each worker of `trial_id` reserves, so that its placement group can be found.

    Ray Train does not name its placement group, and Ray lists no other property of one that we can choose.
    """
    return 1 + zlib.crc32(trial_id.encode()) % _MAX_MEMORY_TAG_BYTES


def _remove_placement_group(trial_id: str) -> None:
    """Remove the placement group of an attempt whose controller was killed, which Ray would keep until the job ends."""
    memory_tag = _compute_memory_tag(trial_id)
    job_id = ray.get_runtime_context().get_job_id()
    for group_id, group in ray.util.placement_group_table().items():
        # The id of a placement group ends with that of the job that created it.
        if (
            group["state"] != "REMOVED"
            and group_id.endswith(job_id)
            and group["bundles"][0].get("memory") == memory_tag
        ):
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))


def _classify_train_error(error: Exception, worker_hosts: dict[int, str]) -> Failure:
    """Classify an error that `fit` raised. `worker_hosts` is by rank."""
    details = "".join(traceback.format_exception(error))
    if is_startup_timeout(getattr(error, "controller_failure", None)):
        # Another trial took the workers first. A failure without a cause is retried and not recorded.
        return Failure(FailureKind.TRANSIENT, "", details)
    worker_failures = getattr(error, "worker_failures", None)
    if not worker_failures:
        return classify_failure([_translate_ray_error(error, None)], details)
    errors = []
    for rank, failure in worker_failures.items():
        is_from_ray = is_train_error(failure) or isinstance(failure, ray.exceptions.RayError)
        errors.append(_translate_ray_error(failure, worker_hosts.get(rank)) if is_from_ray else failure)
    return classify_failure(errors, details)


def _translate_ray_error(error: BaseException, host: str | None) -> Exception:
    """Convert Ray's report of a dead worker on `host` to an error that `classify_failure` recognizes."""
    if "low on memory" in str(error):  # Ray's memory monitor killed it
        return MemoryError("the host ran out of memory")
    location = f" on {host}" if host else ""
    cause = get_last_error_line(error).partition(" Some common causes")[0]  # Ray appends generic advice
    return WorkerLostError(f"a worker was lost{location}: {cause}")
