"""`panurge transcribe` and `panurge translate`, which differ only in the kind of model that they accept."""

import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import panurge_models
from panurge.cli.options import (
    BeamSizeOption,
    DeviceOption,
    JsonOption,
    LmOption,
    ModelArgument,
    NoLmOption,
    PrecisionOption,
    TrustRemoteCodeOption,
    parse_lm_options,
)
from panurge_models.errors import InputError
from panurge_models.words import join_words

logger = logging.getLogger(__name__)

_HELP_TEMPLATE = """{verb} audio or video files of any length.

Prints one line for each file. An unreadable file gets an empty line, and its error goes to standard error.

\b
Example:
  panurge {task} my-model talk.mp4 --srt subtitles
"""


def make_decoding_command(task: str) -> Callable[..., None]:
    """Return the command function for `task`, which is "transcribe" or "translate"."""

    def run_decoding_command(
        model: ModelArgument,
        recordings: Annotated[
            list[Path], typer.Argument(metavar="FILE", help="Audio or video files.", show_default=False)
        ],
        srt_directory: Annotated[
            Path | None, typer.Option("--srt", metavar="DIR", help="Write SRT subtitles for each file to DIR.")
        ] = None,
        vtt_directory: Annotated[
            Path | None, typer.Option("--vtt", metavar="DIR", help="Write WebVTT subtitles for each file to DIR.")
        ] = None,
        overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing subtitle files.")] = False,
        as_json: JsonOption = False,
        lm_directory: LmOption = None,
        no_lm: NoLmOption = False,
        beam_size: BeamSizeOption = None,
        block_seconds: Annotated[
            float | None,
            typer.Option(
                "--block-seconds",
                metavar="SECONDS",
                help="Split recordings into blocks of at most this length. Default: that of the training utterances.",
            ),
        ] = None,
        device: DeviceOption = None,
        precision: PrecisionOption = None,
        trust_remote_code: TrustRemoteCodeOption = False,
    ) -> None:
        from panurge.cli.subtitle_paths import plan_subtitle_paths, write_subtitles

        subtitle_paths = plan_subtitle_paths(recordings, {"srt": srt_directory, "vtt": vtt_directory}, overwrite)
        lm = parse_lm_options(lm_directory, no_lm)
        pulled_model = panurge_models.load(model, device=device, trust_remote_code=trust_remote_code, lm=lm)
        results = pulled_model.stream_transcripts(task, recordings, beam_size, block_seconds, precision)
        json_rows = []
        has_failed = False
        for recording, result in zip(recordings, results, strict=True):
            row: dict[str, Any] = {"file": str(recording), "text": join_words(result.words), "words": result.words}
            try:
                if result.error:
                    raise result.error
                write_subtitles(result.words, subtitle_paths[recording])
            except InputError as error:
                logger.debug("Failed to %s %s.", task, recording, exc_info=True)
                print(error, file=sys.stderr)
                row["error"] = str(error)
                has_failed = True
            if as_json:
                json_rows.append(row)
            else:
                print(row["text"], flush=True)
        if as_json:
            print(json.dumps(json_rows, indent=1, ensure_ascii=False))
        raise typer.Exit(2 if has_failed else 0)

    run_decoding_command.__doc__ = _HELP_TEMPLATE.format(verb=task.title(), task=task)
    return run_decoding_command
