"""Small translators with random weights, and what a test needs to run them without a corpus."""

from types import SimpleNamespace

import torch

from panurge_models.translator.head import Translator
from panurge_models.translator.settings import TranslatorSettings


def build_translator(encoder, piece_count=12, **settings):
    """`encoder` is an `EncoderSpec`. A text is a `SimpleNamespace` whose `translation` is a list of pieces."""
    torch.manual_seed(0)
    vocabulary = SimpleNamespace(pieces=range(piece_count), labels={}, encode_pieces=list)
    return Translator(TranslatorSettings(kind="translator", encoder="any", **settings), encoder, vocabulary)


def make_texts(token_counts):
    return [SimpleNamespace(translation=[3 + index % 9 for index in range(count)]) for count in token_counts]
