"""Lhotse's manifests: cuts or, where there are none, supervisions with their recordings."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from panurge.data.parsing.json_files import detect_document_type, read_entries, scan_first_keys
from panurge.data.parsing.kaldi_pipes import AudioSource, parse_conversion_command
from panurge.data.parsing.text import clean_text, parse_json_object, parse_seconds
from panurge.data.splits import assign_splits
from panurge.data.types import Corpus, Utterance
from panurge.storage.filesystem import Directory

logger = logging.getLogger(__name__)

_MANIFEST_NAME = re.compile(r"(?:^|[-_.])(?P<kind>cuts|supervisions)(?:[-_.].*)?\.json(?P<lines>l?)(?:\.gz)?$")
_SAMPLE_RECORDING_COUNT = 20


class _Supervision(NamedTuple):
    fields: dict[str, Any]
    origin_seconds: float
    """The time in the recording that the supervision's start is relative to."""
    recording: dict[str, Any] | None


@contextmanager
def _convert_schema_errors() -> Iterator[None]:
    """Raise ValueError, a problem of one row, where an entry lacks a key or has a value of the wrong type."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"it has no {error}.") from error
    except (TypeError, IndexError, AttributeError) as error:
        raise ValueError("it does not follow Lhotse's schema.") from error


def _is_lhotse_array(uri: str) -> bool:
    has_keys = not scan_first_keys(uri).isdisjoint(("supervisions", "recording_id"))
    return has_keys and detect_document_type(uri) == "array"


def _find_manifests(directory: Directory) -> list[str]:
    """Return the manifests of one format and kind: JSON Lines over JSON, and cuts over supervisions."""
    candidates = list(filter(None, map(_MANIFEST_NAME.search, directory.file_names)))
    matches = [match for match in candidates if match["lines"]]
    matches = matches or [match for match in candidates if _is_lhotse_array(directory.get_file_uri(match.string))]
    cut_matches = [match for match in matches if match["kind"] == "cuts"]
    return [match.string for match in cut_matches or matches]


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return bool(_find_manifests(directory))


def read_splits(directory: Directory, corpus: Corpus) -> None:
    for split, name in assign_splits(_find_manifests(directory), directory, corpus):
        _read_manifest(directory, name, split, corpus)


def _read_recordings(uri: str) -> dict[str, dict[str, Any]]:
    recordings = {}
    for line_number, line in read_entries(uri):
        try:
            with _convert_schema_errors():
                recording = parse_json_object(line)
                recordings[recording["id"]] = recording
        except ValueError:
            # Its supervisions report that they have no recording.
            logger.debug("Skipped the recording at %s:%d", uri, line_number, exc_info=True)
    return recordings


def _read_supervisions(directory: Directory, name: str) -> Iterator[tuple[int, _Supervision | ValueError]]:
    """Yield each supervision with its line number. An invalid line yields its error, for `add_rows` to record."""
    recordings = {}
    if "supervisions" in name:
        recordings = _read_recordings(directory.get_file_uri(name.replace("supervisions", "recordings")))
    seen_keys = set()
    for line_number, line in read_entries(directory.get_file_uri(name)):
        try:
            with _convert_schema_errors():
                entry = parse_json_object(line)
                if "recording_id" in entry:
                    yield line_number, _Supervision(entry, 0, recordings.get(entry["recording_id"]))
                    continue
                if "tracks" in entry:
                    raise ValueError("it is a mix of cuts, which is not read.")
                for fields in entry.get("supervisions", ()):
                    # Cutting into windows copies a supervision into each window that it touches.
                    key = (fields["id"], fields.get("recording_id"), round(entry["start"] + fields["start"], 2))
                    if key not in seen_keys:
                        seen_keys.add(key)
                        yield line_number, _Supervision(fields, entry["start"], entry.get("recording"))
        except ValueError as error:
            yield line_number, error


def _find_audio_source(supervision: _Supervision) -> AudioSource:
    """Return the file and channel of `supervision`. Raise ValueError if its audio is not a plain file."""
    recording = supervision.recording
    if not recording:
        raise ValueError("it has no recording. Features alone are not read.")
    for transform in recording.get("transforms") or ():
        if transform["name"] != "Resample":
            raise ValueError(f"its recording is changed by {transform['name']}. Give the manifest from before that.")
    channels = supervision.fields.get("channel", 0)
    if not isinstance(channels, list):
        channels = [channels]
    source = next((source for source in recording["sources"] if channels[0] in source["channels"]), None)
    if source is None or source["type"] not in ("file", "command", "url"):
        raise ValueError("its channel is in no file of its recording.")
    if source["type"] == "command":
        return parse_conversion_command(source["source"])
    is_one_of_several = len(channels) == 1 and len(source["channels"]) > 1
    return AudioSource(source["source"], source["channels"].index(channels[0]) if is_one_of_several else None)


def _get_translation(custom: Mapping[str, Any]) -> tuple[str | None, str]:
    """Return the language, if it is given, and the text of the translation in a supervision's `custom` fields."""
    translation = custom.get("translated_text") or ""
    if not isinstance(translation, dict):
        return None, translation
    if len(translation) > 1:
        raise ValueError(f"it has translations in {', '.join(translation)}. Keep one language.")
    return next(iter(translation.items()))


def _read_manifest(directory: Directory, name: str, split: str, corpus: Corpus) -> None:
    audio_directory = directory
    remaining_attempts = _SAMPLE_RECORDING_COUNT

    def make_utterance(supervision: _Supervision | ValueError, location: str) -> Utterance:
        nonlocal audio_directory, remaining_attempts
        if isinstance(supervision, ValueError):
            raise supervision
        with _convert_schema_errors():
            fields = supervision.fields
            source = _find_audio_source(supervision)
            if remaining_attempts and audio_directory is directory:
                audio_directory = directory.find_base_directory([source.path])
                remaining_attempts -= 1
            custom = fields.get("custom") or {}
            target_language, translation = _get_translation(custom)
            corpus.declare_languages(fields.get("language"), target_language)
            # Adding 0.0 turns -0.0 into 0.0.
            start_seconds = round(supervision.origin_seconds + fields["start"], 6) + 0.0
            return Utterance(
                clean_text(str(fields["id"])),
                audio_directory.resolve_listed_path(source.path),
                parse_seconds(start_seconds, "start"),
                parse_seconds(fields["duration"], "duration"),
                transcript=clean_text(custom.get("raw_text") or fields.get("text") or ""),
                translation=clean_text(translation),
                speaker=str(fields.get("speaker") or ""),
                location=location,
                channel=source.channel,
            )

    corpus.add_rows(split, directory.get_file_uri(name), _read_supervisions(directory, name), make_utterance)
