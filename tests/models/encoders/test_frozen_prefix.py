"""An encoder gives the same states from the output of its frozen prefix as from the waveform."""

import numpy as np
import pytest
import torch

from panurge_models.encoders.base import NO_MASKS, Encoder
from panurge_models.masking import FractionMasks
from panurge_models.ops.packed_batch import PackedBatch, pack_waveforms
from tests.support.encoders import FAMILIES, load_test_encoder

CASES = [(family, "lower layers", layers) for family in FAMILIES if family != "wavlm" for layers in ("last", "all")]
CASES += [(family, "convolutions", "all") for family in FAMILIES if family not in ("whisper", "gemma")]


@pytest.mark.parametrize(("family", "cut", "layers"), CASES)
def test_cached_prefix_gives_the_same_states_and_gradients(encoder, family, cut, layers):
    model = load_test_encoder(encoder(family), layers)
    assert cut in model.CUTS
    if cut == "lower layers":
        model.tune_top_layers(1)
        masks = NO_MASKS
    else:
        model.get_convolutions()[0].requires_grad_(False)
        masks = FractionMasks([(0,), (1,), (2,)], 0.2, 0.06, 0.1)
    rng = np.random.default_rng(0)
    # Whisper's long clip is two windows.
    clips = [rng.normal(0, 0.1, length) for length in (9000, 400, 16_000 * 31 if family == "whisper" else 15_321)]
    with torch.no_grad():
        cached = PackedBatch.concatenate([model.encode_frozen_prefix(cut, pack_waveforms([clip])) for clip in clips])
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def compute_states_and_gradients(inputs):
        torch.manual_seed(0)
        states = model.train()(inputs, masks)
        return states.split(), torch.autograd.grad(states.values.sin().mean(), trainable, allow_unused=True)

    expected = compute_states_and_gradients(pack_waveforms(clips))
    torch.testing.assert_close(compute_states_and_gradients(cached), expected, atol=1e-4, rtol=1e-4)


def test_wavlm_and_extension_encoders_have_no_cut_at_their_lower_layers(encoder):
    assert sorted(load_test_encoder(encoder("wavlm")).CUTS) == ["convolutions"]
    assert not Encoder.CUTS


def test_frozen_prefix_is_not_recomputed(encoder):
    model = load_test_encoder(encoder())
    model.tune_top_layers(1)
    calls = []
    for index, module in enumerate([*model.get_convolutions(), *model.get_layers()]):
        module.register_forward_hook(lambda *_, index=index: calls.append(index))
    cached = model.encode_frozen_prefix("lower layers", pack_waveforms([np.ones(8000)]))
    assert calls == [0, 1]
    calls.clear()
    model(cached)
    assert calls == [2]
