import shutil

import numpy as np
import pytest

from panurge.data.shards import audio_loading
from panurge.lm.decontamination import HeldOutIndex
from panurge.planning.corpus_summary import format_corpus_summary, summarize_corpus
from panurge.runner.plan_summary import collect_plan_notes
from panurge_models.errors import InputError
from tests.support.corpora import SAMPLE_RATE, add_clip, synthesize_speech, write_tsv_corpus
from tests.support.layouts import write_file
from tests.support.trials import LocalJob

SENTENCE = "un deux trois quatre cinq un"


def make_tone(seed):
    return synthesize_speech(["un", "deux", "six"], np.random.default_rng(seed))


def add_invalid_rows(directory, split):
    """Add a row with each problem, and return a fragment of the expected message by location."""
    first_line = len((directory / f"{split}.tsv").read_text().splitlines()) + 1
    for name, audio in {
        "gone": make_tone(1),
        "void": make_tone(2),
        "cut": make_tone(3),
        "empty": [],
        "hush": np.full(SAMPLE_RATE, 0.3),
    }.items():
        add_clip(directory, split, name, audio)
    (directory / "audio/gone.wav").unlink()
    (directory / "audio/void.wav").write_bytes(b"")
    (directory / "audio/cut.wav").write_bytes((directory / "audio/cut.wav").read_bytes()[:900])
    add_clip(directory, split, "mute", make_tone(4), "", "")
    with (directory / f"{split}.tsv").open("a") as file:
        file.write(f"{split}0\taudio/mute.wav\tun\tone\nlost a tab\tun\n")
    messages = [
        "is missing",
        "void.wav is empty",
        "cut short",
        "audio is empty",
        "is silent",
        "is empty",
        "the id",
        "2 cells",
    ]
    return {f"{directory}/{split}.tsv:{line}": fragment for line, fragment in enumerate(messages, first_line)}


def add_overlapping_rows(directory):
    add_clip(directory, "test", "known", make_tone(5), SENTENCE, "one two three four five one")
    add_clip(directory, "train", "respoken", make_tone(6), f"{SENTENCE.title()} !", "x")
    add_clip(directory, "train", "copied", make_tone(5), "un", "one")


def test_each_problem_is_listed_by_file_and_line(tmp_path):
    expected = add_invalid_rows(directory := write_tsv_corpus(tmp_path, 4, 2, 2), "train")
    add_overlapping_rows(directory)
    expected[f"{directory}/train.tsv:14"] = f"its transcript is also that of {directory}/test.tsv:4"
    expected[f"{directory}/train.tsv:15"] = f"its audio is also that of {directory}/test.tsv:4"
    actual = summarize_corpus(str(directory), "utterance", {}, False)
    messages = dict(problem.split(": ", 1) for problem in actual["problems"])
    assert messages.keys() == expected.keys()
    assert all(expected[location] in messages[location] for location in messages)
    assert not actual["is_sound"]


def find_overlapping_rows(directory, test_texts, training_texts):
    corpus = write_tsv_corpus(directory, 0, 1, 0, max_word_count=1)
    for split, texts in (("test", test_texts), ("train", training_texts)):
        for index, text in enumerate(texts):
            add_clip(corpus, split, f"{split}{index}", make_tone([len(split), index]), text, "x")
    problems = summarize_corpus(str(corpus), "utterance", {}, False)["problems"]
    return [int(problem.split(":")[1]) - 2 for problem in problems]


@pytest.mark.parametrize(
    ("test_texts", "overlapping", "distinct"),
    [
        (
            ["Le train part à midi.", "Nous irons tous à la mer."],
            ["Le train part à midi. Nous irons tous à la mer.", "Demain, le train part à midi pile"],
            ["Le train part à minuit", "le train part à midinette", "irons tous à la mer", "le train", "part à midi"],
        ),
        (["Bonjour à tous.", "Entrez donc."], ["Bonjour à tous, entrez donc !"], ["Bonjour à tous", "Entrez donc"]),
        (
            [
                "Merci beaucoup. Le train part à midi. nous avons vu que M. Martin est déjà là.",
                "今天天气很好我们去公园。谢谢大家。",
            ],
            ["Le train part à midi.", "Demain, le train part à midi pile", "他说今天天气很好我们去公园吧"],
            ["Merci beaucoup.", "nous avons vu que M. Dupont part", "谢谢大家"],
        ),
        (["a b c d e f g h i j"], ["b c d e f g h i"], ["b c d e f g h", "a b c d e f g h x i j"]),
        (
            ["今天天气很好，我们去公园。", "谢谢大家"],  # noqa: RUF001
            ["今天天气很好我们去公园", "今天 天气 很 好 我们 去 公园", "他说今天天气很好我们去公园吧"],
            ["谢谢大家", "今天天气很好我们去学校"],
        ),
        (
            ["明日は東京で会議があります", "ありがとうございました"],
            ["明日は東京で会議があります。"],
            ["ありがとうございました"],
        ),
        (["วันนี้อากาศดีมากเราไปสวนกัน", "ขอบคุณมากครับ"], ["วันนี้อากาศดีมาก เราไปสวนกัน"], ["ขอบคุณมากครับ"]),
    ],
    ids=[
        "joined",
        "short and joined",
        "one of several sentences",
        "cut from a longer one",
        "Chinese",
        "Japanese",
        "Thai",
    ],
)
def test_a_training_text_overlaps_a_scored_one_that_it_contains(tmp_path, test_texts, overlapping, distinct):
    assert find_overlapping_rows(tmp_path, test_texts, overlapping + distinct) == list(range(len(overlapping)))


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("demain le train part à midi pile", True),
        ("demain le train part à minuit", False),
        ("他说今天天气很好我们去公园吧", True),
        ("今天天气很好我们去学校", False),
    ],
)
def test_language_models_and_labelling_drop_a_text_that_contains_a_held_out_sentence(sentence, expected):
    assert HeldOutIndex(["Le train part à midi.", "今天天气很好我们去公园。"]).find_overlaps([sentence]) == [expected]


def test_segments_are_checked_against_their_recording_and_against_those_of_test(tmp_path):
    write_file(tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, 9 * SAMPLE_RATE))
    header = "audio\toffset\tduration\ttranscript"
    write_file(tmp_path / "test.tsv", [header, "a.wav\t2\t2\tx"])
    write_file(tmp_path / "train.tsv", [header, "a.wav\t0\t2.2\tx", "a.wav\t2.1\t2\tx", "a.wav\t8\t4\tx"])
    write_file(tmp_path / "dev.tsv", ["audio\tduration\ttranscript", "a.wav\t1\tx"])
    messages = (
        "\n".join(summarize_corpus(str(tmp_path), "utterance", {}, False)["problems"])
        .replace(f"{tmp_path}/", "")
        .splitlines()
    )
    assert messages == [
        "train.tsv:3: its audio is also in test.tsv:2.",
        "train.tsv:4: it ends at 12.00 s, but a.wav lasts 9.00 s.",
        "dev.tsv:2: its duration is 1 s, but a.wav lasts 9.00 s. For a part of a file, add an offset column.",
    ]


@pytest.mark.slow
def test_trimmed_segments_are_counted(tmp_path, corpus):
    write_file(tmp_path / "talk/a.wav", np.random.default_rng(0).normal(0, 0.1, 3 * SAMPLE_RATE))
    write_file(tmp_path / "talk/test.tsv", ["audio\toffset\tduration\ttranslation", "a.wav\t0\t1\tx", "a.wav\t2\t3\ty"])
    assert "recording: 1 in test" in format_corpus_summary(
        summarize_corpus(str(tmp_path / "talk"), "utterance", {}, False)
    )
    plan = LocalJob(tmp_path, corpus, {"data.test": str(tmp_path / "talk")}).make_plan()
    assert "Trimmed to the end of their recording, 1 in " in "\n".join(collect_plan_notes(plan))


@pytest.mark.slow
def test_a_few_bad_training_rows_are_left_out_and_counted(tmp_path):
    add_invalid_rows(directory := write_tsv_corpus(tmp_path / "tones", 200, 2, 2, max_word_count=4), "train")
    add_overlapping_rows(directory)
    job = LocalJob(tmp_path, directory)
    messages = "\n".join(collect_plan_notes(job.make_plan()))
    assert "3 with audio that cannot be read: gone (train.tsv:202)" in messages
    assert "train.tsv:209 (it has 2 cells" in messages
    job.run()
    counts = job.read_record().data
    assert (counts["training_utterances"], sum(counts["left_out"].values())) == (
        200,
        10,
    )
    assert job.read_report().succeeded
    with pytest.raises(InputError, match=r"10 of the 210 training rows .* data.max_bad_share is 0.045"):
        job.make_plan("data.max_bad_share=0.045")
    (kept,) = job.make_plan("data.keep=[overlap, silent]").trials.values()
    assert kept.record.data["training_utterances"] == 203
    assert kept.state == "new"


@pytest.mark.slow
def test_many_missing_files_stop_the_job_before_any_is_decoded(tmp_path, monkeypatch):
    directory = write_tsv_corpus(tmp_path / "tones")
    for path in sorted(directory.glob("audio/train*"))[:4]:
        path.unlink()
    monkeypatch.setattr(audio_loading, "read_pcm", None)
    with pytest.raises(InputError, match=r"4 of the 29 training rows (.|\n)*train.tsv:2: .* is missing"):
        LocalJob(tmp_path, directory).make_plan()


@pytest.mark.parametrize("split", ["dev", "test"])
@pytest.mark.parametrize("row", ["x\tnone.wav\tun\tone", "x\ttrain.tsv\tun\tone", "x\tun"])
@pytest.mark.slow
def test_one_unreadable_row_of_a_scored_set_stops_the_job_and_of_another_does_not(tmp_path, corpus, split, row):
    with (shutil.copytree(corpus, tmp_path / "bad") / f"{split}.tsv").open("a") as file:
        file.write(row)
    with pytest.raises(InputError, match=rf"{split}.tsv:\d: "):
        LocalJob(tmp_path, tmp_path / "bad").make_plan()
    assert LocalJob(tmp_path, tmp_path / "bad", {"data.dev": corpus}).make_plan().trials


@pytest.mark.slow
def test_no_stage_trains_on_the_test_set_of_another_corpus(tmp_path, corpus):
    other = write_tsv_corpus(tmp_path / "other", 1, 1, 1)
    add_clip(other, "test", "known", make_tone(5))
    shutil.copy(corpus / "audio/train3.wav", other / "audio/known.wav")
    job = LocalJob(tmp_path, corpus, {"data.test": str(other), "stages": {"one": {}, "two": {}}})
    assert [trial.stage.training_set.excluded_rows for trial in job.make_plan().trials.values()] == [
        {"that recur in dev or test": [3]}
    ] * 2


@pytest.mark.slow
def test_a_mapped_column_is_read_and_one_that_no_table_has_is_rejected(tmp_path, corpus):
    directory = shutil.copytree(corpus, tmp_path / "renamed")
    for path in directory.glob("*.tsv"):
        path.write_text(path.read_text().replace("\ttranslation", "\tAnglais", 1))
    expected = list(LocalJob(tmp_path, corpus).make_plan().trials)
    job = LocalJob(tmp_path, directory, {"data.columns.translation": "anglais"})
    assert list(job.make_plan().trials) == expected
    with pytest.raises(InputError, match=r"data.columns.speaker has no effect"):
        job.make_plan("data.columns.speaker=voix")
