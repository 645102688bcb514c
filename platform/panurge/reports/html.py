"""Renders a report as one self-contained HTML page, without scripts."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from jinja2 import Environment, PackageLoader, StrictUndefined

from panurge.reports import sections
from panurge.reports.charts import Axis, build_curve_charts
from panurge.reports.error_examples import select_error_examples
from panurge.results.history import History, read_intact_curves
from panurge.results.metrics import METRIC_NAMES, get_metric_sign
from panurge.results.ranking import ConfigurationRow, Report
from panurge.results.records import READ_THREAD_COUNT
from panurge.storage.base import Store

_MAX_CONFIGURATIONS_WITH_CURVES = 12


def render_html(store: Store, report: Report) -> str:
    curve_rows = report.configurations[:_MAX_CONFIGURATIONS_WITH_CURVES]
    histories = _read_histories(store, curve_rows)
    scored_rows = [
        row for row in report.configurations if report.verdict_metric in row.scores.get(report.verdict_set, {})
    ]
    environment = Environment(
        loader=PackageLoader("panurge.reports", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        sections=sections,
        metric_names=METRIC_NAMES,
        is_higher_better=get_metric_sign(report.verdict_metric) > 0,
        scored_rows=scored_rows,
        score_axis=_build_score_axis(report, scored_rows),
        curves=build_curve_charts(curve_rows, histories) if histories else [],
        examples=select_error_examples(store, report),
    )


def _read_histories(store: Store, rows: Sequence[ConfigurationRow]) -> dict[str, History]:
    """Return the histories of the trials of `rows` by id, omitting missing and damaged ones."""
    trial_ids = list(dict.fromkeys(trial.id for row in rows for trial in row.trials))
    with ThreadPoolExecutor(READ_THREAD_COUNT) as pool:
        histories = pool.map(partial(read_intact_curves, store), trial_ids)
    return {trial_id: history for trial_id, history in zip(trial_ids, histories, strict=True) if history}


def _build_score_axis(report: Report, rows: Sequence[ConfigurationRow]) -> Axis:
    """Return the axis of the plot of each seed's score."""
    split = report.verdict_set
    metric = report.verdict_metric
    values = []
    for row in rows:
        values += [trial.scores[split][metric] for trial in row.scored_trials]
        for reference in sections.select_references(report, row):
            margin = reference.margin or 0
            values += [reference.score - margin, reference.score + margin]
        # The interval of two seeds is 18 standard deviations wide, and would squeeze the dots together.
        if len(row.scored_trials) > 2:
            values += row.intervals[split][metric]
    return Axis.from_values(values)
