"""Runs a labelling job on Ray Data, on this machine or on the cluster at RAY_ADDRESS."""

import logging
import math
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from panurge.cluster.connection import Cluster, open_cluster
from panurge.cluster.placement import plan_placement
from panurge.cluster.ray_data import RayDataExecutor
from panurge.config.error_locations import annotate_error_location
from panurge.config.label_loading import LoadedLabelJob
from panurge.config.schema import job as job_schema
from panurge.data.executors import MapFunction, make_lazy_map
from panurge.labelling.corpus_writer import LabelRecord
from panurge.labelling.model_loading import LabellingModel, pin_labelling_model
from panurge.labelling.pipeline import Executors, LabellingPipeline
from panurge.planning.data_preparation import Preparer, create_shared_filesystem_check
from panurge.reports.console import progress
from panurge.training.devices import Machine
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

# Each CPU worker holds its own copy of the models.
_GIBIBYTES_PER_CPU_WORKER = 8


class _DeadlineReachedError(Exception):
    pass


def run_labelling(loaded: LoadedLabelJob, until: datetime | None = None) -> LabelRecord | None:
    """Run the job and return its record, or return None if the deadline `until` stops it first."""
    pipeline = LabellingPipeline(loaded)
    progress.print(pipeline.format_summary())
    with open_cluster() as cluster:
        if loaded.job.cluster.max_gpus and not any(machine.gpus for machine in cluster.machines):
            with annotate_error_location(loaded, "cluster.max_gpus"):
                raise InputError("cluster.max_gpus has no effect, since the cluster has no GPU. Remove it.")
        preparer = Preparer(pipeline.store, cluster.find_nodes, extra_stores=(pipeline.output,))
        model_executor = make_lazy_map(partial(_create_model_executor, pipeline, cluster))
        file_executor = preparer.select_map_function(pipeline.file_stamps, len(pipeline.utterances))
        executors = Executors(files=_add_deadline(file_executor, until), models=_add_deadline(model_executor, until))
        try:
            return pipeline.run(executors)
        except _DeadlineReachedError:
            logger.debug("Labelling stopped at the deadline %s.", until, exc_info=True)
            progress.print("Stopping at the deadline (--until). Run the job again to resume it.")
            return None


def _add_deadline(executor: MapFunction, deadline: datetime | None) -> MapFunction:
    """Wrap `executor` so that it raises `_DeadlineReachedError` if tasks remain after `deadline`."""

    def map_until_deadline(function: Callable[[Any], Any], tasks: list[Any]) -> Iterator[Any]:
        for completed_count, result in enumerate(executor(function, tasks), 1):
            yield result
            if deadline and datetime.now(UTC) >= deadline and completed_count < len(tasks):
                raise _DeadlineReachedError

    return map_until_deadline


def _create_model_executor(pipeline: LabellingPipeline, cluster: Cluster) -> MapFunction:
    """Create an executor on the nodes that can access the job's files: one worker for each GPU, or else CPU workers."""
    local_models = [model for model in pipeline.models if model.is_local]
    with create_shared_filesystem_check([pipeline.store], pipeline.file_stamps) as has_shared_files:
        eligible_nodes = cluster.find_nodes(partial(_is_node_eligible, has_shared_files, local_models))
    machines = {node: machine for node, machine in cluster.ensure_started().items() if node in eligible_nodes}

    gpu_machines = {node: machine for node, machine in machines.items() if machine.gpus}
    if gpu_machines:
        cluster_settings = job_schema.Cluster(max_gpus=pipeline.job.cluster.max_gpus)
        placement = plan_placement(list(gpu_machines.values()), cluster_settings, trial_count=1)
        return RayDataExecutor(list(gpu_machines), placement.slot_count, 1, placement.cores_per_worker)

    cluster_has_gpus = any(machine.gpus for machine in cluster.machines)
    if cluster_has_gpus or not machines:
        node_kind = "GPU node" if cluster_has_gpus else "node"
        raise InputError(
            f"No {node_kind} can access the store, the recordings and the model directories. "
            "Put them on S3 and the Hub, or on a shared filesystem."
        )
    cores_per_worker = max(map(_compute_cores_per_cpu_worker, machines.values()))
    worker_count = sum(machine.core_count // cores_per_worker for machine in machines.values())
    return RayDataExecutor(list(machines), worker_count, 0, cores_per_worker)


def _compute_cores_per_cpu_worker(machine: Machine) -> int:
    """Return the number of cores to reserve for each worker, so that all workers fit in the memory of `machine`."""
    max_worker_count = max(1, int(machine.memory_gibibytes / _GIBIBYTES_PER_CPU_WORKER))
    return math.ceil(machine.core_count / max_worker_count)


def _is_node_eligible(has_shared_files: Callable[[], bool], local_models: list[LabellingModel]) -> bool:
    """Return whether this node has the same store, recordings and `local_models` as the driver."""
    return has_shared_files() and all(pin_labelling_model(model.name) == model for model in local_models)
