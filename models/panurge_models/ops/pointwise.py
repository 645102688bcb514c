"""Operators that treat each row separately: dropout, layer normalization and linear projections."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.ops.kernels import Kernels, get_compute_dtype

_DROPOUT_LEVELS = 1 << 16
_HASH_FACTORS = (0x2C1B3C6D, 0x297A2D39)
_MIN_PREPACKED_WEIGHTS = 1 << 17  # smaller matrices stay in the CPU's cache
_HAS_ONEDNN = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()


def apply_dropout(values: Tensor, probability: float) -> Tensor:
    """Apply dropout from PyTorch's generator. On a CPU, `F.dropout` is slow: it samples one number at a time."""
    if not probability:
        return values
    if torch.compiler.is_compiling():
        return values * _sample_keep_mask_by_hash(values, probability) / (1 - probability)
    threshold = round(probability * _DROPOUT_LEVELS)
    if not values.is_cpu or not 0 < threshold < _DROPOUT_LEVELS:
        return F.dropout(values, probability)
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    samples = generator.random_raw(-(-values.numel() // 4)).view(np.uint16)[: values.numel()]
    is_kept = torch.from_numpy((samples >= threshold).view(np.uint8)).view(values.shape)
    return (values * is_kept).mul_(_DROPOUT_LEVELS / (_DROPOUT_LEVELS - threshold))


def _sample_keep_mask_by_hash(values: Tensor, probability: float) -> Tensor:
    """Hash one random number of each row with one of each column of (rows, columns) `values`.

    Compiled, this is a few integer instructions for each value. A Philox number for each would double a GELU's time.
    """
    row_bits, column_bits = (torch.rand(size, device=values.device).view(torch.int32) for size in values.shape)
    bits = (row_bits[:, None] ^ (column_bits * _HASH_FACTORS[0])) * _HASH_FACTORS[1]
    bits = (bits ^ (bits >> 15)) * _HASH_FACTORS[0]
    return (bits >> 8) >= round((probability - 0.5) * (1 << 24))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p if self.training else 0)


def normalize_without_upcast(values: Tensor, norm: nn.LayerNorm) -> Tensor:
    """Apply `norm` in the dtype of `values`. The kernel still accumulates in fp32, with a third of the traffic."""
    weight, bias = (None if tensor is None else tensor.to(values.dtype) for tensor in (norm.weight, norm.bias))
    with torch.autocast(values.device.type, enabled=False):
        return F.layer_norm(values, norm.normalized_shape, weight, bias, norm.eps)


class Norm(NamedTuple):
    """The parameters of a layer normalization."""

    weight: Tensor
    bias: Tensor
    eps: float

    @classmethod
    def from_module(cls, norm: nn.LayerNorm) -> Norm:
        return cls(norm.weight, norm.bias, norm.eps)

    def __call__(self, values: Tensor) -> Tensor:
        return F.layer_norm(values, self.weight.shape, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class Projection:
    """The parameters of linear layers that read the same input. One product gives their concatenated outputs."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]

    @classmethod
    def from_modules(cls, *layers: nn.Linear) -> Projection:
        return cls(tuple([layer.weight for layer in layers]), tuple([layer.bias for layer in layers]))

    def concatenate_parameters(self) -> tuple[Tensor, Tensor | None]:
        if len(self.weights) == 1:
            return self.weights[0], self.biases[0]
        pairs = zip(self.weights, self.biases, strict=True)
        biases = [weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in pairs]
        return torch.cat(self.weights), torch.cat(biases)

    def __call__(self, values: Tensor) -> Tensor:
        return F.linear(values, *self.concatenate_parameters())

    def prepare_for_decoding(self, kernels: Kernels) -> Callable[[Tensor], Tensor]:
        """Return this projection with its parameters concatenated and cast once, for many calls without gradients."""
        weight, bias = self.concatenate_parameters()
        dtype = get_compute_dtype(weight.device)
        weight = weight.detach().to(dtype)
        bias = None if bias is None else bias.detach().to(dtype)
        can_prepack = _HAS_ONEDNN and weight.is_cpu and dtype == torch.float32 and kernels is not Kernels.REFERENCE
        if not can_prepack or weight.numel() < _MIN_PREPACKED_WEIGHTS:
            return lambda values: F.linear(values, weight, bias)
        # BLAS would repack the matrix at each product, which dominates when there are few rows.
        prepacked = torch.ops.mkldnn._reorder_linear_weight(weight)
        return lambda values: torch.ops.mkldnn._linear_pointwise(values, prepacked, bias, "none", [], "")
