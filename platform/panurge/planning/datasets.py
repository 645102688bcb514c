"""Reads and prepares the training mix, the dev set and the test sets that a job names, each only once."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from panurge.config.configuration import Configuration
from panurge.config.schema.data import Data
from panurge.data.accounting import has_blind_test
from panurge.data.shards.dataset import Mix, PreparedSplit
from panurge.data.shards.writer import SplitWriter
from panurge.data.types import Corpus, Problem, Utterance, reject_problems
from panurge.data.validation import (
    TEXT_FIELDS,
    OverlapDetector,
    check_bad_row_fraction,
    find_row_problems,
    get_text_fields,
    make_missing_audio_problems,
    reject_unreadable_rows,
)
from panurge.planning.data_preparation import Preparer, reject_blind_test, require_texts
from panurge.planning.input_directories import InputDirectories
from panurge.planning.languages import reject_mixed_targets, resolve_languages
from panurge.reports.console import progress
from panurge.results.text_rules import select_text_rules
from panurge.storage.filesystem import get_basename
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.errors import InputError
from panurge_models.text.normalization import require_language

_DEV_AS_TEST_NAME = "dev-as-test"


class _SplitKey(NamedTuple):
    corpus_uri: str
    split: str
    utterance_count: int


@dataclass(frozen=True)
class CorpusSplit:
    """A split of a corpus, as a job uses it.

    Attributes:
        utterances: All utterances of the split, or its first ones.
        min_seconds: If it is set, shorter utterances are not scored.
        max_seconds: If it is set, longer utterances are not scored.
    """

    corpus: Corpus
    split: str
    utterances: list[Utterance]
    min_seconds: float | None = None
    max_seconds: float | None = None

    @property
    def key(self) -> _SplitKey:
        return _SplitKey(self.corpus.uri, self.split, len(self.utterances))

    def list_texts(self, field: str, rows: np.ndarray | None) -> list[str]:
        """Return `field` of the utterances at `rows`, or of all utterances if `rows` is None."""
        utterances = self.utterances if rows is None else [self.utterances[row] for row in rows]
        return [getattr(utterance, field) for utterance in utterances]


class TrainingPart(NamedTuple):
    """Consecutive rows of the training mix that come from one corpus."""

    corpus_uri: str
    row_count: int
    language: str | None
    """The language of the target texts, if it is known."""


@dataclass(frozen=True)
class Dataset:
    """The data of one stage.

    Attributes:
        corpora: The corpora that it trains on.
        utterances: The utterance of each row of the training mix.
        scored_sets: The dev set and then the test sets, by name.
        splits: The prepared audio of "train" and of each scored set, by name.
        scored_rows: The rows to score, for each scored set that has duration limits.
        bad_rows: The problem of each training row that must be excluded.
        scored_problems: By scored set, the problems of rows that are scored nevertheless.
        languages: By scored set, the language of its references, if it is known.
        changed_rules: By scored set, its text rules, if they give other scores than the default rules.
        training_parts: The corpora of the training mix, in order, one entry for each repetition.
    """

    corpora: list[Corpus]
    utterances: list[Utterance]
    scored_sets: dict[str, CorpusSplit]
    splits: dict[str, Mix]
    scored_rows: dict[str, np.ndarray]
    bad_rows: dict[int, Problem]
    scored_problems: dict[str, list[Problem]]
    languages: dict[str, str | None]
    changed_rules: dict[str, str]
    training_parts: list[TrainingPart]

    @property
    def name(self) -> str:
        return " + ".join(get_basename(corpus.uri) for corpus in self.corpora)

    @property
    def fingerprints(self) -> set[str]:
        return {part.fingerprint for split in self.splits.values() for part in split.parts}

    @property
    def about(self) -> str:
        """The distinct descriptions of all its corpora."""
        corpora = [*self.corpora, *(scored_set.corpus for scored_set in self.scored_sets.values())]
        return " ".join(dict.fromkeys(corpus.about for corpus in corpora if corpus.about))


class DatasetBuilder:
    """Builds the datasets of a job, and memoizes what its configurations share.

    Args:
        preparer: Decodes and stores audio. Without one, only the methods that read texts may be called.
        input_directories: Resolves the paths that the job names.
    """

    def __init__(self, preparer: Preparer | None = None, input_directories: InputDirectories | None = None) -> None:
        self.preparer = preparer
        self.input_directories = input_directories or InputDirectories()
        self.corpora: dict[str, Corpus] = {}
        self._layouts: dict[str, str | None] = {}
        self._prepared_splits: dict[_SplitKey, PreparedSplit] = {}
        self._bad_rows: dict[str, dict[int, Problem]] = {}
        self._datasets: dict[str, Dataset] = {}

    def get_languages(self, stages: Sequence[Data], field: str) -> dict[str, list[str]]:
        """Return the languages of `field` in each loaded corpus that `stages` name, by the corpus' URI."""
        paths = dict.fromkeys(path for data in stages for path, _, _ in data.list_splits(include_tests=True))
        return {
            self.corpora[path].uri: resolve_languages(self.corpora[path], path, field, stages)
            for path in paths
            if path in self.corpora
        }

    def load_split(self, data: Data, path: str, split: str, first: int | None = None) -> CorpusSplit:
        """Read `split` of the corpus at `path`, or only its `first` utterances.

        If the corpus has a blind test split and `data.test` is not set, its dev split serves as the test set.
        """
        corpus = self._load_corpus(data, path)
        if split == "test" and data.test is None and has_blind_test(corpus):
            split = "dev"
        reject_blind_test(corpus, split, "Remove it from data.test.", key="data.test")
        if split == "train" and corpus.splits.get(split):
            reject_problems([problem for problem in corpus.problems if not problem.split])
            check_bad_row_fraction(corpus, (), data.max_bad_share)
        else:
            reject_unreadable_rows(corpus, split, ())
        utterances = corpus.splits[split]
        return CorpusSplit(corpus, split, utterances[:first] if first else utterances)

    def load_training_sets(self, data: Data) -> list[CorpusSplit]:
        """Return the train split of each corpus of the mix, once for each repetition."""
        return [self.load_split(data, entry.path, "train") for entry in data.corpora for _ in range(entry.repeat)]

    def load_scored_sets(self, data: Data, include_tests: bool) -> dict[str, CorpusSplit]:
        """Return the dev set and, with `include_tests`, the test sets, by name."""
        scored_sets = {"dev": self.load_split(data, data.dev_corpus, "dev")}
        for test in data.test_sets if include_tests else ():
            test_set = self.load_split(data, test.path or data.dev_corpus, test.split, test.first)
            is_truncated = len(test_set.utterances) < len(test_set.corpus.splits[test_set.split])
            name = test.get_display_name(is_truncated) if test_set.split == test.split else _DEV_AS_TEST_NAME
            if name in (*scored_sets, "train"):
                raise InputError(
                    f"In data.test, the name {name} is taken. Give that set another `name`.", key="data.test"
                )
            scored_sets[name] = replace(test_set, min_seconds=test.min_seconds, max_seconds=test.max_seconds)
        return scored_sets

    def prepare(self, stage: Configuration, last_stage: Configuration) -> Dataset:
        """Return the dataset of `stage`, which is one of the stages that end with `last_stage`."""
        data_settings = [configuration.job.data.model_dump_json() for configuration in last_stage.chain]
        key = f"{data_settings} {len(stage.chain)}"
        if key not in self._datasets:
            self._datasets[key] = self._build_dataset(stage, last_stage)
        return self._datasets[key]

    def prepare_audio(self, splits: list[CorpusSplit], data: Data) -> list[PreparedSplit]:
        """Decode and store the audio of `splits`. All are checked for missing files before any is decoded."""
        assert self.preparer
        new_splits = {split.key: split for split in splits if split.key not in self._prepared_splits}
        writers = {}
        for key, split in new_splits.items():
            if fingerprint := self.input_directories.find_fingerprint(*key):
                self._prepared_splits[key] = PreparedSplit(self.preparer.store, fingerprint)
            else:
                writers[key] = SplitWriter(split.utterances)
                missing_audio = make_missing_audio_problems(split.utterances, writers[key].missing_rows, split.split)
                _check_unreadable_rows(split, missing_audio, data)

        for key, split in new_splits.items():
            if key in writers:
                description = f"Reading the {split.split} audio of {split.corpus.uri}"
                progress.print(description)
                self._prepared_splits[key] = self.preparer.run(writers.pop(key), description)
            problems = self._find_row_problems(split, ()).values()
            _check_unreadable_rows(split, (problem for problem in problems if problem.kind == "unreadable"), data)
        return [self._prepared_splits[split.key] for split in splits]

    def _load_corpus(self, data: Data, path: str) -> Corpus:
        layout = data.get_layout(path)
        if self._layouts.setdefault(path, layout) != layout:
            raise InputError(f"The stages of this job give {path} different layouts. Set the same `layout` in each.")
        if path not in self.corpora:
            self.corpora[path] = self.input_directories.load_corpus(path, data)
        return self.corpora[path]

    def _build_dataset(self, stage: Configuration, last_stage: Configuration) -> Dataset:
        data = stage.job.data
        reference = stage.job.model.purpose.reference
        training_sets = self.load_training_sets(data)
        scored_sets = self.load_scored_sets(data, include_tests=stage is last_stage)
        # No stage may train on a row that any stage is scored on.
        held_out_sets = {
            scored_set.key: scored_set
            for configuration in last_stage.chain
            for scored_set in self.load_scored_sets(configuration.job.data, configuration is last_stage).values()
        }
        for split in (*training_sets, *held_out_sets.values()):
            require_texts(split.corpus, split.split, reference)
        corpus_languages = self._resolve_reference_languages(last_stage, training_sets, reference)
        self.prepare_audio([*held_out_sets.values(), *training_sets], data)

        bad_rows: dict[int, Problem] = {}
        utterances: list[Utterance] = []
        for split in training_sets:
            problems = self._find_bad_rows(split, held_out_sets, data, reference)
            bad_rows |= {len(utterances) + row: problem for row, problem in problems.items()}
            utterances += split.utterances

        splits = {"train": Mix([self._prepared_splits[split.key] for split in training_sets])}
        splits |= {name: Mix([self._prepared_splits[split.key]]) for name, split in scored_sets.items()}
        scored_rows = {
            name: _select_rows_by_duration(name, split, splits[name].samples)
            for name, split in scored_sets.items()
            if split.min_seconds or split.max_seconds
        }
        languages = {name: corpus_languages.get(split.corpus.uri) for name, split in scored_sets.items()}
        return Dataset(
            corpora=list({split.corpus.uri: split.corpus for split in training_sets}.values()),
            utterances=utterances,
            scored_sets=scored_sets,
            splits=splits,
            scored_rows=scored_rows,
            bad_rows=bad_rows,
            scored_problems={
                name: list(self._find_row_problems(split, [reference]).values()) for name, split in scored_sets.items()
            },
            languages=languages,
            changed_rules=_describe_changed_rules(stage, scored_sets, scored_rows, languages),
            training_parts=[
                TrainingPart(split.corpus.uri, len(split.utterances), corpus_languages.get(split.corpus.uri))
                for split in training_sets
            ],
        )

    def _resolve_reference_languages(
        self, last_stage: Configuration, training_sets: list[CorpusSplit], reference: str
    ) -> dict[str, str]:
        """Return the language of the field `reference` by corpus URI, for the corpora that have exactly one."""
        stages = [configuration.job.data for configuration in last_stage.chain]
        # The other field is resolved too, so that a key that contradicts the layout is always rejected.
        languages = {field: self.get_languages(stages, field) for field in TEXT_FIELDS}[reference]
        if reference == "translation":
            reject_mixed_targets({split.corpus.uri: languages[split.corpus.uri] for split in training_sets})
        return {uri: codes[0] for uri, codes in languages.items() if len(codes) == 1}

    def _find_row_problems(self, split: CorpusSplit, fields: Collection[str]) -> dict[int, Problem]:
        return find_row_problems(split.utterances, self._prepared_splits[split.key].index, split.split, fields)

    def _find_bad_rows(
        self, split: CorpusSplit, held_out_sets: dict[_SplitKey, CorpusSplit], data: Data, reference: str
    ) -> dict[int, Problem]:
        """Return the problems of the training rows to exclude. Raise if there are more than `data` allows."""
        prepared = self._prepared_splits[split.key]
        key = f"{split.key} {sorted(held_out_sets)} {data.keep}"
        if key not in self._bad_rows:
            problems = {}
            if "overlap" not in data.keep:
                detector = OverlapDetector(get_text_fields(reference))
                for held_out in held_out_sets.values():
                    held_out_index = self._prepared_splits[held_out.key].index
                    detector.add_scored_set(held_out.corpus.splits[held_out.split], held_out_index)
                problems = detector.find_overlap_problems(split.utterances, prepared.index)
            row_problems = self._find_row_problems(split, [reference])
            problems |= {row: problem for row, problem in row_problems.items() if problem.kind not in data.keep}
            self._bad_rows[key] = dict(sorted(problems.items()))

        # A row that the duration limits exclude anyway does not count toward `data.max_bad_share`.
        seconds = prepared.samples / SAMPLE_RATE
        is_out_of_range = (seconds > 0) & ((seconds < data.min_seconds) | (seconds > data.max_seconds))
        counted_problems = (problem for row, problem in self._bad_rows[key].items() if not is_out_of_range[row])
        check_bad_row_fraction(split.corpus, counted_problems, data.max_bad_share)
        return self._bad_rows[key]


def _check_unreadable_rows(split: CorpusSplit, problems: Iterable[Problem], data: Data) -> None:
    """Allow `data.max_bad_share` of a train split to be unreadable, and no row of a scored split."""
    if split.split == "train":
        check_bad_row_fraction(split.corpus, problems, data.max_bad_share)
    else:
        reject_unreadable_rows(split.corpus, split.split, problems)


def _select_rows_by_duration(name: str, split: CorpusSplit, sample_counts: np.ndarray) -> np.ndarray:
    seconds = sample_counts / SAMPLE_RATE
    rows = np.flatnonzero((seconds >= (split.min_seconds or 0)) & (seconds <= (split.max_seconds or np.inf)))
    if not len(rows):
        raise InputError(
            f"In data.test, no utterance is left in {name}. Widen its min_seconds and max_seconds.", key="data.test"
        )
    return rows


def _describe_changed_rules(
    stage: Configuration,
    scored_sets: dict[str, CorpusSplit],
    scored_rows: dict[str, np.ndarray],
    languages: dict[str, str | None],
) -> dict[str, str]:
    """Return a description of the text rules of each scored set whose scores they change."""
    purpose = stage.job.model.purpose
    changed_rules = {}
    for name, split in scored_sets.items():
        references = split.list_texts(purpose.reference, scored_rows.get(name))
        if purpose.reference == "transcript":
            require_language(languages[name], references, "cased", split.corpus.uri, "data.language")
        if change := select_text_rules(purpose.metrics, references, languages[name]).describe_change():
            changed_rules[name] = change
    return changed_rules
