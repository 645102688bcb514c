import torch

from panurge_models.settings import DecodeSettings
from panurge_models.translator.vocabulary import START, UNKNOWN
from tests.support.translator import build_tiny_translator, compute_next_token_scores, pack_states


def test_cached_steps_match_the_uncached_decoder_as_rows_are_expanded_reordered_and_dropped():
    model, states = build_tiny_translator(0, 8)
    with model.stepping(*pack_states(states), DecodeSettings(beam_size=2)) as stepper:
        stepper.reserve(3)
        first_scores = stepper.log_probabilities(None)
        stepper.keep(torch.arange(5).repeat_interleave(2), None)
        second_scores = stepper.log_probabilities(torch.tensor([3, 4] * 5))
        stepper.keep(torch.tensor([3, 2, 7, 7]), torch.tensor([1, 3]))
        third_scores = stepper.log_probabilities(torch.tensor([5, 6, 5, 6]))

    # The utterance and the tokens of each row of the three steps.
    rows = [(utterance, []) for utterance in range(5)]
    rows += [(utterance, [token]) for utterance in range(5) for token in (3, 4)]
    rows += [(1, [4, 5]), (1, [3, 6]), (3, [4, 5]), (3, [4, 6])]
    expected = torch.stack(
        [compute_next_token_scores(model, states[utterance], [tokens])[0][-1] for utterance, tokens in rows]
    )
    expected[:, [UNKNOWN, START]] = -torch.inf
    torch.testing.assert_close(torch.cat([first_scores, second_scores, third_scores]), expected, atol=1e-4, rtol=0)
