import pytest
import torch

from tests.support.text_heads import FRAME_COUNTS, TRANSLATIONS, build_head_and_states, make_texts, to_head_inputs
from tests.support.text_models import DECODER_FAMILIES, LANGUAGE_CODES, get_language_token


@pytest.mark.parametrize("family", DECODER_FAMILIES)
@torch.no_grad()
def test_loss_matches_transformers_except_on_the_language_token(text_model, family):
    head, states = build_head_and_states(text_model(family), adapter={"stack_frames": 4})
    tokenizer = head.vocabulary.tokens.tokenizer
    expected_loss = 0
    for utterance_states, frame_count, translation in zip(states, FRAME_COUNTS, TRANSLATIONS, strict=True):
        labels = torch.tensor([tokenizer(text_target=translation)["input_ids"]])
        speech = head.adapter(*to_head_inputs(head, utterance_states[None], frame_count[None]))
        logits = head.text_model(encoder_outputs=(speech.values[None],), labels=labels).logits
        scores = logits[0].log_softmax(-1).gather(1, labels.T)[:, 0]
        label_tokens = tokenizer.convert_ids_to_tokens(labels[0])
        is_language = torch.tensor([token == get_language_token(family) for token in label_tokens])
        assert is_language.sum() == (family in LANGUAGE_CODES)
        expected_loss -= scores[~is_language].sum()

    loss, _ = head(*to_head_inputs(head, states, FRAME_COUNTS), make_texts(TRANSLATIONS), 0.0, [])
    assert float(loss) == pytest.approx(float(expected_loss), rel=1e-4)


@pytest.mark.parametrize("family", DECODER_FAMILIES)
def test_text_encoder_is_not_in_checkpoints(text_model, family):
    head, _ = build_head_and_states(text_model(family))
    assert [name for name in head.get_checkpoint_tensors() if ".encoder." in name] == []
