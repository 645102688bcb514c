"""The masks of Sténo's default recipe."""

import pytest
import torch

from panurge_models.masking import CountedMasks


def test_masks_respect_their_max_widths_and_do_not_depend_on_the_batch():
    features = torch.rand(200, 500, 128, generator=torch.Generator().manual_seed(0))
    frame_counts = torch.tensor([500, 400] * 100)
    seeds = [(index,) for index in range(200)]
    masked = CountedMasks(seeds, 10, 0.04, 2, 27)(features, frame_counts, 100)

    is_masked = (masked != features)[::2]  # the utterances without padding
    time_fractions = is_masked.all(2).float().mean(1)
    assert time_fractions.max() <= 0.4
    assert time_fractions.mean() == pytest.approx(0.18, abs=0.02)
    bin_counts = is_masked.all(1).sum(1)
    assert bin_counts.max() <= 54
    assert bin_counts.float().mean() == pytest.approx(25, abs=3)

    unbatched = CountedMasks(seeds[1:2], 10, 0.04, 2, 27)(features[1:2, :400], frame_counts[1:2], 100)
    torch.testing.assert_close(masked[1, :400], unbatched[0])
