import pytest
import torch

from panurge_models.settings import DecodeSettings
from panurge_models.steno.head import Steno
from panurge_models.translator.head import Translator
from tests.support.text_heads import FRAME_COUNTS, build_head_and_states, to_head_inputs
from tests.support.text_models import DECODER_FAMILIES, LLM_FAMILIES


@pytest.mark.parametrize("family", LLM_FAMILIES + DECODER_FAMILIES)
@torch.no_grad()
def test_beam_search_does_not_depend_on_the_batch_and_generates_only_text_tokens(text_model, family):
    head, states = build_head_and_states(text_model(family))
    tokens = head.prompt.tokens if family in LLM_FAMILIES else head.vocabulary.tokens
    limits = [7, 12, 4, 9]
    settings = DecodeSettings(beam_size=3)
    hypotheses = head.search(*to_head_inputs(head, states, FRAME_COUNTS), limits, settings)
    for row, frame_count in enumerate(FRAME_COUNTS):
        inputs = to_head_inputs(head, states[row, None, :frame_count], frame_count[None])
        (unbatched,) = head.search(*inputs, [limits[row]], settings)
        assert unbatched.tokens == hypotheses[row].tokens
        assert unbatched.log_probabilities == pytest.approx(hypotheses[row].log_probabilities, abs=1e-3)
        assert tokens.special_ids.isdisjoint(unbatched.tokens)
        assert max(unbatched.tokens, default=0) < len(tokens.tokenizer)
    assert any(hypothesis.tokens for hypothesis in hypotheses)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_head_with_a_text_model_needs_padded_batches(text_model, family):
    head, _ = build_head_and_states(text_model(family))
    assert head.pads_batches


@pytest.mark.parametrize("head_class", [Translator, Steno])
def test_head_without_a_text_model_takes_packed_batches(head_class):
    assert not head_class.pads_batches
