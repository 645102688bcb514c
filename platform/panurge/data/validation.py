"""Validates the rows of a split whose audio has been read: empty rows, overlap with dev and test, and their number."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from panurge.config.schema.data import DEFAULT_MAX_BAD_FRACTION
from panurge.data.row_hashes import RowHashes
from panurge.data.shards.audio_loading import AUDIO_PLACEHOLDER, MISSING_AUDIO_MESSAGE
from panurge.data.text_overlap import ScoredTexts
from panurge.data.types import Corpus, Problem, ProblemKind, Utterance, format_problems, reject_problems
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.errors import InputError

TEXT_FIELDS = ("transcript", "translation")
_ALWAYS_TOLERATED_ROW_COUNT = 3


def get_text_fields(reference: str) -> tuple[str, ...]:
    """Return the texts that a model may train on, given the one that it is scored against."""
    return TEXT_FIELDS[: TEXT_FIELDS.index(reference) + 1]


def make_unreadable_problem(utterance: Utterance, flaw: str, split: str) -> Problem:
    """Return the problem of an audio error. `flaw` is its message, with a placeholder for the audio's URI."""
    return Problem(utterance.location, flaw.replace(AUDIO_PLACEHOLDER, utterance.audio), split)


def make_missing_audio_problems(utterances: Sequence[Utterance], rows: list[int], split: str) -> list[Problem]:
    return [make_unreadable_problem(utterances[row], MISSING_AUDIO_MESSAGE, split) for row in rows]


def _list_true_rows(mask: pa.ChunkedArray) -> list[int]:
    return np.flatnonzero(mask.to_numpy()).tolist()


def find_row_problems(
    utterances: Sequence[Utterance], index: pa.Table, split: str, fields: Collection[str]
) -> dict[int, Problem]:
    """Return the most severe problem of each row of `index` that has one. `fields` are the required texts."""
    # In increasing severity: a later check overwrites an earlier one.
    checks: list[tuple[pa.ChunkedArray, str, ProblemKind]] = [
        (index["is_silent"], "its audio is silent.", "silent"),
        *((pc.equal(index[field], ""), f"its {field} is empty.", "textless") for field in fields),
        (pc.equal(index["samples"], 0), "its audio is empty.", "empty"),
    ]
    problems = {}
    for mask, message, kind in checks:
        for row in _list_true_rows(mask):
            problems[row] = Problem(utterances[row].location, message, split, kind)
    for row in _list_true_rows(pc.not_equal(index["flaw"], "")):
        problems[row] = make_unreadable_problem(utterances[row], index["flaw"][row].as_py(), split)
    return dict(sorted(problems.items()))


class Match(NamedTuple):
    training_row: int
    scored_row: int
    """The row within its own dev or test set."""
    location: str
    """The file and line of the scored row."""
    field: str
    """The text field that recurs, or `audio`."""
    is_identical: bool


class _Span(NamedTuple):
    start_seconds: float
    end_seconds: float
    location: str

    def is_overlapping(self, other: _Span) -> bool:
        """Return whether more than half of the shorter span is shared. Adjacent segments often share margins."""
        shared_seconds = min(self.end_seconds, other.end_seconds) - max(self.start_seconds, other.start_seconds)
        shorter_seconds = min(self.end_seconds - self.start_seconds, other.end_seconds - other.start_seconds)
        return shared_seconds > shorter_seconds / 2


def _make_span(utterance: Utterance, sample_count: int) -> _Span:
    start_seconds = utterance.offset_seconds or 0
    return _Span(start_seconds, start_seconds + sample_count / SAMPLE_RATE, utterance.location)


class OverlapDetector:
    """Indexes the audio and the text `fields` of dev and test sets, to find them in training data."""

    def __init__(self, fields: Collection[str]) -> None:
        self._fields = fields
        self._texts: list[tuple[str, ScoredTexts, Sequence[Utterance]]] = []
        self._rows_by_audio_hash: dict[int, list[tuple[int, str]]] = defaultdict(list)
        self._spans_by_recording: dict[tuple[str, str, int | None], list[_Span]] = defaultdict(list)

    def add_scored_set(self, utterances: Sequence[Utterance], index: pa.Table) -> None:
        """Index the texts of all `utterances`, and the audio of those in `index`, which may be only the first."""
        for field in self._fields:
            texts = ScoredTexts([getattr(utterance, field) for utterance in utterances])
            self._texts.append((field, texts, utterances))
        columns = (index[name].to_pylist() for name in ("sound", "samples", "is_silent"))
        for row, (utterance, audio_hash, sample_count, is_silent) in enumerate(zip(utterances, *columns, strict=False)):
            if sample_count and not is_silent:
                self._rows_by_audio_hash[audio_hash].append((row, utterance.location))
                recording = (utterance.audio, utterance.part, utterance.channel)
                self._spans_by_recording[recording].append(_make_span(utterance, sample_count))

    def find_matches(self, training: RowHashes) -> Iterator[Match]:
        """Yield at least one match for each training row, and each scored row, whose samples or text recur."""
        is_scored_audio = np.isin(training.audio_hashes, list(self._rows_by_audio_hash))
        for training_row in np.flatnonzero(is_scored_audio).tolist():
            for scored_row, location in self._rows_by_audio_hash[int(training.audio_hashes[training_row])]:
                yield Match(training_row, scored_row, location, "audio", is_identical=True)
        for field, texts, utterances in self._texts:
            if hashes := training.texts.get(field):
                for scored_row, training_row in texts.find_overlaps(hashes).tolist():
                    is_identical = texts.word_counts[scored_row] == hashes.word_counts[training_row]
                    yield Match(training_row, scored_row, utterances[scored_row].location, field, is_identical)

    def find_sentence_rows(self, training: RowHashes) -> dict[int, str]:
        """Return, by scored row, the field that has one of the sentences in `training.sentence_hashes`."""
        return {
            row: field
            for field, texts, _ in self._texts
            if field in training.sentence_hashes
            for row in texts.find_sentence_rows(training.sentence_hashes[field]).tolist()
        }

    def find_overlap_problems(self, utterances: Sequence[Utterance], index: pa.Table) -> dict[int, Problem]:
        """Return, by row, a problem for each of the training `utterances` that overlaps a scored set."""
        messages: dict[int, str] = {}
        for match in self.find_matches(RowHashes.from_index(index, self._fields)):
            relation = "is also" if match.is_identical else "overlaps"
            messages.setdefault(match.training_row, f"its {match.field} {relation} that of {match.location}.")
        sample_counts = index["samples"].to_numpy()
        for row, utterance in enumerate(utterances):
            if scored_spans := self._spans_by_recording.get((utterance.audio, utterance.part, utterance.channel)):
                span = _make_span(utterance, sample_counts[row])
                for scored_span in filter(span.is_overlapping, scored_spans):
                    messages.setdefault(row, f"its audio is also in {scored_span.location}.")
        return {row: Problem(utterances[row].location, messages[row], "train", "overlap") for row in sorted(messages)}


def find_trained_rows(
    utterances: Sequence[Utterance], index: pa.Table, fields: Collection[str], hashes_path: Path
) -> dict[int, str]:
    """Return, by row, the field of each of `utterances` that recurs in the training set hashed in `hashes_path`."""
    detector = OverlapDetector(fields)
    detector.add_scored_set(utterances, index)
    training = RowHashes.read_file(hashes_path)
    matched_rows = {match.scored_row: match.field for match in detector.find_matches(training)}
    return detector.find_sentence_rows(training) | matched_rows


def reject_unreadable_rows(corpus: Corpus, split: str, problems: Iterable[Problem]) -> None:
    """Raise InputError if `split` is empty, has a row that gave no utterance, or has unreadable `problems`."""
    reject_problems(corpus.get_problems(split) + [problem for problem in problems if problem.kind == "unreadable"])
    if not corpus.splits.get(split):
        split_names = ", ".join(name for name, utterances in corpus.splits.items() if utterances) or "none"
        raise InputError(f"{corpus.uri} has no {split} utterances. Its splits are: {split_names}.")


def check_bad_row_fraction(
    corpus: Corpus, row_problems: Iterable[Problem], max_bad_fraction: float = DEFAULT_MAX_BAD_FRACTION
) -> None:
    """Raise InputError if `row_problems` and the training rows that gave no utterance exceed `max_bad_fraction`.

    Unless `max_bad_fraction` is 0, a small corpus may have three bad rows, up to a quarter of its rows.
    """
    parsing_problems = corpus.get_problems("train")
    problems = parsing_problems + list(row_problems)
    row_count = len(parsing_problems) + len(corpus.splits.get("train", ()))
    min_tolerated_count = min(_ALWAYS_TOLERATED_ROW_COUNT, row_count // 4) if max_bad_fraction else 0
    if len(problems) <= max(max_bad_fraction * row_count, min_tolerated_count):
        return
    advice = "Correct them, or raise it to leave them out."
    if any(problem.kind == "overlap" for problem in problems):
        advice += " To train on rows that recur in dev or test, set data.keep."
    raise InputError(
        f"{len(problems)} of the {row_count} training rows of {corpus.uri} are bad, and data.max_bad_share is "
        f"{max_bad_fraction:g}. {advice}\n{format_problems(problems)}",
        key="data.max_bad_share",
    )
