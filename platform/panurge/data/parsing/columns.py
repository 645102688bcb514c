"""Maps the columns of a table, or the keys of a manifest, to the fields of an utterance."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

from panurge.data.parsing.text import clean_text, compute_duration, parse_seconds
from panurge.data.splits import find_split_in_name, is_split_name
from panurge.data.types import UNSPLIT, Corpus, Utterance
from panurge.storage.filesystem import Directory
from panurge_models.errors import InputError

# By field, groups of column names in decreasing priority. Two names of one group in one list are ambiguous.
_NAME_GROUPS = {
    "audio": [
        "audio",
        "audio_filepath audio_filename audio_file audio_path file_name filename wav fichier",
        "path file",
    ],
    "transcript": [
        "transcript",
        "raw_transcription raw_text",
        "text sentence transcription texte phrase",
        "normalized_text",
    ],
    "translation": ["translation", "traduction translation_en"],
    "id": ["id", "utt_id utterance_id audio_id identifiant"],
    "speaker": ["speaker", "speaker_id client_id locuteur", "original_audio_id original_source_id"],
    "offset": ["offset", "start begin debut"],
    "duration": ["duration", "duree"],
    "end": ["end stop fin"],
    "split": ["split"],
}
_NAMES_BY_FIELD = {field: set(" ".join(groups).split()) for field, groups in _NAME_GROUPS.items()}
_NATIVE_COLUMNS = ("id", "audio", "offset", "duration", "speaker", "transcript", "translation", "split")
TIME_FIELDS = ("offset", "duration", "end")
_SOURCE_LANGUAGE_NAMES = (
    "source_lang", "src_lang", "source_language", "langue_source", "language", "lang", "locale", "langue",
)  # fmt: skip
_TARGET_LANGUAGE_NAMES = ("target_lang", "tgt_lang", "target_language", "langue_cible")
# Such a column cannot be ignored: the row would get the wrong part of its recording.
_TIME_COLUMN = re.compile(r"(start|begin|end|stop|offset|duration|debut|fin|duree)_.*")
_ENGLISH_TIME_COLUMN = re.compile(r"(start|begin|end|stop|offset|duration)(_|$)")
_SECONDS_SUFFIX = re.compile(r"(?:_time)?_(?:s|sec|secs|seconds|secondes)$")
_SPLIT_COLUMN = re.compile(r"(?:.*_)?(?:split|set|subset|partition|fold|part|partie|ensemble|jeu|dataset)(?:_.*)?")
_MAX_SPLIT_VALUE_COUNT = 100
_MISSING_VALUES = (None, "", "None", "null")


class ColumnError(ValueError):
    """A list's columns are missing or ambiguous. `key` is the job key that resolves it, if there is one."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


def normalize_column_name(name: str) -> str:
    """Remove case, accents, punctuation and a unit of seconds: `Durée (s)` becomes `duree`."""
    letters = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return _SECONDS_SUFFIX.sub("", re.sub(r"\W+", "_", letters.casefold()).strip("_"))


def _has_any_field(fields: Iterable[str], names: Iterable[str], columns: Mapping[str, str]) -> bool:
    """Return whether one of the column `names` denotes one of `fields`, by default or through `columns`."""
    known_names: set[str] = set()
    for field in fields:
        known_names |= {*_NAMES_BY_FIELD[field], normalize_column_name(columns.get(field, field))}
    return not known_names.isdisjoint(map(normalize_column_name, names))


def has_audio_column(names: Iterable[str], columns: Mapping[str, str]) -> bool:
    return _has_any_field(["audio"], names, columns)


def has_text_column(names: Iterable[str], columns: Mapping[str, str]) -> bool:
    return _has_any_field(["transcript", "translation"], names, columns)


def is_field_name(field: str, name: str) -> bool:
    return _has_any_field([field], [name], {})


def is_time_column(name: str) -> bool:
    return bool(_TIME_COLUMN.fullmatch(normalize_column_name(name)))


def is_split_column(name: str) -> bool:
    return bool(_SPLIT_COLUMN.fullmatch(normalize_column_name(name)))


def detect_split_column(uri: str, names: Iterable[str], get_values: Callable[[str], Iterable[Any]]) -> str | None:
    """Return the column among `names` whose values are splits, whatever its name.

    Under a usual name such as `subset`, most values must mention a split. Under any other, most must be exactly a
    split's name and two splits must occur, since a `status` column may hold only `valid`.
    """
    matches = []
    for name in names:
        counts = Counter(value.strip() for value in get_values(name) if isinstance(value, str) and value.strip())
        if len(counts) > _MAX_SPLIT_VALUE_COUNT:
            continue
        has_usual_name = is_split_column(name)
        split_values = list(filter(find_split_in_name if has_usual_name else is_split_name, counts))
        is_majority = 2 * sum(counts[value] for value in split_values) > counts.total()
        if is_majority and (has_usual_name or len(set(map(find_split_in_name, split_values))) >= 2):
            matches.append(name)
    if len(matches) > 1:
        raise InputError(
            f"{uri}: {matches[0]} or {matches[1]} could be the split. Name one in data.columns.split.",
            key="data.columns.split",
        )
    return matches[0] if matches else None


def is_blind_list(rows: Collection[Mapping[str, Any]], columns: Mapping[str, str]) -> bool:
    """Return whether `rows` have audio and no text, not even sentences under an unknown name."""
    names = {name for row in rows for name in row}
    unknown_names = {name for name in names if not _has_any_field(_NAME_GROUPS, [name], columns)}
    has_sentences = any(" " in str(row.get(name, "")).strip() for row in rows for name in unknown_names)
    return has_audio_column(names, columns) and not has_text_column(names, columns) and not has_sentences


def select_native_columns(header: list[str], columns: Mapping[str, str]) -> list[str]:
    """Return the columns to read from a TSV table that uses Panurge's own column names.

    Such a table may have any other columns. Of those, only the ones in `columns` and segment times are read.
    """
    names = set(map(normalize_column_name, header))
    extra_names = set(map(normalize_column_name, columns.values()))
    if not {"offset", "duration"} <= {name.lower() for name in header}:
        extra_names |= set(filter(_ENGLISH_TIME_COLUMN.match, names))
        start_names = names & _NAMES_BY_FIELD["offset"]
        end_names = names & (_NAMES_BY_FIELD["duration"] | _NAMES_BY_FIELD["end"])
        if start_names and end_names:
            extra_names |= start_names | end_names
    return [name for name in header if name.lower() in _NATIVE_COLUMNS or normalize_column_name(name) in extra_names]


def reject_untimed_segments(uri: str, utterances: list[Utterance]) -> None:
    """Raise InputError if most rows share their audio file and have no times: their time columns are unknown."""
    untimed_texts = {
        (utterance.audio, utterance.transcript or utterance.translation)
        for utterance in utterances
        if utterance.duration_seconds is None
    }
    file_count = len({audio for audio, _ in untimed_texts})
    if len(untimed_texts) > len(utterances) / 2 and file_count <= len(untimed_texts) * 2 / 3:
        raise InputError(
            f"{uri}: its rows give several texts to one file, and no times. "
            "Name its columns of seconds in data.columns.offset, and data.columns.end or duration.",
            key="data.columns.offset",
        )


class LanguageColumns(NamedTuple):
    """The columns of a list that give each row's languages."""

    source: str | None
    target: str | None

    @classmethod
    def from_names(cls, names: Iterable[str]) -> Self:
        original_names = {normalize_column_name(name): name for name in names}

        def find_column(aliases: tuple[str, ...]) -> str | None:
            return next((original_names[alias] for alias in aliases if alias in original_names), None)

        return cls(find_column(_SOURCE_LANGUAGE_NAMES), find_column(_TARGET_LANGUAGE_NAMES))

    def declare_languages(self, corpus: Corpus, cells: Mapping[str, Any], utterance: Utterance) -> None:
        """Declare in `corpus` the languages of the texts that `utterance` has, from its row's `cells`."""
        if self.source or self.target:
            source = cells.get(self.source) if self.source and utterance.transcript else None
            target = cells.get(self.target) if self.target and utterance.translation else None
            corpus.declare_languages(source, target)


class RowParser:
    """Converts the rows of one list into utterances.

    Args:
        names: The list's column names.
        columns: By field, the column name that the job gives. It takes priority over the default names.

    Raises:
        ColumnError: If a required column is missing or ambiguous.
    """

    def __init__(self, names: Iterable[str], columns: Mapping[str, str]) -> None:
        self._original_names: dict[str, list[str]] = {}
        for name in filter(None, names):
            self._original_names.setdefault(normalize_column_name(name), []).append(name)
        requested = {field: normalize_column_name(name) for field, name in columns.items()}
        self.mapped_columns = {field: name for field, name in requested.items() if name in self._original_names}
        """The entries of `columns` that the list has."""
        self.columns = {field: self._get_unique_column([name], field) for field, name in self.mapped_columns.items()}
        """By field, the column that it is read from."""

        unmapped_names = self._original_names.keys() - self.mapped_columns.values()
        for field, groups in _NAME_GROUPS.items():
            for group in groups:
                matches = [name for name in group.split() if name in unmapped_names]
                if matches and field not in self.columns:
                    self.columns[field] = self._get_unique_column(matches, field)
        has_offset_and_duration = {"offset", "duration"} <= unmapped_names | self.mapped_columns.keys()
        if has_offset_and_duration and "end" not in self.mapped_columns:
            self.columns.pop("end", None)
        self._check_columns(unmapped_names)

    def _get_unique_column(self, matches: list[str], field: str) -> str:
        first, *others = (name for match in matches for name in self._original_names[match])
        if others and len(matches) == 1:
            raise ColumnError(f"there are two columns named {first}. Keep one.")
        if others:
            key = f"data.columns.{field}"
            raise ColumnError(f"{first} or {others[0]} could be the {field}. Name one in {key}.", key)
        return first

    def _check_columns(self, unmapped_names: set[str]) -> None:
        fields = self.columns.keys()
        if not ("offset" in fields and fields & {"duration", "end"}):
            for name in sorted(filter(_TIME_COLUMN.fullmatch, unmapped_names)):
                if "offset" in fields or not name.startswith(("duration", "duree")):
                    raise ColumnError(
                        f"the column {self._original_names[name][0]} is not read. If it is in seconds, name it in "
                        "data.columns. If not, give offset and duration in seconds.",
                        "data.columns",
                    )
        if "end" in fields and "offset" not in fields:
            raise ColumnError("an end column needs a start column.")
        if "audio" not in fields:
            raise ColumnError(
                "there is no column named audio. Rename one, or name it in data.columns.audio.", "data.columns.audio"
            )
        if not fields & {"transcript", "translation"}:
            raise ColumnError(
                "there is no column named transcript or translation. Rename one, or name it in data.columns.",
                "data.columns",
            )

    def get_text(self, cells: Mapping[str, Any], field: str) -> str:
        """Return the value of `field` as text, or "" if the list lacks it. Raise ValueError if it is not a scalar."""
        value = cells[self.columns[field]] if field in self.columns else None
        if value is None:
            return ""
        if isinstance(value, str):
            return value
        is_nan = value != value
        if not isinstance(value, int | float) or isinstance(value, bool) or is_nan:
            raise ValueError(f"its {self.columns[field]} must be text, not {str(value)[:40]}.")
        return str(value)

    def get_split(self, cells: Mapping[str, Any], list_split: str, listed_splits: Collection[str] = ()) -> str:
        """Return the split in the row's split column, unless it is in `listed_splits`, which have their own lists.

        Otherwise return `list_split`, the split of the row's list. Raise ValueError if that is `UNSPLIT`.
        """
        value = self.get_text(cells, "split")
        row_split = find_split_in_name(value)
        if row_split and row_split not in listed_splits:
            return row_split
        if list_split == UNSPLIT:
            raise ValueError(f"its split must be train, dev or test, not {value[:40]!r}.")
        return list_split

    def _parse_time(self, cells: Mapping[str, Any], field: str) -> float | None:
        value = cells[self.columns[field]] if field in self.columns else None
        return None if value in _MISSING_VALUES else parse_seconds(value, field)

    def _parse_offset_and_duration(self, cells: Mapping[str, Any]) -> tuple[float | None, float | None]:
        offset = self._parse_time(cells, "offset")
        duration = self._parse_time(cells, "duration")
        end = self._parse_time(cells, "end")
        if end is not None:
            if offset is None:
                raise ValueError("it has an end, and no start.")
            duration = compute_duration(offset, end)
        if duration is not None:
            return offset, duration
        if offset:
            raise ValueError("an offset needs a duration, or an end.")
        return None, None

    def make_utterance(
        self, cells: Mapping[str, Any], audio_directory: Directory | None, default_id: str, location: str
    ) -> Utterance:
        """Convert a row, or raise ValueError. If `audio_directory` is None, the caller must set `audio`."""
        transcript = self.get_text(cells, "transcript")
        translation = self.get_text(cells, "translation")
        if not transcript and "normalized_text" in cells and self.columns.get("transcript") == "raw_text":
            # VoxPopuli lacks some raw texts.
            transcript = cells["normalized_text"] or ""
        speaker = clean_text(self.get_text(cells, "speaker"))
        return Utterance(
            clean_text(self.get_text(cells, "id")) or default_id,
            audio_directory.resolve_listed_path(self.get_text(cells, "audio").strip()) if audio_directory else "",
            *self._parse_offset_and_duration(cells),
            clean_text(transcript),
            clean_text(translation),
            "" if speaker == "None" else speaker,
            location,
        )
