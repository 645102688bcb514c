"""A translator's decoder, run one token at a time for beam search."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from panurge_models.ops.decoding_cache import CrossAttentionCache, SelfAttentionCache
from panurge_models.ops.packed_batch import PackedBatch
from panurge_models.ops.pointwise import Projection
from panurge_models.transformer import BlockWeights, RowFunction, TransformerBlock, compute_sinusoids, run_block
from panurge_models.translator.vocabulary import START, UNKNOWN


def embed_tokens(embedding: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
    """Return the decoder's input for `tokens` at `positions`."""
    width = embedding.shape[1]
    return embedding.index_select(0, tokens) * width**0.5 + compute_sinusoids(positions, width)


class _CachedContext(NamedTuple):
    """The attention context of one layer for one decoding step."""

    layer_index: int
    token_cache: SelfAttentionCache
    speech_cache: CrossAttentionCache

    def attend_to_self(self, projected: Tensor, dropout: float) -> Tensor:
        return self.token_cache.attend(self.layer_index, projected[:, 0], projected[:, 1:])

    def attend_to_memory(self, queries: Tensor, weights: BlockWeights) -> Tensor:
        return self.speech_cache.attend(self.layer_index, queries)


class DecoderStepper:
    """A `Stepper` for the decoder made of `embedding`, `layers` and `norm`, which attends to `speech`.

    Its caches hold `beam_size` rows for each utterance from the first token on, so that no step changes a shape.
    """

    def __init__(
        self,
        embedding: Tensor,
        layers: Sequence[TransformerBlock],
        norm: nn.LayerNorm,
        speech: PackedBatch,
        beam_size: int,
    ) -> None:
        layout = speech.layout
        self.embedding = embedding
        self.norm = norm
        self.beam_size = beam_size
        self.config = layers[0].get_config()
        heads = self.config.heads
        head_width = embedding.shape[1] // heads

        def prepare_projection(projection: Any) -> RowFunction:
            return projection.prepare_for_decoding(layout.kernels)

        self.project_output = prepare_projection(Projection((embedding,), (None,)))
        self.layers = []
        keys_values = []
        for layer in layers:
            weights = layer.get_weights()
            assert weights.project_memory is not None
            keys_values.append(weights.project_memory(speech.values).unflatten(1, (2, heads, head_width)))
            self.layers.append(weights.map_projections(prepare_projection))
        self.speech_cache = CrossAttentionCache(keys_values, layout, beam_size)
        self.token_cache = SelfAttentionCache(len(layers), heads, head_width, layout, beam_size)
        self.position = torch.zeros(1, dtype=torch.long, device=layout.device)
        self.supports_cuda_graph = self.speech_cache.is_packed
        # The search has a single hypothesis for each utterance until it first calls `keep`.
        self.has_one_row_per_utterance = True

    def reserve(self, token_count: int) -> bool:
        return self.token_cache.reserve(token_count)

    def log_probabilities(self, last_tokens: Tensor | None) -> Tensor:
        if last_tokens is None:
            last_tokens = self.position.new_full([len(self.speech_cache.layout) * self.beam_size], START)
        hidden = embed_tokens(self.embedding, last_tokens, self.position)
        self.token_cache.begin_step()
        for index, weights in enumerate(self.layers):
            hidden = run_block(hidden, weights, self.config, _CachedContext(index, self.token_cache, self.speech_cache))
        self.token_cache.end_step()
        self.position += 1
        if self.has_one_row_per_utterance:
            hidden = hidden[:: self.beam_size]
        scores = self.project_output(self.norm(hidden)).log_softmax(-1, dtype=torch.float32)
        scores[:, UNKNOWN].fill_(-math.inf)
        scores[:, START].fill_(-math.inf)
        return scores

    def keep(self, rows: Tensor, utterances: Tensor | None) -> None:
        self.token_cache.select_rows(rows * self.beam_size if self.has_one_row_per_utterance else rows, utterances)
        self.has_one_row_per_utterance = False
        if utterances is not None:
            self.speech_cache.select_utterances(utterances.cpu().numpy())
