"""Runs a job from start to end: preflight, the checks on each node, the sweep's rounds, and the report."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial

from panurge.cluster.connection import Cluster, open_cluster
from panurge.cluster.ray_data import find_nodes
from panurge.cluster.train_launcher import TrainLauncher
from panurge.cluster.tune_launcher import run_sweep
from panurge.config.error_locations import annotate_error_location, open_writable_store
from panurge.config.loading import LoadedJob
from panurge.planning.data_preparation import Preparer
from panurge.planning.input_directories import InputDirectories, StagedInput
from panurge.planning.input_staging import filter_existing_paths, find_input_directories, stage_inputs
from panurge.reports.console import progress
from panurge.results.leases import Driver
from panurge.results.ranking import Report
from panurge.results.schemas import TrialRecord
from panurge.results.verdict import make_report_with_verdict
from panurge.runner.plan_summary import format_plan_summary
from panurge.runner.preflight import JobPlan, run_preflight
from panurge.runner.progress import show_live_progress
from panurge.runner.registration import group_into_waves, update_trial_record
from panurge.runner.rounds import run_rounds
from panurge.runner.shutdown import StopState, handle_graceful_shutdown
from panurge.storage import open_store
from panurge.storage.base import OUTAGE_TIMEOUT_SECONDS
from panurge.training.devices import Machine
from panurge.training.node_checks import NodeRequirements
from panurge.training.trial_spec import TrialSpec
from panurge_models.errors import InputError
from panurge_models.plugins import ENCODERS_GROUP, KINDS_GROUP, list_entry_points
from panurge_models.pretrained.references import TEXT_MODEL_ROLE
from panurge_models.steno.lm_files import check_decoder_installed


def run_job(
    loaded: LoadedJob,
    until: datetime | None = None,
    staged_inputs: dict[str, StagedInput] | None = None,
    driver_id: str | None = None,
    replace: bool = False,
) -> Report:
    """Train and score the unfinished trials of `loaded`, and return its report.

    Args:
        loaded: The resolved job.
        until: The time at which the trials checkpoint and stop.
        shipped: For a submitted job, the inputs that were copied to the store, by their original path.
        driver_id: For a submitted job, the id of the driver record that the submitter created.
        replace: Whether the job may take over the name of one that has another corpus.

    Raises:
        KeyboardInterrupt: If a signal stopped the job, after the trials have written their checkpoints.
    """
    with open_checked_job(loaded, staged_inputs, driver_id, replace) as (plan, cluster, driver):
        progress.print(format_plan_summary(plan))
        job_record = run_rounds(plan, driver, partial(_train_round, plan, cluster, driver, until))
    return make_report_with_verdict(plan.store, job_record)


@contextmanager
def open_checked_job(
    loaded: LoadedJob,
    staged_inputs: dict[str, StagedInput] | None = None,
    driver_id: str | None = None,
    replace: bool = False,
) -> Iterator[tuple[JobPlan, Cluster, Driver]]:
    """Run preflight and the checks on every usable node, and keep the cluster and the driver alive for the block.

    The arguments are those of `run_job`.
    """
    store = open_store(open_writable_store(loaded).uri, OUTAGE_TIMEOUT_SECONDS)
    with Driver(store, loaded.job.name, driver_id).run_heartbeat() as driver, open_cluster() as cluster:
        input_directories = InputDirectories(store, dict(staged_inputs or {}))
        _stage_inputs_from_nodes(loaded, cluster, input_directories)
        plan = run_preflight(loaded, cluster, store, input_directories, replace)
        driver.write_heartbeat(
            trials=plan.trials_in_use, inputs=[*plan.inputs_in_use, *input_directories.input_digests]
        )
        if not cluster.is_embedded and not plan.scheduler.is_finished:
            _check_nodes(plan, cluster, driver)
        yield plan, cluster, driver


def _stage_inputs_from_nodes(loaded: LoadedJob, cluster: Cluster, input_directories: InputDirectories) -> None:
    """Copy to the store each input that is missing on this machine, from the first node that has it."""
    input_paths = find_input_directories(loaded)
    missing_paths = (
        input_paths.keys() - input_directories.staged_inputs.keys() - set(filter_existing_paths(input_paths))
    )
    if not missing_paths:
        return
    paths_by_node = cluster.call_on_nodes(partial(filter_existing_paths, missing_paths), list(cluster.nodes))
    for node_id, existing_paths in paths_by_node.items():
        if paths := missing_paths.intersection(existing_paths):
            node = cluster.nodes[node_id]
            progress.print(f"Storing {', '.join(sorted(paths))}, from {node.host}")
            input_directories.staged_inputs |= node.call(partial(_stage_inputs_on_node, loaded, paths))
            missing_paths -= paths
    if missing_paths:
        path = min(missing_paths)
        key, configuration = input_paths[path]
        with annotate_error_location(configuration):
            raise InputError(f"{key} names {path}, which exists neither on this machine nor on any node.", key=key)


def _stage_inputs_on_node(loaded: LoadedJob, paths: set[str]) -> dict[str, StagedInput]:
    return stage_inputs(loaded, Preparer(open_store(loaded.job.storage), find_nodes), paths)


def _check_nodes(plan: JobPlan, cluster: Cluster, driver: Driver) -> None:
    # The required cache space depends on how many trials a machine can hold.
    machines_by_size = defaultdict(list)
    for machine in plan.machines:
        machines_by_size[machine.core_count, len(machine.gpus)].append(machine)
    for machines in machines_by_size.values():
        requirements = _build_node_requirements(plan, driver, machines[0])
        cluster.call_on_nodes(requirements.check_node, [machine.node_id for machine in machines])


def _build_node_requirements(plan: JobPlan, driver: Driver, machine: Machine | None = None) -> NodeRequirements:
    trials = [*plan.unfinished_trials, *(trial for trial in plan.trials.values() if trial.has_work)]
    protocols = [protocol for trial in trials for protocol in trial.pending_protocols.values()]
    encoders = [trial.record.encoder for trial in trials]
    parts = {(role, part) for trial in trials for role, part in trial.record.parts.items()}
    parts |= {(TEXT_MODEL_ROLE, protocol.llm) for protocol in protocols if protocol.llm}
    entry_points = {(KINDS_GROUP, trial.record.model["kind"]) for trial in trials}
    entry_points |= {(ENCODERS_GROUP, spec.model_type) for encoder in encoders for spec in (encoder, *encoder.fused)}
    uses_lm = any(protocol.decode.lm for protocol in protocols)
    return NodeRequirements(
        storage_uri=plan.store.uri,
        driver_id=driver.id,
        hub_encoders=sorted({(encoder.hub_id, encoder.revision) for encoder in encoders if encoder.hub_id}),
        hub_parts=[(role, part) for role, part in parts if part.hub_id],
        plugins=sorted((group, name) for group, name in entry_points if name in list_entry_points(group)),
        extra_checks=[check_decoder_installed] if uses_lm else [],
        cache_bytes=plan.compute_cache_bytes(machine),
    )


def _train_round(
    plan: JobPlan,
    cluster: Cluster,
    driver: Driver,
    until: datetime | None,
    trial_specs: list[TrialSpec],
    is_budget_spent: Callable[[], bool],
) -> StopState:
    """Run `trial_specs` on Ray, one wave after another, until all have ended or a stop is requested."""
    trial_ids = [spec.trial_id for spec in trial_specs]
    errors_by_trial: dict[str, str] = {}
    try:
        if is_budget_spent():
            return StopState(is_requested=True)
        # None marks a node that the job may not use.
        usable_machines = {
            node_id: machine if cluster.is_embedded or machine in plan.machines else None
            for node_id, machine in cluster.ensure_started().items()
        }
        with (
            show_live_progress(plan.store.uri, trial_ids),
            handle_graceful_shutdown(driver, until, is_budget_spent) as stop_state,
        ):
            for wave in group_into_waves(plan, trial_specs):
                if stop_state.is_requested:
                    break
                worker_count = plan.placement.get_worker_count(len(wave))
                requirements = _build_node_requirements(plan, driver)
                workers = TrainLauncher(
                    plan.placement, worker_count, usable_machines, requirements, cluster.is_embedded
                )
                errors_by_trial |= run_sweep(wave, driver.id, workers)
    finally:
        store = open_store(plan.store.uri)  # without retries: a store outage may be what ended the round
        for trial_id in trial_ids:
            update_trial_record(
                store, trial_id, driver.id, partial(_mark_trial_ended, error=errors_by_trial.get(trial_id))
            )
    return stop_state


def _mark_trial_ended(record: TrialRecord, error: str | None) -> TrialRecord:
    """Give a final status to a trial that never started, or whose process was killed before it could write one."""
    appears_active = record.status in ("pending", "running") or record.activity
    if not appears_active and not error:
        return record
    status = record.status
    if not record.is_trained:
        status = "failed" if error else "stopped"
    return record.model_copy(update={"status": status, "activity": "", "error": record.error or error})
