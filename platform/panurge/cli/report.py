"""`panurge report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from panurge.cli.options import JobNameArgument, JsonOption, MetricOption, ScoredSetOption, StorageOption
from panurge_models.errors import InputError

_STDOUT = Path("-")


def run_report_command(
    name: JobNameArgument,
    storage: StorageOption = None,
    as_json: JsonOption = False,
    html_path: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Write the full report as one HTML page.")
    ] = None,
    csv_path: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Write a CSV file with one row for each trial.")
    ] = None,
    markdown_path: Annotated[
        Path | None, typer.Option("--markdown", metavar="FILE", help="Write the verdict and the tables as Markdown.")
    ] = None,
    latex_path: Annotated[
        Path | None, typer.Option("--latex", metavar="FILE", help="Write the ranking as a LaTeX table.")
    ] = None,
    tensorboard_directory: Annotated[
        Path | None, typer.Option("--tensorboard", metavar="DIR", help="Write the curves as TensorBoard event files.")
    ] = None,
    split: ScoredSetOption = None,
    metric: MetricOption = None,
) -> None:
    """Rank a job's configurations and test their differences.

    Configurations are ranked by their mean dev score over seeds. A FILE of - means standard output.

    \b
    Example:
      panurge report my-job --html report.html
    """
    from panurge.reports import exports, terminal
    from panurge.results.records import read_job
    from panurge.results.verdict import make_report_with_verdict
    from panurge.storage import open_store

    json_path = _STDOUT if as_json else None
    output_paths = [path for path in (html_path, csv_path, markdown_path, latex_path, json_path) if path]
    _check_output_paths(output_paths, tensorboard_directory)
    store = open_store(storage)
    job = read_job(store, name)
    report = make_report_with_verdict(store, job, split, metric)

    if html_path:
        from panurge.reports.html import render_html

        _write_output(html_path, render_html(store, report).encode())
    if csv_path:
        # Excel reads a file as UTF-8 only if it starts with a byte order mark.
        encoding = "utf-8" if csv_path == _STDOUT else "utf-8-sig"
        _write_output(csv_path, exports.render_csv(report).encode(encoding))
    if markdown_path:
        _write_output(markdown_path, exports.render_markdown(report).encode())
    if latex_path:
        _write_output(latex_path, exports.render_latex(report).encode())
    if tensorboard_directory:
        from panurge.reports.tensorboard import generate_event_files

        for relative_path, data in generate_event_files(store, job):
            _write_output(tensorboard_directory / relative_path, data)

    if as_json:
        print(report.model_dump_json(indent=1))
    elif _STDOUT not in output_paths:
        print(terminal.render_text(report))


def _check_output_paths(file_paths: list[Path], directory: Path | None) -> None:
    if len({path.resolve() for path in file_paths}) < len(file_paths):
        raise InputError("Two report formats have the same output. Give each its own file.")
    # In `--html --json`, the parser takes the second option for the value of the first.
    for path in (*file_paths, directory):
        if path and path.name.startswith("--"):
            raise InputError(f"A file name is missing before {path}.")


def _write_output(path: Path, data: bytes) -> None:
    from panurge.storage.local import write_atomically

    if path == _STDOUT:
        sys.stdout.buffer.write(data)
        return
    try:
        # An atomic write would replace a device, a pipe or a symlink with a regular file.
        is_special_file = path.exists() and not path.is_file()
        with path.open("wb") if is_special_file else write_atomically(path.resolve()) as file:
            file.write(data)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error
