import json
import re
from functools import cache

import pytest

from panurge.evaluation.compare import compare_systems
from panurge.reports.terminal import render_text
from panurge.results.schemas import SetAside
from panurge.results.store_keys import get_scores_prefix
from panurge.results.verdict import make_report_with_verdict
from panurge.storage import open_store
from panurge_models.errors import InputError
from tests.support.sweeps import corrupt_words, make_score_files, make_sentences, write_job

REFERENCES = make_sentences(60)
ERROR_RATES = ("wer", "cer")


@cache
def make_seeds(fraction, count=3, first_seed=0, **options):
    return [
        make_score_files(corrupt_words(REFERENCES, fraction, first_seed + seed), REFERENCES, **options)
        for seed in range(count)
    ]


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "runs"))


def make_verdict_report(store, *options, metric="bleu", **configurations):
    return make_report_with_verdict(store, write_job(store, "job", configurations, metric), *options)


@pytest.mark.parametrize("metrics", [("bleu", "chrf"), ERROR_RATES])
def test_real_gap_is_significant_and_a_chance_one_is_not(store, metrics):
    configurations = {"bad": make_seeds(0.6, metrics=metrics), "good": make_seeds(0.2, metrics=metrics)}
    report = make_verdict_report(
        store, metric=metrics[0], **configurations, same=make_seeds(0.2, first_seed=10, metrics=metrics)
    )
    assert [row.versus_leader and row.versus_leader.outcome for row in report.configurations] == [
        None,
        "not distinguishable",
        "worse",
    ]
    assert re.search(
        r"better than #3, by [\d.]+ (BLEU|WER) \(p < 0.001\). It is not distinguishable from #2: .* seeds",
        report.verdict,
    )


def test_leader_is_selected_on_dev_even_if_test_disagrees(store):
    def replace_dev_scores(dev, test):
        scores = json.loads(test["scores.json"])
        scores["splits"]["dev"] = json.loads(dev["scores.json"])["splits"]["dev"]
        return test | {"scores.json": json.dumps(scores).encode()}

    report = make_verdict_report(
        store, lucky=list(map(replace_dev_scores, make_seeds(0.1), make_seeds(0.7), strict=True)), sound=make_seeds(0.2)
    )
    assert "#1 (model.encoder=lucky)" in report.verdict
    assert "It is worse than #2 on test" in report.verdict


def test_single_seed_is_reported_and_not_tested(store):
    report = make_verdict_report(store, good=make_seeds(0.1, 1), bad=make_seeds(0.9, 1))
    assert report.configurations[1].versus_leader.p is None
    assert "from one seed" in report.verdict
    assert "With one seed each" in report.verdict
    assert "better" not in report.verdict


def test_trials_without_a_score_make_the_verdict_provisional(store):
    report = make_verdict_report(
        store, part=[*make_seeds(0.1, 2), "failed"], whole=make_seeds(0.5), late=["running", "stopped", "pending"]
    )
    assert report.verdict.startswith(
        "Provisional (of 9 trials, 1 failed, 1 running, 1 stopped, 1 pending). #1 (model.encoder=whole)"
    )
    assert make_verdict_report(store, none=["running"]).verdict.endswith(
        "No trial has finished without a failure or a collapse."
    )


def test_mean_of_surviving_seeds_is_not_tested(store):
    report = make_verdict_report(store, fragile=[*make_seeds(0.1, 1), "collapsed", "collapsed"], sound=make_seeds(0.5))
    assert "2 seeds of #2 collapsed with no score" in report.configurations[1].versus_leader.words
    with pytest.raises(InputError, match="survivors"):
        compare_systems("job:2", "job", (store, store), None, None)


def test_pruned_configuration_is_shown_and_leaves_the_job_complete(store):
    job = write_job(store, "job", {"best": make_seeds(0.1), "halved": ["stopped", "failed"]})
    job.configurations[1].set_aside = SetAside(reason="halved", audio_hours=1, greedy_dev=3)
    report = make_report_with_verdict(store, job)
    assert report.is_complete
    assert "0 of 2 (1 stopped, 1 failed)" in render_text(report)


def test_scores_of_another_set_or_normalization_are_not_tested(store):
    def replace_in_scores(seeds, old, new):
        return [files | {"scores.json": files["scores.json"].replace(old, new)} for files in seeds]

    other_tokenizer = replace_in_scores(make_seeds(0.6), b"tok:13a", b"tok:none")
    other_version = replace_in_scores(make_seeds(0.9), b"version:", b"version:9")
    report = make_verdict_report(
        store, a=make_seeds(0.1), b=make_seeds(0.4, fingerprint="other"), c=other_tokenizer, d=other_version
    )
    assert [row.versus_leader.outcome for row in report.configurations[1:]] == ["not comparable"] * 2 + ["worse"]


def test_scores_stored_without_counts_give_the_same_verdict(store):
    job = write_job(store, "job", {"a": make_seeds(0.3), "b": make_seeds(0.35)})
    before = make_report_with_verdict(store, job)
    for trial in job.all_trial_ids:
        store.delete(f"{get_scores_prefix(trial, 'p')}/test.counts")
    assert make_report_with_verdict(store, job) == before
    assert before.configurations[1].versus_leader.p


def test_unknown_set_or_metric_is_rejected_with_the_valid_ones(store):
    with pytest.raises(InputError, match="It has dev, test"):
        make_verdict_report(store, "lab", a=make_seeds(0.1, 1))
    with pytest.raises(InputError, match="It has bleu, chrf"):
        make_verdict_report(store, None, "wer", a=make_seeds(0.1, 1))


@pytest.fixture
def compare(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_job(store, "new", {"x": make_seeds(0.2), "y": make_seeds(0.5), "z": make_seeds(0.21, first_seed=5)})
    write_job(store, "old", {"x": make_seeds(0.5, first_seed=20)})
    return lambda first, second, split=None, metric=None: compare_systems(first, second, (store, store), split, metric)


@pytest.mark.slow
def test_compare_works_across_jobs_and_agrees_with_the_report_within_one(compare, store, command):
    assert "A is better than B" in compare("new", "old").verdict
    assert "A is worse than B" in compare("old", "new", metric="chrf").verdict
    assert "not distinguishable" in compare("new:model.encoder=y", "old").verdict
    reported = json.loads(command("report", "new", "--json").stdout)["configurations"][1]["versus_leader"]
    assert json.loads(command("compare", "new:2", "new", "--json").stdout)["difference"] == reported


def test_compare_rejects_other_sets_and_segmentations(compare, store):
    write_job(store, "set", {"x": make_seeds(0.2, fingerprint="other")})
    write_job(store, "cut", {"x": make_seeds(0.2)}, segmentation="sentence_like")
    write_job(store, "asr", {"x": make_seeds(0.2, metrics=ERROR_RATES)}, metric="wer")
    for other, message in {
        "set": "not scored on the utterances",
        "cut": "sentence_like",
        "asr": "no score named bleu",
        "new": "Both are",
        "new:9": "no scores",
        "nwe": "neither a file nor a job",
    }.items():
        with pytest.raises(InputError, match=message):
            compare("new", other)


LINES = ["", *corrupt_words(REFERENCES, 0.6, 1)[1:]]
LINES_WITH_IDS = [f"u{index}\t{line}" for index, line in enumerate(LINES)]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n\r\n",
        "\n".join(["id\ttext", *LINES_WITH_IDS[::-1], "", ""]),
        "".join(f'"{line}"\t"u{index}"\n' for index, line in enumerate(LINES)),
    ],
    ids=["plain", "windows", "by id", "from a spreadsheet"],
)
def test_hypothesis_file_is_scored_like_a_trial_and_counts_as_one_seed(compare, tmp_path, text):
    (tmp_path / "external.txt").write_bytes(text.encode())
    comparison = compare("new", "external.txt")
    assert comparison.b.mean == pytest.approx(
        json.loads(make_score_files(LINES, REFERENCES)["scores.json"])["splits"]["test"]["scores"]["bleu"]
    )
    assert "A is better than B. B is one seed" in comparison.verdict
    assert "external.txt" in comparison.format_text()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (LINES[1:], "has 59 lines, and test has 60"),
        (LINES_WITH_IDS[1:], "lacks 1 of the 60"),
        ([*LINES_WITH_IDS, LINES_WITH_IDS[3]], ":61: u3 is listed twice"),
        ([f"x{line}" for line in LINES_WITH_IDS], "is no id of test"),
        ([f"{line}\tmore" for line in LINES_WITH_IDS], "3 columns"),
        ([line.replace("\t", " ") for line in LINES_WITH_IDS], "Put a tab"),
    ],
)
def test_misaligned_hypothesis_file_is_rejected(compare, tmp_path, lines, message):
    (tmp_path / "external.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match=message):
        compare("new", "external.txt")
