"""Converts between Panurge's settings and the config.json that Sténo's model card describes."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.errors import InputError
from panurge_models.pretrained.hub import download_snapshot
from panurge_models.steno.settings import StenoSettings

# Maps keys of config.json to fields of `ReaderSettings`.
_READER_FIELD_BY_KEY = {
    "d_model": "width",
    "n_layers": "layers",
    "n_heads": "heads",
    "ff_mult": "feed_forward",
    "conv_kernel": "kernel",
    "text_dim": "text_width",
}
_LAYER_INDEX_PATTERN = re.compile(r"\blayers\.(\d+)\.")


class _TowerConfig(BaseModel):
    base_model: str
    base_revision: str | None = None
    unfrozen_tower_layers: list[int] = []


def find_tuned_layers(tensor_names: Iterable[str]) -> list[int]:
    """Return the sorted indices of the encoder layers that occur in `tensor_names`."""
    matches = map(_LAYER_INDEX_PATTERN.search, tensor_names)
    return sorted({int(match[1]) for match in matches if match})


def build_hub_config(settings: StenoSettings, encoder: EncoderSpec, tuned_tensors: Iterable[str]) -> dict[str, Any]:
    """Return the model card's keys for config.json. `tuned_tensors` names the encoder tensors that were trained."""
    return {
        "base_model": encoder.name,
        "base_revision": encoder.revision,
        "enc_dim": encoder.width,
        **{key: getattr(settings.reader, field) for key, field in _READER_FIELD_BY_KEY.items()},
        "tower_states": len(encoder.layers),
        "unfrozen_tower_layers": find_tuned_layers(tuned_tensors),
    }


def parse_hub_config(
    fields: dict[str, Any], tensor_names: Iterable[str], path: Path
) -> tuple[StenoSettings, EncoderSpec]:
    """Parse the config of a Sténo that Panurge did not export, and download its audio tower.

    Args:
        fields: The contents of its config.json.
        tensor_names: The keys of its weights.
        path: The location of config.json, for error messages.
    """
    from panurge_models.encoders.loading import describe_encoder  # imports torch

    mismatch = f"{path} does not follow Sténo's model card"
    try:
        tower = _TowerConfig.model_validate(fields)
        reader = {field: fields[key] for key, field in _READER_FIELD_BY_KEY.items()}
        settings = StenoSettings.model_validate({"kind": "steno", "encoder": tower.base_model, "reader": reader})
    except KeyError as error:
        raise InputError(f"{mismatch}: the key {error} is missing.") from error
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise InputError(f"{mismatch}: {location}: {first_error['msg']}.") from error

    directory = download_snapshot(tower.base_model, tower.base_revision)
    spec = describe_encoder(tower.base_model, directory, tower.base_model, directory.name, "all")
    declared_layers = {layer % spec.depth for layer in tower.unfrozen_tower_layers}
    if missing_layers := declared_layers - set(find_tuned_layers(tensor_names)):
        raise InputError(
            f"{path}: unfrozen_tower_layers says that layer {min(missing_layers)} was tuned, "
            "but the model's weights do not include that layer."
        )
    return settings, spec
