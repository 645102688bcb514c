"""Trains a pretrained text model inside a head: selects its trainable weights, and computes its loss."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.errors import InputError
from panurge_models.ops.packed_batch import to_device
from panurge_models.text_models.loading import get_model_name, load_memory_mapped_model
from panurge_models.writing.settings import WritingSettings

logger = logging.getLogger(__name__)


def tuned(model: Any, settings: WritingSettings) -> Any:
    """Prepare `model` in place for `settings.tuning`, and return it: frozen, with LoRA adapters, or fully trainable."""
    for module in model.modules():
        if hasattr(module, "layerdrop"):
            module.layerdrop = 0.0  # workers that drop different layers would diverge
    if settings.tuning != "whole":
        model.requires_grad_(False)
    if settings.tuning == "lora":
        from peft import LoraConfig, inject_adapter_in_model

        lora = settings.lora
        config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules="all-linear")
        with warnings.catch_warnings(action="ignore"):  # peft warns that GPT-2's matrices are transposed
            inject_adapter_in_model(config, model)
    return model


def check_tunable(directory: Path, settings: WritingSettings) -> None:
    """Raise InputError if peft cannot add the LoRA of `settings` to the text model in `directory`."""
    try:
        tuned(load_memory_mapped_model(directory), settings)
    except ValueError as error:
        message = f"peft cannot add LoRA to {get_model_name(directory)}: {error}"
        if settings.lora.dropout and _is_tunable_without_dropout(directory, settings):
            raise InputError(
                f"{message} For a mixture of experts, set model.lora.dropout to 0.", key="model.lora.dropout"
            ) from error
        raise InputError(message, key="model.tuning") from error


def _is_tunable_without_dropout(directory: Path, settings: WritingSettings) -> bool:
    lora = settings.lora.model_copy(update={"dropout": 0.0})
    try:
        tuned(load_memory_mapped_model(directory), settings.model_copy(update={"lora": lora}))
    except ValueError:
        logger.debug("peft also fails without dropout on %s", directory, exc_info=True)
        return False
    return True


def compute_summed_loss(
    model: Any,
    output_layer: nn.Module,
    inputs: dict[str, Any],
    row_length: int,
    targets: Sequence[tuple[int, list[int]]],
    label_smoothing: float,
) -> tuple[Tensor, int]:
    """Return the cross-entropy of `model` summed over all target tokens, and their count.

    Args:
        model: A transformers model.
        output_layer: The layer of `model` that computes the logits.
        inputs: The keyword arguments of `model`, for a padded batch.
        row_length: The number of positions in each row of that batch.
        targets: For each row, the position that predicts its first target token, and its target tokens.
        label_smoothing: As in `torch.nn.functional.cross_entropy`.
    """
    device = next(model.parameters()).device
    flat_positions: list[int] = []
    target_tokens: list[int] = []
    for row, (first_position, tokens) in enumerate(targets):
        start = row * row_length + first_position
        flat_positions += range(start, start + len(tokens))
        target_tokens += tokens
    position_indices = to_device(torch.tensor(flat_positions), device)

    # Only these positions need logits. A hook keeps the model's own `forward`, which may scale or cap them.
    def select_positions(_: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        return (arguments[0].flatten(0, 1).index_select(0, position_indices)[None],)

    with output_layer.register_forward_pre_hook(select_positions):
        logits = model(**inputs, use_cache=False).logits[0]
    labels = to_device(torch.tensor(target_tokens), device)
    loss = F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=label_smoothing)
    return loss, len(target_tokens)
