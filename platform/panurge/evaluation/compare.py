"""Tests the difference between two configurations of any jobs, or between one and another system's hypotheses."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from panurge.artifacts.selection import filter_configurations
from panurge.evaluation.hypothesis_files import read_evaluation, read_hypotheses_file
from panurge.reports import sections
from panurge.reports.formatting import format_columns, strip_control_characters
from panurge.results.metrics import GREEDY_PREFIX, METRIC_NAMES
from panurge.results.ranking import Comparison, ConfigurationRow, Report, make_report
from panurge.results.records import list_job_names, read_job
from panurge.results.resampling_units import ResamplingUnit, UtteranceClusters
from panurge.results.schemas import JobRecord
from panurge.results.sentence_counts import (
    compute_jackknife_scores,
    compute_scores_from_counts,
    compute_sentence_counts,
    read_lines,
)
from panurge.results.significance import ScoreSample, compute_difference, compute_mean_interval, pool_seed_variance
from panurge.results.text_rules import parse_text_rules
from panurge.results.verdict import (
    find_incomparability_reason,
    find_set_mismatch,
    find_survivor_bias,
    format_p_value,
    make_comparison,
    read_samples,
    resolve_split_and_metric,
    select_contenders,
)
from panurge.storage.base import Store
from panurge_models.errors import InputError

_MAX_LISTED_JOBS = 20
_MAX_RANK_DIGITS = 9


class SystemSummary(BaseModel):
    name: str
    seeds: str
    scores: list[float]
    """One for each seed."""
    mean: float
    deviation: float | None
    """The standard deviation over seeds. None for a single seed."""
    interval: tuple[float, float] | None
    """The 95% confidence interval of the mean. None for a single seed."""


class SystemComparison(BaseModel):
    """The output of `panurge compare --json`."""

    set: str
    metric: str
    utterances: int
    unit: ResamplingUnit
    """The resampling unit of the significance test."""
    a: SystemSummary
    b: SystemSummary
    difference: Comparison
    verdict: str

    def format_text(self) -> str:
        rows = []
        for letter, system in (("A", self.a), ("B", self.b)):
            deviation = "" if system.deviation is None else f" ± {system.deviation:.1f}"
            score = f"{system.mean:.1f}{deviation}"
            rows.append([letter, system.name, system.seeds, score, sections.format_interval(system.interval)])
        header = ["", "system", "seeds", f"{self.set} {METRIC_NAMES[self.metric]}", "95% CI"]
        return f"{format_columns(header, rows)}\n\n{strip_control_characters(self.verdict)}"


@dataclass(frozen=True)
class _StoredConfiguration:
    store: Store
    job: JobRecord
    report: Report
    row: ConfigurationRow

    @property
    def name(self) -> str:
        return f"{self.job.name}:{self.row.rank}"


@dataclass(frozen=True)
class _ScoredSystem:
    """One side of a comparison."""

    summary: SystemSummary
    sample: ScoreSample
    peer_samples: list[ScoreSample]
    """The comparable configurations of the same job, which contribute to the estimate of seed variance."""
    notes: list[str]


def compare_systems(
    a: str, b: str, stores: tuple[Store, Store], split: str | None, metric: str | None
) -> SystemComparison:
    """Test whether system `a` differs from system `b`.

    Args:
        a: NAME, NAME:RANK, NAME:KEY=VALUE, or the path of hypotheses. So is `b`, but at most one may be a path.
        stores: The stores of `a` and of `b`.
        split: The set to test on. Defaults to the job's first test set.
        metric: Defaults to the one that ranks the job.
    """
    systems = [_resolve_system(store, name) for store, name in zip(stores, (a, b), strict=True)]
    configurations = [system for system in systems if isinstance(system, _StoredConfiguration)]
    if not configurations:
        raise InputError("One of the two must be a job, which has the references. For two files, use sacrebleu.")
    primary = configurations[0]
    if len(configurations) == 1:
        split, metric = resolve_split_and_metric(primary.report, split, metric)
    else:
        split, metric = _select_shared_score(primary, configurations[1], split, metric)
    set_scores = primary.row.scored_trials[0].sets[split]
    # One of the jobs may not have recorded the set's speakers, so the coarser clustering is used.
    clusters = min(
        (configuration.report.get_clusters(set_scores) for configuration in configurations),
        key=lambda candidate: (candidate.count, not candidate.is_recorded, not candidate.too_few),
    )

    scored_a, scored_b = (
        _score_hypotheses(system, primary, split, metric, clusters)
        if isinstance(system, Path)
        else _score_configuration(system, primary, split, metric, clusters)
        for system in systems
    )
    pair_count = _count_comparable_pairs(configurations, split, metric)
    samples = [scored_a.sample, scored_b.sample]
    seed_noise = pool_seed_variance([*samples, *scored_a.peer_samples, *scored_b.peer_samples])
    comparison = make_comparison(compute_difference(scored_a.sample, scored_b.sample, seed_noise, pair_count), metric)

    notes = [clusters.describe_scope(), *scored_a.notes, *scored_b.notes]
    if pair_count > 1:
        notes.append(f"The test is corrected over the job's {pair_count} pairs.")
    return SystemComparison(
        set=split,
        metric=metric,
        utterances=set_scores.utterances,
        unit=clusters.unit,
        a=scored_a.summary,
        b=scored_b.summary,
        difference=comparison,
        verdict=" ".join([*_describe_comparison(comparison, samples, metric), *dict.fromkeys(notes)]),
    )


def _resolve_system(store: Store, argument: str) -> _StoredConfiguration | Path:
    """Resolve a command-line `argument` to a configuration in `store`, or to the path of hypotheses."""
    job_name, _, selector = argument.partition(":")
    stored_job_names = list_job_names(store)
    is_job = job_name in stored_job_names
    path = Path(argument)
    # A model is often pulled to a directory that has its job's name. That directory does not hold hypotheses.
    is_hypotheses = path.is_file() or (path.is_dir() and (not is_job or any(path.glob("*.hyp"))))
    if is_job and is_hypotheses:
        raise InputError(
            f"{argument} is both a job and a file. Write {argument}:1 for the job, or ./{argument} for the file."
        )
    if is_hypotheses:
        return path
    if not is_job:
        listed_names = ", ".join(stored_job_names[:_MAX_LISTED_JOBS]) or "no jobs"
        raise InputError(f"{argument} is neither a file nor a job of {store.uri}, which has {listed_names}.")

    job = read_job(store, job_name)
    report = make_report(store, job)
    if not selector or selector.isdecimal():
        rank = int(selector[:_MAX_RANK_DIGITS] or 1)
        rows = [row for row in report.configurations if row.rank == rank]
    elif "=" in selector:
        # A comma separates two conditions only before KEY=, because a value may be a list.
        conditions = re.split(r",\s*(?=[\w.-]+=)", selector)
        matching_records = filter_configurations(job, conditions).configurations
        rows = [row for row in report.configurations if row.record in matching_records]
    else:
        raise InputError(f"{argument}: the colon must be followed by a rank or by KEY=VALUE, as in {job_name}:2.")
    if not rows or not rows[0].scored_trials:
        raise InputError(f"{argument} has no scores. `panurge report {job_name}` lists its configurations.")
    return _StoredConfiguration(store, job, report, rows[0])


def _resolve_set_name(configuration: _StoredConfiguration, primary: _StoredConfiguration, split: str) -> str:
    """Return the name that `configuration` uses for the set that `primary` calls `split`."""
    fingerprint = primary.row.scored_trials[0].sets[split].fingerprint
    scores_by_set = configuration.row.scored_trials[0].sets
    names = [name for name, scores in scores_by_set.items() if scores.fingerprint == fingerprint]
    if not names:
        raise InputError(
            f"{configuration.job.name} was not scored on the utterances that {primary.job.name} calls {split}. "
            "Add that set to its data.test and run it again, which only rescores."
        )
    return split if split in names else names[0]


def _select_shared_score(
    a: _StoredConfiguration, b: _StoredConfiguration, split: str | None, metric: str | None
) -> tuple[str, str]:
    """Return the set name and the metric on which `a` and `b` are comparable."""
    if a.job.segmentation != b.job.segmentation:
        raise InputError(
            f"{a.job.name} has {a.job.segmentation} segments, and {b.job.name} has {b.job.segmentation}. "
            "Their scores cannot be compared."
        )
    if not metric and a.job.metric != b.job.metric and b.job.metric in a.report.sets["dev"]:
        raise InputError(f"One job is ranked by {a.job.metric}, and the other by {b.job.metric}. Choose with --metric.")
    split, metric = resolve_split_and_metric(a.report, split, metric)
    b_split = _resolve_set_name(b, a, split)
    resolve_split_and_metric(b.report, b_split, metric)  # raises if b lacks the metric
    set_scores = [trial.sets[split] for trial in a.row.scored_trials]
    set_scores += [trial.sets[b_split] for trial in b.row.scored_trials]
    if reason := find_set_mismatch(set_scores, metric):
        raise InputError(f"{a.job.name} and {b.job.name} are {reason}.")
    return split, metric


def _count_comparable_pairs(configurations: list[_StoredConfiguration], split: str, metric: str) -> int:
    """Return the number of comparisons to correct for: any two of one sweep could be picked after seeing its table."""
    if len(configurations) == 1:
        return 1
    a, b = configurations
    if a.job != b.job:
        return 1
    if a.row.rank == b.row.rank:
        raise InputError(f"Both are configuration {a.row.rank} of {a.job.name}. Name two different systems.")
    ranks = {a.row.rank, b.row.rank} | {row.rank for row in select_contenders(a.report, split, metric)}
    return math.comb(len(ranks), 2)


def _score_configuration(
    configuration: _StoredConfiguration,
    primary: _StoredConfiguration,
    split: str,
    metric: str,
    clusters: UtteranceClusters,
) -> _ScoredSystem:
    row = configuration.row
    set_name = _resolve_set_name(configuration, primary, split)
    if metric not in row.scores[set_name]:
        raise InputError(f"{configuration.name} has no {metric}. Choose another --metric.")
    if reason := find_survivor_bias(row):
        raise InputError(f"{configuration.name} is {reason}.")

    peers = [
        peer
        for peer in select_contenders(configuration.report, set_name, metric)
        if not find_incomparability_reason(row, peer, set_name, metric)
    ]
    rows_by_rank = {candidate.rank: candidate for candidate in (row, *peers)}
    samples = read_samples(configuration.store, list(rows_by_rank.values()), set_name, metric, clusters)
    samples_by_rank = dict(zip(rows_by_rank, samples, strict=True))
    sample = samples_by_rank[row.rank]

    job_name = configuration.job.name
    notes = [f"{job_name}: {caveat}" for caveat in row.record.list_lineage_caveats()]
    if not configuration.report.is_complete:
        notes.append(f"The job {job_name} is not complete, so this is provisional.")
    name = f"{configuration.name} {row.label}" if row.settings else configuration.name
    summary = _summarize_sample(sample, name, sections.format_seed_count(row), metric)
    return _ScoredSystem(summary, sample, [samples_by_rank[peer.rank] for peer in peers], notes)


def _score_hypotheses(
    path: Path, primary: _StoredConfiguration, split: str, metric: str, clusters: UtteranceClusters
) -> _ScoredSystem:
    """Score the hypotheses at `path` against the references of `primary`, under the same text rules."""
    trial = primary.row.scored_trials[0]
    ids = read_lines(primary.store, trial.id, primary.row.protocol, f"{split}.ids")
    references = read_lines(primary.store, trial.id, primary.row.protocol, f"{split}.ref")
    notes = []
    if path.is_dir() or path.suffix == ".json":
        evaluation = read_evaluation(path, split, ids, references)
        if metric.startswith(GREEDY_PREFIX) and evaluation.decode.lm:
            hypotheses = [entry.greedy or "" for entry in evaluation.hypotheses]
        else:
            hypotheses = [entry.hypothesis for entry in evaluation.hypotheses]
        name = f"{evaluation.system}, with the audio shuffled" if evaluation.shuffled_audio else evaluation.system
        if evaluation.warning:
            notes.append(evaluation.warning)
    else:
        set_sizes = {set_name: scores.utterances for set_name, scores in trial.sets.items()}
        hypotheses = read_hypotheses_file(path, split, ids, set_sizes)
        name = str(path)

    is_case_sensitive = metric.removeprefix(GREEDY_PREFIX) not in ("wer", "cer")
    if is_case_sensitive and _is_lowercase(hypotheses) and not _is_lowercase(references):
        notes.append("The file is all in lower case and the references are not, and this metric is case-sensitive.")

    text_rules = parse_text_rules(trial.sets[split].signatures.get(metric, ""))
    counts = compute_sentence_counts(metric, hypotheses, references, text_rules)
    scores = compute_scores_from_counts(metric, counts.sum(0, keepdims=True))
    jackknife_scores = compute_jackknife_scores(metric, counts, clusters.get_labels())[None]
    sample = ScoreSample((name,), scores, jackknife_scores, clusters.compute_degrees_of_freedom(), can_add_seeds=False)
    return _ScoredSystem(_summarize_sample(sample, name, "1", metric), sample, [], notes)


def _is_lowercase(texts: list[str]) -> bool:
    return all(text == text.lower() for text in texts)


def _summarize_sample(sample: ScoreSample, name: str, seeds: str, metric: str) -> SystemSummary:
    scores = sample.scores.tolist()
    has_several_seeds = len(scores) > 1
    return SystemSummary(
        name=name,
        seeds=seeds,
        scores=scores,
        mean=sample.scores.mean(),
        deviation=sample.scores.std(ddof=1) if has_several_seeds else None,
        interval=compute_mean_interval(scores, metric) if has_several_seeds else None,
    )


def _describe_comparison(comparison: Comparison, samples: list[ScoreSample], metric: str) -> list[str]:
    """Return the sentences that open the verdict. `samples` are those of A and of B."""
    gap = f"A minus B is {comparison.value:+.2f} {METRIC_NAMES[metric]}"
    if comparison.p is None:
        return [
            f"{gap}, and test-set noise alone is ± {comparison.test_margin:.2f}.",
            "With one seed each, seed noise is unknown, so neither can be called better.",
        ]
    interval = sections.format_interval(comparison.interval, "+.2f")
    sentences = [f"{gap} (95% CI {interval}, {format_p_value(comparison.p)})."]
    if comparison.is_significant:
        sentences.append(f"A is {comparison.outcome} than B.")
    else:
        sentences.append(f"They are {comparison.words}.")
    for letter, sample in zip("AB", samples, strict=True):
        if len(sample.scores) == 1:
            sentences.append(f"{letter} is one seed, and is assumed to have the seed variance of the job's trials.")
    return sentences
