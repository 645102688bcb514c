"""Recordings with their ELAN, TextGrid or subtitle files, in one directory or in subdirectories."""

import fnmatch
import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from panurge.data.accounting import mark_unread
from panurge.data.parsing.columns import is_field_name, normalize_column_name
from panurge.data.parsing.text import MAX_SECONDS, compute_duration, parse_seconds
from panurge.data.parsing.tiers import Annotation, Interval, Tier, parse_elan, parse_subtitles, parse_textgrid
from panurge.data.splits import assign_splits, find_split_in_name, is_numbered_split_name, list_split_directories
from panurge.data.types import UNSPLIT, Corpus, Problem, Utterance, get_problem_split
from panurge.storage.filesystem import MEDIA_EXTENSIONS, Directory, get_basename, get_stem
from panurge_models.errors import InputError

_MAX_DEPTH = 3
_MAX_SUBDIRECTORY_COUNT = 5000
_TIER_NAMES = {"transcript": ("tx", "utterance", "utterances", "sentences", "ortho"), "translation": ("ft",)}
# A translation belongs to the transcript with which it shares this fraction of their combined span.
_MIN_OVERLAP_FRACTION = 0.8


@dataclass(frozen=True)
class _Recording:
    audio: str
    id_prefix: str
    origin_seconds: float
    split: str


@dataclass(frozen=True)
class AnnotationReader:
    """Reads the annotation files that end in one of `suffixes`, with `parse`."""

    suffixes: tuple[str, ...]
    parse: Callable[[str], Annotation]

    def _list_files(self, directory: Directory) -> list[str]:
        return [name for name in directory.file_names if name.lower().endswith(self.suffixes)]

    def _find_directories(self, root_directory: Directory, depth: int = 0) -> Iterator[Directory]:
        if self._list_files(root_directory):
            yield root_directory
        if depth < _MAX_DEPTH and len(root_directory.subdirectory_names) <= _MAX_SUBDIRECTORY_COUNT:
            for name in root_directory.subdirectory_names:
                yield from self._find_directories(root_directory / name, depth + 1)

    def can_read(self, root_directory: Directory, columns: Mapping[str, str]) -> bool:
        return any(_index_recordings(directory) for directory in self._find_directories(root_directory))

    def read_splits(self, root_directory: Directory, corpus: Corpus) -> None:
        names = list_split_directories(root_directory, lambda directory: any(self._find_directories(directory)))
        # Without train/, a directory such as test_micro is one session among others.
        has_splits = "train" in map(find_split_in_name, names)
        roots = (
            [(split, root_directory / name) for split, name in assign_splits(names, root_directory, corpus)]
            if has_splits
            else []
        )
        unused_tier_names: set[str] = set()
        for split, split_directory in roots or [(UNSPLIT, root_directory)]:
            for directory in self._find_directories(split_directory):
                for recording, tiers in self._load_directory(root_directory, directory, split, corpus).items():
                    unused_tier_names |= _add_recording(recording, tiers, corpus)
        if unused_tier_names:
            reason = "they are not named in data.columns.transcript or data.columns.translation"
            mark_unread(corpus, f"{root_directory}: the tiers {', '.join(sorted(unused_tier_names))}", reason)

    def _load_directory(
        self, root_directory: Directory, directory: Directory, split: str, corpus: Corpus
    ) -> dict[_Recording, list[Tier]]:
        recordings = _index_recordings(directory)
        names = self._list_files(directory)
        are_named_for_splits = (
            split == UNSPLIT and directory is root_directory and all(map(is_numbered_split_name, names))
        )
        tiers_by_recording: dict[_Recording, list[Tier]] = defaultdict(list)
        annotated_stems = set()
        for name in names:
            file_split = (are_named_for_splits and find_split_in_name(name.partition(".")[0])) or split
            annotation = self.parse(directory.get_file_uri(name))
            stems = (get_stem(name), get_stem(get_stem(name)), *map(get_stem, annotation.media_origins))
            recording = next(filter(None, (recordings.get(_normalize_stem(stem)) for stem in stems)), None)
            annotated_stems.add(_normalize_stem(get_stem(recording or "")))
            if not recording:
                message = f"there is no recording named {get_stem(name)} beside it."
                problem_split = get_problem_split(file_split)
                corpus.problems.append(Problem(directory.get_file_uri(name), message, problem_split))
            elif tiers := [tier for tier in annotation.tiers if tier.intervals]:
                audio = directory.get_file_uri(recording)
                id_prefix = audio.removeprefix(f"{root_directory}/").rpartition(".")[0]
                origin_seconds = annotation.media_origins.get(recording, 0)
                tiers_by_recording[_Recording(audio, id_prefix, origin_seconds, file_split)] += tiers
            else:
                mark_unread(corpus, directory.get_file_uri(name), "it has no annotation with text")
        for stem in sorted(recordings.keys() - annotated_stems) if not directory.is_single_file else ():
            mark_unread(corpus, directory.get_file_uri(recordings[stem]), "no annotation file has its name")
        return tiers_by_recording


ELAN = AnnotationReader((".eaf",), parse_elan)
TEXTGRID = AnnotationReader((".textgrid",), parse_textgrid)
SUBTITLES = AnnotationReader((".srt", ".vtt"), parse_subtitles)


def _normalize_stem(stem: str) -> str:
    return unicodedata.normalize("NFC", stem)


def _index_recordings(directory: Directory) -> dict[str, str]:
    """Return the recordings' file names by stem. WAV wins over other audio, and audio over video."""
    names = Directory(directory.uri).file_names if directory.is_single_file else directory.file_names
    return {
        _normalize_stem(get_stem(name)): name
        for suffix in reversed(MEDIA_EXTENSIONS)
        for name in names
        if name.lower().endswith(suffix)
    }


def _match_tiers(tiers: list[Tier], patterns: str) -> list[Tier]:
    """`patterns` is a tier's name, with or without its `@speaker` suffix, or comma-separated glob patterns."""
    expected = [_normalize_stem(pattern).strip().casefold() for pattern in (patterns, *patterns.split(","))]

    def is_match(tier: Tier) -> bool:
        name = _normalize_stem(tier.name).casefold()
        return any(
            pattern in (name, name.partition("@")[0]) or fnmatch.fnmatchcase(name, pattern) for pattern in expected
        )

    return list(filter(is_match, tiers))


def _select_tiers(tiers: list[Tier], corpus: Corpus) -> tuple[list[Tier], list[Tier]]:
    """Return the transcript tiers and the translation tiers of one recording."""
    selected: dict[str, list[Tier]] = {}
    for field in (field for field in _TIER_NAMES if field in corpus.columns):
        if matches := _match_tiers(tiers, corpus.columns[field]):
            selected[field] = matches
            corpus.mapped_columns[field] = corpus.columns[field]
    unclaimed = [tier for tier in tiers if not any(tier in matches for matches in selected.values())]
    for field in (field for field in _TIER_NAMES if field not in selected):
        base_names = (tier.name.partition("@")[0] for tier in unclaimed)
        selected[field] = [
            tier
            for tier, name in zip(unclaimed, base_names, strict=True)
            if is_field_name(field, name) or normalize_column_name(name) in _TIER_NAMES[field]
        ]
    if not selected["transcript"] and "transcript" not in corpus.columns:
        selected["transcript"] = [tier for tier in unclaimed if tier not in selected["translation"]]
    for field, matches in selected.items():
        speakers = {tier.speaker for tier in matches}
        is_per_speaker = len(speakers) == len(matches) and "" not in speakers
        if len(matches) > 1 and not is_per_speaker and not _match_tiers(matches, corpus.columns.get(field, "")):
            raise _make_tier_choice_error(matches, field)
    if not selected["transcript"] and len(selected["translation"]) < len(tiers):
        raise _make_tier_choice_error(tiers, "transcript")
    return selected["transcript"], selected["translation"]


def _make_tier_choice_error(tiers: list[Tier], field: str) -> InputError:
    names = ", ".join(
        tier.name if tier.uri == tiers[0].uri else f"{tier.name} in {get_basename(tier.uri)}" for tier in tiers[:12]
    )
    key = f"data.columns.{field}"
    return InputError(f"{tiers[0].uri} has the tiers {names}. Name the {field}'s tier or tiers in {key}.", key=key)


def _measure_overlap(first: Interval, second: Interval) -> float:
    """Return the intersection of two intervals as a fraction of their union."""
    if first.start_seconds is None or first.end_seconds is None:
        return 0
    if second.start_seconds is None or second.end_seconds is None:
        return 0
    intersection = min(first.end_seconds, second.end_seconds) - max(first.start_seconds, second.start_seconds)
    union = max(first.end_seconds, second.end_seconds) - min(first.start_seconds, second.start_seconds)
    return intersection / union if union > 0 else 0


def _index_translations(tiers: list[Tier], speaker: str) -> dict[int, list[Interval]]:
    """Return the speaker's translations by each whole second that they touch."""
    index = defaultdict(list)
    speaker_tiers = [tier for tier in tiers if not speaker or tier.speaker in ("", speaker)]
    for interval in itertools.chain.from_iterable(tier.intervals for tier in speaker_tiers):
        start, end = (int(min(max(0, seconds or 0), MAX_SECONDS)) for seconds in interval[:2])
        for second in range(start, min(end, start + 3600) + 1):
            index[second].append(interval)
    return index


def _add_recording(recording: _Recording, tiers: list[Tier], corpus: Corpus) -> set[str]:
    """Add the recording's utterances, and return the names of the tiers that are not used."""
    transcript_tiers, translation_tiers = _select_tiers(tiers, corpus)
    for tier in transcript_tiers or translation_tiers:
        translations = _index_translations(translation_tiers, tier.speaker) if transcript_tiers else None
        rows = ((number, (number, interval)) for number, interval in enumerate(tier.intervals, 1))
        corpus.add_rows(
            recording.split,
            f"{tier.uri}[{tier.name}]",
            rows,
            partial(_make_utterance, recording, tier, translations),
        )
    return {tier.name for tier in tiers if tier not in transcript_tiers and tier not in translation_tiers}


def _make_utterance(
    recording: _Recording,
    tier: Tier,
    translations: dict[int, list[Interval]] | None,
    row: tuple[int, Interval],
    location: str,
) -> Utterance:
    """`translations` is None if `tier` itself holds translations."""
    number, interval = row
    if interval.start_seconds is None or interval.end_seconds is None:
        raise ValueError("its time slots are not aligned with the recording.")
    start = parse_seconds(interval.start_seconds, "start")
    end = parse_seconds(interval.end_seconds, "end")
    transcript = ""
    translation = interval.text
    if translations is not None:
        candidates = translations.get(int((start + end) / 2), ())
        matches = [other.text for other in candidates if _measure_overlap(interval, other) >= _MIN_OVERLAP_FRACTION]
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} translations have its times. Name one tier in data.columns.translation.")
        transcript = interval.text
        translation = "".join(matches)
    offset = round(recording.origin_seconds + start, 6)
    identifier = f"{recording.id_prefix}-{tier.name}-{number}"
    duration = compute_duration(start, end)
    return Utterance(identifier, recording.audio, offset, duration, transcript, translation, tier.speaker, location)
