"""Resolves the directories that a job names: to their staged copies in the store, or else to local paths."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from panurge.config.schema.data import Data
from panurge.data.registry import read_corpus
from panurge.data.shards.input_cache import fetch_input
from panurge.data.types import Corpus
from panurge.storage.base import Store

CORPUS_ADAPTER = TypeAdapter(Corpus)
CORPUS_FILE = "corpus.json"


class StagedInput(BaseModel):
    """A directory that the submitting machine has uploaded to the store."""

    digest: str
    """The digest of its files or, for a corpus, of its `CORPUS_FILE`."""
    splits: dict[str, str] = {}
    """For a corpus, the fingerprint of each prepared split, by `format_split_key`."""


def format_split_key(split: str, utterance_count: int) -> str:
    return f"{split}/{utterance_count}"


@dataclass
class InputDirectories:
    """`staged_inputs` maps a path in the job to its copy in `store`. Any other path is read on this machine."""

    store: Store | None = None
    staged_inputs: dict[str, StagedInput] = field(default_factory=dict)

    @property
    def input_digests(self) -> list[str]:
        return [digest for staged in self.staged_inputs.values() for digest in (staged.digest, *staged.splits.values())]

    def resolve_directory(self, path: str) -> Path:
        if self.store and path in self.staged_inputs:
            return fetch_input(self.store, self.staged_inputs[path].digest)
        return Path(path)

    def load_corpus(self, path: str, data: Data) -> Corpus:
        if path not in self.staged_inputs:
            return read_corpus(path, data.segmentation, data.columns.mapping, data.get_layout(path))
        return CORPUS_ADAPTER.validate_json((self.resolve_directory(path) / CORPUS_FILE).read_bytes())

    def find_fingerprint(self, path: str, split: str, utterance_count: int) -> str | None:
        """Return the fingerprint of a split that the submitting machine prepared, or None if `path` is not staged."""
        if path not in self.staged_inputs:
            return None
        return self.staged_inputs[path].splits[format_split_key(split, utterance_count)]
