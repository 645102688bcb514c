"""Renders a report as CSV, Markdown or LaTeX. Text from a corpus or a job is escaped, so it is never interpreted."""

import csv
import io
import re
from typing import Any

from panurge.reports import sections
from panurge.reports.formatting import strip_control_characters
from panurge.reports.sections import Table
from panurge.results.ranking import ConfigurationRow, Report

_FORMULA_PREFIXES = ("=", "+", "-", "@")
# The last two alternatives would otherwise create links.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$!#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"`": r"\textasciigrave{}", '"': r"\texttt{\char34}", "±": r"$\pm$", "Δ": r"$\Delta$"}
)
# By heading. Text columns wrap, so that a long label does not push the scores off the page.
_LATEX_COLUMN_TYPES = {
    "configuration": r"p{0.26\linewidth}",
    "seeds": r"p{0.08\linewidth}",
    "outcome": r"p{0.3\linewidth}",
    "set": "l",
}


def render_csv(report: Report) -> str:
    """Return a row for each trial, with its configuration's statistics."""
    score_columns = [(split, metric) for split, metrics in report.sets.items() for metric in metrics]
    setting_keys = list(dict.fromkeys(key for row in report.configurations for key in row.settings))
    records = []
    for row in report.configurations:
        for trial in row.trials:
            record: dict[str, Any] = {"job": report.name, "rank": row.rank, "configuration": row.label}
            record |= {key: row.settings.get(key) for key in setting_keys}
            record["trial"] = trial.id
            record |= trial.model_dump(include={"seed", "status", "updates", "best_update"})
            record["hours"] = sum(trial.hours.values())
            record |= {f"{split}_{metric}": trial.scores.get(split, {}).get(metric) for split, metric in score_columns}
            record |= _get_statistics_columns(row, report.verdict_set, report.verdict_metric)
            record["against_leader"] = sections.format_outcome(report, row)
            record["verdict_scope"] = report.verdict_scope
            record["left_out"] = sum(sum(counts.left_out.values()) for counts in trial.training_counts)
            record["data_notes"] = " ".join(row.list_left_out() + row.record.list_lineage_caveats())
            record["error"] = trial.error
            records.append(record)
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(map(_escape_csv_cell, records[0]))
    writer.writerows(map(_escape_csv_cell, record.values()) for record in records)
    return output.getvalue()


def _get_statistics_columns(row: ConfigurationRow, split: str, metric: str) -> dict[str, float | None]:
    difference = row.difference
    low, high = row.intervals.get(split, {}).get(metric, (None, None))
    difference_low, difference_high = difference.interval if difference and difference.interval else (None, None)
    values = {
        "mean": row.scores.get(split, {}).get(metric),
        "deviation": row.deviations.get(split, {}).get(metric),
        "low": low,
        "high": high,
        "difference": difference.value if difference else None,
        "difference_low": difference_low,
        "difference_high": difference_high,
        "p": difference.p if difference else None,
    }
    return {f"{split}_{metric}_{name}": value for name, value in values.items()}


def _escape_csv_cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = strip_control_characters(str(value))
    # The quote stops a spreadsheet from evaluating the cell as a formula.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text


def render_markdown(report: Report) -> str:
    tables = [*sections.build_summary_tables(report), sections.build_trials_table(report)]
    notes = sections.list_events(report)
    if report.about_corpus:
        notes.append(f"Corpus: {report.about_corpus}")
    notes += sections.list_footnotes(report)
    blocks = [
        f"## {_escape_markdown(report.name)}",
        _escape_markdown(report.verdict),
        f"Scores are the {_escape_markdown(sections.format_title(report))}.",
        *map(_format_markdown_table, tables),
        "\n".join(f"- {_escape_markdown(note)}" for note in notes),
    ]
    return "\n\n".join(blocks) + "\n"


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", strip_control_characters(text))


def _format_markdown_table(table: Table) -> str:
    rows = [[_escape_markdown(cell) for cell in row] for row in (table.header, *table.rows)]
    rows.insert(1, ["---"] * len(table.header))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def render_latex(report: Report) -> str:
    """Return a `table*` environment with the summary tables, and the verdict in its caption."""
    notes = [report.verdict, report.about_corpus, *report.collect_notes(ConfigurationRow.list_left_out)]
    caption = " ".join([f"{report.name}: {sections.format_title(report)}.", *filter(None, notes)])
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table*}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        "\n\\par\\medskip\n".join(map(_format_latex_table, sections.build_summary_tables(report))),
        rf"\caption{{{_escape_latex(caption)}}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _escape_latex(text: str) -> str:
    escaped = strip_control_characters(text).translate(_LATEX_ESCAPES)
    # Consecutive hyphens would become a dash.
    return re.sub("-(?=-)", "-{}", escaped)


def _format_latex_table(table: Table) -> str:
    header, *rows = (" & ".join(map(_format_latex_cell, row)) + r" \\" for row in (table.header, *table.rows))
    column_types = "".join(_LATEX_COLUMN_TYPES.get(heading, "r") for heading in table.header)
    begin = rf"\begin{{tabular}}{{{column_types}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def _format_latex_cell(text: str) -> str:
    """Escape `text`, typeset its minus signs, and allow a line break after each = and /."""
    with_minus_signs = re.sub(r"(^| )-(?=\d)", r"\1$-$", _escape_latex(text))
    return re.sub("[=/]", r"\g<0>\\allowbreak{}", with_minus_signs)
