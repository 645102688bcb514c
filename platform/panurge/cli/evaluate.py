"""`panurge evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import typer

import panurge_models
from panurge.cli.options import (
    BeamSizeOption,
    ColumnsOption,
    CorpusArgument,
    DeviceOption,
    FirstOption,
    JsonOption,
    LayoutOption,
    LmOption,
    NoLmOption,
    TrustRemoteCodeOption,
    parse_column_options,
    parse_language_option,
    parse_lm_options,
)
from panurge_models.errors import InputError


def run_evaluate_command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="The directory or Hub id of a pulled model or a Whisper.", show_default=False
        ),
    ],
    corpus_uri: CorpusArgument,
    split: Annotated[Literal["train", "dev", "test"], typer.Option("--split", help="The split to score.")] = "test",
    as_json: JsonOption = False,
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Write SPLIT.hyp, .ref, .ids and .json to DIR.")
    ] = None,
    segmentation: Annotated[
        Literal["utterance", "sentence_like"] | None,
        typer.Option("--segmentation", help="The segments to score. Default: those that the model was trained on."),
    ] = None,
    shuffle_audio: Annotated[
        bool, typer.Option("--shuffle-audio", help="As a control, pair each reference with another utterance's audio.")
    ] = False,
    first: FirstOption = None,
    columns: ColumnsOption = None,
    layout: LayoutOption = None,
    task: Annotated[
        Literal["transcribe", "translate"] | None,
        typer.Option("--task", help="Whisper's task. It translates only into English."),
    ] = None,
    language: Annotated[
        str | None,
        typer.Option(
            "--language",
            metavar="CODE",
            help="The language of the speech, such as fr. It selects the text normalisation and Whisper's prompt.",
        ),
    ] = None,
    translation_model: Annotated[
        str | None,
        typer.Option("--then", metavar="MODEL", help="Translate the transcripts with this text translation model."),
    ] = None,
    source_language: Annotated[
        str | None,
        typer.Option("--source-language", metavar="CODE", help="The source language, as the --then model names it."),
    ] = None,
    target_language: Annotated[
        str | None,
        typer.Option("--target-language", metavar="CODE", help="The target language, as the --then model names it."),
    ] = None,
    lm_directory: LmOption = None,
    no_lm: NoLmOption = False,
    beam_size: BeamSizeOption = None,
    device: DeviceOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
) -> None:
    """Score a pulled model, Whisper or a cascade on a corpus.

    The metrics and their signatures are the same as for trials, so `panurge compare` accepts the output of --out.

    \b
    Examples:
      panurge evaluate my-model /data/fleurs --split dev
      panurge evaluate openai/whisper-small /data/fleurs --task transcribe
    """
    from panurge.evaluation.baselines import Cascade, System, Whisper, is_whisper, resolve_model_directory
    from panurge.evaluation.evaluate import evaluate_system

    if not translation_model:
        language_options = {"--source-language": source_language, "--target-language": target_language}
        _reject_unused_options(language_options, "there is no --then")
    speech_language = parse_language_option(language)

    system: System
    model_directory = resolve_model_directory(model)
    if is_whisper(model_directory):
        _reject_unused_options({"--lm": lm_directory, "--no-lm": no_lm}, "Whisper takes no language model")
        if not task and not translation_model:
            raise InputError("Whisper needs --task translate, --task transcribe or --then.")
        system = Whisper(model_directory, task or "transcribe", language, device)
    else:
        lm = parse_lm_options(lm_directory, no_lm)
        system = panurge_models.load(model, device=device, trust_remote_code=trust_remote_code, lm=lm)
        if task != system.purpose.command:
            _reject_unused_options({"--task": task}, f"{model} is not a Whisper")
        if translation_model or system.purpose.command == "translate":
            _reject_unused_options({"--language": language}, f"{model} is not a Whisper, and no error rate is computed")
    if translation_model:
        system = Cascade(system, resolve_model_directory(translation_model), source_language, target_language, device)

    evaluation = evaluate_system(
        system,
        corpus_uri,
        split,
        segmentation=segmentation,
        beam_size=beam_size,
        shuffle_audio=shuffle_audio,
        first=first,
        columns=parse_column_options(columns),
        speech_language=speech_language,
        layout=layout,
    )
    print(evaluation.model_dump_json(indent=1) if as_json else evaluation.format_summary())
    if output_directory:
        evaluation.write(output_directory)


def _reject_unused_options(values_by_option: Mapping[str, object], reason: str) -> None:
    """Raise InputError if any of the options was given."""
    for option, value in values_by_option.items():
        if value:
            raise InputError(f"{option} has no effect, since {reason}. Remove it.")
