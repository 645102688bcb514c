"""Convolutions over the time of packed sequences. No sequence reads another, and no length needs a plan of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.ops.kernels import Kernels, get_compute_dtype, round_up_size
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout

_MIN_FFT_KERNEL_SIZE = 64


def convolve(values: Tensor, layout: SequenceLayout, conv: nn.Conv1d, is_causal: bool = False) -> Tensor:
    """Apply `conv`, with stride 1 and zero padding, to (rows, channels). The output has the same rows.

    The sequences are laid out with zeros between them, in a buffer whose length is rounded up.
    """
    weight = conv.weight
    kernel_size = weight.shape[2]
    left_padding = kernel_size - 1 if is_causal else kernel_size // 2
    rows = torch.arange(len(values), device=values.device) + layout.sequence_indices * left_padding
    length = round_up_size(len(values) + left_padding * (len(layout) - 1))
    values = values.to(get_compute_dtype(values.device))
    buffer = values.new_zeros(length + kernel_size - 1, values.shape[1]).index_copy(0, rows + left_padding, values)
    if kernel_size >= _MIN_FFT_KERNEL_SIZE and layout.kernels is not Kernels.REFERENCE:
        output = _convolve_by_fft(buffer, weight, conv.groups).index_select(0, rows)
        return output if conv.bias is None else output + conv.bias
    # As a channels-last image of height 1, the buffer needs no transposition.
    image = buffer[None, None].permute(0, 3, 1, 2)
    kernel = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    return (
        F.conv2d(image, kernel, conv.bias, groups=conv.groups).permute(0, 2, 3, 1).flatten(0, 2).index_select(0, rows)
    )


def _convolve_by_fft(buffer: Tensor, weight: Tensor, groups: int) -> Tensor:
    """Compute an unpadded grouped convolution by overlap-save, in fp32."""
    kernel_size = weight.shape[2]
    # A CPU's batches are small, so transforming the filters dominates, and shorter transforms are faster.
    fft_size = kernel_size * 3 // 2 if buffer.is_cpu else kernel_size * 4
    hop = fft_size - kernel_size + 1
    with torch.autocast(buffer.device.type, enabled=False):
        blocks = F.pad(buffer.float(), (0, 0, 0, -(len(buffer) - kernel_size + 1) % hop)).unfold(0, fft_size, hop)
        # (frequencies, groups, inputs, blocks) and (frequencies, groups, outputs, inputs)
        spectra = torch.fft.rfft(blocks).unflatten(1, (groups, -1)).permute(3, 1, 2, 0)
        filters = torch.fft.rfft(weight.float(), fft_size).conj().unflatten(0, (groups, -1)).permute(3, 0, 1, 2)
        output = torch.fft.irfft((filters @ spectra).permute(3, 1, 2, 0), fft_size)
    return output[..., :hop].flatten(1, 2).transpose(1, 2).flatten(0, 1)


def compute_spectrogram(windows: Tensor, fft_size: int) -> Tensor:
    """Map (frames, samples) to the magnitudes of their Hann-windowed spectra, (frames, fft_size // 2 + 1)."""
    frame_count, window_size = windows.shape
    tapered = windows * torch.hann_window(window_size, device=windows.device)
    padded = F.pad(tapered, (0, fft_size - window_size, 0, round_up_size(frame_count) - frame_count))
    return torch.fft.rfft(padded)[:frame_count].abs()


class PackedConv1d(nn.Conv1d):
    """A width-preserving `nn.Conv1d` on packed rows."""

    def __init__(self, width: int, kernel_size: int, groups: int = 1, is_causal: bool = False) -> None:
        super().__init__(width, width, kernel_size, groups=groups)
        self.is_causal = is_causal

    def forward(self, values: Tensor, layout: SequenceLayout) -> Tensor:  # type: ignore[override]
        return convolve(values, layout, self, self.is_causal)


class StridedConv1d(nn.Conv1d):
    """An ungrouped `nn.Conv1d` with an odd, centered kernel, as one matrix product on packed rows."""

    def forward(self, values: Tensor, layout: SequenceLayout, target: SequenceLayout) -> Tensor:  # type: ignore[override]
        """`target` is `layout` downsampled by the stride."""
        (kernel_size,) = self.kernel_size
        windows = PackedBatch(values, layout).gather_windows(target, kernel_size, self.stride[0], kernel_size // 2)
        return F.linear(windows.flatten(1), self.weight.transpose(1, 2).flatten(1), self.bias)
