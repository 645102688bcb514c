"""The settings that all model kinds share. This module must not import torch, so that job files validate quickly."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from panurge_models.errors import InputError
from panurge_models.pretrained.references import TEXT_MODEL_ROLE, PartDirectories, PartReference, strip_directory


def _coerce_to_int(value: Any) -> Any:
    """Convert a float without a fractional part to an int: YAML reads 12e3 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Count = Annotated[int, Field(ge=0), BeforeValidator(_coerce_to_int)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_coerce_to_int)]
PositiveFloat = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
LayerChoice = Count | Annotated[list[Count], Field(min_length=1)] | Literal["last", "all"]
# The keys of `FractionMasks`, which `train.augment.spec_augment` replaces.
FRACTION_MASK_KEYS = {f"train.augment.{name}" for name in ("time_mask", "time_mask_seconds", "frequency_mask")}
MAX_BEAM_SIZE = 1000
BeamSize = Annotated[int, Field(ge=1, le=MAX_BEAM_SIZE), BeforeValidator(_coerce_to_int)]
LmWeight = Annotated[float, Field(ge=0, le=10)]
WordBonus = Annotated[float, Field(ge=-20, le=20)]
UnknownPenalty = Annotated[float, Field(ge=0, le=100)]
NBestSize = Annotated[int, Field(ge=2, le=MAX_BEAM_SIZE), BeforeValidator(_coerce_to_int)]


@dataclass(frozen=True)
class Purpose:
    """The task of a model: the command that runs it, the text that it predicts, and its metrics."""

    command: Literal["transcribe", "translate"]
    reference: Literal["transcript", "translation"]
    metrics: tuple[str, ...]
    """The first metric is word-level, and the second is character-level."""


TRANSLATION = Purpose("translate", "translation", ("bleu", "chrf"))
TRANSCRIPTION = Purpose("transcribe", "transcript", ("wer", "cer", "cased_wer", "cased_cer"))
PURPOSES: dict[str, Purpose] = {purpose.command: purpose for purpose in (TRANSLATION, TRANSCRIPTION)}


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class SettingError(ValueError):
    """Raised by a section's validator to attribute the error to `key`, which is relative to the section."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def check_head_count(section: Settings, width: int, heads: int) -> None:
    """Raise SettingError unless `heads` divides `width`. The error names `heads` if `section` sets it."""
    if width % heads:
        key = "heads" if "heads" in section.model_fields_set else "width"
        raise SettingError(key, f"a width of {width} does not divide among {heads} heads")


class ModelSettings(Settings):
    # The keys that a later stage, or a job with `init_from`, may change.
    ADJUSTABLE_KEYS: ClassVar[frozenset[str]] = frozenset({"trust_remote_code", "init_from"})
    # The key that names the pretrained text model, if the kind can have one. The key KEY_revision pins it.
    TEXT_MODEL_KEY: ClassVar[str | None] = None
    # Whether the head decodes with `decode.lm`. Such a head decodes greedily without one.
    TAKES_LM: ClassVar[bool] = False

    kind: str
    """The kind of model."""
    encoder: Name
    """A Hub id, a directory, or `log-mel` for features with no pretraining."""
    encoder_revision: str | None = None
    """The Hub branch, tag or commit of the encoder. Default: main."""
    encoder_layer: LayerChoice = "last"
    """The layer whose output is used (0 is the first layer's input). A list, or `all`, gives a learned mix."""
    trust_remote_code: bool = False
    """Accepted and unused: Panurge never runs an encoder's own Python code."""
    init_from: Name | None = None
    """A job's name, a trial's id or a pulled model's directory. Its weights and vocabulary initialize this job's."""

    @property
    def purpose(self) -> Purpose:
        """The task that the model is trained for: `TRANSLATION` or `TRANSCRIPTION`."""
        raise NotImplementedError(f"{type(self).__name__} must define the property `purpose`.")

    @property
    def vocabulary_files(self) -> tuple[str, ...]:
        """The names of the vocabulary files that a pulled model needs."""
        return ()

    @property
    def parts(self) -> dict[str, PartReference]:
        """The pretrained parts besides the main encoder, by role."""
        key = self.TEXT_MODEL_KEY
        if not key or not getattr(self, key):
            return {}
        return {TEXT_MODEL_ROLE: PartReference(f"model.{key}", getattr(self, key), getattr(self, f"{key}_revision"))}

    @property
    def tunes_text_model(self) -> bool:
        """Whether any weights of the text model, or adapters in it, are trained."""
        return False

    @property
    def can_decode_jointly(self) -> bool:
        """Whether the model has CTC scores for `decode.ctc_weight` to combine with the decoder's."""
        return False

    @property
    def lm_unsupported_reason(self) -> str | None:
        """The reason that `decode.lm` cannot be used, or None if it can."""
        return None if self.TAKES_LM else f"a {self.kind} takes no language model"

    @property
    def frozen_encoder_reason(self) -> str | None:
        """The reason that the encoder must stay frozen, or None if it can be trained."""
        return None

    @property
    def source_keys(self) -> set[str]:
        """The keys that locate the initial weights. A trial's id hashes what they resolve to, not their values."""
        keys = {"encoder", "encoder_revision", "encoder_layer", "trust_remote_code", "init_from"}
        if self.TEXT_MODEL_KEY:
            keys |= {self.TEXT_MODEL_KEY, f"{self.TEXT_MODEL_KEY}_revision"}
        return keys

    def with_part_directories(self, directories: PartDirectories) -> Self:
        """Return settings that name the text model by its local directory, from which a head or vocabulary loads it."""
        if not self.TEXT_MODEL_KEY or TEXT_MODEL_ROLE not in self.parts:
            return self
        return self.model_copy(update={self.TEXT_MODEL_KEY: str(directories[TEXT_MODEL_ROLE])})

    def to_record(self) -> dict[str, Any]:
        """Return the fields for a store or a pulled model, without local paths, `init_from` or `trust_remote_code`."""
        fields = self.model_dump(mode="json", exclude={"init_from", "trust_remote_code"})
        for key in ("encoder", self.TEXT_MODEL_KEY):
            if key and fields[key]:
                fields[key] = strip_directory(fields[key])
        return fields

    def check_can_continue_from(self, previous: Any) -> None:
        """Raise SettingError if training cannot continue from a model of this kind with the settings `previous`."""

    @classmethod
    def get_inherited_settings(cls, other: ModelSettings) -> dict[str, Any] | None:
        """Return the values to inherit from `other`, a trained model of another kind, or None if it is unusable."""
        return None

    def get_inherited_files(self, other: ModelSettings, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Return the vocabulary files to inherit from `other`, a trained model of another kind that has `files`."""
        return {}

    @classmethod
    def job_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return this kind's defaults for keys of other sections. `given` has the job's values. Keys are dotted."""
        return {}

    def idle_keys(self, has_lm: bool) -> dict[str, str]:
        """Return the dotted job keys that have no effect on this model, with the reason for each.

        `has_lm` is whether the job sets `decode.lm`.
        """
        return {}


class DecodeSettings(Settings):
    beam_size: BeamSize = 5
    """Hypotheses kept for each utterance. 1 is greedy."""
    length_penalty: Annotated[float, Field(ge=0, le=5)] = 1.0
    """A hypothesis' log-probability is divided by its length to this power."""
    ctc_weight: Fraction = 0.0
    """The weight in a score of the CTC head that `model.translation_ctc_weight` trains. The decoder has the rest."""
    lm: Name | None = None
    """A directory from `panurge lm build`. Scores are reported with and without it, and `pull` includes it."""
    alpha: LmWeight | None = None
    """The weight of the language model. Default: that of its lm_config.json, as for the next two."""
    beta: WordBonus | None = None
    """A bonus for each word."""
    unknown_penalty: UnknownPenalty | None = None
    """The penalty for a word outside the language model's vocabulary, as a base-10 logarithm."""
    llm_weight: LmWeight | None = None
    """The weight of the rescoring LLM, if `panurge lm tune --llm` added one to decode.lm. 0 disables rescoring."""
    llm_bonus: WordBonus | None = None
    """A bonus for each word, in rescoring."""
    n_best: NBestSize | None = None
    """The number of hypotheses that the LLM rescores."""

    def with_beam_size(self, beam_size: int | None) -> Self:
        """Return a validated copy with `beam_size`. None keeps the current value."""
        overrides = {} if beam_size is None else {"beam_size": beam_size}
        try:
            return self.model_validate(self.model_dump() | overrides)
        except ValidationError as error:
            raise InputError(f"beam_size is {beam_size}, but must be an integer from 1 to {MAX_BEAM_SIZE}.") from error


GREEDY = DecodeSettings(beam_size=1)
