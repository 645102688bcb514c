import pytest

from panurge_models.settings import GREEDY, DecodeSettings
from panurge_models.translator.vocabulary import END
from tests.support.translator import (
    build_tiny_translator,
    compute_next_token_scores,
    pack_states,
    score_all_hypotheses,
)


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
def test_wide_beam_matches_exhaustive_search(length_penalty):
    limits = [4, 3, 4, 2, 4]
    settings = DecodeSettings(beam_size=100, length_penalty=length_penalty)
    distinct_results = set()
    for seed in range(4):
        model, states = build_tiny_translator(seed, 6)
        hypotheses = model.search(*pack_states(states), limits, settings)
        for hypothesis, utterance_states, limit in zip(hypotheses, states, limits, strict=True):
            scores = {
                tokens: score / (len(tokens) + 1) ** length_penalty
                for tokens, score in score_all_hypotheses(model, utterance_states, limit).items()
            }
            assert tuple(hypothesis.tokens) == max(scores, key=scores.get)
            distinct_results.add(tuple(hypothesis.tokens))
    assert len(distinct_results) > 1


def decode_greedily(model, utterance_states, max_tokens):
    """Return the tokens and their log-probabilities. `max_tokens` includes the end token, which is left out."""
    tokens = []
    log_probabilities = []
    while len(tokens) + 1 < max_tokens:
        (scores,) = compute_next_token_scores(model, utterance_states, [tokens])
        token = END + int(scores[-1, END:].argmax())  # the tokens before END are never generated
        if token == END:
            break
        tokens.append(token)
        log_probabilities.append(float(scores[-1, token]))
    return tokens, log_probabilities


@pytest.mark.parametrize("seed", range(5))
def test_beam_size_one_is_greedy_decoding(seed):
    model, states = build_tiny_translator(seed, 8)
    hypotheses = model.search(*pack_states(states), [12] * len(states), GREEDY)
    for hypothesis, utterance_states in zip(hypotheses, states, strict=True):
        expected_tokens, expected_scores = decode_greedily(model, utterance_states, 12)
        assert hypothesis.tokens == expected_tokens
        assert hypothesis.log_probabilities == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.parametrize(("beam_size", "ctc_weight"), [(1, 0), (2, 0), (5, 0), (1, 0.4), (5, 0.4)])
def test_hypothesis_does_not_depend_on_its_batch(beam_size, ctc_weight):
    limits = [9, 20, 5, 14, 3]
    settings = DecodeSettings(beam_size=beam_size, ctc_weight=ctc_weight)
    lengths = set()
    for seed in range(6):
        model, states = build_tiny_translator(seed, 12, translation_ctc_weight=ctc_weight)
        hypotheses = model.search(*pack_states(states), limits, settings)
        for batched, utterance_states, limit in zip(hypotheses, states, limits, strict=True):
            (unbatched,) = model.search(*pack_states([utterance_states]), [limit], settings)
            assert unbatched.tokens == batched.tokens
            lengths.add(len(batched.tokens))
    assert len(lengths) > 3, "utterances must leave the batch at different steps"
