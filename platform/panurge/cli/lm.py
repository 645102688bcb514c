"""`panurge lm setup`, `panurge lm build` and `panurge lm tune`."""

from pathlib import Path
from typing import Annotated

import typer

import panurge_models
from panurge.cli.options import (
    ColumnsOption,
    DeviceOption,
    FirstOption,
    LayoutOption,
    LmOption,
    ModelArgument,
    NewDirectoryArgument,
    TrustRemoteCodeOption,
    parse_column_options,
    parse_language_option,
)
from panurge.cli.verbosity import VerboseCommand, declare_verbose_option
from panurge_models.errors import InputError

app = typer.Typer(
    callback=declare_verbose_option,
    help="Build and tune n-gram language models for Sténo.\n\n\b\nExample:\n  panurge lm build my-lm /data/mls",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("setup", cls=VerboseCommand)
def run_setup_command(
    decoder_only: Annotated[
        bool,
        typer.Option("--decoder-only", help="Install only the decoder, which can use a model but not build one."),
    ] = False,
) -> None:
    """Install KenLM into this Python environment.

    Compiles the decoder, lmplz and build_binary, unless they are already installed.

    \b
    Example:
      panurge lm setup
    """
    from panurge.lm.kenlm_install import install_decoder, install_programs
    from panurge.lm.kenlm_tools import INSTALL_DIRECTORY, PROGRAM_NAMES, find_program
    from panurge.reports.console import progress
    from panurge_models.steno.lm_files import is_decoder_installed

    if not is_decoder_installed():
        progress.print("Building KenLM's decoder. This takes a minute or two.")
        install_decoder()
    if decoder_only:
        return
    if not all(map(find_program, PROGRAM_NAMES)):
        progress.print(f"Building KenLM's programs in {INSTALL_DIRECTORY}. This takes a few minutes.")
        install_programs()
    for name in PROGRAM_NAMES:
        print(find_program(name))


@app.command("build", cls=VerboseCommand)
def run_build_command(
    directory: NewDirectoryArgument,
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="SOURCE", help="Text files, directories of text files, or corpora."),
    ] = None,
    job_path: Annotated[
        Path | None,
        typer.Option("--job", metavar="JOB", help="Add this job's training transcripts; hold out its dev and test."),
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the job. Repeatable.")
    ] = None,
    held_out: Annotated[
        list[str] | None,
        typer.Option("--held-out", metavar="CORPUS", help="Hold out this corpus' dev and test splits. Repeatable."),
    ] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Drop the 3-grams and 4-grams that occur once.")] = False,
    memory_gibibytes: Annotated[
        float, typer.Option("--memory", metavar="GIB", min=0.25, max=4096, help="The size of KenLM's sort buffer.")
    ] = 1,
    language: Annotated[
        str | None,
        typer.Option(
            "--language", metavar="CODE", help="The language of the text. Default: the job's, or the layout's."
        ),
    ] = None,
    layout: LayoutOption = None,
) -> None:
    """Build a 4-gram language model from text.

    Sentences that overlap a dev or test transcript are removed first. The model is an 8-bit KenLM trie.

    \b
    Example:
      panurge lm build my-lm wikipedia/ --held-out /data/fleurs
    """
    from panurge.lm.build_inputs import build_lm

    if overrides and not job_path:
        raise InputError("--set overrides a key of a job, and there is no --job.")
    statistics = build_lm(
        directory,
        sources or [],
        held_out=held_out or [],
        job=job_path,
        overrides=overrides or [],
        memory_gibibytes=memory_gibibytes,
        prune=prune,
        language=parse_language_option(language),
        layout=layout,
    )
    print(
        f"Built {directory} from {statistics.sentence_count:,} sentences: "
        f"{statistics.word_count:,} words, {statistics.vocabulary_size:,} distinct. "
        f"Sentences removed for overlapping dev or test: {statistics.removed_sentence_count:,}."
    )


@app.command("tune", cls=VerboseCommand)
def run_tune_command(
    model: ModelArgument,
    corpus_uris: Annotated[
        list[str],
        typer.Argument(metavar="CORPUS", help="The corpora whose dev splits are scored.", show_default=False),
    ],
    lm_directory: LmOption = None,
    llm: Annotated[
        str | None,
        typer.Option("--llm", metavar="NAME", help="Also tune rescoring with this causal LLM: a directory or Hub id."),
    ] = None,
    n_best: Annotated[
        int | None,
        typer.Option(
            "--n-best", metavar="N", min=2, max=1000, help="The number of hypotheses to rescore. Default: 16."
        ),
    ] = None,
    language: Annotated[
        str | None,
        typer.Option(
            "--language", metavar="CODE", help="The language of the speech. Default: the layout's, or the model's."
        ),
    ] = None,
    first: FirstOption = None,
    columns: ColumnsOption = None,
    layout: LayoutOption = None,
    device: DeviceOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
) -> None:
    """Tune a language model's decoding weights on dev sets.

    Writes the weights with the lowest mean WER to the language model's lm_config.json.

    \b
    Example:
      panurge lm tune my-model /data/fleurs --lm my-lm
    """
    pulled_model = panurge_models.load(model, device=device, trust_remote_code=trust_remote_code, lm=lm_directory)
    # Imported after loading, so that a wrong MODEL is reported before Ray is imported.
    from panurge.lm.tune_run import tune_lm

    report = tune_lm(
        pulled_model,
        corpus_uris,
        first=first,
        column_names=parse_column_options(columns),
        llm=llm,
        n_best=n_best,
        language=parse_language_option(language),
        layout=layout,
    )
    print(report)
