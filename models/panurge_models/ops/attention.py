"""Multi-head attention on packed sequences, with causal and chunked masks, dropout and ALiBi.

`plan_attention` selects a kernel and builds what all layers share. `AttentionPlan.attend` is the one attention
function, and the only caller of PyTorch's private variable-length operators.
"""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from panurge_models.ops.kernels import Kernels, get_compute_dtype, is_ampere_or_newer, supports_triton
from panurge_models.ops.packed_batch import SequenceLayout, concatenate_ranges, to_device

_MAX_FUSED_HEAD_WIDTH = 128
# The reference kernel pads a sequence by at most this fraction plus this many rows, in groups of this many scores.
_MAX_PADDING_FRACTION = 0.1
_MAX_PADDING_ROWS = 8
_MAX_GROUP_SCORES = 1 << 22


class AttentionKernel(Enum):
    REFERENCE = "reference"
    """Public scaled-dot-product attention on padded groups of similar lengths."""
    FLASH = "flash"
    EFFICIENT = "efficient"
    """The memory-efficient kernel: for fp32, and for GPUs older than Ampere."""
    TRITON = "triton"
    """For ALiBi and chunked masks, which the other two do not take."""


def select_attention_kernel(
    layout: SequenceLayout, head_width: int, has_bias: bool = False, has_dropout: bool = False
) -> AttentionKernel:
    """Return the fastest kernel for `layout` under the current autocast state. `has_bias` means ALiBi or chunks."""
    device = layout.device
    has_fused_shape = head_width % 8 == 0 and head_width <= _MAX_FUSED_HEAD_WIDTH
    if device.type != "cuda" or layout.kernels is Kernels.REFERENCE or not has_fused_shape:
        return AttentionKernel.REFERENCE
    is_half = get_compute_dtype(device) != torch.float32
    if has_bias:
        return AttentionKernel.TRITON if is_half and supports_triton(device) else AttentionKernel.REFERENCE
    if is_half and is_ampere_or_newer(device):
        return AttentionKernel.FLASH
    # With variable lengths, this kernel would give all sequences the same dropout mask.
    return AttentionKernel.REFERENCE if has_dropout else AttentionKernel.EFFICIENT


class _PaddedGroups:
    """The reference kernel's index tensors and masks."""

    def __init__(
        self, queries: SequenceLayout, keys: SequenceLayout, chunk_sizes: Tensor | None, alibi_slopes: Tensor | None
    ) -> None:
        self.shapes: list[tuple[int, int, int]] = []
        self.masks: list[Tensor | None] = []
        query_rows: list[np.ndarray] = []
        key_rows: list[np.ndarray] = []
        padded_starts = np.zeros(len(queries), np.int64)
        for members in _group_similar_lengths(queries.lengths, keys.lengths):
            query_grid = _make_row_grid(queries, members)
            key_grid = _make_row_grid(keys, members)
            padded_starts[members] = sum(map(len, query_rows)) + np.arange(len(members)) * query_grid.shape[1]
            query_rows.append(query_grid.flatten())
            key_rows.append(key_grid.flatten())
            self.shapes.append((*query_grid.shape, key_grid.shape[1]))
            self.masks.append(_make_group_mask(keys, members, chunk_sizes, alibi_slopes))
        output_rows = concatenate_ranges(padded_starts, queries.lengths)
        self.query_rows = to_device(np.concatenate(query_rows), queries.device)
        self.key_rows = to_device(np.concatenate(key_rows), queries.device)
        self.output_rows = to_device(output_rows, queries.device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Tensor:
        query_sizes = [count * length for count, length, _ in self.shapes]
        key_sizes = [count * length for count, _, length in self.shapes]
        grouped = zip(
            queries.index_select(0, self.query_rows).split(query_sizes),
            keys.index_select(0, self.key_rows).split(key_sizes),
            values.index_select(0, self.key_rows).split(key_sizes),
            strict=True,
        )
        outputs = []
        for (count, _, _), mask, tensors in zip(self.shapes, self.masks, grouped, strict=True):
            query, key, value = [tensor.unflatten(0, (count, -1)).transpose(1, 2) for tensor in tensors]
            output = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.output_rows)


def _group_similar_lengths(query_lengths: np.ndarray, key_lengths: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(-key_lengths, kind="stable")
    groups = []
    while len(order):
        longest = key_lengths[order[0]]
        similar_count = (key_lengths[order] >= (1 - _MAX_PADDING_FRACTION) * longest - _MAX_PADDING_ROWS).sum()
        count = min(similar_count, max(1, _MAX_GROUP_SCORES // (longest * query_lengths[order[0]])))
        groups.append(order[:count])
        order = order[count:]
    return groups


def _make_row_grid(layout: SequenceLayout, members: np.ndarray) -> np.ndarray:
    """Return the rows of `members` as (members, max length). Padding repeats the last row of its sequence."""
    lengths = layout.lengths[members, None]
    return layout.host_offsets[members, None] + np.minimum(np.arange(lengths.max()), lengths - 1)


def _make_group_mask(
    keys: SequenceLayout, members: np.ndarray, chunk_sizes: Tensor | None, alibi_slopes: Tensor | None
) -> Tensor | None:
    lengths = keys.lengths[members]
    if chunk_sizes is None and alibi_slopes is None and lengths.min() == lengths.max():
        return None
    positions = torch.arange(int(lengths.max()), device=keys.device)
    is_visible = positions < to_device(lengths, keys.device)[:, None, None, None]
    if chunk_sizes is not None:
        chunks = positions // chunk_sizes[to_device(members, keys.device), None]
        is_visible = is_visible & (chunks[:, None, None, :] <= chunks[:, None, :, None])
    if alibi_slopes is None:
        return is_visible
    bias = -alibi_slopes[:, None, None] * (positions[:, None] - positions).abs()
    return torch.where(is_visible, bias.to(get_compute_dtype(keys.device)), -torch.inf)


class AttentionPlan(NamedTuple):
    """Which keys each query attends to, in the form that `kernel` takes."""

    kernel: AttentionKernel
    query_offsets: Tensor
    key_offsets: Tensor
    query_bound: Tensor
    key_bound: Tensor
    """Empty tensors whose dimension 0 is at least the max length. An int would be a constant of a compiled graph."""
    is_causal: bool
    chunk_sizes: Tensor | None
    alibi_slopes: Tensor | None
    groups: _PaddedGroups | None
    should_compile: bool

    def get_dynamic_tensors(self) -> list[Tensor]:
        """Return the tensors whose dimension 0 varies between batches."""
        tensors = [self.query_offsets, self.key_offsets, self.query_bound, self.key_bound]
        return tensors if self.chunk_sizes is None else [*tensors, self.chunk_sizes]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0) -> Tensor:
        """Map three (rows, heads, head width) tensors to one with the rows of `queries`."""
        if self.groups is not None:
            return self.groups.attend(queries, keys, values, dropout)
        max_query_length = self.query_bound.shape[0]
        if self.kernel is AttentionKernel.TRITON:
            seed = torch.randint(1 << 31, (1,), device=queries.device) if dropout else None
            bias = self.chunk_sizes, self.alibi_slopes
            return torch.ops.panurge.biased_attention(
                queries, keys, values, self.query_offsets, max_query_length, *bias, dropout, seed
            )[0]
        sizes = self.query_offsets, self.key_offsets, max_query_length, self.key_bound.shape[0]
        if self.kernel is AttentionKernel.FLASH:
            return torch.ops.aten._flash_attention_forward(
                queries, keys, values, *sizes, dropout, self.is_causal, False
            )[0]
        assert not dropout, "plan_attention needs has_dropout"
        return torch.ops.aten._efficient_attention_forward(
            queries[None], keys[None], values[None], None, *sizes, 0.0, int(self.is_causal), torch.is_grad_enabled()
        )[0].squeeze(0)


def plan_attention(
    queries: SequenceLayout,
    head_width: int,
    keys: SequenceLayout | None = None,
    *,
    is_causal: bool = False,
    chunk_sizes: Sequence[int] | None = None,
    alibi_slopes: Tensor | None = None,
    has_dropout: bool = False,
) -> AttentionPlan:
    """Plan attention from `queries` to `keys`, or self-attention if `keys` is None. The options need self-attention.

    With `chunk_sizes`, one for each sequence, a query sees its own chunk and the earlier ones.
    With `alibi_slopes`, one for each head, a score is lowered by its slope times the distance.
    `has_dropout` must be true if `attend` will be given any.
    """
    keys = queries if keys is None else keys
    has_bias = chunk_sizes is not None or alibi_slopes is not None
    kernel = select_attention_kernel(queries, head_width, has_bias, has_dropout)
    if is_causal and kernel in (AttentionKernel.REFERENCE, AttentionKernel.TRITON):
        chunk_sizes = [1] * len(queries)
    if kernel is AttentionKernel.TRITON:
        import panurge_models.ops.triton_attention  # noqa: F401  (registers the operator)
    chunks = None if chunk_sizes is None else to_device(np.asarray(chunk_sizes, np.int32), queries.device)
    is_reference = kernel is AttentionKernel.REFERENCE
    return AttentionPlan(
        kernel=kernel,
        query_offsets=queries.offsets,
        key_offsets=keys.offsets,
        # torch.compile specializes on a size of 1.
        query_bound=torch.empty(max(2, queries.max_length), 0, device=queries.device),
        key_bound=torch.empty(max(2, keys.max_length), 0, device=queries.device),
        is_causal=is_causal,
        chunk_sizes=chunks,
        alibi_slopes=alibi_slopes,
        groups=_PaddedGroups(queries, keys, chunks, alibi_slopes) if is_reference else None,
        # The reference kernel's groups differ in each batch, which would recompile.
        should_compile=queries.kernels is Kernels.COMPILED and not is_reference,
    )
