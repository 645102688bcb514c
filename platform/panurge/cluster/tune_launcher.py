"""Runs a sweep as a Tune run. Each attempt at one of its trials is a Train run, whose workers run the training loop.

Ray only schedules: progress, checkpoints and scores go through the store.
"""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray

from panurge.cluster.local_ray import override_environment
from panurge.cluster.nodes import NODE_ID_LABEL, get_last_error_line
from panurge.cluster.ray_internals import disable_tune_credential_propagation
from panurge.cluster.train_launcher import TrainLauncher
from panurge.storage.base import StoreError
from panurge.training.retry import run_trial_with_retries
from panurge.training.trial_spec import TrialSpec

logger = logging.getLogger(__name__)

# Tune needs a trial to reserve some resource.
_TRIAL_DRIVER_MEMORY_BYTES = 16 << 20
_MAX_TRIAL_DRIVER_FAILURES = 10
_QUIET_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def run_sweep(specs: Sequence[TrialSpec], driver_id: str, launcher: TrainLauncher) -> dict[str, str]:
    """Run the trials of `specs`. One trial's failure does not end the others.

    Returns:
        By trial id, the errors that could not be written to the trial's record.
    """
    from ray import tune

    specs_by_id = {spec.trial_id: spec for spec in specs}
    trainable = tune.with_parameters(_drive_trial, specs=specs_by_id, driver_id=driver_id, launcher=launcher)
    # A trial's driver only waits, so it takes no core. It stays on this node, to survive the loss of any other.
    resources = tune.PlacementGroupFactory(
        [{"memory": _TRIAL_DRIVER_MEMORY_BYTES}],
        bundle_label_selector=[{NODE_ID_LABEL: ray.get_runtime_context().get_node_id()}],
    )
    with make_quiet_run_config() as run_config:
        run_config.failure_config = tune.FailureConfig(max_failures=_MAX_TRIAL_DRIVER_FAILURES)
        tuner = tune.Tuner(
            tune.with_resources(trainable, resources),
            param_space={"trial": tune.grid_search(list(specs_by_id))},
            # Tune does not count the workers, so without this limit trials would starve each other.
            tune_config=tune.TuneConfig(max_concurrent_trials=launcher.placement.concurrent_trials, reuse_actors=True),
            run_config=run_config,
        )
        results = tuner.fit()

    errors = {}
    for result in results:
        if not result.config:  # the trial never started
            continue
        if result.error:
            logger.debug("The driver of %s failed", result.config["trial"], exc_info=result.error)
        message = get_last_error_line(result.error) if result.error else result.metrics["failure"]
        if message:
            errors[result.config["trial"]] = message
    return errors


@contextmanager
def make_quiet_run_config() -> Iterator[Any]:
    """Yield the `RunConfig` of a Tune run that prints nothing, leaves no files and forwards no credentials."""
    from ray import tune

    disable_tune_credential_propagation()
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with override_environment(_QUIET_ENVIRONMENT), tempfile.TemporaryDirectory(prefix="panurge-") as scratch_directory:
        yield tune.RunConfig(name="panurge", storage_path=scratch_directory, verbose=0)


def _drive_trial(
    config: dict[str, str], specs: dict[str, TrialSpec], driver_id: str, launcher: TrainLauncher
) -> dict[str, Any]:
    try:
        run_trial_with_retries(specs[config["trial"]], driver_id, launcher)
    except StoreError as error:
        # Returned as a metric, since Tune would rerun a trial that raised.
        logger.debug("The store failed during %s", config["trial"], exc_info=True)
        return {"failure": str(error)}
    return {"failure": ""}
