"""`panurge ls`."""

from typing import Annotated

import typer

from panurge.cli.options import StorageOption


def run_ls_command(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="List this job's trials.")] = None,
    storage: StorageOption = None,
) -> None:
    """List the jobs in a store, or one job's trials.

    A job's list includes the trials of its earlier runs, with their sizes.

    \b
    Example:
      panurge ls my-job --storage s3://bucket/runs
    """
    from panurge.artifacts.listing import format_job_listing, format_trial_listing
    from panurge.storage import open_store

    store = open_store(storage)
    print(format_trial_listing(store, name) if name else format_job_listing(store))
