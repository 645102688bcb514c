"""m-TEDx, MuST-C and IWSLT's variants: SOURCE-TARGET/[data/]SPLIT/{wav,txt}, with a YAML list of segments."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from panurge.data.accounting import mark_blind_test
from panurge.data.parsing.text import clean_text, parse_seconds, read_lines
from panurge.data.splits import assign_splits, find_split_in_name
from panurge.data.types import Corpus, Utterance
from panurge.storage.filesystem import MEDIA_EXTENSIONS, Directory, get_basename, get_stem
from panurge_models.errors import InputError

_STANDARD_DIRECTORY_NAMES = {"train": ("train",), "dev": ("valid", "dev"), "test": ("test", "tst-COMMON")}
_LANGUAGE_PAIR = re.compile(r"(?:^|_)([a-z]{2,3})-([a-z]{2,3})$")


class _Segment(NamedTuple):
    fields: dict[str, str]
    transcript: str
    translation: str


def _get_data_directory(directory: Directory) -> Directory:
    return directory / "data" if "data" in directory.subdirectory_names else directory


def _find_listing(directory: Directory) -> str | None:
    """Return the name of the split's YAML file in txt/."""
    names = [name for name in (directory / "txt").file_names if name.endswith(".yaml")]
    return next((name for name in names if name == f"{directory.name}.yaml" or len(names) == 1), None)


def _list_split_directories(directory: Directory) -> list[str]:
    data_directory = _get_data_directory(directory)
    return [
        name
        for name in data_directory.subdirectory_names
        if find_split_in_name(name) and _find_listing(data_directory / name)
    ]


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return bool(_list_split_directories(directory))


def find_pair_directories(directory: Directory) -> list[Directory]:
    return [
        directory / name
        for name in directory.subdirectory_names
        if _LANGUAGE_PAIR.search(name) and can_read(directory / name, {})
    ]


def _detect_language_pair(directory: Directory, names: list[str]) -> tuple[str, str]:
    """Parse the directory's name: `fr-en`, `mtedx_fr-en`, or `que_spa_clean` if a text file ends in `.spa`."""
    data_directory = _get_data_directory(directory)
    suffixes = {file.rpartition(".")[2] for name in names for file in (data_directory / name / "txt").file_names}
    pair_directory = directory.parent if directory.name == "data" else directory
    for name in (Path(pair_directory.uri).resolve().name, pair_directory.name):
        if match := _LANGUAGE_PAIR.search(name):
            return match[1], match[2]
        pairs = [pair for pair in itertools.pairwise(re.split(r"[_.-]", name)) if pair[1] in suffixes]
        if pairs := [pair for pair in pairs if all(re.fullmatch("[a-z]{2,3}", code) for code in pair)]:
            return pairs[-1]
    raise InputError(f"{directory} must be named for its languages, such as fr-en, to tell source from target.")


def read_splits(directory: Directory, corpus: Corpus) -> None:
    data_directory = _get_data_directory(directory)
    names = _list_split_directories(directory)
    languages = _detect_language_pair(directory, names)
    corpus.declare_languages(*languages)
    for split, standard_names in _STANDARD_DIRECTORY_NAMES.items():
        candidates = [name for name in standard_names if name in data_directory.subdirectory_names][:1]
        candidates = candidates or [name for name in names if find_split_in_name(name) == split]
        for _, name in assign_splits(candidates, data_directory, corpus):
            _read_split(data_directory / name, languages, split, corpus)


def _read_split(directory: Directory, languages: tuple[str, str], split: str, corpus: Corpus) -> None:
    stem = get_stem(_find_listing(directory) or f"{directory.name}.yaml")
    listed_languages = [language for language in languages if f"{stem}.{language}" in (directory / "txt").file_names]
    if split == "test" and not listed_languages:
        mark_blind_test(corpus, directory.uri)
        return
    listing_uri = directory.get_file_uri(f"txt/{stem}.yaml")
    entries = _read_listing(listing_uri)
    # IWSLT's corpora may have one language only. With neither file, `_read_texts` names the missing one.
    texts = {language: _read_texts(listing_uri, language, len(entries)) for language in listed_languages or languages}
    transcripts, translations = (texts.get(language, [""] * len(entries)) for language in languages)
    audio_directory = directory / "wav"
    audio_names = set(audio_directory.file_names)
    segment_counts: Counter[str] = Counter()

    def make_utterance(segment: _Segment, location: str) -> Utterance:
        if missing_keys := {"wav", "offset", "duration"} - segment.fields.keys():
            raise ValueError(f"it has no {min(missing_keys)}.")
        offset_seconds = parse_seconds(segment.fields["offset"], "offset")
        duration_seconds = parse_seconds(segment.fields["duration"], "duration")
        name = segment.fields["wav"]
        if not name.lower().endswith(MEDIA_EXTENSIONS) and name not in audio_names:
            name += ".wav"
        talk = get_stem(name)
        # m-TEDx lists its .flac files as .wav.
        audio = audio_directory.resolve_listed_path(f"{talk}.flac" if f"{talk}.flac" in audio_names else name)
        utterance_id = f"{talk}_{segment_counts[name]}"
        segment_counts[name] += 1
        return Utterance(
            utterance_id,
            audio,
            offset_seconds,
            duration_seconds,
            transcript=segment.transcript,
            translation=segment.translation,
            speaker=segment.fields.get("speaker_id", ""),
            location=location,
        )

    rows = (
        (line_number, _Segment(fields, transcript, translation))
        for (line_number, fields), transcript, translation in zip(entries, transcripts, translations, strict=True)
    )
    corpus.add_rows(split, listing_uri, rows, make_utterance)


def _read_listing(uri: str) -> list[tuple[int, dict[str, str]]]:
    """Return each entry's line number and its scalar values as text, since an id may look like a number."""
    try:
        # PyYAML's C parser, since MuST-C lists a quarter of a million segments.
        root = yaml.compose("\n".join(read_lines(uri)), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(f"{uri}:{mark.line + 1 if mark else 1}: this is not valid YAML.") from error
    if not isinstance(root, yaml.SequenceNode) or not all(isinstance(node, yaml.MappingNode) for node in root.value):
        raise InputError(f"{uri}:1: this must be a list of segments, each with wav, offset and duration.")
    entries = []
    for node in root.value:
        fields = {key.value: value.value for key, value in node.value if key.id == value.id == "scalar"}
        entries.append((node.start_mark.line + 1, fields))
    return entries


def _read_texts(listing_uri: str, language: str, segment_count: int) -> list[str]:
    """Return one text for each segment. Raise InputError if the lines may be misaligned with the segments."""
    uri = listing_uri.removesuffix("yaml") + language
    lines = [clean_text(line) for line in read_lines(uri)]
    texts = lines[:segment_count]
    extra_lines = lines[segment_count:]
    # Blank lines after the last segment are harmless, unless an earlier blank line has shifted the texts.
    if len(texts) < segment_count or any(extra_lines) or (extra_lines and not all(texts)):
        raise InputError(
            f"{uri} has {len(lines)} lines but {get_basename(listing_uri)} lists {segment_count} segments."
        )
    return texts
