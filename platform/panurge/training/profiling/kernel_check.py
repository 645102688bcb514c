"""Compares the fast kernels with the reference on one small batch, before a GPU trains with them."""

import logging

import numpy as np
import torch
from torch import Tensor

from panurge.config.recipe import Recipe
from panurge.training.dataloading.feature_sources import FeatureSource
from panurge.training.failures import is_out_of_memory
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.encoders.base import NO_MASKS, Encoder
from panurge_models.encoders.spec import Precision
from panurge_models.errors import InputError
from panurge_models.model import Head
from panurge_models.ops.kernels import Kernels, autocast

logger = logging.getLogger(__name__)

_MIN_UTTERANCES = 3
_MAX_UTTERANCE_SECONDS = 10
# Relative to fp32, the fast kernels may have this multiple of the reference kernels' error, plus this margin.
_ERROR_FACTOR = 3
_ERROR_MARGIN = 0.01
_MAX_ERROR_CHARACTERS = 300
_ADVICE = "Set cluster.kernels: reference to train without them, and please report this."


def select_check_rows(sample_counts: np.ndarray, rows: np.ndarray, total_seconds: float = 0) -> list[int]:
    """Select short utterances of different lengths from `rows`: a few, or about `total_seconds` of audio."""
    rows_by_length = rows[np.argsort(sample_counts[rows], kind="stable")]
    short_count = int((sample_counts[rows] <= _MAX_UTTERANCE_SECONDS * SAMPLE_RATE).sum())
    short_rows = rows_by_length[: max(1, short_count)]
    row_count = max(_MIN_UTTERANCES, int(total_seconds * SAMPLE_RATE / sample_counts[short_rows].mean()))
    return short_rows[np.linspace(0, len(short_rows) - 1, row_count).astype(int)].tolist()


def check_kernels(
    encoder: Encoder, head: Head, audio: FeatureSource, rows: list[int], recipe: Recipe, kernels: Kernels
) -> None:
    """Raise InputError if `kernels` fail, or their states, loss or gradients differ from the reference.

    `encoder` and `head` must be in fp32, and are left in eval mode. A model too large for one device is not checked.
    """
    waveforms = audio.read([(row, 1.0) for row in rows])
    texts = [audio.split.rows[row] for row in rows]
    seeds = [(row,) for row in rows]
    # A head with padded states runs none of these kernels.
    modules = [encoder, head] if head.takes_packed_states else [encoder]
    parameters = [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]

    def run_pass(kernels: Kernels, precision: Precision) -> dict[str, list[Tensor]]:
        with autocast(audio.device, precision):
            states = encoder(audio.load(waveforms, kernels), NO_MASKS)
            if head.takes_packed_states:
                loss, count = head(*head.convert_states(states), texts, recipe.label_smoothing, seeds)
                loss = loss / count
            else:
                loss = states.values.float().cos().mean(0).sum()
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True) if loss.requires_grad else ()
        return {"states": [states.values.detach()], "loss": [loss.detach()], "gradients": list(gradients)}

    try:
        for module in modules:
            module.to(audio.device).eval()
        fp32_outputs = run_pass(Kernels.REFERENCE, "fp32")
        reference_errors = _compute_relative_errors(run_pass(Kernels.REFERENCE, recipe.precision), fp32_outputs)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        logger.debug("Skipping the kernel check: the reference pass ran out of memory", exc_info=True)
        return
    try:
        errors = _compute_relative_errors(run_pass(kernels, recipe.precision), fp32_outputs)
    except Exception as error:
        if is_out_of_memory(error):
            logger.debug("Skipping the kernel check: the fast pass ran out of memory", exc_info=True)
            return
        reason = str(error)[:_MAX_ERROR_CHARACTERS]
        raise InputError(f"The fast kernels failed: {type(error).__name__}: {reason} {_ADVICE}") from error

    for name, reference_error in reference_errors.items():
        # An overflow of the reference itself says nothing about the fast kernels. `not <=` also rejects a NaN.
        if np.isfinite(reference_error) and not errors[name] <= _ERROR_FACTOR * reference_error + _ERROR_MARGIN:
            raise InputError(
                f"The fast kernels give wrong {name} in {recipe.precision}: the relative error is {errors[name]:.3g}, "
                f"against {reference_error:.3g} for the reference kernels. {_ADVICE}"
            )


def _compute_relative_errors(actual: dict[str, list[Tensor]], expected: dict[str, list[Tensor]]) -> dict[str, float]:
    errors = {}
    for name, tensors in expected.items():
        if tensors:
            differences = [(left.float() - right).norm() for left, right in zip(actual[name], tensors, strict=True)]
            errors[name] = float(torch.stack(differences).norm() / torch.nn.utils.get_total_norm(tensors))
    return errors
