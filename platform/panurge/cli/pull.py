"""`panurge pull`."""

from typing import Annotated

import typer

from panurge.cli.options import JobNameArgument, NewDirectoryArgument, StorageOption


def run_pull_command(
    name: JobNameArgument,
    directory: NewDirectoryArgument,
    storage: StorageOption = None,
    trial_id: Annotated[
        str | None, typer.Option("--trial", metavar="ID", help="Pull this trial instead of the best.")
    ] = None,
    conditions: Annotated[
        list[str] | None,
        typer.Option("--where", metavar="KEY=VALUE", help="Consider only configurations with this value. Repeatable."),
    ] = None,
    standalone: Annotated[
        bool, typer.Option("--standalone", help="Bundle the pretrained weights, for offline use.")
    ] = False,
    as_ensemble: Annotated[
        bool, typer.Option("--ensemble", help="Pull all seeds of the configuration, as an ensemble.")
    ] = False,
) -> None:
    """Download a job's best model to a directory.

    Selects the configuration with the best mean dev score, and then its seed with the best dev score.

    \b
    Example:
      panurge pull my-job my-model --standalone
    """
    from panurge.artifacts.export import export_ensemble, export_model
    from panurge.artifacts.selection import select_trial
    from panurge.reports.formatting import format_model_updates, strip_control_characters
    from panurge.reports.terminal import explain_best_trial
    from panurge.results.verdict import add_verdict
    from panurge.storage import open_store

    store = open_store(storage)
    selection = select_trial(store, name, trial_id, conditions or [])
    label = strip_control_characters(selection.configuration.label)
    if as_ensemble:
        members = export_ensemble(store, selection, directory, standalone)
        seeds = ", ".join(str(member.seed) for member in members)
        print(f"Pulled the seeds {seeds} of {label} to {directory}, as one ensemble. `panurge evaluate` scores it.")
        return

    export_model(store, selection, directory, standalone)
    trial = selection.trial
    checkpoint = format_model_updates(trial.model_update, trial.averaged_updates)
    print(f"Pulled {trial.id} (seed {trial.seed}, {trial.status}, {checkpoint}) of {label} to {directory}")
    if not selection.report:
        return
    if conditions:
        print(f"Among those with {' and '.join(conditions)}: {explain_best_trial(selection.report)}")
    else:
        print(explain_best_trial(selection.report))
        print(strip_control_characters(add_verdict(store, selection.report).verdict))
