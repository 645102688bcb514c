"""Every use of a private part of Ray. None has a public equivalent: check each when Ray's version bound is raised."""

from collections.abc import Callable
from typing import Any

from ray._private import ray_constants, state
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]


def reload_security_settings() -> None:
    """Apply the environment's token and loopback-only setting to this process.

    Ray reads them once, at import or at first use. Setting them before the import would not do: the caller of
    `panurge.run` may have imported Ray already, which would then listen on every interface without a token.
    """
    ray_constants.ENABLE_RAY_CLUSTER = False
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def disable_tune_credential_propagation() -> None:
    """Stop Tune from copying this process's AWS credentials into each trial's runtime environment.

    Ray's State API shows runtime environments, and the trial's workers would inherit the credentials on every node.
    """
    from ray.tune.execution import class_cache

    class_cache.ENV_VARS_TO_PROPAGATE = {
        name for name in class_cache.ENV_VARS_TO_PROPAGATE if not name.startswith("AWS_")
    }


def get_free_resources() -> dict[str, dict[str, float]]:
    """Return the unreserved resources of each node, by node id. `ray.available_resources` gives only their sum."""
    return state.available_resources_per_node()


def create_trainer(train_function: Callable[[], None], **options: Any) -> Any:
    """Return Ray Train's `DataParallelTrainer` without two default callbacks, which no setting disables.

    The placement group cleaner polls the dashboard with the cluster's token. If Ray runs without a dashboard, it sends
    that token to port 8265 of the head, where any local user can listen, and it outlives a killed controller.
    The datasets callback starts a process for each attempt, to serve datasets that we never pass.
    """
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            excluded_types = (PlacementGroupCleanerCallback, DatasetsCallback)
            callbacks = super()._create_default_callbacks()
            return [callback for callback in callbacks if not isinstance(callback, excluded_types)]

    return Trainer(train_function, **options)


def is_startup_timeout(error: BaseException | None) -> bool:
    """Return whether `error` says that Ray Train timed out waiting for its workers' resources."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(error, WorkerGroupStartupTimeoutError)


def is_train_error(error: BaseException) -> bool:
    """Return whether Ray Train raised `error`, as it does for a failed health check, and not the training function."""
    from ray.train.v2._internal.exceptions import RayTrainError

    return isinstance(error, RayTrainError)
