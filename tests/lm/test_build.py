import bz2
import gzip
import json
import unicodedata

import kenlm
import pytest

from panurge.lm import kenlm_tools
from panurge.lm.build_inputs import build_lm
from panurge_models.errors import InputError
from tests.support.corpora import write_tsv_corpus

TEXT = "L\u2019été, M. Dupont a 21 ans. Où va-t-il ? À côté & au marché !\nLe cœur y est.\n"
VOCABULARY = "a ans au coeur côté dupont est et il l'été le m marché où t un va vingt y à"
QUANTIZED_ARRAY_TRIE_TYPE = 5


def read_vocabulary(directory):
    return (directory / "unigrams.txt").read_text().split()


def test_every_text_format_gives_the_same_quantized_trie(tmp_path, corpus):
    escaped_text = TEXT.replace("&", "&amp;")
    files = {
        "clean.txt": TEXT.encode(),
        "windows.txt": unicodedata.normalize("NFD", TEXT).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        "packed.txt.gz": gzip.compress(TEXT.encode()),
        "wiki/AA/wiki_00.bz2": bz2.compress(f'<doc id="1" url="u" title="T">\n{escaped_text}\n</doc>\n'.encode()),
        "json/AA/wiki_00": json.dumps({"id": "1", "title": "T", "text": escaped_text}).encode(),
    }
    binary_path = tmp_path / "lm0/fr_4gram.bin"
    for index, (name, data) in enumerate(files.items()):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
        directory = tmp_path / f"lm{index}"
        source = tmp_path / name.split("/")[0]
        statistics = build_lm(directory, [source], [corpus], memory_gibibytes=0.25, language="fr")
        assert statistics.sentence_count == 4
        assert read_vocabulary(directory) == VOCABULARY.split()
        assert (directory / "fr_4gram.bin").read_bytes() == binary_path.read_bytes()

    model = kenlm.Model(str(binary_path))
    assert model.order == 4
    assert model.score("le coeur y est") > model.score("le est y coeur")
    model_type = int.from_bytes(binary_path.read_bytes()[96:100], "little")
    assert model_type == QUANTIZED_ARRAY_TRIE_TYPE
    assert {path.name for path in binary_path.parent.iterdir()} == {"fr_4gram.bin", "lm_config.json", "unigrams.txt"}


def test_dev_and_test_sentences_are_removed_from_transcripts_and_from_text(tmp_path):
    corpus_directory = write_tsv_corpus(tmp_path / "corpus", 1, 1, 1)
    transcripts = {
        "train": ["Bonjour Paris", "Secret, ici"],
        "dev": ["secret ici !"],
        "test": ["le petit chat du voisin dort sous la table"],
    }
    for split, texts in transcripts.items():
        rows = "".join(f"a.wav\t{text}\n" for text in texts)
        (corpus_directory / f"{split}.tsv").write_text(f"audio\ttranscript\n{rows}")
    (tmp_path / "text.txt").write_text("Il pleut. Un petit chat du voisin dort sous la table ronde.")
    statistics = build_lm(tmp_path / "lm", [corpus_directory, tmp_path / "text.txt"], memory_gibibytes=0.25)
    assert statistics.removed_sentence_count == 2
    assert read_vocabulary(tmp_path / "lm") == ["bonjour", "il", "paris", "pleut"]


def test_a_build_without_held_out_transcripts_is_rejected(tmp_path):
    (tmp_path / "text.txt").write_text("Il pleut.")
    with pytest.raises(InputError, match="--held-out"):
        build_lm(tmp_path / "lm", [tmp_path / "text.txt"])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", TEXT.encode("cp1252"), "not UTF-8"),
        ("a.txt", "Bonjour".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(TEXT.encode() * 99)[:-20], "cannot be read"),
        ("a.xml", b"<mediawiki xmlns=", "WikiExtractor"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "a.jsonl:2"),
        ("a.jsonl", b'[{"text": "a"}]', "a.jsonl:1"),
        ("a.jsonl", b'{"text": ["a"]}', "a.jsonl:1"),
        ("train.tsv", b"audio\ttranscript", "is a table"),
        ("a.txt", b"\n...\n", "No sentence is left"),
    ],
    ids=range(9),
)
def test_an_invalid_text_is_rejected_and_leaves_no_output(tmp_path, corpus, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        build_lm(tmp_path / "lm", [tmp_path / name], [corpus], language="fr")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_missing_programs_name_the_command_that_installs_them(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr(kenlm_tools, "INSTALL_DIRECTORY", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="panurge lm setup"):
        build_lm(tmp_path / "lm", [corpus])
