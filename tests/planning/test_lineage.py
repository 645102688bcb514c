"""A job whose initial model was trained on some of the job's test rows."""

import json
import shutil

import numpy as np
import pytest

import panurge_models
from panurge.artifacts.garbage_collection import StoreInventory, execute_deletion_plan
from panurge.data.row_hashes import RowHashes
from panurge.data.text_overlap import ScoredTexts, hash_texts
from panurge.evaluation.evaluate import evaluate_system
from panurge.reports.exports import render_csv, render_latex
from panurge.results.store_keys import get_trial_key
from panurge.results.verdict import make_report_with_verdict
from panurge.runner.plan_summary import collect_plan_notes
from panurge.runner.registration import record_job
from panurge_models.errors import InputError
from tests.support.corpora import add_clip, synthesize_speech, write_tsv_corpus
from tests.support.steno import pull_model
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

# Each is a test row. A training row has the first as one of its sentences, and another has the second within one.
SENTENCE = "le chat dort sur la table basse"
PHRASE = "un deux trois quatre cinq six un"
PARAGRAPH = f"Il pleut. {SENTENCE.capitalize()} ! Quelle journée."
LONG_SENTENCE = f"six six {PHRASE} deux"

REJECTION = r"(?s)model.init_from names was trained on {} utterances of test.*test.tsv:4: its audio.*:5: its transcript"
FULL_REJECTION = REJECTION.format(3) + ".*:6: its transcript"
REDACTED_REJECTION = REJECTION.format(2)
REDACTION_CAVEAT = "checked by whole sentences"


def make_audio(seed):
    return synthesize_speech(["un", "deux", "six"], np.random.default_rng(seed))


def get_verdict(job, *overrides):
    """Return the verdict of the job as planned, without training it."""
    verdict = make_report_with_verdict(job.store, record_job(job.make_plan(*overrides))).verdict
    job.store.delete("jobs/tones.json")
    return verdict


@pytest.fixture(scope="module")
def first_job(tmp_path_factory, corpus):
    """A job of two stages. Only the first trains on rows of the test set of `leaked_corpus`."""
    directory = tmp_path_factory.mktemp("first")
    pretraining_corpus = shutil.copytree(corpus, directory / "pretraining")
    add_clip(pretraining_corpus, "train", "copied", make_audio(1))
    add_clip(pretraining_corpus, "train", "paragraph", make_audio(2), PARAGRAPH)
    add_clip(pretraining_corpus, "train", "long", make_audio(3), LONG_SENTENCE)
    add_clip(pretraining_corpus, "train", "silent", 0 * make_audio(4))
    stages = {"one": {}, "two": {"data": {"corpus": str(corpus)}}}
    job = LocalJob(directory, pretraining_corpus, {"name": "first", "stages": stages, "train.max_updates": 1})
    job.run()
    return job


@pytest.fixture(scope="module")
def first_model(first_job, tmp_path_factory):
    return pull_model(first_job, tmp_path_factory.mktemp("pulled") / "model")


@pytest.fixture(scope="module")
def leaked_corpus(tmp_path_factory):
    corpus = write_tsv_corpus(tmp_path_factory.mktemp("leaked") / "corpus", 9, 2, 2)
    add_clip(corpus, "test", "copied", make_audio(1))
    add_clip(corpus, "test", "sentence", make_audio(5), SENTENCE)
    add_clip(corpus, "test", "phrase", make_audio(6), PHRASE)
    return corpus


@pytest.fixture
def job(first_job, tmp_path, leaked_corpus):
    shutil.copytree(first_job.storage, tmp_path / "runs")
    settings = {"model.encoder": None, "model.init_from": "first", "train.max_updates": 1}
    return LocalJob(tmp_path, leaked_corpus, settings)


def test_a_model_that_trained_on_test_rows_is_rejected_by_name_id_or_directory(first_job, job, tmp_path):
    execute_deletion_plan(job.store, StoreInventory(job.store).plan_garbage_collection(include_losers=True))
    for init_from, message in (
        ("first", FULL_REJECTION),
        (first_job.trial_id, FULL_REJECTION),
        (pull_model(first_job, tmp_path / "model"), REDACTED_REJECTION),
    ):
        with pytest.raises(InputError, match=message):
            job.make_plan(f"model.init_from={init_from}")


def test_a_stored_model_that_trained_on_no_scored_row_is_accepted_without_a_caveat(job, corpus):
    assert "starting model" not in get_verdict(job, f"data.corpus={corpus}")
    assert "starting model" not in get_verdict(job, "data.test=[{first: 2}]")


def test_the_verdict_says_what_the_hashes_of_a_pulled_model_leave_unchecked(job, first_model):
    assert REDACTION_CAVEAT in get_verdict(job, f"model.init_from={first_model}", "data.test=[{first: 2}]")


def test_a_kept_overlap_is_reported_and_passed_on_to_the_next_job(job, tmp_path):
    job.run("data.keep=[overlap]")
    model_directory = pull_model(job, tmp_path / "model")
    report = job.read_report()
    for text in (report.verdict, render_csv(report), render_latex(report), (model_directory / "README.md").read_text()):
        assert "The starting model was trained on 3 utterances of test." in text
    shutil.rmtree(job.storage)
    with pytest.raises(InputError, match=REDACTED_REJECTION):
        job.make_plan(f"model.init_from={model_directory}")


def test_a_pulled_model_matches_whole_texts_but_has_no_inner_ngram(first_model):
    paths = list(first_model.glob("lineage/*/*"))
    inner_ngrams = hash_texts([PHRASE, SENTENCE]).ngrams
    for path in paths:
        assert not any(ngram.tobytes() in path.read_bytes() for ngram in inner_ngrams)

    texts = ["sept huit neuf dix onze", LONG_SENTENCE, f"avant {LONG_SENTENCE} après", f"six six {PHRASE} trois"]
    overlaps = [ScoredTexts(texts).find_overlaps(RowHashes.read_file(path).texts["transcript"]) for path in paths]
    assert set(np.concatenate(overlaps)[:, 0].tolist()) == {1, 2}


def test_a_trial_without_hashes_is_unchecked_until_its_job_is_run_again(first_job, job):
    key = get_trial_key(first_job.trial_id)
    record = json.loads(job.store.read(key))
    del record["lineage"]
    job.store.write(key, json.dumps(record).encode())
    assert "The starting model is unchecked" in get_verdict(job)
    assert first_job.run(f"storage={job.storage}") == []
    with pytest.raises(InputError, match=FULL_REJECTION):
        job.make_plan()


def test_damaged_hashes_are_rejected_and_deleted_ones_leave_the_model_unchecked(job, first_model, tmp_path):
    model_directory = shutil.copytree(first_model, tmp_path / "model")
    next(model_directory.glob("lineage/*/*")).write_bytes(b"")
    with pytest.raises(InputError, match="does not match its checksum"):
        job.make_plan(f"model.init_from={model_directory}")

    shutil.rmtree(model_directory / "lineage")
    plan = job.make_plan(f"model.init_from={model_directory}")
    assert any("unchecked" in note for note in collect_plan_notes(plan))
    assert not any(trial.record.lineage.is_complete for trial in plan.trials.values())


def test_the_model_card_and_the_report_count_the_excluded_rows_of_every_stage(first_job, first_model):
    expected = "Left out of training in stage 1, 1 of 33 utterances: 1 with silent audio."
    assert expected in (first_model / "README.md").read_text()
    assert expected in render_csv(first_job.read_report())


def test_evaluate_counts_the_rows_that_were_trained_on_and_says_what_is_unchecked(first_model, corpus, leaked_corpus):
    model = panurge_models.load(first_model)
    assert "The model was trained on 2 of these 5 utterances." in evaluate_system(model, leaked_corpus).format_summary()
    clean_evaluation = evaluate_system(model, corpus)
    assert clean_evaluation.trained_on_count == 0
    assert REDACTION_CAVEAT in clean_evaluation.format_summary()
