from types import SimpleNamespace

import pytest
import transformers

from panurge_models.errors import InputError
from panurge_models.translator.settings import TranslatorSettings
from panurge_models.translator.vocabulary import TranslatorVocabulary
from tests.support.text_heads import build_vocabulary, make_texts
from tests.support.text_models import make_nllb_tokenizer

TRANSLATIONS = ["It costs ½ a €…", "The ﬁrst “word”.", "Naïve café, 3 m²!", "Say <s> or <unk> aloud."]
TYPOGRAPHIC_TEXT = "l\u2019un — « deux » et l\u2019œuf…"
ASCII_TEXT = "l'un - \" deux \" et l'oeuf..."


def learn_vocabulary(translations=TRANSLATIONS, **model_keys):
    settings = TranslatorSettings(kind="translator", encoder="any", **model_keys)
    texts = [SimpleNamespace(transcript="Allô, ça va ?", translation=translation) for translation in translations]
    return TranslatorVocabulary(settings, TranslatorVocabulary.learn(settings, texts, None, None))


def test_pieces_round_trip_the_raw_text():
    pieces = learn_vocabulary().pieces
    assert [pieces.decode(pieces.encode(translation)) for translation in TRANSLATIONS] == TRANSLATIONS


@pytest.mark.parametrize(("size", "message"), [(5, r"\d+ or more"), (5000, r"\d+ at most")])
def test_impossible_vocabulary_size_is_rejected_with_the_limit(size, message):
    with pytest.raises(InputError, match=message):
        learn_vocabulary(vocabulary=size)


def test_ctc_needs_a_frame_for_each_label_and_one_between_repeats():
    vocabulary = learn_vocabulary(ctc_weight=0.3)
    texts = SimpleNamespace(transcript="Allô !", translation=TRANSLATIONS[0])
    assert vocabulary.why_unusable(texts, 5, 50) is None
    assert vocabulary.why_unusable(texts, 4, 50) == "with more CTC labels than frames"


@pytest.mark.parametrize("training_text", [ASCII_TEXT, TYPOGRAPHIC_TEXT])
def test_typographic_marks_become_ascii_only_if_the_pieces_lack_them(training_text):
    vocabulary = learn_vocabulary([training_text])
    assert vocabulary.why_unusable(*make_texts([TYPOGRAPHIC_TEXT]), 99, 99) is None
    assert vocabulary.encode_pieces(TYPOGRAPHIC_TEXT) == vocabulary.pieces.encode(training_text)


def test_typographic_marks_become_ascii_only_if_the_text_decoder_lacks_them(tmp_path):
    directory = tmp_path / "nllb"
    make_nllb_tokenizer(["\u2581", *sorted(set(ASCII_TEXT + "œ") - {" "})]).save_pretrained(directory)
    transformers.M2M100Config().save_pretrained(directory)
    vocabulary = build_vocabulary(directory)
    typographic_texts, unknown_texts = make_texts([TYPOGRAPHIC_TEXT, "ÿ"])
    assert vocabulary.why_unusable(typographic_texts, 99, 99) is None
    assert "vocabulary lacks" in vocabulary.why_unusable(unknown_texts, 99, 99)

    tokens = vocabulary.tokens
    expected = ASCII_TEXT.replace("oe", "œ")
    assert tokens.decode(tokens.encode(TYPOGRAPHIC_TEXT)) == expected
    assert tokens.normalize_source_texts([TYPOGRAPHIC_TEXT]) == [expected]


def test_translation_that_spells_a_special_token_is_unusable(text_model):
    (texts,) = make_texts(["one <|turn|> </s> two"])
    assert "vocabulary lacks" in build_vocabulary(text_model("t5")).why_unusable(texts, 100, 100)


@pytest.mark.parametrize(
    ("family", "target_language", "message"),
    [
        ("nllb", None, "Set model.target_language"),
        ("nllb", "en", "codes such as eng_Latn"),
        ("mbart50", "English", "codes such as en_XX"),
        ("marian", "en", "has no effect"),
    ],
)
def test_invalid_target_language_is_rejected(text_model, family, target_language, message):
    with pytest.raises(InputError, match=message):
        build_vocabulary(text_model(family), target_language=target_language)


def test_causal_llm_is_rejected_as_text_decoder(text_model):
    with pytest.raises(InputError, match="kind to speech_llm") as raised:
        build_vocabulary(text_model("t5"), text_decoder=str(text_model("llama")))
    assert raised.value.key == "model.text_decoder"
