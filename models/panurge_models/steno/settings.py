"""The `model` keys of a job whose kind is `steno`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from panurge_models.settings import (
    FRACTION_MASK_KEYS,
    TRANSCRIPTION,
    Count,
    Fraction,
    LayerChoice,
    ModelSettings,
    PositiveCount,
    Purpose,
    SettingError,
    Settings,
    check_head_count,
)
from panurge_models.steno.symbols import UNITS_FILE

MAX_UNIT_COUNT = 30_000
_DEFAULT_LEARNING_RATE = 3e-4
_ENCODER_LEARNING_RATE_FACTOR = 1 / 30


def check_kernel_is_odd(key: str, kernel_size: int) -> None:
    """Raise SettingError for `key` if `kernel_size` is even. 0 disables the convolution, and is accepted."""
    if kernel_size and kernel_size % 2 == 0:
        raise SettingError(key, "the kernel size must be odd, so that the convolution is centered on its frame")


class ReaderSettings(Settings):
    layers: PositiveCount = 6
    """The number of pre-norm Transformer blocks. A later stage may add blocks, which start as the identity."""
    heads: Count = 12
    """The number of attention heads. 0 disables attention, which suits a corpus too small to learn it from."""
    width: PositiveCount = 768
    """The hidden size of a block."""
    feed_forward: PositiveCount = 4
    """The size of a block's feed-forward layer, as a multiple of its width."""
    kernel: PositiveCount = 15
    """The kernel size, in frames, of the causal convolution before the blocks."""
    block_kernel: Count = 0
    """The kernel size, in frames, of a convolution in each block. 0 disables it. Try 7 on a small corpus."""
    text_width: PositiveCount = 512
    """The size of a unit's embedding in the output layer. Gemma's embeddings have 512."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        check_head_count(self, self.width, self.heads or 1)
        if not self.heads and not self.block_kernel:
            raise SettingError("heads", "without attention, the blocks need a model.reader.block_kernel")
        check_kernel_is_odd("block_kernel", self.block_kernel)
        return self


class StenoSettings(ModelSettings):
    TAKES_LM: ClassVar[bool] = True
    ADJUSTABLE_KEYS: ClassVar[frozenset[str]] = ModelSettings.ADJUSTABLE_KEYS | {
        "dropout",
        "input_dropout",
        "chunked_share",
        "reader.layers",
    }

    kind: Literal["steno"]
    """The kind of model."""
    encoder_layer: LayerChoice = "all"
    """The encoder layers whose outputs are mixed with learned weights. 0 is the first layer's input."""
    units: Literal["gemma", "characters", "sentencepiece"] = "gemma"
    """The output units. Gemma's word pieces need hundreds of hours of speech; try characters with less."""
    vocabulary: Annotated[PositiveCount, Field(le=MAX_UNIT_COUNT)] | None = None
    """The exact number of pieces. Default: those of the text, up to 30,000 for gemma or 1000 for sentencepiece."""
    case_and_punctuation: bool = True
    """Whether the model learns to output case and punctuation. In French, numbers are always spelled out."""
    reader: ReaderSettings = ReaderSettings()
    dropout: Fraction = 0.1
    """The dropout rate in the reader. The encoder keeps the dropout of its own config."""
    input_dropout: Fraction = 0.0
    """The dropout rate on the mix of the encoder's layers."""
    chunked_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The fraction of training utterances whose frames attend only to their own chunk and to earlier ones."""
    # Not a job key: it follows from the corpus' language, and only training reads it.
    _has_neutral_targets: bool = PrivateAttr(False)

    @property
    def has_neutral_targets(self) -> bool:
        """Whether transcripts are normalized by language-neutral rules, and not by French ones."""
        return self._has_neutral_targets

    @property
    def target_form(self) -> Literal["written", "spoken"]:
        return "written" if self.case_and_punctuation else "spoken"

    def copy_with_neutral_targets(self) -> Self:
        settings = self.model_copy()
        settings._has_neutral_targets = True
        return settings

    @property
    def purpose(self) -> Purpose:
        return TRANSCRIPTION

    @property
    def vocabulary_files(self) -> tuple[str, ...]:
        return (UNITS_FILE,)

    def check_can_continue_from(self, previous: StenoSettings) -> None:
        if self.reader.layers < previous.reader.layers:
            raise SettingError(
                "reader.layers", f"can only grow, and the model that this starts from has {previous.reader.layers}"
            )

    @classmethod
    def job_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        learning_rate = given.get("train.learning_rate", _DEFAULT_LEARNING_RATE)
        # `given` is not validated yet. With a valid placeholder, only the key that the user set is reported.
        is_number = type(learning_rate) in (int, float)
        defaults = {
            "train.learning_rate": learning_rate,
            "train.encoder_learning_rate": learning_rate * _ENCODER_LEARNING_RATE_FACTOR if is_number else 1,
            "train.freeze_encoder_updates": 2000,
            "train.tune_encoder_layers": 2,
            "train.schedule": "cosine",
            "train.label_smoothing": 0.0,
            "train.augment.time_mask": 0.0,
            "train.select_by": "wer",
            "decode.beam_size": 128 if "decode.lm" in given else 1,
        }
        if not FRACTION_MASK_KEYS & given.keys():
            defaults["train.augment.spec_augment.time_masks"] = 10
            defaults["train.augment.spec_augment.frequency_masks"] = 2
        return defaults

    def idle_keys(self, has_lm: bool) -> dict[str, str]:
        reasons = dict.fromkeys(
            ["train.label_smoothing", "decode.length_penalty"], "Sténo is trained and decoded by CTC"
        )
        if self.units == "characters":
            reasons["model.vocabulary"] = "model.units is characters"
        if not self.reader.heads:
            reasons["model.chunked_share"] = "the reader has no attention"
        if not has_lm:
            reasons["decode.beam_size"] = "Sténo decodes greedily without decode.lm"
        return reasons
