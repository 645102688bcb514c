"""Maps the states of one or several encoders to one vector for every few frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.encoders.fusion import split_fused_states
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.ops.packed_batch import PackedBatch


def _mix_layers(states: Tensor, logits: Tensor | None) -> Tensor:
    """Reduce `states`, (..., layers, width), to (..., width) with the weights softmax(`logits`)."""
    # An encoder's layers differ in scale by orders of magnitude. Autocast would upcast them to normalize them.
    with torch.autocast(states.device.type, enabled=False):
        states = F.layer_norm(states, states.shape[-1:])
    return states.squeeze(-2) if logits is None else (logits.softmax(0)[:, None] * states).sum(-2)


class FrameStack(nn.Module):
    """Mixes each encoder's layers, concatenates the encoders, and stacks consecutive frames.

    Use it as a base class and not as a child, so that ZeRO-3 gathers its weights with those of the module that reads
    the frames.

    Args:
        encoder: The main encoder, with its fused encoders.
        stack: The number of consecutive frames that form one output frame.
        replacement_width: The width of the input that replaces the main encoder's layers, if there is one.
    """

    def __init__(self, encoder: EncoderSpec, stack: int, replacement_width: int | None = None) -> None:
        super().__init__()
        self.encoder = encoder
        self.stack = stack
        has_mix = len(encoder.layers) > 1 and not replacement_width
        self.mix_logits = nn.Parameter(torch.zeros(len(encoder.layers))) if has_mix else None
        self.fused_layer_counts = [len(fused.layers) for fused in encoder.fused]
        self.fused_logits = nn.Parameter(torch.zeros(sum(self.fused_layer_counts))) if encoder.fused else None
        fused_width = sum(encoder.count_joined_frames(fused) * fused.width for fused in encoder.fused)
        self.stacked_width = ((replacement_width or encoder.width) + fused_width) * stack

    def stack_frames(self, states: PackedBatch, replacement: PackedBatch | None = None) -> PackedBatch:
        """Return (output frames, `stacked_width`). `replacement` is used in place of the main encoder's layers."""
        mixed = replacement
        if mixed is None:
            main_states = states.values[:, : len(self.encoder.layers)]
            mixed = states.with_values(_mix_layers(main_states, self.mix_logits))
        if self.fused_logits is not None:
            fused_logits = self.fused_logits.split(self.fused_layer_counts)
            fused_states = split_fused_states(self.encoder, states.values)
            fused = [
                _mix_layers(layers, logits).flatten(1)
                for layers, logits in zip(fused_states, fused_logits, strict=True)
            ]
            mixed = mixed.with_values(torch.cat([mixed.values, *fused], dim=1))
        if self.stack == 1:
            return mixed
        layout = mixed.layout.downsample(self.stack)
        return PackedBatch(mixed.gather_windows(layout, self.stack, self.stack).flatten(1), layout)

    def stacked(self, states: Tensor, frames: Tensor, replacement: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Apply `stack_frames` to padded `states`. Return (batch, output frames, `stacked_width`) and the lengths."""
        packed_states = PackedBatch.from_padded(states, frames)
        packed_replacement = None if replacement is None else PackedBatch.from_padded(replacement, frames)
        return self.stack_frames(packed_states, packed_replacement).to_padded()
