"""Decides which frozen stage of the encoder is cached: the last whose output is the same in every epoch."""

from typing import Literal

from panurge.config.recipe import Recipe
from panurge_models.encoders.base import Cut
from panurge_models.encoders.loading import get_encoder_class
from panurge_models.encoders.spec import EncoderSpec

# A stage whose output can be cached: a prefix of the encoder, or the whole encoder.
CachedStage = Cut | Literal["encoder"]


def select_cached_stages(
    recipe: Recipe, spec: EncoderSpec, is_frozen: bool, epochs_per_update: float
) -> dict[str, list[CachedStage]]:
    """Return the stages that one phase may cache for "train" and for "dev", from the last stage to the first.

    Args:
        recipe: The training settings.
        spec: The encoder.
        is_frozen: Whether this is the phase in which the whole encoder is frozen.
        epochs_per_update: The fraction of the training set in an update.
    """
    frozen_stages = _list_frozen_stages(recipe, spec, is_frozen)
    augment = recipe.augment

    # Filling the cache costs one epoch per speed, which pays off only if the phase is at least that long.
    update_count = recipe.freeze_encoder_updates if is_frozen else recipe.max_updates - recipe.freeze_encoder_updates
    if update_count * epochs_per_update < len(augment.speeds) - 1e-9:
        return {"train": [], "dev": frozen_stages}

    # Masks apply between the convolutions and the layers. The exception is a frozen encoder without SpecAugment,
    # whose output is masked instead.
    has_fraction_masks = bool(augment.time_mask or augment.frequency_mask)
    masks_layer_inputs = augment.spec_augment.is_enabled or (has_fraction_masks and not is_frozen)
    train_stages = [stage for stage in frozen_stages if stage == "convolutions" or not masks_layer_inputs]
    return {"train": train_stages, "dev": frozen_stages}


def _list_frozen_stages(recipe: Recipe, spec: EncoderSpec, is_frozen: bool) -> list[CachedStage]:
    """Return the stages that do not train in the phase, and from whose output the encoder can continue."""
    tuned_layer_count = recipe.tune_encoder_layers
    stages: list[CachedStage] = []
    if is_frozen:
        stages.append("encoder")
    elif tuned_layer_count != "all" and tuned_layer_count < spec.layers[-1]:
        stages.append("lower layers")
    if is_frozen or tuned_layer_count != "all" or recipe.freeze_convolutions:
        stages.append("convolutions")
    # Fused encoders need the audio, which is not read if the main encoder continues from a cached prefix.
    supported_prefixes = () if spec.fused else get_encoder_class(spec.name, spec.config).CUTS
    return [stage for stage in stages if stage == "encoder" or stage in supported_prefixes]
