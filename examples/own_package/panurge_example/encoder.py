"""An encoder family: linear layers on each frame's spectrum.

`python -m panurge_example.encoder DIRECTORY` saves an untrained one.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from panurge_models.encoders.base import Encoder, Mask
from panurge_models.encoders.spec import EncoderSpec, Geometry

_WINDOW_SAMPLES = 400
_HOP_SAMPLES = 160


def build_network(width: int, depth: int) -> nn.ModuleDict:
    layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
    frequency_count = _WINDOW_SAMPLES // 2 + 1
    return nn.ModuleDict({"front": nn.Linear(frequency_count, width), "layers": layers})


class SpectralMlp(Encoder):
    # A prefix of one of its tensor names, by which it is found inside a larger checkpoint.
    WEIGHTS_MARKER = "front."

    def __init__(self, spec: EncoderSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        # Layers above the highest one that the job reads are not built.
        self.model = build_network(spec.width, depth=spec.layers[-1])

    @staticmethod
    def geometry(config: dict[str, Any]) -> Geometry:
        return Geometry(
            width=config["width"], depth=config["depth"], window_samples=_WINDOW_SAMPLES, hop_samples=_HOP_SAMPLES
        )

    def encode(self, waveforms: Tensor, samples: Tensor, mask: Mask) -> list[Tensor]:
        """Return the first layer's input and each layer's output. `samples` is the length of each padded waveform."""
        window = torch.hann_window(_WINDOW_SAMPLES, device=waveforms.device)
        spectrum = torch.fft.rfft(waveforms.unfold(1, _WINDOW_SAMPLES, _HOP_SAMPLES) * window).abs().log1p()
        spectrum = mask(spectrum, self.spec.frames(samples), self.spec.frames_per_second)
        outputs = [F.layer_norm(self.model.front(spectrum), [self.spec.width])]
        for layer in self.model.layers:
            outputs.append(layer(outputs[-1]))
        return outputs


def save_untrained_encoder(directory: Path, width: int = 32, depth: int = 1) -> None:
    directory.mkdir()
    torch.manual_seed(0)
    save_file(build_network(width, depth).state_dict(), directory / "model.safetensors")
    config = {"model_type": "spectral_mlp", "width": width, "depth": depth}
    (directory / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    save_untrained_encoder(Path(sys.argv[1]))
