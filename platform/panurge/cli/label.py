"""`panurge label`, and the handling of a labelling job by `check`, `run` and `submit`."""

import json
from datetime import datetime
from typing import TYPE_CHECKING

import typer

from panurge.cli.options import JobPathArgument, JsonOption, OverridesArgument, UntilOption, parse_until_option

if TYPE_CHECKING:
    from panurge.config.label_loading import LoadedLabelJob


def run_label_command(
    job_path: JobPathArgument,
    overrides: OverridesArgument = None,
    until: UntilOption = None,
    as_json: JsonOption = False,
) -> None:
    """Pseudo-label recordings with two teacher models.

    Writes a training corpus of the clips on which the teachers agree. Running the job again resumes it.

    \b
    Example:
      panurge label radio.yaml label.language=fr
    """
    from panurge.config.label_loading import load_label_job

    deadline = parse_until_option(until)
    run_label_job(load_label_job(job_path, overrides or []), deadline, as_json)


def run_label_job(loaded: LoadedLabelJob, deadline: datetime | None, as_json: bool = False) -> None:
    """Run the job, print its record and exit. This returns only if `deadline` stopped the job."""
    from panurge.labelling.pipeline import format_label_record
    from panurge.labelling.run import run_labelling

    record = run_labelling(loaded, deadline)
    if record is None:
        return
    print(record.model_dump_json(indent=1) if as_json else format_label_record(record))
    raise typer.Exit(0 if record.kept_clip_count else 1)


def check_label_job(loaded: LoadedLabelJob, as_json: bool = False) -> None:
    """Validate the job and print its summary."""
    from panurge.labelling.pipeline import LabellingPipeline

    summary_text = LabellingPipeline(loaded).format_summary()
    print(json.dumps({"job": loaded.job.model_dump(), "trials": 0}, indent=1) if as_json else summary_text)
