"""Schedules by update number, which starts at 1: learning rates, evaluations and checkpoints."""

import math

from panurge.config.recipe import Recipe

# The `three_stage` and `cosine` schedules end at this fraction of the peak learning rate.
_FINAL_RATE_FRACTION = 0.05


def compute_learning_rates(recipe: Recipe, update: int) -> dict[str, float]:
    """Return the learning rate of each part of the model: "head", "text" (a pretrained text model) and "encoder".

    The head warms up from the first update and the encoder from its unfreezing, each to its own peak. Both then decay
    in proportion.
    """
    decay = _compute_decay_factor(recipe, update)
    head_warmup = _compute_warmup_factor(update, recipe.warmup_updates)

    frozen_count = recipe.freeze_encoder_updates
    encoder_warmup = _compute_warmup_factor(update - frozen_count, recipe.encoder_warmup_updates)
    encoder_peak_update = min(recipe.max_updates, frozen_count + max(1, recipe.encoder_warmup_updates))
    encoder_decay = min(1.0, decay / _compute_decay_factor(recipe, encoder_peak_update))
    encoder_factor = encoder_warmup * encoder_decay
    return {
        "head": recipe.learning_rate * decay * head_warmup,
        "text": (recipe.text_learning_rate or recipe.learning_rate) * decay * head_warmup,
        "encoder": recipe.encoder_learning_rate * encoder_factor,
    }


def _compute_warmup_factor(elapsed_updates: int, warmup_updates: int) -> float:
    return min(1.0, max(0, elapsed_updates) / max(1, warmup_updates))


def _compute_decay_factor(recipe: Recipe, update: int) -> float:
    decay_start = recipe.warmup_updates + recipe.hold_updates
    if update <= decay_start:
        return 1.0
    if recipe.schedule == "inverse_sqrt":
        return math.sqrt(max(1, decay_start) / update)
    progress = (update - decay_start) / (recipe.max_updates - decay_start)
    if recipe.schedule == "three_stage":
        return _FINAL_RATE_FRACTION**progress
    return _FINAL_RATE_FRACTION + (1 - _FINAL_RATE_FRACTION) * (1 + math.cos(math.pi * progress)) / 2


def should_evaluate(recipe: Recipe, update: int) -> bool:
    return update % recipe.eval_every_updates == 0 or update == recipe.max_updates


def should_save_checkpoint(recipe: Recipe, update: int) -> bool:
    """Return whether the recipe schedules a checkpoint after `update`. Timed checkpoints come in addition."""
    is_last_frozen_update = update == recipe.freeze_encoder_updates
    return update % recipe.checkpoint_every_updates == 0 or is_last_frozen_update or should_evaluate(recipe, update)
