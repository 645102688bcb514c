"""Describes a pretrained encoder from its config files, and loads it with its weights."""

import json
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from panurge_models.encoders.base import Encoder
from panurge_models.encoders.spec import ENCODER_REGISTRY, LOG_MEL, EncoderSpec
from panurge_models.errors import InputError
from panurge_models.pretrained.model_files import ENCODER_CONFIG_FILES, list_weight_files
from panurge_models.pretrained.references import PartDirectories, get_fused_role
from panurge_models.pretrained.weight_files import read_encoder_tensors
from panurge_models.settings import LayerChoice


def get_encoder_class(name: str, config: dict[str, Any]) -> type[Encoder]:
    """Import the class that is registered for the `model_type` of `config`. `name` is for the error message."""
    model_type = config.get("model_type")
    if model_type not in ENCODER_REGISTRY:
        supported_types = ", ".join(registered for registered in ENCODER_REGISTRY if registered != LOG_MEL)
        raise InputError(f"{name} is a model of type {model_type}. The supported encoder types are {supported_types}.")
    return resolve_name(ENCODER_REGISTRY[config["model_type"]])


def needs_padded_batches(spec: EncoderSpec) -> bool:
    """Return whether the encoder `spec`, or one fused with it, pads a batch to its longest utterance."""
    return any(get_encoder_class(encoder.name, encoder.config).PADS_BATCHES for encoder in (spec, *spec.fused))


def describe_encoder(
    name: str, directory: Path, hub_id: str | None, revision: str, layer_choice: LayerChoice
) -> EncoderSpec:
    """Build the spec of the encoder in `directory`, without reading its weights.

    Args:
        name: The name to record, or `log-mel`, which has no files.
        directory: Holds config.json and the weights.
        hub_id: The Hub repository, or None for a local model.
        revision: The Hub commit, or the digest of a local model's files.
        layer_choice: The value of `model.encoder_layer`.
    """
    if name == LOG_MEL:
        config = {"model_type": LOG_MEL}
        preprocessor = {}
    else:
        config, preprocessor = (_read_json_object(directory / file_name) for file_name in ENCODER_CONFIG_FILES)
        if not config or not list_weight_files(directory):
            raise InputError(f"{name} needs a config.json, and weights as model.safetensors or pytorch_model.bin.")
    try:
        geometry = get_encoder_class(name, config).geometry(config)
    except KeyError as error:
        raise InputError(f"The config.json of {name} has no key {error}.") from error
    layers = _resolve_layers(layer_choice, geometry.depth)
    if layers[-1] > geometry.depth:
        raise InputError(
            f"{name} has no layer {layers[-1]}: model.encoder_layer goes from 0 to {geometry.depth}.",
            key="model.encoder_layer",
        )
    return EncoderSpec(
        **geometry.model_dump(),
        name=name,
        hub_id=hub_id,
        revision=revision,
        config={key: value for key, value in config.items() if key != "_name_or_path"},
        # Whisper's mel filters take 170 kB, which would go into every record.
        preprocessor={key: value for key, value in preprocessor.items() if key != "mel_filters"},
        layers=layers,
    )


def _resolve_layers(layer_choice: LayerChoice, depth: int) -> list[int]:
    """Return the chosen layer indices in ascending order."""
    if isinstance(layer_choice, int):
        return [layer_choice]
    if isinstance(layer_choice, list):
        return sorted(set(layer_choice))
    return [depth] if layer_choice == "last" else list(range(depth + 1))


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file does not exist."""
    if not path.is_file():
        return {}
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold a JSON object, not a value of type {type(fields).__name__}.")
    return fields


def load_encoder(spec: EncoderSpec, directory: Path, part_directories: PartDirectories | None = None) -> Encoder:
    """Load the encoder in `directory`, in fp32 and eval mode.

    `part_directories` gives the directory of each fused encoder, by role. Fused encoders are frozen.
    """
    encoder = _load_single_encoder(spec, directory)
    for index, fused_spec in enumerate(spec.fused):
        fused_directory = (part_directories or {})[get_fused_role(index)] if fused_spec.has_weights else Path()
        encoder.fused.append(_load_single_encoder(fused_spec, fused_directory).requires_grad_(False))
    return encoder


def _load_single_encoder(spec: EncoderSpec, directory: Path) -> Encoder:
    encoder_class = get_encoder_class(spec.name, spec.config)
    if not spec.has_weights:
        return encoder_class(spec, directory).eval()
    from transformers.initialization import no_init_weights

    with no_init_weights():
        encoder = encoder_class(spec, directory)
    try:
        missing_keys = encoder.load_weights(read_encoder_tensors(directory, encoder_class.WEIGHTS_MARKER))
    except RuntimeError as error:
        # `load_state_dict` gives a heading, and then one line for each mismatched tensor.
        heading, *mismatches = str(error).split("\n")
        detail = mismatches[0].strip() if mismatches else heading
        raise InputError(f"The weights of {spec.name} do not fit its config: {detail}") from error
    if missing_keys:
        raise InputError(
            f"{spec.name} lacks {len(missing_keys)} of the encoder's tensors, such as {missing_keys[0]}. "
            "They would be random. Use a complete checkpoint."
        )
    return encoder.eval()
