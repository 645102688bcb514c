"""Sténo's layer mix, reader and output layer. Attribute names are the tensor keys of its published weights."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load
from torch import Tensor, nn

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.kinds import Texts
from panurge_models.model import Head
from panurge_models.ops.attention import plan_attention
from panurge_models.ops.convolution import PackedConv1d
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout
from panurge_models.ops.pointwise import Dropout
from panurge_models.ops.seeded_random import Seeds, Stream, sample_uniform
from panurge_models.settings import DecodeSettings
from panurge_models.steno.blocks import ReaderBlock
from panurge_models.steno.ctc_loss import UnitHead, get_slice_frames
from panurge_models.steno.lattice import MIN_LOG_PROBABILITY, Lattice, select_likely_units
from panurge_models.steno.settings import StenoSettings
from panurge_models.steno.symbols import INITIAL_ROWS_FILE, SPECIAL_SYMBOLS
from panurge_models.steno.vocabulary import UnitVocabulary, compute_outputs_per_frame
from panurge_models.transformer import PackedContext
from panurge_models.words import Word

# An attention chunk is 1 to _MAX_CHUNK_MULTIPLE times _CHUNK_SECONDS long: 12 to 48 frames of Gemma's audio tower.
_CHUNK_SECONDS = 0.48
_MAX_CHUNK_MULTIPLE = 4
_UNLIMITED_CHUNK_FRAMES = 1 << 30
# On a causal encoder, CTC emits a unit about this long after it is spoken. Word times are corrected by it.
_CAUSAL_LAG_SECONDS = 0.12


class _WeightedLayerSum(torch.autograd.Function):
    """Sums `states`, (frames, layers, width), over its layers in fp32, without an fp32 copy of all of them."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(states, weights)
        mixed = states.new_zeros(states[:, 0].shape, dtype=torch.float32)
        for layer, weight in zip(states.unbind(1), weights, strict=True):
            mixed.addcmul_(layer, weight)
        return mixed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor]:
        states, weights = ctx.saved_tensors
        (gradient,) = gradients
        weights_gradient = torch.stack([layer.float().flatten() @ gradient.flatten() for layer in states.unbind(1)])
        if not ctx.needs_input_grad[0]:
            return None, weights_gradient
        states_gradient = torch.stack([(gradient * weight).to(states.dtype) for weight in weights], dim=1)
        return states_gradient, weights_gradient


class Steno(Head):
    """A CTC recognizer: a learned mix of the encoder's layers, the reader's blocks, and one output row per unit."""

    takes_packed_states = True
    pads_batches = False

    def __init__(self, settings: StenoSettings, encoder: EncoderSpec, units: UnitVocabulary) -> None:
        super().__init__()
        reader = settings.reader
        self.units = units
        self.chunked_fraction = settings.chunked_share if reader.heads else 0
        self.chunk_frames = round(_CHUNK_SECONDS * encoder.frames_per_second)
        self.head_width = reader.width // max(1, reader.heads)
        self.outputs_per_frame = compute_outputs_per_frame(settings, encoder.frames_per_second)
        self.outputs_per_second = self.outputs_per_frame * encoder.frames_per_second
        self.lag_seconds = _CAUSAL_LAG_SECONDS if encoder.is_causal else 0.0

        self.mix_logits = nn.Parameter(torch.zeros(len(encoder.layers)))
        self.norm_in = nn.LayerNorm(encoder.width)
        self.input_dropout = Dropout(settings.input_dropout)
        self.proj_in = nn.Linear(encoder.width, reader.width)
        self.causal_conv = PackedConv1d(reader.width, reader.kernel, groups=reader.width, is_causal=True)
        self.blocks = nn.ModuleList(ReaderBlock(reader, settings.dropout) for _ in range(reader.layers))
        self.norm_out = nn.LayerNorm(reader.width)
        self.proj_text = nn.Linear(reader.width, self.outputs_per_frame * reader.text_width)
        self.head = UnitHead(reader.text_width, len(units.symbols))
        if INITIAL_ROWS_FILE in units.files:
            self.head.weight.data[len(SPECIAL_SYMBOLS) :] = load(units.files[INITIAL_ROWS_FILE])["rows"]

    def initialize_from_same_kind(self, weights: Mapping[str, Tensor]) -> None:
        """Load `weights`. Blocks that they lack start as the identity, with output projections of zero."""
        new_weights = {}
        for index, block in enumerate(self.blocks):
            prefix = f"blocks.{index}."
            if f"{prefix}mlp_up.weight" in weights:
                continue
            for name, tensor in block.state_dict().items():
                is_output_projection = name.partition(".")[0] in ReaderBlock.OUTPUT_PROJECTIONS
                new_weights[prefix + name] = torch.zeros_like(tensor) if is_output_projection else tensor
        self.load_state_dict({**weights, **new_weights})

    def run_reader(self, states: Tensor, frames: SequenceLayout, seeds: Seeds = ()) -> Tensor:
        """Return the reader's output, (frames, width). Attention is chunked only if `seeds` is given."""
        mixed = _WeightedLayerSum.apply(states, self.mix_logits.softmax(0))
        hidden = self.proj_in(self.input_dropout(self.norm_in(mixed))).float()
        hidden = hidden + F.gelu(self.causal_conv(hidden, frames))
        chunk_sizes = self._sample_chunk_sizes(seeds)
        context = PackedContext(plan_attention(frames, self.head_width, chunk_sizes=chunk_sizes))
        for block in self.blocks:
            hidden = block(hidden, context, frames)
        return self.norm_out(hidden)

    def compute_outputs(self, states: Tensor, frames: SequenceLayout, seeds: Seeds = ()) -> PackedBatch:
        """Return the input of the output layer, (outputs, text width)."""
        outputs = self.proj_text(self.run_reader(states, frames, seeds)).view(-1, self.head.in_features)
        return PackedBatch(outputs, frames.with_lengths(frames.lengths * self.outputs_per_frame))

    def _sample_chunk_sizes(self, seeds: Seeds) -> list[int] | None:
        """Return each utterance's attention chunk size in frames, sampled from its own seed."""
        if not seeds or not self.chunked_fraction:
            return None
        chunking_samples, size_samples = sample_uniform(seeds, Stream.ATTENTION_CHUNKS, 2).T
        multiples = 1 + (size_samples * _MAX_CHUNK_MULTIPLE).astype(int)
        is_chunked = chunking_samples < self.chunked_fraction
        return np.where(is_chunked, self.chunk_frames * multiples, _UNLIMITED_CHUNK_FRAMES).tolist()

    def forward(
        self, states: Tensor, frames: SequenceLayout, texts: Sequence[Texts], label_smoothing: float, seeds: Seeds
    ) -> tuple[Tensor, int]:
        outputs = self.compute_outputs(states, frames, seeds)
        labels = [self.units.encode(text.transcript) for text in texts]
        return self.head(outputs.values, outputs.layout, labels), sum(map(len, labels))

    def compute_lattices(
        self, states: Tensor, frames: SequenceLayout, min_log_probability: float = MIN_LOG_PROBABILITY
    ) -> list[Lattice]:
        """Return each utterance's lattice: the best unit of each output, and all that reach `min_log_probability`."""
        outputs = self.compute_outputs(states, frames)
        slice_frames = get_slice_frames(self.head.out_features, frames.device)
        slices = []
        for index, hidden in enumerate(outputs.values.split(slice_frames)):
            slice_rows, slice_units, slice_scores = select_likely_units(
                F.linear(hidden, self.head.weight, self.head.bias), min_log_probability
            )
            slices.append((slice_rows + index * slice_frames, slice_units, slice_scores))
        rows, units, scores = (torch.cat(column).cpu().numpy() for column in zip(*slices, strict=True))

        row_offsets = outputs.layout.host_offsets
        entry_ranges = itertools.pairwise(np.searchsorted(rows, row_offsets))
        return [
            Lattice(rows[start:stop] - row_offset, units[start:stop], scores[start:stop])
            for row_offset, (start, stop) in zip(row_offsets[:-1], entry_ranges, strict=True)
        ]

    def words(self, states: Tensor, frames: SequenceLayout, settings: DecodeSettings) -> list[list[Word]]:
        # Greedy decoding needs only the best unit of each output.
        lattices = self.compute_lattices(states, frames, MIN_LOG_PROBABILITY if settings.lm else 0)
        paths = [self._search_path(lattice, settings, states.device) for lattice in lattices]
        return [path.words(self.units.texts, self.outputs_per_second, self.lag_seconds) for path in paths]

    def _search_path(self, lattice: Lattice, settings: DecodeSettings, device: torch.device) -> Lattice:
        if not settings.lm:
            return lattice.find_best_path()  # an output may have several best units
        # These modules import KenLM and pyctcdecode, which are optional.
        if settings.llm_weight:
            from panurge_models.steno.rescoring import search_rescored_path

            return search_rescored_path(lattice, self.units.texts, settings, device)
        from panurge_models.steno.lm_decoder import search_best_path

        return search_best_path(lattice, self.units.texts, settings)
