import numpy as np
import pytest
import torch
import transformers

from panurge_models.encoders.base import Encoder
from panurge_models.encoders.loading import describe_encoder, load_encoder, needs_padded_batches
from panurge_models.masking import FractionMasks
from panurge_models.model import Head
from panurge_models.ops.packed_batch import pack_waveforms
from panurge_models.pretrained.hub import download_snapshot
from tests.support.comparison import compute_relative_error
from tests.support.encoders import FAMILIES, encode_clips, load_test_encoder, make_noise, write_encoder

VARIANTS = {
    "mms": ("xls-r", {"adapter_attn_dim": 4}),
    "hubert-batch-norm": ("hubert", {"conv_pos_batch_norm": True}),
}


@pytest.fixture
def load_any_encoder(encoder, tmp_path):
    def load_family(family):
        if family == "log-mel":
            return load_encoder(describe_encoder(family, tmp_path, None, "", "last"), tmp_path)
        return load_test_encoder(encoder(family), "all")

    return load_family


@pytest.mark.parametrize("family", [*FAMILIES, "log-mel"])
@pytest.mark.slow
def test_states_do_not_depend_on_the_batch(load_any_encoder, family):
    encoder = load_any_encoder(family)
    clips = [make_noise(1), make_noise(20, 1), make_noise(0.025, 2), make_noise(0.7771, 3)]
    for clip, batched in zip(clips, encode_clips(encoder, *clips), strict=True):
        torch.testing.assert_close(batched, encode_clips(encoder, clip)[0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_masked_states_do_not_depend_on_the_batch(load_any_encoder, family):
    encoder = load_any_encoder(family)
    clip = make_noise(2)
    alone = encode_clips(encoder, clip, masks=FractionMasks([(7,)], 0.3, 0.1, 0.2))[0]
    batched = encode_clips(encoder, make_noise(3, 1), clip, masks=FractionMasks([(1,), (7,)], 0.3, 0.1, 0.2))[1]
    torch.testing.assert_close(batched, alone, atol=2e-4, rtol=1e-4)
    assert (alone - encode_clips(encoder, clip)[0]).abs().max() > 0.1


@pytest.mark.parametrize("family", [*FAMILIES, "log-mel"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_states_are_close_to_fp32(load_any_encoder, family, dtype):
    encoder = load_any_encoder(family)
    clips = [make_noise(0.5), make_noise(1, 1)]
    fp32_states = encode_clips(encoder, *clips)[0]
    with torch.autocast("cpu", dtype):
        assert (encode_clips(encoder, *clips)[0] - fp32_states).norm() < 0.1 * fp32_states.norm()


def get_reference_encoder(model, family):
    """Return the part of transformers' `model` whose parameter names are those of `Encoder.model`."""
    if family == "gemma":
        model.output_proj = torch.nn.Identity()
    return model.model.encoder if family == "whisper" else model.base_model


def compute_reference_states(reference, family, clip):
    if family == "whisper":
        features = transformers.WhisperFeatureExtractor()(
            clip, sampling_rate=16_000, return_tensors="pt"
        ).input_features
        return reference(features).last_hidden_state[0]
    if family == "gemma":
        features = transformers.Gemma4AudioFeatureExtractor()([clip], return_tensors="pt")
        output = reference(features["input_features"], features["input_features_mask"])
        return output.last_hidden_state[0][output.attention_mask[0]]
    values = transformers.Wav2Vec2FeatureExtractor()(clip, sampling_rate=16_000, return_tensors="pt").input_values
    return reference(values).last_hidden_state[0]


def write_variant(directory, variant):
    """Write a family with one more config key, and return transformers' model in eval mode."""
    family, overrides = VARIANTS[variant]
    base = write_encoder(directory.with_name(family), family)
    model = transformers.AutoModel.from_config(type(base.config).from_dict(base.config.to_dict() | overrides))
    added = [tensor for name, tensor in model.state_dict().items() if "adapter_layer" in name or "batch_norm" in name]
    assert added
    for tensor in added:
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) / 2  # the initial values can be an identity
    model.save_pretrained(directory)
    return model.eval()


def compute_gradients(module, outputs):
    """Return the gradients of a fixed random projection of `outputs`, by parameter name."""
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    (outputs * weights / outputs.numel() ** 0.5).sum().backward()
    return {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("family", [*(family for family in FAMILIES if family != "pantagruel"), *VARIANTS])
def test_states_and_gradients_match_transformers(tmp_path, family):
    """One packed batch, against each utterance alone. transformers' Whisper takes only 30 s."""
    write_model = write_variant if family in VARIANTS else write_encoder
    reference = get_reference_encoder(write_model(tmp_path / family, family), family)
    clips = [make_noise(30)] if family == "whisper" else [make_noise(1.3), make_noise(0.4321, 1)]
    expected_states = torch.cat([compute_reference_states(reference, family, clip) for clip in clips])
    encoder = load_test_encoder(tmp_path / family)
    actual_states = encoder(pack_waveforms(clips)).values[:, 0]
    torch.testing.assert_close(actual_states, expected_states, atol=1e-4, rtol=0)

    actual = compute_gradients(encoder.model, actual_states)
    expected = compute_gradients(reference, expected_states)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert compute_relative_error(actual, expected) < 1e-4


@torch.no_grad()
@pytest.mark.slow
def test_a_model_from_the_hub_gives_its_pretrained_states():
    directory = download_snapshot("openai/whisper-tiny", None)
    clip = make_noise(30)
    reference = get_reference_encoder(
        transformers.WhisperForConditionalGeneration.from_pretrained(directory), "whisper"
    )
    expected = compute_reference_states(reference, "whisper", clip)
    torch.testing.assert_close(
        encode_clips(load_test_encoder(directory), clip)[0][:, 0], expected, atol=2e-3, rtol=1e-3
    )


@pytest.mark.parametrize("family", [*FAMILIES, "log-mel"])
def test_only_wavlm_needs_padded_batches(load_any_encoder, family):
    spec = load_any_encoder(family).spec
    assert needs_padded_batches(spec) == (family == "wavlm")
    assert needs_padded_batches(spec.model_copy(update={"fused": [load_any_encoder("wavlm").spec]}))


def test_extension_encoders_and_heads_get_padded_batches_by_default():
    assert Encoder.PADS_BATCHES
    assert Head.pads_batches
    assert not Head.takes_packed_states


def test_whisper_encodes_audio_past_thirty_seconds(load_any_encoder):
    encoder = load_any_encoder("whisper")
    clip = make_noise(31)
    other = np.concatenate([clip[:-8000], make_noise(0.5, 1)])
    first, second = encode_clips(encoder, clip, other)
    assert len(first) == 31 * 50
    assert (first[-20:] - second[-20:]).abs().max() > 0.01


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layer", [0, 1])
def test_layer_output_does_not_depend_on_whether_higher_layers_are_built(encoder, family, layer):
    directory = encoder(family)
    clip = make_noise(1)
    expected = encode_clips(load_test_encoder(directory, "all"), clip)[0][:, layer]
    torch.testing.assert_close(encode_clips(load_test_encoder(directory, layer), clip)[0][:, 0], expected)
