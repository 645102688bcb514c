"""Learns Sténo's output units from transcripts, and encodes a transcript in them."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from tokenizers.models import Unigram
from tokenizers.pre_tokenizers import Metaspace

from panurge_models.ctc import why_too_long
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.errors import InputError
from panurge_models.kinds import Texts
from panurge_models.steno.settings import StenoSettings
from panurge_models.steno.symbols import (
    SPACE,
    SPECIAL_SYMBOLS,
    UNITS_FILE,
    UNKNOWN,
    convert_symbol_to_text,
    is_byte_symbol,
    serialize_units,
)
from panurge_models.text.normalization import FRENCH_NORMALIZER, NEUTRAL_NORMALIZER
from panurge_models.text.sentencepiece import train_sentencepiece

# CTC needs an output for each unit, and a blank between repeats. Speech has up to about 25 characters a second.
_MIN_OUTPUTS_PER_SECOND = {"gemma": 25, "characters": 50, "sentencepiece": 50}
# SentencePiece's <unk>, <s> and </s>, which do not become units.
_SENTENCEPIECE_SPECIAL_COUNT = 3
_FALLBACK_SCORE = -1e3


def compute_outputs_per_frame(settings: StenoSettings, frames_per_second: float) -> int:
    """Return the number of CTC outputs for each frame of an encoder with `frames_per_second`."""
    return math.ceil(_MIN_OUTPUTS_PER_SECOND[settings.units] / frames_per_second)


def normalize_target(settings: StenoSettings, transcript: str) -> str:
    """Return `transcript` in the form that the model is trained to output."""
    normalizer = NEUTRAL_NORMALIZER if settings.has_neutral_targets else FRENCH_NORMALIZER
    return normalizer.normalize(transcript, settings.target_form)


def _compute_unigram_score(unit: int, symbol: str) -> float:
    """Score all pieces almost equally, so that a word takes the fewest. Frequent pieces come first, and win ties."""
    if unit <= UNKNOWN or is_byte_symbol(symbol):
        return _FALLBACK_SCORE
    return -1 - 1e-3 * math.log(unit)


def _learn_character_symbols(lines: Sequence[str]) -> list[str]:
    characters = {character for line in lines for character in line}
    return [SPACE, *sorted(characters - {" "})]


def _learn_sentencepiece_symbols(lines: Sequence[str], vocabulary_size: int | None) -> list[str]:
    model_proto = train_sentencepiece(
        lines, vocabulary_size, "transcripts", extra_piece_count=_SENTENCEPIECE_SPECIAL_COUNT
    )
    pieces = SentencePieceProcessor(model_proto=model_proto)
    return [pieces.id_to_piece(piece_id) for piece_id in range(_SENTENCEPIECE_SPECIAL_COUNT, len(pieces))]


class UnitVocabulary:
    """Sténo's vocabulary.

    Attributes:
        symbols: The symbol of each unit, as in units.json.
        texts: The text that each unit adds to a transcript, with a leading space if it starts a word.
    """

    def __init__(self, settings: StenoSettings, files: Mapping[str, bytes]) -> None:
        self.settings = settings
        self.files = files
        self.symbols: list[str] = json.loads(files[UNITS_FILE])["symbols"]
        special_count = len(SPECIAL_SYMBOLS)
        self.texts = [""] * special_count + [convert_symbol_to_text(symbol) for symbol in self.symbols[special_count:]]
        scored_symbols = [(symbol, _compute_unigram_score(unit, symbol)) for unit, symbol in enumerate(self.symbols)]
        self._tokenizer = Tokenizer(Unigram(scored_symbols, UNKNOWN, byte_fallback=True))
        self._tokenizer.pre_tokenizer = Metaspace(SPACE, prepend_scheme="always")

    @classmethod
    def learn(
        cls, settings: StenoSettings, texts: Sequence[Texts], encoder: EncoderSpec, encoder_directory: Path
    ) -> dict[str, bytes]:
        """Return the vocabulary files of the units that `settings.units` selects, learned from `texts`."""
        lines = [line for text in texts if (line := normalize_target(settings, text.transcript))]
        if not lines:
            raise InputError("The training transcripts contain no words, so no units can be learned from them.")
        if settings.units == "gemma":
            from panurge_models.steno.gemma_units import learn_gemma_units  # imports torch

            return learn_gemma_units(settings, lines, encoder, encoder_directory)
        if settings.units == "characters":
            return {UNITS_FILE: serialize_units(_learn_character_symbols(lines))}
        return {UNITS_FILE: serialize_units(_learn_sentencepiece_symbols(lines, settings.vocabulary))}

    def encode(self, transcript: str) -> list[int]:
        """Return the units of `transcript`. A word without a unit of its own is split into smaller ones."""
        return self._tokenizer.encode(normalize_target(self.settings, transcript)).ids

    def why_unusable(self, texts: Texts, frames: int, frames_per_second: float) -> str | None:
        units = self.encode(texts.transcript)
        if not units:
            return "with no words"
        if min(units) <= UNKNOWN:
            return "with a character that the inherited units lack"
        return why_too_long(units, frames * compute_outputs_per_frame(self.settings, frames_per_second))
