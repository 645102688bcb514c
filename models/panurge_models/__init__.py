"""Panurge's models, in plain PyTorch. Importing this package does not import torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from panurge_models.errors import InputError
from panurge_models.text.subtitles import to_srt, to_vtt

if TYPE_CHECKING:
    from panurge_models.inference.model import PulledModel

__all__ = ["InputError", "load", "to_srt", "to_vtt"]


def load(
    folder: str | Path,
    *,
    device: str | None = None,
    trust_remote_code: bool = False,
    lm: bool | str | Path | None = None,
) -> PulledModel:
    """Load a pulled model or a published Sténo.

    Args:
        folder: The model's directory or Hub id.
        device: A device name such as "cpu" or "cuda:1". The default is a GPU if there is one.
        trust_remote_code: Accepted and unused: code in a model is never run.
        lm: The language model to decode with. None uses the model's own if it has one, True requires that one, False
            uses none, and a path selects another directory.
    """
    from panurge_models.inference.bundle import read_config, resolve_lm_directory, resolve_model_directory

    directory = resolve_model_directory(folder, with_lm=lm in (None, True))
    config = read_config(directory)
    # Importing torch takes seconds, so the directory is validated first.
    from panurge_models.inference.model import PulledModel

    return PulledModel(directory, config, device, resolve_lm_directory(directory, lm))
