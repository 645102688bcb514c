import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyctcdecode import BeamSearchDecoderCTC, build_ctcdecoder

from panurge.lm.build import build_from_paragraphs
from panurge_models.settings import DecodeSettings
from panurge_models.steno import lm_decoder
from panurge_models.steno.lattice import Lattice
from panurge_models.steno.lm_decoder import search_best_path, search_n_best
from panurge_models.steno.lm_files import BINARY_FILE, LmConfig
from panurge_models.words import join_words
from tests.support.steno import make_lattice

TEXTS = ["", "", " ", " Bonjour", " bonjour", ",", ".", " Paris", " paris", " vient", " viens", " a", "b", "c", "##"]
TEXTS += [" peut", "-", "être", " !", "\udcc3", "\udca9", " t"]
NO_LM_SETTINGS = DecodeSettings(beam_size=16)
FRAMES_PER_SECOND = 25


@pytest.fixture(scope="module")
def lm_settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lm")
    paragraphs = ["Bonjour, Paris vient.", "Tu viens.", "Peut-être Paris", "abc té"]
    build_from_paragraphs(directory, paragraphs * 5, [], 0.25, False, print)
    return DecodeSettings(lm=str(directory), beam_size=16, alpha=0.5, beta=1.0, unknown_penalty=10.0)


def decode_words(settings, lattice, texts=TEXTS):
    return search_best_path(lattice, texts, settings).words(texts, FRAMES_PER_SECOND)


def decode_text(settings, frames, texts=TEXTS):
    return join_words(decode_words(settings, make_lattice(texts, *frames), texts))


def decode_with_pyctcdecode(settings, frames, texts):
    """Decode with the unmodified library, to show the faults that `lm_decoder` works around."""
    probabilities = np.full((len(frames), len(texts)), 1e-9)
    for row, frame in zip(probabilities, frames, strict=True):
        row[[texts.index(text) for text in frame]] = list(frame.values())
    labels = [text.replace(" ", "▁") for text in texts]
    lm_path = f"{settings.lm}/{BINARY_FILE}" if settings.lm else None
    return build_ctcdecoder(labels, lm_path, ["bonjour", "paris", "vient"]).decode(np.log(probabilities))


def make_character_frames(sentence, space_probability):
    """Return frames in which only the spaces of `sentence` are uncertain, and the texts of their units."""
    space = {" ": space_probability, "": 1 - space_probability}
    frames = []
    for character in sentence:
        frames += [space if character == " " else character, ""]
    return frames, ["", "", *sorted(set(sentence))]


def sample_frame(rng, texts, concentration):
    """Return a frame of three of `texts`, with Dirichlet probabilities."""
    return dict(zip(rng.choice(texts, 3, replace=False), rng.dirichlet([concentration] * 3), strict=True))


def test_lm_corrects_a_word_and_keeps_case_and_punctuation(lm_settings):
    frames = [
        {" Bonjour": 0.9, " bonjour": 0.1},
        {",": 0.8, "": 0.2},
        {" Paris": 0.9, " paris": 0.1},
        {" viens": 0.6, " vient": 0.4},
        {".": 0.8, "": 0.2},
    ]
    assert decode_text(NO_LM_SETTINGS, frames) == "Bonjour, Paris viens."
    assert decode_text(lm_settings, frames) == "Bonjour, Paris vient."
    assert decode_with_pyctcdecode(lm_settings, frames, TEXTS[1:11]) == "bonjour paris vient"


def test_space_unit_does_not_split_the_word_of_another_beam(lm_settings):
    frames = [{" a": 1}, {" ": 0.1, "": 0.9}, {"b": 1}, {"c": 1}]
    assert decode_text(NO_LM_SETTINGS, frames) == "abc"
    assert decode_text(lm_settings, frames) == "abc"
    assert decode_with_pyctcdecode(NO_LM_SETTINGS, frames, TEXTS[1:14]) != "abc"


@pytest.mark.parametrize("unknown_penalty", [None, 40.0], ids=["untuned", "large"])
@pytest.mark.parametrize("space_probability", [0.92, 0.99])
@pytest.mark.parametrize("sentence", ["paris zoé roux vient", "gaspard fontaine", "li na wu"])
def test_confident_boundary_is_never_removed_to_form_an_unknown_word(
    lm_settings, sentence, space_probability, unknown_penalty
):
    settings = DecodeSettings(lm=lm_settings.lm, beam_size=128, unknown_penalty=unknown_penalty)
    settings = LmConfig(n_best=4).fill_unset_weights(settings)
    frames, texts = make_character_frames(sentence, space_probability)
    assert decode_text(settings, frames, texts) == sentence
    assert search_n_best(make_lattice(texts, *frames), texts, settings)[0].text == sentence


def test_confident_boundary_at_the_start_of_a_piece_is_kept(lm_settings):
    texts = ["", "", " zoé", " roux", "roux"]
    assert decode_text(lm_settings, [" zoé", {" roux": 0.95, "roux": 0.05}], texts) == "zoé roux"


@pytest.mark.parametrize(
    ("sentence", "space_probability", "expected"), [("bon jour", 0.99, "bonjour"), ("zoé roux", 0.6, "zoéroux")]
)
def test_boundary_is_removed_to_form_a_known_word_or_if_it_is_uncertain(
    lm_settings, sentence, space_probability, expected
):
    assert decode_text(lm_settings, *make_character_frames(sentence, space_probability)) == expected


def test_unit_that_starts_with_two_hashes_is_not_special():
    frames = [{" a": 1}, {"b": 1}, {"##": 1}, {" Paris": 1}]
    assert decode_text(NO_LM_SETTINGS, frames) == "ab## Paris"
    assert decode_with_pyctcdecode(NO_LM_SETTINGS, frames, TEXTS[1:15]) != "ab## Paris"


def test_hyphens_bytes_and_spaced_punctuation_are_not_penalized(lm_settings):
    frames = [" peut", {"-": 0.6, " ": 0.4}, "être", " Paris", {" !": 0.6, "": 0.4}, " t", "\udcc3", "\udca9"]
    assert decode_text(lm_settings, frames) == "peut-être Paris ! té"


@given(st.lists(st.sampled_from(TEXTS + [""] * 9), min_size=1, max_size=40))
def test_beam_search_without_lm_is_greedy_on_peaked_logits(frames):
    lattice = make_lattice(TEXTS, *frames)
    assert decode_words(NO_LM_SETTINGS, lattice) == lattice.words(TEXTS, FRAMES_PER_SECOND)


@given(st.integers(0, 999))
def test_merging_blank_frames_changes_no_word_and_no_time(lm_settings, seed):
    rng = np.random.default_rng(seed)
    frames = ["" if rng.random() < 0.6 else sample_frame(rng, TEXTS[1:], 1) for _ in range(30)]
    words = decode_words(lm_settings, make_lattice(TEXTS, *frames))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lattice, "merge_blank_frames", lambda lattice: lattice)
        assert decode_text(lm_settings, frames) == join_words(words)
    for word in words:
        assert frames[round(word["start"] * FRAMES_PER_SECOND)] != ""


def test_pruning_and_recombination_agree_with_pyctcdecode(lm_settings, monkeypatch):
    rng = np.random.default_rng(0)
    settings = lm_settings.model_copy(update={"beam_size": 1000})
    cases = [[sample_frame(rng, TEXTS[1:19], 3) for _ in range(5)] for _ in range(200)]
    actual = [decode_text(settings, frames) for frames in cases]
    monkeypatch.delattr(lm_decoder._RecombiningDecoder, "_get_lm_beams")
    expected = [decode_text(settings, frames) for frames in cases]
    # A dropped beam can no longer add its paths to another beam, which may change a near tie.
    assert np.mean(np.array(actual) == np.array(expected)) > 0.97


def test_words_have_the_times_and_confidences_of_the_selected_units(lm_settings):
    frames = [*[""] * 25, " Paris", " Paris", *[""] * 23, {" viens": 0.6, " vient": 0.4}, *[""] * 9, {".": 0.9}]
    assert decode_words(lm_settings, make_lattice(TEXTS, *frames)) == [
        {"word": "Paris", "start": 1.0, "end": 1.08, "conf": pytest.approx(0.999)},
        {"word": "vient.", "start": 2.0, "end": 2.04, "conf": pytest.approx(0.6)},
    ]


def test_search_leaves_no_language_model_registered_in_pyctcdecode(lm_settings):
    registered_count = len(BeamSearchDecoderCTC.model_container)
    decode_text(lm_settings, [" Paris", " vient"])
    assert len(BeamSearchDecoderCTC.model_container) == registered_count
