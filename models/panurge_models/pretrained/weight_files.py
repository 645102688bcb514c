"""Reads a pretrained model's tensors directly from its weight files.

`from_pretrained` is not used: it can leave weights at their initial values, or reinitialize them, without raising.
"""

import pickle
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from panurge_models.errors import InputError
from panurge_models.pretrained.model_files import CONFIG_FILE, WEIGHTS_FILE, list_weight_files


def read_tensors(files: Sequence[Path], prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors in `files` whose names start with `prefix`, under their names without it.

    Safetensors are memory-mapped, and read when they are used. Pickles go through PyTorch's weights-only loader.
    """
    tensors: dict[str, Tensor] = {}
    for path in files:
        try:
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
                    tensors |= {name: file.get_tensor(name) for name in names}
            else:
                tensors |= torch.load(path, map_location="cpu", weights_only=True)
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise InputError(f"{path} is damaged, or holds more than tensors. Download it again.") from error
    return select_by_prefix(tensors, prefix)


def select_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the `tensors` whose names start with `prefix`, under their names without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def read_encoder_tensors(directory: Path, marker: str) -> dict[str, Tensor]:
    """Return the encoder's tensors from the checkpoint in `directory`, which may be that of a larger model.

    `marker` is the start of one tensor name of the bare encoder. The shortest text before it is the encoder's prefix.
    """
    tensors = read_tensors(list_weight_files(directory))
    prefixes = [name[: name.index(marker)] for name in tensors if marker in name]
    return select_by_prefix(tensors, min(prefixes, key=len, default=""))


def copy_as_safetensors(files: Mapping[str, Path], output_directory: Path, is_text_model: bool = False) -> None:
    """Copy a pretrained model's `files` into a new `output_directory`, converting pickled weights to safetensors.

    If `is_text_model`, a tied tensor is stored once, because transformers ties it again when it loads the model.
    NLLB's embedding has four names.
    """
    output_directory.mkdir()
    for name, path in files.items():
        if not name.startswith("pytorch_model"):
            shutil.copyfile(path, output_directory / name)
    pickle_paths = [path for name, path in files.items() if name.endswith(".bin")]
    if not pickle_paths:
        return
    tensors = read_tensors(pickle_paths)
    if is_text_model:
        tensors = _drop_tied_duplicates(tensors)
    weights_path = output_directory / WEIGHTS_FILE
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, weights_path, {"format": "pt"})
    # safetensors creates its file readable by the owner only.
    shutil.copymode(output_directory / CONFIG_FILE, weights_path)


def _drop_tied_duplicates(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Keep only the first name of each tensor that has several."""
    first_names: dict[object, str] = {}
    for name, tensor in tensors.items():
        first_names.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), name)
    return {name: tensors[name] for name in first_names.values()}
