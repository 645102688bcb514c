"""Teachers and the punctuation LLM. The driver pins each model to a revision, and each worker loads it."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from panurge.data.shards.checksums import compute_files_digest
from panurge.training.devices import configure_cudnn
from panurge_models.errors import InputError
from panurge_models.inference.bundle import SUBDIRECTORY_PATTERNS
from panurge_models.pretrained.hub import download_snapshot, pin_model
from panurge_models.pretrained.model_files import CONFIG_FILE, SAFETENSORS_PATTERNS, WEIGHTS_FILE
from panurge_models.text_models.loading import get_inference_dtype, load_model, load_processor

_PULLED_MODEL_SUBDIRECTORIES = ("lm", *SUBDIRECTORY_PATTERNS)
_EXTRA_FILE_PATTERNS = (
    "*.json",
    "*.txt",
    "*.model",
    "*.jinja",
    *(f"{name}/*" for name in _PULLED_MODEL_SUBDIRECTORIES),
)
_download_model = partial(download_snapshot, extra_patterns=_EXTRA_FILE_PATTERNS)


@dataclass(frozen=True)
class LabellingModel:
    """A reference to a pinned model that is valid on every node, since each node has its own Hub cache."""

    name: str
    """A Hub id or an absolute path."""
    revision: str
    """The Hub commit, or the digest of the directory's files."""

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def display_name(self) -> str:
        return Path(self.name).name if self.is_local else self.name

    def resolve_directory(self) -> Path:
        """Return the model's directory on this node, after downloading it if necessary."""
        return Path(self.name) if self.is_local else _download_model(self.name, self.revision)

    def read_config(self, file_name: str = CONFIG_FILE) -> dict[str, Any]:
        try:
            return dict(json.loads((self.resolve_directory() / file_name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{self.name} is not a model: its {file_name} is missing or invalid.") from error

    def load_with_processor(self, auto_class: str, device: torch.device) -> tuple[Any, Any]:
        """Load the model on `device` through the transformers class named `auto_class`, and load its processor."""
        configure_cudnn()
        directory = self.resolve_directory()
        model = load_model(directory, auto_class, get_inference_dtype(device)).to(device)
        return model, load_processor(directory)


def pin_labelling_model(name: str) -> LabellingModel:
    """Pin `name`, a Hub id or an absolute path, to its current revision, and check that it has safetensors."""
    pin, directory = pin_model(name, None, _compute_directory_digest, _download_model)
    weight_patterns = (*SAFETENSORS_PATTERNS, f"seed-*/{WEIGHTS_FILE}")
    if not any(path for pattern in weight_patterns for path in directory.glob(pattern)):
        raise InputError(f"{name} has no safetensors weights, and pickled weights are not loaded. Convert them first.")
    return LabellingModel(name, pin.revision)


def _compute_directory_digest(directory: Path) -> str:
    """Hash the files directly in `directory`, and those in a pulled model's subdirectories."""
    patterns = ["*", *(f"{name}/**/*" for name in _PULLED_MODEL_SUBDIRECTORIES)]
    paths = sorted(path for pattern in patterns for path in directory.glob(pattern) if path.is_file())
    return compute_files_digest({path.relative_to(directory).as_posix(): path for path in paths})
