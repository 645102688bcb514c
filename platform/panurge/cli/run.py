"""`panurge run`."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, NoReturn

import typer

import panurge
from panurge.cli.label import run_label_command
from panurge.cli.options import (
    JobPathArgument,
    OverridesArgument,
    ReplaceOption,
    UntilOption,
    parse_until_option,
    reject_replace_for_labelling,
)

if TYPE_CHECKING:
    from panurge.results.ranking import Report


def run_job_command(
    job_path: JobPathArgument,
    overrides: OverridesArgument = None,
    until: UntilOption = None,
    replace: ReplaceOption = False,
) -> None:
    """Train a job's trials and print its report.

    Runs on this machine, or on the cluster at RAY_ADDRESS. Running the job again resumes it.

    \b
    Example:
      panurge run job.yaml data.corpus=/data/mtedx/fr-en --until +8h
    """
    from panurge.config.label_loading import is_label_job

    reject_replace_for_labelling(job_path, replace)
    if is_label_job(job_path):
        run_label_command(job_path, overrides, until)
        return
    deadline = parse_until_option(until)
    print_report_and_exit(panurge.run(job_path, overrides or [], deadline, replace), deadline)


def print_report_and_exit(report: Report, deadline: datetime | None) -> NoReturn:
    """Print `report`. Exit with 0 if the job succeeded, or if a time limit stopped it and no trial failed."""
    from panurge.reports.terminal import render_text

    print(render_text(report))
    is_past_deadline = deadline is not None and datetime.now(UTC) >= deadline
    has_failed_trial = any(trial.error for trial in report.trials)
    has_stopped_cleanly = (report.is_out_of_budget or is_past_deadline) and not has_failed_trial
    raise typer.Exit(0 if report.succeeded or has_stopped_cleanly else 1)
