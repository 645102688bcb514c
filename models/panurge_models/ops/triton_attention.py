"""Variable-length self-attention with ALiBi, chunked masks and dropout, as tiled Triton kernels.

It registers `torch.ops.panurge.biased_attention`, which is also differentiable in the ALiBi slopes. No score matrix
is stored: the backward pass recomputes each tile from the log-sum-exp of its rows. Scores are in base 2.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads parameter annotations as kernel types, so kernels annotate only their compile-time constants.

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(1.4426950408889634)
_TILE_ROWS = 64


@triton.jit
def _hash_bits(bits):
    """Apply MurmurHash3's 32-bit finalizer, without its last shift: only the high bits are compared."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    return (bits ^ (bits >> 13)) * 0xC2B2AE35


@triton.jit
def _sample_keep_mask(seed, start, query_positions, key_positions, HEADS: tl.constexpr, THRESHOLD: tl.constexpr):
    """Return the dropout mask, a function of the seed, the head, the query's row and the key's position."""
    rows = (start + query_positions) * HEADS + tl.program_id(1)
    row_bits = _hash_bits(_hash_bits(rows.to(tl.uint32)) ^ tl.load(seed).to(tl.uint32))
    return (_hash_bits(row_bits + key_positions.to(tl.uint32) * 0x9E3779B9) >> 8).to(tl.int32) >= THRESHOLD


@triton.jit
def _get_sequence_bounds(offsets):
    start = tl.load(offsets + tl.program_id(2))
    return start.to(tl.int64), tl.load(offsets + tl.program_id(2) + 1) - start


@triton.jit
def _get_tile_pointers(tensor, stride, start, positions, length, WIDTH: tl.constexpr, TILE_WIDTH: tl.constexpr):
    columns = tl.arange(0, TILE_WIDTH)[None, :]
    pointers = tensor + start * stride + tl.program_id(1) * WIDTH + positions[:, None] * stride + columns
    return pointers, (positions[:, None] < length) & (columns < WIDTH)


@triton.jit
def _load_tile(tensor, stride, start, positions, length, WIDTH: tl.constexpr, TILE_WIDTH: tl.constexpr):
    pointers, is_valid = _get_tile_pointers(tensor, stride, start, positions, length, WIDTH, TILE_WIDTH)
    return tl.load(pointers, is_valid, 0.0)


@triton.jit
def _store_tile(tile, tensor, stride, start, positions, length, WIDTH: tl.constexpr, TILE_WIDTH: tl.constexpr):
    pointers, is_valid = _get_tile_pointers(tensor, stride, start, positions, length, WIDTH, TILE_WIDTH)
    tl.store(pointers, tile.to(tensor.dtype.element_ty), is_valid)


@triton.jit
def _get_distances(query_positions, key_positions):
    return tl.abs(query_positions.to(tl.float32) - key_positions.to(tl.float32))


@triton.jit
def _compute_scores(products, query_positions, key_positions, length, chunk_sizes, slopes, SCALE: tl.constexpr):
    """Scale, bias and mask a tile of query-key products. The two position tensors broadcast to its shape."""
    scores = products * (SCALE * _LOG2_E)
    if slopes is not None:
        scores -= (tl.load(slopes + tl.program_id(1)) * _LOG2_E) * _get_distances(query_positions, key_positions)
    is_visible = key_positions < length
    if chunk_sizes is not None:
        chunk_size = tl.load(chunk_sizes + tl.program_id(2))
        is_visible = is_visible & (key_positions // chunk_size <= query_positions // chunk_size)
    return tl.where(is_visible, scores, float("-inf"))


@triton.jit
def _forward_kernel(
    output, log_sums,
    queries, keys, values, query_stride, key_stride, value_stride, offsets, chunk_sizes, slopes, seed,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE_WIDTH: tl.constexpr, TILE: tl.constexpr,
    SCALE: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
):  # fmt: skip
    start, length = _get_sequence_bounds(offsets)
    if tl.program_id(0) * TILE < length:
        rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
        query = _load_tile(queries, query_stride, start, rows, length, WIDTH, TILE_WIDTH)
        maximum = tl.full([TILE], float("-inf"), tl.float32)
        total = tl.zeros([TILE], tl.float32)
        result = tl.zeros([TILE, TILE_WIDTH], tl.float32)
        for first in range(0, length, TILE):
            columns = first + tl.arange(0, TILE)
            key = _load_tile(keys, key_stride, start, columns, length, WIDTH, TILE_WIDTH)
            value = _load_tile(values, value_stride, start, columns, length, WIDTH, TILE_WIDTH)
            products = tl.dot(query, tl.trans(key))
            scores = _compute_scores(products, rows[:, None], columns[None, :], length, chunk_sizes, slopes, SCALE)
            # Every query sees key 0, so the maximum is finite from the first tile on.
            new_maximum = tl.maximum(maximum, tl.max(scores, 1))
            correction = tl.exp2(maximum - new_maximum)
            weights = tl.exp2(scores - new_maximum[:, None])
            total = total * correction + tl.sum(weights, 1)
            maximum = new_maximum
            if seed is not None:
                is_kept = _sample_keep_mask(seed, start, rows[:, None], columns[None, :], HEADS, THRESHOLD)
                weights = tl.where(is_kept, weights, 0.0)
            result = tl.dot(weights.to(value.dtype), value, result * correction[:, None])
        result *= (KEEP_SCALE / total)[:, None]
        _store_tile(result, output, HEADS * WIDTH, start, rows, length, WIDTH, TILE_WIDTH)
        tl.store(log_sums + (start + rows) * HEADS + tl.program_id(1), maximum + tl.log2(total), rows < length)


@triton.jit
def _query_gradient_kernel(
    query_gradients, slope_gradients, deltas, output_gradients, output, log_sums,
    queries, keys, values, query_stride, key_stride, value_stride, offsets, chunk_sizes, slopes, seed,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE_WIDTH: tl.constexpr, TILE: tl.constexpr,
    SCALE: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
):  # fmt: skip
    """Compute the query gradients, the slope gradient of each row, and `deltas`: the output times its gradient."""
    start, length = _get_sequence_bounds(offsets)
    if tl.program_id(0) * TILE < length:
        rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
        row_indices = (start + rows) * HEADS + tl.program_id(1)
        query = _load_tile(queries, query_stride, start, rows, length, WIDTH, TILE_WIDTH)
        gradient = _load_tile(output_gradients, HEADS * WIDTH, start, rows, length, WIDTH, TILE_WIDTH)
        attended = _load_tile(output, HEADS * WIDTH, start, rows, length, WIDTH, TILE_WIDTH)
        delta = tl.sum(gradient.to(tl.float32) * attended.to(tl.float32), 1)
        log_sum = tl.load(log_sums + row_indices, rows < length, float("inf"))
        result = tl.zeros([TILE, TILE_WIDTH], tl.float32)
        slope_gradient = tl.zeros([TILE], tl.float32)
        for first in range(0, length, TILE):
            columns = first + tl.arange(0, TILE)
            key = _load_tile(keys, key_stride, start, columns, length, WIDTH, TILE_WIDTH)
            value = _load_tile(values, value_stride, start, columns, length, WIDTH, TILE_WIDTH)
            products = tl.dot(query, tl.trans(key))
            scores = _compute_scores(products, rows[:, None], columns[None, :], length, chunk_sizes, slopes, SCALE)
            weight_gradients = tl.dot(gradient, tl.trans(value))
            if seed is not None:
                is_kept = _sample_keep_mask(seed, start, rows[:, None], columns[None, :], HEADS, THRESHOLD)
                weight_gradients = tl.where(is_kept, weight_gradients * KEEP_SCALE, 0.0)
            score_gradients = tl.exp2(scores - log_sum[:, None]) * (weight_gradients - delta[:, None])
            if slopes is not None:
                slope_gradient -= tl.sum(score_gradients * _get_distances(rows[:, None], columns[None, :]), 1)
            result = tl.dot(score_gradients.to(key.dtype), key, result)
        _store_tile(result * SCALE, query_gradients, HEADS * WIDTH, start, rows, length, WIDTH, TILE_WIDTH)
        tl.store(deltas + row_indices, delta, rows < length)
        tl.store(slope_gradients + row_indices, slope_gradient, rows < length)


@triton.jit
def _key_value_gradient_kernel(
    key_gradients, value_gradients, deltas, output_gradients, log_sums,
    queries, keys, values, query_stride, key_stride, value_stride, offsets, chunk_sizes, slopes, seed,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE_WIDTH: tl.constexpr, TILE: tl.constexpr,
    SCALE: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
):  # fmt: skip
    """Compute the key and value gradients, on transposed tiles: (keys, queries)."""
    start, length = _get_sequence_bounds(offsets)
    if tl.program_id(0) * TILE < length:
        columns = tl.program_id(0) * TILE + tl.arange(0, TILE)
        key = _load_tile(keys, key_stride, start, columns, length, WIDTH, TILE_WIDTH)
        value = _load_tile(values, value_stride, start, columns, length, WIDTH, TILE_WIDTH)
        key_result = tl.zeros([TILE, TILE_WIDTH], tl.float32)
        value_result = tl.zeros([TILE, TILE_WIDTH], tl.float32)
        for first in range(0, length, TILE):
            rows = first + tl.arange(0, TILE)
            row_indices = (start + rows) * HEADS + tl.program_id(1)
            query = _load_tile(queries, query_stride, start, rows, length, WIDTH, TILE_WIDTH)
            gradient = _load_tile(output_gradients, HEADS * WIDTH, start, rows, length, WIDTH, TILE_WIDTH)
            # An infinite log-sum gives zero weights to queries past the end.
            log_sum = tl.load(log_sums + row_indices, rows < length, float("inf"))
            delta = tl.load(deltas + row_indices, rows < length, 0.0)
            products = tl.dot(key, tl.trans(query))
            scores = _compute_scores(products, rows[None, :], columns[:, None], length, chunk_sizes, slopes, SCALE)
            weights = tl.exp2(scores - log_sum[None, :])
            kept_weights = weights
            weight_gradients = tl.dot(value, tl.trans(gradient))
            if seed is not None:
                is_kept = _sample_keep_mask(seed, start, rows[None, :], columns[:, None], HEADS, THRESHOLD)
                kept_weights = tl.where(is_kept, weights, 0.0)
                weight_gradients = tl.where(is_kept, weight_gradients * KEEP_SCALE, 0.0)
            value_result = tl.dot(kept_weights.to(gradient.dtype), gradient, value_result)
            key_result = tl.dot((weights * (weight_gradients - delta[None, :])).to(query.dtype), query, key_result)
        _store_tile(key_result * SCALE, key_gradients, HEADS * WIDTH, start, columns, length, WIDTH, TILE_WIDTH)
        value_result *= KEEP_SCALE
        _store_tile(value_result, value_gradients, HEADS * WIDTH, start, columns, length, WIDTH, TILE_WIDTH)


def _launch_kernel(kernel: Any, tensors: list[Tensor], *inputs: Any) -> None:
    """Launch `kernel` on its own `tensors`, followed by the `inputs` of `biased_attention`."""
    queries, keys, values, offsets, max_length, chunk_sizes, slopes, dropout, seed = inputs
    _, heads, width = queries.shape
    # Rows may be strided, as the slices of a fused projection are.
    sources = [
        tensor if tensor.stride()[1:] == (width, 1) else tensor.contiguous() for tensor in (queries, keys, values)
    ]
    with torch.cuda.device_of(queries):
        kernel[triton.cdiv(max_length, _TILE_ROWS), heads, len(offsets) - 1](
            *tensors,
            *sources,
            *(source.stride(0) for source in sources),
            offsets,
            chunk_sizes,
            slopes,
            seed,
            HEADS=heads,
            WIDTH=width,
            TILE_WIDTH=max(16, triton.next_power_of_2(width)),
            TILE=_TILE_ROWS,
            SCALE=width**-0.5,
            THRESHOLD=round(dropout * (1 << 24)),
            KEEP_SCALE=1 / (1 - dropout),
            num_warps=4,
            num_stages=2,
        )


def _allocate_outputs(queries: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return queries.new_empty(queries.shape), queries.new_empty(queries.shape[:2], dtype=torch.float32)


def _allocate_gradients(_: Tensor, output: Tensor, log_sums: Tensor, *__: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return torch.empty_like(output), torch.empty_like(output), torch.empty_like(output), torch.empty_like(log_sums)


def _run_forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    output, log_sums = _allocate_outputs(*inputs)
    _launch_kernel(_forward_kernel, [output, log_sums], *inputs)
    return output, log_sums


def _run_backward(gradient: Tensor, output: Tensor, log_sums: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    to_queries, to_keys, to_values, to_slopes = _allocate_gradients(gradient, output, log_sums)
    shared = [torch.empty_like(log_sums), gradient.contiguous()]
    _launch_kernel(_query_gradient_kernel, [to_queries, to_slopes, *shared, output, log_sums], *inputs)
    _launch_kernel(_key_value_gradient_kernel, [to_keys, to_values, *shared, log_sums], *inputs)
    return to_queries, to_keys, to_values, to_slopes


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    queries, keys, values, offsets, ctx.max_length, chunk_sizes, slopes, ctx.dropout, seed = inputs
    ctx.save_for_backward(*output, queries, keys, values, offsets, chunk_sizes, slopes, seed)


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, chunk_sizes, slopes, seed = ctx.saved_tensors
    *gradients, to_slopes = _backward_operator(
        gradient, *tensors, ctx.max_length, chunk_sizes, slopes, ctx.dropout, seed
    )
    return *gradients, None, None, None, None if slopes is None else to_slopes.sum(0), None, None


_INPUT_SCHEMA = (
    "Tensor queries, Tensor keys, Tensor values, Tensor offsets, SymInt max_length, "
    "Tensor? chunk_sizes, Tensor? slopes, float dropout, Tensor? seed"
)
_forward_operator = torch.library.custom_op(
    "panurge::biased_attention", _run_forward, mutates_args=(), schema=f"({_INPUT_SCHEMA}) -> (Tensor, Tensor)"
)
_backward_operator = torch.library.custom_op(
    "panurge::biased_attention_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor output, Tensor log_sums, {_INPUT_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)
_forward_operator.register_fake(_allocate_outputs)
_backward_operator.register_fake(_allocate_gradients)
_forward_operator.register_autograd(_differentiate, setup_context=_save_for_backward)
