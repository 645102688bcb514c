"""Helpers for tests of the command line."""

import io
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from panurge.cli.main import main


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def run_cli(*arguments):
    """Run `panurge` in this process, and capture only what it prints during the call."""
    stdout = io.TextIOWrapper(io.BytesIO(), write_through=True)
    stderr = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.setattr(sys, "argv", ["panurge", *map(str, arguments)])
        patch.setattr(signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as exit_info:
            main()
    return CliResult(exit_info.value.code or 0, stdout.buffer.getvalue().decode(), stderr.getvalue())


def list_imported_modules(process):
    """Return the modules that a finished `process` imported. It must have run with PYTHONPROFILEIMPORTTIME=1."""
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
