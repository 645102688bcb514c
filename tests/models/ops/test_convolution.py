import pytest
import torch
import torch.nn.functional as F
from torch import nn

from panurge_models.ops.convolution import StridedConv1d, convolve
from panurge_models.ops.kernels import Kernels
from panurge_models.ops.packed_batch import SequenceLayout

LENGTHS = [1, 64, 300, 65, 2]


def assert_same_values_and_gradients(actual, expected, inputs):
    results = [(output, *torch.autograd.grad(output.sin().sum(), inputs)) for output in (actual, expected)]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kernels", [Kernels.FAST, Kernels.REFERENCE])
@pytest.mark.parametrize(
    ("kernel_size", "groups", "is_causal"),
    [(128, 3, False), (95, 3, False), (5, 1, False), (15, 12, True), (1, 1, False)],
)
def test_packed_convolution_matches_each_sequence_alone(device, kernels, kernel_size, groups, is_causal):
    torch.manual_seed(0)
    conv = nn.Conv1d(12, 12, kernel_size, groups=groups, device=device)
    values = torch.randn(sum(LENGTHS), 12, device=device, requires_grad=True)
    left_padding = kernel_size - 1 if is_causal else kernel_size // 2
    expected = torch.cat(
        [
            conv(F.pad(sequence.T, (left_padding, kernel_size - 1 - left_padding))).T
            for sequence in values.split(LENGTHS)
        ]
    )
    actual = convolve(values, SequenceLayout(LENGTHS, device, kernels), conv, is_causal)
    assert_same_values_and_gradients(actual, expected, [values, *conv.parameters()])


@pytest.mark.parametrize("stride", [1, 2])
def test_strided_convolution_matches_each_sequence_alone(device, stride):
    torch.manual_seed(0)
    conv = StridedConv1d(6, 4, 3, stride, device=device)
    values = torch.randn(sum(LENGTHS), 6, device=device, requires_grad=True)
    layout = SequenceLayout(LENGTHS, device)
    expected = torch.cat(
        [F.conv1d(sequence.T, conv.weight, conv.bias, stride, 1).T for sequence in values.split(LENGTHS)]
    )
    assert_same_values_and_gradients(conv(values, layout, layout.downsample(stride)), expected, [values, conv.weight])
