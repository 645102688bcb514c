import json

import pytest
import torch
from safetensors.torch import load_file

from panurge_models.errors import InputError
from panurge_models.steno.symbols import SPECIAL_SYMBOLS, UNITS_FILE, UNKNOWN, decode_byte_escapes
from tests.support.steno import TRANSCRIPTS, build_small_steno, make_transcript_texts

UNIT_TYPES = ["characters", "sentencepiece", "gemma"]


def encode_and_decode(units, transcript):
    return decode_byte_escapes("".join(units.texts[unit] for unit in units.encode(transcript))).strip()


def count_encoded_units(units):
    return sum(len(units.encode(transcript)) for transcript in TRANSCRIPTS)


@pytest.mark.parametrize("unit_type", UNIT_TYPES)
def test_units_keep_case_and_punctuation(gemma, unit_type):
    units = build_small_steno(gemma, units=unit_type).units
    actual = [encode_and_decode(units, transcript) for transcript in TRANSCRIPTS]
    assert actual == ["Bonjour, Paris vient.", "un deux deux", "l'été à côté du marché", "facture factures deux"]


@pytest.mark.parametrize("unit_type", UNIT_TYPES)
def test_case_and_punctuation_can_be_removed(gemma, unit_type):
    units = build_small_steno(gemma, units=unit_type, case_and_punctuation=False).units
    assert encode_and_decode(units, TRANSCRIPTS[0]) == "bonjour paris vient"


def test_gemma_units_are_the_most_frequent_pieces_and_start_from_its_embeddings(gemma):
    head = build_small_steno(gemma)
    stored = json.loads(head.units.files[UNITS_FILE])
    assert stored["symbols"][2] == "▁deux"
    assert len(head.units.encode("factures")) == 1
    embeddings = load_file(gemma / "model.safetensors")["language_model.embed_tokens.weight"]
    assert torch.equal(head.head.weight[2:], embeddings[stored["gemma_ids"]])


def test_rare_words_are_split_into_smaller_pieces(gemma):
    default_size = len(build_small_steno(gemma).units.symbols) - len(SPECIAL_SYMBOLS)
    smaller = build_small_steno(gemma, vocabulary=default_size - 8).units
    larger = build_small_steno(gemma, vocabulary=default_size + 5).units
    assert len(smaller.symbols) - len(SPECIAL_SYMBOLS) == default_size - 8
    assert len(larger.symbols) - len(SPECIAL_SYMBOLS) == default_size + 5
    assert "▁deux" in smaller.symbols
    assert count_encoded_units(smaller) > count_encoded_units(larger)
    for transcript in [TRANSCRIPTS[0], "Zeghidour à Kraków 東京 <unk> <blank>"]:
        assert encode_and_decode(smaller, transcript) == transcript
        assert min(smaller.encode(transcript)) > UNKNOWN


@pytest.mark.parametrize(("size", "message"), [(20, r"\d+ or more"), (5000, r"\d+ at most")])
def test_impossible_vocabulary_size_is_rejected_with_the_limit(gemma, size, message):
    with pytest.raises(InputError, match=message) as raised:
        build_small_steno(gemma, vocabulary=size)
    assert raised.value.key == "model.vocabulary"


def test_transcript_that_is_too_long_or_has_unknown_characters_is_unusable(gemma):
    units = build_small_steno(gemma, units="characters").units
    known_texts, unknown_texts = make_transcript_texts(["un deux", "kiwi"])
    assert units.why_unusable(known_texts, 4, 25) is None
    assert units.why_unusable(known_texts, 3, 25) == "with more CTC labels than frames"
    assert "character" in units.why_unusable(unknown_texts, 99, 25)
