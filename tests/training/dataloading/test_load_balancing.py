import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from panurge.training.dataloading.batch_sampler import MicroBatching
from panurge.training.dataloading.load_balancing import assign_tasks_to_workers
from tests.support.training import build_sampler, compute_worker_costs


@given(st.lists(st.floats(0.1, 100), min_size=1, max_size=30), st.integers(1, 9))
def test_moving_one_task_cannot_lower_the_maximum_load(costs, worker_count):
    costs = np.sort(costs)[::-1]
    task_workers = assign_tasks_to_workers(costs, worker_count)
    loads = np.bincount(task_workers, costs, worker_count)
    assert len(loads) == worker_count
    assert loads.max() - loads.min() <= costs[task_workers == loads.argmax()].min() + 1e-6


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(("effective_batch", "worker_count", "max_seconds"), [(64, 2, 60), (256, 8, 100)])
def test_workers_are_idle_under_three_percent_of_the_time(effective_batch, worker_count, max_seconds, is_padded):
    sampler = build_sampler(30_000, MicroBatching(max_seconds, is_padded), effective_batch=effective_batch)
    loads = np.array([compute_worker_costs(update, worker_count) for update in sampler.iterate_updates(0, 30)])
    assert loads.mean() / loads.max(axis=1).mean() > 0.97
