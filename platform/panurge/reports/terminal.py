"""Renders a report as plain text."""

from collections.abc import Iterable

from panurge.reports import sections
from panurge.reports.formatting import format_columns, format_number, strip_control_characters
from panurge.results.metrics import METRIC_NAMES
from panurge.results.ranking import ConfigurationRow, Report
from panurge.results.verdict import format_count


def render_text(report: Report) -> str:
    """Return the tables, the notes and the verdict. The verdict is last, so that it stays on the screen."""
    tables = [*sections.build_summary_tables(report), sections.build_trials_table(report)]
    if throughput_table := sections.build_throughput_table(report):
        tables.append(throughput_table)
    blocks = [
        _join_lines([f"{report.name}: {sections.format_title(report)}", report.about_corpus]),
        *(format_columns(table.header, table.rows) for table in tables),
        _join_lines([*sections.list_events(report), *sections.list_footnotes(report)]),
        _join_lines([report.verdict, f"Best trial: {report.best_trial or 'none has finished'}"]),
    ]
    return "\n\n".join(blocks)


def _join_lines(lines: Iterable[str]) -> str:
    return "\n".join(strip_control_characters(line) for line in lines if line)


def explain_best_trial(report: Report) -> str:
    """Return why `pull` selects `report.best_trial`."""
    leader, *others = report.configurations
    assert leader.best_trial
    score_name = f"dev {METRIC_NAMES[report.metric]}"
    mean = f"a mean {score_name} of {_format_dev_mean(leader)}"
    if others:
        sentences = [f"Its configuration ranks first of {len(report.configurations)}, with {mean}."]
    else:
        sentences = [f"It is the only configuration, with {mean}."]
    if others and others[0].scores:
        sentences.append(f"The next has {_format_dev_mean(others[0])}.")
    if len(leader.scored_trials) > 1:
        best_score = format_number(leader.best_trial.dev)
        sentences.append(f"This seed has the best {score_name}, {best_score}. Report the mean, not this seed.")
    return strip_control_characters(" ".join(sentences))


def _format_dev_mean(row: ConfigurationRow) -> str:
    return f"{format_number(row.dev)} over {format_count(len(row.scored_trials), 'seed')}"
