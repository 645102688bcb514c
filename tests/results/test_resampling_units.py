"""The unit that a verdict resamples."""

import json

import numpy as np
import pytest

from panurge.evaluation.compare import compare_systems
from panurge.results.resampling_units import assign_clusters
from panurge.results.verdict import make_report_with_verdict
from panurge.runner.registration import record_job
from panurge.storage import open_store
from tests.support.corpora import write_tsv_corpus
from tests.support.sweeps import corrupt_words, make_score_files, make_sentences, write_job
from tests.support.trials import LocalJob

ROW_INDICES = range(60)


@pytest.mark.parametrize(
    ("speaker_count", "recording_count", "expected"),
    [
        (10, 10, "The test resamples 10 speakers."),
        (6, 60, "The test resamples 6 speakers."),
        (20, 10, "The test resamples 10 recordings."),
        (0, 10, "The test resamples 10 recordings."),
        (3, 12, "12 recordings. The set has too few speakers, so the verdict holds for these 3 speakers only."),
        (1, 60, "60 utterances. The set has too few speakers, so the verdict holds for this speaker only."),
        (0, 4, "60 utterances. The set has too few recordings, so the verdict holds for these 4 recordings only."),
        (0, 60, "60 utterances. The set names no speakers, so the verdict holds for these speakers only."),
    ],
)
def test_unit_is_the_coarsest_with_enough_clusters(speaker_count, recording_count, expected):
    speakers = [f"speaker{row % speaker_count}" if speaker_count else "" for row in ROW_INDICES]
    assert assign_clusters(speakers, [row % recording_count for row in ROW_INDICES]).describe_scope().endswith(expected)


def test_unequal_clusters_have_fewer_degrees_of_freedom():
    assert assign_clusters([""] * 60, [row % 6 for row in ROW_INDICES]).compute_degrees_of_freedom() == 5
    assert assign_clusters([""] * 60, [min(row, 5) for row in ROW_INDICES]).compute_degrees_of_freedom() == 1


def test_gain_on_two_of_ten_talks_is_not_significant_in_a_report_or_a_comparison(tmp_path):
    store = open_store(str(tmp_path / "runs"))
    references = make_sentences(200)
    talks = [row // 20 for row in range(200)]

    def score_seed(seed, exact_row_count):
        hypotheses = references[:exact_row_count] + corrupt_words(references[exact_row_count:], 0.4, seed)
        return make_score_files(hypotheses, references, ("wer", "cer"))

    configurations = {"a": [score_seed(seed, 40) for seed in range(3)], "b": [score_seed(seed, 0) for seed in range(3)]}
    unclustered = make_report_with_verdict(store, write_job(store, "old", configurations, "wer"))
    assert unclustered.configurations[1].versus_leader.outcome == "worse"
    assert "200 utterances, so the verdict holds for these speakers only" in unclustered.verdict

    clusters = {"same": assign_clusters([""] * 200, talks)}
    report = make_report_with_verdict(store, write_job(store, "new", configurations, "wer", clusters=clusters))
    assert report.configurations[1].versus_leader.outcome == "not distinguishable"
    assert "resamples 10 recordings." in report.verdict
    assert json.loads(report.model_dump_json())["verdict_unit"] == "recording"

    (tmp_path / "theirs.txt").write_bytes(configurations["b"][0]["test.hyp"])
    for pair in (("old:1", "new:2"), ("new:1", "old:2"), ("new:1", str(tmp_path / "theirs.txt"))):
        comparison = compare_systems(*pair, (store, store), None, None)
        assert comparison.difference.outcome == "not distinguishable"
        assert comparison.unit == "recording"
        assert "resamples 10 recordings." in comparison.verdict


def test_job_records_the_speakers_of_the_rows_that_each_set_scores(tmp_path):
    corpus = write_tsv_corpus(tmp_path / "tones", 9, 2, 24)
    header, *rows = (corpus / "test.tsv").read_text().splitlines()
    lines = [f"{header}\tspeaker", *(f"{row}\tspeaker{index // 3}" for index, row in enumerate(rows))]
    (corpus / "test.tsv").write_text("\n".join(lines))
    test_sets = [{"name": "whole"}, {"name": "short", "max_seconds": 0.7}]
    plan = LocalJob(tmp_path, corpus, {"data.test": test_sets}).make_plan()
    clusters = record_job(plan).clusters
    split = plan.dataset.splits["whole"]
    (short_rows,) = plan.dataset.scored_rows.values()
    assert clusters[split.fingerprint].labels == [index // 3 for index in range(24)]
    assert len(short_rows) < 24
    assert (
        clusters[split.compute_subset_fingerprint(short_rows)].labels == np.unique_inverse(short_rows // 3)[1].tolist()
    )
