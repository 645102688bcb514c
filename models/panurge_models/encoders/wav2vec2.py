"""wav2vec 2.0 (LeBenchmark, XLS-R, MMS), HuBERT, data2vec and WavLM.

transformers builds the parameters, so that every published checkpoint loads. The computation is Panurge's.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from panurge_models.encoders.base import StagedEncoder, get_public_fields
from panurge_models.encoders.spec import EncoderSpec, Geometry
from panurge_models.encoders.waveform_frontend import ConvLayer, WaveformFrontEnd, compute_receptive_field
from panurge_models.masking import Masks
from panurge_models.ops.convolution import convolve
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout, make_valid_frame_mask
from panurge_models.transformer import (
    BlockConfig,
    BlockWeights,
    DropoutRates,
    FusedModule,
    PackedContext,
    Sublayer,
    TransformerBlock,
    get_activation,
    plan_self_attention,
)


class _Block(TransformerBlock):
    attention: Any
    feed_forward: Any
    layer_norm: nn.LayerNorm
    final_layer_norm: nn.LayerNorm
    adapter_layer: nn.Module
    """MMS has one after each block."""

    def __init__(self, layer: nn.Module, config: BlockConfig) -> None:
        super().__init__(config)
        self.adopt_children(layer)
        self.has_adapter = hasattr(self, "adapter_layer")

    def get_weights(self) -> BlockWeights:
        attention = self.attention
        projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj
        return BlockWeights(
            Sublayer.from_modules(self.layer_norm, *projections),
            Sublayer.from_modules(
                self.final_layer_norm, self.feed_forward.intermediate_dense, self.feed_forward.output_dense
            ),
        )

    def forward(self, hidden: Tensor, context: PackedContext) -> Tensor:
        hidden = super().forward(hidden, context)
        return hidden + self.adapter_layer(hidden) if self.has_adapter else hidden


class _PositionalConvolutions(FusedModule):
    """One long convolution or, in data2vec, several short ones that are each normalized."""

    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.adopt_children(embedding)

    def forward(self, hidden: Tensor, layout: SequenceLayout) -> Tensor:
        stages: Any = getattr(self, "layers", [self])
        for stage in stages:
            if hasattr(stage, "batch_norm"):
                hidden = stage.batch_norm(hidden)
            hidden = convolve(hidden, layout, stage.conv)
            if hasattr(stage, "layer_norm"):
                hidden = stage.layer_norm(hidden)
            hidden = stage.activation(hidden)
        return hidden


class Wav2Vec2Encoder(StagedEncoder):
    WEIGHTS_MARKER = "feature_projection.projection.weight"
    CUTS = frozenset({"convolutions", "lower layers"})

    def __init__(self, spec: EncoderSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        overrides = {
            "num_hidden_layers": max(1, spec.layers[-1]),
            "add_adapter": False,
            "mask_time_prob": 0.0,
            "mask_feature_prob": 0.0,
            "gradient_checkpointing": False,
        }
        config = AutoConfig.for_model(**get_public_fields(spec.config) | overrides)
        self.is_pre_norm = getattr(config, "do_stable_layer_norm", False) and spec.model_type != "data2vec-audio"
        self.model = AutoModel.from_config(config, dtype="float32", trust_remote_code=False)
        self.model.register_buffer("masked_spec_embed", None)
        conv_layers = self.model.feature_extractor.conv_layers
        self.model.feature_extractor = WaveformFrontEnd(
            conv_layers,
            [ConvLayer(layer.conv, getattr(layer, "layer_norm", None)) for layer in conv_layers],
            get_activation(config.feat_extract_activation),
            standardizes=spec.preprocessor.get("do_normalize", True),
        )
        encoder = self.model.encoder
        encoder.pos_conv_embed = _PositionalConvolutions(encoder.pos_conv_embed)
        if self.is_pre_norm and spec.layers[-1] < spec.depth:
            encoder.layer_norm = nn.Identity()
        encoder.layers = self._convert_layers(encoder.layers, config)

    def _convert_layers(self, layers: nn.ModuleList, config: Any) -> nn.ModuleList:
        dropout = DropoutRates(
            config.attention_dropout, config.hidden_dropout, config.activation_dropout, config.hidden_dropout
        )
        block = BlockConfig(config.num_attention_heads, self.is_pre_norm, get_activation(config.hidden_act), dropout)
        return nn.ModuleList(_Block(layer, block) for layer in layers)

    @staticmethod
    def geometry(config: dict[str, Any]) -> Geometry:
        parsed = AutoConfig.for_model(**get_public_fields(config))
        window, hop = compute_receptive_field(parsed.conv_kernel, parsed.conv_stride)
        return Geometry(
            width=parsed.hidden_size, depth=parsed.num_hidden_layers, window_samples=window, hop_samples=hop
        )

    def load_weights(self, weights: dict[str, Tensor]) -> list[str]:
        # The embedding of a masked frame in pretraining. Fine-tuned checkpoints often lack it.
        if "masked_spec_embed" in weights:
            self.model.masked_spec_embed = weights["masked_spec_embed"].float().clone()
        return super().load_weights(weights)

    def get_layers(self) -> Sequence[nn.Module]:
        return self.model.encoder.layers

    def get_convolutions(self) -> list[nn.Module]:
        return [self.model.feature_extractor]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Some HuBERT models have a batch norm here, whose statistics would tie an utterance to its batch.
        self.model.encoder.pos_conv_embed.eval()
        return self

    def extract_features(self, waveforms: PackedBatch) -> PackedBatch:
        frames = self.get_frame_layout(waveforms)
        return PackedBatch(self.model.feature_extractor(waveforms.values, waveforms.layout, frames), frames)

    def embed_features(self, features: PackedBatch, masks: Masks) -> PackedBatch:
        encoder = self.model.encoder
        projected = self.model.feature_projection(features.values.float())
        hidden = features.with_values(projected[0] if isinstance(projected, tuple) else projected)
        masked = masks.apply(hidden, self.spec.frames_per_second, self.model.masked_spec_embed)
        summed = masked.float() + encoder.pos_conv_embed(masked, features.layout)
        return features.with_values(encoder.dropout(summed if self.is_pre_norm else encoder.layer_norm(summed)))

    def build_layer_context(self, layout: SequenceLayout) -> PackedContext:
        return plan_self_attention(self.get_layers(), layout, self.spec.width)

    def normalize_output(self, hidden: Tensor) -> Tensor:
        return self.model.encoder.layer_norm(hidden) if self.is_pre_norm else hidden


class WavLMEncoder(Wav2Vec2Encoder):
    """Its gated relative position bias does not fit the shared block, so transformers' layers run on padded frames."""

    PADS_BATCHES = True
    # The first layer computes the position bias of all.
    CUTS = frozenset({"convolutions"})

    def _convert_layers(self, layers: nn.ModuleList, config: Any) -> nn.ModuleList:
        return layers

    def get_zero3_leaf_modules(self) -> list[nn.Module]:
        return [*super().get_zero3_leaf_modules(), *self.get_layers()]

    def run_layers(self, inputs: PackedBatch, start: int, stop: int) -> Iterator[Tensor]:
        hidden, lengths = inputs.to_padded()
        is_valid = make_valid_frame_mask(lengths, hidden)
        position_bias = None
        for layer in self.get_layers()[start:stop]:
            hidden, position_bias = layer(hidden, attention_mask=is_valid, position_bias=position_bias)
            yield inputs.layout.unpad(hidden)
