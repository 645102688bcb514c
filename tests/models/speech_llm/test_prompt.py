from pathlib import Path

import pytest

from panurge_models.errors import InputError
from panurge_models.kinds import parse_model_settings
from panurge_models.speech_llm.prompt import Prompt
from panurge_models.text_models.files import download_text_model
from tests.support.text_heads import LOG_MEL_SPEC, build_vocabulary, make_texts
from tests.support.text_models import SMALL_HUB_LLM


def test_prompt_follows_the_chat_template_with_a_fixed_date(text_model):
    prompt = build_vocabulary(text_model("llama"), instruction="Say it.", system_prompt="Be brief.")
    assert prompt.tokens.decode(prompt.template.before) == "<s>2024system:\nBe brief.<|turn|>\nuser:\n"
    assert prompt.tokens.decode(prompt.template.after) == "\nSay it.<|turn|>\nassistant:\n"
    assert prompt.tokens.decode([prompt.template.end]) == "<|turn|>"


def test_llm_without_a_chat_template_gets_a_plain_prompt(text_model):
    prompt = build_vocabulary(text_model("gpt2"), task="transcribe")
    tokens = prompt.template.after + prompt.encode_answer(*make_texts([""]))
    assert prompt.tokens.decode(tokens) == "\nTranscribe this speech.\nASSISTANT: un</s>"


@pytest.mark.slow
def test_prompt_and_answer_of_a_real_llm_are_tokenized_as_its_chat_is():
    directory = download_text_model(SMALL_HUB_LLM, None)
    settings = parse_model_settings({"kind": "speech_llm", "encoder": "log-mel", "llm": str(directory)})
    prompt = Prompt(settings, Prompt.learn(settings, [], LOG_MEL_SPEC, Path()))
    actual = [
        *prompt.template.before,
        *prompt.tokens.encode("word"),
        *prompt.template.after,
        *prompt.encode_answer(*make_texts(["Été, là."])),
    ]
    messages = [
        {"role": "user", "content": "word\nTranslate this speech."},
        {"role": "assistant", "content": "Été, là."},
    ]
    assert actual == prompt.tokens.tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    assert "".join(prompt.tokens.texts(prompt.tokens.encode("Été, 日本"))) == "Été, 日本"


def test_answer_that_spells_a_special_token_stays_text(text_model):
    prompt = build_vocabulary(text_model("llama"))
    (texts,) = make_texts(["one <|turn|> </s> two"])
    *answer, end_token = prompt.encode_answer(texts)
    assert end_token not in answer
    assert prompt.tokens.decode(answer) == texts.translation


@pytest.mark.parametrize(("family", "message"), [("bert", "not a causal LLM"), ("gemma4", "cannot be given speech")])
def test_unsuitable_llm_is_rejected_with_the_cause(text_model, family, message):
    with pytest.raises(InputError, match=message):
        build_vocabulary(text_model(family))


def test_encoder_decoder_is_rejected_as_llm(text_model):
    with pytest.raises(InputError, match="has an encoder and a decoder"):
        build_vocabulary(text_model("llama"), llm=str(text_model("t5")))


def test_instruction_that_fills_the_context_is_rejected(text_model):
    with pytest.raises(InputError, match="no room for speech") as raised:
        build_vocabulary(text_model("llama"), instruction="one " * 2400)
    assert raised.value.key == "model.instruction"
