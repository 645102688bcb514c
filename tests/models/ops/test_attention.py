"""Every attention kernel against the definition in fp64. Without --gpu, Triton's kernel runs in its interpreter."""

import pytest
import torch

from panurge_models.ops import attention
from panurge_models.ops.attention import AttentionKernel, plan_attention
from panurge_models.ops.kernels import DTYPES, autocast, is_ampere_or_newer
from panurge_models.ops.packed_batch import SequenceLayout
from tests.support.comparison import compute_relative_error

LENGTHS = [70, 1, 131, 64, 9]
HEADS = 2
TOLERANCES = {"fp32": 1e-5, "fp16": 4e-3, "bf16": 3e-2}
MASKS = {
    AttentionKernel.REFERENCE: ["none", "causal", "cross", "chunks", "alibi"],
    AttentionKernel.FLASH: ["none", "causal", "cross"],
    AttentionKernel.EFFICIENT: ["none", "causal", "cross"],
    AttentionKernel.TRITON: ["chunks", "alibi"],
}


def make_case(kernel, mask):
    """Mark a Triton case as slow: its interpreter takes seconds."""
    return pytest.param(kernel, mask, marks=[pytest.mark.slow] if kernel is AttentionKernel.TRITON else [])


CASES = [make_case(kernel, mask) for kernel, masks in MASKS.items() for mask in masks]
DROPOUT_CASES = [
    make_case(AttentionKernel.REFERENCE, "alibi"),
    make_case(AttentionKernel.FLASH, "none"),
    make_case(AttentionKernel.TRITON, "alibi"),
]


@pytest.fixture
def select_kernel(device, monkeypatch):
    def select(kernel, precision):
        if device.type == "cpu":
            is_interpretable = kernel is AttentionKernel.TRITON and precision == "fp16"
            is_supported = kernel is AttentionKernel.REFERENCE or is_interpretable
        elif kernel in (AttentionKernel.FLASH, AttentionKernel.TRITON):
            is_supported = precision != "fp32" and is_ampere_or_newer(device)
        else:
            is_supported = precision != "bf16" or is_ampere_or_newer(device)
        if not is_supported:
            pytest.skip(f"{kernel} does not take {precision} on {device}.")
        monkeypatch.setattr(attention, "select_attention_kernel", lambda *_: kernel)

    return select


def compute_by_definition(queries, keys, values, key_lengths, is_causal=False, chunk_sizes=None, alibi_slopes=None):
    outputs = []
    sequences = zip(queries.split(LENGTHS), keys.split(key_lengths), values.split(key_lengths), strict=True)
    for index, (query, key, value) in enumerate(sequences):
        scores = torch.einsum("qhw,khw->hqk", query.double(), key.double()) / query.shape[2] ** 0.5
        positions = torch.arange(len(query), device=query.device)
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[:, None, None] * (positions[:, None] - positions).abs()
        if is_causal or chunk_sizes:
            chunks = positions // (1 if is_causal else chunk_sizes[index])
            scores = scores.masked_fill(chunks > chunks[:, None], -torch.inf)
        outputs.append(torch.einsum("hqk,khw->qhw", scores.softmax(2), value.double()))
    return torch.cat(outputs)


def build_inputs(mask, precision, width, device):
    torch.manual_seed(0)
    key_lengths = [5, 200, 1, 66, 9] if mask == "cross" else LENGTHS
    queries = torch.randn(sum(LENGTHS), HEADS, width, device=device, dtype=DTYPES[precision], requires_grad=True)
    fused = torch.randn(sum(key_lengths), 2, HEADS, width, device=device, dtype=queries.dtype, requires_grad=True)
    options = {
        "causal": {"is_causal": True},
        "chunks": {"chunk_sizes": [12, 3, 48, 1 << 30, 1]},
        "alibi": {"alibi_slopes": torch.tensor([0.3, 0.02], device=device, requires_grad=True)},
    }
    return queries, fused, key_lengths, options.get(mask, {})


@pytest.mark.parametrize(("precision", "width"), [("fp32", 8), ("fp16", 24), ("bf16", 64)])
@pytest.mark.parametrize(("kernel", "mask"), CASES)
def test_outputs_and_gradients_match_the_definition(device, select_kernel, kernel, mask, precision, width):
    select_kernel(kernel, precision)
    queries, fused, key_lengths, options = build_inputs(mask, precision, width, device)
    inputs = {"queries": queries, "fused": fused} | ({"slopes": options["alibi_slopes"]} if mask == "alibi" else {})
    with autocast(device, precision):
        plan = plan_attention(SequenceLayout(LENGTHS, device), width, SequenceLayout(key_lengths, device), **options)
        actual = plan.attend(queries, *fused.unbind(1))
    expected = compute_by_definition(queries, *fused.unbind(1), key_lengths, **options)
    direction = torch.randn_like(actual)
    actual_tensors, expected_tensors = (
        [output.detach(), *torch.autograd.grad(output, list(inputs.values()), direction.to(output.dtype))]
        for output in (actual, expected)
    )
    for name, left, right in zip(["output", *inputs], actual_tensors, expected_tensors, strict=True):
        # A slope's gradient is a sum of terms that mostly cancel.
        tolerance = TOLERANCES[precision] * (3 if name == "slopes" else 1)
        assert compute_relative_error({name: left.double()}, {name: right.double()}) < tolerance, name


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("kernel", "mask"), DROPOUT_CASES)
def test_dropout_follows_the_seed_and_both_passes_use_one_mask(device, select_kernel, kernel, mask, precision):
    select_kernel(kernel, precision)
    lengths = [32, 27, 32]
    torch.manual_seed(0)
    queries, keys = torch.randn(2, sum(lengths), HEADS, 32, device=device, dtype=DTYPES[precision]).unbind()
    layout = SequenceLayout(lengths, device)
    # With one-hot values, the output is the matrix of attention weights.
    values = torch.eye(32, device=device, dtype=queries.dtype)[layout.positions, None].repeat(1, HEADS, 1)
    inputs = [tensor.requires_grad_() for tensor in (queries, keys, values)]
    slopes = torch.tensor([0.1, 0.02], device=device) if mask == "alibi" else None
    with autocast(device, precision):
        plan = plan_attention(layout, 32, alibi_slopes=slopes)
        weights = plan.attend(*inputs)
        outputs = []
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            outputs.append(plan.attend(*inputs, 0.25))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])
    is_kept = outputs[0] != 0
    assert is_kept[weights != 0].float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert not torch.equal(is_kept[:32], is_kept[-32:])
    assert not torch.equal(is_kept[:, 0], is_kept[:, 1])
    direction = torch.randn_like(weights)
    expected = weights * is_kept / 0.75
    actual_gradients = torch.autograd.grad(outputs[0], inputs[:2], direction, retain_graph=True)
    expected_gradients = torch.autograd.grad(expected, inputs[:2], direction)
    for left, right in zip((outputs[0], *actual_gradients), (expected, *expected_gradients), strict=True):
        assert compute_relative_error({"": left.detach().float()}, {"": right.detach().float()}) < 5e-3
    # The output is linear in the values.
    (value_gradient,) = torch.autograd.grad(outputs[0], values, direction)
    products = [
        (left.float() * right).sum().item() for left, right in ((value_gradient, values), (direction, outputs[0]))
    ]
    assert products[0] == pytest.approx(products[1], abs=0.05)


def test_an_old_gpu_uses_the_efficient_kernel_only_without_dropout(monkeypatch):
    monkeypatch.setattr(attention, "is_ampere_or_newer", lambda _: False)
    layout = SequenceLayout([1], torch.device("cuda"))
    assert attention.select_attention_kernel(layout, 64) is AttentionKernel.EFFICIENT
    assert attention.select_attention_kernel(layout, 64, has_dropout=True) is AttentionKernel.REFERENCE
