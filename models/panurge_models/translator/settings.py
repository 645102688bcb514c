"""The `model` keys of a job whose kind is `translator`."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from panurge_models.settings import (
    TRANSLATION,
    Count,
    Fraction,
    ModelSettings,
    Name,
    PositiveCount,
    Purpose,
    SettingError,
    Settings,
    check_head_count,
)
from panurge_models.steno.settings import check_kernel_is_odd
from panurge_models.steno.symbols import UNITS_FILE
from panurge_models.writing.settings import Tuning, WritingSettings

PIECES_FILE = "vocabulary.model"
ALPHABET_FILE = "alphabet.json"
# The settings of the Sténo that the translator started from.
RECOGNIZER_FILE = "recogniser.json"


class DecoderSettings(Settings):
    layers: PositiveCount = 6
    """The number of pre-norm Transformer layers."""
    heads: PositiveCount = 8
    """The number of attention heads."""
    width: PositiveCount = 512
    """The hidden size of a layer. Its feed-forward layer is four times as wide."""

    @model_validator(mode="after")
    def _check_heads_divide_width(self) -> Self:
        check_head_count(self, self.width, self.heads)
        return self


class AdapterSettings(Settings):
    layers: Count = 0
    """The number of Transformer layers between the encoder and the decoder. They have the decoder's width."""
    stack_frames: PositiveCount = 1
    """The number of encoder frames that are stacked into one position. With a text decoder, the default is 4."""
    kernel: Count = 0
    """The kernel size, in positions, of a convolution in each layer. 0 disables it. Try 7 on a small corpus."""

    @model_validator(mode="after")
    def _check_kernel(self) -> Self:
        check_kernel_is_odd("kernel", self.kernel)
        return self


class TranslatorSettings(WritingSettings):
    ADJUSTABLE_KEYS: ClassVar[frozenset[str]] = WritingSettings.ADJUSTABLE_KEYS | {
        "dropout",
        "recogniser_dropout",
        "ctc_weight",
    }
    TEXT_MODEL_KEY: ClassVar[str] = "text_decoder"

    kind: Literal["translator"]
    """The kind of model."""
    vocabulary: PositiveCount | None = None
    """The number of SentencePiece pieces to learn from the translations. Default: as many as they allow, up to 1000."""
    decoder: DecoderSettings = DecoderSettings()
    adapter: AdapterSettings = AdapterSettings()
    dropout: Fraction = 0.1
    """The dropout rate in the adapter and the decoder. Pretrained parts keep the dropout of their own config."""
    ctc_weight: Fraction = 0.0
    """The fraction of the loss that is CTC on the transcript's characters. Try 0.3 on a small corpus."""
    translation_ctc_weight: Fraction = 0.0
    """The fraction of the loss that is CTC on the translation's pieces. Try 0.3 on a small corpus."""
    from_recogniser: Literal["encoder", "states", "units"] | None = None
    """Which output of the Sténo named by `init_from` the translator reads. Default: its reader's states."""
    recogniser_dropout: Fraction = 0.1
    """The dropout rate in that Sténo. With `units`, it causes errors on the training set, like those on new speech."""
    text_decoder: Name | None = None
    """The Hub id or directory of a Marian, mBART, NLLB or T5 model, whose decoder and vocabulary are used."""
    text_decoder_revision: str | None = None
    """The Hub branch, tag or commit of the text decoder. Default: main."""
    target_language: Name | None = None
    """For a multilingual text decoder, its own code for the output language, such as en_XX or eng_Latn."""
    tuning: Tuning = "whole"
    """Which weights of the text decoder train: none, LoRA adapters, or all."""

    @model_validator(mode="after")
    def _check_loss_weights(self) -> Self:
        if self.ctc_weight + self.translation_ctc_weight >= 1:
            raise SettingError(
                "translation_ctc_weight", f"its sum with model.ctc_weight, which is {self.ctc_weight}, must be below 1"
            )
        return self

    @property
    def purpose(self) -> Purpose:
        return TRANSLATION

    @property
    def has_recognizer(self) -> bool:
        """Whether the head contains a Sténo's reader, in front of the adapter."""
        return self.from_recogniser in ("states", "units")

    @property
    def vocabulary_files(self) -> tuple[str, ...]:
        names = [ALPHABET_FILE] if self.text_decoder else [PIECES_FILE, ALPHABET_FILE]
        if self.has_recognizer:
            names += [RECOGNIZER_FILE, UNITS_FILE]
        return tuple(names)

    @property
    def can_decode_jointly(self) -> bool:
        return bool(self.translation_ctc_weight) and not self.text_decoder

    @property
    def frozen_encoder_reason(self) -> str | None:
        return "the translator reads a frozen recogniser's units" if self.from_recogniser == "units" else None

    @classmethod
    def get_inherited_settings(cls, other: ModelSettings) -> dict[str, Any] | None:
        inherited = super().get_inherited_settings(other)
        return None if inherited is None else inherited | {"from_recogniser": "states"}

    def get_inherited_files(self, other: ModelSettings, files: Mapping[str, bytes]) -> dict[str, bytes]:
        if not self.has_recognizer:
            return {}
        return {RECOGNIZER_FILE: json.dumps(other.to_record()).encode(), UNITS_FILE: files[UNITS_FILE]}

    @classmethod
    def job_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = super().job_defaults(given)
        # A text decoder was pretrained on far shorter inputs than a sequence of frames. Units are short already.
        if given.get("model.text_decoder") and given.get("model.from_recogniser") != "units":
            defaults["model.adapter.stack_frames"] = 4
        return defaults

    def idle_keys(self, has_lm: bool) -> dict[str, str]:
        reasons = super().idle_keys(has_lm)
        if self.text_decoder:
            decoder_keys = [f"model.decoder.{name}" for name in DecoderSettings.model_fields]
            reasons |= dict.fromkeys(["model.vocabulary", *decoder_keys], "model.text_decoder has its own")
            reasons["model.translation_ctc_weight"] = "it applies only to a decoder that is not pretrained"
        else:
            reasons["model.target_language"] = "there is no model.text_decoder"
        if not self.adapter.layers:
            reasons["model.adapter.kernel"] = "model.adapter.layers is 0"
        if not self.init_from:
            reasons["model.from_recogniser"] = "model.init_from names no Sténo"
        if not self.init_from or not self.has_recognizer:
            reasons["model.recogniser_dropout"] = "the translator has no recogniser"
        elif self.from_recogniser == "units":
            reason = "the translator reads only a recogniser's units"
            reasons |= dict.fromkeys(["model.fuse", "model.ctc_weight"], reason)
        return reasons
