"""The names of the files in a pretrained model's directory. Importing this module does not import torch."""

from pathlib import Path

CONFIG_FILE = "config.json"
ENCODER_CONFIG_FILES = (CONFIG_FILE, "preprocessor_config.json")
WEIGHTS_FILE = "model.safetensors"
SAFETENSORS_PATTERNS = (WEIGHTS_FILE, "model-*.safetensors", "model.safetensors-*.safetensors")
# XLS-R and LeBenchmark are published in this form only. It is read with PyTorch's tensors-only loader.
PICKLE_PATTERNS = ("pytorch_model.bin", "pytorch_model-*.bin")
# Where a pulled model keeps the config and Python files that its encoder was published with. They are never run.
ENCODER_CODE_DIRECTORY = "encoder_code"


def list_weight_files(directory: Path) -> list[Path]:
    """Return the weight files in `directory`, or an empty list. Safetensors are preferred to pickles."""
    for pattern in (*SAFETENSORS_PATTERNS, *PICKLE_PATTERNS):
        if paths := sorted(directory.glob(pattern)):
            return paths
    return []


def list_code_files(directory: Path) -> list[Path]:
    """Return the config and Python files that the encoder in `directory` was published with."""
    if (directory / ENCODER_CODE_DIRECTORY).is_dir():
        directory /= ENCODER_CODE_DIRECTORY
    return [directory / CONFIG_FILE, *sorted(directory.glob("*.py"))]


def list_encoder_files(directory: Path, is_published_with_code: bool) -> dict[str, Path]:
    """Return the files of the encoder in `directory`, by name. Files that Panurge does not read are excluded."""
    paths = [directory / name for name in ENCODER_CONFIG_FILES] + list_weight_files(directory)
    if is_published_with_code:
        paths += list_code_files(directory)
    return {path.name: path for path in paths if path.is_file()}
