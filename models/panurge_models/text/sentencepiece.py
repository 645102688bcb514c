"""Trains a SentencePiece vocabulary, for any model kind."""

import io
import re
from collections.abc import Iterable

import sentencepiece

from panurge_models.errors import InputError

_DEFAULT_VOCABULARY_SIZE = 1000
_SIZE_KEY = "model.vocabulary"


def train_sentencepiece(
    lines: Iterable[str], vocabulary_size: int | None, text_description: str, extra_piece_count: int = 0
) -> bytes:
    """Train a unigram model whose first pieces are unknown, start and end, and return it serialized.

    Args:
        lines: The training texts.
        vocabulary_size: The exact number of pieces. None allows up to 1000.
        text_description: What error messages call `lines`, such as "translations".
        extra_piece_count: The number of pieces that do not count towards `vocabulary_size`.
    """
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=(vocabulary_size or _DEFAULT_VOCABULARY_SIZE) + extra_piece_count,
            hard_vocab_limit=vocabulary_size is not None,
            character_coverage=1.0,
            normalization_rule_name="identity",  # hypotheses are scored against raw references
            # A line may contain "<unk>" as text, but never a newline.
            unk_piece="<unk\n>",
            bos_piece="<bos\n>",
            eos_piece="<eos\n>",
            max_sentence_length=1 << 20,
            num_threads=1,  # the pieces depend on the thread count
            minloglevel=2,
        )
    except RuntimeError as error:
        # SentencePiece reports the valid range only in its message.
        if match := re.search(r"value <= (\d+)", str(error)):
            max_size = int(match[1]) - extra_piece_count
            message = f"The training {text_description} allow a {_SIZE_KEY} of {max_size} at most."
        elif match := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            min_size = int(match[1]) - extra_piece_count
            message = f"The training {text_description} need a {_SIZE_KEY} of {min_size} or more."
        else:
            raise
        raise InputError(message, key=_SIZE_KEY) from error
    return model.getvalue()
