"""Whisper's encoder, run on an utterance's own length and not on 30 s of padded audio."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import WhisperConfig, WhisperFeatureExtractor
from transformers.models.whisper import modeling_whisper

from panurge_models.encoders.base import StagedEncoder, get_public_fields
from panurge_models.encoders.spec import EncoderSpec, Geometry
from panurge_models.masking import Masks
from panurge_models.ops.convolution import StridedConv1d, compute_spectrogram
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout
from panurge_models.transformer import (
    BlockConfig,
    BlockWeights,
    DropoutRates,
    PackedContext,
    Sublayer,
    TransformerBlock,
    get_activation,
    plan_self_attention,
)

_FFT_SIZE = 400
_HOP = 160
_MEL_FRAMES_PER_SECOND = 100


class _Block(TransformerBlock):
    self_attn: Any
    self_attn_layer_norm: nn.LayerNorm
    final_layer_norm: nn.LayerNorm
    fc1: nn.Linear
    fc2: nn.Linear

    def __init__(self, layer: nn.Module, config: BlockConfig) -> None:
        super().__init__(config)
        self.adopt_children(layer)

    def get_weights(self) -> BlockWeights:
        attention = self.self_attn
        projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj
        return BlockWeights(
            Sublayer.from_modules(self.self_attn_layer_norm, *projections),
            Sublayer.from_modules(self.final_layer_norm, self.fc1, self.fc2),
        )


class WhisperEncoder(StagedEncoder):
    WEIGHTS_MARKER = "conv1.weight"
    mel_filters: Tensor

    def __init__(self, spec: EncoderSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        depth = dict.fromkeys(["encoder_layers", "num_hidden_layers"], spec.layers[-1])
        config = WhisperConfig(**get_public_fields(spec.config) | depth, attn_implementation="sdpa")
        heads = config.encoder_attention_heads
        dropout = DropoutRates(config.attention_dropout, config.dropout, config.activation_dropout, config.dropout)
        block = BlockConfig(heads, True, get_activation(config.activation_function), dropout)
        self.model = modeling_whisper.WhisperEncoder(config)
        self.model.conv1 = StridedConv1d(config.num_mel_bins, config.d_model, 3)
        self.model.conv2 = StridedConv1d(config.d_model, config.d_model, 3, stride=2)
        self.model.layers = nn.ModuleList(_Block(layer, block) for layer in self.model.layers)
        if spec.layers[-1] < spec.depth:
            self.model.layer_norm = nn.Identity()
        filters = WhisperFeatureExtractor(feature_size=config.num_mel_bins).mel_filters
        self.register_buffer("mel_filters", torch.from_numpy(filters).float(), persistent=False)

    @staticmethod
    def geometry(config: dict[str, Any]) -> Geometry:
        parsed = WhisperConfig(**get_public_fields(config))
        return Geometry(width=parsed.d_model, depth=parsed.encoder_layers, window_samples=_HOP, hop_samples=2 * _HOP)

    def get_convolutions(self) -> list[nn.Module]:
        return [self.model.conv1, self.model.conv2]

    def prefetch_masks(self, masks: Masks, waveforms: SequenceLayout) -> None:
        layout = waveforms.with_lengths(waveforms.lengths // _HOP)
        masks.prefetch(layout, _MEL_FRAMES_PER_SECOND, self.mel_filters.shape[1])

    def extract_features(self, waveforms: PackedBatch) -> PackedBatch:
        layout = waveforms.layout.with_lengths(waveforms.layout.lengths // _HOP)
        with torch.autocast(layout.device.type, enabled=False):
            windows = waveforms.gather_windows(layout, _FFT_SIZE, _HOP, _FFT_SIZE // 2, "reflect")
            log_mel = (compute_spectrogram(windows, _FFT_SIZE).square() @ self.mel_filters).clamp(min=1e-10).log10()
        peaks = log_mel.new_full([len(layout)], -torch.inf)
        peaks.scatter_reduce_(0, layout.sequence_indices, log_mel.amax(1), "amax")
        return PackedBatch((torch.maximum(log_mel, layout.broadcast(peaks)[:, None] - 8) + 4) / 4, layout)

    def embed_features(self, features: PackedBatch, masks: Masks) -> PackedBatch:
        layout = features.layout.downsample(2)
        hidden = masks.apply(features, _MEL_FRAMES_PER_SECOND)
        hidden = F.gelu(self.model.conv1(hidden, features.layout, features.layout))
        hidden = F.gelu(self.model.conv2(hidden, features.layout, layout))
        positions = layout.positions % self.model.max_source_positions
        return PackedBatch(hidden + self.model.embed_positions(positions), layout)

    def build_layer_context(self, layout: SequenceLayout) -> PackedContext:
        # Whisper has positions for 30 s. Longer audio is encoded as separate windows of that length.
        window = self.model.max_source_positions
        lengths = [min(window, length - start) for length in layout.tolist() for start in range(0, length, window)]
        return plan_self_attention(self.get_layers(), layout.with_lengths(lengths), self.spec.width)

    def normalize_output(self, hidden: Tensor) -> Tensor:
        return self.model.layer_norm(hidden)
