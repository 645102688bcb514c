"""`panurge compare`."""

from typing import Annotated

import typer

from panurge.cli.options import JsonOption, MetricOption, ScoredSetOption, StorageOption

_SYSTEM_HELP = (
    "A job's best configuration (NAME), another of its configurations (NAME:2, NAME:KEY=VALUE), "
    "a directory from `evaluate --out`, or a file of hypotheses."
)


def run_compare_command(
    a: Annotated[str, typer.Argument(metavar="A", help=_SYSTEM_HELP, show_default=False)],
    b: Annotated[str, typer.Argument(metavar="B", help="The second system, in any form of A.", show_default=False)],
    storage: StorageOption = None,
    storage_b: Annotated[
        str | None, typer.Option("--storage-b", metavar="URI", help="The store of B. Default: the store of A.")
    ] = None,
    split: ScoredSetOption = None,
    metric: MetricOption = None,
    as_json: JsonOption = False,
) -> None:
    """Test whether two systems differ significantly.

    The test accounts for the variance over seeds and for the sampling of the test set.

    \b
    Example:
      panurge compare my-job baseline-job --metric chrf
    """
    from panurge.evaluation.compare import compare_systems
    from panurge.storage import open_store

    store_a = open_store(storage)
    store_b = open_store(storage_b) if storage_b else store_a
    result = compare_systems(a, b, (store_a, store_b), split, metric)
    print(result.model_dump_json(indent=1) if as_json else result.format_text())
