"""The states of fused encoders are stored as extra layers of the main one's, so caches and masks treat all alike."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.ops.packed_batch import PackedBatch


def append_fused_states(spec: EncoderSpec, states: PackedBatch, others: Sequence[PackedBatch]) -> PackedBatch:
    """Align `others`, the states of `spec.fused`, with the frames of `states`, and append them."""
    layout = states.layout
    aligned = []
    for other_spec, other in zip(spec.fused, others, strict=True):
        first_positions = layout.positions * spec.hop_samples // other_spec.hop_samples
        positions = first_positions[:, None] + torch.arange(spec.count_joined_frames(other_spec), device=layout.device)
        aligned.append(other.gather(layout, positions, "replicate").flatten(1).to(states.values.dtype))
    flat = torch.cat(aligned, dim=1)
    extra_layers = F.pad(flat, (0, -flat.shape[1] % spec.width)).unflatten(1, (-1, spec.width))
    return states.with_values(torch.cat([states.values, extra_layers], dim=1))


def split_fused_states(spec: EncoderSpec, states: Tensor) -> list[Tensor]:
    """Return each fused encoder's part of packed `states`, as (frames, frames joined, layers, width)."""
    shapes = [(spec.count_joined_frames(other), len(other.layers), other.width) for other in spec.fused]
    sizes = [math.prod(shape) for shape in shapes]
    flat = states[:, len(spec.layers) :].flatten(1)[:, : sum(sizes)]
    return [part.unflatten(1, shape) for part, shape in zip(flat.split(sizes, 1), shapes, strict=True)]
