import pytest
import torch

from panurge_models.masking import CountedMasks, FractionMasks
from panurge_models.ops.packed_batch import PackedBatch

LENGTHS = [1, 2, 3, 19, 20, 21, 150, 1500]


def get_masked_entries(masks, lengths):
    generator = torch.Generator().manual_seed(0)
    features = PackedBatch.from_sequences([1 + torch.rand(length, 64, generator=generator) for length in lengths])
    return features.with_values(masks.apply(features, 50) != features.values).split()


@pytest.mark.parametrize(
    ("mask_class", "settings"),
    [(FractionMasks, (0.3, 0.2, 0.2)), (FractionMasks, (1, 1, 0)), (CountedMasks, (3, 0.2, 2, 9))],
)
def test_an_utterance_has_the_same_masks_in_any_batch(mask_class, settings):
    seeds = [(5, index) for index in range(len(LENGTHS))]
    batched = get_masked_entries(mask_class(seeds, *settings), LENGTHS)
    assert batched[-1].any()
    assert not batched[-1].all()
    for seed, length, expected in zip(seeds, LENGTHS, batched, strict=True):
        assert torch.equal(get_masked_entries(mask_class([seed], *settings), [length])[0], expected)


def test_fraction_masks_are_whole_spans_that_reach_both_ends():
    seeds = [(index,) for index in range(2000)]
    masked = torch.stack(get_masked_entries(FractionMasks(seeds, 0.25, 0.2, 0), [100] * len(seeds)))[..., 0]
    assert set(masked.sum(1).tolist()) == {20, 30}
    assert masked.float().mean() == pytest.approx(0.25, abs=0.005)
    assert masked[:, 0].any()
    assert masked[:, -1].any()


@pytest.mark.parametrize("fraction", [0.05, 0.5])
def test_masked_fraction_equals_the_setting(fraction):
    features = torch.ones(400, 150, 64)
    frames = torch.full((400,), 150)
    seeds = [(index,) for index in range(400)]
    for masks in (FractionMasks(seeds, fraction, 0.2, 0), FractionMasks(seeds, 0, 0.2, fraction)):
        assert 1 - masks(features, frames, 50).mean() == pytest.approx(fraction, rel=0.1)
    assert features.all(), "the input, which may belong to a cache, was modified"
