"""`panurge check`."""

import json
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from panurge.cli.label import check_label_job
from panurge.cli.options import (
    JobPathArgument,
    JsonOption,
    OverridesArgument,
    ReplaceOption,
    reject_replace_for_labelling,
)
from panurge_models.errors import InputError

if TYPE_CHECKING:
    from panurge.cluster.connection import Cluster
    from panurge.config.label_loading import LoadedLabelJob
    from panurge.config.loading import LoadedJob
    from panurge.runner.preflight import JobPlan

logger = logging.getLogger(__name__)


def run_check_command(
    job_path: JobPathArgument,
    overrides: OverridesArgument = None,
    as_json: JsonOption = False,
    address: Annotated[
        str | None,
        typer.Option("--address", metavar="URL", help="Run the check on the cluster with this Ray dashboard."),
    ] = None,
    with_estimate: Annotated[
        bool, typer.Option("--estimate/--no-estimate", help="Time a few updates to estimate the hours and the cost.")
    ] = True,
    replace: ReplaceOption = False,
) -> None:
    """Validate a job and list its trials, without training.

    Checks the keys, the corpora, the models and the store, and estimates the training time.

    \b
    Example:
      panurge check job.yaml train.max_updates=1000
    """
    from panurge.config.label_loading import LoadedLabelJob
    from panurge.config.loading import is_cluster_configured

    reject_replace_for_labelling(job_path, replace)
    if address and as_json:
        raise InputError("--json cannot be combined with --address, which prints the cluster's log.")
    loaded = load_job_of_any_kind(job_path, overrides or [], on_cluster=bool(address) or is_cluster_configured())
    if address:
        from panurge.cluster.jobs_api import JobsApi
        from panurge.runner.submission import submit_job

        api = JobsApi(address)
        submission_id = submit_job(loaded, api, None, check_only=True, estimate=with_estimate, replace=replace)
        submission = api.list_submissions(submission_id)[0]
        raise typer.Exit(api.follow_logs(submission).command_exit_status)
    if isinstance(loaded, LoadedLabelJob):
        check_label_job(loaded, as_json)
        return
    from panurge.runner.run import open_checked_job

    with open_checked_job(loaded, replace=replace) as (plan, cluster, _):
        print_check_result(plan, cluster, as_json, with_estimate)


def load_job_of_any_kind(job_path: Path, overrides: list[str], on_cluster: bool) -> LoadedJob | LoadedLabelJob:
    """Load a training job or a labelling job."""
    from panurge.artifacts.selection import read_initial_model_settings
    from panurge.config.label_loading import is_label_job, load_label_job
    from panurge.config.loading import load_job

    if is_label_job(job_path):
        return load_label_job(job_path, overrides, on_cluster)
    return load_job(job_path, overrides, on_cluster).resolve(read_initial_model_settings)


def print_check_result(plan: JobPlan, cluster: Cluster, as_json: bool, with_estimate: bool) -> None:
    """Print the summary of `plan`, the network check of a real cluster, and optionally a cost estimate."""
    from panurge.reports.console import progress
    from panurge.runner.cost_estimate import EstimateUnavailableError, estimate_cost
    from panurge.runner.plan_summary import build_plan_json, format_plan_summary

    if not as_json:
        print(format_plan_summary(plan), flush=True)
    if not cluster.is_embedded:
        _run_network_check(plan, sys.stderr if as_json else sys.stdout)
    cost = None
    if with_estimate:
        try:
            cost = estimate_cost(plan, cluster)
        except EstimateUnavailableError as error:
            logger.debug("The cost estimate failed.", exc_info=True)
            progress.print(f"There is no estimate, since {error}.")
    if as_json:
        fields = build_plan_json(plan) | {"estimate": cost.model_dump() if cost else None}
        print(json.dumps(fields, indent=1))
    elif cost:
        print(cost)


def _run_network_check(plan: JobPlan, output: TextIO) -> None:
    from panurge.cluster.network_check import check_network

    for report in check_network(plan.machines):
        # Single-worker trials exchange nothing between nodes, so a failure does not affect them.
        if report.has_failed and plan.placement.settings.max_workers > 1:
            raise InputError(report.text)
        print(report.text, file=output, flush=True)
