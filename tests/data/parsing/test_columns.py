"""A list's language columns declare the languages of its corpus."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from panurge.data.registry import read_corpus
from panurge.planning.languages import reject_mixed_targets
from panurge_models.errors import InputError
from tests.support.layouts import write_file, write_workbook

FILE_NAMES = ["train.tsv", "train.csv", "train.xlsx", "train.jsonl", "train.json", "train.parquet"]


def write_rows(path, rows):
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    match path.suffix:
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        case ".xlsx":
            write_workbook(path, Sheet1=cells)
        case ".json":
            write_file(path, [json.dumps(rows, indent=1)])
        case ".jsonl":
            write_file(path, rows)
        case _:
            write_file(path, cells)


def make_row(index, **cells):
    return {"audio": f"{index}.wav", "transcript": "un", "translation": "one"} | cells


@pytest.mark.parametrize("file_name", FILE_NAMES)
@pytest.mark.parametrize(("source_key", "target_key"), [("source_lang", "target_lang"), ("Language", "tgt_lang")])
def test_language_columns_are_read(tmp_path, file_name, source_key, target_key):
    write_rows(tmp_path / file_name, [make_row(0, **{source_key: "fr-FR", target_key: "English"})])
    assert read_corpus(tmp_path).languages == {"transcript": ["fr"], "translation": ["en"]}


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_mixed_target_languages_are_rejected(tmp_path, file_name):
    write_rows(tmp_path / file_name, [make_row(0, target_lang="en"), make_row(1, target_lang="es")])
    with pytest.raises(InputError, match="several target languages"):
        reject_mixed_targets({"corpus": read_corpus(tmp_path).languages["translation"]})


def test_a_row_without_a_translation_declares_no_target_language(tmp_path):
    rows = [
        {"audio_filepath": "0.wav", "text": "un", "source_lang": "fr", "target_lang": "fr"},
        {"audio_filepath": "1.wav", "text": "one", "source_lang": "fr", "target_lang": "en"},
    ]
    write_file(tmp_path / "train.jsonl", rows)
    assert read_corpus(tmp_path).languages == {"transcript": ["fr"], "translation": ["en"]}


def test_a_numeric_language_label_is_ignored(tmp_path):
    write_rows(tmp_path / "train.parquet", [make_row(0, language=2)])
    assert read_corpus(tmp_path).languages == {}
