"""The tables and notes that all report formats share, as plain text."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from panurge.config.parsing import flatten_keys
from panurge.config.schema.sweep import Reference
from panurge.reports.formatting import MISSING, format_cell, format_interventions, format_model_updates, format_number
from panurge.results.metrics import GREEDY_PREFIX, METRIC_NAMES
from panurge.results.ranking import DAMAGED, Comparison, ConfigurationRow, Report, TrialRow
from panurge.results.schemas import SetAside
from panurge.results.throughput import Activity, sum_throughput
from panurge.results.verdict import format_p_value

# The main tables show this many sets and metrics. `build_set_table` has the rest.
_MAIN_SET_COUNT = 2
_MAIN_METRIC_COUNT = 2
# "worker" is the device type in formats that did not record one.
_NON_GPU_DEVICES = ("CPU", "worker")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


class _ScoreColumn(NamedTuple):
    split: str
    metric: str

    @property
    def heading(self) -> str:
        return f"{self.split} {METRIC_NAMES[self.metric]}"


def format_title(report: Report) -> str:
    metric_name = METRIC_NAMES[report.metric]
    return f"mean ± standard deviation over seeds, ranked by dev {metric_name}, {report.segmentation} segments"


def format_greedy_dev_name(metric: str) -> str:
    """Return the name of the score that is measured during training, such as "dev WER (greedy)"."""
    return f"dev {METRIC_NAMES[metric]} (greedy)"


def _select_main_columns(report: Report) -> list[_ScoreColumn]:
    """Return dev and the verdict's test set, for the most relevant metrics."""
    sets = report.sets or {"dev": [report.metric], "test": []}
    test_split = list(sets)[1] if report.verdict_set == "dev" else report.verdict_set
    metrics = list(dict.fromkeys([report.metric, report.verdict_metric, *sets["dev"]]))
    return [_ScoreColumn(split, metric) for metric in metrics[:_MAIN_METRIC_COUNT] for split in ("dev", test_split)]


def build_summary_tables(report: Report) -> list[Table]:
    tables = [build_means_table(report), build_set_table(report), build_comparison_table(report)]
    return [table for table in tables if table]


def build_means_table(report: Report) -> Table:
    columns = _select_main_columns(report)
    rows = []
    for row in report.configurations:
        means = [format_mean(row, column.split, column.metric) for column in columns]
        rows.append([str(row.rank), row.label, format_seed_count(row), *means])
    return Table(["#", "configuration", "seeds", *(column.heading for column in columns)], rows)


def build_set_table(report: Report) -> Table | None:
    """Return every metric on every set, or None if `build_means_table` shows them all."""
    sets = report.sets
    metrics = sets.get("dev", [])
    if len(sets) <= _MAIN_SET_COUNT and len(metrics) <= _MAIN_METRIC_COUNT:
        return None
    rows = [
        [str(row.rank), split, *(format_mean(row, split, metric) for metric in metrics)]
        for row in report.configurations
        for split in row.scores
    ]
    return Table(["#", "set", *(METRIC_NAMES[metric] for metric in metrics)], rows)


def build_comparison_table(report: Report) -> Table | None:
    """Return each configuration's test against the leader, or None if there is nothing to compare."""
    if len(report.configurations) == 1 or not any(row.scores or row.set_aside for row in report.configurations):
        return None
    column = _ScoreColumn(report.verdict_set, report.verdict_metric)
    rows = []
    for row in report.configurations:
        interval = format_interval(row.intervals.get(column.split, {}).get(column.metric))
        rows.append([str(row.rank), interval, *_format_difference_cells(row.difference), format_outcome(report, row)])
    return Table(["#", f"{column.heading} 95% CI", "Δ vs #1", "Δ 95% CI", "p-value", "outcome"], rows)


def _format_difference_cells(difference: Comparison | None) -> list[str]:
    if difference is None:
        return [MISSING] * 3
    p_value = MISSING if difference.p is None else format_p_value(difference.p).removeprefix("p ").removeprefix("= ")
    return [f"{difference.value:+.2f}", format_interval(difference.interval, "+.2f"), p_value]


def format_outcome(report: Report, row: ConfigurationRow) -> str:
    """Return how `row` compares with the leader, or why it was not compared."""
    if row.set_aside:
        return _format_pruning(row.set_aside, report.metric)
    if row.versus_leader:
        return row.versus_leader.words
    if row.rank == 1 and row.best_trial:
        return "best on dev"
    return "not tested" if row.scores else "no score"


def _format_pruning(pruning: SetAside, metric: str) -> str:
    match pruning.reason:
        case "halved":
            score = f"{format_greedy_dev_name(metric)} {format_number(pruning.greedy_dev)}"
            return f"pruned after {pruning.audio_hours:.3g} h of audio, at {score}"
        case "failed":
            return "pruned: a trial failed"
        case "outranked":
            return "pruned: not among the finalists on dev"


def build_trials_table(report: Report) -> Table:
    columns = _select_main_columns(report)
    header = ["#", "trial", "seed", "status", "updates", "best update"]
    header += [f"best {format_greedy_dev_name(report.metric)}", "worker hours"]
    header += [column.heading for column in columns]
    rows = [
        [str(row.rank), *_format_trial_cells(trial, columns)] for row in report.configurations for trial in row.trials
    ]
    return Table(header, rows)


def _format_trial_cells(trial: TrialRow, columns: list[_ScoreColumn]) -> list[str]:
    is_averaged = trial.average is not None and trial.average.is_kept
    return [
        trial.id,
        format_cell(trial.seed),
        trial.status,
        str(trial.updates),
        "average" if is_averaged else format_cell(trial.best_update),
        format_number(trial.greedy_dev),
        format_number(sum(trial.hours.values()), digits=2),
        *(format_number(trial.scores.get(column.split, {}).get(column.metric)) for column in columns),
    ]


def build_throughput_table(report: Report) -> Table | None:
    """Return each configuration's throughput, and the fraction of its time in each activity."""
    activities = get_args(Activity)
    rows = []
    for row in report.configurations:
        stats = sum_throughput(trial.pace for trial in row.trials)
        if stats.audio_seconds_per_second:
            total_seconds = sum(stats.seconds.values())
            fractions = [f"{stats.seconds.get(activity, 0) / total_seconds:.0%}" for activity in activities]
            throughput = format_number(stats.audio_seconds_per_second)
            rows.append([str(row.rank), throughput, f"{stats.padding:.1%}", *fractions])
    return Table(["#", "throughput (audio s/s)", "padding", *activities], rows) if rows else None


def build_settings_table(report: Report) -> Table:
    """Return the job keys that differ between configurations, including those derived from a swept key."""
    all_settings = [dict(flatten_keys(row.record.job)) | row.settings for row in report.configurations]
    all_keys = dict.fromkeys(key for settings in all_settings for key in settings)
    keys = [key for key in all_keys if any(settings.get(key) != all_settings[0].get(key) for settings in all_settings)]
    rows = [
        [str(rank), *(_format_setting(settings.get(key)) for key in keys)]
        for rank, settings in enumerate(all_settings, 1)
    ]
    return Table(["#", *keys], rows)


def _format_setting(value: Any) -> str:
    if value is None:
        return MISSING
    return value if isinstance(value, str) else json.dumps(value)


def select_references(report: Report, row: ConfigurationRow | None = None) -> list[Reference]:
    """Return the published scores for the verdict's set and metric. With `row`, only those that apply to it."""
    test_splits = (split for split in report.sets if split != "dev")
    default_split = next(test_splits, report.verdict_set)
    return [
        reference
        for reference in report.references
        if (reference.set or default_split) == report.verdict_set
        and (reference.metric or report.metric) == report.verdict_metric
        and (row is None or _is_reference_for(reference, row))
    ]


def _is_reference_for(reference: Reference, row: ConfigurationRow) -> bool:
    return all(row.record.has_setting(key, value) for key, value in flatten_keys(reference.where))


def format_reference(reference: Reference) -> str:
    text = f"{reference.name}: {reference.score:g}"
    return f"{text} ± {reference.margin:g}" if reference.margin else text


def format_cost(report: Report) -> str:
    gpu_hours = sum(hours for device, hours in report.hours.items() if device not in _NON_GPU_DEVICES)
    text = f"GPU hours: {gpu_hours:.2f}"
    if report.hours:
        hours_by_device = ", ".join(f"{hours:.2f} h on {device}" for device, hours in report.hours.items())
        text += f" (workers spent {hours_by_device})"
    if report.cost is not None:
        text += f". Cost: {report.cost:.2f} {report.currency}"
    return f"{text}."


def list_events(report: Report) -> list[str]:
    """Return a line for each intervention, checkpoint average, trial error and damaged record."""
    trials = report.trials
    lines = [f"{trial.id}: {line}" for trial in trials for line in format_interventions(trial.interventions)]
    for trial in trials:
        if average := trial.average:
            outcome = "is the final model" if average.is_kept else "was not kept"
            score = f"{format_greedy_dev_name(report.metric)} {average.greedy_dev:.1f}"
            scores = f"{score}, against {format_number(trial.greedy_dev)} for the best checkpoint"
            lines.append(f"{trial.id}: {format_model_updates(None, average.updates)} {outcome}: {scores}.")
    lines += [f"{trial.id}: {trial.error}" for trial in trials if trial.error and trial.status != DAMAGED]
    return lines + report.damaged_records


def list_footnotes(report: Report) -> list[str]:
    """Return the job's notes, its left-out utterances, the published scores, the cost and the metrics' signatures."""
    signatures = dict.fromkeys(item for trial in report.trials for item in trial.signatures.items())
    return [
        *report.notes,
        *report.collect_notes(ConfigurationRow.list_left_out),
        *(_format_reference_note(report, reference) for reference in report.references),
        format_cost(report),
        *(f"{METRIC_NAMES[metric]}: {text}" for metric, text in signatures if not metric.startswith(GREEDY_PREFIX)),
    ]


def _format_reference_note(report: Report, reference: Reference) -> str:
    details = [METRIC_NAMES[reference.metric or report.metric]]
    if reference.set:
        details.append(f"on {reference.set}")
    if reference.where:
        ranks = [f"#{row.rank}" for row in report.configurations if _is_reference_for(reference, row)]
        details.append(f"applies to {', '.join(ranks) or 'no configuration of this job'}")
    return f"Published score, not tested for significance: {format_reference(reference)} ({', '.join(details)})."


def format_seed_count(row: ConfigurationRow) -> str:
    """Return, for example, "3" or "2 of 3 (1 failed)"."""
    scored_count = len(row.scored_trials)
    text = str(scored_count) if scored_count == len(row.trials) else f"{scored_count} of {len(row.trials)}"
    status_counts = Counter(trial.status for trial in row.trials if trial.status != "finished")
    if status_counts:
        text += f" ({', '.join(f'{count} {status}' for status, count in status_counts.items())})"
    return text


def format_mean(row: ConfigurationRow, split: str, metric: str) -> str:
    mean = format_number(row.scores.get(split, {}).get(metric))
    deviation = row.deviations.get(split, {}).get(metric)
    return mean if deviation is None else f"{mean} ± {deviation:.1f}"


def format_interval(interval: tuple[float, float] | None, format_spec: str = ".1f") -> str:
    if interval is None:
        return MISSING
    low, high = interval
    return f"{low:{format_spec}} to {high:{format_spec}}"
