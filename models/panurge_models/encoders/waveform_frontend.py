"""The strided convolutions that wav2vec 2.0 and Pantagruel apply to the waveform, as matrix products on packed audio.

Each utterance is laid out in whole blocks of one hop. The stack then gives one frame for each block, and the frames
whose window passes the end of their utterance are dropped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.ops.kernels import get_compute_dtype
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout
from panurge_models.ops.pointwise import normalize_without_upcast
from panurge_models.transformer import FusedModule, RowFunction

# The first layer has 64 rows for each frame. These keep it within a CPU's cache, and within 1 GB of a GPU.
_CHUNK_FRAMES = {"cpu": 100, "cuda": 8192}
_DEFAULT_CHUNK_FRAMES = 1024
_VARIANCE_EPS = 1e-7
_TENSOR_CORE_ALIGNMENT = 8


def compute_receptive_field(kernel_sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """Return the window and the hop, in samples, of a stack of unpadded convolutions."""
    window = hop = 1
    for kernel_size, stride in zip(kernel_sizes, strides, strict=True):
        window += (kernel_size - 1) * hop
        hop *= stride
    return window, hop


class ConvLayer(NamedTuple):
    conv: nn.Conv1d
    norm: nn.LayerNorm | nn.GroupNorm | None
    """A group norm, allowed in the first layer alone, normalizes each channel over the utterance."""


class WaveformFrontEnd(FusedModule):
    def __init__(
        self, conv_layers: nn.ModuleList, layers: list[ConvLayer], activation: RowFunction, standardizes: bool
    ) -> None:
        """`conv_layers` holds the modules of `layers` under their checkpoint's names."""
        super().__init__()
        self.conv_layers = conv_layers
        self.layers = layers
        self.activation = activation
        self.standardizes = standardizes
        convs = [layer.conv for layer in layers]
        self.window, self.hop = compute_receptive_field(
            [conv.kernel_size[0] for conv in convs], [conv.stride[0] for conv in convs]
        )

    def forward(self, samples: Tensor, layout: SequenceLayout, frames: SequenceLayout) -> Tensor:
        """Map packed `samples` to (rows of `frames`, channels), in the dtype of matrix products."""
        dtype = get_compute_dtype(samples.device)
        blocks = layout.downsample(self.hop)
        with torch.autocast(samples.device.type, enabled=False):
            features = self._convolve_blocks(self._align_samples(samples, layout, blocks), layout, blocks, dtype)
        return features.index_select(0, frames.broadcast(blocks.offsets) + frames.positions)

    def _count_remaining_samples(self, layout: SequenceLayout, blocks: SequenceLayout) -> Tensor:
        """Return (blocks, 1): the samples of each block's utterance from the start of that block."""
        return (blocks.broadcast(layout.device_lengths) - blocks.positions * self.hop)[:, None]

    def _align_samples(self, samples: Tensor, layout: SequenceLayout, blocks: SequenceLayout) -> Tensor:
        """Return (blocks, hop), with zeros past the end of each utterance."""
        aligned = PackedBatch(samples, layout).gather_windows(blocks, self.hop, self.hop)
        if not self.standardizes:
            return aligned
        is_valid = torch.arange(self.hop, device=samples.device) < self._count_remaining_samples(layout, blocks)

        def average_utterances(values: Tensor) -> Tensor:
            return blocks.broadcast(blocks.sum_rows(values.sum(1)) / layout.device_lengths)[:, None]

        centered = (aligned - average_utterances(aligned)) * is_valid
        return centered * (average_utterances(centered.square()) + _VARIANCE_EPS).rsqrt()

    def _convolve_blocks(
        self, aligned: Tensor, layout: SequenceLayout, blocks: SequenceLayout, dtype: torch.dtype
    ) -> Tensor:
        first, first_norm = self.layers[0]
        (kernel_size,) = first.kernel_size
        (stride,) = first.stride
        overlap = -(-(self.window - self.hop) // self.hop)
        flat = F.pad(aligned.flatten(), (0, overlap * self.hop + kernel_size - stride))
        # (blocks + overlap, rows of a block, kernel size)
        windows = flat.unfold(0, kernel_size, stride).unflatten(0, (-1, self.hop // stride))
        # Each as (kernel size x inputs, outputs): with time first, a kernel covers one row of a strided view.
        weights = [layer.conv.weight.permute(2, 1, 0).flatten(0, 1).to(dtype) for layer in self.layers]
        biases = [None if layer.conv.bias is None else layer.conv.bias.to(dtype) for layer in self.layers]
        if isinstance(first_norm, nn.GroupNorm):
            folded = self._fold_group_norm(first_norm, windows[: len(aligned)], layout, blocks)
            weights[0], biases[0] = (tensor.to(dtype) for tensor in folded)
            utterances = F.pad(blocks.sequence_indices, (0, overlap))
        padding = -kernel_size % _TENSOR_CORE_ALIGNMENT
        first_weight = F.pad(weights[0], (0, 0, 0, padding))
        chunk_frames = _CHUNK_FRAMES.get(aligned.device.type, _DEFAULT_CHUNK_FRAMES)
        chunks = []
        for start in range(0, len(aligned), chunk_frames):
            span = slice(start, start + chunk_frames + overlap)
            rows = F.pad(windows[span].to(dtype), (0, padding))
            if first_weight.ndim == 3 and biases[0] is not None:
                hidden = torch.baddbmm(biases[0][utterances[span]], rows, first_weight[utterances[span]]).flatten(0, 1)
            else:
                hidden = F.linear(rows.flatten(0, 1), first_weight.T, biases[0])
            for index, (conv, norm) in enumerate(self.layers):
                if index:
                    hidden = _multiply_strided(hidden, weights[index], biases[index], conv.stride[0])
                if isinstance(norm, nn.LayerNorm):
                    hidden = normalize_without_upcast(hidden, norm)
                hidden = self.activation(hidden)
            chunks.append(hidden[:chunk_frames])
        return torch.cat(chunks)

    def _fold_group_norm(
        self, norm: nn.GroupNorm, windows: Tensor, layout: SequenceLayout, blocks: SequenceLayout
    ) -> tuple[Tensor, Tensor]:
        """Return each utterance's weight and bias of the first convolution followed by `norm`.

        A channel's statistics follow from the covariance of the windows, so its output is never held whole.
        """
        conv = self.layers[0].conv
        # A high-pass filter cancels most of the covariance. MPS has no fp64.
        dtype = torch.float32 if windows.is_mps else torch.float64
        ends = torch.arange(windows.shape[1], device=windows.device) * conv.stride[0] + conv.kernel_size[0]
        is_valid = ends <= self._count_remaining_samples(layout, blocks)
        windows = (windows * is_valid[..., None]).to(dtype)
        counts = blocks.sum_rows(is_valid.sum(1))[:, None, None]
        mean = blocks.sum_rows(windows.sum(1, keepdim=True)) / counts
        covariance = blocks.sum_rows(windows.mT @ windows) / counts - mean.mT * mean
        weight = conv.weight[:, 0].T.to(dtype)
        variance = (weight * (covariance @ weight)).sum(1, keepdim=True).clamp(min=0)
        scaled = weight * norm.weight * (variance + norm.eps).rsqrt()
        return scaled, norm.bias - mean @ scaled


def _multiply_strided(hidden: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Convolve contiguous (time, channels) with `weight`, (kernel size x channels, outputs)."""
    step = stride * hidden.shape[1]
    rows = hidden.flatten().unfold(0, len(weight), step)
    # BLAS reads rows in place only if they do not overlap.
    output = F.linear(rows[:, :step], weight[:step].T, bias)
    for start in range(step, len(weight), step):
        output.addmm_(rows[:, start : start + step], weight[start : start + step])
    return output
