"""Texts are decoded and detokenised correctly, and what is not a transcript is never a target."""

import datetime
import json

import pytest

from panurge.data.registry import read_corpus
from panurge_models.errors import InputError
from tests.support.layouts import write_file, write_workbook

FRENCH = ["« Déjà l\u2019été… »", "un œuf à 2 €", "Ça a été créé près de la forêt", "Où êtes-vous allés ?"]


def read_transcripts(path, split="train"):
    return [utterance.transcript for utterance in read_corpus(path).splits[split]]


@pytest.mark.parametrize(
    ("name", "encoding"), [("train.csv", "cp1252"), ("train.csv", "mac_roman"), ("train.txt", "utf-16")]
)
def test_french_excel_exports_are_decoded(tmp_path, name, encoding):
    rows = [
        ["Fichier", "Début", "Durée", "Texte"],
        *([f"{index}.wav", "1\xa0200,5", "1,25", t] for index, t in enumerate(FRENCH)),
    ]
    delimiter = "\t" if encoding == "utf-16" else ";"
    (tmp_path / name).write_text("\n".join(map(delimiter.join, rows)), encoding, newline="\r\n")
    utterances = read_corpus(tmp_path).splits["train"]
    assert [
        (utterance.offset_seconds, utterance.duration_seconds, utterance.transcript) for utterance in utterances
    ] == [(1200.5, 1.25, t) for t in FRENCH]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_encoding_is_detected_from_the_whole_file(tmp_path, encoding):
    rows = [f"{index}.wav,{'word ' * 200}" for index in range(2000)]
    last_text = " ".join(FRENCH)
    (tmp_path / "train.csv").write_text("\n".join(["audio,text", *rows, f"z.wav,{last_text}"]), encoding)
    assert read_transcripts(tmp_path)[-1] == last_text


@pytest.mark.parametrize("text", ["été", "¿Dónde está el niño?", "Schöne Grüße", "não há tempo"])
def test_a_short_windows_1252_file_is_decoded(tmp_path, text):
    (tmp_path / "train.csv").write_text(f"audio;text\na.wav;{text}", "cp1252")
    assert read_transcripts(tmp_path) == [text]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Dzień dobry, proszę się przedstawić"),
        ("cp1250", "děkuji, dobře"),
        ("cp1250", "Jó reggelt, az erdő fölött gyönyörű a felhő"),
        ("cp1250", "Bună dimineaţa, ce mai faceţi astăzi"),
        ("cp1250", "Dobar dan, što ćete naručiti"),
        ("cp1251", "Здравствуйте, друзья"),
        ("cp1254", "Günayd\u0131n, nas\u0131ls\u0131n\u0131z değil mi"),
        ("gb18030", "请在提示音之后留言"),
    ],
)
def test_another_code_page_is_rejected_by_name(tmp_path, encoding, text):
    (tmp_path / "train.csv").write_text(f"audio;text\na.wav;{text}", encoding)
    with pytest.raises(InputError, match=f"train.csv: its encoding is ambiguous, and may be {encoding}"):
        read_corpus(tmp_path)


def test_a_file_that_mixes_encodings_is_a_problem(tmp_path):
    rows = "".join(f"{index}.wav,{text}\n" for index, text in enumerate(FRENCH * 3))
    (tmp_path / "train.csv").write_bytes("audio,text\na.wav,déjà été\n".encode() + rows.encode("cp1252"))
    assert "train.csv:2: its transcript was decoded with the wrong encoding" in str(read_corpus(tmp_path).problems[0])


def test_workbook_cells_keep_their_values_and_rows(tmp_path):
    rows = [
        ["id", "audio", "start", "end", "text"],
        [1, "a.wav", datetime.time(0, 1, 2, 500_000), 64, '"Oui"\nnon'],
        [],
        [2, "a.wav", 64.5, 65, 1789],
        [3, "a.wav", "tôt", 67, "un"],
    ]
    write_workbook(tmp_path / "train.xlsx", Notes=[["À relire"]], Données=rows)
    corpus = read_corpus(tmp_path)
    actual = [
        (utterance.id, utterance.offset_seconds, utterance.duration_seconds, utterance.transcript)
        for utterance in corpus.splits["train"]
    ]
    assert actual == [("1", 62.5, 1.5, '"Oui" non'), ("2", 64.5, 0.5, "1789")]
    assert corpus.problems[0].location.endswith("train.xlsx:5")
    assert "train.xlsx[Notes] (" in str(*corpus.unread_lists)


def test_two_unnamed_sheets_and_a_truncated_workbook_are_rejected(tmp_path):
    rows = [["audio", "text"], ["a.wav", "un"]]
    write_workbook(path := tmp_path / "corpus.xlsx", Feuil1=rows, Feuil2=rows)
    with pytest.raises(InputError, match="has the sheets Feuil1, Feuil2"):
        read_corpus(tmp_path)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match=r"corpus.xlsx: the workbook is damaged"):
        read_corpus(tmp_path)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("#NOM?", "error value"),
        ("#N/A", "error value"),
        ("textes/b.txt", "file name"),
        ("1\n00:00:00,000 --> 00:00:02,000\nBonjour", "timestamps"),
        ("[00:00.000 --> 00:02.000] Bonjour", "timestamps"),
        ("0.000000\t1.500000\tBonjour", "timestamps"),
        ('{"text": "Bonjour"}', "another file format"),
        ("['un', 'deux']", "another file format"),
        (r"{\rtf1\ansi Bonjour}", "another file format"),
        ("d\ufffdj\ufffd", "replacement characters"),
        ("c&apos; est", "Moses escapes"),
        ("dÃ©jÃ  vu", "wrong encoding"),
    ],
)
def test_text_that_is_not_a_transcript_is_a_problem(tmp_path, text, reason):
    for stem, content in {"a": "un", "b": text}.items():
        write_file(tmp_path / f"train/{stem}.txt", [content])
        (tmp_path / f"train/{stem}.wav").touch()
    (problem,) = read_corpus(tmp_path).problems
    assert problem.location.endswith("b.txt:1")
    assert reason in problem.message
    assert read_transcripts(tmp_path) == ["un"]


def test_unusual_transcripts_are_kept(tmp_path):
    texts = [*FRENCH, "42", "12:30", "3,5 4,5 ou 5", "[rires] oui", "<unk> oui", "{euh} oui", "#MeToo", "nan", "NÃO"]
    texts += ["ouvre a.wav", "ááá ówώmbi", "ma˥˩", "你好", "Здравствуйте", "éééééééé", "R&D", "päällä hääyö"]
    write_file(tmp_path / "train.jsonl", [{"audio": f"{index}.wav", "text": text} for index, text in enumerate(texts)])
    assert read_transcripts(tmp_path) == texts


@pytest.mark.parametrize(("defect_count", "problem_count"), [(1, 0), (3, 3)])
def test_a_published_test_set_stays_whole_unless_many_texts_are_defective(tmp_path, defect_count, problem_count):
    rows = [["c", f"{index}.mp3", "#NAME?" if index < defect_count else "un"] for index in range(200)]
    write_file(tmp_path / "test.tsv", [["client_id", "path", "sentence"], *rows])
    assert len(read_corpus(tmp_path).get_problems("test")) == problem_count


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("text.tc.en", "It &apos;s &quot; late &quot; , isn &apos;t it ?", "It's \"late\", isn't it?"),
        ("text.tc.en", "Yes , it is .", "Yes, it is."),
        ("text.tc.en", "Wait ( now ) ... go, go, go, go.", "Wait ( now ) ... go, go, go, go."),
        ("text.tc.fr", "c&apos; est l&apos; heure &amp; &#91; demie &#93; .", "c'est l'heure & [demie]."),
        ("text", "c&apos; est l&apos; heure", "c'est l'heure"),
        ("text", "oui , non .", "oui , non ."),
    ],
)
def test_espnet_texts_are_detokenised_and_raw_texts_are_not(tmp_path, name, stored, expected):
    directory = tmp_path / "test.fr-en"
    write_file(directory / "wav.scp", ["a a.wav"])
    for file_name in [name] if name == "text" else ["text.tc.fr", "text.tc.en"]:
        write_file(directory / file_name, [f"a {stored if file_name == name else 'un'}"])
    (utterance,) = read_corpus(tmp_path).splits["test"]
    assert (utterance.translation if name.endswith(".en") else utterance.transcript) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"a": {"wav": "a.wav", "wrd": "un"},\n"a": {"wav": "b.wav", "wrd": "un"}}', "the key a occurs 2 times"),
        (json.dumps({"a": {"wav": "a.wav", "wrd": "un"}}, indent=1)[:-2], r"train.json:5: this is not valid JSON"),
    ],
)
def test_a_json_document_is_rejected_with_its_true_cause(tmp_path, content, message):
    write_file(tmp_path / "train.json", [content])
    with pytest.raises(InputError, match=message):
        read_corpus(tmp_path)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1250", "dzień"), ("cp1250", "čaj"), ("cp1251", "нет"), ("cp1254", "dağ"), ("gb18030", "你好")],
)
def test_ascii_rows_do_not_hide_another_code_page(tmp_path, encoding, text):
    rows = [f"{index}.wav;we will all go tomorrow by the train" for index in range(40)]
    (tmp_path / "train.csv").write_text("\n".join(["audio;text", *rows, f"a.wav;{text}"]), encoding)
    with pytest.raises(InputError, match="Save the file as UTF-8"):
        read_corpus(tmp_path)


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman"])
@pytest.mark.parametrize("text", ["à", "Noël", "un œuf", "voilà", "été"])
def test_a_french_file_with_one_accented_word_is_decoded(tmp_path, encoding, text):
    rows = [f"{index}.wav;nous irons tous demain matin avec le train" for index in range(40)]
    (tmp_path / "train.csv").write_text("\n".join(["audio;text", *rows, f"a.wav;{text}"]), encoding)
    assert read_transcripts(tmp_path)[-1] == text
