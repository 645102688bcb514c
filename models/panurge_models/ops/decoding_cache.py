"""The attention keys and values that beam search reuses at each step. Rows are hypotheses, grouped by utterance."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from panurge_models.ops.attention import AttentionKernel, plan_attention, select_attention_kernel
from panurge_models.ops.kernels import get_compute_dtype, round_up_size
from panurge_models.ops.packed_batch import SequenceLayout, make_valid_frame_mask, to_device


def _attend_by_utterance(queries: Tensor, keys_values: Tensor, mask: Tensor) -> Tensor:
    """Attend from (rows, heads, width) to (2, utterances, heads, keys, width). An utterance's rows share its keys."""
    grouped = queries.unflatten(0, (keys_values.shape[1], -1)).transpose(1, 2)
    keys, values = keys_values.unbind()
    return F.scaled_dot_product_attention(grouped, keys, values, attn_mask=mask).transpose(1, 2).flatten(0, 1)


class CrossAttentionCache:
    """Each layer's keys and values of the speech, stored once for all hypotheses of an utterance."""

    def __init__(self, layers: Sequence[Tensor], layout: SequenceLayout, beam_size: int) -> None:
        """`layers` are (frames, 2, heads, width)."""
        self.layout = layout
        self.beam_size = beam_size
        self.head_width = layers[0].shape[-1]
        self.is_packed = select_attention_kernel(layout, self.head_width) is not AttentionKernel.REFERENCE
        # The reference kernel would pad them again at each step.
        self.layers = [
            layer if self.is_packed else layout.pad(layer).permute(2, 0, 3, 1, 4).contiguous() for layer in layers
        ]
        self._plan_attention()

    def _plan_attention(self) -> None:
        if self.is_packed:
            hypotheses = self.layout.with_lengths([self.beam_size] * len(self.layout))
            self.plan = plan_attention(hypotheses, self.head_width, self.layout)
        else:
            lengths = torch.from_numpy(self.layout.lengths)
            self.mask = make_valid_frame_mask(lengths, self.layers[0][0, :, 0])[:, None, None]

    def attend(self, layer_index: int, queries: Tensor) -> Tensor:
        if self.is_packed:
            keys, values = self.layers[layer_index].unbind(1)
            return self.plan.attend(queries, keys, values)
        return _attend_by_utterance(queries, self.layers[layer_index], self.mask)

    def select_utterances(self, utterances: np.ndarray) -> None:
        indices = to_device(
            self.layout.get_row_indices(utterances) if self.is_packed else utterances, self.layout.device
        )
        self.layout = self.layout.with_lengths(self.layout.lengths[utterances])
        for index, layer in enumerate(self.layers):
            self.layers[index] = layer[indices] if self.is_packed else layer[:, indices, :, : self.layout.max_length]
        self._plan_attention()


class SelfAttentionCache:
    """The keys and values of all tokens so far, in preallocated slots that are never reordered.

    Each step writes one slot for each hypothesis. A mask selects a hypothesis' ancestors among its utterance's slots.
    """

    def __init__(self, layer_count: int, heads: int, head_width: int, layout: SequenceLayout, beam_size: int) -> None:
        device = layout.device
        dtype = get_compute_dtype(device)
        self.beam_size = beam_size
        self.layers = [torch.zeros(2, len(layout), heads, 0, head_width, device=device, dtype=dtype)] * layer_count
        self.mask = torch.zeros(len(layout), 1, beam_size, 0, device=device, dtype=dtype)
        self.slots = torch.arange(beam_size, device=device)
        """The slots that the current step writes."""

    def reserve(self, token_count: int) -> bool:
        """Ensure capacity for `token_count` steps. Returns whether the buffers were reallocated."""
        if token_count * self.beam_size <= self.mask.shape[3]:
            return False
        # Attention reads every slot. A GPU grows in larger steps, since each one needs a new CUDA graph.
        capacity = round_up_size(max(32, token_count), 2) if self.mask.is_cuda else -(-token_count // 8) * 8
        added = capacity * self.beam_size - self.mask.shape[3]
        for index, layer in enumerate(self.layers):
            self.layers[index] = F.pad(layer, (0, 0, 0, added))
        self.mask = F.pad(self.mask, (0, added), value=-torch.inf)
        return True

    def begin_step(self) -> None:
        self.mask.scatter_(3, self.slots.view(1, 1, -1, 1).expand(len(self.mask), -1, -1, -1), 0)

    def attend(self, layer_index: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        """Store this step's `keys_values`, (rows, 2, heads, width), and attend to each row's ancestors."""
        layer = self.layers[layer_index]
        layer.index_copy_(3, self.slots, keys_values.unflatten(0, (-1, self.beam_size)).permute(2, 0, 3, 1, 4))
        return _attend_by_utterance(queries, layer, self.mask)

    def end_step(self) -> None:
        self.slots += self.beam_size

    def select_rows(self, rows: Tensor, utterances: Tensor | None) -> None:
        """Continue from the hypotheses `rows`. Unless `utterances` drops some, no buffer is reallocated."""
        mask = self.mask.flatten(0, 2).index_select(0, rows).unflatten(0, (-1, 1, self.beam_size))
        if utterances is None:
            self.mask.copy_(mask)
            return
        self.mask = mask
        for index, layer in enumerate(self.layers):
            self.layers[index] = layer.index_select(1, utterances)
