"""`panurge corpus`."""

import json
from typing import Annotated, Literal

import typer

from panurge.cli.options import ColumnsOption, CorpusArgument, JsonOption, LayoutOption, parse_column_options


def run_corpus_command(
    corpus_uri: CorpusArgument,
    as_json: JsonOption = False,
    list_rows: Annotated[bool, typer.Option("--list", help="List every utterance, not only a few.")] = False,
    segmentation: Annotated[
        Literal["utterance", "sentence_like"],
        typer.Option("--segmentation", help="Keep the corpus' segments, or join them into sentences."),
    ] = "utterance",
    columns: ColumnsOption = None,
    layout: LayoutOption = None,
) -> None:
    """Inspect a corpus and list its problems.

    Prints the layout, the size of each split, a few utterances, and each problem with its file and line.

    \b
    Example:
      panurge corpus /data/mtedx/fr-en
    """
    from panurge.planning.corpus_summary import format_corpus_summary, summarize_corpus

    fields = summarize_corpus(corpus_uri, segmentation, parse_column_options(columns), list_rows, layout)
    if as_json:
        printed_fields = {key: value for key, value in fields.items() if list_rows or key != "rows"}
        print(json.dumps(printed_fields, indent=1, ensure_ascii=False))
    else:
        print(format_corpus_summary(fields))
    raise typer.Exit(0 if fields["is_sound"] else 2)
