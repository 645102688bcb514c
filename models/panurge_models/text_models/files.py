"""Lists and downloads the files of a model that transformers loads by itself."""

from pathlib import Path

from panurge_models.errors import InputError
from panurge_models.pretrained.hub import download_snapshot
from panurge_models.pretrained.model_files import list_weight_files

_AUXILIARY_FILES = (
    # Configurations
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    # Tokenizers
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
    "chat_template.jinja",
    "vocab.json",
    "vocab.txt",
    "target_vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    # Indexes of sharded weights
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
)


def download_text_model(hub_id: str, revision: str | None) -> Path:
    """Download the model `hub_id` unless it is cached. Return its directory, whose name is the commit."""
    return download_snapshot(hub_id, revision, _AUXILIARY_FILES)


def reject_peft_adapter(directory: Path) -> None:
    """Raise InputError if `directory` holds a peft adapter.

    transformers would apply the adapter on this machine. Workers are not sent it, so they would load another model.
    """
    if (directory / "adapter_config.json").exists():
        raise InputError(
            f"{directory} holds a peft adapter. Merge it with merge_and_unload(), and save the result in a new "
            "directory."
        )


def list_text_model_files(directory: Path) -> dict[str, Path]:
    """Return the files in `directory` that loading the model reads, by name. Any other file is left out."""
    reject_peft_adapter(directory)
    weight_paths = list_weight_files(directory)
    if not (directory / "config.json").is_file() or not weight_paths:
        raise InputError(f"{directory} needs a config.json, and weights as model.safetensors or pytorch_model.bin.")
    paths = [*(directory / name for name in _AUXILIARY_FILES), *weight_paths]
    return {path.name: path for path in paths if path.is_file()}
