import pytest
import torch
import torch.nn.functional as F

from panurge_models.settings import DecodeSettings
from panurge_models.translator.ctc_prefix_scorer import CtcPrefixScorer
from panurge_models.translator.vocabulary import END, START, UNKNOWN
from tests.support.translator import build_tiny_translator, pack_states, score_all_hypotheses


def compute_ctc_score(logits, tokens):
    """Return the log-probability of `tokens` according to PyTorch's CTC loss."""
    targets = torch.tensor([tokens], dtype=torch.long)
    return -float(F.ctc_loss(logits.log_softmax(-1)[:, None], targets, [len(logits)], [len(tokens)], UNKNOWN, "sum"))


@pytest.mark.parametrize("ctc_weight", [0.3, 0.9])
def test_joint_decoding_maximizes_the_weighted_sum_of_decoder_and_ctc_scores(ctc_weight):
    max_tokens = 4
    changed_count = 0
    for seed in range(4):
        model, states = build_tiny_translator(seed, 6, translation_ctc_weight=0.3)
        model.translation_ctc.weight *= 4
        model.translation_ctc.bias[[START, END]] = -100  # as after training, since no target contains them
        limits = [max_tokens] * len(states)
        joint = model.search(*pack_states(states), limits, DecodeSettings(beam_size=100, ctc_weight=ctc_weight))
        decoder_only = model.search(*pack_states(states), limits, DecodeSettings(beam_size=100))
        for index, utterance_states in enumerate(states):
            logits = model.translation_ctc(model.adapter(*pack_states([utterance_states])).values)
            scores = {}
            for tokens, decoder_score in score_all_hypotheses(model, utterance_states, max_tokens).items():
                joint_score = (1 - ctc_weight) * decoder_score + ctc_weight * compute_ctc_score(logits, tokens)
                scores[tokens] = joint_score / (len(tokens) + 1)
            assert tuple(joint[index].tokens) == max(scores, key=scores.get)
            changed_count += joint[index].tokens != decoder_only[index].tokens
    assert changed_count > 3


def test_step_scores_of_a_long_hypothesis_sum_to_its_ctc_score():
    generator = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(1, 1500, 8, generator=generator)
    logits[..., END] = -100
    tokens = torch.randint(3, 8, (200,), generator=generator).tolist()
    scorer = CtcPrefixScorer(logits, torch.tensor([1400]), UNKNOWN, END)
    steps = zip([None, *torch.tensor(tokens)[:, None]], [*tokens, END], strict=True)
    total = sum(float(scorer.log_probabilities(last_token)[0, token]) for last_token, token in steps)
    assert total == pytest.approx(compute_ctc_score(logits[0, :1400].double(), tokens), rel=1e-5)
