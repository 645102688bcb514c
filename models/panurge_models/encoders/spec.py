"""The registry of encoders, and `EncoderSpec`, which is enough to size a head or a cache without importing torch."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.plugins import ENCODERS_GROUP, list_entry_points

LOG_MEL = "log-mel"
_WAV2VEC2 = "panurge_models.encoders.wav2vec2:Wav2Vec2Encoder"
_GEMMA = "panurge_models.encoders.gemma:GemmaTower"

# The `Encoder` subclass for each `model_type` of config.json. To add an encoder, register its class here.
ENCODER_REGISTRY = list_entry_points(ENCODERS_GROUP) | {
    "pantagruel_uni": "panurge_models.encoders.pantagruel:PantagruelEncoder",
    "wav2vec2": _WAV2VEC2,
    "hubert": _WAV2VEC2,
    "wavlm": "panurge_models.encoders.wav2vec2:WavLMEncoder",
    "data2vec-audio": _WAV2VEC2,
    "whisper": "panurge_models.encoders.whisper:WhisperEncoder",
    "embedding_gemma2": _GEMMA,
    "gemma4_audio": _GEMMA,
    LOG_MEL: "panurge_models.encoders.log_mel:LogMel",
}

Precision = Literal["fp32", "bf16", "fp16"]


class Geometry(BaseModel):
    """An encoder's hidden size and layer count, and the window and hop of one output frame."""

    model_config = ConfigDict(frozen=True)

    width: int
    depth: int
    window_samples: int
    hop_samples: int

    @property
    def frames_per_second(self) -> float:
        return SAMPLE_RATE / self.hop_samples

    def frames[Lengths: Any](self, samples: Lengths) -> Lengths:
        """Return the frame count for a waveform length of `samples`, which may be an int, an array or a tensor."""
        return (samples - self.window_samples) // self.hop_samples + 1


class EncoderSpec(Geometry):
    """A pinned encoder and the layers that a model reads from it. It is stored in trial records and pulled models."""

    name: str
    hub_id: str | None
    revision: str
    """The Hub commit or, without a Hub id, the digest of the encoder's files."""
    config: dict[str, Any]
    preprocessor: dict[str, Any]
    layers: list[int]
    """The outputs used, in ascending order: 0 is the first layer's input and `depth` the encoder's usual output."""
    fused: list[EncoderSpec] = []
    """Frozen encoders whose states are appended to this one's."""

    def count_joined_frames(self, other: EncoderSpec) -> int:
        """Return the number of frames of the fused encoder `other` that are joined to each frame of this one."""
        return math.ceil(self.hop_samples / other.hop_samples)

    @property
    def model_type(self) -> str:
        return self.config["model_type"]

    @property
    def is_published_with_code(self) -> bool:
        """Whether its directory holds Python files. They are never run, but they are hashed into trial ids."""
        return self.model_type == "pantagruel_uni"

    @property
    def is_causal(self) -> bool:
        """Whether a frame's state is independent of later audio."""
        return ENCODER_REGISTRY.get(self.model_type) == _GEMMA

    @property
    def has_weights(self) -> bool:
        return self.model_type != LOG_MEL
