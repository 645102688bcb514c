"""`panurge rm` and `panurge gc`."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from panurge.cli.options import StorageOption
from panurge.storage import open_store
from panurge_models.errors import InputError

if TYPE_CHECKING:
    from panurge.artifacts.garbage_collection import DeletionPlan, StoreInventory
    from panurge.storage.base import Store

_DryRunOption = Annotated[bool, typer.Option("--dry-run", "-n", help="List what would be deleted, and delete nothing.")]
_YesOption = Annotated[
    bool, typer.Option("--yes", "-y", help="Do not ask for confirmation. Required without a terminal.")
]


def run_rm_command(
    job_names: Annotated[list[str], typer.Argument(metavar="NAME", help="The names of jobs.", show_default=False)],
    storage: StorageOption = None,
    trial_ids: Annotated[
        list[str] | None, typer.Option("--trial", metavar="ID", help="Delete only this trial's files. Repeatable.")
    ] = None,
    keep_best: Annotated[bool, typer.Option("--losers", help="Keep the weights of the best trial.")] = False,
    delete_scores: Annotated[bool, typer.Option("--scores", help="Also delete the scores and the records.")] = False,
    dry_run: _DryRunOption = False,
    is_confirmed: _YesOption = False,
) -> None:
    """Delete a job's weights from the store.

    Scores are kept by default. Trials that are running, or that another job needs, are always kept.

    \b
    Example:
      panurge rm my-job --losers --dry-run
    """
    from panurge.artifacts.garbage_collection import plan_removal

    _confirm_and_delete(
        open_store(storage),
        lambda inventory: plan_removal(inventory, job_names, trial_ids or [], keep_best, delete_scores),
        dry_run,
        is_confirmed,
    )


def run_gc_command(
    storage: StorageOption = None,
    delete_losers: Annotated[
        bool, typer.Option("--losers", help="Also delete the weights of all trials but each job's best.")
    ] = False,
    dry_run: _DryRunOption = False,
    is_confirmed: _YesOption = False,
) -> None:
    """Delete stored files that are no longer needed.

    These are the optimizer states of finished trials, unused inputs and abandoned uploads.

    \b
    Example:
      panurge gc --storage s3://bucket/runs --dry-run
    """
    _confirm_and_delete(
        open_store(storage), lambda inventory: inventory.plan_garbage_collection(delete_losers), dry_run, is_confirmed
    )


def _confirm_and_delete(
    store: Store, make_plan: Callable[[StoreInventory], DeletionPlan], dry_run: bool, is_confirmed: bool
) -> None:
    """Print the deletion plan that `make_plan` returns, ask for confirmation unless `is_confirmed`, and execute it."""
    from panurge.artifacts.garbage_collection import StoreInventory, execute_deletion_plan
    from panurge.reports.formatting import format_bytes, format_columns, strip_control_characters

    inventory = StoreInventory(store)
    for error in inventory.list_errors():
        print(strip_control_characters(error), file=sys.stderr)
    plan = make_plan(inventory)
    items = plan.items
    if items:
        rows = [
            [item.prefix, item.description, None if item.size_bytes is None else format_bytes(item.size_bytes)]
            for item in items
        ]
        print(format_columns(["prefix", "contents", "size"], rows))
    for trial_id, reason in plan.retention_reasons.items():
        print(f"Spared {trial_id}: {reason}.")

    if items and not dry_run:
        if not is_confirmed:
            if not sys.stdin.isatty():
                raise InputError("Nothing was deleted: standard input is not a terminal, so confirm with --yes.")
            typer.confirm("Delete these?", abort=True, err=True)
            # A job may have started to use some of the items while the prompt waited.
            still_deletable = set(make_plan(StoreInventory(store)).items)
            plan.items = [item for item in items if item in still_deletable]
        items = execute_deletion_plan(store, plan)

    if not items:
        print("Nothing to free.")
        return
    total_size = format_bytes(sum(item.size_bytes or 0 for item in items))
    print(f"Would free {total_size}." if dry_run else f"Freed {total_size}.")
