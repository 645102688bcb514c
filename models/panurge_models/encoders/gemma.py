"""The audio tower of EmbeddingGemma 2: a Conformer with local attention and causal convolutions.

Its attention and feed-forward modules are transformers'. They read all packed frames as one sequence, under a mask
that separates the utterances.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Gemma4AudioConfig, Gemma4AudioFeatureExtractor, Gemma4AudioModel

from panurge_models.encoders.base import StagedEncoder, get_public_fields
from panurge_models.encoders.spec import EncoderSpec, Geometry
from panurge_models.masking import Masks
from panurge_models.ops.convolution import compute_spectrogram
from panurge_models.ops.kernels import Kernels, call_compiled, get_compute_dtype
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout
from panurge_models.ops.pointwise import normalize_without_upcast
from panurge_models.transformer import FusedModule

_WINDOW = 320
_HOP = 160
_FFT_SIZE = 512
_MEL_FLOOR = 1e-3
_MEL_FRAMES_PER_SECOND = 100
# The config's value overflows fp16. Logits are capped at 50, so this one also gives a weight of zero.
_MASKED_LOGIT = -1e4


def _get_tower_fields(config: dict[str, Any]) -> dict[str, Any]:
    return get_public_fields(config.get("audio_config", config))


def _get_mel_layout(waveforms: SequenceLayout) -> SequenceLayout:
    return waveforms.with_lengths((waveforms.lengths - _HOP - 1) // _HOP + 1)


class _LayerContext(NamedTuple):
    positions: Tensor
    """(chunks, chunk size): each frame's position in its utterance."""
    is_masked: Tensor
    """(chunks, chunk size, keys of a chunk)"""
    position_embeddings: Tensor
    should_compile: bool


class _Subsampling(FusedModule):
    """Two 3 x 3 convolutions of stride 2 over time and frequency, as matrix products."""

    layer0: Any
    layer1: Any
    input_proj_linear: nn.Linear

    def __init__(self, projection: nn.Module) -> None:
        super().__init__()
        self.adopt_children(projection)

    def forward(self, mel: Tensor, layout: SequenceLayout) -> Tensor:
        hidden = mel[..., None].to(get_compute_dtype(mel.device))
        for layer in (self.layer0, self.layer1):
            target = layout.downsample(2)
            in_time = PackedBatch(F.pad(hidden, (0, 0, 1, 1)), layout).gather_windows(target, 3, 2, 1)
            # (frames, frequencies, time taps x frequency taps x channels)
            patches = in_time.unfold(2, 3, 2).permute(0, 2, 1, 4, 3).flatten(2)
            hidden = F.linear(patches, layer.conv.weight.permute(0, 2, 3, 1).flatten(1))
            hidden = F.relu(normalize_without_upcast(hidden, layer.norm))
            layout = target
        return self.input_proj_linear(hidden.flatten(1))


class _Layer(FusedModule):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.adopt_children(layer)
        self.clip_value = layer.gradient_clipping

    def forward(self, hidden: Tensor, context: _LayerContext) -> Tensor:
        chunks = hidden.to(get_compute_dtype(hidden.device)).view(*context.positions.shape, -1)
        if context.should_compile:
            return call_compiled(_run_layer, [chunks, context.positions, context.is_masked], self, chunks, context)
        return _run_layer(self, chunks, context)


def _run_layer(layer: Any, chunks: Tensor, context: _LayerContext) -> Tensor:
    """Map (chunks, chunk size, width) to (frames, width)."""

    def clip(values: Tensor) -> Tensor:
        limit = min(layer.clip_value, torch.finfo(values.dtype).max)
        return values.clamp(-limit, limit)

    hidden = layer.feed_forward1(chunks.flatten(0, 1))
    normed = layer.norm_pre_attn(clip(hidden))[None]
    attended, _ = layer.self_attn(normed, context.position_embeddings, context.is_masked)
    hidden = hidden + layer.norm_post_attn(clip(attended[0]))

    convolution = layer.lconv1d
    gated = F.glu(convolution.linear_start(convolution.pre_layer_norm(hidden)))
    taps = convolution.depthwise_conv1d.weight[:, 0].unbind(1)
    shifted = F.pad(gated, (0, 0, len(taps) - 1, 0))
    positions = context.positions.view(-1, 1)
    convolved = gated * taps[-1]
    for index, tap in enumerate(taps[:-1]):
        is_same_utterance = positions >= len(taps) - 1 - index
        convolved = convolved.addcmul(shifted[index : index + gated.shape[0]] * is_same_utterance, tap)
    activated = convolution.act_fn(convolution.conv_norm(clip(convolved)))
    hidden = hidden + convolution.linear_end(activated)

    return layer.norm_out(clip(layer.feed_forward2(hidden)))


class GemmaTower(StagedEncoder):
    WEIGHTS_MARKER = "subsample_conv_projection."
    mel_filters: Tensor

    def __init__(self, spec: EncoderSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        overrides = {
            "num_hidden_layers": max(1, spec.layers[-1]),
            "dtype": "float32",
            "attention_invalid_logits_value": _MASKED_LOGIT,
        }
        self.model = Gemma4AudioModel(Gemma4AudioConfig(**_get_tower_fields(spec.config) | overrides))
        self.model.output_proj = nn.Identity()  # it leads to the text model
        self.model.subsample_conv_projection = _Subsampling(self.model.subsample_conv_projection)
        self.model.layers = nn.ModuleList(map(_Layer, self.model.layers))
        filters = Gemma4AudioFeatureExtractor().mel_filters
        self.register_buffer("mel_filters", torch.from_numpy(filters).float(), persistent=False)

    @staticmethod
    def geometry(config: dict[str, Any]) -> Geometry:
        tower = Gemma4AudioConfig(**_get_tower_fields(config))
        return Geometry(
            width=tower.hidden_size, depth=tower.num_hidden_layers, window_samples=_HOP + 1, hop_samples=4 * _HOP
        )

    def get_convolutions(self) -> list[nn.Module]:
        return [self.model.subsample_conv_projection]

    def prefetch_masks(self, masks: Masks, waveforms: SequenceLayout) -> None:
        masks.prefetch(_get_mel_layout(waveforms), _MEL_FRAMES_PER_SECOND, self.mel_filters.shape[1])

    def extract_features(self, waveforms: PackedBatch) -> PackedBatch:
        """Compute Gemma4AudioFeatureExtractor's log-mel on the device, without its truncation at 30 s."""
        layout = _get_mel_layout(waveforms.layout)
        with torch.autocast(layout.device.type, enabled=False):
            spectrum = compute_spectrogram(waveforms.gather_windows(layout, _WINDOW, _HOP, _HOP), _FFT_SIZE)
            return PackedBatch((spectrum @ self.mel_filters + _MEL_FLOOR).log(), layout)

    def embed_features(self, features: PackedBatch, masks: Masks) -> PackedBatch:
        mel = masks.apply(features, _MEL_FRAMES_PER_SECOND)
        return PackedBatch(self.model.subsample_conv_projection(mel, features.layout), features.layout.downsample(4))

    def run_layers(self, inputs: PackedBatch, start: int, stop: int) -> Iterator[Tensor]:
        # Attention works in whole chunks. A last sequence fills the last one.
        layout = inputs.layout
        filler_length = -layout.row_count % self.model.config.attention_chunk_size
        values = F.pad(inputs.values, (0, 0, 0, filler_length))
        filled = PackedBatch(values, layout.with_lengths([*layout.tolist(), filler_length]))
        return (output[: layout.row_count] for output in super().run_layers(filled, start, stop))

    def build_layer_context(self, layout: SequenceLayout) -> _LayerContext:
        config = self.model.config
        chunk_size = config.attention_chunk_size
        left = config.attention_context_left - 1
        right = config.attention_context_right
        queries = torch.arange(chunk_size, device=layout.device)
        distances = queries[:, None] - torch.arange(-left, chunk_size + right, device=layout.device)
        positions = layout.positions.view(-1, chunk_size)
        key_positions = positions[..., None] - distances
        lengths = layout.broadcast(layout.device_lengths).view(-1, chunk_size, 1)
        is_near = torch.where(distances >= 0, distances < left, -distances < right)
        return _LayerContext(
            positions,
            ~is_near | (key_positions < 0) | (key_positions >= lengths),
            self.model.rel_pos_enc(self.mel_filters),
            layout.kernels is Kernels.COMPILED,
        )
