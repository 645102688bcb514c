import pytest
import torch

from panurge_models.steno.lattice import select_likely_units
from panurge_models.steno.symbols import BLANK
from tests.support.steno import make_lattice


@pytest.mark.parametrize("unit_count", [3, 128, 129, 30_002])
@pytest.mark.parametrize("min_log_probability", [-5.0, 0.0])
def test_likely_units_match_a_comparison_of_all_logits(unit_count, min_log_probability):
    scales = torch.arange(1, 41)[:, None] / 4
    logits = torch.randn(40, unit_count, generator=torch.Generator().manual_seed(0)) * scales
    logits[-1, -1] = 99
    scores = logits.log_softmax(1)
    is_selected = (scores >= min_log_probability) | (scores == scores.amax(1, keepdim=True))
    expected = (*is_selected.nonzero(as_tuple=True), scores[is_selected])
    torch.testing.assert_close(select_likely_units(logits, min_log_probability), expected)

    _, units_after_divergence, _ = select_likely_units(logits * torch.nan, min_log_probability)
    assert units_after_divergence.tolist() == [BLANK] * 40


def test_lag_is_subtracted_from_word_times_down_to_zero():
    texts = ["", "", " a", " Paris"]
    words = make_lattice(texts, " a", *[""] * 9, " Paris").words(texts, 25, lag_seconds=0.12)
    assert [word["start"] for word in words] == pytest.approx([0, 0.28])
