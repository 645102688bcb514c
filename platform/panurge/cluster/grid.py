"""Evaluates a function over a grid of points, as a Tune run on this machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from panurge.cluster.local_ray import count_usable_cores, start_local_ray
from panurge.cluster.tune_launcher import make_quiet_run_config
from panurge.training.devices import Machine


@dataclass(eq=False)
class _GridPoint:
    """Wraps a point, so that Tune does not interpret it as part of the search space."""

    index: int
    value: Any


@contextmanager
def open_grid_evaluator[Point, Value](
    function: Callable[[Point], Value],
) -> Iterator[Callable[[Sequence[Point]], list[Value]]]:
    """Yield a function that maps `function` over points in parallel, and keeps their order.

    `function` and the objects that it references are serialized once. It may read this machine's files.
    """
    from ray import tune

    def evaluate_points(points: Sequence[Point]) -> list[Value]:
        grid = [_GridPoint(index, point) for index, point in enumerate(points)]
        with make_quiet_run_config() as run_config:
            tuner = tune.Tuner(
                trainable,
                param_space={"point": tune.grid_search(grid)},
                tune_config=tune.TuneConfig(reuse_actors=True),
                run_config=run_config,
            )
            results = tuner.fit()
        if results.errors:
            raise results.errors[0]
        values = {result.metrics["index"]: result.metrics["value"] for result in results}
        return [values[index] for index in range(len(points))]

    with ExitStack() as exit_stack:
        if not ray.is_initialized():
            exit_stack.enter_context(start_local_ray(Machine(count_usable_cores(), gpus=[], cpu_has_bf16=False)))
        trainable = tune.with_parameters(_evaluate_point, function=function)
        yield evaluate_points


def _evaluate_point(config: dict[str, _GridPoint], function: Callable[[Any], Any]) -> dict[str, Any]:
    point = config["point"]
    return {"index": point.index, "value": function(point.value)}
