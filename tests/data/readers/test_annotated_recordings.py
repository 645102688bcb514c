"""Tier selection in recordings with ELAN, TextGrid or subtitle files."""

import pytest

from panurge.data.registry import read_corpus
from panurge_models.errors import InputError
from tests.support.layouts import write_elan, write_file, write_textgrid


def read_rows(directory, **columns):
    utterances = read_corpus(directory, columns=columns).splits["train"]
    return [
        (utterance.offset_seconds, utterance.speaker, utterance.transcript, utterance.translation)
        for utterance in utterances
    ]


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/récit.wav").touch()
    return tmp_path / "train"


def test_ambiguous_tiers_are_rejected_until_named(directory):
    tiers = {"Awa": [(0, 1, "un")], "Ali": [(1, 2, "deux")], "anglais": [(1, 2, "two")], "notes": [(0, 2, "bruit")]}
    write_textgrid(directory / "récit.TextGrid", tiers)
    with pytest.raises(InputError, match=r"tiers Awa, Ali, anglais, notes\. Name .* data.columns.transcript"):
        read_corpus(directory)
    columns = {"transcript": "Awa, Al*", "translation": "Anglais"}
    assert read_rows(directory, **columns) == [(0, "", "un", ""), (1, "", "deux", "two")]
    assert "the tiers notes (" in str(*read_corpus(directory, columns=columns).unread_lists)


def test_simultaneous_speakers_keep_their_own_translations(directory):
    tiers = {"tx@A": ("Awa", ["un"]), "ft@A": ("Awa", ["one"]), "tx@B": ("Ali", ["deux"]), "ft@B": ("Ali", ["two"])}
    write_elan(directory / "récit.eaf", [(500, 900)], tiers)
    assert read_rows(directory) == [(0.5, "Awa", "un", "one"), (0.5, "Ali", "deux", "two")]


def test_subtitles_in_two_languages_are_not_merged(directory):
    write_file(directory / "récit.fr.srt", ["1", "00:00:01,000 --> 00:00:02,000", "un"])
    write_file(directory / "récit.en.vtt", ["WEBVTT", "", "00:01.000 --> 00:02.000", "one"])
    with pytest.raises(InputError, match=r"tiers en, fr in récit.fr.srt"):
        read_corpus(directory)
    assert read_rows(directory, transcript="fr", translation="en") == [(1, "", "un", "one")]


def test_an_annotation_without_its_recording_is_a_problem_and_a_recording_without_one_is_reported(directory):
    for stem in ("récit", "perdu"):
        write_elan(directory / f"{stem}.eaf", [(0, 900)], {"default": ("", ["un"])})
    (directory / "muet.wav").touch()
    corpus = read_corpus(directory)
    assert str(*corpus.problems) == f"{directory}/perdu.eaf: there is no recording named perdu beside it."
    assert list(map(str, corpus.unread_lists)) == [f"{directory}/muet.wav (no annotation file has its name)"]


@pytest.mark.filterwarnings("ignore:Possible missed subtitle")
def test_a_malformed_timing_line_does_not_become_a_transcript(directory):
    cues = ["1", "00:00:01,000 --> 00:00:02,000", "un", "", "2", "00:00:03,000 --> 00:04", "deux"]
    write_file(directory / "récit.srt", cues)
    assert "has a subtitle's timing line" in str(*read_corpus(directory).problems)


def test_a_truncated_textgrid_is_rejected(directory):
    write_textgrid(path := directory / "récit.TextGrid", {"Awa": [(0, 1, "un"), (1, 2, "deux")]}, "utf-8")
    path.write_text(path.read_text().partition("intervals [2]")[0])
    with pytest.raises(InputError, match="declares 2 intervals, and has 1"):
        read_corpus(directory)
