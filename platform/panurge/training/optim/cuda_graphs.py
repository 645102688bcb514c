"""Replays the forward and backward pass of a small head as a CUDA graph, where launching kernels would dominate.

A graph has fixed shapes, so filler utterances without loss round the totals of a batch up to one of a few sizes.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from panurge.config.recipe import Recipe
from panurge.training.dataloading.loader import Batch
from panurge_models.model import IGNORED_TARGET, SpeechModel, StaticLoss
from panurge_models.ops.kernels import Kernels, autocast, capture_cuda_graph, round_up_size
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout, pin_for_device

_MIN_FILLER_COUNT = 8
_FRAME_SIZES_PER_OCTAVE = 4
_TOKEN_SIZES_PER_OCTAVE = 2


class _GraphShape(NamedTuple):
    """The sizes that are fixed in a graph. Batches with equal shapes replay the same graph."""

    utterance_count: int
    frame_count: int
    token_count: int
    max_frames: int
    max_tokens: int


class GraphInputs(NamedTuple):
    shape: _GraphShape
    frame_lengths: np.ndarray
    token_lengths: np.ndarray
    integers: Tensor
    """The frame offsets, the token offsets and the tokens, joined for one copy to the device."""
    loss_count: int


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    integers: Tensor
    """The buffer from which the graph reads `GraphInputs.integers`."""


def _make_filler_lengths(total: int, count: int, sizes_per_octave: int) -> np.ndarray:
    """Return `count` positive lengths, as equal as possible, that round `total` up."""
    return np.diff(np.arange(count + 1) * (round_up_size(total + count, sizes_per_octave) - total) // count)


class GraphedPass:
    """Captures one CUDA graph for each shape of batch. `model` must have no encoder, and be on `device`."""

    def __init__(
        self, model: SpeechModel, loss: StaticLoss, recipe: Recipe, device: torch.device, kernels: Kernels
    ) -> None:
        self.model = model
        self.static_loss = loss
        self.recipe = recipe
        self.device = device
        self.kernels = kernels
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.gradients = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._loss = torch.zeros((), device=device)
        self._loss_scale = torch.zeros((), device=device)
        self._state_buffers: dict[int, Tensor] = {}  # by frame count
        self._graphs: dict[_GraphShape, _CapturedGraph] = {}
        # These only grow, so that they seldom cause a new capture.
        self._max_frames = 1
        self._max_tokens = 1

    def prepare_inputs(self, batch: Batch) -> GraphInputs:
        """Tokenize `batch` and add its fillers, on the host."""
        stride = self.static_loss.frame_stride
        frame_lengths = batch.inputs.layout.lengths
        tokens = self.static_loss.tokenize(batch.texts)
        utterance_count = len(frame_lengths)
        filler_count = round_up_size(utterance_count + _MIN_FILLER_COUNT, _TOKEN_SIZES_PER_OCTAVE) - utterance_count

        strided_count = int((-(-frame_lengths // stride)).sum())  # each length is rounded up
        frame_fillers = _make_filler_lengths(strided_count, filler_count, _FRAME_SIZES_PER_OCTAVE)
        token_fillers = _make_filler_lengths(tokens.layout.row_count, filler_count, _TOKEN_SIZES_PER_OCTAVE)
        frame_layout = SequenceLayout(np.concatenate([frame_lengths, stride * frame_fillers]))
        token_layout = SequenceLayout(np.concatenate([tokens.layout.lengths, token_fillers]))

        self._max_frames = max(self._max_frames, round_up_size(frame_layout.max_length, 1))
        self._max_tokens = max(self._max_tokens, round_up_size(token_layout.max_length, 1))
        # With a stride, unused rows follow the frames, so that `frame_count` depends only on the strided total.
        frame_count = stride * (strided_count + int(frame_fillers.sum()))
        shape = _GraphShape(len(frame_layout), frame_count, token_layout.row_count, self._max_frames, self._max_tokens)

        filler_tokens = np.tile([0, IGNORED_TARGET], token_fillers.sum())
        parts = frame_layout.host_offsets, token_layout.host_offsets, tokens.values.numpy().flatten(), filler_tokens
        integers = pin_for_device(torch.from_numpy(np.concatenate(parts, dtype=np.int32)), self.device)
        return GraphInputs(shape, frame_layout.lengths, token_layout.lengths, integers, tokens.layout.row_count)

    def reset_gradients(self) -> None:
        """Give each parameter a zero gradient, to which `run_forward_backward` adds."""
        torch._foreach_zero_(self.gradients)
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient

    def run_forward_backward(self, batch: Batch, loss_scale: float) -> tuple[Tensor, int]:
        """Accumulate the gradients of the loss times `loss_scale`. Returns the loss (a reused buffer) and its count."""
        inputs: GraphInputs = batch.graph_inputs
        masked_states = self.model.encode(batch.inputs, batch.masks).values
        frame_count = inputs.shape.frame_count
        if frame_count not in self._state_buffers:
            self._state_buffers[frame_count] = masked_states.new_empty(frame_count, *masked_states.shape[1:])
        states = self._state_buffers[frame_count]
        states[: len(masked_states)].copy_(masked_states)
        states[len(masked_states) :].zero_()
        self._loss_scale.fill_(loss_scale)

        if captured := self._graphs.get(inputs.shape):
            captured.integers.copy_(inputs.integers, non_blocking=True)
            captured.graph.replay()
        else:
            integers = inputs.integers.to(self.device, non_blocking=True)
            # The eager pass gives this batch's result, and triggers compilation, which a capture cannot do.
            self._compute_gradients(inputs, states, integers)
            graph = capture_cuda_graph(lambda: self._compute_gradients(inputs, states, integers), self.device)
            self._graphs[inputs.shape] = _CapturedGraph(graph, integers)
        return self._loss, inputs.loss_count

    def _compute_gradients(self, inputs: GraphInputs, states: Tensor, integers: Tensor) -> None:
        shape = inputs.shape
        frames = SequenceLayout(inputs.frame_lengths, self.device, self.kernels)
        tokens = SequenceLayout(inputs.token_lengths, self.device, self.kernels)
        offset_count = shape.utterance_count + 1
        frame_offsets, token_offsets, token_pairs = integers.split([offset_count, offset_count, 2 * shape.token_count])
        # The offsets are cloned, because compiled blocks expect aligned tensors.
        frames.offsets = frame_offsets.clone()
        tokens.offsets = token_offsets.clone()
        frames.max_length = shape.max_frames
        tokens.max_length = shape.max_tokens
        with autocast(self.device, self.recipe.precision):
            loss = self.static_loss.compute(
                PackedBatch(states, frames),
                PackedBatch(token_pairs.view(-1, 2).long(), tokens),
                self.recipe.label_smoothing,
            )
        gradients = torch.autograd.grad(loss, self.parameters, self._loss_scale, materialize_grads=True)
        torch._foreach_add_(self.gradients, gradients)
        self._loss.copy_(loss.detach())
