"""The translator head that uses a pretrained translation model's decoder. The adapter replaces its text encoder."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.kinds import Texts
from panurge_models.masking import Seeds
from panurge_models.ops.packed_batch import SequenceLayout, make_valid_frame_mask, to_device
from panurge_models.settings import DecodeSettings
from panurge_models.text_models.loading import SEQ2SEQ_LM, load_model
from panurge_models.text_models.stepper import TextModelStepper
from panurge_models.text_models.tuning import compute_summed_loss, tuned
from panurge_models.translator.adapter import SpeechAdapterHead
from panurge_models.translator.settings import TranslatorSettings
from panurge_models.translator.vocabulary import TranslatorVocabulary
from panurge_models.writing.beam_search import Stepper


def _build_model_inputs(speech: Tensor, speech_mask: Tensor, input_tokens: Tensor) -> dict[str, Any]:
    """Return the keyword arguments that make an encoder-decoder skip its encoder and attend to `speech`."""
    return {"encoder_outputs": (speech,), "attention_mask": speech_mask, "decoder_input_ids": input_tokens}


class TextDecoderTranslator(SpeechAdapterHead):
    """An adapter and the decoder of `settings.text_decoder`."""

    def __init__(self, settings: TranslatorSettings, encoder: EncoderSpec, vocabulary: TranslatorVocabulary) -> None:
        model = load_model(Path(str(settings.text_decoder)), SEQ2SEQ_LM)
        width = model.config.hidden_size
        # The adapter's head count must divide the width, and T5's does not have to.
        heads = math.gcd(width, model.config.num_attention_heads)
        super().__init__(settings, encoder, vocabulary, width, heads)
        self.end = vocabulary.end_token
        self.most_tokens = vocabulary.max_tokens
        self.suppressed_tokens = vocabulary.tokens.list_suppressed_tokens(self.end, len(model.lm_head.weight))
        model.set_encoder(nn.Identity())
        self.text_model = tuned(model, settings)
        self.add_ctc_layer(width)

    def forward(
        self, states: Tensor, frames: SequenceLayout, texts: Sequence[Texts], label_smoothing: float, seeds: Seeds
    ) -> tuple[Tensor, int]:
        speech = self.adapter(states, frames)
        padded_speech, lengths = speech.to_padded()
        start_tokens = self.vocabulary.start_tokens
        sentences = [self.vocabulary.tokens.encode(text.translation) for text in texts]
        input_rows = [torch.tensor([*start_tokens, *sentence]) for sentence in sentences]
        input_tokens = pad_sequence(input_rows, batch_first=True)
        speech_mask = make_valid_frame_mask(lengths, padded_speech)
        inputs = _build_model_inputs(padded_speech, speech_mask, to_device(input_tokens, padded_speech.device))
        targets = [(len(start_tokens) - 1, [*sentence, self.end]) for sentence in sentences]
        loss, token_count = compute_summed_loss(
            self.text_model, self.text_model.lm_head, inputs, input_tokens.shape[1], targets, label_smoothing
        )
        return self.add_transcript_ctc_loss(loss, speech, texts), token_count

    def texts(self, tokens: list[int]) -> list[str]:
        return self.vocabulary.tokens.texts(tokens)

    @contextmanager
    def stepping(self, states: Tensor, frames: SequenceLayout, settings: DecodeSettings) -> Iterator[Stepper]:
        speech, lengths = self.adapter(states, frames).to_padded()
        yield _TextDecoderStepper(self, speech, lengths)


class _TextDecoderStepper(TextModelStepper):
    def __init__(self, head: TextDecoderTranslator, speech: Tensor, lengths: Tensor) -> None:
        super().__init__(head.text_model, head.suppressed_tokens, speech.device)
        self.speech = speech
        self.speech_mask = make_valid_frame_mask(lengths, speech)
        self.start_tokens = to_device(torch.tensor([head.vocabulary.start_tokens] * len(speech)), speech.device)

    def prepare_inputs(self, last_tokens: Tensor | None) -> dict[str, Any]:
        input_tokens = self.start_tokens if last_tokens is None else last_tokens[:, None]
        return _build_model_inputs(self.speech, self.speech_mask, input_tokens)

    def select_rows(self, rows: Tensor) -> None:
        self.speech = self.speech[rows]
        self.speech_mask = self.speech_mask[rows]
