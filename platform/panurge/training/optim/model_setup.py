"""Prepares a model for training: freezing, casting frozen weights, and activation checkpointing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from panurge.config.recipe import Recipe
from panurge_models.encoders.base import Encoder
from panurge_models.model import SpeechModel
from panurge_models.ops.kernels import DTYPES
from panurge_models.pretrained.references import TEXT_MODEL_ROLE


def freeze_encoder_parts(encoder: Encoder, recipe: Recipe) -> None:
    """Freeze the parts of `encoder` that never train under `recipe`."""
    if recipe.tune_encoder_layers != "all":
        encoder.tune_top_layers(recipe.tune_encoder_layers)
    elif recipe.freeze_convolutions:
        for module in encoder.get_convolutions():
            module.requires_grad_(False)


def prepare_for_training(model: SpeechModel, recipe: Recipe, activation_checkpointing: bool) -> None:
    """Freeze and cast `model` in place as `recipe` requires, and optionally enable activation checkpointing."""
    if model.encoder is not None:
        freeze_encoder_parts(model.encoder, recipe)
    text_model = getattr(model.head, TEXT_MODEL_ROLE, None)
    if text_model is not None and recipe.precision != "fp32":
        _cast_frozen_linear_weights(text_model, DTYPES[recipe.precision])
    if activation_checkpointing:
        _enable_activation_checkpointing(model)


def _cast_frozen_linear_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast frozen weights once. Autocast would copy them at each use, and keep that copy for the backward pass."""
    # A weight that is tied to an embedding stays in fp32, as autocast does not cast a lookup.
    embedding_weight_ids = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for module in model.modules():
        if type(module) is not nn.Linear or module.weight.requires_grad:
            continue
        if id(module.weight) not in embedding_weight_ids:
            module.weight.data = module.weight.data.to(dtype)


def _enable_activation_checkpointing(model: SpeechModel) -> None:
    # The head's frozen layers are included, because gradients pass through them.
    layers = _find_outermost_layers(model.head)
    if model.encoder is not None:
        for layer in model.encoder.get_layers():
            if any(parameter.requires_grad for parameter in layer.parameters()):
                layers.append(layer)
    for layer in layers:
        layer.forward = partial(_run_checkpointed, layer.forward)


def _find_outermost_layers(module: nn.Module) -> list[nn.Module]:
    """Return the items of each `nn.ModuleList` in `module` that is not inside another."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in _find_outermost_layers(child)]


def _run_checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The determinism check would compare the shapes of parameters that ZeRO-3 has partitioned in the meantime.
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, determinism_check="none")
