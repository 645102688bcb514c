import pytest
from hypothesis import given
from hypothesis import strategies as st

from panurge.data.registry import read_corpus
from panurge.data.segmentation import join_sentence_like
from panurge.data.types import Utterance
from panurge_models.errors import InputError


def make_segment(offset, duration, text, speaker="a"):
    return Utterance(text, "talk", offset, duration, text, text.upper(), speaker, "")


def test_a_span_runs_from_first_start_to_last_end_and_closes_at_a_sentence():
    segments = [
        make_segment(1, 4, "Un."),
        make_segment(7, 4.5, "Deux. »"),
        make_segment(12, 1, "Trois"),
        make_segment(14, 1, "Moi", "b"),
    ]
    assert [
        (utterance.offset_seconds, utterance.duration_seconds, utterance.translation)
        for utterance in join_sentence_like(segments)
    ] == [
        (1, 10.5, "UN. DEUX. »"),
        (12, 1, "TROIS"),
        (14, 1, "MOI"),
    ]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 20), st.sampled_from(["", "."]), st.sampled_from("ab"))))
def test_no_word_and_no_speech_is_lost(segment_specs):
    segments = {}
    end = 0
    for number, (pause, duration, stop, speaker) in enumerate(segment_specs):
        segments[f"w{number}{stop}"] = make_segment(end + pause, duration, f"w{number}{stop}", speaker)
        end += pause + duration
    joined = join_sentence_like(list(segments.values()))
    assert [word for utterance in joined for word in utterance.transcript.split()] == list(segments)
    for utterance in joined:
        parts = [segments[word] for word in utterance.transcript.split()]
        assert (
            utterance.offset_seconds + utterance.duration_seconds
            == parts[-1].offset_seconds + parts[-1].duration_seconds
        )
        assert {part.speaker for part in parts} == {utterance.speaker}
        assert len(parts) == 1 or utterance.duration_seconds <= 15


def test_whole_clips_cannot_be_joined(corpus):
    with pytest.raises(InputError, match="only whole clips"):
        read_corpus(corpus, "sentence_like")
