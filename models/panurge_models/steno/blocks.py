"""The blocks of Sténo's reader. Attribute names are the tensor keys of its published weights."""

import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.ops.convolution import PackedConv1d
from panurge_models.ops.packed_batch import SequenceLayout
from panurge_models.ops.pointwise import Dropout
from panurge_models.steno.settings import ReaderSettings
from panurge_models.transformer import (
    BlockConfig,
    BlockWeights,
    DropoutRates,
    PackedContext,
    Sublayer,
    TransformerBlock,
)


class ConvolutionMixin(nn.Module):
    """Gives a block an optional residual sublayer with a depthwise convolution.

    It is a mixin and not a child module, because its tensor keys are directly under the block's.
    """

    has_convolution = False

    def add_convolution(self, width: int, kernel_size: int, dropout: float) -> None:
        self.has_convolution = True
        self.conv_norm = nn.LayerNorm(width)
        self.conv = PackedConv1d(width, kernel_size, groups=width)
        self.conv_out = nn.Linear(width, width)
        self.dropout = Dropout(dropout)

    def run_convolution(self, hidden: Tensor, layout: SequenceLayout) -> Tensor:
        convolved = F.gelu(self.conv(self.conv_norm(hidden), layout))
        return hidden + self.dropout(self.conv_out(convolved))


class ReaderBlock(TransformerBlock, ConvolutionMixin):
    """A pre-norm block: optional self-attention, an optional convolution, then a feed-forward sublayer."""

    OUTPUT_PROJECTIONS = ("attn_out", "conv_out", "mlp_down")

    def __init__(self, settings: ReaderSettings, dropout: float) -> None:
        rates = DropoutRates(attention_output=dropout, feed_forward_output=dropout)
        super().__init__(BlockConfig(settings.heads, dropout=rates))
        width = settings.width
        if settings.heads:
            self.attn_norm = nn.LayerNorm(width)
            self.attn_in = nn.Linear(width, 3 * width)
            self.attn_out = nn.Linear(width, width)
        if settings.block_kernel:
            self.add_convolution(width, settings.block_kernel, dropout)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_up = nn.Linear(width, settings.feed_forward * width)
        self.mlp_down = nn.Linear(settings.feed_forward * width, width)

    def get_weights(self) -> BlockWeights:
        attention = Sublayer.from_modules(self.attn_norm, self.attn_in, self.attn_out) if self.config.heads else None
        return BlockWeights(attention, Sublayer.from_modules(self.mlp_norm, self.mlp_up, self.mlp_down))

    def forward(self, hidden: Tensor, context: PackedContext, layout: SequenceLayout) -> Tensor:  # type: ignore[override]
        weights = self.get_weights()
        if self.has_convolution:
            hidden = self.run_sublayers(hidden, weights._replace(feed_forward=None), context)
            hidden = self.run_convolution(hidden, layout)
            weights = weights._replace(self_attention=None)
        return self.run_sublayers(hidden, weights, context)
