"""Builds a job's report from the store alone. Configurations and trials are always ranked on dev."""

import logging
import statistics
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from pydantic import BaseModel, Field

from panurge.config.schema.sweep import Reference, Reporting
from panurge.results.metrics import get_metric_sign, make_ranking_key
from panurge.results.records import READ_THREAD_COUNT, read_intact_trials, read_scores, read_trial
from panurge.results.resampling_units import ResamplingUnit, UtteranceClusters
from panurge.results.schemas import (
    CheckpointAverage,
    ConfigurationRecord,
    Intervention,
    JobRecord,
    SetAside,
    SplitScores,
    TrialRecord,
)
from panurge.results.significance import Difference, compute_mean_interval
from panurge.results.throughput import ThroughputStats
from panurge.results.training_counts import TrainingCounts, describe_left_out, read_training_counts
from panurge.storage.base import Store
from panurge_models.records import DamagedRecordError

logger = logging.getLogger(__name__)

ScoresByMetric = dict[str, float]
# The status of a trial whose record, or whose scores, cannot be parsed.
DAMAGED = "damaged"


class TrialRow(BaseModel):
    id: str
    seed: int | None = None
    status: str
    updates: int = 0
    best_update: int | None = None
    greedy_dev: float | None = None
    average: CheckpointAverage | None = None
    dev: float | None = None
    test: float | None = None
    scores: dict[str, ScoresByMetric] = {}
    signatures: dict[str, str] = {}
    error: str | None = None
    interventions: list[Intervention] = []
    has_weights: bool = True
    hours: dict[str, float] = {}
    """Worker hours, by device type."""
    pace: ThroughputStats | None = None
    release: int | None = None
    """The update after which the encoder is unfrozen. None if it stays frozen."""
    training_counts: list[TrainingCounts] = []
    """The counts of each stage, up to the trial's own."""
    sets: dict[str, SplitScores] = Field(default={}, exclude=True)


class Comparison(Difference):
    """The first system minus the second. In a report, a configuration minus the leader."""

    outcome: Literal["better", "worse", "not distinguishable", "unknown"]
    words: str


class NoComparison(BaseModel):
    outcome: Literal["not comparable"] = "not comparable"
    words: str


class ConfigurationRow(BaseModel):
    rank: int = 0
    label: str
    settings: dict[str, Any]
    protocol: str
    metric: str
    dev: float | None
    test: float | None
    scores: dict[str, ScoresByMetric]
    """By set, the means over the seeds that have scores, including collapsed ones."""
    deviations: dict[str, ScoresByMetric]
    intervals: dict[str, dict[str, tuple[float, float]]]
    set_aside: SetAside | None
    versus_leader: Comparison | NoComparison | None = None
    trials: list[TrialRow]
    record: ConfigurationRecord = Field(exclude=True)

    @property
    def best_trial(self) -> TrialRow | None:
        finished_trials = [trial for trial in self.trials if trial.status == "finished"]
        return max(finished_trials, key=lambda trial: _make_dev_ranking_key(self.metric, trial.scores), default=None)

    @property
    def difference(self) -> Comparison | None:
        return self.versus_leader if isinstance(self.versus_leader, Comparison) else None

    @property
    def scored_trials(self) -> list[TrialRow]:
        return [trial for trial in self.trials if trial.scores]

    @property
    def unfinished_trials(self) -> list[TrialRow]:
        """The trials that should have ended with a score or a collapse, and have not."""
        if self.set_aside and self.set_aside.reason == "halved":
            return []
        return [trial for trial in self.trials if trial.status not in ("finished", "collapsed")]

    def list_left_out(self) -> list[str]:
        """Return a sentence for each stage that left utterances out of training."""
        stage_counts = max((trial.training_counts for trial in self.trials), key=len, default=[])
        return describe_left_out(stage_counts)


class Report(BaseModel):
    """A job's ranked configurations. `verdict.add_verdict` sets the `verdict` fields and each `versus_leader`."""

    name: str
    metric: str
    segmentation: str
    about_corpus: str
    best_trial: str | None
    verdict: str = ""
    verdict_set: str = "test"
    verdict_metric: str
    verdict_unit: ResamplingUnit | None = None
    """The unit that the significance test resampled, if there was a test."""
    verdict_scope: str = ""
    clusters: dict[str, UtteranceClusters] = Field(default={}, exclude=True)
    is_searching: bool
    is_out_of_budget: bool
    notes: list[str]
    damaged_records: list[str]
    """An error message for each record that cannot be parsed, including those of earlier stages and runs."""
    hours: dict[str, float]
    """Worker hours by device type, including earlier stages and runs."""
    cost: float | None
    currency: str
    references: list[Reference]
    configurations: list[ConfigurationRow]

    @property
    def is_complete(self) -> bool:
        return not self.is_searching and not any(row.unfinished_trials for row in self.configurations)

    @property
    def succeeded(self) -> bool:
        return self.is_complete and all(trial.status != "collapsed" for trial in self.trials)

    @property
    def trials(self) -> list[TrialRow]:
        """Each trial once, although configurations that differ only in decoding share their trials."""
        return list({trial.id: trial for row in self.configurations for trial in row.trials}.values())

    @property
    def sets(self) -> dict[str, list[str]]:
        """The metrics of dev and then of each test set. Empty until a trial is scored."""
        metrics_by_split: dict[str, list[str]] = {}
        for row in self.configurations:
            for split, scores in row.scores.items():
                metrics = metrics_by_split.setdefault(split, [])
                metrics += [metric for metric in scores if metric not in metrics]
        return metrics_by_split

    def collect_notes(self, get_notes: Callable[[ConfigurationRow], list[str]]) -> list[str]:
        """Return each distinct note once, after the ranks that it applies to unless it applies to all."""
        ranks_by_note: dict[str, list[str]] = {}
        for row in self.configurations:
            for note in get_notes(row):
                ranks_by_note.setdefault(note, []).append(f"#{row.rank}")
        return [
            note if len(ranks) == len(self.configurations) else f"{', '.join(ranks)}: {note}"
            for note, ranks in ranks_by_note.items()
        ]

    def get_clusters(self, scores: SplitScores) -> UtteranceClusters:
        """Return the resampling units of the set of `scores`, or single utterances if the job recorded none."""
        fallback = UtteranceClusters(unit="utterance", count=scores.utterances, is_recorded=False)
        return self.clusters.get(scores.fingerprint, fallback)


def make_report(store: Store, job: JobRecord) -> Report:
    """Return the report of `job`, without a verdict."""
    rows = _read_configuration_rows(store, job)
    rows.sort(key=_make_configuration_ranking_key, reverse=True)
    for rank, row in enumerate(rows, 1):
        row.rank = rank
    best_trial = rows[0].best_trial if rows else None
    trials = [trial for row in rows for trial in row.trials]

    earlier_ids = [trial_id for configuration in job.stages + job.earlier for trial_id in configuration.trials]
    earlier_records, errors = read_intact_trials(store, earlier_ids)
    errors |= {trial.id: str(trial.error) for trial in trials if trial.status == DAMAGED}
    hours_by_trial = {trial.id: trial.hours for trial in trials}
    hours_by_trial |= {trial_id: record.worker_hours for trial_id, record in earlier_records.items()}
    hours = _sum_hours_by_device(hours_by_trial.values())

    reporting = Reporting.model_construct(**job.configurations[0].job.get("report", {}))
    return Report(
        **job.model_dump(include=set(Report.model_fields) - {"configurations"}),
        damaged_records=list(errors.values()),
        best_trial=best_trial.id if best_trial else None,
        verdict_metric=job.metric,
        hours=hours,
        cost=None if reporting.gpu_hour_price is None else reporting.gpu_hour_price * sum(hours.values()),
        currency=reporting.currency,
        references=reporting.references or [],
        configurations=rows,
    )


def _sum_hours_by_device(trial_hours: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for hours_by_device in trial_hours:
        for device, hours in hours_by_device.items():
            totals[device] = totals.get(device, 0) + hours
    return totals


def _make_configuration_ranking_key(row: ConfigurationRow) -> tuple[Any, ...]:
    pruning = row.set_aside
    halving_progress: tuple[float, float] = (0, 0)
    if pruning:
        halving_progress = (pruning.audio_hours or 0, get_metric_sign(row.metric) * (pruning.greedy_dev or 0))
    # A mean over some of the seeds may be high by chance, so it ranks below every mean over all of them.
    has_all_seeds = all(trial.dev is not None for trial in row.trials)
    dev_key = _make_dev_ranking_key(row.metric, row.scores)
    return row.best_trial is not None, pruning is None, has_all_seeds, dev_key, halving_progress


def _make_dev_ranking_key(metric: str, scores: Mapping[str, ScoresByMetric]) -> tuple[float, ...]:
    return make_ranking_key(scores["dev"], metric) if scores else ()


def _get_first_test_set[Value](by_split: Mapping[str, Value]) -> Value:
    return next(value for split, value in by_split.items() if split != "dev")


def _find_unfreeze_update(record: TrialRecord) -> int | None:
    frozen_update_count = record.recipe.get("freeze_encoder_updates", 0)
    return frozen_update_count if frozen_update_count < record.recipe.get("max_updates", 0) else None


def _read_configuration_rows(store: Store, job: JobRecord) -> list[ConfigurationRow]:
    with ThreadPoolExecutor(READ_THREAD_COUNT) as pool:
        futures_by_configuration = [
            [pool.submit(_read_trial_row, store, trial_id, record.protocol, job.metric) for trial_id in record.trials]
            for record in job.configurations
        ]
    return [
        _make_configuration_row(record, [future.result() for future in futures], job.metric)
        for record, futures in zip(job.configurations, futures_by_configuration, strict=True)
    ]


def _read_trial_row(store: Store, trial_id: str, protocol: str, metric: str) -> TrialRow:
    try:
        record = read_trial(store, trial_id)
        scores = read_scores(store, trial_id, protocol) if record and record.is_trained else None
    except DamagedRecordError as error:
        logger.debug("A record of %s is damaged", trial_id, exc_info=True)
        return TrialRow(id=trial_id, status=DAMAGED, error=str(error))
    if record is None:
        return TrialRow(id=trial_id, status="missing")
    row = TrialRow(
        **record.model_dump(include=set(TrialRow.model_fields) - {"interventions"}),
        interventions=record.interventions + record.incidents,
        hours=record.worker_hours,
        release=_find_unfreeze_update(record),
        training_counts=read_training_counts(store, record),
    )
    if scores:
        row.sets = scores.splits
        row.scores = {split: result.scores for split, result in scores.splits.items()}
        row.dev = row.scores["dev"][metric]
        row.test = _get_first_test_set(row.scores)[metric]
        row.signatures = _get_first_test_set(scores.splits).signatures
    elif record.status == "finished":
        row.status = "unscored"
    return row


def _make_configuration_row(record: ConfigurationRecord, trials: list[TrialRow], metric: str) -> ConfigurationRow:
    seed_scores = [trial.scores for trial in trials if trial.scores]

    def summarize_seeds(summarize: Callable[[list[float], str], Any], min_seed_count: int) -> dict[str, dict[str, Any]]:
        """Return `summarize(values, metric)` by set and by metric."""
        if len(seed_scores) < min_seed_count:
            return {}
        return {
            split: {name: summarize([scores[split][name] for scores in seed_scores], name) for name in metric_names}
            for split, metric_names in seed_scores[0].items()
        }

    means = summarize_seeds(lambda values, _: statistics.fmean(values), min_seed_count=1)
    return ConfigurationRow(
        label=record.label,
        settings=record.settings,
        protocol=record.protocol,
        metric=metric,
        dev=means["dev"][metric] if means else None,
        test=_get_first_test_set(means)[metric] if means else None,
        scores=means,
        deviations=summarize_seeds(lambda values, _: statistics.stdev(values), min_seed_count=2),
        intervals=summarize_seeds(compute_mean_interval, min_seed_count=2),
        set_aside=record.set_aside,
        trials=trials,
        record=record,
    )
