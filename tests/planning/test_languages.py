import json

import pytest

import panurge_models
from panurge.evaluation.compare import compare_systems
from panurge.evaluation.evaluate import evaluate_system
from panurge.lm.build_inputs import build_lm
from panurge.results.sentence_counts import read_counts
from panurge.runner.registration import register_trials
from panurge_models.errors import InputError
from panurge_models.steno.lm_decoder import load_ngram_model
from panurge_models.steno.vocabulary import UnitVocabulary
from tests.support.corpora import write_mtedx_corpus, write_tsv_corpus
from tests.support.steno import make_steno_job, pull_model
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

SPLITS = ("train", "dev", "test")
TRANSCRIPT_COLUMN = 2
TRANSLATION_COLUMN = 3


def write_corpus(directory, transcripts=(), translations=()):
    """Write a table corpus. `transcripts` and `translations` map a split to the text of all its rows."""
    write_tsv_corpus(directory, 9, 2, 2)
    for column, texts in ((TRANSCRIPT_COLUMN, transcripts), (TRANSLATION_COLUMN, translations)):
        for split, text in dict(texts).items():
            path = directory / f"{split}.tsv"
            header, *rows = (line.split("\t") for line in path.read_text().splitlines())
            for row in rows:
                row[column] = text
            path.write_text("".join("\t".join(row) + "\n" for row in (header, *rows)))
    return directory


def compute_ids(job, *overrides):
    """Return the job's trial id and protocol name."""
    (candidate,) = job.make_plan("data.keep=[overlap]", *overrides).scheduler.candidates
    return candidate.identity


def score_hypothesis_file(job, path, hypothesis, metric=None):
    """Return the score of a file with `hypothesis` for both test rows, under the job's text rules."""
    path.write_text(f"{hypothesis}\n" * 2)
    return compare_systems(job.name, str(path), (job.store, job.store), None, metric).b.mean


def test_a_mix_of_target_languages_is_rejected(tmp_path):
    for pair in ("fr-en", "fr-es", "es-eng"):
        write_mtedx_corpus(tmp_path, 9, pair=pair)
    write_corpus(tmp_path / "table")
    job = LocalJob(tmp_path, "fr-en", {"data.keep": ["overlap"]})
    job.make_plan(f"data.corpus=[{tmp_path}/fr-en, {tmp_path}/es-eng, {tmp_path}/table]")
    for second_corpus in (f"{tmp_path}/fr-es", f"{{path: {tmp_path}/table, target_language: es}}"):
        with pytest.raises(InputError, match=r"several target languages \(.*fr-en: en; .*: es\)"):
            job.make_plan(f"data.corpus=[{tmp_path}/fr-en, {second_corpus}]")
    with pytest.raises(InputError, match=r"data\.target_language is de, but the layout of .* says en"):
        job.make_plan("data.target_language=de")
    with pytest.raises(InputError, match="a code such as fr"):
        job.make_plan("data.target_language=English")


def test_the_tokenizer_changes_only_the_ids_whose_sets_it_scores(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus)
    default_ids = compute_ids(job)
    assert compute_ids(job, "data.language=fr", "data.target_language=en") == default_ids
    assert set(default_ids).isdisjoint(compute_ids(job, "data.target_language=ja"))

    test_corpus = write_corpus(tmp_path / "other")
    default_trial, default_protocol = compute_ids(job, f"data.test=[{{path: {test_corpus}}}]")
    chinese_trial, chinese_protocol = compute_ids(job, f"data.test=[{{path: {test_corpus}, target_language: zh-CN}}]")
    assert chinese_trial == default_trial
    assert chinese_protocol != default_protocol


def test_every_bleu_of_a_job_uses_the_tokenizer_of_its_language(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", translations=dict.fromkeys(SPLITS, "abcde"))
    job = LocalJob(tmp_path, corpus, {"data.target_language": "ja", "train.max_updates": 2})
    job.run()
    row = job.read_report().configurations[0]
    assert all("tok:char" in scores.signatures["bleu"] for scores in row.trials[0].sets.values())
    assert read_counts(job.store, job.trial_id, row.protocol, "test", "bleu")[:, 1].tolist() == [5, 5]
    model = panurge_models.load(pull_model(job, tmp_path / "model"))
    assert "tok:char" in evaluate_system(model, corpus).signatures["bleu"]
    assert score_hypothesis_file(job, tmp_path / "exact.txt", "abcde") == pytest.approx(100)


@pytest.mark.parametrize(
    ("split", "expected_changes"), [("train", [True, False]), ("dev", [True, False]), ("test", [False, True])]
)
def test_the_language_is_required_and_changes_an_id_only_where_it_changes_texts(tmp_path, split, expected_changes):
    job = make_steno_job(tmp_path, write_corpus(tmp_path / "corpus", {split: "a 3"}))
    with pytest.raises(InputError, match=r'"3" is "trois" in French.* Set data\.language'):
        job.make_plan()
    id_pairs = zip(compute_ids(job, "data.language=fra"), compute_ids(job, "data.language=en"), strict=True)
    assert [french_id != english_id for french_id, english_id in id_pairs] == expected_changes


def test_no_id_depends_on_the_language_if_no_text_does(tmp_path, corpus):
    job = make_steno_job(tmp_path, corpus)
    expected = compute_ids(job)
    assert compute_ids(job, "data.language=fr") == expected
    assert compute_ids(job, "data.language=mdw") == expected


def test_a_mix_that_needs_both_normalizations_is_rejected(tmp_path):
    for language in ("fr", "en"):
        write_corpus(tmp_path / language, {"train": "a 3"})
    mix = [{"path": language, "language": language} for language in ("fr", "en")]
    with pytest.raises(InputError, match="fr needs French rules"):
        make_steno_job(tmp_path, mix).make_plan()


def test_an_english_steno_keeps_digits_in_its_targets_language_model_and_scores(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", {"train": "a 3", "dev": "b 21", "test": "c 21"})
    job = make_steno_job(tmp_path, corpus, {"data.language": "en", "train.max_updates": 2})
    with pytest.raises(InputError, match="Set --language"):
        build_lm(tmp_path / "lm", [corpus])
    build_lm(tmp_path / "lm", [], job=job.path, memory_gibibytes=0.25)
    plan = job.make_plan()
    (spec,) = register_trials(plan, "driver")
    vocabulary = UnitVocabulary(spec.model, plan.trials[spec.trial_id].stage.training_set.vocabulary)
    assert [vocabulary.symbols[unit] for unit in vocabulary.encode("a 3")] == ["▁", "a", "▁", "3"]

    job.run(f"decode.lm={tmp_path / 'lm'}")
    directory = pull_model(job, tmp_path / "model")
    ngram_model = load_ngram_model(str(directory / "lm"))
    assert ngram_model.words == ["3", "a"]
    assert ngram_model.split_spoken_words("3,") == ("3",)
    stored_scores = job.read_report().trials[0].sets["test"]
    evaluation = evaluate_system(panurge_models.load(directory), corpus)
    assert evaluation.scores == stored_scores.scores
    assert evaluation.signatures == stored_scores.signatures
    assert "normalisation:neutral-1|jiwer" in stored_scores.signatures["wer"]
    assert score_hypothesis_file(job, tmp_path / "french.txt", "c vingt et un", "wer") == 150

    config_path = directory / "config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config | {"output_language": "und"}))
    with pytest.raises(InputError, match="Set --language"):
        evaluate_system(panurge_models.load(directory), corpus)

    del config["output_language"]  # as earlier releases wrote it
    config_path.write_text(json.dumps(config))
    model = panurge_models.load(directory, lm=False)
    assert "normalisation:fr-1" in evaluate_system(model, corpus).signatures["wer"]
    assert evaluate_system(model, corpus, speech_language="en").signatures["wer"] == stored_scores.signatures["wer"]
