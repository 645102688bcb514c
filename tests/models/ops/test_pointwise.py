import pytest
import torch
from torch import nn

from panurge_models.ops import pointwise
from panurge_models.ops.kernels import Kernels
from panurge_models.ops.pointwise import Projection


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_drops_its_fraction_keeps_the_mean_and_follows_the_seed(device, probability, is_compiled):
    backend = "inductor" if device.type == "cuda" else "eager"
    apply_dropout = (
        torch.compile(pointwise.apply_dropout, backend=backend, dynamic=False)
        if is_compiled
        else pointwise.apply_dropout
    )
    values = torch.ones(1001, 999, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = (apply_dropout(values, probability) for _ in range(2))
    assert (first == 0).float().mean().item() == pytest.approx(probability, abs=2e-3)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(probability**2, abs=2e-3)
    is_dropped = (first == 0).float()
    for dimension in (0, 1):
        # Neighbours are independent, and rows and columns vary as binomial samples do.
        assert (is_dropped * is_dropped.roll(1, dimension)).mean().item() == pytest.approx(probability**2, abs=2e-3)
        variance = is_dropped.mean(dimension).var().item()
        assert variance == pytest.approx(probability * (1 - probability) / 1000, rel=0.2)
    assert first.mean().item() == pytest.approx(1, abs=4e-3)
    assert torch.equal(torch.autograd.grad(first.sum(), values)[0], first)
    torch.manual_seed(1)
    assert torch.equal(apply_dropout(values, probability), first)


@torch.no_grad()
def test_a_prepared_projection_concatenates_its_layers(device):
    torch.manual_seed(0)
    layers = nn.Linear(256, 256, device=device), nn.Linear(256, 512, bias=False, device=device)
    values = torch.randn(5, 256, device=device)
    actual = Projection.from_modules(*layers).prepare_for_decoding(Kernels.FAST)(values)
    torch.testing.assert_close(actual, torch.cat([layer(values) for layer in layers], dim=1))
