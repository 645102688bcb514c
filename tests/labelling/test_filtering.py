import pytest

from panurge.config.schema.label import Label
from panurge.data.types import Utterance
from panurge.labelling.filtering import filter_clip
from panurge.labelling.sources import Source
from panurge.labelling.transcription import TranscribedClip
from panurge.lm.decontamination import HeldOutIndex
from panurge_models.errors import InputError


def filter_transcripts(texts, language, confidence=1.0):
    source = Source("", Utterance("", ""), "")
    clip = TranscribedClip(start=0, samples=1, texts=texts, confidences=[confidence, 0])
    settings = Label(recordings=["x"], teachers=["a", "b"], held_out=[], language=language)
    return filter_clip(source, clip, settings, HeldOutIndex(["a b c d e f g h i j"], language))


@pytest.mark.parametrize(
    ("first_text", "second_text", "confidence", "expected"),
    [
        ("il a 2 chats", "Il a deux chats.", 0.5, "kept"),
        ("abcdefghxx", "abcdefghij", 0.9, "kept"),
        ("abcdefgxxx", "abcdefghij", 0.9, "the teachers disagree"),
        ("oui", "Oui.", 0.49, "the first teacher is not confident"),
        ("...", "...", 0.9, "no words"),
        ("merci " * 9, "Merci. " * 9, 0.9, "a looping text"),
        ("et b c d e f g h i puis", "Et b, c d e f g h y puis", 0.9, "overlaps dev or test"),
        ("et b c d e f g h puis", "Et b c d e f g h puis", 0.9, "kept"),
    ],
)
def test_a_clip_gets_the_second_text_and_the_outcome_of_the_first_failed_filter(
    first_text, second_text, confidence, expected
):
    labelled = filter_transcripts([first_text, second_text], "fr", confidence)
    assert labelled.outcome == expected
    assert labelled.text == second_text


@pytest.mark.parametrize(("language", "expected"), [("fr", "kept"), ("en", "the teachers disagree")])
def test_teachers_are_compared_under_french_rules_only_in_french(language, expected):
    assert filter_transcripts(["room 3", "room trois"], language).outcome == expected


def test_a_transcript_that_depends_on_the_language_needs_the_key():
    with pytest.raises(InputError, match=r"Set label\.language"):
        filter_transcripts(["room 3", "room trois"], None)
