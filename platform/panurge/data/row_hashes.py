"""Hashes of a training set's audio and texts. Overlap with dev and test is found from them, without the corpus."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from panurge.data.text_overlap import TextHashes, collapse_ngrams, hash_sentences, hash_texts
from panurge_models.errors import InputError

# The names of the stored arrays. Those of a text field are `FIELD.NAME`.
_AUDIO_KEY = "sounds"
_REDACTED_KEY = "redacted"
_SENTENCES_KEY = "sentences"


@dataclasses.dataclass(frozen=True)
class RowHashes:
    audio_hashes: np.ndarray
    """The hash of each row's samples."""
    texts: dict[str, TextHashes]
    """The n-gram hashes of each text field."""
    sentence_hashes: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """By text field, a hash of each sentence of the rows that have several. Redaction keeps them."""
    is_redacted: bool = False

    @classmethod
    def from_index(cls, index: pa.Table, fields: Collection[str], include_sentences: bool = False) -> Self:
        """Hash the audio and the text `fields` of a prepared split's `index`."""
        texts = {field: hash_texts(index[field]) for field in fields}
        sentence_hashes = {field: hash_sentences(index[field].to_pylist()) for field in fields if include_sentences}
        return cls(index["sound"].to_numpy(), texts, sentence_hashes)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        try:
            arrays = load_file(path)
            texts = {}
            sentence_hashes = {}
            for field in sorted({name.partition(".")[0] for name in arrays} - {_AUDIO_KEY, _REDACTED_KEY}):
                texts[field] = TextHashes(*(arrays[f"{field}.{name}"] for name in TextHashes._fields))
                if f"{field}.{_SENTENCES_KEY}" in arrays:
                    sentence_hashes[field] = arrays[f"{field}.{_SENTENCES_KEY}"]
            return cls(arrays[_AUDIO_KEY], texts, sentence_hashes, is_redacted=_REDACTED_KEY in arrays)
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{path} is damaged: {error}. Pull the model again.") from error

    def redact_texts(self) -> Self:
        """Return hashes that may be published: they confirm a guessed text, but do not spell one out."""
        texts = {field: collapse_ngrams(hashes) for field, hashes in self.texts.items()}
        return dataclasses.replace(self, texts=texts, is_redacted=True)

    def write_file(self, path: Path) -> None:
        arrays = {_AUDIO_KEY: self.audio_hashes}
        for field, hashes in self.texts.items():
            arrays |= {f"{field}.{name}": array for name, array in hashes._asdict().items()}
        arrays |= {f"{field}.{_SENTENCES_KEY}": array for field, array in self.sentence_hashes.items()}
        if self.is_redacted:
            arrays[_REDACTED_KEY] = np.zeros(0, np.uint8)
        save_file(arrays, path)
