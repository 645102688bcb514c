import json
import shutil

import numpy as np
import pytest
import soundfile

from panurge.data.registry import read_corpus
from panurge.planning.data_preparation import prepare_scored_split
from panurge.storage import open_store
from panurge_models.errors import InputError
from tests.support.corpora import add_clip, write_tsv_corpus
from tests.support.labelling import (
    SENTENCES,
    match_sentences,
    run_label_job,
    write_ctc_teacher,
    write_label_job,
    write_qwen_teacher,
    write_recording,
    write_two_teachers,
)
from tests.support.layouts import upload_directory, write_file
from tests.support.steno import make_steno_job

pytestmark = pytest.mark.slow

LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def teachers(recogniser, tmp_path_factory):
    return write_two_teachers(recogniser, tmp_path_factory.mktemp("teachers"))


@pytest.fixture
def job_path(tmp_path, teachers):
    write_recording(tmp_path / "raw/2019/talk.flac", SENTENCES[:3])
    write_recording(tmp_path / "raw/Other.WAV", SENTENCES[3:], seed=1)
    return write_label_job(tmp_path, {"label.teachers": teachers})


def expect_no_tasks(_function, tasks):
    """An executor for a run whose model results are all stored."""
    assert not tasks
    return []


def read_rows(record, name="train"):
    return [json.loads(line) for line in open_store(record.output).read(f"{name}.jsonl").splitlines()]


def test_recordings_become_a_model_labelled_corpus_that_a_job_trains_on(job_path, tmp_path, corpus):
    shutil.copy(tmp_path / "raw/Other.WAV", tmp_path / "raw/a copy.wav")
    (tmp_path / "raw/broken.mp3").write_bytes(b"not audio")
    write_file(tmp_path / "raw/silence.wav", np.zeros(16_000))
    record = run_label_job(job_path)

    splits = read_corpus(record.output).splits
    assert list(splits) == ["train"]
    assert match_sentences(utterance.transcript for utterance in splits["train"]) == SENTENCES
    readable_names = ("2019/talk.flac", "Other.WAV", "silence.wav")
    input_seconds = sum(soundfile.info(tmp_path / "raw" / name).duration for name in readable_names)
    assert sum(totals.hours for totals in record.outcomes.values()) * 3600 == pytest.approx(input_seconds)
    assert list(record.outcomes) == ["kept", "silence"]
    assert record.copies == 1
    (unreadable,) = record.unreadable
    assert "broken.mp3" in unreadable

    row = read_rows(record)[1]
    clip, _ = soundfile.read(f"{record.output}/{row['audio_filepath']}")
    source_waveform, _ = soundfile.read(row["source"])
    start = round(row["source_offset"] * 16_000)
    np.testing.assert_allclose(clip, source_waveform[start : start + len(clip)])

    student = make_steno_job(tmp_path / "student", record.output, {"data.dev": corpus, "train.effective_batch": 2})
    student.run()
    assert student.read_report().succeeded
    assert "labelled is model-labelled" in student.read_report().about_corpus


def test_a_resumed_job_transcribes_only_the_sources_without_a_stored_result(job_path, tmp_path):
    transcribed_names = []

    def interrupt_after_one_source(transcriber, tasks):
        transcriber(tasks[0][:1])
        raise KeyboardInterrupt

    def record_sources(transcriber, tasks):
        transcribed_names.extend(source.utterance.audio.rpartition("/")[2] for task in tasks for source in task)
        return map(transcriber, tasks)

    with pytest.raises(KeyboardInterrupt):
        run_label_job(job_path, model_executor=interrupt_after_one_source)
    write_recording(tmp_path / "raw/new.wav", SENTENCES[:1], seed=2)
    assert run_label_job(job_path, model_executor=record_sources).kept_clip_count == 5
    assert transcribed_names == ["Other.WAV", "new.wav"]


def test_a_new_threshold_reuses_the_transcripts_and_deletes_dropped_clips(job_path):
    run_label_job(job_path)
    record = run_label_job(job_path, "label.min_confidence=1", model_executor=expect_no_tasks)
    assert record.outcomes["the first teacher is not confident"].clips == 4
    assert not open_store(record.output).list_keys("audio")


def test_a_clip_is_dropped_if_its_text_or_its_file_is_held_out(job_path, tmp_path):
    second_text = read_rows(run_label_job(job_path))[1]["text"]
    held_out = write_tsv_corpus(tmp_path / "held_out", 1, 1, 1, max_word_count=1)
    add_clip(held_out, "test", "same_text", np.ones(9), f"{second_text.title()} !")
    add_clip(held_out, "dev", "same_file", np.ones(9), "autre chose")
    shutil.copy(tmp_path / "raw/Other.WAV", held_out / "audio/same_file.wav")
    record = run_label_job(job_path, f"label.held_out={held_out}")
    assert match_sentences(row["text"] for row in read_rows(record)) == [SENTENCES[0], SENTENCES[2]]
    assert [row["reason"] for row in read_rows(record, "dropped")] == ["overlaps dev or test"] * 2


def test_relabelling_a_corpus_excludes_the_audio_of_its_test_set(tmp_path, teachers):
    for index in range(3):
        write_recording(tmp_path / f"old/{index}.wav", [SENTENCES[index]], seed=index)
    write_file(tmp_path / "old/train.tsv", ["audio\ttranscript", *([f"{index}.wav", "faux"] for index in range(3))])
    write_file(tmp_path / "old/test.tsv", ["audio\ttranscript", "1.wav\tautre"])
    keys = {"label.recordings": None, "label.corpus": "old", "label.teachers": teachers}
    record = run_label_job(write_label_job(tmp_path, keys))
    assert match_sentences(row["text"] for row in read_rows(record)) == [SENTENCES[0], SENTENCES[2]]


def test_recordings_store_and_output_may_all_be_on_s3(job_path, tmp_path, s3):
    upload_directory(tmp_path / "raw", open_store(f"{s3}/raw"))
    overrides = [f"label.recordings={s3}/raw", f"label.output={s3}/raw/out", f"storage={s3}/store"]
    # The output is under the recordings, so the second run must not take its clips for input.
    for _ in range(2):
        record = run_label_job(job_path, *overrides)
        split = prepare_scored_split(read_corpus(record.output), "train", None, "transcript")
        assert match_sentences(split.list_texts("transcript")) == SENTENCES


def test_an_output_with_other_files_is_rejected(job_path, tmp_path):
    with pytest.raises(InputError, match="raw is not empty"):
        run_label_job(job_path, f"label.output={tmp_path / 'raw'}")


def test_another_jobs_output_is_rejected(job_path):
    output_uri = run_label_job(job_path).output
    with pytest.raises(InputError, match="is the output of the job labelled"):
        run_label_job(job_path, "name=other", f"label.output={output_uri}")


def test_the_clips_of_a_removed_recording_are_not_deleted(job_path, tmp_path):
    output = open_store(run_label_job(job_path).output)
    (tmp_path / "raw/Other.WAV").unlink()
    with pytest.raises(InputError, match="clips of 1 recording that the job no longer finds"):
        run_label_job(job_path)
    assert len(output.list_keys("audio")) == 4


def test_an_edited_manifest_is_not_overwritten(job_path):
    output = open_store(run_label_job(job_path).output)
    edited_manifest = output.read("train.jsonl").replace(b"trois", b"Troie")
    output.write("train.jsonl", edited_manifest)
    with pytest.raises(InputError, match=r"train\.jsonl was edited"):
        run_label_job(job_path)
    assert output.read("train.jsonl") == edited_manifest


@pytest.mark.parametrize("write_teacher", [write_ctc_teacher, write_qwen_teacher])
def test_a_random_teacher_agrees_on_no_clip(job_path, tmp_path, teachers, write_teacher):
    random_teacher = write_teacher(tmp_path / "random")
    record = run_label_job(job_path, f"label.teachers=[{random_teacher}, {teachers[1]}]", "label.language=fr")
    dropped = read_rows(record, "dropped")
    assert record.kept_clip_count == 0
    assert match_sentences(row["text"] for row in dropped) == SENTENCES
    assert max(row["confidence"] for row in dropped) < 0.5
    assert any(row["first_teacher"] for row in dropped)


def test_a_real_llm_punctuates_a_corpus_without_changing_a_word(tmp_path):
    unpunctuated = ["il fait beau", "je pense que paul est parti", "zzq vvk xxw kkj"]
    punctuated = ["Déjà fait.", "pour quitter le menu.", "SNCF"]
    texts = unpunctuated + punctuated
    for index in range(len(texts)):
        write_recording(tmp_path / f"books/{index}.wav", SENTENCES[:1], seed=index)
    rows = [[f"{index}.wav", text] for index, text in enumerate(texts)]
    write_file(tmp_path / "books/train.tsv", ["audio\ttranscript", *rows])
    job_path = write_label_job(tmp_path, {"label.recordings": None, "label.corpus": "books", "label.punctuation": LLM})

    record = run_label_job(job_path)
    kept = [row["text"] for row in read_rows(record)]
    restored = kept[:-3]
    assert kept[-3:] == punctuated
    assert restored
    assert record.restored == len(restored)
    assert not any(text.islower() for text in restored)
    assert "punctuated by" in read_corpus(record.output).about

    record = run_label_job(job_path, "label.keep_unrestored=true", model_executor=expect_no_tasks)
    words = [row["text"].lower().rstrip(" .!").replace(",", "") for row in read_rows(record)]
    assert words == [text.lower().rstrip(".") for text in texts]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"label.held_out": None}, r":1: label.held_out is missing"),
        ({"label.max_cre": 0.1}, r":\d+: .* Did you mean label.max_cer"),
        ({"label.max_cer": "0,2"}, "decimal point"),
        ({"label.teachers": ["org/one"]}, "a list of two"),
        ({"label.teachers": ["org/one", "org/one"]}, "agrees with itself"),
        ({"label.teachers": [LLM, WHISPER]}, "of type llama. A teacher is"),
        ({"label.punctuation": WHISPER}, "no chat template"),
        ({"label.language": "xx", "label.teachers": [WHISPER, LLM]}, "does not support the language xx"),
        ({"label.keep_unrestored": True}, "no effect"),
        ({"label.recordings": "missing"}, "not a directory"),
        ({"train.max_updates": 1}, "has no key train.max_updates"),
    ],
)
def test_an_invalid_job_is_rejected_with_its_location(job_path, tmp_path, teachers, keys, message):
    write_label_job(tmp_path, {"label.teachers": teachers} | keys)
    with pytest.raises(InputError, match=rf"labelled.yaml.*{message}"):
        run_label_job(job_path, model_executor=expect_no_tasks)
