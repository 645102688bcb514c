"""The native Pantagruel encoder, against the authors' code and the published sizes."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from panurge.config.parsing import flatten_keys, nest_keys
from panurge_models.encoders.pantagruel import PantagruelEncoder, compute_alibi_slopes
from panurge_models.encoders.pantagruel_config import parse_config
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.errors import InputError
from panurge_models.ops.packed_batch import pack_waveforms
from tests.support.comparison import compute_relative_error
from tests.support.encoders import PANTAGRUEL, load_test_encoder

PUBLISHED_AUDIO_CONFIG = {
    "feature_encoder_spec": "[(512, 10, 5)] + [(512, 3, 2)] * 4 + [(512,2,2)] + [(512,2,2)]",
    "extractor_mode": "layer_norm",
    "conv_pos_depth": 5,
    "conv_pos_width": 95,
    "conv_pos_groups": 16,
    "conv_pos_pre_ln": False,
    "num_extra_tokens": 0,
    "use_alibi_encoder": True,
    "learned_alibi": False,
    "learned_alibi_scale": True,
    "learned_alibi_scale_per_head": True,
    "learned_alibi_scale_per_layer": False,
    "local_grad_mult": 1.0,
    "start_drop_path_rate": 0.0,
    "end_drop_path_rate": 0.0,
}
PUBLISHED_CONFIG = {
    "model_type": "pantagruel_uni",
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "mlp_ratio": 4,
    "layer_norm_first": False,
    "norm_eps": 1e-5,
    "norm_affine": True,
    "supported_modality": "AUDIO",
    "start_drop_path_rate": 0.0,
    "end_drop_path_rate": 0.0,
}


def load_with_config(directory, key, value):
    """Load the test encoder, with the dotted `key` of its config set to `value`."""
    config = dict(flatten_keys(json.loads((PANTAGRUEL / "config.json").read_text()))) | {key: value}
    (directory / "config.json").write_text(json.dumps(nest_keys(config)))
    (directory / "model.safetensors").symlink_to(PANTAGRUEL / "model.safetensors")
    return load_test_encoder(directory)


def test_states_and_gradients_match_the_reference_implementation():
    golden = load_file(PANTAGRUEL / "expected.safetensors")
    encoder = load_test_encoder(PANTAGRUEL)
    states = encoder(pack_waveforms([golden[f"waveform.{index}"].numpy() for index in range(3)])).values[:, 0]
    torch.testing.assert_close(states, golden["states"], atol=1e-4, rtol=0)

    states.sin().mean().backward()
    actual = {f"gradient.{name}": parameter.grad for name, parameter in encoder.model.named_parameters()}
    expected = {name: tensor for name, tensor in golden.items() if name.startswith("gradient.")}
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    # The gradients of a mean are small, so each tensor is also compared with its own norm.
    for name in expected:
        assert compute_relative_error({name: actual[name]}, {name: expected[name]}) < 1e-4, name


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("supported_modality", "TEXT"),
        ("layer_norm_first", True),
        ("norm_affine", False),
        ("start_drop_path_rate", 0.1),
        ("end_drop_path_rate", 0.1),
        ("modalities.audio.extractor_mode", "default"),
        ("modalities.audio.conv_pos_pre_ln", True),
        ("modalities.audio.num_extra_tokens", 1),
        ("modalities.audio.learned_alibi", True),
        ("modalities.audio.learned_alibi_scale_per_layer", True),
        ("modalities.audio.start_drop_path_rate", 0.1),
        ("modalities.audio.end_drop_path_rate", 0.1),
    ],
)
def test_an_unimplemented_config_value_is_rejected_by_its_name(tmp_path, key, value):
    with pytest.raises(InputError, match=re.escape(f"config.json: {key} = {value!r}")):
        load_with_config(tmp_path, key, value)


def test_alibi_heads_that_differ_from_the_attention_heads_are_rejected(tmp_path):
    with pytest.raises(InputError, match="num_alibi_heads is 2, but num_heads is 3"):
        load_with_config(tmp_path, "modalities.audio.num_alibi_heads", 2)


def test_feature_encoder_spec_is_parsed_and_never_evaluated(tmp_path):
    config = parse_config({"modalities": {"audio": PUBLISHED_AUDIO_CONFIG}})
    assert config.modalities.audio.feature_encoder_spec == [(512, 10, 5), *[(512, 3, 2)] * 4, *[(512, 2, 2)] * 2]
    marker = tmp_path / "evaluated"
    expression = f"open({str(marker)!r}, 'w').close() or [(8, 10, 5)] + [(8, 3, 2)] * 4 + [(8, 2, 2)] * 2"
    with pytest.raises(InputError, match=r"feature_encoder_spec = .*expected a sum of terms"):
        load_with_config(tmp_path, "modalities.audio.feature_encoder_spec", expression)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("width", "heads", "prenet_depth", "depth", "parameter_count", "tensor_count", "slope_exponents"),
    [
        (768, 12, 0, 12, 93_163_532, 182, [1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5]),
        (1024, 16, 8, 16, 313_275_408, 326, [(head + 1) / 2 for head in range(16)]),
    ],
    ids=["base", "large"],
)
def test_published_configs_give_the_published_sizes_and_slopes(
    width, heads, prenet_depth, depth, parameter_count, tensor_count, slope_exponents
):
    audio = PUBLISHED_AUDIO_CONFIG | {"num_alibi_heads": heads, "prenet_depth": prenet_depth}
    config = PUBLISHED_CONFIG | {"embed_dim": width, "num_heads": heads, "depth": depth, "modalities": {"audio": audio}}
    geometry = PantagruelEncoder.geometry(config).model_dump()
    assert geometry == {"width": width, "depth": prenet_depth + depth, "window_samples": 400, "hop_samples": 320}
    fields = {"name": "", "hub_id": None, "revision": "", "config": config, "preprocessor": {}}
    with torch.device("meta"):
        encoder = PantagruelEncoder(EncoderSpec(**geometry, **fields, layers=[prenet_depth + depth]), Path())
    assert sum(parameter.numel() for parameter in encoder.parameters()) == parameter_count
    assert len(encoder.state_dict()) == tensor_count
    assert compute_alibi_slopes(heads) == pytest.approx([2**-exponent for exponent in slope_exponents])
