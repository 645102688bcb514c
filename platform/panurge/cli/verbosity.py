"""The `--verbose` option, which is accepted before or after a command's name."""

import logging
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

_LOGGER_NAMES = ("panurge", "panurge_models")
_LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


def _configure_logging(verbose: bool) -> None:
    """If `verbose`, send the DEBUG records of Panurge's loggers to standard error."""
    if not verbose:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(_LOG_FORMAT))
    for name in _LOGGER_NAMES:
        logger = logging.getLogger(name)
        logger.setLevel(logging.DEBUG)
        # Assigned, not appended, because the option may be given twice.
        logger.handlers = [handler]
        # A root handler that a library installs would print every record again.
        logger.propagate = False


_VerboseOption = Annotated[
    bool,
    typer.Option(
        "--verbose",
        callback=_configure_logging,
        expose_value=False,
        is_eager=True,
        help="Print debug logs, and the traceback of an error, on standard error.",
    ),
]


def declare_verbose_option(verbose: _VerboseOption = False) -> None:
    """Declare `--verbose` on a command group, as its Typer callback. The option's own callback does the work."""


class VerboseCommand(TyperCommand):
    """A command that also accepts the `--verbose` option of its group."""

    def get_params(self, ctx: Any) -> list[Any]:
        inherited = [option for option in ctx.find_root().command.params if option.name == "verbose"]
        return [*super().get_params(ctx), *inherited]
