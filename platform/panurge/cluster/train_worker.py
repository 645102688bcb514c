"""The function that each Ray Train worker runs."""

import gc
import os

import ray
import ray.train.torch
import torch

from panurge.cluster.addresses import get_local_host
from panurge.cluster.train_backend import RENDEZVOUS_VARIABLE
from panurge.training.failures import annotate_worker_error
from panurge.training.process_group import join_process_group
from panurge.training.trial_spec import TrialSpec


def run_worker(spec: TrialSpec, thread_count: int) -> None:
    """Run this worker's rank of the trial. An error is annotated with its node and its traceback."""
    try:
        _join_and_train(spec, thread_count)
    except Exception as error:
        annotate_worker_error(error, ray.get_runtime_context().get_node_id(), get_local_host())
        raise


def _join_and_train(spec: TrialSpec, thread_count: int) -> None:
    device = ray.train.torch.get_device()
    context = ray.train.get_context()
    join_process_group(device, os.environ[RENDEZVOUS_VARIABLE], context.get_world_rank(), context.get_world_size())
    if device.type == "cuda":
        # Ray shares a GPU by count alone, so one trial could take the memory of the others on it.
        torch.cuda.set_per_process_memory_fraction(float(spec.cluster.gpu_fraction), device)
    torch.set_num_threads(thread_count)

    # Garbage collection would take a quarter of the imports' time, and find nothing.
    gc.disable()
    from panurge.training.loop import preload_libraries, run_trial

    preload_libraries(spec)
    gc.freeze()
    gc.enable()
    run_trial(spec, device)
