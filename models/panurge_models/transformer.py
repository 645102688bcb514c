"""The Transformer block that all built-in encoders and heads share.

The computation is a function of tensors, so it is compiled once for all layers of one configuration. Each model
holds the parameters in modules of its own, under the names that its checkpoints use.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.ops.attention import AttentionPlan, plan_attention
from panurge_models.ops.kernels import call_compiled
from panurge_models.ops.packed_batch import SequenceLayout
from panurge_models.ops.pointwise import Norm, Projection, apply_dropout

RowFunction = Callable[[Tensor], Tensor]


class FusedModule(nn.Module):
    """A module whose `forward` reads the parameters of its descendants directly. ZeRO-3 gathers them together."""

    def adopt_children(self, module: nn.Module) -> None:
        """Hold the children of `module` under the same names, so that its checkpoints load."""
        for name, child in module.named_children():
            self.add_module(name, child)


class DropoutRates(NamedTuple):
    attention_weights: float = 0.0
    attention_output: float = 0.0
    activation: float = 0.0
    feed_forward_output: float = 0.0


class BlockConfig(NamedTuple):
    heads: int
    is_pre_norm: bool = True
    activation: RowFunction = F.gelu
    dropout: DropoutRates = DropoutRates()


class Sublayer(NamedTuple):
    """A residual branch: its normalization, and the projections into and out of it."""

    norm: Norm
    project_in: RowFunction
    project_out: RowFunction

    @classmethod
    def from_modules(cls, norm: nn.LayerNorm, *linears: nn.Linear) -> Sublayer:
        """The last of `linears` is the output projection. The others form the input projection."""
        return cls(Norm.from_module(norm), Projection.from_modules(*linears[:-1]), Projection.from_modules(linears[-1]))


class BlockWeights(NamedTuple):
    self_attention: Sublayer | None
    """Its input projection gives queries, keys and values."""
    feed_forward: Sublayer | None
    cross_attention: Sublayer | None = None
    """Its input projection gives queries."""
    project_memory: RowFunction | None = None
    """Gives the keys and values of cross-attention."""

    def map_projections(self, convert: Callable[[RowFunction], RowFunction]) -> BlockWeights:
        """Return the sublayers with `convert` applied to each of their projections."""
        self_attention, feed_forward, cross_attention = (
            sublayer and Sublayer(sublayer.norm, convert(sublayer.project_in), convert(sublayer.project_out))
            for sublayer in (self.self_attention, self.feed_forward, self.cross_attention)
        )
        return BlockWeights(self_attention, feed_forward, cross_attention)


class AttentionContext(Protocol):
    def attend_to_self(self, projected: Tensor, dropout: float) -> Tensor:
        """Map queries, keys and values, (rows, 3, heads, head width), to (rows, heads, head width)."""

    def attend_to_memory(self, queries: Tensor, weights: BlockWeights) -> Tensor:
        """Map (rows, heads, head width) to the same shape."""


class PackedContext(NamedTuple):
    """Attention over whole packed sequences."""

    plan: AttentionPlan
    memory: Tensor | None = None
    memory_plan: AttentionPlan | None = None

    def attend_to_self(self, projected: Tensor, dropout: float) -> Tensor:
        queries, keys, values = projected.unbind(1)
        return self.plan.attend(queries, keys, values, dropout)

    def attend_to_memory(self, queries: Tensor, weights: BlockWeights) -> Tensor:
        assert self.memory is not None and self.memory_plan is not None and weights.project_memory is not None
        keys, values = weights.project_memory(self.memory).unflatten(1, (2, *queries.shape[1:])).unbind(1)
        return self.memory_plan.attend(queries, keys, values)

    def get_dynamic_tensors(self) -> list[Tensor]:
        if self.memory is None or self.memory_plan is None:
            return self.plan.get_dynamic_tensors()
        return [*self.plan.get_dynamic_tensors(), self.memory, *self.memory_plan.get_dynamic_tensors()]


def run_block(hidden: Tensor, weights: BlockWeights, config: BlockConfig, context: AttentionContext) -> Tensor:
    """Apply the sublayers of `weights` to the residual stream `hidden`, (rows, width)."""
    rates = config.dropout

    def add_branch(stream: Tensor, sublayer: Sublayer | None, transform: RowFunction, dropout: float) -> Tensor:
        if sublayer is None:
            return stream
        projected = sublayer.project_in(sublayer.norm(stream) if config.is_pre_norm else stream)
        stream = stream + apply_dropout(sublayer.project_out(transform(projected)), dropout)
        return stream if config.is_pre_norm else sublayer.norm(stream)

    def attend_to_self(projected: Tensor) -> Tensor:
        return context.attend_to_self(projected.unflatten(1, (3, config.heads, -1)), rates.attention_weights).flatten(1)

    def attend_to_memory(projected: Tensor) -> Tensor:
        return context.attend_to_memory(projected.unflatten(1, (config.heads, -1)), weights).flatten(1)

    def activate(projected: Tensor) -> Tensor:
        return apply_dropout(config.activation(projected), rates.activation)

    hidden = add_branch(hidden, weights.self_attention, attend_to_self, rates.attention_output)
    hidden = add_branch(hidden, weights.cross_attention, attend_to_memory, rates.attention_output)
    return add_branch(hidden, weights.feed_forward, activate, rates.feed_forward_output)


class TransformerBlock(FusedModule, ABC):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.config = config

    @abstractmethod
    def get_weights(self) -> BlockWeights: ...

    def get_config(self) -> BlockConfig:
        """Return the configuration, without dropout in eval mode."""
        return self.config if self.training else self.config._replace(dropout=DropoutRates())

    def forward(self, hidden: Tensor, context: PackedContext) -> Tensor:
        return self.run_sublayers(hidden, self.get_weights(), context)

    def run_sublayers(self, hidden: Tensor, weights: BlockWeights, context: PackedContext) -> Tensor:
        """Apply `weights`, which may be a part of this block's. The residual stream is in fp32."""
        config = self.get_config()
        hidden = hidden.float()
        if context.plan.should_compile:
            return call_compiled(run_block, [hidden, *context.get_dynamic_tensors()], hidden, weights, config, context)
        return run_block(hidden, weights, config, context)


def plan_self_attention(
    blocks: Iterable[Any], layout: SequenceLayout, width: int, alibi_slopes: Tensor | None = None
) -> PackedContext:
    """Return the context that `blocks`, the `TransformerBlock`s of an encoder of `width`, share for one batch."""
    configs = [block.get_config() for block in blocks]
    has_dropout = any(config.dropout.attention_weights for config in configs)
    head_width = width // configs[0].heads
    return PackedContext(plan_attention(layout, head_width, alibi_slopes=alibi_slopes, has_dropout=has_dropout))


def get_activation(name: str) -> RowFunction:
    """Return the activation that a transformers config calls `name`."""
    from transformers.activations import ACT2FN

    return F.gelu if name == "gelu" else ACT2FN[name]


def compute_sinusoids(positions: Tensor, width: int) -> Tensor:
    """Map (rows,) to (rows, width): sines, then cosines."""
    half_width = (width + 1) // 2
    rates = torch.exp(torch.arange(half_width, device=positions.device) * (-math.log(10_000) / half_width))
    angles = positions[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width]
