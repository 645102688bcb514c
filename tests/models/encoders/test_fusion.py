from pathlib import Path

import numpy as np
import pytest
import torch

from panurge_models.encoders.fusion import split_fused_states
from panurge_models.encoders.loading import describe_encoder, load_encoder
from panurge_models.ops.packed_batch import pack_waveforms

LOG_MEL = describe_encoder("log-mel", Path(), None, "log-mel", "last")


@pytest.mark.parametrize(("main_family", "fused_family"), [("gemma", "wav2vec2"), ("whisper", "gemma")])
@torch.no_grad()
def test_fused_frames_are_aligned_in_time_in_any_batch(encoder, main_family, fused_family):
    main_spec, fused_spec = (
        describe_encoder(name, encoder(name), None, "", [0, 2]) for name in (main_family, fused_family)
    )
    spec = main_spec.model_copy(update={"fused": [LOG_MEL, fused_spec]})
    fused = load_encoder(spec, encoder(main_family), {"fused_1": encoder(fused_family)}).train()
    assert not any(module.training for module in fused.fused.modules())
    assert all("fused" not in name for name in fused.get_checkpoint_tensors())
    clips = [np.random.default_rng(size).normal(0, 0.1, size).astype(np.float32) for size in (9000, 3300)]
    for clip, states in zip(clips, fused.eval()(pack_waveforms(clips)).split(), strict=True):
        waveform = pack_waveforms([clip])
        main_states = load_encoder(main_spec, encoder(main_family))(waveform).values
        torch.testing.assert_close(states[:, :2], main_states, atol=1e-4, rtol=0)
        for fused_encoder, joined in zip(fused.fused, split_fused_states(spec, states), strict=True):
            alone = fused_encoder(waveform).values
            rate = fused_encoder.spec.frames_per_second / spec.frames_per_second
            expected_indices = [
                [min(int(frame * rate) + offset, len(alone) - 1) for offset in range(max(1, int(rate)))]
                for frame in range(len(states))
            ]
            torch.testing.assert_close(joined, alone[torch.tensor(expected_indices)], atol=1e-4, rtol=0)
