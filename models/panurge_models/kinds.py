"""The registry of model kinds. Importing this module does not import torch.

To add a built-in model kind, add it to `_BUILT_IN_KINDS`. Other packages register theirs as entry points.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol, get_args

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.errors import InputError
from panurge_models.plugins import KINDS_GROUP, list_entry_points
from panurge_models.settings import ModelSettings
from panurge_models.speech_llm.settings import SpeechLlmSettings
from panurge_models.steno.settings import StenoSettings
from panurge_models.translator.settings import TranslatorSettings


class Texts(Protocol):
    """The reference texts of one utterance."""

    @property
    def transcript(self) -> str: ...

    @property
    def translation(self) -> str: ...


class Vocabulary(Protocol):
    """Converts texts to training targets. It is rebuilt from its files, and from the text model if there is one."""

    def __init__(self, settings: Any, files: Mapping[str, bytes]) -> None: ...

    @classmethod
    def learn(cls, settings: Any, texts: Sequence[Texts], encoder: EncoderSpec, folder: Path) -> dict[str, bytes]:
        """Learn a vocabulary from the training `texts`, and return the contents of its files, by name.

        `folder` holds the files of `encoder`. A pulled model keeps only the files in `settings.vocabulary_files`.
        """

    def why_unusable(self, texts: Texts, frames: int, frames_per_second: float) -> str | None:
        """Return the reason to exclude an utterance with `texts` and `frames` encoder frames, or else None."""


@dataclass(frozen=True)
class Kind:
    """The classes and constants that define one value of `model.kind`."""

    settings: type[ModelSettings]
    # These two are `module:attribute` strings, so that reading the registry does not import torch.
    vocabulary: str
    head: str
    max_block_seconds: float = 30
    """The maximum duration of audio that the model decodes at once."""
    # The prefixes of the tensor names in a pulled model.
    head_prefix: str = "head."
    encoder_prefix: str = "encoder.model."


_BUILT_IN_KINDS = {
    "translator": Kind(
        settings=TranslatorSettings,
        vocabulary="panurge_models.translator.vocabulary:TranslatorVocabulary",
        head="panurge_models.translator.head:build_translator",
        max_block_seconds=120,
    ),
    "steno": Kind(
        settings=StenoSettings,
        vocabulary="panurge_models.steno.vocabulary:UnitVocabulary",
        head="panurge_models.steno.head:Steno",
        head_prefix="",
        encoder_prefix="audio_tower.",
    ),
    "speech_llm": Kind(
        settings=SpeechLlmSettings,
        vocabulary="panurge_models.speech_llm.prompt:Prompt",
        head="panurge_models.speech_llm.head:SpeechLlm",
        max_block_seconds=120,
    ),
}


class _KindRegistry(Mapping[str, Kind]):
    """Built-in and installed kinds. An installed kind is imported on lookup, since its package imports this module."""

    def __getitem__(self, name: str) -> Kind:
        if name in _BUILT_IN_KINDS:
            return _BUILT_IN_KINDS[name]
        target = list_entry_points(KINDS_GROUP)[name]
        try:
            kind = resolve_name(target)
            if get_args(kind.settings.model_fields["kind"].annotation) != (name,):
                raise TypeError(f'its settings need `kind: Literal["{name}"]`')
        except Exception as error:
            raise InputError(
                f"The installed model kind {name} ({target}) cannot be used: {error}. Fix or uninstall its package."
            ) from error
        return kind

    def __iter__(self) -> Iterator[str]:
        return iter(_BUILT_IN_KINDS | list_entry_points(KINDS_GROUP))

    def __len__(self) -> int:
        return len(list(iter(self)))


KINDS: Mapping[str, Kind] = _KindRegistry()


def parse_model_settings(model: Mapping[str, Any]) -> ModelSettings:
    """Validate the `model` section of a stored record. Keys that were added in later releases get their defaults."""
    if model["kind"] not in KINDS:
        raise InputError(f"The model kind {model['kind']} is not installed. Install the package that adds it.")
    return KINDS[model["kind"]].settings.model_validate(model)
