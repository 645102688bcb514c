"""Finds and runs KenLM's `lmplz` and `build_binary`, which its Python package does not include."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PROGRAM_NAMES = ("lmplz", "build_binary")
INSTALL_DIRECTORY = Path(sys.prefix) / "kenlm"
_OUTPUT_TAIL_LINE_COUNT = 8


class ProgramError(Exception):
    """An external program failed. The message ends with its last lines of output."""


def find_program(name: str) -> str | None:
    """Return the path of the program `name`, from `INSTALL_DIRECTORY` or else from PATH."""
    search_path = os.pathsep.join([str(INSTALL_DIRECTORY / "bin"), os.environ.get("PATH", "")])
    return shutil.which(name, path=search_path)


def run_program(*command: str | Path) -> None:
    """Run `command` with its output captured, and raise ProgramError if it fails."""
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if process.returncode:
        output_tail = "\n".join(process.stdout.strip().splitlines()[-_OUTPUT_TAIL_LINE_COUNT:])
        raise ProgramError(f"{Path(command[0]).name} exited with status {process.returncode}:\n{output_tail}")
