"""Where a labelling job's language and layouts come from."""

import json
import shutil

import pytest

from panurge.config.label_loading import load_label_job
from panurge.labelling.pipeline import LabellingPipeline
from panurge.storage.hashing import compute_value_digest
from panurge_models.audio.io import DECODER_VERSION
from panurge_models.errors import InputError
from tests.support.corpora import write_mtedx_corpus, write_tsv_corpus
from tests.support.labelling import (
    SENTENCES,
    write_ctc_teacher,
    write_label_job,
    write_qwen_teacher,
    write_recording,
    write_two_teachers,
)
from tests.support.layouts import write_file

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ctc_teachers(tmp_path_factory):
    first = write_ctc_teacher(tmp_path_factory.mktemp("teachers") / "first")
    return [first, shutil.copytree(first, f"{first}-copy")]


@pytest.fixture(scope="module")
def qwen_teacher(tmp_path_factory):
    return write_qwen_teacher(tmp_path_factory.mktemp("teachers") / "qwen")


@pytest.fixture
def make_pipeline(tmp_path):
    write_recording(tmp_path / "raw/talk.flac", SENTENCES[:1])

    def make(teachers, keys=()):
        return LabellingPipeline(load_label_job(write_label_job(tmp_path, {"label.teachers": teachers} | dict(keys))))

    return make


def test_a_teacher_that_takes_a_language_needs_the_key(make_pipeline, qwen_teacher, ctc_teachers):
    with pytest.raises(InputError, match=r"labelled\.yaml:\d+: .*Set label\.language"):
        make_pipeline([qwen_teacher, ctc_teachers[0]])


def test_the_corpus_layout_supplies_the_language(make_pipeline, qwen_teacher, ctc_teachers, tmp_path):
    write_mtedx_corpus(tmp_path / "talks", count=1, pair="es-en")
    pipeline = make_pipeline([qwen_teacher, ctc_teachers[0]], {"label.recordings": None, "label.corpus": "talks"})
    assert pipeline.transcriber.language == "es"


@pytest.mark.parametrize(
    ("recorded", "expected"), [(["de", "und"], "de"), ([None, "und"], "fr"), (["de", "es"], None), (["und"] * 2, None)]
)
def test_pulled_teachers_supply_the_language_if_they_agree(make_pipeline, recogniser, tmp_path, recorded, expected):
    teachers = write_two_teachers(recogniser, tmp_path)
    for teacher, language in zip(teachers, recorded, strict=True):
        config_path = tmp_path / teacher / "config.json"
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"output_language": language}))
    assert make_pipeline(teachers).transcriber.language == expected


def test_a_held_out_text_that_depends_on_the_language_needs_the_key(make_pipeline, ctc_teachers, tmp_path):
    write_file(tmp_path / "held/test.tsv", ["audio\ttranscript", "a.wav\troom 3"])
    with pytest.raises(InputError, match=r"Set label\.language"):
        make_pipeline(ctc_teachers, {"label.held_out": "held"})


@pytest.mark.parametrize(("uses_qwen", "language"), [(True, "fr"), (False, None), (False, "en")])
def test_transcripts_stored_under_the_former_french_default_are_reused(
    make_pipeline, qwen_teacher, ctc_teachers, uses_qwen, language
):
    teachers = [qwen_teacher, ctc_teachers[0]] if uses_qwen else ctc_teachers
    transcriber = make_pipeline(teachers, {"label.language": language}).transcriber
    revisions = [teacher.revision for teacher in transcriber.teachers]
    assert transcriber.prefix == f"labels/{compute_value_digest([revisions, 'fr', 1.0, 2.0, DECODER_VERSION])}"


def test_each_corpus_is_read_in_the_layout_that_its_key_names(make_pipeline, ctc_teachers, tmp_path):
    directory = write_tsv_corpus(tmp_path / "corpus", 3, 2, 2)
    for split in ("train", "dev", "test"):
        write_file(directory / f"{split}.jsonl", [{"audio": f"audio/{split}0.wav", "text": split}])
    keys = {"label.recordings": None, "label.corpus": "corpus", "label.held_out": "corpus"}
    pipeline = make_pipeline(ctc_teachers, keys | {"label.layout": "jsonl"})
    assert (pipeline.corpus.layout, pipeline.held_out_corpora[0].layout) == ("jsonl", "tsv")
    pipeline = make_pipeline(ctc_teachers, keys | {"label.held_out_layout": "jsonl"})
    assert (pipeline.corpus.layout, pipeline.held_out_corpora[0].layout) == ("tsv", "jsonl")
