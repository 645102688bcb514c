import pytest

from panurge.reports.terminal import render_text
from panurge.results.ranking import make_report
from panurge.results.records import write_trial
from panurge.results.schemas import ConfigurationRecord, JobRecord, ScoresRecord, SplitScores, TrialRecord
from panurge.results.store_keys import get_scores_prefix
from panurge.storage import open_store
from panurge_models.encoders.loading import describe_encoder
from panurge_models.settings import DecodeSettings


@pytest.fixture
def build_report(tmp_path):
    """A function that takes each configuration's trials as (status, dev BLEU, test BLEU), and returns their report."""
    store = open_store(str(tmp_path))
    encoder = describe_encoder("log-mel", tmp_path, None, "", "last")

    def write_scored_trial(trial_id, status, *bleu_scores):
        record = TrialRecord(id=trial_id, seed=1, status=status, model={}, encoder=encoder, recipe={}, data={})
        write_trial(store, record)
        if bleu_scores:
            splits = {
                split: SplitScores(utterances=1, fingerprint="", scores={"bleu": score}, signatures={})
                for split, score in zip(("dev", "test"), bleu_scores, strict=True)
            }
            scores = ScoresRecord(update=1, decode=DecodeSettings(), splits=splits)
            store.write(f"{get_scores_prefix(trial_id, 'p')}/scores.json", scores.to_bytes())

    def build(**trials_by_name):
        configurations = []
        for name, trials in trials_by_name.items():
            trial_ids = [f"{name}{index}" for index in range(len(trials))]
            configurations.append(ConfigurationRecord(settings={"name": name}, job={}, protocol="p", trials=trial_ids))
            for trial_id, trial in zip(trial_ids, trials, strict=True):
                write_scored_trial(trial_id, *trial)
        fields = {"updated": "", "about_corpus": "", "precision": "fp32", "micro_batch_seconds": 1}
        job = JobRecord(name="job", metric="bleu", segmentation="utterance", configurations=configurations, **fields)
        return make_report(store, job)

    return build


def test_ranking_uses_the_mean_dev_score_and_neither_test_nor_the_best_seed(build_report):
    report = build_report(
        noisy=[("finished", 30, 90), ("finished", 10, 90)], steady=[("finished", 22, 9), ("finished", 24, 5)]
    )
    assert report.best_trial == "steady1"
    assert [(row.dev, row.test) for row in report.configurations] == [(23, 7), (20, 90)]
    assert "23.0 ± 1.4" in render_text(report)


def test_three_seeds_give_their_sample_deviation_and_t_interval(build_report):
    report = build_report(only=[("finished", 25, score) for score in (26.12, 24.78, 23.84)])
    assert "24.9 ± 1.1" in render_text(report)
    assert report.configurations[0].intervals["test"]["bleu"] == pytest.approx((22.07, 27.76), abs=0.01)


def test_collapsed_trial_counts_in_the_mean_and_is_never_best(build_report):
    report = build_report(mixed=[("collapsed", 40, 40), ("finished", 20, 20)], collapsed=[("collapsed", 50, 50)])
    assert report.best_trial == "mixed1"
    assert report.configurations[0].dev == 30
    assert not report.succeeded
    assert "2 (1 collapsed)" in render_text(report)


def test_mean_that_lacks_a_seed_is_marked_and_ranks_below_complete_ones(build_report):
    report = build_report(
        partial=[("finished", 30, 30), ("failed",)], complete=[("finished", 20, 20), ("finished", 21, 21)]
    )
    assert report.best_trial == "complete1"
    assert "1 of 2 (1 failed)" in render_text(report)
