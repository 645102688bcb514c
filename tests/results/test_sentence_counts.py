import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU, CHRF

from panurge.results.metrics import compute_scores
from panurge.results.sentence_counts import (
    compute_jackknife_scores,
    compute_scores_from_counts,
    compute_sentence_counts,
)
from tests.support.sweeps import corrupt_words, make_sentences

METRICS = ["bleu", "chrf", "wer", "cer", "cased_wer", "cased_cer"]
LINES = st.lists(st.sampled_from(["a", "b", "Été", "l'eau", "12", ",", "..."]), max_size=7).map(" ".join)


@given(st.lists(st.tuples(LINES, LINES), max_size=4), st.sampled_from(METRICS))
def test_counts_sum_to_the_stored_score_even_for_short_or_empty_lines(pairs, metric):
    hypotheses, references = zip(*pairs, ("", "mot"), strict=True)
    total = compute_sentence_counts(metric, hypotheses, references).sum(0, keepdims=True)
    assert compute_scores_from_counts(metric, total)[0] == pytest.approx(
        compute_scores(hypotheses, references, [metric], "").scores[metric]
    )


@pytest.mark.parametrize(("metric", "scorer"), [("bleu", BLEU()), ("chrf", CHRF())])
def test_jackknife_score_matches_sacrebleu_without_that_cluster(metric, scorer):
    references = np.array(make_sentences(30))
    hypotheses = np.array(["", "a", *corrupt_words(references[2:], 0.5, 1)])
    labels = np.arange(30) % 7
    actual = compute_jackknife_scores(
        metric, compute_sentence_counts(metric, hypotheses.tolist(), references.tolist()), labels
    )
    expected = [
        scorer.corpus_score(hypotheses[labels != label].tolist(), [references[labels != label].tolist()]).score
        for label in range(7)
    ]
    assert actual == pytest.approx(expected, abs=1e-9)
    assert actual.std() > 0.1


@pytest.mark.parametrize("metric", METRICS)
def test_greedy_metric_has_the_formula_of_its_base_metric(metric):
    references = make_sentences(10)
    hypotheses = corrupt_words(references, 0.3, 1)
    sums = compute_sentence_counts(f"greedy_{metric}", hypotheses, references).sum(0, keepdims=True)
    expected = compute_scores(hypotheses, references, [metric], "").scores[metric]
    assert compute_scores_from_counts(f"greedy_{metric}", sums)[0] == pytest.approx(expected)
