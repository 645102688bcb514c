"""Reads and writes a language model's directory, in the layout of Sténo's model card."""

import codecs
import hashlib
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel, Field, ValidationError

from panurge_models.errors import InputError
from panurge_models.pretrained.model_files import list_weight_files
from panurge_models.pretrained.references import Pretrained
from panurge_models.records import FORMAT_VERSION
from panurge_models.settings import BeamSize, DecodeSettings, LmWeight, NBestSize, UnknownPenalty, WordBonus
from panurge_models.text.normalization import FRENCH_NORMALIZER, Normalizer, get_normalizer_by_version
from panurge_models.text_models.files import download_text_model, list_text_model_files

# The subdirectory of a pulled model that holds its language model.
LM_DIRECTORY = "lm"
BINARY_FILE = "fr_4gram.bin"
UNIGRAMS_FILE = "unigrams.txt"
CONFIG_FILE = "lm_config.json"
# The version of its text normalization. It exists only if French rules would have produced other words.
NORMALIZATION_FILE = "normalization.txt"
# The Hub id and commit of the rescoring LLM. If it has no Hub id, its files are in the subdirectory below.
LLM_FILE = "llm.json"
LLM_DIRECTORY = "llm"

# The fields that `LmConfig` shares with `DecodeSettings`.
NGRAM_WEIGHT_KEYS = ("alpha", "beta", "unknown_penalty")
RESCORING_KEYS = ("llm_weight", "llm_bonus", "n_best")


class LmConfig(BaseModel):
    """The contents of lm_config.json. Defaults are the model card's, except `unknown_penalty`, from pyctcdecode."""

    format_version: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)
    alpha: LmWeight = 0.4
    beta: WordBonus = 2.0
    unknown_penalty: UnknownPenalty = 10.0
    beam: BeamSize = 128
    llm_weight: LmWeight | None = None
    llm_bonus: WordBonus | None = None
    n_best: NBestSize | None = None
    held_out: list[str] | None = None
    """The digest of each split that was removed from its training text. None if Panurge did not build it."""

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    def is_held_out(self, texts: Iterable[str]) -> bool | None:
        """Return whether the split of `texts` was removed from the training text, or None if that is unknown."""
        return None if self.held_out is None else compute_texts_digest(texts) in self.held_out

    def fill_unset_weights(self, settings: DecodeSettings) -> DecodeSettings:
        """Return a copy of `settings` in which each unset weight has this config's value."""
        unset_keys = [key for key in (*NGRAM_WEIGHT_KEYS, *RESCORING_KEYS) if getattr(settings, key) is None]
        return settings.model_copy(update={key: getattr(self, key) for key in unset_keys})


def compute_texts_digest(texts: Iterable[str]) -> str:
    """Return a digest of `texts` that does not depend on their order."""
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:16]


def get_ngram_files(directory: Path) -> dict[str, Path]:
    """Return the paths of the KenLM binary and of the word list in `directory`, by their names in a store."""
    binaries = sorted(directory.glob("*.bin"))
    if len(binaries) != 1 or not (directory / UNIGRAMS_FILE).is_file():
        raise InputError(
            f"{directory} is not a language model: it must contain one .bin file and {UNIGRAMS_FILE}. "
            "Create one with `panurge lm build`."
        )
    return {BINARY_FILE: binaries[0], UNIGRAMS_FILE: directory / UNIGRAMS_FILE}


def list_stored_files(directory: Path) -> dict[str, Path]:
    """Return the model's files by their names in a store, except lm_config.json, whose weights a job may override."""
    files = get_ngram_files(directory)
    if (directory / NORMALIZATION_FILE).exists():
        files[NORMALIZATION_FILE] = directory / NORMALIZATION_FILE
    llm = read_llm_reference(directory)
    if llm is None:
        return files
    files[LLM_FILE] = directory / LLM_FILE
    if not llm.hub_id:
        for name, path in list_text_model_files(resolve_llm_directory(directory)).items():
            files[f"{LLM_DIRECTORY}/{name}"] = path
    return files


def read_normalizer(directory: Path) -> Normalizer:
    """Return the text normalization that the model in `directory` was built with."""
    path = directory / NORMALIZATION_FILE
    if not path.exists():
        return FRENCH_NORMALIZER
    return get_normalizer_by_version(path.read_text("utf-8-sig").strip())


def read_llm_reference(directory: Path) -> Pretrained | None:
    """Return the reference to the rescoring LLM of the model in `directory`, if it has one."""
    path = directory / LLM_FILE
    return _read_json(path, Pretrained) if path.exists() else None


def write_llm(directory: Path, llm: Pretrained, source: Path) -> None:
    """Record `llm` as the rescoring LLM in `directory`. If it has no Hub id, copy its files from `source`."""
    from panurge_models.pretrained.weight_files import copy_as_safetensors  # imports torch

    if not llm.hub_id and not (directory / LLM_DIRECTORY).exists():
        # Copy and then rename, so that an interrupted copy is never taken for a complete one.
        with TemporaryDirectory(dir=directory) as staging_directory:
            staged_path = Path(staging_directory, LLM_DIRECTORY)
            copy_as_safetensors(list_text_model_files(source), staged_path, is_text_model=True)
            staged_path.rename(directory / LLM_DIRECTORY)
    (directory / LLM_FILE).write_text(llm.model_dump_json(indent=1), encoding="utf-8")


def resolve_llm_directory(directory: Path) -> Path:
    """Return the directory of the rescoring LLM of the model in `directory`. This may download it."""
    llm = read_llm_reference(directory)
    if llm and llm.hub_id:
        return download_text_model(llm.hub_id, llm.revision)
    llm_directory = directory / LLM_DIRECTORY
    weight_paths = list_weight_files(llm_directory)
    if not weight_paths or weight_paths[0].suffix != ".safetensors":
        raise InputError(f"{llm_directory} has no model.safetensors. Run `panurge lm tune --llm` again.")
    return llm_directory


def read_lm_config(directory: Path) -> LmConfig:
    """Validate the model in `directory` and return its config. The rescoring fields are None if it has no LLM."""
    get_ngram_files(directory)  # raises if a file is missing
    config = _read_json(directory / CONFIG_FILE, LmConfig)
    if read_llm_reference(directory) is None:
        return config.model_copy(update=dict.fromkeys(RESCORING_KEYS))
    for key in RESCORING_KEYS:
        if getattr(config, key) is None:
            raise InputError(
                f"{directory / CONFIG_FILE} has no {key}, which {LLM_FILE} needs. Run `panurge lm tune --llm` again."
            )
    return config


def _read_json[Schema: BaseModel](path: Path, schema: type[Schema]) -> Schema:
    try:
        return schema.model_validate_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except OSError as error:
        raise InputError(f"Failed to read {path}: {error.strerror}.") from error
    except ValidationError as error:
        first_error = error.errors()[0]
        description = ": ".join([*map(str, first_error["loc"]), first_error["msg"]])
        raise InputError(f"{path}: {description}.") from error


def is_decoder_installed() -> bool:
    return bool(find_spec("kenlm") and find_spec("pyctcdecode"))


def check_decoder_installed(advice: str = "") -> None:
    """Raise InputError unless KenLM and pyctcdecode are installed. `advice` is appended to the message."""
    if not is_decoder_installed():
        raise InputError(
            "Decoding with a language model needs KenLM and Panurge's extra `lm`. In a checkout, run "
            f"`scripts/setup lm`. Otherwise install the extra, and run `panurge lm setup --decoder-only`.{advice}"
        )
