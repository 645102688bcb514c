"""The `model` keys that autoregressive kinds share: fused encoders, and the tuning of a pretrained text model."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from panurge_models.pretrained.references import TEXT_MODEL_ROLE, PartReference, get_fused_role, strip_directory
from panurge_models.settings import (
    Fraction,
    LayerChoice,
    ModelSettings,
    Name,
    PositiveCount,
    PositiveFloat,
    SettingError,
    Settings,
)

Tuning = Literal["frozen", "lora", "whole"]
_LORA_KEYS = ("lora.rank", "lora.alpha", "lora.dropout")
_DEFAULT_LEARNING_RATE = 2e-4
# A text model whose weights all train gets this fraction of train.learning_rate.
_FULL_TUNING_RATE_FACTOR = 0.1


class FusedEncoder(Settings):
    encoder: Name
    """A Hub id, a directory, or `log-mel`."""
    encoder_revision: str | None = None
    """The Hub branch, tag or commit of this encoder. Default: main."""
    encoder_layer: LayerChoice = "last"
    """The layer whose output is used. A list, or `all`, gives a learned mix."""


class LoraSettings(Settings):
    rank: Annotated[PositiveCount, Field(le=1024)] = 16
    """The rank of the update that LoRA adds to each linear layer."""
    alpha: PositiveFloat = 32.0
    """LoRA's update is scaled by alpha / rank."""
    dropout: Fraction = 0.05
    """The dropout rate on the input of LoRA's update."""


class WritingSettings(ModelSettings):
    ADJUSTABLE_KEYS: ClassVar[frozenset[str]] = ModelSettings.ADJUSTABLE_KEYS | {"tuning", *_LORA_KEYS}

    fuse: Annotated[list[FusedEncoder], Field(max_length=8)] = []
    """More encoders, or `log-mel`, whose states are concatenated to each frame of the first. They stay frozen."""
    tuning: Tuning = "frozen"
    lora: LoraSettings = LoraSettings()

    @property
    def parts(self) -> dict[str, PartReference]:
        fused_parts = {
            get_fused_role(index): PartReference(
                "model.fuse", fused.encoder, fused.encoder_revision, fused.encoder_layer
            )
            for index, fused in enumerate(self.fuse)
        }
        return super().parts | fused_parts

    @property
    def tunes_text_model(self) -> bool:
        return TEXT_MODEL_ROLE in self.parts and self.tuning != "frozen"

    @property
    def source_keys(self) -> set[str]:
        return super().source_keys | {"fuse"}

    def to_record(self) -> dict[str, Any]:
        fields = super().to_record()
        fields["fuse"] = [fused | {"encoder": strip_directory(fused["encoder"])} for fused in fields["fuse"]]
        return fields

    def check_can_continue_from(self, previous: WritingSettings) -> None:
        if not previous.tunes_text_model:
            return
        if self.tuning != previous.tuning:
            raise SettingError(
                "tuning", f"can only change from frozen, and the model that this starts from has {previous.tuning}"
            )
        for name in ("rank", "alpha"):
            previous_value = getattr(previous.lora, name)
            if getattr(self.lora, name) != previous_value:
                raise SettingError(
                    f"lora.{name}", f"cannot change, and the model that this starts from has {previous_value}"
                )

    @classmethod
    def get_inherited_settings(cls, other: ModelSettings) -> dict[str, Any] | None:
        """Inherit the encoder of a Sténo. No other kind can be started from."""
        if other.kind != "steno":
            return None
        return other.model_dump(include={"encoder", "encoder_revision", "encoder_layer"})

    @classmethod
    def job_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        tuning = given.get("model.tuning", cls.model_fields["tuning"].default)
        if tuning != "whole" or not given.get(f"model.{cls.TEXT_MODEL_KEY}"):
            return {}
        learning_rate = given.get("train.learning_rate", _DEFAULT_LEARNING_RATE)
        is_valid_rate = type(learning_rate) in (int, float) and learning_rate > 0  # `given` is not validated yet
        if not is_valid_rate:
            return {}
        # Rounded, so that the default gives the same trial id as the value that a user would type.
        return {"train.text_learning_rate": float(f"{learning_rate * _FULL_TUNING_RATE_FACTOR:.12g}")}

    def idle_keys(self, has_lm: bool) -> dict[str, str]:
        lora_keys = [f"model.{key}" for key in _LORA_KEYS]
        if not self.TEXT_MODEL_KEY:
            return dict.fromkeys([*lora_keys, "model.tuning"], f"a {self.kind} has no text model")
        if TEXT_MODEL_ROLE not in self.parts:
            key = f"model.{self.TEXT_MODEL_KEY}"
            return dict.fromkeys([*lora_keys, "model.tuning", f"{key}_revision"], f"there is no {key}")
        if self.tuning != "lora":
            return dict.fromkeys(lora_keys, f"model.tuning is {self.tuning}")
        return {}
