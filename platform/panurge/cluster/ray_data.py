"""An ordered, fault-tolerant `map` on Ray Data, over the nodes that can read its inputs."""

import logging
import pickle
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from panurge.cluster.local_ray import override_environment
from panurge.cluster.nodes import Node, get_live_nodes, make_node_selector, map_nodes, open_worker_nodes
from panurge.data.executors import TaskError
from panurge.storage.base import StoreError
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

# A task's description takes about 20 kB of the object store.
_MAX_TASKS_PER_DATASET = 2048
_MAX_CONSECUTIVE_FAILURES = 3
_MAX_ERROR_CHARACTERS = 500


def find_nodes(predicate: Callable[[], bool]) -> list[str]:
    """Return the ids of the nodes that offer a core, have this version of Panurge, and satisfy `predicate`."""

    def is_eligible(node: Node) -> bool:
        with closing(node):
            try:
                node.check_version()
                return node.call(predicate)
            except InputError:
                logger.debug("Not using the node %s", node.host, exc_info=True)
                return False

    results = map_nodes(open_worker_nodes(), is_eligible)
    return [node_id for node_id, result in results.items() if result]


@dataclass(frozen=True)
class RayDataExecutor:
    """Maps a function over items on the nodes `node_ids`."""

    node_ids: Sequence[str]
    worker_count: int | None = None
    """If set, this many actors each keep a copy of the function, and so keep the models that it loads."""
    gpus_per_worker: float = 0
    cores_per_worker: int = 1

    def __call__(self, function: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
        """Yield `function(item)` for each of `items`, in order.

        Ray would retry a task that kills its worker indefinitely, so the retries are made here, with a limit.
        """
        done_count = 0
        failure_count = 0
        while done_count < len(items):
            try:
                for result in self._run_tasks(function, items[done_count : done_count + _MAX_TASKS_PER_DATASET]):
                    done_count += 1
                    failure_count = 0
                    yield result
            except ray.exceptions.RayError as error:
                failure_count += 1
                if failure_count == _MAX_CONSECUTIVE_FAILURES or get_live_nodes().keys().isdisjoint(self.node_ids):
                    cause = str(getattr(error, "cause", None) or error).strip().partition("\n")[0]
                    message = f"A worker failed {failure_count} times: {cause} Running the job again resumes it."
                    raise TaskError(message) from error
                logger.debug("Retrying from item %d after a worker failed", done_count, exc_info=True)

    def _run_tasks(self, function: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
        import ray.data  # noqa: F401

        # Importing Ray Data resets its log level.
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        # Ray Data would otherwise query a Prometheus server for its usage report.
        with override_environment({"RAY_DATA_USAGE_DISABLED": "1"}):
            # Ray warns that version 2.64 drops the options that limit retries.
            with warnings.catch_warnings(action="ignore"):
                results = self._build_dataset(function, items)
            for batch in results.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
                for result in map(pickle.loads, batch["result"].to_pylist()):
                    if isinstance(result, Exception):
                        raise result
                    yield result

    def _build_dataset(self, function: Callable[[Any], Any], items: list[Any]) -> Any:
        import ray.data

        tasks = _create_task_dataset(items)
        options = {
            "num_cpus": self.cores_per_worker,
            "num_gpus": self.gpus_per_worker,
            "label_selector": make_node_selector(self.node_ids),
        }
        if not self.worker_count:
            return tasks.map(partial(_run_task, function), max_retries=1, **options)
        pool_size = min(self.worker_count, len(items))
        pool = ray.data.ActorPoolStrategy(
            min_size=1, max_size=pool_size, initial_size=pool_size, max_tasks_in_flight_per_actor=1
        )
        return tasks.map(_Worker, compute=pool, fn_constructor_args=[function], max_restarts=0, **options)


def _create_task_dataset(items: list[Any]) -> Any:
    """Return a dataset with one block, and so one task, for each of `items`."""
    import ray.data

    tasks = ray.data.from_items([{"task": pickle.dumps(item)} for item in items], override_num_blocks=len(items))
    tasks.context.enable_progress_bars = False
    tasks.context.print_on_execution_start = False
    tasks.context.execution_options.preserve_order = True
    tasks.context.execution_no_progress_timeout_s = -1  # the tasks may be queued behind another job
    return tasks


def _run_task(function: Callable[[Any], Any], row: dict[str, bytes]) -> dict[str, bytes]:
    """Return the pickled result or exception. Ray Data would replace an exception's message with a generic one."""
    try:
        result = function(pickle.loads(row["task"]))
    except (InputError, StoreError) as error:
        result = error
    except Exception as error:
        message = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
        result = TaskError(f"A worker failed: {type(error).__name__}: {message}")
        # Pickling drops `__cause__`, but keeps notes.
        result.add_note(traceback.format_exc())
    return {"result": pickle.dumps(result)}


class _Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        return _run_task(self.function, row)
