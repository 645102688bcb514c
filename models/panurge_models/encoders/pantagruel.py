"""Pantagruel's speech encoders (data2vec 2.0 with ALiBi), under the tensor names of the published checkpoints."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.encoders.base import StagedEncoder
from panurge_models.encoders.pantagruel_config import AudioConfig, PantagruelConfig, parse_config
from panurge_models.encoders.spec import EncoderSpec, Geometry
from panurge_models.encoders.waveform_frontend import ConvLayer, WaveformFrontEnd, compute_receptive_field
from panurge_models.masking import Masks
from panurge_models.ops.convolution import PackedConv1d
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout
from panurge_models.ops.pointwise import Dropout
from panurge_models.transformer import (
    BlockConfig,
    BlockWeights,
    DropoutRates,
    PackedContext,
    Sublayer,
    TransformerBlock,
    plan_self_attention,
)


def compute_alibi_slopes(heads: int) -> list[float]:
    """Return a geometric series for the largest power of two of `heads`, then every other term of the next series."""
    power = 1 << (heads.bit_length() - 1)
    slopes = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    return slopes + [2 ** (-4 * (2 * head + 1) / power) for head in range(heads - power)]


class _Block(TransformerBlock):
    def __init__(self, config: PantagruelConfig, input_dropout: float) -> None:
        # `activation_dropout` also follows fc2, where it combines with `post_mlp_drop`.
        output_dropout = 1 - (1 - config.activation_dropout) * (1 - config.post_mlp_drop)
        rates = DropoutRates(
            config.attention_dropout, config.encoder_dropout, config.activation_dropout, output_dropout
        )
        super().__init__(BlockConfig(config.num_heads, is_pre_norm=False, dropout=rates))
        width = config.embed_dim
        inner_width = int(width * config.mlp_ratio)
        self.input_dropout = Dropout(input_dropout)
        self.norm1 = nn.LayerNorm(width, config.norm_eps)
        self.attn: Any = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.norm2 = nn.LayerNorm(width, config.norm_eps)
        self.mlp: Any = nn.ModuleDict({"fc1": nn.Linear(width, inner_width), "fc2": nn.Linear(inner_width, width)})

    def get_weights(self) -> BlockWeights:
        return BlockWeights(
            Sublayer.from_modules(self.norm1, self.attn.qkv, self.attn.proj),
            Sublayer.from_modules(self.norm2, self.mlp.fc1, self.mlp.fc2),
        )

    def forward(self, hidden: Tensor, context: PackedContext) -> Tensor:
        return super().forward(self.input_dropout(hidden), context)


def _build_front_end(config: AudioConfig) -> WaveformFrontEnd:
    layers = []
    holders = nn.ModuleList()
    input_channels = 1
    for channels, kernel_size, stride in config.feature_encoder_spec:
        conv = nn.Conv1d(input_channels, channels, kernel_size, stride, bias=False)
        norm = nn.LayerNorm(channels)
        layers.append(ConvLayer(conv, norm))
        holders.append(nn.ModuleDict({"0": conv, "2": nn.ModuleDict({"1": norm})}))
        input_channels = channels
    return WaveformFrontEnd(holders, layers, F.gelu, standardizes=True)


class _AudioModality(nn.Module):
    """All but the main blocks. Its `forward` gives the ALiBi slopes, so that ZeRO-3 gathers their scale."""

    slopes: Tensor

    def __init__(self, config: PantagruelConfig, prenet: list[_Block]) -> None:
        super().__init__()
        audio = config.modalities.audio
        width = config.embed_dim
        channels = audio.feature_encoder_spec[-1][0]
        kernel_size = max(3, audio.conv_pos_width // audio.conv_pos_depth)
        self.local_encoder = _build_front_end(audio)
        self.project_features = nn.Sequential(nn.Identity(), nn.LayerNorm(channels), nn.Linear(channels, width))
        self.relative_positional_encoder = nn.ModuleDict(
            {
                str(index + 1): nn.ModuleList([PackedConv1d(width, kernel_size, audio.conv_pos_groups)])
                for index in range(audio.conv_pos_depth)
            }
        )
        self.context_encoder = nn.ModuleDict(
            {
                "blocks": nn.ModuleList(prenet),
                "norm": nn.LayerNorm(width, config.norm_eps),
                "dropout": Dropout(audio.prenet_dropout),
            }
        )
        if audio.use_alibi_encoder:
            scale = torch.ones(1, 1, config.num_heads if audio.learned_alibi_scale_per_head else 1, 1, 1)
            self.alibi_scale = nn.Parameter(scale, requires_grad=audio.learned_alibi_scale)
            self.register_buffer("slopes", torch.tensor(compute_alibi_slopes(config.num_heads)), persistent=False)

    def forward(self) -> Tensor:
        return self.slopes * self.alibi_scale.flatten().clamp(min=0)


class PantagruelEncoder(StagedEncoder):
    """Its layers are the blocks of the audio prenet, then the main blocks."""

    WEIGHTS_MARKER = "modality_encoders."
    CUTS = frozenset({"convolutions", "lower layers"})

    def __init__(self, spec: EncoderSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        self.config = config = parse_config(spec.config)
        prenet_depth = config.modalities.audio.prenet_depth
        blocks = [
            _Block(config, config.dropout_input if index == prenet_depth else 0.0)
            for index in range(max(1, spec.layers[-1]))
        ]
        self.model = nn.ModuleDict(
            {
                "modality_encoders": nn.ModuleDict({"AUDIO": _AudioModality(config, blocks[:prenet_depth])}),
                "blocks": nn.ModuleList(blocks[prenet_depth:]),
            }
        )

    @property
    def audio(self) -> Any:
        return self.model.modality_encoders.AUDIO

    @staticmethod
    def geometry(config: dict[str, Any]) -> Geometry:
        parsed = parse_config(config)
        audio = parsed.modalities.audio
        _, kernel_sizes, strides = zip(*audio.feature_encoder_spec, strict=True)
        window, hop = compute_receptive_field(kernel_sizes, strides)
        depth = audio.prenet_depth + parsed.depth
        return Geometry(width=parsed.embed_dim, depth=depth, window_samples=window, hop_samples=hop)

    def get_layers(self) -> list[nn.Module]:
        return [*self.audio.context_encoder.blocks, *self.model.blocks]

    def get_convolutions(self) -> list[nn.Module]:
        return [self.audio.local_encoder]

    def extract_features(self, waveforms: PackedBatch) -> PackedBatch:
        frames = self.get_frame_layout(waveforms)
        features = self.audio.local_encoder(waveforms.values, waveforms.layout, frames)
        if features.requires_grad:
            features = features.detach().lerp(features, self.config.modalities.audio.local_grad_mult)
        return PackedBatch(features, frames)

    def embed_features(self, features: PackedBatch, masks: Masks) -> PackedBatch:
        audio = self.audio
        projected = features.with_values(audio.project_features(features.values.float()))
        hidden = positional = masks.apply(projected, self.spec.frames_per_second)
        for (conv,) in audio.relative_positional_encoder.values():
            positional = conv(positional, features.layout)
            with torch.autocast(positional.device.type, enabled=False):
                positional = F.gelu(F.layer_norm(positional, positional.shape[1:]))
        normed = audio.context_encoder.norm(hidden.float() + positional)
        return features.with_values(audio.context_encoder.dropout(normed))

    def build_layer_context(self, layout: SequenceLayout) -> PackedContext:
        slopes = self.audio() if self.config.modalities.audio.use_alibi_encoder else None
        return plan_self_attention(self.get_layers(), layout, self.spec.width, slopes)
