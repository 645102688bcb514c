"""Kaldi's and ESPnet's data directories: wav.scp and text, and optionally segments and utt2spk."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from panurge.data.accounting import mark_blind_test, mark_unread
from panurge.data.parsing.kaldi_pipes import AudioSource, parse_conversion_command
from panurge.data.parsing.moses import detokenize_texts
from panurge.data.parsing.text import clean_text, compute_duration, parse_seconds, read_numbered_lines, split_key
from panurge.data.splits import assign_splits, find_split_in_name, list_split_directories
from panurge.data.types import UNSPLIT, Corpus, Problem, Utterance, get_problem_split
from panurge.storage.filesystem import Directory
from panurge_models.errors import InputError

_TRAIN_DEV_NAME = re.compile(r"train_dev(\..+)?")
_LANGUAGE_PAIR_SUFFIX = re.compile(r"\.(\w+)-(\w+)$")
_SAMPLE_RECORDING_COUNT = 20


class _Entry(NamedTuple):
    line_number: int
    value: str


class _Segment(NamedTuple):
    recording_id: str
    offset_seconds: float | None = None
    duration_seconds: float | None = None
    channel: int | None = None


def _is_data_directory(directory: Directory) -> bool:
    return "wav.scp" in directory.file_names


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return _is_data_directory(directory) or bool(list_split_directories(directory, _is_data_directory))


def read_splits(directory: Directory, corpus: Corpus) -> None:
    if _is_data_directory(directory):
        _read_data_directory(directory, UNSPLIT, corpus)
        return
    names = list_split_directories(directory, _is_data_directory)
    names_by_split = _select_train_dev(directory, names, corpus)
    remaining_names = [name for name in names if find_split_in_name(name) not in names_by_split]
    for split, name in (*names_by_split.items(), *assign_splits(remaining_names, directory, corpus)):
        data_directory = directory / name
        transcript_name, _ = _find_text_names(data_directory)
        if split == "test" and transcript_name not in data_directory.file_names:
            mark_blind_test(corpus, data_directory.uri)
        else:
            _read_data_directory(data_directory, split, corpus)


def _select_train_dev(directory: Directory, names: list[str], corpus: Corpus) -> dict[str, str]:
    """Return the train and dev directories if `train_dev` is the dev split, and otherwise nothing.

    Recipes cut `train` into `train_nodev` and `train_dev`. Others give that name to the union of train and dev.
    """
    matches = [
        match
        for name in directory.subdirectory_names
        if (match := _TRAIN_DEV_NAME.fullmatch(name)) and _is_data_directory(directory / name)
    ]
    if len(matches) != 1 or "dev" in map(find_split_in_name, names):
        return {}
    dev_name = matches[0].string
    suffix = matches[0][1] or ""
    train_name = next((name for name in (f"train_nodev{suffix}", f"train{suffix}") if name in names), None)
    if not train_name:
        return {}
    if not _read_utterance_ids(directory / train_name).isdisjoint(_read_utterance_ids(directory / dev_name)):
        reason = f"it shares utterance ids with {train_name}, so it is no dev split"
        mark_unread(corpus, directory.get_file_uri(dev_name), reason)
        return {}
    return {"train": train_name, "dev": dev_name}


def _get_listing_name(directory: Directory) -> str:
    """Return the name of the file that has a line for each utterance."""
    return "segments" if "segments" in directory.file_names else "wav.scp"


def _read_utterance_ids(directory: Directory) -> set[str]:
    return set(_read_table(directory, _get_listing_name(directory)))


def _find_text_names(directory: Directory) -> tuple[str, str | None]:
    """Return the files of the transcripts and of the translations, which ESPnet has in directories like train.fr-en."""

    def find_best_case(language: str) -> str | None:
        names = (f"text.{case}.{language}" for case in ("tc", "lc", "lc.rm"))
        return next((name for name in names if name in directory.file_names), None)

    if pair := _LANGUAGE_PAIR_SUFFIX.search(directory.name):
        transcript_name, translation_name = map(find_best_case, pair.groups())
        if transcript_name and translation_name:
            return transcript_name, translation_name
    return "text", None


def _read_table(directory: Directory, name: str) -> dict[str, _Entry]:
    """Read a file of `KEY VALUE` lines. Raise InputError if a key has two different values."""
    uri = directory.get_file_uri(name)
    table: dict[str, _Entry] = {}
    for line_number, line in read_numbered_lines(uri):
        key, value = split_key(line)
        first_entry = table.setdefault(clean_text(key), _Entry(line_number, value))
        if first_entry.value != value:
            raise InputError(f"{uri}:{line_number}: {key[:80]} is also on line {first_entry.line_number}. Keep one.")
    return table


def _read_texts(directory: Directory, name: str) -> dict[str, _Entry]:
    table = _read_table(directory, name)
    language = name.rpartition(".")[2] if "." in name else None
    texts = detokenize_texts([entry.value for entry in table.values()], language)
    return {key: _Entry(entry.line_number, text) for (key, entry), text in zip(table.items(), texts, strict=True)}


def _get_text(table: Mapping[str, _Entry], key: str) -> str:
    return clean_text(table[key].value) if key in table else ""


def _parse_source(value: str) -> AudioSource:
    """Parse a value of wav.scp. Raise ValueError unless it is a file, or a plain conversion of one."""
    if value.endswith("|"):
        return parse_conversion_command(value.removesuffix("|"))
    if re.search(r"\.ark:\d+$", value):
        raise ValueError("its audio is in an ark file, which is not read. List the audio files themselves.")
    return AudioSource(value, None)


def _parse_segment(value: str) -> _Segment:
    """Parse `RECORDING START END [CHANNEL]`. An end of -1 is the end of the recording."""
    parts = value.split()
    if len(parts) not in (3, 4) or not all(map(str.isdecimal, parts[3:])):
        raise ValueError("a segment has an id, a recording, a start and an end.")
    recording_id, start, end, *channels = parts
    offset_seconds = parse_seconds(start, "start")
    duration_seconds = None
    if not re.fullmatch(r"-1([.,]0*)?", end):
        duration_seconds = compute_duration(offset_seconds, parse_seconds(end, "end"))
    return _Segment(clean_text(recording_id), offset_seconds, duration_seconds, int(channels[0]) if channels else None)


def _find_audio_directory(directory: Directory, recordings: Mapping[str, _Entry]) -> Directory:
    paths = []
    for entry in list(recordings.values())[:_SAMPLE_RECORDING_COUNT]:
        # An invalid entry is reported with its utterances.
        with suppress(ValueError):
            paths.append(_parse_source(entry.value).path)
    return directory.find_base_directory(paths)


def _read_data_directory(directory: Directory, split: str, corpus: Corpus) -> None:
    recordings = _read_table(directory, "wav.scp")
    transcript_name, translation_name = _find_text_names(directory)
    transcripts = _read_texts(directory, transcript_name)
    translations = {}
    if translation_name:
        translations = _read_texts(directory, translation_name)
        corpus.declare_languages(transcript_name.rpartition(".")[2], translation_name.rpartition(".")[2])
    speakers = _read_table(directory, "utt2spk") if "utt2spk" in directory.file_names else {}
    listing_name = _get_listing_name(directory)
    has_segments = listing_name == "segments"
    listing = _read_table(directory, listing_name) if has_segments else recordings
    audio_directory = _find_audio_directory(directory, recordings)

    def make_utterance(utterance_id: str, location: str) -> Utterance:
        segment = _parse_segment(listing[utterance_id].value) if has_segments else _Segment(utterance_id)
        if segment.recording_id not in recordings:
            raise ValueError(f"wav.scp has no recording {segment.recording_id[:80]}.")
        source = _parse_source(recordings[segment.recording_id].value)
        speaker = _get_text(speakers, utterance_id)
        return Utterance(
            utterance_id,
            audio_directory.resolve_listed_path(source.path),
            segment.offset_seconds,
            segment.duration_seconds,
            transcript=_get_text(transcripts, utterance_id),
            translation=_get_text(translations, utterance_id),
            # Kaldi gives an utterance of an unknown speaker its own id as the speaker.
            speaker="" if speaker == utterance_id else speaker,
            location=location,
            channel=segment.channel if source.channel is None else source.channel,
        )

    rows = ((entry.line_number, utterance_id) for utterance_id, entry in listing.items())
    corpus.add_rows(split, directory.get_file_uri(listing_name), rows, make_utterance)
    for utterance_id, entry in transcripts.items():
        if utterance_id not in listing:
            location = f"{directory.get_file_uri(transcript_name)}:{entry.line_number}"
            message = f"{listing_name} has no {utterance_id[:80]}."
            corpus.problems.append(Problem(location, message, get_problem_split(split)))
