"""Selects the checkpoint from which a phase starts: the latest valid one or, after a collapse, a healthy one.

The public functions are collective calls.
"""

from panurge.results.history import History
from panurge.results.schemas import Intervention
from panurge.storage.base import StoreUnavailableError
from panurge.training.checkpointing.checkpoints import Checkpoint, CheckpointStore
from panurge.training.context import TrainingContext
from panurge.training.divergence import plan_rollback
from panurge.training.optim.engine import INITIAL_LOSS_SCALE


def load_resume_checkpoint(context: TrainingContext) -> Checkpoint:
    """Return the latest valid checkpoint. If there is none, return one of update 0, which has no weights."""
    recipe = context.spec.recipe
    shorter_trial_id = context.record.continues
    if context.is_rank_zero and shorter_trial_id:
        source = CheckpointStore(context.store, shorter_trial_id)
        context.checkpoints.copy_checkpoints_from(source, context.reporter.lease)
    context.wait_for_all_ranks()

    damage_causes: dict[int, str] = {}
    start = context.checkpoints.load_latest_valid_checkpoint(damage_causes) or _make_initial_checkpoint(context)
    _record_damage(context, damage_causes, resumed_update=start.history.update)
    if shorter_trial_id and start.history.update < recipe.max_updates:
        start.history = start.history.drop_unscheduled_evaluations(recipe)
    _synchronize_start(context, start.history)
    return start


def load_rollback_checkpoint(context: TrainingContext, collapsed_history: History, cause: str) -> Checkpoint:
    """Return a checkpoint from before the collapse, with the rollback appended to its interventions."""
    while True:
        rollback = plan_rollback(context.spec.recipe, collapsed_history, cause)
        assert rollback.back_to is not None
        if start := _load_rollback_target(context, rollback.back_to):
            break
        collapsed_history.lost.append(rollback.back_to)
    start.history.interventions = [*collapsed_history.interventions, rollback]
    start.history.lost = [update for update in collapsed_history.lost if update < rollback.back_to]
    _synchronize_start(context, start.history)
    return start


def _load_rollback_target(context: TrainingContext, update: int) -> Checkpoint | None:
    """Return the checkpoint of `update`, or None if it is damaged."""
    if update == 0:
        return _make_initial_checkpoint(context)
    damage_causes: dict[int, str] = {}
    checkpoint = context.checkpoints.load_latest_valid_checkpoint(damage_causes, [update])
    _record_damage(context, damage_causes, resumed_update=None)
    return checkpoint


def _make_initial_checkpoint(context: TrainingContext) -> Checkpoint:
    loss_scale = INITIAL_LOSS_SCALE if context.spec.recipe.precision == "fp16" else 1
    return Checkpoint(History(loss_scale=loss_scale), weights={})


def _record_damage(context: TrainingContext, damage_causes: dict[int, str], resumed_update: int | None) -> None:
    for update, cause in damage_causes.items():
        incident = Intervention(kind="damage", update=update, cause=cause, back_to=resumed_update)
        context.reporter.record_incident(incident)


def _synchronize_start(context: TrainingContext, history: History) -> None:
    """Check that all ranks start from `history`, mark its missing checkpoints as lost, and delete later ones."""
    complete_updates = context.broadcast_from_rank_zero(context.checkpoints.list_complete_updates())
    if context.broadcast_from_rank_zero(history.update) != history.update:
        raise StoreUnavailableError(f"The store {context.store.uri} returned different checkpoints to two workers.")
    # The best evaluation must have a checkpoint, since it may become the trial's model.
    while (best := history.find_best_evaluation(context.spec.recipe)) and best.update not in complete_updates:
        history.lost.append(best.update)
    context.wait_for_all_ranks()
    if context.is_rank_zero:
        context.checkpoints.prune_checkpoints(lambda update: update <= history.update, context.reporter.lease)
