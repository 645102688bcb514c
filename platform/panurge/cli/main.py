"""The `panurge` entry point: the table of commands, and the exit status of each kind of error."""

import logging
import signal
import sys
from collections.abc import Callable

import typer

from panurge.cli import (
    check,
    cleanup,
    compare,
    corpus,
    demo,
    evaluate,
    label,
    lm,
    ls,
    pull,
    report,
    run,
    schema,
    submit,
    transcribe,
)
from panurge.cli.verbosity import VerboseCommand, declare_verbose_option
from panurge.data.executors import TaskError
from panurge.lm.kenlm_tools import ProgramError
from panurge.storage.base import StoreError
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

# A command's docstring is its help. In it, `\b` stops Typer from rewrapping the paragraph that follows.
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo_command,
    "check": check.run_check_command,
    "corpus": corpus.run_corpus_command,
    "run": run.run_job_command,
    "submit": submit.run_submit_command,
    "status": submit.run_status_command,
    "logs": submit.run_logs_command,
    "stop": submit.run_stop_command,
    "ls": ls.run_ls_command,
    "report": report.run_report_command,
    "compare": compare.run_compare_command,
    "pull": pull.run_pull_command,
    "rm": cleanup.run_rm_command,
    "gc": cleanup.run_gc_command,
    "transcribe": transcribe.make_decoding_command("transcribe"),
    "translate": transcribe.make_decoding_command("translate"),
    "evaluate": evaluate.run_evaluate_command,
    "label": label.run_label_command,
    "schema": schema.run_schema_command,
}

app = typer.Typer(
    callback=declare_verbose_option,
    help="Train and compare speech models on Ray clusters.",
    epilog="Run `panurge COMMAND --help` for a command's options and an example.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, function in _COMMANDS.items():
    app.command(name, cls=VerboseCommand)(function)
app.command("drive", cls=VerboseCommand, hidden=True)(submit.run_drive_command)
app.add_typer(lm.app, name="lm")


def main() -> None:
    """Run the command line. The exit status is 2 for invalid input, and 1 for any other failure."""
    # Raise KeyboardInterrupt on SIGTERM too, so that the same cleanup runs as on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    try:
        app(prog_name="panurge")
    except (InputError, StoreError, ProgramError, TaskError) as error:
        logger.debug("The command failed.", exc_info=True)
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except RuntimeError as error:
        # Compared by name, because most commands never import torch.
        if type(error).__name__ != "OutOfMemoryError":
            raise
        logger.debug("The command ran out of GPU memory.", exc_info=True)
        print("The GPU ran out of memory. Try --device cpu, or a smaller --beam-size.", file=sys.stderr)
        sys.exit(1)
