import random

import pytest

from panurge.data.registry import read_corpus
from panurge_models.errors import InputError
from tests.support.layouts import write_file


def write_and_split(directory, rows, name="all.tsv", header="audio\tspeaker\ttranscript"):
    write_file(directory / name, [header, *rows])
    corpus = read_corpus(directory)
    return {
        (utterance.audio.rpartition("/")[2], utterance.speaker): split
        for split, utterances in corpus.splits.items()
        for utterance in utterances
    }


def make_rows(speaker_count, utterances_per_speaker=3):
    return [
        [f"{speaker}-{index}.wav", speaker, "un"]
        for speaker in range(speaker_count)
        for index in range(utterances_per_speaker)
    ]


@pytest.mark.parametrize("speaker_count", [3, 7, 400])
def test_no_speaker_is_in_two_splits_and_none_is_empty(tmp_path, speaker_count):
    actual = write_and_split(tmp_path, make_rows(speaker_count))
    assert len({(speaker, split) for (_, speaker), split in actual.items()}) == speaker_count
    assert set(actual.values()) == {"train", "dev", "test"}
    assert "by speaker" in read_corpus(tmp_path).about
    assert speaker_count < 400 or 0.85 < list(actual.values()).count("train") / len(actual) < 0.95


def test_splits_stay_when_the_table_is_moved_reordered_or_added_to(tmp_path):
    first = write_and_split(tmp_path / "a", make_rows(200))
    more = make_rows(260, 4)
    random.Random(0).shuffle(more)
    assert first.items() <= write_and_split(tmp_path / "b", more).items()
    assert [speaker for (name, speaker), split in first.items() if split == "test"][:6:3] == ["39", "51"], (
        "in any release"
    )


def test_a_speaker_with_most_of_the_speech_is_trained_on(tmp_path):
    for main_speaker in range(5):
        actual = write_and_split(
            tmp_path, make_rows(5) + [[f"x{index}.wav", main_speaker, "un"] for index in range(50)]
        )
        assert actual["x0.wav", str(main_speaker)] == "train"


def test_without_speakers_a_recording_is_in_one_split(tmp_path):
    write_file(
        tmp_path / "a.tsv",
        ["audio\toffset\tduration\ttext", *([f"{index % 5}.wav", index, 1, "un"] for index in range(50))],
    )
    assert sorted(map(len, read_corpus(tmp_path).splits.values())) in ([10, 10, 30], [10, 20, 20])


@pytest.mark.slow
def test_a_large_corpus_holds_out_about_two_thousand_utterances_a_split(tmp_path):
    actual = list(write_and_split(tmp_path, make_rows(90_000, 1)).values())
    assert 900 < actual.count("dev") <= 2100
    assert 900 < actual.count("test") <= 2100


def test_named_splits_are_kept(tmp_path):
    assert set(write_and_split(tmp_path / "a", make_rows(9), "train.csv").values()) == {"train"}
    labelled_rows = [
        [*row, name] for row, name in zip(make_rows(4, 1), ["Train", "validation", "test", "other"], strict=True)
    ]
    assert list(write_and_split(tmp_path / "b", labelled_rows, header="audio\tspeaker\ttext\tsplit").values()) == [
        "train",
        "dev",
        "test",
    ]
    assert "all.tsv:5: its split must be" in str(*read_corpus(tmp_path / "b").get_problems("test"))


def test_dev_comes_out_of_train_where_there_is_only_a_test(tmp_path):
    write_file(tmp_path / "test.csv", ["audio,text", "t.wav,un"])
    write_file(tmp_path / "train.csv", ["audio,text", *(f"{index}.wav,un" for index in range(9))])
    actual = read_corpus(tmp_path).splits
    assert len(actual["train"]) + len(actual["dev"]) == 9
    assert len(actual["test"]) == 1 <= len(actual["dev"])


def count_utterances(path):
    return {split: len(utterances) for split, utterances in read_corpus(path).splits.items()}


def test_audio_directories_or_a_column_determine_the_splits(tmp_path):
    names = ["train_audio"] * 8 + ["dev"] + ["test"] * 2
    write_file(
        tmp_path / "dev/lists/all.csv",
        ["audio,text", *(f"../{name}/{index}.wav,un" for index, name in enumerate([*names, "more"]))],
    )
    assert count_utterances(tmp_path / "dev/lists") == {"train": 8, "dev": 1, "test": 2}
    assert "all.csv:13: " in str(*read_corpus(tmp_path / "dev/lists").get_problems("test"))
    write_file(
        tmp_path / "b/training_data.csv",
        ["audio,text,split", *(f"{index}.wav,un,{name}" for index, name in enumerate(names))],
    )
    assert count_utterances(tmp_path / "b") == {"train": 8, "dev": 1, "test": 2}


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [("valid.csv", ["a.wav,un"], "valid.csv:1: no header"), ("train_2.csv", ["audio,text"], "train.csv, train_2.csv")],
)
def test_no_list_of_a_split_is_silently_lost(tmp_path, name, lines, message):
    for split in ("train", "test"):
        write_file(tmp_path / f"{split}.csv", ["audio,text", *(f"{split}{index}.wav,un" for index in range(5))])
    write_file(tmp_path / name, lines)
    with pytest.raises(InputError, match=message):
        read_corpus(tmp_path)


def test_split_lists_take_priority_and_other_lists_are_reported(tmp_path):
    for name, count in {"train": 4, "train_old": 9, "development": 2, "évaluation": 1}.items():
        write_file(
            tmp_path / f"{name}.json",
            [{"audio_filepath": f"{name}{index}.wav", "text": "un"} for index in range(count)],
        )
    write_file(tmp_path / "metadata.csv", ["file_name,text", *(f"{index}.wav,un" for index in range(7))])
    write_file(tmp_path / "README.txt", ["Fields: id, audio_filepath, text"])
    assert count_utterances(tmp_path) == {"train": 4, "dev": 2, "test": 1}
    assert list(map(str, read_corpus(tmp_path).unread_lists)) == [
        f"{tmp_path}/train_old.json (the train split is read from train.json)",
        f"{tmp_path}/metadata.csv (not part of the jsonl layout; name it as a corpus, or set data.layout)",
    ]


@pytest.mark.parametrize("name", ["train.csv", "train.tsv"])
def test_rows_that_are_marked_or_kept_apart_are_never_trained_on(tmp_path, name):
    marked = [[f"{index}.wav", "un", split] for index, split in enumerate(["train", "train", "dev", "test"])]
    write_file(tmp_path / "a" / name, ["audio\ttranscript\tsplit", *marked])
    write_file(
        tmp_path / "b/all.tsv",
        ["audio\ttext", *([f"{split.replace('train', 'wav')}/{index}", text] for index, text, split in marked)],
    )
    assert count_utterances(tmp_path / "a") == count_utterances(tmp_path / "b") == {"train": 2, "dev": 1, "test": 1}
