"""`panurge demo`."""

import typer

from panurge.cli.options import StorageOption


def run_demo_command(storage: StorageOption = None) -> None:
    """Run a small sweep on a built-in synthetic corpus.

    Trains the sweep, prints its report, pulls the best model and translates with it.

    \b
    Example:
      panurge demo
    """
    from panurge.runner.demo import run_demo

    report = run_demo(storage)
    raise typer.Exit(0 if report.succeeded else 1)
