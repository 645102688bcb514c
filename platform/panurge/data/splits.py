"""Recognizes the names of splits, and assigns a corpus' lists and directories to splits by their names."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

from panurge.data.accounting import mark_unread
from panurge.data.types import SPLITS, UNSPLIT, Corpus, Problem
from panurge.storage.filesystem import Directory
from panurge_models.errors import InputError

_WORDS_BY_SPLIT = {
    "train": ("train", "training", "trainset", "entraînement", "entrainement", "apprentissage"),
    "dev": ("dev", "valid", "validation", "val", "devel", "development", "devset", "développement", "developpement"),
    "test": ("test", "testing", "testset", "tst", "eval", "evaluation", "évaluation"),
}
_SPLIT_BY_WORD = {word: split for split, words in _WORDS_BY_SPLIT.items() for word in words}
_WORD = re.compile(r"[^\W\d_]+")
_PART_NUMBER = re.compile(r"[\W_]*\d*\)?$")
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|tab|txt|xlsx?|ods)$", re.IGNORECASE)
_UNSPLIT_REASON = "its name gives no single split, and other lists are named for theirs"

# Returns the names of one layout's lists in a directory.
ListFinder = Callable[[Directory], list[str]]


class SplitList(NamedTuple):
    """A file that lists the utterances of a split, or a numbered part of them."""

    split: str
    directory: Directory
    name: str

    @property
    def uri(self) -> str:
        return self.directory.get_file_uri(self.name)


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def find_split_in_name(name: str) -> str | None:
    """Return the split that the words of a file or directory name denote, if they denote exactly one."""
    splits = {_SPLIT_BY_WORD[word] for word in _WORD.findall(_normalize_name(name)) if word in _SPLIT_BY_WORD}
    return splits.pop() if len(splits) == 1 else None


def is_split_name(name: str) -> bool:
    return _normalize_name(name) in _SPLIT_BY_WORD


def is_numbered_split_name(name: str) -> bool:
    """Return whether a file or directory is named by a split and at most a number: `dev.csv`, `test2024`."""
    return is_split_name(_PART_NUMBER.sub("", name.partition(".")[0]))


def get_name_pattern(name: str) -> str:
    """Return `name` without its extension, split and part number: `fr_SPLIT` for `fr_train_2.csv`."""
    stem = _normalize_name(name).removesuffix(".gz").rpartition(".")[0]
    pattern = _WORD.sub(lambda word: "SPLIT" if word[0] in _SPLIT_BY_WORD else word[0], stem)
    return _PART_NUMBER.sub("", pattern) if "SPLIT" in pattern else pattern


def _are_numbered_parts(names: list[str]) -> bool:
    """Return whether `names` have distinct stems that differ only by a number."""
    stems = {_TABLE_SUFFIX.sub("", name) for name in names}
    patterns = {re.sub(r"(?<![a-zA-Z0-9])\d+", "0", stem) for stem in stems}
    return len(stems) == len(names) and len(patterns) == 1


def _select_plain_names(names: list[str]) -> list[str]:
    """Drop `train_old` if there is a `train`. Keep `train_2`, which may be a further part or a newer version."""
    numbered_names = list(filter(is_numbered_split_name, names))
    has_plain_name = any(is_split_name(name.partition(".")[0]) for name in numbered_names)
    return numbered_names if has_plain_name else names


def assign_splits(names: Iterable[str], directory: Directory, corpus: Corpus) -> list[tuple[str, str]]:
    """Return (split, name) for each of the files or subdirectories `names` of `directory` that must be read.

    If no name denotes a split, the split is `UNSPLIT`. A split has one name, or numbered parts. Skipped names are
    marked as unread in `corpus`. An ambiguous dev or test split is a problem, and an ambiguous train split an error.
    """
    names_by_split: dict[str, list[str]] = {}
    for name in names:
        names_by_split.setdefault(find_split_in_name(name) or UNSPLIT, []).append(name)
    if len(names_by_split) > 1:
        for name in names_by_split.pop(UNSPLIT, ()):
            mark_unread(corpus, directory.get_file_uri(name), _UNSPLIT_REASON)

    assignments = []
    for split in sorted(names_by_split, key=[*SPLITS, UNSPLIT].index):
        selected = _select_plain_names(names_by_split[split])
        if _are_numbered_parts(selected):
            assignments += [(split, name) for name in selected]
            for name in names_by_split[split]:
                if name not in selected:
                    mark_unread(corpus, directory.get_file_uri(name), f"the {split} split is read from {selected[0]}")
            continue
        message = f"it holds {', '.join(selected[:6])}. Name the one to read, instead of this directory."
        if split in ("train", UNSPLIT):
            raise InputError(f"{directory}: {message}")
        corpus.splits[split] = []
        corpus.problems.append(Problem(directory.uri, message, split))
    return assignments


def list_split_directories(directory: Directory, predicate: Callable[[Directory], object]) -> list[str]:
    """Return the subdirectories of `directory` that are named for a split and satisfy `predicate`."""
    return [name for name in directory.subdirectory_names if find_split_in_name(name) and predicate(directory / name)]


def has_split_lists(directory: Directory, find_lists: ListFinder) -> bool:
    """Return whether a list in `directory`, or a subdirectory that has lists, is named for a split."""
    return any(map(find_split_in_name, find_lists(directory))) or bool(list_split_directories(directory, find_lists))


def find_split_lists(directory: Directory, corpus: Corpus, find_lists: ListFinder) -> list[SplitList]:
    """Return the lists of `directory` or, if none is named for a split, those of its split subdirectories."""
    names = find_lists(directory)
    subdirectory_names = list_split_directories(directory, find_lists)
    if not subdirectory_names or any(map(find_split_in_name, names)):
        return [SplitList(split, directory, name) for split, name in assign_splits(names, directory, corpus)]
    for name in names:
        mark_unread(corpus, directory.get_file_uri(name), _UNSPLIT_REASON)
    split_lists = []
    for split, subdirectory_name in assign_splits(subdirectory_names, directory, corpus):
        subdirectory = directory / subdirectory_name
        for _, name in assign_splits(find_lists(subdirectory), subdirectory, corpus):
            split_lists.append(SplitList(split, subdirectory, name))
    return split_lists


def add_sibling_lists(list_names: list[str], candidates: list[str]) -> list[str]:
    """Return the `candidates` that are in `list_names`, or differ from one of them only by split or part number.

    Such a sibling is read even if it was not recognized, so that its error is raised.
    """

    def get_pattern_and_extension(name: str) -> tuple[str, str]:
        return get_name_pattern(name), name.lower().removesuffix(".gz").rpartition(".")[2]

    patterns = set(map(get_pattern_and_extension, list_names))
    return [name for name in candidates if get_pattern_and_extension(name) in patterns]
