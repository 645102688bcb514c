"""80 log-mel bands in place of an encoder: the baseline without pretraining, which needs no download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.encoders.base import StagedEncoder
from panurge_models.encoders.spec import EncoderSpec, Geometry
from panurge_models.masking import Masks
from panurge_models.ops.convolution import compute_spectrogram
from panurge_models.ops.packed_batch import PackedBatch

_BANDS = 80
_WINDOW = 400
_HOP = 160
_FFT_SIZE = 512


class LogMel(StagedEncoder):
    mel_filters: Tensor

    def __init__(self, spec: EncoderSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        mels = np.log1p(np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE) / 700)
        edges = np.linspace(0, mels[-1], _BANDS + 2)
        triangles = [np.interp(mels, edges[band : band + 3], [0, 1, 0]) for band in range(_BANDS)]
        self.register_buffer("mel_filters", torch.tensor(np.array(triangles).T).float(), persistent=False)

    @staticmethod
    def geometry(config: dict[str, Any]) -> Geometry:
        return Geometry(width=_BANDS, depth=0, window_samples=_WINDOW, hop_samples=_HOP)

    def get_layers(self) -> Sequence[nn.Module]:
        return []

    def extract_features(self, waveforms: PackedBatch) -> PackedBatch:
        layout = self.get_frame_layout(waveforms)
        # Every window lies within its waveform, so one index per frame suffices. `gather_windows` needs one per sample.
        starts = layout.broadcast(waveforms.layout.offsets) + layout.positions * _HOP
        windows = waveforms.values.unfold(0, _WINDOW, 1)[starts]
        with torch.autocast(layout.device.type, enabled=False):
            power = compute_spectrogram(windows, _FFT_SIZE).square()
            mel = (power @ self.mel_filters + 1e-4).log()
        centered = mel - layout.broadcast(layout.average_rows(mel))
        return PackedBatch(centered * layout.broadcast(layout.average_rows(centered.square()) + 1e-2).rsqrt(), layout)

    def embed_features(self, features: PackedBatch, masks: Masks) -> PackedBatch:
        return features.with_values(masks.apply(features, self.spec.frames_per_second))
