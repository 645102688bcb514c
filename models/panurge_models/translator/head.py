"""The translator head whose decoder is trained from scratch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.kinds import Texts
from panurge_models.masking import Seeds
from panurge_models.model import IGNORED_TARGET, StaticLoss
from panurge_models.ops.attention import AttentionKernel, plan_attention, select_attention_kernel
from panurge_models.ops.kernels import get_compute_dtype
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout
from panurge_models.ops.pointwise import Dropout
from panurge_models.settings import DecodeSettings
from panurge_models.steno.symbols import SPACE
from panurge_models.transformer import PackedContext
from panurge_models.translator.adapter import SpeechAdapterHead, compute_ctc_loss
from panurge_models.translator.ctc_prefix_scorer import CtcPrefixScorer
from panurge_models.translator.layers import DecoderLayer
from panurge_models.translator.pretrained_decoder import TextDecoderTranslator
from panurge_models.translator.settings import TranslatorSettings
from panurge_models.translator.stepper import DecoderStepper, embed_tokens
from panurge_models.translator.vocabulary import END, START, UNKNOWN, TranslatorVocabulary
from panurge_models.writing.beam_search import CombinedScorer, Stepper


def build_translator(
    settings: TranslatorSettings, encoder: EncoderSpec, vocabulary: TranslatorVocabulary
) -> SpeechAdapterHead:
    """Build the head of a translator, with a pretrained decoder if `settings.text_decoder` names one."""
    head_class = TextDecoderTranslator if settings.text_decoder else Translator
    return head_class(settings, encoder, vocabulary)


class Translator(SpeechAdapterHead):
    """An adapter and a randomly initialized Transformer decoder over SentencePiece pieces."""

    end = END
    pads_batches = False

    def __init__(self, settings: TranslatorSettings, encoder: EncoderSpec, vocabulary: TranslatorVocabulary) -> None:
        width = settings.decoder.width
        heads = settings.decoder.heads
        super().__init__(settings, encoder, vocabulary, width, heads)
        self.head_width = width // heads
        # Tied to the output projection. It is not in a child module, so that ZeRO-3 gathers it for both uses.
        self.embedding = nn.Parameter(torch.randn(len(vocabulary.pieces), width) * width**-0.5)
        self.dropout = Dropout(settings.dropout)
        self.decoder_layers = [DecoderLayer(width, heads, settings.dropout) for _ in range(settings.decoder.layers)]
        self.layers = nn.ModuleList(self.decoder_layers)
        self.norm = nn.LayerNorm(width)
        self.add_ctc_layer(width)
        # The fraction of what remains of the loss once the transcript's CTC has taken `ctc_weight`.
        self.translation_ctc_fraction = settings.translation_ctc_weight / (1 - settings.ctc_weight)
        if self.translation_ctc_fraction:
            self.translation_ctc = nn.Linear(width, len(vocabulary.pieces))

    def forward(
        self, states: Tensor, frames: SequenceLayout, texts: Sequence[Texts], label_smoothing: float, seeds: Seeds
    ) -> tuple[Tensor, int]:
        speech = self.adapter(states, frames)
        tokens = self.tokenize(texts)
        loss = self._compute_cross_entropy(speech, tokens.to(frames.device, frames.kernels), label_smoothing)
        if fraction := self.translation_ctc_fraction:
            logits = speech.with_values(self.translation_ctc(speech.values)[:, None])
            pieces = [sentence[1:, 0].tolist() for sentence in tokens.split()]
            # No target contains UNKNOWN, so it serves as the blank. A target longer than its speech adds no loss.
            ctc_loss = compute_ctc_loss(logits, pieces, UNKNOWN, zero_infinity=True)
            loss = (1 - fraction) * loss + fraction * ctc_loss
        return self.add_transcript_ctc_loss(loss, speech, texts), tokens.layout.row_count

    def tokenize(self, texts: Sequence[Texts]) -> PackedBatch:
        """Return (tokens, 2) on the host: the decoder's input and its target at each position."""
        sentences = [self.vocabulary.encode_pieces(text.translation) for text in texts]
        inputs = [token for sentence in sentences for token in (START, *sentence)]
        targets = [token for sentence in sentences for token in (*sentence, END)]
        layout = SequenceLayout([len(sentence) + 1 for sentence in sentences])
        return PackedBatch(torch.from_numpy(np.stack([inputs, targets], axis=1)), layout)

    def compute_logits(self, speech: PackedBatch, tokens: PackedBatch) -> Tensor:
        """Return the logits that follow each of `tokens`, (tokens, vocabulary)."""
        context = PackedContext(
            plan_attention(tokens.layout, self.head_width, is_causal=True),
            speech.values.to(get_compute_dtype(speech.layout.device)),  # cast once, not in each layer
            plan_attention(tokens.layout, self.head_width, speech.layout),
        )
        hidden = self.dropout(embed_tokens(self.embedding, tokens.values, tokens.layout.positions))
        for layer in self.layers:
            hidden = layer(hidden, context)
        return F.linear(self.norm(hidden), self.embedding)

    def _compute_cross_entropy(self, speech: PackedBatch, tokens: PackedBatch, label_smoothing: float) -> Tensor:
        inputs, targets = tokens.values.unbind(1)
        logits = self.compute_logits(speech, tokens.with_values(inputs)).float()
        return F.cross_entropy(
            logits, targets, ignore_index=IGNORED_TARGET, reduction="sum", label_smoothing=label_smoothing
        )

    def get_static_loss(self, layout: SequenceLayout) -> StaticLoss | None:
        # PyTorch's CTC, an ASR frontend and the reference attention all read lengths on the host.
        is_reference = select_attention_kernel(layout, self.head_width) is AttentionKernel.REFERENCE
        if self.ctc_weight or self.translation_ctc_fraction or self.adapter.recogniser or is_reference:
            return None

        def compute_loss(states: PackedBatch, tokens: PackedBatch, label_smoothing: float) -> Tensor:
            return self._compute_cross_entropy(self.adapter(states.values, states.layout), tokens, label_smoothing)

        return StaticLoss(self.adapter.stack, self.tokenize, compute_loss)

    def texts(self, tokens: list[int]) -> list[str]:
        return [self.vocabulary.pieces.id_to_piece(token).replace(SPACE, " ") for token in tokens]

    @contextmanager
    def stepping(self, states: Tensor, frames: SequenceLayout, settings: DecodeSettings) -> Iterator[Stepper]:
        speech = self.adapter(states, frames)
        stepper: Stepper = DecoderStepper(self.embedding, self.decoder_layers, self.norm, speech, settings.beam_size)
        ctc_weight = settings.ctc_weight
        if ctc_weight and self.translation_ctc_fraction:
            logits, lengths = speech.with_values(self.translation_ctc(speech.values)).to_padded()
            prefix_scorer = CtcPrefixScorer(logits, lengths, UNKNOWN, END)

            def interpolate_scores(scores: Tensor) -> Tensor:
                return (1 - ctc_weight) * scores[0] + ctc_weight * scores[1]

            stepper = CombinedScorer([stepper, prefix_scorer], interpolate_scores)
        yield stepper
