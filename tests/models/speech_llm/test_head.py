import pytest
import torch

from panurge_models.model import IGNORED_TARGET
from panurge_models.settings import GREEDY
from tests.support.text_heads import FRAME_COUNTS, TRANSLATIONS, build_head_and_states, make_texts
from tests.support.text_models import LLM_FAMILIES


def embed_single_prompt(head, padded_states, frame_count):
    """Return the prompt of one utterance, as (1, positions, width), without any padding."""
    template = head.prompt.template
    embed = head.text_model.get_input_embeddings()
    (speech,), _ = head.projector(padded_states[None, :frame_count], frame_count[None])
    return torch.cat([embed(torch.tensor(template.before)), speech, embed(torch.tensor(template.after))])[None]


@pytest.mark.parametrize("family", LLM_FAMILIES)
@torch.no_grad()
def test_loss_matches_transformers_on_the_answer_and_its_end_token(text_model, family):
    head, states = build_head_and_states(text_model(family))
    expected_loss = 0
    expected_count = 0
    for utterance_states, frame_count, texts in zip(states, FRAME_COUNTS, make_texts(TRANSLATIONS), strict=True):
        answer_tokens = head.prompt.encode_answer(texts)
        assert answer_tokens[-1] == head.end
        assert head.prompt.tokens.decode(answer_tokens[:-1]).strip() == texts.translation

        prompt = embed_single_prompt(head, utterance_states, frame_count)
        answer = torch.tensor([answer_tokens])
        embeddings = torch.cat([prompt, head.text_model.get_input_embeddings()(answer)], dim=1)
        labels = torch.cat([torch.full(prompt.shape[:2], IGNORED_TARGET), answer], dim=1)
        expected_loss += head.text_model(inputs_embeds=embeddings, labels=labels).loss * len(answer_tokens)
        expected_count += len(answer_tokens)

    loss, token_count = head(states, FRAME_COUNTS, make_texts(TRANSLATIONS), 0.0, [])
    assert token_count == expected_count
    assert float(loss) == pytest.approx(float(expected_loss), rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])  # Gemma 3's `generate` takes no embeddings
@torch.no_grad()
def test_batched_greedy_decoding_matches_generate_on_each_utterance(text_model, family):
    head, states = build_head_and_states(text_model(family))
    hypotheses = head.search(states, FRAME_COUNTS, [9] * 4, GREEDY)
    for utterance_states, frame_count, hypothesis in zip(states, FRAME_COUNTS, hypotheses, strict=True):
        (generated,) = head.text_model.generate(
            inputs_embeds=embed_single_prompt(head, utterance_states, frame_count),
            max_new_tokens=8,
            eos_token_id=head.end,
            suppress_tokens=head.suppressed_tokens,
            do_sample=False,
        ).tolist()
        assert hypothesis.tokens == [token for token in generated if token != head.end]
    assert any(hypothesis.tokens for hypothesis in hypotheses)


@torch.no_grad()
def test_speech_longer_than_the_context_is_decoded_in_segments_and_not_trained_on(text_model):
    head, _ = build_head_and_states(text_model("gpt2"))
    states = torch.randn(2, 900, 1, 80)
    frame_counts = torch.tensor([900, 40])
    long_words, short_words = head.words(states, frame_counts, GREEDY)
    start_times = [word["start"] for word in long_words]
    assert long_words[-1]["end"] > 6
    assert start_times == sorted(start_times)

    (unbatched_words,) = head.words(states[1:, :40], frame_counts[1:], GREEDY)
    assert [word["word"] for word in short_words] == [word["word"] for word in unbatched_words]
    assert "context" in head.prompt.why_unusable(*make_texts(["one"]), 900, 100)


def test_every_parameter_of_a_fully_tuned_multimodal_llm_gets_a_gradient(text_model):
    head, states = build_head_and_states(text_model("gemma3"), tuning="whole")
    loss, _ = head(states, FRAME_COUNTS, make_texts(TRANSLATIONS), 0.0, [])
    loss.backward()
    assert [name for name, parameter in head.named_parameters() if parameter.grad is None] == []
