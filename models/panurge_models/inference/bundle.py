"""The directory of a pulled model, called a bundle. Its files are data: nothing in them is unpickled or run."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.errors import InputError
from panurge_models.kinds import KINDS, Kind, parse_model_settings
from panurge_models.pretrained.hub import download_snapshot, is_hub_id
from panurge_models.pretrained.model_files import (
    CONFIG_FILE,
    ENCODER_CODE_DIRECTORY,
    SAFETENSORS_PATTERNS,
    WEIGHTS_FILE,
    list_encoder_files,
)
from panurge_models.pretrained.references import ROLE_PATTERNS, TEXT_MODEL_ROLE, Pretrained, Role, get_fused_role
from panurge_models.records import Lineage, Record
from panurge_models.settings import GREEDY, DecodeSettings, ModelSettings
from panurge_models.steno import hub_config, lm_files
from panurge_models.text_models.files import download_text_model, list_text_model_files

logger = logging.getLogger(__name__)

RESULTS_FILE = "results.json"
MODEL_CARD_FILE = "README.md"
LINEAGE_DIRECTORY = "lineage"
HASHES_FILE = "hashes.safetensors"
SUBDIRECTORY_PATTERNS = (ENCODER_CODE_DIRECTORY, *ROLE_PATTERNS, "seed-*")


class BundleConfig(Record):
    """The config.json of a pulled model."""

    model_config = ConfigDict(extra="allow")  # a Sténo also has the fields of its published config.json

    model: dict[str, Any]
    encoder: EncoderSpec
    """If it has a Hub id, the bundle holds only its tuned weights. Otherwise the bundle holds all its weights."""
    parts: dict[Role, Pretrained] = {}
    """A part without a Hub id is in the subdirectory that is named after its role."""
    members: list[Annotated[str, Field(pattern=r"^seed-[0-9]+$")]] = []
    """The subdirectories of an ensemble. Each is a complete bundle."""
    decode: DecodeSettings
    segmentation: Literal["utterance", "sentence_like"]
    block_seconds: Annotated[float, Field(ge=1, le=120)] = 15
    """The maximum duration of a training utterance, and so the default maximum for a block of a recording."""
    lineage: Lineage = Lineage()
    output_language: str | None = None
    """The language of its output, or `und` if that is unknown. None comes from releases that assumed French speech."""

    @property
    def kind(self) -> Kind:
        return KINDS[self.model["kind"]]

    @property
    def settings(self) -> ModelSettings:
        return parse_model_settings(self.model)


def resolve_model_directory(model: str | Path, with_lm: bool) -> Path:
    """Return the local directory of `model`. A Hub id is downloaded, including its language model if `with_lm`."""
    path = Path(model).expanduser()
    if not is_hub_id(path):
        return path
    hub_id = path.as_posix()
    patterns = [f"{name}/*" for name in SUBDIRECTORY_PATTERNS]
    if with_lm:
        patterns.append(f"{lm_files.LM_DIRECTORY}/*")
    directory = download_snapshot(hub_id, None, patterns)
    # Only config.json tells which vocabulary files there are, so they need a second download, of the same commit.
    vocabulary_files = _parse_config(directory).settings.vocabulary_files
    return download_snapshot(hub_id, directory.name, [*patterns, *vocabulary_files])


def resolve_lm_directory(directory: Path, lm: bool | str | Path | None) -> Path | None:
    """Return the language model that the `lm` argument of `load` selects for the bundle in `directory`."""
    bundled_directory = directory / lm_files.LM_DIRECTORY
    if lm is None:
        return bundled_directory if bundled_directory.is_dir() else None
    if isinstance(lm, bool):
        return bundled_directory if lm else None
    return Path(lm).expanduser()


def read_config(directory: Path) -> BundleConfig:
    """Read the config.json of the bundle in `directory`, and check that the files that it implies exist."""
    config = _parse_config(directory)
    if config.members:
        _check_files_exist(directory, [f"{member}/{CONFIG_FILE}" for member in config.members])
        return config
    _check_files_exist(directory, [WEIGHTS_FILE, *config.settings.vocabulary_files])
    bundled_part_directories = [directory / role for role, part in config.parts.items() if not part.hub_id]
    for part_directory in bundled_part_directories:
        if not any(path for pattern in SAFETENSORS_PATTERNS for path in part_directory.glob(pattern)):
            raise InputError(f"{part_directory} has no {WEIGHTS_FILE}. Pull the model again.")
    return config


def _check_files_exist(directory: Path, names: list[str]) -> None:
    for name in names:
        if not (directory / name).is_file():
            raise InputError(f"{directory} has no {name}. Pull the model again.")


def _parse_config(directory: Path) -> BundleConfig:
    path = directory / CONFIG_FILE
    if not path.is_file():
        raise InputError(f"{directory} has no {CONFIG_FILE}. Give a directory that `panurge pull` wrote.")
    data = path.read_bytes()
    config = _parse_published_steno_config(directory, data) or BundleConfig.from_bytes(data, str(path))
    try:
        expected_roles = config.settings.parts.keys()
    except (KeyError, TypeError, ValidationError) as error:
        raise InputError(
            f"{path} has model settings that this version of Panurge does not know. Upgrade, or pull the model again."
        ) from error
    # A fused log-mel encoder has a role but no files, so only the text model is required.
    lacks_text_model = TEXT_MODEL_ROLE in expected_roles and TEXT_MODEL_ROLE not in config.parts
    if lacks_text_model or not config.parts.keys() <= expected_roles:
        raise InputError(
            f"{path} is damaged: it lists the parts {sorted(config.parts)}, "
            f"but its model has {sorted(expected_roles)}. Pull the model again."
        )
    return config


def _parse_published_steno_config(directory: Path, data: bytes) -> BundleConfig | None:
    """Convert the config.json of a Sténo that Panurge did not write. Return None if `data` is anything else."""
    path = directory / CONFIG_FILE
    try:
        fields = json.loads(data)
        if "base_model" not in fields or "encoder" in fields:
            return None
        settings, spec = hub_config.parse_hub_config(fields, read_tensor_names(directory), path)
        return BundleConfig(
            model=settings.to_record(), encoder=spec, decode=GREEDY, segmentation="utterance", block_seconds=30
        )
    except ValueError, TypeError:
        logger.debug("%s is not the config of a published Sténo", path, exc_info=True)
        return None


def download_part(role: str, part: Pretrained) -> Path:
    """Download `part`, which has a Hub id, and return its directory."""
    download = download_text_model if role == TEXT_MODEL_ROLE else download_snapshot
    return download(str(part.hub_id), part.revision)


def list_part_files(role: str, directory: Path, encoder: EncoderSpec) -> dict[str, Path]:
    """Return the files in `directory` of the part with `role`, by name. `encoder` is the model's main encoder."""
    for index, fused_spec in enumerate(encoder.fused):
        if role == get_fused_role(index):
            return list_encoder_files(directory, fused_spec.is_published_with_code)
    return list_text_model_files(directory)


def resolve_part_directories(directory: Path, config: BundleConfig) -> dict[str, Path]:
    """Return the directory of each part of the bundle in `directory`, by role. Parts with a Hub id are downloaded."""
    return {role: download_part(role, part) if part.hub_id else directory / role for role, part in config.parts.items()}


def read_tensor_names(directory: Path) -> list[str]:
    path = directory / WEIGHTS_FILE
    try:
        with safe_open(path, "numpy") as file:
            return list(file.keys())
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing or damaged. Pull or download the model again.") from error


def get_hashes_path(directory: Path, digest: str) -> Path:
    """Return the path, in the bundle `directory`, of the row hashes of the training set with `digest`."""
    return directory / LINEAGE_DIRECTORY / digest / HASHES_FILE


def find_lineage_files(directory: Path, lineage: Lineage) -> dict[str, Path]:
    """Return the row hash files that exist in `directory`, by digest. Inference needs none, so any may be missing."""
    paths = {digest: get_hashes_path(directory, digest) for digest in lineage.training_sets}
    return {digest: path for digest, path in paths.items() if path.is_file()}


def read_vocabulary(directory: Path, settings: ModelSettings) -> dict[str, bytes]:
    """Return the contents of the vocabulary files in `directory`, by name."""
    return {name: (directory / name).read_bytes() for name in settings.vocabulary_files}


def to_bundle_tensor_name(kind: Kind, name: str) -> str:
    """Convert a tensor's `name` in a checkpoint to its name in a pulled model."""
    if name.startswith("head."):
        return kind.head_prefix + name.removeprefix("head.")
    return kind.encoder_prefix + name.removeprefix("encoder.model.")


def to_checkpoint_tensor_name(kind: Kind, name: str) -> str:
    """Convert a tensor's `name` in a pulled model to its name in a checkpoint."""
    if name.startswith(kind.encoder_prefix):
        return "encoder.model." + name.removeprefix(kind.encoder_prefix)
    return "head." + name.removeprefix(kind.head_prefix)
