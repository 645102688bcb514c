"""Tests each configuration against the leader, and states the result in words."""

import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from panurge.results.metrics import METRIC_NAMES, get_metric_sign
from panurge.results.ranking import Comparison, ConfigurationRow, NoComparison, Report, make_report
from panurge.results.records import READ_THREAD_COUNT
from panurge.results.resampling_units import UtteranceClusters
from panurge.results.schemas import JobRecord, SplitScores
from panurge.results.sentence_counts import compute_jackknife_scores, read_counts
from panurge.results.significance import (
    MAX_EXTRA_SEEDS,
    Difference,
    ScoreSample,
    compute_difference,
    pool_seed_variance,
)
from panurge.results.text_rules import simplify_signature
from panurge.storage.base import Store
from panurge_models.errors import InputError

_MAX_LISTED_RANKS = 5


def make_report_with_verdict(
    store: Store, job: JobRecord, split: str | None = None, metric: str | None = None
) -> Report:
    return add_verdict(store, make_report(store, job), split, metric)


def add_verdict(store: Store, report: Report, split: str | None = None, metric: str | None = None) -> Report:
    """Test the configurations of `report` on `split` and `metric`, record the verdict in it, and return it.

    Neither argument changes the leader, which is always selected by the job's own metric on dev.
    """
    if report.sets:
        report.verdict_set, report.verdict_metric = resolve_split_and_metric(report, split, metric)
    _compare_with_leader(store, report)
    lineage_caveats = report.collect_notes(lambda row: row.record.list_lineage_caveats())
    sentences = [*_list_findings(report), *lineage_caveats]
    if not report.is_complete:
        sentences.insert(0, _format_provisional_notice(report))
    report.verdict = " ".join(sentences)
    return report


def _compare_with_leader(store: Store, report: Report) -> None:
    """Set `versus_leader` on each contender of `report`."""
    split = report.verdict_set
    metric = report.verdict_metric
    leader = report.configurations[0]
    contenders = select_contenders(report, split, metric)
    if not leader.best_trial or not contenders or contenders[0] is not leader:
        return
    reasons = {row.rank: find_incomparability_reason(leader, row, split, metric) for row in contenders}
    comparable_rows = [row for row in contenders if not reasons[row.rank]]
    clusters = report.get_clusters(leader.best_trial.sets[split])
    samples = read_samples(store, comparable_rows, split, metric, clusters)
    samples_by_rank = {row.rank: sample for row, sample in zip(comparable_rows, samples, strict=True)}
    pooled_variance = pool_seed_variance(samples)
    pair_count = math.comb(len(comparable_rows), 2)
    for row in contenders[1:]:
        if reason := reasons[row.rank]:
            row.versus_leader = NoComparison(words=reason)
            continue
        difference = compute_difference(
            samples_by_rank[row.rank], samples_by_rank[leader.rank], pooled_variance, pair_count
        )
        row.versus_leader = make_comparison(difference, metric)
        report.verdict_unit = clusters.unit
        report.verdict_scope = clusters.describe_scope()


def resolve_split_and_metric(report: Report, split: str | None, metric: str | None) -> tuple[str, str]:
    """Validate `split` and `metric`, which default to the first test set and the job's metric."""
    sets = report.sets
    split = split or list(sets)[1]
    metric = (metric or report.metric).lower()
    if split not in sets:
        raise InputError(f"The job {report.name} has no set named {split}. It has {', '.join(sets)}.")
    if metric not in sets[split]:
        raise InputError(f"The job {report.name} has no score named {metric}. It has {', '.join(sets[split])}.")
    return split, metric


def select_contenders(report: Report, split: str, metric: str) -> list[ConfigurationRow]:
    """Return the configurations to test. Pruned ones lost on dev, and would only lower the power of the other tests."""
    return [row for row in report.configurations if not row.set_aside and metric in row.scores.get(split, {})]


def find_incomparability_reason(
    first: ConfigurationRow, second: ConfigurationRow, split: str, metric: str
) -> str | None:
    sets = [trial.sets[split] for row in (first, second) for trial in row.scored_trials]
    return find_set_mismatch(sets, metric) or find_survivor_bias(second) or find_survivor_bias(first)


def find_survivor_bias(row: ConfigurationRow) -> str | None:
    """Return why the mean of `row` cannot be tested, if some of its seeds collapsed without a score."""
    lost_count = sum(trial.status == "collapsed" and not trial.scores for trial in row.trials)
    if not lost_count:
        return None
    lost_seeds = format_count(lost_count, "seed")
    return f"not comparable: {lost_seeds} of #{row.rank} collapsed with no score, so its mean covers only the survivors"


def find_set_mismatch(sets: Sequence[SplitScores], metric: str) -> str | None:
    """Return why the `metric` scores of `sets` cannot be compared, if their utterances or their text rules differ."""
    if len({scores.fingerprint for scores in sets}) > 1:
        return "not comparable: they were scored on different utterances"
    signatures = {simplify_signature(scores.signatures.get(metric, "")) for scores in sets}
    if len(signatures) > 1:
        return f"not comparable: their text was normalised in different ways ({' and '.join(sorted(signatures))})"
    return None


def read_samples(
    store: Store, rows: Sequence[ConfigurationRow], split: str, metric: str, clusters: UtteranceClusters
) -> list[ScoreSample]:
    """Return the scores of each of `rows`, with their jackknife replicates over `clusters`."""
    labels = clusters.get_labels()
    degrees_of_freedom = clusters.compute_degrees_of_freedom()
    with ThreadPoolExecutor(READ_THREAD_COUNT) as pool:
        futures_by_row = [
            [pool.submit(read_counts, store, trial.id, row.protocol, split, metric) for trial in row.scored_trials]
            for row in rows
        ]
    samples = []
    for row, futures in zip(rows, futures_by_row, strict=True):
        jackknife_scores = [compute_jackknife_scores(metric, future.result(), labels) for future in futures]
        sample = ScoreSample(
            trial_ids=tuple(trial.id for trial in row.scored_trials),
            scores=np.array([trial.scores[split][metric] for trial in row.scored_trials]),
            jackknife_scores=np.array(jackknife_scores),
            test_degrees_of_freedom=degrees_of_freedom,
            has_collapse=any(trial.status == "collapsed" for trial in row.scored_trials),
        )
        samples.append(sample)
    return samples


def make_comparison(difference: Difference, metric: str) -> Comparison:
    """Return `difference` with its outcome, which depends on whether a higher `metric` is better."""
    if difference.p is None:
        outcome = "unknown"
        words = "unknown: one seed each gives no estimate of seed variance"
    elif difference.is_significant:
        outcome = "better" if difference.value * get_metric_sign(metric) > 0 else "worse"
        words = outcome
    else:
        outcome = "not distinguishable"
        words = f"{outcome}: {_format_seed_advice(difference)}"
    return Comparison.model_validate(difference.model_dump() | {"outcome": outcome, "words": words})


def format_count(count: int, noun: str) -> str:
    """Return, for example, "one seed" or "3 seeds"."""
    return f"one {noun}" if count == 1 else f"{count} {noun}s"


def format_p_value(p: float) -> str:
    if p < 0.001:
        return "p < 0.001"
    return f"p = {p:.3f}" if p < 0.1 else f"p = {p:.2f}"


def _format_seed_advice(difference: Difference) -> str:
    if difference.more_seeds:
        return f"about {format_count(difference.more_seeds, 'more seed')} each would make this difference significant"
    return f"on this set, even {MAX_EXTRA_SEEDS} more seeds each would not make this difference significant"


def _format_provisional_notice(report: Report) -> str:
    statuses = {trial.id: trial.status for row in report.configurations for trial in row.unfinished_trials}
    causes = []
    if statuses:
        status_counts = ", ".join(f"{count} {status}" for status, count in Counter(statuses.values()).items())
        causes.append(f"of {format_count(len(report.trials), 'trial')}, {status_counts}")
    if report.is_searching:
        causes.append("the search is not over")
    if report.is_out_of_budget:
        causes.append("sweep.max_gpu_hours is spent")
    return f"Provisional ({'; '.join(causes)})."


def _format_ranks(rows: Sequence[ConfigurationRow]) -> str:
    """Return, for example, "#2, #3 and #5"."""
    items = [f"#{row.rank}" for row in rows[:_MAX_LISTED_RANKS]]
    if len(rows) > _MAX_LISTED_RANKS:
        items.append(f"{len(rows) - _MAX_LISTED_RANKS} more")
    if len(items) == 1:
        return items[0]
    return f"{', '.join(items[:-1])} and {items[-1]}"


def _format_smallest_gap(rows: Sequence[ConfigurationRow], metric: str) -> str:
    differences = [row.difference for row in rows if row.difference]
    gap = f"{min(abs(difference.value) for difference in differences):.1f} {METRIC_NAMES[metric]}"
    p_value = format_p_value(max(difference.p or 0 for difference in differences))
    if len(rows) == 1:
        return f"by {gap} ({p_value})"
    return f"by {gap} or more ({p_value.replace('=', 'at most')})"


def _list_findings(report: Report) -> list[str]:
    """Return the sentences of the verdict: the leader's score, the comparisons, and the limits of both."""
    leader = report.configurations[0]
    if not leader.best_trial:
        return ["No trial has finished without a failure or a collapse."]
    if report.verdict_metric not in leader.scores[report.verdict_set]:
        return [f"#1 ranks first on dev, but has no {METRIC_NAMES[report.verdict_metric]} score."]

    sentences = [_format_leader_score(report), *_list_comparison_findings(report)]
    collapsed_rows = [row for row in report.configurations if any(trial.status == "collapsed" for trial in row.trials)]
    if collapsed_rows:
        sentences.append(f"Seeds of {_format_ranks(collapsed_rows)} collapsed; those with a score count in the means.")
    if pruned_count := sum(row.set_aside is not None for row in report.configurations):
        sentences.append(f"The search pruned {format_count(pruned_count, 'configuration')} on dev, without a test.")
    if report.verdict_set == "dev" and len(report.configurations) > 1:
        sentences.append("#1 was selected on dev, so these tests are biased in its favour.")
    return sentences


def _format_leader_score(report: Report) -> str:
    leader = report.configurations[0]
    split = report.verdict_set
    metric = report.verdict_metric
    seed_count = len(leader.scored_trials)
    score = f"{split} {METRIC_NAMES[metric]} is {leader.scores[split][metric]:.1f}"
    if seed_count > 1:
        low, high = leader.intervals[split][metric]
        score += f" over {seed_count} seeds (95% CI {low:.1f} to {high:.1f})"
    else:
        score += ", from one seed"
    if len(report.configurations) == 1:
        return f"The job's {score}."
    return f"#1 ({leader.label}) ranks first on dev. Its {score}."


def _list_comparison_findings(report: Report) -> list[str]:
    rows_by_outcome: dict[str, list[ConfigurationRow]] = {}
    for row in report.configurations:
        if row.versus_leader:
            rows_by_outcome.setdefault(row.versus_leader.outcome, []).append(row)

    # An outcome describes the other configuration, and each sentence describes the leader.
    sentences = []
    if rows := rows_by_outcome.get("worse"):
        gap = _format_smallest_gap(rows, report.verdict_metric)
        sentences.append(f"It is better than {_format_ranks(rows)}, {gap}.")
    if rows := rows_by_outcome.get("better"):
        gap = _format_smallest_gap(rows, report.verdict_metric)
        sentences.append(f"It is worse than {_format_ranks(rows)} on {report.verdict_set}, {gap}.")
    if (rows := rows_by_outcome.get("not distinguishable")) and rows[0].difference:
        advice = _format_seed_advice(rows[0].difference)
        if len(rows) > 1:
            advice = f"for #{rows[0].rank}, {advice}"
        sentences.append(f"It is not distinguishable from {_format_ranks(rows)}: {advice}.")
    if rows := rows_by_outcome.get("unknown"):
        ranks = _format_ranks(rows)
        sentences.append(f"With one seed each, it cannot be tested against {ranks}. Add seeds to sweep.seeds.")
    if report.verdict_scope:
        sentences.append(report.verdict_scope)
    if rows := rows_by_outcome.get("not comparable"):
        sentences.append(f"It cannot be compared with {_format_ranks(rows)}.")
    return sentences
