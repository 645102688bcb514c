import itertools
import unicodedata

import pysubs2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from panurge_models import to_srt, to_vtt
from panurge_models.words import attach_punctuation

UNSPACED_TEXTS = {
    "Chinese": "今天我们要讨论一个非常重要的问题。这关系到每一个人，请认真听讲（有疑问可以随时提出来）。",  # noqa: RUF001
    "Chinese without punctuation": "明天早上八点开会请各部门负责人准时到场",
    "Japanese": "きょうはちょっと「コンピューター」についてしゃべって、ニュースをチェックしましょう。",
    "Thai": "วันนี้เราจะพูดถึงเรื่องที่สำคัญมากสำหรับทุกคนในห้องนี้",
    "Khmer": "ថ្ងៃនេះយើងនឹងនិយាយអំពីបញ្ហាសំខាន់",
    "Burmese": "ဒီနေ့အရေးကြီးတဲ့အကြောင်းပြောမယ်",
    "Tibetan": "དེ་རིང་ང་ཚོས་གནད་དོན་གལ་ཆེན་ཞིག་བཤད་",
    "Latin without spaces": "abcde\N{COMBINING ACUTE ACCENT}fghij",
}


def make_timed_words(text, seconds_per_word=0.3):
    words = [
        {"word": word, "start": index * seconds_per_word, "end": (index + 0.8) * seconds_per_word, "conf": 1.0}
        for index, word in enumerate(text.split())
    ]
    return attach_punctuation(words)


def make_unspaced_cues(text, seconds, to_subtitles=to_srt):
    """Format `text` as one word, which is what a model outputs for a script without spaces."""
    return pysubs2.SSAFile.from_string(to_subtitles([{"word": text, "start": 0.0, "end": seconds, "conf": 1.0}]))


def assert_cues_within_limits(cues):
    for cue in cues:
        lines = cue.plaintext.split("\n")
        assert len(lines) <= 2
        assert 0 < cue.duration <= 7000
        for line in lines:
            assert sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in line) <= 42
    for cue, next_cue in itertools.pairwise(cues):
        assert cue.end <= next_cue.start


@pytest.mark.slow
@given(st.lists(st.from_regex(r"[a-zé]{1,14}[,.]?", fullmatch=True), max_size=60), st.sampled_from([0.1, 0.9, 5]))
def test_cues_hold_every_word_within_the_limits(words, seconds_per_word):
    timed_words = make_timed_words(" ".join(words), seconds_per_word)
    for text in (to_srt(timed_words), to_vtt(timed_words)):
        cues = list(pysubs2.SSAFile.from_string(text)) if words else []
        assert [word for cue in cues for word in cue.plaintext.split()] == words
        assert_cues_within_limits(cues)


def test_cues_end_with_sentences_and_punctuation_stays_with_its_word():
    assert to_srt(make_timed_words("Il dit : « Bonjour ! » M. Dupont rit.")) == (
        "1\n00:00:00,000 --> 00:00:01,440\nIl dit : « Bonjour ! »\n\n"
        "2\n00:00:02,100 --> 00:00:03,100\nM. Dupont rit.\n\n"
    )
    assert to_vtt(make_timed_words("Oui.")).startswith("WEBVTT\n\n1\n00:00:00.000 --> 00:00:01.000\nOui.")


@pytest.mark.parametrize("to_subtitles", [to_srt, to_vtt])
def test_words_are_never_parsed_as_markup(to_subtitles):
    text = to_subtitles(make_timed_words(r"<b>a {\an8}b c\Nd --> R&D"))
    assert text.count("-->") == 1
    assert "an8" in text
    assert "Nd" in text
    assert not set("<{\\") & set(text)


def test_vtt_escapes_markup_as_entities():
    assert "&lt;b&gt;a R&amp;D" in to_vtt(make_timed_words("<b>a R&D"))


def test_initials_short_sentences_and_last_words_get_no_cue_under_a_second():
    text = "J. K. Rowling et le Dr. House, etc. sont là. Oui. Non. Si. Bon, " + "encore " * 12 + "hier."
    cues = pysubs2.SSAFile.from_string(to_srt(make_timed_words(text)))
    assert cues[0].plaintext.split()[-1] == "là."
    assert min(cue.duration for cue in cues) >= 1000


@pytest.mark.parametrize("to_subtitles", [to_srt, to_vtt])
@pytest.mark.parametrize("script", UNSPACED_TEXTS)
def test_text_without_spaces_is_wrapped_within_the_limits(script, to_subtitles):
    text = UNSPACED_TEXTS[script] * 9
    for seconds in (5, 23, 60, 97):
        cues = make_unspaced_cues(text, seconds, to_subtitles)
        lines = [line for cue in cues for line in cue.plaintext.split("\n")]
        assert "".join(lines) == text
        assert cues[0].start == 0
        assert cues[-1].end >= min(seconds * 1000, cues[-1].start + 7000)
        assert_cues_within_limits(cues)
        for line in lines:
            assert unicodedata.category(line[0]) not in ("Mn", "Mc", "Po", "Pe")
            assert line[0] not in "ょっゃュェッーะาำ"
            assert unicodedata.category(line[-1]) != "Ps"
            assert line[-1] not in "เแโใไ\N{KHMER SIGN COENG}"


def test_chinese_cues_end_with_sentences_and_last_in_proportion_to_their_length():
    cues = make_unspaced_cues("他说「明天开会。」请各位准时到场。谢谢。", 10)
    assert [(cue.start, cue.plaintext) for cue in cues] == [
        (0, "他说「明天开会。」"),
        (4500, "请各位准时到场。"),
        (8500, "谢谢。"),
    ]


def test_lines_break_after_punctuation():
    cues = make_unspaced_cues("这个问题非常重要、请大家认真听讲并且随时提出疑问", 5)
    assert cues[0].plaintext.split("\n")[0] == "这个问题非常重要、"


def test_lines_never_break_inside_a_latin_word_or_a_number():
    (cue,) = make_unspaced_cues("我们今天使用的软件是Python3.14并且运行得非常非常快", 5)
    assert "\n" in cue.plaintext
    assert "Python3.14" in cue.plaintext
