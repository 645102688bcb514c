"""Estimates the hours and the cost that a job has left, from a few timed updates.

Training has up to two phases that differ in speed: with the encoder frozen, and with it unfrozen.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from pydantic import BaseModel

from panurge.cluster.connection import Cluster
from panurge.cluster.nodes import WorkerUnavailableError
from panurge.planning.input_staging import upload_input
from panurge.planning.planner import PlannedTrial
from panurge.planning.trial_id import Stage
from panurge.reports.console import progress
from panurge.runner.preflight import JobPlan
from panurge.storage.hashing import compute_value_digest
from panurge.training.dataloading.cache_policy import select_cached_stages
from panurge.training.model_factory import fetch_encoder_directory
from panurge.training.profiling.step_timing import PhaseSpec, PhaseTiming, TimingUnavailableError, time_phases
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.ops.kernels import Kernels

# The time to start and end a trial, apart from its updates.
_TRIAL_OVERHEAD_SECONDS = 15
_TIMING_BUDGET_SECONDS = 20
_MAX_TIMING_SECONDS_PER_PHASE = 3
# The recipe's fields that affect the time of an update.
_SPEED_KEYS = {"precision", "tune_encoder_layers", "freeze_convolutions", "effective_batch", "effective_batch_seconds"}


class CostEstimate(BaseModel):
    device: str
    worker_hours: float
    """GPU hours, if the workers have GPUs."""
    hours: float
    """The elapsed time on this cluster, if no other job uses it."""
    cost: float | None
    currency: str

    def __str__(self) -> str:
        unit = "worker hours" if self.device == "CPU" else "GPU hours"
        cost = "" if self.cost is None else f", {self.cost:.2f} {self.currency}"
        return (
            f"Estimate: {self.hours:.2f} h on this cluster, {self.worker_hours:.2f} {unit}{cost}, without early "
            f"stopping. It is based on updates timed on one {self.device}, and excludes evaluation and communication."
        )


class EstimateUnavailableError(Exception):
    """No worker could time the updates. The message gives the reason."""


@dataclass(frozen=True)
class _TimedStage:
    stage: Stage
    timings: dict[bool, PhaseTiming]
    """For each of its phases, by whether the encoder is frozen."""

    def compute_training_seconds(self, start_update: int) -> float:
        """Return the device seconds from `start_update` to the end of training."""
        seconds = 0.0
        for is_frozen, update_count in _count_updates_by_phase(self.stage, start_update).items():
            timing = self.timings[is_frozen]
            seconds += update_count * (
                self.stage.update_seconds * timing.training_seconds_per_audio_second + timing.optimizer_step_seconds
            )
        return seconds


def estimate_cost(plan: JobPlan, cluster: Cluster) -> CostEstimate | None:
    """Return the estimate for what `plan` has left to train, or None if that is nothing.

    Raises:
        EstimateUnavailableError: If no worker of `cluster` could time the updates.
    """
    scheduler = plan.scheduler
    trials = list(plan.trials.values())
    if not scheduler.has_rounds_left:
        trials = [trial for trial in trials if trial.has_work and not trial.record.is_trained]
    if not trials:
        return None

    timed_stages = _time_stages(plan, cluster, {id(trial.stage): trial.stage for trial in trials})
    trial_seconds = [
        timed_stages[id(trial.stage)].compute_training_seconds(_get_start_update(trial)) for trial in trials
    ]
    if scheduler.has_rounds_left:
        # The trials of later rounds are not known yet, so each is assumed to take the average time.
        full_seconds = [timed_stages[id(trial.stage)].compute_training_seconds(0) for trial in trials]
        search_seconds = (
            fmean(full_seconds)
            * scheduler.stage_count
            * scheduler.compute_cost_in_trials(scheduler.configuration_count)
        )
        completed_seconds = sum(full_seconds) - sum(trial_seconds)
        trial_count = max(1, scheduler.max_trial_count - sum(trial.record.is_trained for trial in trials))
        trial_seconds = [max(0.0, search_seconds - completed_seconds) / trial_count] * trial_count

    device = next(
        timing.device_name for timed_stage in timed_stages.values() for timing in timed_stage.timings.values()
    )
    return _build_estimate(plan, device, trial_seconds, _compute_caching_seconds(timed_stages.values()))


def _get_start_update(trial: PlannedTrial) -> int:
    if trial.record.is_trained:
        return trial.stage.recipe.max_updates
    return trial.resume_update or trial.continuation_update


def _count_updates_by_phase(stage: Stage, start_update: int) -> dict[bool, int]:
    """Return the updates after `start_update` in each phase that has any, by whether the encoder is frozen."""
    unfreeze_update = stage.recipe.freeze_encoder_updates
    counts = {
        True: unfreeze_update - start_update,
        False: stage.recipe.max_updates - max(unfreeze_update, start_update),
    }
    return {is_frozen: count for is_frozen, count in counts.items() if count > 0}


def _time_stages(plan: JobPlan, cluster: Cluster, stages: dict[int, Stage]) -> dict[int, _TimedStage]:
    """Time every phase of `stages` on one worker. Phases with the same speed are timed once."""
    phases: dict[str, PhaseSpec] = {}
    phase_hashes: dict[int, dict[bool, str]] = {}
    for stage_id, stage in stages.items():
        phase_hashes[stage_id] = {}
        for is_frozen in _count_updates_by_phase(stage, start_update=0):
            phase = _build_phase(plan, cluster, stage, is_frozen)
            phase_hash = _hash_speed_settings(phase)
            phases[phase_hash] = phase
            phase_hashes[stage_id][is_frozen] = phase_hash

    progress.print("Timing a few updates for the estimate (--no-estimate skips this)")
    placement = plan.placement
    seconds_per_phase = min(_MAX_TIMING_SECONDS_PER_PHASE, _TIMING_BUDGET_SECONDS / len(phases))
    run_timing = partial(
        time_phases, list(phases.values()), placement.cores_per_worker, placement.use_gpu, seconds_per_phase
    )
    try:
        timings = cluster.call_on_worker(run_timing, placement.resources, plan.machines)
    except (TimingUnavailableError, WorkerUnavailableError) as error:
        raise EstimateUnavailableError(str(error)) from error

    timings_by_hash = dict(zip(phases, timings, strict=True))
    timed_stages = {}
    for stage_id, hashes in phase_hashes.items():
        stage_timings = {is_frozen: timings_by_hash[phase_hash] for is_frozen, phase_hash in hashes.items()}
        timed_stages[stage_id] = _TimedStage(stages[stage_id], stage_timings)
    return timed_stages


def _build_phase(plan: JobPlan, cluster: Cluster, stage: Stage, is_frozen: bool) -> PhaseSpec:
    """Describe one phase of `stage`. On a real cluster, this stores the models that the timing worker will fetch."""
    recipe = stage.recipe
    source = stage.model_source
    settings = plan.loaded.job.cluster
    if not cluster.is_embedded:
        for digest, files in source.inputs.items():
            upload_input(plan.store, digest, files)
    encoder_directory = (
        fetch_encoder_directory(source.encoder, plan.store) if source.encoder.hub_id else source.directory
    )
    return PhaseSpec(
        storage_uri=plan.store.uri,
        model=stage.configuration.job.model,
        encoder=source.encoder,
        parts=source.pins,
        local_directories=(encoder_directory, source.part_directories) if cluster.is_embedded else None,
        vocabulary=stage.training_set.vocabulary,
        recipe=recipe,
        is_frozen=is_frozen,
        cached_stages=select_cached_stages(recipe, source.encoder, is_frozen, stage.epochs / recipe.max_updates)[
            "train"
        ],
        train_fingerprints=[part.fingerprint for part in stage.dataset.splits["train"].parts],
        train_rows=stage.training_set.rows,
        micro_batch_seconds=plan.get_max_pass_seconds(stage),
        kernels=Kernels.REFERENCE if settings.kernels == "reference" else Kernels.FAST,
        activation_checkpointing=settings.activation_checkpointing,
    )


def _hash_speed_settings(phase: PhaseSpec) -> str:
    model_settings = phase.model.model_dump(exclude={"dropout"})
    recipe_settings = phase.recipe.model_dump(include=_SPEED_KEYS)
    return compute_value_digest(
        [model_settings, recipe_settings, phase.is_frozen, phase.cached_stages, phase.train_fingerprints]
    )


def _compute_caching_seconds(timed_stages: Iterable[_TimedStage]) -> float:
    """Return the time to cache the frozen encoder's outputs. Trials that share an entry compute it once."""
    seconds_by_cache_entry = {}
    for timed_stage in timed_stages:
        stage = timed_stage.stage
        encoder = stage.model_source.encoder.model_dump_json()
        train_split = stage.dataset.splits["train"]
        audio_seconds = train_split.samples.sum() / SAMPLE_RATE
        for timing in timed_stage.timings.values():
            if not timing.cached_stage:
                continue
            for speed in stage.recipe.augment.speeds:
                cache_entry = (encoder, timing.cached_stage, stage.recipe.precision, train_split.fingerprint, speed)
                seconds_by_cache_entry[cache_entry] = timing.caching_seconds_per_audio_second * audio_seconds / speed
    return float(sum(seconds_by_cache_entry.values()))


def _build_estimate(plan: JobPlan, device: str, trial_seconds: list[float], caching_seconds: float) -> CostEstimate:
    """Sum up `trial_seconds`, which are each trial's training time on one whole device."""
    job = plan.loaded.job
    placement = plan.placement
    trial_count = len(trial_seconds)
    gpu_fraction = job.cluster.gpu_fraction
    workers_per_trial = placement.get_worker_count(plan.scheduler.max_parallel_trials)
    overhead_seconds = trial_count * _TRIAL_OVERHEAD_SECONDS * workers_per_trial * gpu_fraction
    # A worker that shares a core with others is occupied for longer.
    worker_seconds = (sum(trial_seconds) + caching_seconds + overhead_seconds) / placement.core_fraction

    # The job ends no sooner than its longest trial, even if that has every worker that it may.
    balanced_seconds = worker_seconds / trial_count * placement.estimate_relative_duration(trial_count)
    longest_trial_seconds = max(trial_seconds) / placement.get_worker_count(1)
    elapsed_seconds = max(balanced_seconds, longest_trial_seconds) / gpu_fraction

    worker_hours = worker_seconds / 3600
    if job.sweep.max_gpu_hours is not None:
        worker_hours = min(worker_hours, max(0.0, job.sweep.max_gpu_hours - plan.scheduler.spent_hours))
    price = job.report.gpu_hour_price
    return CostEstimate(
        device=device,
        worker_hours=worker_hours,
        hours=worker_hours * elapsed_seconds / worker_seconds,
        cost=None if price is None else price * worker_hours,
        currency=job.report.currency,
    )
