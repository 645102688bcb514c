"""A translator's vocabulary: SentencePiece pieces or a text decoder's tokens, and the characters of its CTC loss."""

import json
import math
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

import sentencepiece

from panurge_models.ctc import why_too_long
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.errors import InputError
from panurge_models.kinds import Texts
from panurge_models.text.sentencepiece import train_sentencepiece
from panurge_models.text.typography import build_fallback_table
from panurge_models.text_models.loading import get_context_length
from panurge_models.text_models.tokenizer import TextTokenizer
from panurge_models.translator.settings import ALPHABET_FILE, PIECES_FILE, TranslatorSettings

# SentencePiece's special pieces.
UNKNOWN = 0
START = 1
END = 2
# The blank among the CTC labels of transcripts.
BLANK = 0
_TEXT_DECODER_TYPES = ("marian", "mbart", "m2m_100", "t5", "mt5", "bart")  # NLLB's type is m2m_100
# CTC needs an output for each character, and a blank between repeats. Speech has up to about 25 characters a second.
_MIN_CTC_OUTPUTS_PER_SECOND = 50


def compute_ctc_outputs_per_frame(frames_per_second: float, stack_frames: int) -> int:
    """Return the number of CTC outputs for each adapter position, which stacks `stack_frames` encoder frames."""
    return math.ceil(_MIN_CTC_OUTPUTS_PER_SECOND * stack_frames / frames_per_second)


def _normalize_transcript(transcript: str) -> str:
    """Return `transcript` in lower case, without punctuation."""
    characters = (" " if unicodedata.category(character)[0] == "P" else character for character in transcript.lower())
    return " ".join("".join(characters).split())


def _load_decoder_tokenizer(directory: Path, target_language: str | None) -> TextTokenizer:
    """Load and validate the tokenizer of the text decoder in `directory`, and set its `target_language`."""
    tokenizer = TextTokenizer(directory)
    if tokenizer.config.model_type not in _TEXT_DECODER_TYPES:
        raise InputError(
            f"model.text_decoder: {tokenizer.name} has the model type {tokenizer.config.model_type}, but the supported "
            f"types are {', '.join(_TEXT_DECODER_TYPES)}. For a causal LLM, set model.kind to speech_llm.",
            key="model.text_decoder",
        )
    if target_language and not tokenizer.is_multilingual:
        raise InputError(
            f"model.target_language has no effect, since the decoder of {tokenizer.name} takes no language token. "
            "Remove it.",
            key="model.target_language",
        )
    if tokenizer.is_multilingual and not target_language:
        raise InputError(
            f"model.text_decoder: {tokenizer.name} is multilingual. Set model.target_language.",
            key="model.text_decoder",
        )
    if target_language:
        tokenizer.set_language("tgt_lang", target_language)
    return tokenizer


class TranslatorVocabulary:
    """Encodes translations for the decoder, and transcripts for the CTC loss.

    Attributes:
        pieces: The SentencePiece model, if the decoder is trained from scratch.
        tokens: The tokenizer of the text decoder, if there is one. It comes with `start_tokens`, `end_token` and
            `max_tokens`.
        labels: The CTC label of each character. It is empty if the model was never trained with that loss.
    """

    def __init__(self, settings: TranslatorSettings, files: Mapping[str, bytes]) -> None:
        self.settings = settings
        self.files = files
        if settings.text_decoder:
            self.tokens = _load_decoder_tokenizer(Path(settings.text_decoder), settings.target_language)
            self.start_tokens, self.end_token = self.tokens.get_target_delimiters()
            self.max_tokens = get_context_length(self.tokens.config) - len(self.start_tokens)
        else:
            self.pieces = sentencepiece.SentencePieceProcessor(model_proto=files[PIECES_FILE])
            self._fallback_table = build_fallback_table(lambda mark: UNKNOWN in self.pieces.encode(mark))
        alphabet = json.loads(files[ALPHABET_FILE])
        self.labels = {character: label for label, character in enumerate(alphabet, start=BLANK + 1)}
        if settings.ctc_weight and not self.labels:
            raise InputError(
                f"model.ctc_weight is {settings.ctc_weight}, which needs transcripts in the training set and, with "
                "model.init_from, a model that was trained with CTC. Set it to 0.",
                key="model.ctc_weight",
            )

    @classmethod
    def learn(
        cls, settings: TranslatorSettings, texts: Sequence[Texts], encoder: EncoderSpec, encoder_directory: Path
    ) -> dict[str, bytes]:
        """Return the vocabulary files for `texts`: the CTC alphabet and, without a text decoder, the pieces."""
        characters: set[str] = set()
        if settings.ctc_weight:
            for text in texts:
                characters.update(_normalize_transcript(text.transcript))
        files = {ALPHABET_FILE: json.dumps(sorted(characters)).encode()}
        if settings.text_decoder:
            TextTokenizer(Path(settings.text_decoder)).check_language_prefix()
        else:
            files[PIECES_FILE] = train_sentencepiece(
                (text.translation for text in texts), settings.vocabulary, "translations"
            )
        return files

    def encode_pieces(self, translation: str) -> list[int]:
        """Return the pieces of `translation`, with ASCII in place of the typographic marks that they lack."""
        return self.pieces.encode(translation.translate(self._fallback_table))

    def encode_ctc_labels(self, transcript: str) -> list[int]:
        """Return the CTC labels of `transcript`, without the characters that the alphabet lacks."""
        return [self.labels[character] for character in _normalize_transcript(transcript) if character in self.labels]

    def why_unusable(self, texts: Texts, frames: int, frames_per_second: float) -> str | None:
        reason = self._find_translation_problem(texts.translation)
        if reason or not self.settings.ctc_weight:
            return reason
        labels = self.encode_ctc_labels(texts.transcript)
        if not labels:
            return "with no transcript for CTC"
        stack_frames = self.settings.adapter.stack_frames
        position_count = math.ceil(frames / stack_frames)
        return why_too_long(labels, position_count * compute_ctc_outputs_per_frame(frames_per_second, stack_frames))

    def _find_translation_problem(self, translation: str) -> str | None:
        if not self.settings.text_decoder:
            has_unknown = UNKNOWN in self.encode_pieces(translation)
            return "with a character that the inherited vocabulary lacks" if has_unknown else None
        tokens = self.tokens.encode(translation)
        if reason := self.tokens.find_unusable_reason(tokens):
            return reason
        return "too long for the text decoder" if len(tokens) >= self.max_tokens else None
