import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from panurge_models.ops.packed_batch import SequenceLayout
from panurge_models.steno import ctc_loss

LABELS = [[5, 5, 7, 2], [9], [3, 9]]


def make_loss_inputs(unit_count, first_frame_count, width=8):
    """Return an output layer, and the packed input and layout of three utterances."""
    torch.manual_seed(0)
    head = ctc_loss.UnitHead(width, unit_count)
    layout = SequenceLayout([first_frame_count, 9, 4])
    return head, torch.randn(layout.row_count, width, requires_grad=True), layout


class OutputSizeRecorder(TorchDispatchMode):
    """Records the largest number of elements that any operator returns."""

    max_size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.max_size = max(self.max_size, result.numel())
        return result


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_sliced_loss_has_the_value_and_gradients_of_pytorch_ctc(monkeypatch, dtype, tolerance):
    monkeypatch.setattr(ctc_loss, "MAX_SLICE_ELEMENTS", 7 * 50)
    head, hidden, layout = make_loss_inputs(50, 20)
    scores = pad_sequence(F.linear(hidden, head.weight, head.bias).log_softmax(-1).split(layout.tolist()))
    targets = torch.tensor([label for row in LABELS for label in row])
    expected = F.ctc_loss(scores, targets, layout.tolist(), [len(row) for row in LABELS], reduction="sum")
    actual = head(hidden.to(dtype), layout, LABELS)
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance)

    inputs = [hidden, head.weight, head.bias]
    gradient_pairs = zip(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs), strict=True)
    for actual_gradient, expected_gradient in gradient_pairs:
        assert (actual_gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


@pytest.mark.slow
def test_loss_never_materializes_all_logits():
    unit_count = 30_002
    frame_count = 1500
    head, hidden, layout = make_loss_inputs(unit_count, frame_count)
    with OutputSizeRecorder() as recorder:
        head(hidden.bfloat16(), layout, LABELS).backward()
    assert 1e6 < recorder.max_size <= ctc_loss.MAX_SLICE_ELEMENTS
    assert recorder.max_size < frame_count * unit_count / 5
