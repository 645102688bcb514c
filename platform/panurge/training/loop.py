"""The training loop. Every worker of a trial calls `run_trial`, which resumes it, trains it and scores its model.

Training runs in phases, each with its own engine. A phase ends when the encoder is unfrozen or a rollback is needed,
and the next one starts from a checkpoint.
"""

import gc
import time
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist

from panurge.results.history import History
from panurge.results.records import read_trial
from panurge.results.store_keys import get_curves_key
from panurge.storage import open_store
from panurge.storage.base import OUTAGE_TIMEOUT_SECONDS, StoreError
from panurge.training import divergence
from panurge.training.checkpointing.async_saver import AsyncCheckpointSaver
from panurge.training.checkpointing.averaging import evaluate_checkpoint_average
from panurge.training.checkpointing.checkpoints import Checkpoint
from panurge.training.checkpointing.resume import load_resume_checkpoint, load_rollback_checkpoint
from panurge.training.context import TrainingContext
from panurge.training.dataloading.loader import Batch, UpdateLoader
from panurge.training.devices import configure_cudnn, get_device_name
from panurge.training.evaluation import evaluate_dev, score_model
from panurge.training.failures import translate_disk_full_errors
from panurge.training.heartbeat import StopRequestedError, TrialReporter
from panurge.training.optim.engine import UpdateHooks, UpdateResult
from panurge.training.optim.lr_schedule import should_evaluate, should_save_checkpoint
from panurge.training.optim.zero_state import load_deepspeed
from panurge.training.phase_setup import check_kernels_once, open_phase
from panurge.training.profiling.memory_probe import resolve_max_seconds
from panurge.training.trial_spec import TrialSpec
from panurge_models.encoders.loading import get_encoder_class

_RECORDED_LIBRARIES = ("panurge", "torch", "transformers", "deepspeed", "sentencepiece", "sacrebleu", "jiwer")


def preload_libraries(spec: TrialSpec) -> None:
    """Import the large libraries that the trial would otherwise import lazily."""
    load_deepspeed()
    get_encoder_class(spec.encoder.name, spec.encoder.config)


@translate_disk_full_errors()
def run_trial(spec: TrialSpec, device: torch.device) -> None:
    """Train the trial from its latest checkpoint, then score its model. The process group must already exist."""
    reporter = _create_reporter(spec, device)
    configure_cudnn()
    with reporter.run_heartbeat():
        context = TrainingContext(spec, device, reporter)
        context.wait_for_all_ranks()  # every rank must read the trial's record before rank 0 changes it

        history = None
        if not context.record.is_trained:
            history = _train(context)
            if not history.should_stop(spec.recipe):
                reporter.update_record(status="stopped", activity="")
                return
            _finalize_training(context, history)

        if context.record.best_update is not None and spec.protocols:
            with context.timer.measure("evaluation"):
                score_model(context)
        if history is not None and context.is_rank_zero:
            _prune_final_checkpoints(context, history)
        reporter.update_record(activity="", pace=context.timer.get_throughput(synchronize=True))


def _train_phase(
    context: TrainingContext, saver: AsyncCheckpointSaver, start: Checkpoint, max_seconds: float
) -> str | None:
    """Run updates from `start` until its phase ends, and append them to `start.history`.

    Returns:
        The cause of a collapse if a rollback must follow, otherwise None.
    """
    recipe = context.spec.recipe
    history = start.history
    # A rollback is saved with the update after it, because the healthy checkpoint is never overwritten.
    update_after_rollback = (history.rollbacks[-1].back_to or 0) + 1 if history.rollbacks else None

    with open_phase(context, start, max_seconds) as phase:
        engine = phase.engine
        hooks = _make_update_hooks(context, saver, phase.loader, history)
        if recipe.guard and context.inherited_weights and history.update == 0:
            # Inherited weights have a dev score to lose, so divergence detection needs it as a baseline.
            evaluate_dev(context, engine, phase.dev_source, history, is_full_evaluation=False)

        for update, batches in phase.loader:
            limits = divergence.compute_update_limits(recipe, history)
            result = engine.run_update(update, batches, history.loss_scale, limits, hooks)
            _append_update(history, update, result)

            is_full_evaluation = should_evaluate(recipe, update)
            decodes_dev = is_full_evaluation or divergence.should_probe_dev(recipe, history)
            if decodes_dev:
                evaluate_dev(context, engine, phase.dev_source, history, is_full_evaluation)

            if collapse_cause := divergence.detect_collapse(recipe, history):
                if divergence.can_roll_back(recipe, history):
                    return collapse_cause
                history.diagnosis = divergence.format_diagnosis(recipe, history, collapse_cause)

            is_timed_save_due, is_stop_requested = result.flags
            is_last_update = is_stop_requested or _is_training_done(context, history)
            is_scheduled_save = should_save_checkpoint(recipe, update) or update == update_after_rollback
            if is_last_update or is_timed_save_due or is_scheduled_save:
                saver.save_checkpoint(engine, history)

            # The full progress scans the whole history, which would slow a long trial with short updates.
            get_progress = _get_full_progress if decodes_dev or not result.is_applied else _get_update_progress
            context.reporter.update_record(activity="training", **get_progress(context, history))
            if is_last_update:
                break
    return None


def _train_phases(context: TrainingContext, max_seconds: float) -> History:
    """Run phases until training ends or pauses. `max_seconds` is the maximum audio in a micro-batch."""
    saver = AsyncCheckpointSaver(context)
    start = load_resume_checkpoint(context)
    history = start.history
    initial_record = context.record
    start_time = time.monotonic()
    try:
        while not _is_training_done(context, history):
            context.reporter.update_record(**_get_full_progress(context, history))
            collapse_cause = _train_phase(context, saver, start, max_seconds)
            del start
            gc.collect()  # an engine has reference cycles, and the next engine needs its memory
            saver.flush()
            if not collapse_cause and _is_training_done(context, history):
                break
            if context.broadcast_from_rank_zero(context.reporter.is_stop_requested):
                raise StopRequestedError
            with saver.measure_wait():
                if collapse_cause:
                    start = load_rollback_checkpoint(context, history, collapse_cause)
                else:
                    start = load_resume_checkpoint(context)
            history = start.history
    finally:
        # Not `update_record`, which raises once the lease is lost and would replace the error in flight.
        context.reporter.record = context.record.model_copy(
            update={
                "training_seconds": initial_record.training_seconds + time.monotonic() - start_time,
                "checkpoint_wait_seconds": initial_record.checkpoint_wait_seconds + saver.wait_seconds,
            }
        )
    return history


def _train(context: TrainingContext) -> History:
    """Size the micro-batches, check the kernels, run the phases and write the history to the store."""
    max_seconds = resolve_max_seconds(context)
    check_kernels_once(context, max_seconds)
    versions = {name: version(name) for name in _RECORDED_LIBRARIES}
    context.reporter.update_record(status="running", workers=dist.get_world_size(), versions=versions)

    history = _train_phases(context, max_seconds)

    progress = _get_full_progress(context, history)
    progress["pace"] = context.timer.get_throughput(synchronize=True)
    context.reporter.update_record(**progress)
    if context.is_rank_zero:
        # An earlier attempt may have been killed between writing its last checkpoint and its history.
        context.store.write(get_curves_key(context.spec.trial_id), history.to_bytes())
    return history


def _finalize_training(context: TrainingContext, history: History) -> None:
    """Record whether the trial finished or collapsed and, if it finished, evaluate its checkpoint average."""
    diagnosis = divergence.find_final_diagnosis(history)
    with context.timer.measure("evaluation"):
        average = None if diagnosis else evaluate_checkpoint_average(context, history)
    context.reporter.update_record(status="collapsed" if diagnosis else "finished", error=diagnosis, average=average)
    context.reporter.write_record()


def _prune_final_checkpoints(context: TrainingContext, history: History) -> None:
    """Delete all checkpoints except the best, the last, and those that a longer trial would need."""
    recipe = context.spec.recipe
    retained = {context.record.best_update, history.update}
    if recipe.schedule == "inverse_sqrt":
        # Only this schedule is independent of `max_updates`, so only its trials can be continued.
        retained |= divergence.select_retained_updates(recipe, history.drop_unscheduled_evaluations(recipe), None)
    context.checkpoints.prune_checkpoints(lambda update: update in retained, context.reporter.lease)


def _create_reporter(spec: TrialSpec, device: torch.device) -> TrialReporter:
    store = open_store(spec.storage_uri, OUTAGE_TIMEOUT_SECONDS)
    record = read_trial(store, spec.trial_id)
    if record is None or spec.lease is None:
        raise StoreError(
            f"A worker cannot find trial {spec.trial_id} in the store {store.uri}. "
            "With several hosts, set storage to an s3:// URI."
        )
    return TrialReporter(
        store,
        record,
        spec.lease,
        is_rank_zero=dist.get_rank() == 0,
        device_name=get_device_name(device),
        device_count=dist.get_world_size() * spec.cluster.gpu_fraction,
    )


def _make_update_hooks(
    context: TrainingContext, saver: AsyncCheckpointSaver, loader: UpdateLoader, history: History
) -> UpdateHooks:
    def get_flags() -> tuple[bool, bool]:
        # The engine broadcasts rank 0's values. Otherwise ranks would save at different updates.
        return saver.is_timed_save_due(), context.reporter.is_stop_requested

    def get_next_batches() -> list[Batch] | None:
        # A scheduled checkpoint must not depend on the next update's passes, which may run out of memory.
        if should_save_checkpoint(context.spec.recipe, history.update + 1):
            return None
        return loader.peek_batches()

    return UpdateHooks(loader.prefetch, get_flags, get_next_batches)


def _append_update(history: History, update: int, result: UpdateResult) -> None:
    history.losses.append(result.loss if result.is_applied else None)
    history.gradient_norms.append(result.gradient_norm if result.is_applied else None)
    history.loss_scale = result.loss_scale
    if not result.is_applied:
        history.interventions.append(divergence.make_skip_intervention(update, result.loss, result.gradient_norm))


def _is_training_done(context: TrainingContext, history: History) -> bool:
    return history.should_stop(context.spec.recipe) or context.spec.should_pause_at(history.update)


def _get_update_progress(context: TrainingContext, history: History) -> dict[str, Any]:
    """Return the fields of the trial's record that every update changes."""
    return {
        "pace": context.timer.get_throughput(),
        "updates": history.update,
        "loss": history.losses[-1] if history.losses else None,
    }


def _get_full_progress(context: TrainingContext, history: History) -> dict[str, Any]:
    """Return all fields of the trial's record that derive from `history`."""
    recipe = context.spec.recipe
    best = history.find_best_evaluation(recipe)
    return _get_update_progress(context, history) | {
        "skipped_updates": history.losses.count(None),
        "interventions": list(history.interventions),
        "best_update": best.update if best else None,
        "greedy_dev": best.scores[recipe.select_by] if best else None,
    }
