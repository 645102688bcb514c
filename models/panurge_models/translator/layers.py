"""The pre-norm layers of a translator's adapter and decoder. Attribute names are tensor keys."""

from torch import Tensor, nn

from panurge_models.ops.packed_batch import SequenceLayout
from panurge_models.ops.pointwise import Projection
from panurge_models.steno.blocks import ConvolutionMixin
from panurge_models.transformer import (
    BlockConfig,
    BlockWeights,
    DropoutRates,
    PackedContext,
    Sublayer,
    TransformerBlock,
)


class _AttentionProjections(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        # No bias: softmax cancels a bias on the keys, so Adam would only amplify its rounding noise.
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.out = nn.Linear(width, width)


class _SelfAttentionLayer(TransformerBlock):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        rates = DropoutRates(attention_output=dropout, feed_forward_output=dropout)
        super().__init__(BlockConfig(heads, dropout=rates))
        self.attention_norm = nn.LayerNorm(width)
        self.attention = _AttentionProjections(width)
        # Checkpoints name these tensors as in a Sequential whose item 2 is the activation.
        self.feed_forward = nn.ModuleDict(
            {"0": nn.LayerNorm(width), "1": nn.Linear(width, 4 * width), "3": nn.Linear(4 * width, width)}
        )

    def get_weights(self) -> BlockWeights:
        attention = self.attention
        return BlockWeights(
            Sublayer.from_modules(self.attention_norm, attention.query, attention.key_value, attention.out),
            Sublayer.from_modules(*self.feed_forward.values()),  # type: ignore[arg-type]
        )


class AdapterLayer(_SelfAttentionLayer, ConvolutionMixin):
    """A convolution if `kernel_size` is not 0, then self-attention and a feed-forward sublayer."""

    def __init__(self, width: int, heads: int, dropout: float, kernel_size: int = 0) -> None:
        super().__init__(width, heads, dropout)
        if kernel_size:
            self.add_convolution(width, kernel_size, dropout)

    def forward(self, hidden: Tensor, context: PackedContext, layout: SequenceLayout) -> Tensor:  # type: ignore[override]
        if self.has_convolution:
            hidden = self.run_convolution(hidden, layout)
        return super().forward(hidden, context)


class DecoderLayer(_SelfAttentionLayer):
    """Self-attention, cross-attention to the speech, and a feed-forward sublayer."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.speech_norm = nn.LayerNorm(width)
        self.speech_attention = _AttentionProjections(width)

    def get_weights(self) -> BlockWeights:
        attention = self.speech_attention
        cross_attention = Sublayer.from_modules(self.speech_norm, attention.query, attention.out)
        project_memory = Projection.from_modules(attention.key_value)
        return super().get_weights()._replace(cross_attention=cross_attention, project_memory=project_memory)
