"""Distributes tasks so that the busiest worker, for which the others wait, has little more than the mean load."""

from collections.abc import Sequence

import numpy as np

_MIN_SWAP_GAIN = 1e-9


def assign_tasks_to_workers(costs: Sequence[float] | np.ndarray, worker_count: int) -> np.ndarray:
    """Return the worker of each task. `costs` must be in descending order.

    Each task first goes to the least loaded worker. Swaps then reduce the load of the busiest one.
    """
    task_count = len(costs)
    # Each worker also holds a dummy task of zero cost, so that moving a task is a special case of a swap.
    task_costs = np.concatenate([costs, np.zeros(worker_count)])
    task_workers = np.concatenate([np.zeros(task_count, int), np.arange(worker_count)])
    loads = np.zeros(worker_count)
    for task, cost in enumerate(costs):
        task_workers[task] = loads.argmin()
        loads[task_workers[task]] += cost

    for _ in range(2 * worker_count):
        busiest_worker = int(loads.argmax())
        busiest_tasks = np.flatnonzero(task_workers[:task_count] == busiest_worker)
        # For each pair of a task of the busiest worker and any task: the load that their swap transfers, and by how
        # much it lowers the larger of the two workers' loads.
        transfers = task_costs[busiest_tasks, None] - task_costs
        gains = np.minimum(transfers, loads[busiest_worker] - loads[task_workers] - transfers)
        row, other_task = np.unravel_index(gains.argmax(), gains.shape)
        if gains[row, other_task] <= _MIN_SWAP_GAIN:
            break
        other_worker = task_workers[other_task]
        loads[busiest_worker] -= transfers[row, other_task]
        loads[other_worker] += transfers[row, other_task]
        task_workers[busiest_tasks[row]] = other_worker
        if other_task < task_count:  # a dummy task stays with its worker
            task_workers[other_task] = busiest_worker
    return task_workers[:task_count]
