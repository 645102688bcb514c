"""The utterances, problems and corpus that readers produce."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from panurge_models.errors import InputError
from panurge_models.text.languages import parse_language

SPLITS = ("train", "dev", "test")
# The split of every row of a corpus that has no splits, until `complete_splits` partitions it.
UNSPLIT = "all"
MAX_UTTERANCE_COUNT = 20_000_000
_MAX_TEXT_LENGTH = 100_000
# A list whose first rows are all invalid is rejected without reading the rest.
_MAX_LEADING_PROBLEM_COUNT = 1000

ProblemKind = Literal["unreadable", "empty", "silent", "textless", "overlap"]


class ListFileError(InputError):
    """A list cannot be read. `location` is its URI, with a line number if one applies, and `reason` the cause."""

    def __init__(self, location: str, reason: str, key: str | None = None) -> None:
        super().__init__(f"{location}: {reason}", key=key)
        self.location = location
        self.reason = reason

    def __reduce__(self) -> tuple[type[Self], tuple[str, str, str | None]]:
        return type(self), (self.location, self.reason, self.key)


class Utterance(NamedTuple):
    id: str
    audio: str
    """The URI of the audio file."""
    offset_seconds: float | None = None
    """None when the utterance is its whole recording."""
    duration_seconds: float | None = None
    """With an offset, None means up to the end of the recording."""
    transcript: str = ""
    translation: str = ""
    speaker: str = ""
    location: str = ""
    """The file and line that list the utterance."""
    part: str = ""
    """The position of the recording in a file that holds many, such as a zip archive or a Parquet file."""
    channel: int | None = None


@dataclass(frozen=True)
class Problem:
    """An invalid row, or another defect of a corpus."""

    location: str
    message: str
    split: str
    """Empty if the row may belong to any split."""
    kind: ProblemKind = "unreadable"

    def __str__(self) -> str:
        return f"{self.location}: {self.message}"


@dataclass(frozen=True)
class UnreadList:
    """A file or directory that looks like part of a corpus, and the reason why it is not read."""

    uri: str
    reason: str

    def __str__(self) -> str:
        return f"{self.uri} ({self.reason})"


@dataclass
class Corpus:
    """The utterances of each split, and what its reader found while parsing it."""

    uri: str
    layout: str
    splits: dict[str, list[Utterance]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    """The rows that gave no utterance."""
    about: str = ""
    unread_lists: list[UnreadList] = field(default_factory=list)
    """The lists and directories that were found and not read."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """By field, the column name that `data.columns` gives."""
    mapped_columns: dict[str, str] = field(default_factory=dict)
    """The entries of `columns` that the corpus has."""
    languages: dict[str, list[str]] = field(default_factory=dict)
    """By text field, `transcript` or `translation`: the codes of the languages that its layout declares."""

    def declare_languages(self, source: str | None, target: str | None = None) -> None:
        """Record the language of transcripts and of translations. A tag that names no language is ignored."""
        for text_field, tag in (("transcript", source), ("translation", target)):
            code = parse_language(tag) if isinstance(tag, str) else None
            if code and code not in self.languages.setdefault(text_field, []):
                self.languages[text_field].append(code)

    def get_language(self, text_field: str) -> str | None:
        """Return the language of `text_field`, if the layout declares exactly one."""
        return codes[0] if len(codes := self.languages.get(text_field, [])) == 1 else None

    def get_problems(self, split: str) -> list[Problem]:
        return [problem for problem in self.problems if problem.split in (split, "")]

    def add_rows[Row](
        self,
        split: str | Callable[[Row], str | None],
        list_uri: str,
        rows: Iterable[tuple[int, Row]],
        make_utterance: Callable[[Row, str], Utterance],
    ) -> list[Utterance]:
        """Add an utterance for each valid row and a problem for each other, and return the utterances.

        Args:
            split: The split of all rows, or a function that returns a row's split, or None to skip the row.
                The function raises ValueError for an invalid row.
            list_uri: The file that lists the rows.
            rows: Each row with its line number.
            make_utterance: Converts a row, given its location. It raises ValueError for an invalid row.
        """
        if isinstance(split, str):
            self.splits.setdefault(split, [])
        remaining_capacity = MAX_UTTERANCE_COUNT - sum(map(len, self.splits.values()))
        utterances: list[Utterance] = []
        problems: list[Problem] = []
        for line_number, row in rows:
            location = f"{list_uri}:{line_number}"
            row_split = ""
            try:
                row_split = split if isinstance(split, str) else split(row) or ""
                if not row_split:
                    continue
                utterance = make_utterance(row, location)
                if len(utterance.transcript) > _MAX_TEXT_LENGTH or len(utterance.translation) > _MAX_TEXT_LENGTH:
                    raise ValueError(f"its text has more than {_MAX_TEXT_LENGTH:,} characters, the limit.")
                self.splits.setdefault(row_split, []).append(utterance)
                utterances.append(utterance)
            except ValueError as error:
                problems.append(Problem(location, str(error), get_problem_split(row_split)))
                if not utterances and len(problems) == _MAX_LEADING_PROBLEM_COUNT:
                    raise InputError(f"{problems[0]} None of its first {len(problems)} rows can be read.") from error
            if len(utterances) > remaining_capacity:
                raise InputError(f"{self.uri} has more than {MAX_UTTERANCE_COUNT:,} utterances, the limit. Divide it.")
        self.problems += problems
        return utterances


def get_problem_split(split: str) -> str:
    """Return the split that a bad row of `split` counts against. Rows of an unsplit corpus count as training rows."""
    return "train" if split == UNSPLIT else split


def format_problems(problems: list[Problem], max_count: int = 10) -> str:
    """Return the first `max_count` of `problems`, one a line, and the number of the others."""
    lines = list(map(str, problems[:max_count]))
    if len(problems) > max_count:
        lines.append(f"... and {len(problems) - max_count} more. `panurge corpus` lists them all.")
    return "\n".join(lines)


def reject_problems(problems: list[Problem]) -> None:
    """Raise an InputError that lists `problems`, if there are any."""
    if problems:
        raise InputError(format_problems(problems))


def reject_held_out_problems(corpus: Corpus) -> None:
    """Raise InputError if `corpus` has a problem that may concern dev or test."""
    reject_problems([problem for problem in corpus.problems if problem.split != "train"])
