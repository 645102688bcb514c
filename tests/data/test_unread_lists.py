"""Every list that looks like part of a corpus is read, or is reported with a reason."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from panurge.cli.main import app
from panurge.data.registry import read_corpus
from panurge.planning.corpus_summary import summarize_corpus
from panurge_models.errors import InputError
from tests.support.corpora import write_mtedx_corpus, write_tsv_corpus
from tests.support.layouts import write_file, write_workbook
from tests.support.trials import LocalJob


def make_rows(prefix, count, header=("audio", "transcript")):
    return [list(header), *([f"{prefix}{index}.wav", "déjà été"] for index in range(count))]


def write_table(path, count, header=("audio", "transcript"), encoding="utf-8"):
    rows = make_rows(path.stem, count, header)
    if path.suffix == ".xlsx":
        write_workbook(path, Feuil1=rows)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(("," if path.suffix == ".csv" else "\t").join(row) + "\n" for row in rows), encoding)


def write_kaldi(directory, ids, has_text=True):
    write_file(directory / "wav.scp", [f"{key} {key}.wav" for key in ids])
    if has_text:
        write_file(directory / "text", [f"{key} un" for key in ids])


def count_utterances(corpus):
    return {split: len(utterances) for split, utterances in corpus.splits.items()}


@pytest.mark.parametrize(
    ("name", "encoding"), [("train_2.csv", "cp1252"), ("train_2.csv", "utf-16"), ("train_2.xlsx", None)]
)
def test_a_second_part_in_another_format_is_read(tmp_path, name, encoding):
    write_table(tmp_path / "train_1.csv", 3)
    write_table(tmp_path / name, 2, ("Fichier", "Texte"), encoding)
    corpus = read_corpus(tmp_path)
    assert [utterance.transcript for utterance in corpus.splits["train"]] == ["déjà été"] * 5
    assert not corpus.unread_lists


@pytest.mark.parametrize(
    ("first_name", "message"), [("train_1.csv", "train_2.csv:1: no header"), ("train.csv", "train.csv, train_2.csv")]
)
def test_a_second_part_with_unknown_headers_is_rejected(tmp_path, first_name, message):
    write_table(tmp_path / first_name, 3)
    write_table(tmp_path / "train_2.csv", 2, ("Son", "Paroles"))
    with pytest.raises(InputError, match=message):
        read_corpus(tmp_path)


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_splits_in_other_formats_or_with_a_year_are_read(tmp_path, suffix):
    for name, count in {f"train{suffix}": 5, "train.xlsx": 9, "dev.xlsx": 2, f"test2024{suffix}": 3}.items():
        write_table(tmp_path / name, count)
    corpus = read_corpus(tmp_path)
    assert count_utterances(corpus) == {"train": 5, "dev": 2, "test": 3}
    assert list(map(str, corpus.unread_lists)) == [
        f"{tmp_path}/train.xlsx (the train split is read from train{suffix})"
    ]


@pytest.mark.parametrize(
    ("name", "lines", "reason"),
    [
        ("train_2.tsv", make_rows("more", 2), "the train split is read from train.tsv"),
        ("dev.csv", ["Son;Paroles", "a.wav;un"], "no header names an audio column"),
        ("dev.jsonl", [{"audio": "a.wav", "text": "un"}], "not part of the tsv layout"),
        ("supplement.txt", ["a.wav un", "b.wav deux"], "not part of the tsv layout"),
        ("2024/metadata.csv", ["file_name,text", "a.wav,un"], "not part of the tsv layout"),
        ("terrain/récit.eaf", ["<ANNOTATION_DOCUMENT/>"], "not part of the tsv layout"),
    ],
)
def test_a_list_that_is_not_read_is_reported_with_its_reason(tmp_path, name, lines, reason):
    write_table(tmp_path / "train.tsv", 3)
    write_file(tmp_path / name, lines)
    write_file(tmp_path / "README.txt", ["Enquête de 2024.", "Columns: audio, text", "Example: a.wav"])
    write_file(tmp_path / "config.json", [{"path": "/data", "rate": 16000}])
    (entry,) = list(map(str, read_corpus(tmp_path).unread_lists))
    assert entry.startswith(f"{tmp_path}/{name} ({reason}")


@pytest.mark.parametrize("name", ["train.csv", "train.xlsx"])
@pytest.mark.parametrize("layout", ["kaldi", "mtedx"])
def test_a_directorys_training_table_takes_priority_over_a_subdirectorys_layout(tmp_path, name, layout):
    write_kaldi(tmp_path / "test", "ab") if layout == "kaldi" else write_mtedx_corpus(tmp_path, count=1)
    write_table(tmp_path / name, 4)
    corpus = read_corpus(tmp_path)
    assert count_utterances(corpus) == {"train": 4}
    assert list(map(str, corpus.unread_lists))
    assert all(
        entry.startswith((f"{tmp_path}/test ", f"{tmp_path}/fr-en/")) for entry in list(map(str, corpus.unread_lists))
    )
    corpus = read_corpus(tmp_path, layout=layout)
    assert corpus.layout == layout
    assert [entry.partition(" ")[0] for entry in list(map(str, corpus.unread_lists))] == [f"{tmp_path}/{name}"]


def test_a_table_with_unknown_headers_is_reported_when_a_subdirectory_is_read(tmp_path):
    write_table(tmp_path / "relevé.csv", 4, ("Son", "Paroles"))
    write_kaldi(tmp_path / "old", "abc")
    assert list(map(str, read_corpus(tmp_path).unread_lists)) == [
        f"{tmp_path}/relevé.csv (no header names an audio column)"
    ]


def test_espnet_train_dev_is_dev_and_train_nodev_is_train(tmp_path):
    for name, ids in {"train": "abcde", "train_nodev": "abc", "train_dev": "de", "test": "f"}.items():
        write_kaldi(tmp_path / name, ids)
    corpus = read_corpus(tmp_path)
    ids = {split: "".join(utterance.id for utterance in utterances) for split, utterances in corpus.splits.items()}
    assert ids == {"train": "abc", "dev": "de", "test": "f"}
    assert list(map(str, corpus.unread_lists)) == [
        f"{tmp_path}/train (the train split is read from train_nodev/wav.scp)"
    ]


def test_a_train_dev_that_contains_train_is_not_dev(tmp_path):
    write_kaldi(tmp_path / "train", "abc")
    write_kaldi(tmp_path / "train_dev", "abcde")
    corpus = read_corpus(tmp_path)
    assert count_utterances(corpus) == {"train": 3}
    assert "shares utterance ids with train" in str(*corpus.unread_lists)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        *((name, "subset") for name in ("all.csv", "train.tsv", "all.jsonl", "all.json", "all.parquet")),
        *((name, "Usage prévu") for name in ("all.csv", "train.tsv", "all.jsonl")),
    ],
)
def test_a_split_column_is_recognised_under_another_name(tmp_path, name, column):
    splits = ["train"] * 70 + ["validation"] * 2 + ["TEST"] * 3
    rows = [
        {"audio": f"{index}.wav", "transcript": "un", "status": "valid", column: split}
        for index, split in enumerate(splits)
    ]
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    elif name.endswith("sv"):
        write_file(tmp_path / name, [list(rows[0]), *(list(row.values()) for row in rows)])
    else:
        write_file(tmp_path / name, rows if name.endswith("l") else ["[", ",\n".join(map(json.dumps, rows)), "]"])
    assert count_utterances(read_corpus(tmp_path)) == {"train": 70, "dev": 2, "test": 3}


def test_two_split_columns_are_ambiguous(tmp_path):
    write_file(tmp_path / "all.csv", ["audio,text,fold1,fold2", "a.wav,un,train,test", "b.wav,un,test,train"])
    with pytest.raises(InputError, match="fold1 or fold2 could be the split"):
        read_corpus(tmp_path)
    assert read_corpus(tmp_path, columns={"split": "fold2"}).splits["test"][0].audio.endswith("a.wav")


@pytest.mark.parametrize(
    ("suffix", "name", "lines"),
    [
        (".csv", "test.csv", ["audio,speaker,gender", "t.wav,Awa K,f"]),
        (".csv", "test.csv", ["audio,transcript", "t.wav,"]),
        (".tsv", "test.tsv", ["audio", "t.wav"]),
        (".csv", "test/t.wav", [""]),
        (".jsonl", "test.jsonl", [{"audio": "t.wav", "duration": 1}]),
        ("", "test/wav.scp", ["t t.wav"]),
    ],
)
def test_a_blind_test_split_is_reported_and_is_no_problem(tmp_path, suffix, name, lines):
    for split, ids in {"train": "abc", "dev": "d"}.items():
        if suffix == ".jsonl":
            write_file(tmp_path / f"{split}.jsonl", [{"audio": f"{key}.wav", "text": "un"} for key in ids])
        else:
            write_table(tmp_path / f"{split}{suffix}", len(ids)) if suffix else write_kaldi(tmp_path / split, ids)
    write_file(tmp_path / name, lines)
    corpus = read_corpus(tmp_path)
    assert count_utterances(corpus) == {"train": 3, "dev": 1, "test": 0}
    assert not corpus.problems
    assert "a blind test split" in str(*corpus.unread_lists)


def test_sentences_under_an_unknown_header_are_not_a_blind_test(tmp_path):
    write_table(tmp_path / "train.csv", 3)
    write_table(tmp_path / "test.csv", 2, ("audio", "Paroles"))
    with pytest.raises(InputError, match=r"test.csv:1: there is no column named transcript"):
        read_corpus(tmp_path)


@pytest.mark.slow
def test_a_job_with_a_blind_test_trains_and_keeps_its_trial_when_references_arrive(tmp_path):
    write_mtedx_corpus(tmp_path / "complete", count=9)
    root = shutil.copytree(tmp_path / "complete/fr-en", tmp_path / "fr-en")
    for language in ("fr", "en"):
        (root / f"data/test/txt/test.{language}").unlink()
    assert list(summarize_corpus(str(root), "utterance", {}, False)["splits"]) == ["train", "dev"]
    job = LocalJob(tmp_path, root, {"data.keep": ["overlap"]})
    job.run()
    report = job.read_report()
    assert report.succeeded
    assert list(report.sets) == ["dev", "dev-as-test"]
    assert "no references" in report.about_corpus
    with pytest.raises(InputError, match="has no references, so it cannot be scored"):
        job.make_plan(f"data.test={root}")
    assert list(job.make_plan(f"data.corpus={tmp_path / 'complete'}").trials) == [report.best_trial]


@pytest.mark.slow
def test_a_named_layout_replaces_detection_in_jobs_and_commands(tmp_path):
    root = write_tsv_corpus(tmp_path / "tones", 9, 2, 2, max_word_count=3)
    for split, count in {"train": 8, "dev": 1, "test": 1}.items():
        rows = [{"audio": f"audio/{split}{index}.wav", "translation": "one"} for index in range(count)]
        write_file(root / f"{split}.jsonl", rows)
    job = LocalJob(tmp_path, root, {"data.layout": "jsonl"})
    assert len(job.make_plan().dataset.utterances) == 8
    assert len(job.make_plan(f"data.corpus=[{{path: {root}, layout: table}}]").dataset.utterances) == 9
    with pytest.raises(InputError, match="has no corpus in the kaldi layout"):
        job.make_plan("data.layout=kaldi")
    with pytest.raises(InputError, match="is given two layouts"):
        job.make_plan(f"data.corpus=[{{path: {root}, layout: table}}]", "data.test=[{layout: jsonl}]")
    result = CliRunner().invoke(app, ["corpus", str(root), "--layout", "jsonl", "--json"])
    assert json.loads(result.stdout)["splits"]["train"]["utterances"] == 8
