"""Decodes with several seeds of one configuration as one model, by averaging their token probabilities."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from panurge_models.masking import Masks
from panurge_models.model import Frames
from panurge_models.ops.packed_batch import PackedBatch
from panurge_models.settings import DecodeSettings
from panurge_models.writing.beam_search import CombinedScorer, Stepper
from panurge_models.writing.head import WritingHead


def _average_probabilities(log_probabilities: Tensor) -> Tensor:
    """Return the logarithm of the mean probability over the first dimension."""
    return log_probabilities.logsumexp(0) - math.log(len(log_probabilities))


class EnsembleEncoder(nn.Module):
    """The tuned encoders of an ensemble's members. Their states are concatenated along the layer dimension."""

    def __init__(self, encoders: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(encoders)

    def forward(self, waveforms: PackedBatch, masks: Masks) -> PackedBatch:
        member_states = [encoder(waveforms, masks) for encoder in self.members]
        return member_states[0].with_values(torch.cat([states.values for states in member_states], dim=1))


class EnsembleHead(WritingHead):
    """A head that averages the token probabilities of its members.

    Args:
        heads: The members, which must have the same vocabulary.
        shares_encoder: Whether all members read the same states. If not, each reads its own part of the layers.
    """

    def __init__(self, heads: Sequence[WritingHead], shares_encoder: bool) -> None:
        super().__init__()
        self.heads = list(heads)
        self.members = nn.ModuleList(heads)
        self.shares_encoder = shares_encoder
        first_head = heads[0]
        self.end = first_head.end
        self.frames_per_second = first_head.frames_per_second
        self.most_tokens = first_head.most_tokens
        self.most_frames = first_head.most_frames
        self.takes_packed_states = first_head.takes_packed_states
        self.pads_batches = first_head.pads_batches

    def forward(self, *_: Any, **__: Any) -> tuple[Tensor, int]:
        raise TypeError("An ensemble has no loss: it can only decode.")

    def texts(self, tokens: list[int]) -> list[str]:
        return self.heads[0].texts(tokens)

    @contextmanager
    def stepping(self, states: Tensor, frames: Frames, settings: DecodeSettings) -> Iterator[Stepper]:
        member_count = len(self.heads)
        member_states = [states] * member_count if self.shares_encoder else states.chunk(member_count, dim=-2)
        with ExitStack() as stack:
            steppers = [
                stack.enter_context(head.stepping(head_states, frames, settings))
                for head, head_states in zip(self.heads, member_states, strict=True)
            ]
            yield CombinedScorer(steppers, _average_probabilities)
