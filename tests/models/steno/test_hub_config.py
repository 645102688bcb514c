"""Weights in the layout of Sténo's model card, which Panurge did not export."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

import panurge_models
from panurge_models.errors import InputError
from panurge_models.ops.packed_batch import pack_waveforms
from panurge_models.steno.hub_config import parse_hub_config
from tests.support.steno import create_hub_snapshot, write_gemma

HUB_CONFIG = {
    "base_model": "google/tiny",
    "base_revision": "a" * 40,
    "enc_dim": 16,
    "d_model": 16,
    "n_layers": 2,
    "n_heads": 2,
    "ff_mult": 4,
    "conv_kernel": 15,
    "text_dim": 6,
    "tower_states": 13,
    "unfrozen_tower_layers": [10, 11],
}
UNITS = {"symbols": ["<blank>", "<unk>", "▁Bon", "jour", "▁", "##", "▁,"], "gemma_ids": [9, 8, 7, 6, 5]}


def make_head_weights():
    """Return random tensors with the model card's names, in the shapes of HUB_CONFIG."""
    shapes = {
        "norm_in": [16],
        "proj_in": [16, 16],
        "causal_conv": [16, 1, 15],
        "norm_out": [16],
        "proj_text": [6, 16],
        "head": [7, 6],
    }
    block_shapes = {
        "attn_norm": [16],
        "attn_in": [48, 16],
        "attn_out": [16, 16],
        "mlp_norm": [16],
        "mlp_up": [64, 16],
        "mlp_down": [16, 64],
    }
    shapes |= {f"blocks.{index}.{name}": shape for index in range(2) for name, shape in block_shapes.items()}
    weights = {f"{name}.weight": torch.randn(shape) / 2 for name, shape in shapes.items()}
    weights |= {f"{name}.bias": torch.randn(shape[0]) / 9 for name, shape in shapes.items()}
    weights["mix_logits"] = torch.randn(13)
    return weights


def compute_reference_logits(tower, weights, waveform):
    """Run the model card's architecture with transformers' `tower` and functional operators."""

    def apply_linear(name, values):
        return F.linear(values, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def apply_norm(name, values):
        return F.layer_norm(values, values.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    features = transformers.Gemma4AudioFeatureExtractor()([waveform], return_tensors="pt")
    inputs = features["input_features"], features["input_features_mask"]
    layers = tower(*inputs, output_hidden_states=True, tie_last_hidden_states=False).hidden_states
    mixed = sum(weight * layer[0] for weight, layer in zip(weights["mix_logits"].softmax(0), layers, strict=True))
    hidden = apply_linear("proj_in", apply_norm("norm_in", mixed))
    convolved = F.conv1d(
        F.pad(hidden.T, (14, 0)), weights["causal_conv.weight"], weights["causal_conv.bias"], groups=16
    )
    hidden = hidden + F.gelu(convolved.T)
    for block in ("blocks.0", "blocks.1"):
        projected = apply_linear(f"{block}.attn_in", apply_norm(f"{block}.attn_norm", hidden))
        queries, keys, values = projected.view(-1, 3, 2, 8).unbind(1)
        attention = (torch.einsum("qhd,khd->hqk", queries, keys) / 8**0.5).softmax(-1)
        hidden = hidden + apply_linear(f"{block}.attn_out", torch.einsum("hqk,khd->qhd", attention, values).flatten(1))
        expanded = F.gelu(apply_linear(f"{block}.mlp_up", apply_norm(f"{block}.mlp_norm", hidden)))
        hidden = hidden + apply_linear(f"{block}.mlp_down", expanded)
    return apply_linear("head", apply_linear("proj_text", apply_norm("norm_out", hidden)))


@pytest.mark.parametrize("includes_buffers", [False, True])
def test_weights_load_by_directory_and_by_hub_id(tmp_path, monkeypatch, includes_buffers):
    tower = write_gemma(create_hub_snapshot(monkeypatch, tmp_path, "google/tiny"), num_hidden_layers=12)
    head_weights = make_head_weights()
    for parameter in tower.layers[10:].parameters():
        parameter.data += torch.randn_like(parameter) / 5
    tower_tensors = tower.state_dict() if includes_buffers else dict(tower.named_parameters())
    tuned_weights = {
        f"audio_tower.{name}": tensor.data
        for name, tensor in tower_tensors.items()
        if name.startswith(("layers.10.", "layers.11."))
    }
    directory = create_hub_snapshot(monkeypatch, tmp_path, "lab/steno")
    directory.mkdir(parents=True)
    save_file(head_weights | tuned_weights, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(HUB_CONFIG))
    (directory / "units.json").write_text(json.dumps(UNITS))

    waveform = (np.random.default_rng(0).normal(0, 0.1, 32_000) * np.hanning(32_000)).astype(np.float32)
    with torch.no_grad():
        expected = compute_reference_logits(tower, head_weights, waveform)
        for source in (directory, "lab/steno"):
            model = panurge_models.load(source)
            states = model.encoder(pack_waveforms([waveform]))
            outputs = model.head.compute_outputs(states.values, states.layout).values
            actual = F.linear(outputs, model.head.head.weight, model.head.head.bias)
            torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
            assert model.transcribe(waveform)

    save_file(head_weights, directory / "model.safetensors")
    with pytest.raises(InputError, match="layer 10 was tuned"):
        panurge_models.load(directory)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({key: value for key, value in HUB_CONFIG.items() if key != "n_heads"}, "'n_heads' is missing"),
        (HUB_CONFIG | {"unfrozen_tower_layers": "top"}, "unfrozen_tower_layers: Input should be a valid list"),
    ],
)
def test_invalid_config_is_rejected_with_the_key(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        parse_hub_config(fields, [], tmp_path / "config.json")
