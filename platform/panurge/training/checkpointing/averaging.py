"""Checkpoint averaging. The average becomes the trial's model only if it beats the best checkpoint on dev."""

import logging

from torch import Tensor

from panurge.results.history import History
from panurge.results.metrics import make_ranking_key
from panurge.results.schemas import CheckpointAverage
from panurge.storage.base import StoreUnavailableError
from panurge.training.checkpointing.checkpoints import DAMAGED_CHECKPOINT_ERRORS, CheckpointStore
from panurge.training.context import TrainingContext
from panurge.training.devices import all_gather_objects
from panurge.training.evaluation import decode_greedily, score_dev_hypotheses

logger = logging.getLogger(__name__)


def evaluate_checkpoint_average(context: TrainingContext, history: History) -> CheckpointAverage | None:
    """Average the checkpoints that the recipe selects, and save the result if it is better. A collective call.

    Returns:
        The outcome, or None if there are fewer than two valid checkpoints to average.
    """
    recipe = context.spec.recipe
    best = history.find_best_evaluation(recipe)
    candidate_updates = next(iter(history.list_averaging_candidates(recipe)), [])
    if best is None or len(candidate_updates) < 2:
        return None

    context.reporter.update_record(activity="averaging")
    updates, weights = _average_checkpoints(context.checkpoints, candidate_updates)
    if any(rank_updates != updates for rank_updates in all_gather_objects(updates)):
        raise StoreUnavailableError(f"The store {context.store.uri} returned different checkpoints to two workers.")
    if len(updates) < 2:
        return None

    is_unfrozen = updates[-1] > recipe.freeze_encoder_updates
    dev_source = context.build_scoring_sources(recipe.precision, is_unfrozen, ["dev"])["dev"]
    model = context.build_validation_model(is_unfrozen, weights)
    evaluation = score_dev_hypotheses(context, updates[-1], decode_greedily(context, model, dev_source))
    is_better = make_ranking_key(evaluation.scores, recipe.select_by) > make_ranking_key(best.scores, recipe.select_by)
    is_kept = is_better and not evaluation.degenerate
    if context.is_rank_zero and is_kept:
        context.checkpoints.save_average(weights, context.reporter.lease)
    context.wait_for_all_ranks()
    return CheckpointAverage(updates=updates, greedy_dev=evaluation.scores[recipe.select_by], is_kept=is_kept)


def _average_checkpoints(checkpoints: CheckpointStore, updates: list[int]) -> tuple[list[int], dict[str, Tensor]]:
    """Return those of `updates` whose checkpoints are valid, and the mean of their weights."""
    valid_updates: list[int] = []
    mean: dict[str, Tensor] = {}
    for update in updates:
        try:
            weights = checkpoints.load_checkpoint(update, with_optimizer=False).weights
        except DAMAGED_CHECKPOINT_ERRORS:
            logger.debug("The damaged checkpoint of update %d is not averaged", update, exc_info=True)
            continue
        valid_updates.append(update)
        for name, tensor in weights.items():
            if name in mean and tensor.is_floating_point():
                # Unlike a sum and a division, a running mean leaves a tensor that never trained bit-identical.
                mean[name].lerp_(tensor, 1 / len(valid_updates))
            else:
                mean[name] = tensor.clone()
    return valid_updates, mean
