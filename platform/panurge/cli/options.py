"""Arguments and options that several commands share, and their parsers."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer

from panurge.config.deadline import parse_until
from panurge.config.schema.data import Columns, Layout
from panurge_models.errors import InputError
from panurge_models.text.languages import parse_language

JobPathArgument = Annotated[Path, typer.Argument(metavar="JOB", help="A job file, in YAML.", show_default=False)]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Overrides of the job file's keys.")
]
JobNameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The name of a job.", show_default=False)]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="The directory or Hub id of a pulled model.", show_default=False)
]
CorpusArgument = Annotated[
    str,
    typer.Argument(metavar="CORPUS", help="A corpus: a directory, a table or an s3:// prefix.", show_default=False),
]
NewDirectoryArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="The output directory, which must be new or empty.", show_default=False)
]

StorageOption = Annotated[
    str | None,
    typer.Option(
        "--storage", metavar="URI", help="The store: a directory or s3:// prefix. Default: PANURGE_STORAGE, or ./runs."
    ),
]
AddressOption = Annotated[
    str | None,
    typer.Option(
        "--address", metavar="URL", help="The Ray dashboard. Default: PANURGE_ADDRESS, or http://127.0.0.1:8265."
    ),
]
UntilOption = Annotated[
    str | None,
    typer.Option("--until", metavar="TIME", help="Checkpoint and stop at this time: 10:00, 2030-01-31T10:00 or +8h."),
]
ReplaceOption = Annotated[
    bool, typer.Option("--replace", help="Reuse the name of a stored job that trained on another corpus.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ScoredSetOption = Annotated[
    str | None,
    typer.Option("--set", metavar="NAME", help="The set for the significance test. Default: the job's first test set."),
]
MetricOption = Annotated[
    str | None,
    typer.Option(
        "--metric",
        metavar="NAME",
        help="The metric for the significance test, such as chrf or cer. Default: the one that ranks the job.",
    ),
]
BeamSizeOption = Annotated[
    int | None, typer.Option("--beam-size", metavar="N", min=1, help="The beam size. Default: the model's own.")
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device", metavar="NAME", help="The device, such as cpu, cuda:1 or mps. Default: a GPU if there is one."
    ),
]
TrustRemoteCodeOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Has no effect: Panurge never runs code from a model's files.")
]
PrecisionOption = Annotated[
    Literal["fp32", "bf16", "fp16"] | None,
    typer.Option("--precision", help="The inference precision. Default: half precision on a GPU, or else fp32."),
]
LmOption = Annotated[
    Path | None, typer.Option("--lm", metavar="DIR", help="An n-gram language model. Default: the model's own.")
]
NoLmOption = Annotated[bool, typer.Option("--no-lm", help="Decode greedily, without the model's language model.")]
FirstOption = Annotated[
    int | None, typer.Option("--first", metavar="N", min=1, help="Use only the first N utterances of the split.")
]
ColumnsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="FIELD=NAME", help="Read a field from this column, as in transcript=Phrase. Repeatable."
    ),
]
LayoutOption = Annotated[
    Layout | None,
    typer.Option(
        "--layout",
        metavar="NAME",
        help="The layout of each corpus, such as kaldi or jsonl, as in data.layout. Default: detected.",
    ),
]


def parse_column_options(assignments: list[str] | None) -> dict[str, str]:
    """Parse the values of `--column` into a mapping from field to column name."""
    column_names = {}
    for assignment in assignments or ():
        field, _, column_name = assignment.partition("=")
        field = field.strip()
        if field not in Columns.model_fields or not column_name:
            raise InputError(
                f"--column takes FIELD=NAME, not {assignment!r}. FIELD is one of {', '.join(Columns.model_fields)}."
            )
        column_names[field] = column_name
    return column_names


def parse_language_option(tag: str | None) -> str | None:
    if tag is None:
        return None
    language = parse_language(tag)
    if not language:
        raise InputError(f"--language must be an ISO code such as fr, not {tag!r}.")
    return language


def parse_until_option(text: str | None) -> datetime | None:
    return None if text is None else parse_until(text)


def parse_lm_options(lm_directory: Path | None, no_lm: bool) -> Path | bool | None:
    """Combine `--lm` and `--no-lm` into the `lm` argument of `panurge_models.load`."""
    if lm_directory and no_lm:
        raise InputError("Give --lm or --no-lm, not both.")
    return False if no_lm else lm_directory


def reject_replace_for_labelling(job_path: Path, replace: bool) -> None:
    from panurge.config.label_loading import is_label_job

    if replace and is_label_job(job_path):
        raise InputError(f"--replace has no effect on {job_path}, which is a labelling job.")
