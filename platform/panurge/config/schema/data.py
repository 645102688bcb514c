"""The keys of a job's `data` section. Editors show the field docstrings to users."""

import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from panurge_models.settings import PositiveCount, PositiveFloat, SettingError, Settings
from panurge_models.text.languages import CODE_PATTERN

Segmentation = Literal["utterance", "sentence_like"]
Layout = Literal[
    "mtedx", "covost", "common_voice", "voxpopuli", "fleurs", "fairseq", "mls", "african_accented_french", "kaldi",
    "lhotse", "granary", "table", "jsonl", "parquet", "mediaspeech", "xlsx", "json", "librispeech", "elan", "textgrid",
    "srt",
]  # fmt: skip
PathOrUri = Annotated[str, Field(min_length=1)]
Column = Annotated[str, Field(min_length=1)]
Language = Annotated[str, Field(pattern=CODE_PATTERN)]
DEFAULT_MAX_BAD_FRACTION = 0.05


class MixedCorpus(Settings):
    path: PathOrUri
    """The corpus' directory, table file or s3:// prefix."""
    repeat: Annotated[PositiveCount, Field(le=100)] = 1
    """The number of times that each of its utterances occurs in an epoch."""
    layout: Layout | None = None
    """The layout of this corpus. Default: `data.layout`, or else detected."""
    language: Language | None = None
    """The ISO code of its speech. Default: `data.language`, or else the one that its layout declares."""
    target_language: Language | None = None
    """The ISO code of its translations. Default: `data.target_language`, or else the one that its layout declares."""


class TestSet(Settings):
    path: PathOrUri | None = None
    """The corpus that contains this set. Default: the dev corpus."""
    name: Annotated[str, Field(pattern=r"^\w[\w-]{0,59}$")] | None = None
    """The set's name in reports. `first`, `min_seconds` and `max_seconds` add a suffix. Default: its directory's."""
    split: Literal["dev", "test"] = "test"
    """The split of the corpus to score."""
    first: PositiveCount | None = None
    """Score only this many utterances, from the start of the split."""
    min_seconds: PositiveFloat | None = None
    """Score only the utterances that are at least this long."""
    max_seconds: PositiveFloat | None = None
    """Score only the utterances that are at most this long."""
    layout: Layout | None = None
    """The layout of this corpus. Default: `data.layout`, or else detected."""
    language: Language | None = None
    """The ISO code of its speech. Default: `data.language`, or else the one that its layout declares."""
    target_language: Language | None = None
    """The ISO code of its translations. Default: `data.target_language`, or else the one that its layout declares."""

    def get_display_name(self, is_truncated: bool) -> str:
        """Return the set's name, with a suffix if it is a subset. `is_truncated` is whether `first` drops rows."""
        name = self.name or self._get_default_name()
        if is_truncated:
            name += f"-first-{self.first}"
        if self.max_seconds:
            name += f"-{self.min_seconds or 0:g}-{self.max_seconds:g}s"
        elif self.min_seconds:
            name += f"-from-{self.min_seconds:g}s"
        return name

    def _get_default_name(self) -> str:
        if not self.path:
            return self.split
        name = re.sub(r"[^\w-]+", "-", Path(self.path).name)
        if self.split == "dev":
            name += "-dev"
        return name or self.split


class Columns(Settings):
    audio: Column | None = None
    """The column or JSON key that has the audio or its path. Default: detected."""
    transcript: Column | None = None
    """The column or JSON key that has the transcript. Default: detected."""
    translation: Column | None = None
    """The column or JSON key that has the translation. Default: detected."""
    id: Column | None = None
    """The column or JSON key that has the utterance's id. Default: detected."""
    speaker: Column | None = None
    """The column or JSON key that has the speaker's id. Default: detected."""
    offset: Column | None = None
    """The column or JSON key that has the segment's start in its recording, in seconds. Default: detected."""
    duration: Column | None = None
    """The column or JSON key that has the segment's duration, in seconds. Default: detected."""
    end: Column | None = None
    """The column or JSON key that has the segment's end in its recording, in seconds. Default: detected."""
    split: Column | None = None
    """The column or JSON key that has the name of the row's split. Default: detected."""

    @property
    def mapping(self) -> dict[str, str]:
        """The column name of each field that is set."""
        return self.model_dump(exclude_none=True)


class SplitSelection(NamedTuple):
    path: str
    split: str
    first: int | None
    """The number of utterances to take from the start of the split, or None for all."""


class Data(Settings):
    corpus: PathOrUri | Annotated[list[MixedCorpus], Field(min_length=1)]
    """The training corpus: a directory, a table file or an s3:// prefix. A list mixes several."""
    dev: PathOrUri | None = None
    """The corpus whose dev split selects checkpoints and ranks configurations. Default: the first training corpus."""
    test: Annotated[list[TestSet], Field(min_length=1)] | None = None
    """The test sets to score. The first is the report's main one. Default: the test split of the dev corpus."""
    segmentation: Segmentation = "utterance"
    """`utterance` keeps the corpus' segments. `sentence_like` joins a speaker's consecutive ones into 10 to 15 s."""
    min_seconds: Annotated[float, Field(ge=0.025)] = 0.1
    """Training utterances shorter than this are left out. Dev and test are never filtered."""
    max_seconds: PositiveFloat = 30.0
    """Training utterances longer than this are left out. Dev and test are never filtered."""
    layout: Layout | None = None
    """The layout of all the job's corpora. An item of `corpus` or `test` may set its own. Default: detected."""
    language: Language | None = None
    """The ISO code of the speech, such as fr. An item may set its own. Default: the one that the layout declares."""
    target_language: Language | None = None
    """The ISO code of the translations. An item may set its own. Default: the one that the layout declares."""
    columns: Columns = Columns()
    """Column names, for table, JSON and Parquet files whose columns are not detected."""
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = DEFAULT_MAX_BAD_FRACTION
    """The largest fraction of a corpus' training rows that may be invalid. They are left out, and more is an error."""
    keep: list[Literal["overlap", "silent"]] = []
    """Rows to train on that would be left out: those that also occur in dev or test (`overlap`), or `silent` ones."""

    @property
    def corpora(self) -> list[MixedCorpus]:
        return [MixedCorpus(path=self.corpus)] if isinstance(self.corpus, str) else self.corpus

    @property
    def dev_corpus(self) -> str:
        return self.dev or self.corpora[0].path

    @property
    def test_sets(self) -> list[TestSet]:
        return self.test or [TestSet()]

    def list_splits(self, include_tests: bool) -> list[SplitSelection]:
        """Return the splits that the job reads: train, dev and, with `include_tests`, the test sets."""
        splits = [SplitSelection(corpus.path, "train", None) for corpus in self.corpora]
        splits.append(SplitSelection(self.dev_corpus, "dev", None))
        if include_tests:
            splits += [SplitSelection(test.path or self.dev_corpus, test.split, test.first) for test in self.test_sets]
        return splits

    def list_entry_languages(self, path: str, key: str) -> list[str]:
        """Return the values of `key`, which is `language` or `target_language`, on the items for `path`."""
        languages = (getattr(item, key) for item_path, item in self._list_items() if item_path == path)
        return [language for language in languages if language]

    def get_layout(self, path: str) -> Layout | None:
        """Return the layout that the job sets for the corpus at `path`, or None if it is to be detected."""
        return dict(self._list_item_layouts()).get(path, self.layout)

    def _list_items(self) -> list[tuple[str, MixedCorpus | TestSet]]:
        """Return the items of `corpus` and `test`, each with the path of its corpus."""
        items: list[MixedCorpus | TestSet] = [*self.corpora, *self.test_sets]
        return [(item.path or self.dev_corpus, item) for item in items]

    def _list_item_layouts(self) -> list[tuple[str, Layout]]:
        return [(path, item.layout) for path, item in self._list_items() if item.layout]

    @model_validator(mode="after")
    def _validate_duration_limits(self) -> Self:
        if self.min_seconds >= self.max_seconds:
            raise SettingError("min_seconds", f"it must be less than data.max_seconds, which is {self.max_seconds:g}")
        return self

    @model_validator(mode="after")
    def _validate_layouts(self) -> Self:
        for path, layout in self._list_item_layouts():
            if layout != self.get_layout(path):
                raise SettingError("corpus", f"{path} is given two layouts, {layout} and {self.get_layout(path)}")
        return self
