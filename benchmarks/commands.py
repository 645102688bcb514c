"""Runs commands as a user would, and parses the arguments that several benchmarks share."""

import argparse
import subprocess
import sys
from pathlib import Path

JOBS_DIRECTORY = Path(__file__).parents[1] / "jobs"


def capture_module_output(module: str, *arguments: object) -> str:
    """Run `python -m module` with `arguments`, and return its standard output."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def capture_panurge_output(*arguments: object) -> str:
    return capture_module_output("panurge", *arguments)


def print_panurge_output(*arguments: object) -> None:
    print(capture_panurge_output(*arguments), flush=True)


def resolve_path(text: str) -> Path:
    return Path(text).resolve()


def make_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `CORPUS OUT [KEY=VALUE...]` to `parser`, as `corpus`, `output_directory` and `overrides`."""
    parser.add_argument("corpus", metavar="CORPUS")
    parser.add_argument("output_directory", metavar="OUT", type=resolve_path)
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="overrides of the job's keys")


def parse_job_arguments(description: str | None) -> argparse.Namespace:
    parser = make_parser(description)
    add_job_arguments(parser)
    return parser.parse_args()
