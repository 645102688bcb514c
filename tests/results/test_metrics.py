import pytest

from panurge.results.metrics import compute_scores


def test_each_hypothesis_is_scored_against_its_own_reference():
    lines = ["the cat sat on the mat", "dogs bark at night loudly"]
    assert compute_scores(lines, lines, ["bleu"], "").scores["bleu"] == pytest.approx(100)
    assert compute_scores(lines, lines[::-1], ["bleu"], "").scores["bleu"] == 0
