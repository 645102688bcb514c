import csv
import gc
import io
import json
import pickle
import time
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from panurge.data.registry import read_corpus
from panurge.storage.filesystem import get_basename
from panurge_models.errors import InputError

TABLE = (
    'id\taudio\ttranscript\ttranslation\na\ta.wav\t"Déjà\t"Already\nb\tb.wav\tdit-il\the said\nc\tc.wav\tNA\tnull"\n'
)


def write_and_read(directory, data, name="train.tsv", **columns):
    (directory / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_corpus(directory, columns=columns)


def list_texts(corpus):
    assert not corpus.problems
    return [
        (utterance.id, get_basename(utterance.audio), utterance.transcript, utterance.translation)
        for utterance in corpus.splits["train"]
    ]


def test_a_lone_quote_merges_no_rows(tmp_path):
    assert list_texts(write_and_read(tmp_path, TABLE)) == [
        ("a", "a.wav", '"Déjà', '"Already'),
        ("b", "b.wav", "dit-il", "he said"),
        ("c", "c.wav", "NA", 'null"'),
    ]


def save_with_csv_module(quoting):
    file = io.StringIO()
    csv.writer(file, "excel-tab", quoting=quoting).writerows(line.split("\t") for line in TABLE.splitlines())
    return file.getvalue()


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.rstrip("\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace("\n", "\t\n") + "\n\t\t\n",
        TABLE.replace("\t", " \t ").replace("audio", "Audio"),
        TABLE.replace("he said", "he\u2028said"),
        unicodedata.normalize("NFD", TABLE),
        *(TABLE.encode(encoding) for encoding in ("cp1252", "utf-16", "utf-16-le")),
        save_with_csv_module(csv.QUOTE_MINIMAL),
        save_with_csv_module(csv.QUOTE_ALL),
    ],
)
def test_a_table_as_users_save_it_reads_like_a_clean_one(tmp_path, saved):
    assert list_texts(write_and_read(tmp_path, saved)) == list_texts(write_and_read(tmp_path, TABLE))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TABLE.encode("utf-16")[:-1], r"train.tsv:4: the text has an invalid byte sequence"),
        ("", "no header"),
        ("audio\tstart_ms\tend_ms\ttranslation\n", "the column end_ms is not read"),
        ("audio\ttext\tsentence\n", "text or sentence could be the transcript. Name one in data.columns.transcript"),
        ("audio\toffset\ttranslation\n", "needs a duration"),
        ("audio\twords\n", "no column named transcript or translation"),
        ("audio\ttranslation\ttranslation\n", "two columns named translation"),
    ],
)
def test_an_ambiguous_table_is_rejected_with_its_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        write_and_read(tmp_path, data)


def test_every_bad_row_is_named_by_its_line(tmp_path):
    rows = [
        "a\ta.wav\t0\t1,5\tok",
        "b\ta.wav\t0\t1\tone\ttoo many",
        "c\ta.wav\t0\tnan\tx",
        "a\ta.wav\t2\t1\tx",
        "d\t\t0\t1\tx",
    ]
    corpus = write_and_read(tmp_path, "\n".join(["id\taudio\toffset\tduration\ttranslation", *rows]))
    assert sorted(problem.location.rpartition(":")[2] for problem in corpus.problems) == ["3", "4", "5", "6"]
    assert corpus.splits["train"][0].duration_seconds == 1.5


WORDS = st.lists(
    st.sampled_from(["é", "Ça", '"', '"oui"', ",", ";", "1,5", "=1+1", "NA", "l'eau", "\\", "\n"]), min_size=1
)
ROWS = st.lists(
    st.tuples(st.integers(0, 99_999), st.integers(1, 9999), WORDS.map(" ".join).filter(str.strip)), min_size=1
)
NAMES = [
    ("audio", "offset", "duration", "transcript"),
    ("Fichier", "Début (s)", " DURÉE ", "Texte"),
    ("audio_filepath", "Start", "Duration", "sentence"),
]


def list_segments(corpus):
    assert not corpus.problems
    return [
        (get_basename(utterance.audio), utterance.offset_seconds, utterance.duration_seconds, utterance.transcript)
        for utterance in corpus.splits["train"]
    ]


def make_expected_segments(rows):
    return [
        (f"é{index}.wav", start / 100, length / 100, " ".join(text.split()))
        for index, (start, length, text) in enumerate(rows)
    ]


@given(ROWS, st.sampled_from(NAMES), st.sampled_from(",;\t"), st.permutations(range(4)), st.data())
@pytest.mark.slow
def test_any_way_of_saving_a_sheet_gives_the_same_utterances(tmp_path_factory, rows, names, delimiter, order, data):
    def choose_one(*choices):
        return data.draw(st.sampled_from(choices))

    directory = tmp_path_factory.mktemp("sheet")
    file = io.StringIO()
    mark = choose_one(".", ",")
    options = {"quoting": choose_one(csv.QUOTE_MINIMAL, csv.QUOTE_ALL), "lineterminator": choose_one("\r\n", "\n")}
    sheet = csv.writer(file, delimiter=delimiter, **options)
    sheet.writerows(choose_one([], [["Corpus audio, version 2", "", "", ""], [""] * 4]))
    sheet.writerow(names[index] for index in order)
    for index, (start, length, text) in enumerate(rows):
        (directory / f"é{index}.wav").touch()
        cells = [f"é{index}.wav", *(str(time / 100).replace(".", mark) for time in (start, length)), text]
        sheet.writerows([[cells[index] for index in order], *choose_one([], [[]], [[""] * 4])])
    saved = choose_one("", "\ufeff") + unicodedata.normalize(choose_one("NFC", "NFD"), file.getvalue())
    assert list_segments(
        write_and_read(directory, saved, choose_one("train.csv", "Train.CSV", "fr-train.txt"))
    ) == make_expected_segments(rows)


@given(
    ROWS, st.sampled_from(NAMES), st.booleans(), st.sampled_from(["\n", "\r\n", "\n\n"]), st.sampled_from([str, float])
)
def test_any_way_of_saving_json_lines_gives_the_same_utterances(tmp_path_factory, rows, names, is_ascii, end, number):
    cells = [
        (f"é{index}.wav", number(start / 100), number(length / 100), text)
        for index, (start, length, text) in enumerate(rows)
    ]
    lines = [json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=is_ascii) for row in cells]
    assert list_segments(
        write_and_read(tmp_path_factory.mktemp("lines"), "\ufeff" + end.join(lines), "train.jsonl")
    ) == make_expected_segments(rows)


def test_a_typed_table_keeps_its_quotes_and_an_open_one_merges_no_rows(tmp_path):
    typed = 'audio, text\na.wav, "Oui\nb.wav, non"\nc.wav, "Ah" dit-il\nd.wav, "un, deux" \ne.wav, un, deux\n'
    corpus = write_and_read(tmp_path, typed, "train.csv")
    assert [utterance.transcript for utterance in corpus.splits["train"]] == ['"Oui', 'non"', '"Ah" dit-il', "un, deux"]
    assert "train.csv:6: it has 3 cells, and the header 2" in str(*corpus.problems)


def test_times_may_be_clocks_and_ends_but_not_ambiguous_thousands(tmp_path):
    corpus = write_and_read(
        tmp_path, "audio;start;end;text\na.wav;1:02,5;0:01:04;x\na.wav;1.200;1201,5;y\na.wav;3;2;z", "train.csv"
    )
    assert [(utterance.offset_seconds, utterance.duration_seconds) for utterance in corpus.splits["train"]] == [
        (62.5, 1.5)
    ]
    assert "may be thousands" in corpus.problems[0].message
    assert "before it starts" in corpus.problems[1].message


def test_columns_are_mapped_and_a_native_table_ignores_unmapped_ones(tmp_path):
    table = "audio\ttranslation\ttext\tutt_id\na.wav\tone\tun\tx\n"
    assert list_texts(write_and_read(tmp_path, table)) == [("train-1", "a.wav", "", "one")]
    assert list_texts(write_and_read(tmp_path, table, transcript="TEXT", id="utt_id")) == [("x", "a.wav", "un", "one")]
    assert list_texts(write_and_read(tmp_path, "son\tmots\na.wav\tun", audio="Son", transcript="mots"))[0][1:3] == (
        "a.wav",
        "un",
    )


def test_a_split_that_cannot_be_read_is_not_skipped(tmp_path):
    (tmp_path / "dev.csv").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    with pytest.raises(InputError, match=r"dev.csv:1: the text has an invalid byte"):
        write_and_read(tmp_path, "audio,text\na.wav,un", "train.csv")


@pytest.mark.parametrize(
    "line", ['{"audio": "a.wav"', "[1]", '{"audio": ["a"], "text": "x"}', '{"audio": "a", "text": "\\ud800"}']
)
def test_a_bad_line_of_json_is_named(tmp_path, line):
    corpus = write_and_read(tmp_path, f'{{"audio": "a.wav", "text": "un"}}\n\n{line}', "train.jsonl")
    assert len(corpus.splits["train"]) == 1
    assert "train.jsonl:3: " in str(*corpus.problems)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"\n" * 20_000_001, "20,000,000 lines"),
        (b"a" * 10_000_001, "a line has"),
        (b"a.wav\n" * 10**5, "first 1000 rows"),
    ],
    ids=["lines", "a line", "bad rows"],
)
def test_a_list_past_a_limit_is_rejected_quickly(tmp_path, body, message, request):
    gc.freeze()  # or the time would include sweeping all that earlier tests have left
    request.addfinalizer(gc.unfreeze)
    started = time.process_time()
    with pytest.raises(InputError, match=message):
        write_and_read(tmp_path, b"audio\ttranscript\n" + body)
    assert time.process_time() - started < 2


def test_a_list_of_gigabytes_is_rejected_unread(tmp_path):
    with (tmp_path / "train.tsv").open("w") as file:
        file.write("audio\ttranscript\n")
        file.truncate(5 * 10**9)
    with pytest.raises(InputError, match="larger than 4 GB"):
        read_corpus(tmp_path)


@pytest.mark.parametrize("name", ["train.csv", "train.tsv"])
def test_segments_whose_times_have_unknown_names_are_not_given_the_whole_recording(tmp_path, name):
    table = "audio\ttmin\ttmax\ttranscript\na.wav\t0\t1\tun\na.wav\t1\t2\tdeux"
    with pytest.raises(InputError, match="several texts to one file, and no times"):
        write_and_read(tmp_path, table, name)
    assert list_segments(write_and_read(tmp_path, table, name, offset="tmin", end="tmax"))[1] == ("a.wav", 1, 1, "deux")


@pytest.mark.parametrize("column", ["Durée", "fin", "Début enregistrement", "Audio (s)", "speaker_id"])
def test_a_tsv_table_with_native_column_names_is_read_whatever_is_in_it_or_beside_it(tmp_path, column):
    (tmp_path / "eval_results.csv").write_text("audio,wer\na.wav,3")
    corpus = write_and_read(tmp_path, f"audio\ttranscript\t{column}\na.wav\tun\ttest 3")
    assert list(corpus.splits) == ["train"]
    assert list_segments(corpus) == [("a.wav", None, None, "un")]


def test_a_column_error_keeps_its_message_and_job_key_between_processes(tmp_path):
    with pytest.raises(InputError) as raised:
        write_and_read(tmp_path, "audio\ttext\tsentence\n")
    restored = pickle.loads(pickle.dumps(raised.value))
    assert str(restored) == str(raised.value)
    assert restored.key == "data.columns.transcript"
