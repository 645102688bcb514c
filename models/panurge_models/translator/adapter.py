"""The adapter between a translator's encoder and its decoder, and the base class of both translator heads."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.kinds import Texts
from panurge_models.ops.attention import plan_attention
from panurge_models.ops.convolution import PackedConv1d
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout, to_device
from panurge_models.ops.pointwise import Dropout
from panurge_models.transformer import PackedContext, compute_sinusoids
from panurge_models.translator.asr_frontend import AsrFrontend
from panurge_models.translator.layers import AdapterLayer
from panurge_models.translator.settings import TranslatorSettings
from panurge_models.translator.vocabulary import BLANK, TranslatorVocabulary, compute_ctc_outputs_per_frame
from panurge_models.writing.frames import FrameStack
from panurge_models.writing.head import WritingHead


def compute_ctc_loss(
    logits: PackedBatch, labels: Sequence[list[int]], blank: int, zero_infinity: bool = False
) -> Tensor:
    """Return the summed CTC loss of `logits`, (frames, outputs per frame, classes), for each utterance's `labels`."""
    scores, lengths = logits.with_values(logits.values.log_softmax(-1, dtype=torch.float32)).to_padded()
    targets = to_device(np.array([label for row in labels for label in row], np.int64), scores.device)
    label_counts = torch.tensor([len(row) for row in labels])
    time_major_scores = scores.flatten(1, 2).transpose(0, 1)
    output_counts = lengths * scores.shape[2]
    return F.ctc_loss(time_major_scores, targets, output_counts, label_counts, blank, "sum", zero_infinity)


class Adapter(FrameStack):
    """Maps the encoder's states, through an optional ASR `frontend`, to the memory that the decoder attends to."""

    def __init__(
        self, settings: TranslatorSettings, encoder: EncoderSpec, frontend: AsrFrontend | None, width: int, heads: int
    ) -> None:
        super().__init__(encoder, settings.adapter.stack_frames, frontend.width if frontend else None)
        layer_count = settings.adapter.layers
        self.head_width = width // heads
        self.recogniser = frontend
        self.project = nn.Linear(self.stacked_width, width)
        # On a small corpus, new layers are slow to learn local context from attention alone.
        self.neighbours = PackedConv1d(width, 5) if layer_count else None
        self.dropout = Dropout(settings.dropout)
        self.layers = nn.ModuleList(
            AdapterLayer(width, heads, settings.dropout, settings.adapter.kernel) for _ in range(layer_count)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, states: Tensor, frames: SequenceLayout) -> PackedBatch:
        recognized = self.recogniser(states, frames) if self.recogniser else None
        stacked = self.stack_frames(PackedBatch(states, frames), recognized)
        layout = stacked.layout
        hidden = self.project(stacked.values)
        if self.neighbours is not None:
            hidden = hidden + F.gelu(self.neighbours(hidden, layout))
        # A table of the positions that occur is far smaller than one row for each frame.
        sinusoids = compute_sinusoids(torch.arange(layout.max_length, device=layout.device), hidden.shape[1])
        hidden = self.dropout(hidden + sinusoids.index_select(0, layout.positions))
        if self.layers:
            context = PackedContext(plan_attention(layout, self.head_width))
            for layer in self.layers:
                hidden = layer(hidden, context, layout)
        return PackedBatch(self.norm(hidden), layout)


class SpeechAdapterHead(WritingHead):
    """The base of translators: an adapter of `width` and `heads`, with an auxiliary CTC loss on the transcripts."""

    takes_packed_states = True

    def __init__(
        self,
        settings: TranslatorSettings,
        encoder: EncoderSpec,
        vocabulary: TranslatorVocabulary,
        width: int,
        heads: int,
    ) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.ctc_weight = settings.ctc_weight
        self.frames_per_second = encoder.frames_per_second
        self.ctc_outputs_per_frame = compute_ctc_outputs_per_frame(
            self.frames_per_second, settings.adapter.stack_frames
        )
        frontend = AsrFrontend(settings, encoder, vocabulary.files) if settings.has_recognizer else None
        self.adapter = Adapter(settings, encoder, frontend, width, heads)

    def initialize_from_other_kind(self, weights: Mapping[str, Tensor]) -> None:
        if self.adapter.recogniser:
            self.adapter.recogniser.initialize_from_other_kind(weights)

    def add_ctc_layer(self, width: int) -> None:
        """Create the CTC output layer, if the vocabulary has an alphabet.

        Call this after building the decoder: the order of creation determines the initial weights of a seed.
        """
        if self.vocabulary.labels:
            class_count = len(self.vocabulary.labels) + 1  # with the blank
            self.ctc = nn.Linear(width, self.ctc_outputs_per_frame * class_count)
            self.ctc.requires_grad_(self.ctc_weight > 0)

    def add_transcript_ctc_loss(self, loss: Tensor, speech: PackedBatch, texts: Sequence[Texts]) -> Tensor:
        """Return the weighted mean of `loss` and the CTC loss of the transcripts."""
        if not self.ctc_weight:
            return loss
        logits = speech.with_values(self.ctc(speech.values).unflatten(1, (self.ctc_outputs_per_frame, -1)))
        labels = [self.vocabulary.encode_ctc_labels(text.transcript) for text in texts]
        return (1 - self.ctc_weight) * loss + self.ctc_weight * compute_ctc_loss(logits, labels, BLANK)
