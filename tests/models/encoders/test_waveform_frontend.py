import pytest
import torch
import torch.nn.functional as F
from transformers import Wav2Vec2Config
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2FeatureEncoder

from panurge_models.encoders.waveform_frontend import ConvLayer, WaveformFrontEnd
from panurge_models.ops.packed_batch import PackedBatch

# One frame, one sample short of two frames, one chunk of frames exactly, one frame more, and several chunks.
SAMPLE_COUNTS = [400, 719, 32_080, 32_400, 70_001]


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("norm", ["group", "layer"])
@torch.no_grad()
def test_a_packed_batch_gives_the_features_of_transformers_on_each_utterance(norm, has_bias):
    torch.manual_seed(0)
    config = Wav2Vec2Config(conv_dim=[16] * 7, feat_extract_norm=norm, conv_bias=has_bias)
    reference = Wav2Vec2FeatureEncoder(config).eval()
    for parameter in reference.parameters():
        parameter.add_(torch.randn_like(parameter) / 5)
    waveforms = [torch.randn(count) * torch.linspace(0.1, 2, count) + 0.5 for count in SAMPLE_COUNTS]
    expected = [reference(waveform[None])[0].T for waveform in waveforms]

    layers = [ConvLayer(layer.conv, getattr(layer, "layer_norm", None)) for layer in reference.conv_layers]
    front_end = WaveformFrontEnd(reference.conv_layers, layers, F.gelu, standardizes=False)
    assert (front_end.window, front_end.hop) == (400, 320)
    packed = PackedBatch.from_sequences(waveforms)
    frames = packed.layout.with_lengths([len(features) for features in expected])
    actual = front_end(packed.values, packed.layout, frames).split(frames.tolist())
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
