"""`panurge submit`, `status`, `logs` and `stop`, and the hidden `drive` command that the cluster runs."""

import sys
from typing import Annotated

import typer

from panurge.cli.check import load_job_of_any_kind, print_check_result
from panurge.cli.label import check_label_job, run_label_job
from panurge.cli.options import (
    AddressOption,
    JobNameArgument,
    JobPathArgument,
    JsonOption,
    OverridesArgument,
    ReplaceOption,
    UntilOption,
    parse_until_option,
    reject_replace_for_labelling,
)
from panurge.cli.run import print_report_and_exit


def run_submit_command(
    job_path: JobPathArgument,
    overrides: OverridesArgument = None,
    address: AddressOption = None,
    until: UntilOption = None,
    replace: ReplaceOption = False,
) -> None:
    """Submit a job to a Ray cluster.

    Uploads the inputs that exist only on this machine, and returns at once. Submitting the job again resumes it.

    \b
    Example:
      panurge submit job.yaml --address http://head:8265
    """
    reject_replace_for_labelling(job_path, replace)
    deadline = parse_until_option(until)
    loaded = load_job_of_any_kind(job_path, overrides or [], on_cluster=True)
    # Imported after loading, so that an error in the job file is reported before Ray is imported.
    from panurge.cluster.jobs_api import JobsApi
    from panurge.runner.submission import submit_job

    print(submit_job(loaded, JobsApi(address), deadline, replace=replace))
    name = loaded.job.name
    deadline_text = f", until {deadline:%Y-%m-%d %H:%M}" if deadline else ""
    address_option = f" --address {address}" if address else ""
    print(
        f"Submitted {name}{deadline_text}. The cluster now checks it on every node. "
        f"Follow its progress with `panurge logs -f {name}{address_option}`.",
        file=sys.stderr,
    )


def run_status_command(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Show this job's trials.")] = None,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the state of submitted jobs, or of one job's trials.

    For a job that is waiting, shows what it waits for.

    \b
    Example:
      panurge status my-job
    """
    from pydantic_core import to_json

    from panurge.cluster.jobs_api import JobsApi
    from panurge.runner.status import format_job_statuses, read_job_statuses

    jobs = read_job_statuses(JobsApi(address), name)
    print(to_json(jobs, indent=1).decode() if as_json else format_job_statuses(jobs, with_trials=bool(name)))


def run_logs_command(
    name: JobNameArgument,
    address: AddressOption = None,
    should_follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Stream the log until the job ends, and exit with its status.")
    ] = False,
) -> None:
    """Print the log of a submitted job.

    Selects the active submission, or else the latest. Ctrl-C leaves the job running.

    \b
    Example:
      panurge logs -f my-job
    """
    from panurge.cluster.jobs_api import JobsApi

    api = JobsApi(address)
    submission = max(reversed(api.list_submissions(name)), key=lambda candidate: candidate.is_active)
    if should_follow:
        raise typer.Exit(api.follow_logs(submission).command_exit_status)
    print(api.read_logs(submission), end="")


def run_stop_command(name: JobNameArgument, address: AddressOption = None) -> None:
    """Stop a submitted job after a checkpoint.

    Waits until the job has released its GPUs. Submitting it again resumes it.

    \b
    Example:
      panurge stop my-job
    """
    from panurge.cluster.jobs_api import JobsApi

    api = JobsApi(address)
    active_submissions = [submission for submission in api.list_submissions(name) if submission.is_active]
    for submission in active_submissions:
        api.stop(submission)
    for submission in active_submissions:
        api.wait_until_ended(submission)
    print(f"Stopped {name}. Submitting it again resumes it." if active_submissions else f"{name} is not running.")


def run_drive_command(submitter_version: str, storage: str, digest: str) -> None:
    """Run the submission that is stored under `digest`. This is the Ray job's entry point on the head node."""
    from panurge.config.label_loading import LoadedLabelJob
    from panurge.runner.submission import receive_request, record_deadline_reached

    request = receive_request(submitter_version, storage, digest)
    if isinstance(request.job, LoadedLabelJob):
        if request.check_only:
            check_label_job(request.job)
        else:
            run_label_job(request.job, request.until)  # exits unless the deadline stopped it
            record_deadline_reached(request)
        return
    from panurge.runner.run import open_checked_job, run_job

    if request.check_only:
        checked_job = open_checked_job(request.job, request.staged_inputs, request.driver_id, request.replace)
        with checked_job as (plan, cluster, _):
            print_check_result(plan, cluster, as_json=False, with_estimate=request.estimate)
    else:
        report = run_job(request.job, request.until, request.staged_inputs, request.driver_id, request.replace)
        print_report_and_exit(report, request.until)
