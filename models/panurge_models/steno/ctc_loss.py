"""The CTC loss over a large vocabulary, without materializing the (frames, units) logits.

The loss needs only the log-probabilities of each utterance's own labels. They are gathered from one slice of frames
at a time, and the backward pass recomputes each slice.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.ops.packed_batch import SequenceLayout, make_valid_frame_mask, to_device
from panurge_models.steno.symbols import BLANK

MAX_SLICE_ELEMENTS = 1 << 23
# On a GPU, fewer kernel launches matter more than small buffers.
_GPU_SLICE_FACTOR = 8
# A matrix product is 3 x slower on a GPU if its output width is not a multiple of this.
_UNIT_ALIGNMENT = 8
# Finite, because PyTorch's CTC gradient is NaN at a log-probability of -inf.
_MASKED_SCORE = -1e4


def get_slice_frames(unit_count: int, device: torch.device) -> int:
    """Return the number of frames whose logits are computed at once."""
    max_elements = MAX_SLICE_ELEMENTS * (_GPU_SLICE_FACTOR if device.type == "cuda" else 1)
    return max(1, max_elements // unit_count)


def _align_units(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Cast `weight` and `bias` to `dtype`, and pad them to `_UNIT_ALIGNMENT` with units of zero probability."""
    padding = -len(weight) % _UNIT_ALIGNMENT
    return F.pad(weight.to(dtype), (0, 0, 0, padding)), F.pad(bias.to(dtype), (0, padding), value=_MASKED_SCORE)


class _SelectedLogProbabilities(torch.autograd.Function):
    """The log-softmax of a linear layer, gathered at the `columns` of each row."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, columns: Tensor) -> Tensor:
        # Save the parameters themselves: ZeRO-3 gathers a parameter again for the backward pass, but not its copy.
        ctx.save_for_backward(hidden, weight, bias, columns)
        aligned_weight, aligned_bias = _align_units(weight, bias, hidden.dtype)
        slice_frames = get_slice_frames(len(aligned_weight), hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            selected = [
                F.linear(rows, aligned_weight, aligned_bias).log_softmax(1, dtype=torch.float32).gather(1, indices)
                for rows, indices in zip(hidden.split(slice_frames), columns.split(slice_frames), strict=True)
            ]
        return torch.cat(selected)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        hidden, weight, bias, columns = ctx.saved_tensors
        aligned_weight, aligned_bias = _align_units(weight, bias, hidden.dtype)
        hidden_gradients = []
        weight_gradient = torch.zeros_like(aligned_weight, dtype=weight.dtype)
        bias_gradient = torch.zeros_like(aligned_bias, dtype=bias.dtype)
        slice_frames = get_slice_frames(len(aligned_weight), hidden.device)
        slices = [tensor.split(slice_frames) for tensor in (hidden, columns, *gradients)]
        for rows, indices, gradient in zip(*slices, strict=True):
            probabilities = F.linear(rows, aligned_weight, aligned_bias).softmax(1, dtype=torch.float32)
            # In fp32, because the two terms almost cancel on a frame that the model predicts well.
            logit_gradients = probabilities.mul_(-gradient.sum(1, keepdim=True)).scatter_add_(1, indices, gradient)
            bias_gradient += logit_gradients.sum(0)
            logit_gradients = logit_gradients.to(hidden.dtype)
            hidden_gradients.append(logit_gradients @ aligned_weight)
            weight_gradient += logit_gradients.T @ rows
        return torch.cat(hidden_gradients), weight_gradient[: len(weight)], bias_gradient[: len(bias)], None


class _CompactLabels(NamedTuple):
    """A batch's labels, renumbered so that each utterance has a small vocabulary of its own."""

    columns: np.ndarray
    """(utterances, max columns): each utterance's distinct units, with the blank first and as padding."""
    column_counts: Tensor
    targets: np.ndarray
    """The concatenated labels, as indices into their utterance's row of `columns`."""

    @classmethod
    def from_labels(cls, labels: Sequence[list[int]]) -> _CompactLabels:
        distinct_units = [list(dict.fromkeys([BLANK, *row])) for row in labels]
        column_counts = torch.tensor([len(units) for units in distinct_units])
        columns = np.full((len(labels), int(column_counts.max())), BLANK)
        targets: list[int] = []
        for row, units in enumerate(distinct_units):
            columns[row, : len(units)] = units
            column_by_unit = {unit: column for column, unit in enumerate(units)}
            targets += [column_by_unit[unit] for unit in labels[row]]
        return cls(columns, column_counts, np.array(targets, np.int64))


class UnitHead(nn.Linear):
    """The output layer. It computes the loss in `forward`, so that ZeRO-3 gathers its weights for it."""

    def forward(self, hidden: Tensor, layout: SequenceLayout, labels: Sequence[list[int]]) -> Tensor:  # type: ignore[override]
        """Return the summed CTC loss of the packed `hidden`, (outputs, width), for each utterance's `labels`."""
        compact = _CompactLabels.from_labels(labels)
        columns = to_device(compact.columns, hidden.device)
        selected = _SelectedLogProbabilities.apply(hidden, self.weight, self.bias, layout.broadcast(columns))
        is_valid_column = layout.broadcast(make_valid_frame_mask(compact.column_counts, columns))
        selected = torch.where(is_valid_column, selected, _MASKED_SCORE)

        # PyTorch's CTC gradient is correct only for normalized input, so renormalize over the selected columns.
        # At a given frame, all paths lose the same mass to the other units: that term is added back at the end.
        scores = layout.pad(selected.log_softmax(1)).transpose(0, 1)
        targets = to_device(compact.targets, hidden.device)
        label_counts = [len(row) for row in labels]
        loss = F.ctc_loss(scores, targets, layout.tolist(), label_counts, reduction="sum")  # type: ignore[arg-type]
        return loss - selected.logsumexp(1).sum()
