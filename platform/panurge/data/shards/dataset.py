"""Reads a prepared split: a memory-mapped index in the corpus' row order, and shuffled shards of FLAC clips."""

import bisect
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from panurge.data.shards.flac import Clip, decode_clip
from panurge.data.shards.input_cache import fetch_cached_files
from panurge.data.shards.streaming import Shard
from panurge.data.types import Utterance
from panurge.results.store_keys import get_input_prefix
from panurge.storage.base import Store, StoreUnavailableError
from panurge.storage.hashing import compute_file_digest, compute_value_digest
from panurge.storage.local import DirectoryStore
from panurge.storage.manifest import DamagedDataError, delete_prefix, has_manifest, read_manifest
from panurge_models.audio.io import from_pcm
from panurge_models.records import DamagedRecordError

logger = logging.getLogger(__name__)

INDEX_FILE = "index.arrow"
# The Arrow type of each of `Clip._fields`.
_CLIP_COLUMN_TYPES = (pa.int32(), pa.int64(), pa.int64(), pa.bool_(), pa.large_string())


class Row(NamedTuple):
    """The texts of an utterance. The field names are stored, as Arrow columns."""

    id: str
    transcript: str
    translation: str


class _LazyRows(Sequence[Row]):
    """A sequence that calls `read_row` on each access."""

    def __init__(self, row_count: int, read_row: Callable[[int], Row]) -> None:
        self._indices = range(row_count)
        self._read_row = read_row

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        selection = self._indices[index]
        return list(map(self._read_row, selection)) if isinstance(selection, range) else self._read_row(selection)


def get_shards_prefix(fingerprint: str) -> str:
    return f"{get_input_prefix(fingerprint)}/shards"


def format_shard_name(shard_index: int) -> str:
    return f"{shard_index:06d}"


def make_index(
    utterances: Sequence[Utterance], rows_by_shard: list[list[int]], clips_by_shard: Iterable[Sequence[Clip]]
) -> pa.Table:
    """Return a table with each utterance's clip, shard, byte offset in that shard, and texts.

    Args:
        utterances: The split's utterances, in the order of the result.
        rows_by_shard: For each shard, the indices of its utterances, in their stored order.
        clips_by_shard: For each shard, the clips of those utterances.
    """
    clips = list(itertools.chain.from_iterable(clips_by_shard))
    columns = {
        name: pa.array([clip[field_index] for clip in clips], _CLIP_COLUMN_TYPES[field_index])
        for field_index, name in enumerate(Clip._fields)
    }
    row_counts = [len(rows) for rows in rows_by_shard]
    columns["shard"] = pa.array(np.repeat(np.arange(len(rows_by_shard), dtype=np.int32), row_counts))

    # Offsets in the concatenation of all shards, with one more for its end.
    offsets = np.concatenate([[0], np.cumsum(columns["size_bytes"].to_numpy(), dtype=np.int64)])
    shard_offsets = offsets[np.cumsum(row_counts) - row_counts]
    columns["start"] = pa.array(offsets[:-1] - np.repeat(shard_offsets, row_counts))

    stored_order = np.fromiter(itertools.chain.from_iterable(rows_by_shard), np.int64)
    index = pa.table(columns).take(np.argsort(stored_order))
    for name in Row._fields:
        texts = [getattr(utterance, name) for utterance in utterances]
        index = index.append_column(name, pa.array(texts, pa.large_string()))
    return index


def write_index(index: pa.Table, path: Path) -> None:
    with pa.ipc.new_file(str(path), index.schema) as file:
        file.write_table(index.combine_chunks())


def remove_split_if_damaged(store: DirectoryStore, fingerprint: str) -> None:
    """Hash every file of a prepared split, and remove the split on a mismatch so that it is prepared again."""
    prefix = get_shards_prefix(fingerprint)
    if not has_manifest(store, prefix):
        return
    try:
        expected_digests = read_manifest(store, prefix).sha256
        file_names = {key.rpartition("/")[2] for key in store.list_keys(prefix) if not key.endswith(".json")}
        if expected_digests == {name: compute_file_digest(store.root / prefix / name) for name in file_names}:
            return
    except OSError, DamagedDataError, DamagedRecordError:
        logger.debug("Failed to verify %s/%s", store.uri, prefix, exc_info=True)
    delete_prefix(store, prefix)


class PreparedSplit:
    """The split that `store` has under `fingerprint`.

    Attributes:
        index: The table of `make_index`, memory-mapped from the node's cache.
        rows: The texts of each utterance.
        samples: The sample count of each utterance.
        shards: The index of each utterance's shard.
    """

    def __init__(self, store: Store, fingerprint: str) -> None:
        self.store = store
        self.fingerprint = fingerprint
        self._prefix = get_shards_prefix(fingerprint)
        self._digests = read_manifest(store, self._prefix).sha256
        try:
            directory = fetch_cached_files(self._digests[INDEX_FILE][:32], store, self._prefix, [INDEX_FILE])
        except DamagedDataError as error:
            raise self._discard_damaged_file(INDEX_FILE) from error
        self.index = pa.ipc.open_file(pa.memory_map(str(directory / INDEX_FILE))).read_all()
        self.samples = self.index["samples"].to_numpy()
        self.shards = self.index["shard"].to_numpy()
        self._byte_offsets = self.index["start"].to_numpy()
        self._byte_sizes = self.index["size_bytes"].to_numpy()
        self._audio_hashes = self.index["sound"].to_numpy()
        text_columns = [self.index[name] for name in Row._fields]
        self.rows = _LazyRows(len(self.samples), lambda row: Row(*(column[row].as_py() for column in text_columns)))

    @cached_property
    def shard_bytes(self) -> np.ndarray:
        """The size of each shard."""
        return np.bincount(self.shards, self._byte_sizes).astype(np.int64)

    def get_shard(self, shard_index: int) -> Shard:
        name = format_shard_name(shard_index)
        return Shard(self.store, f"{self._prefix}/{name}", self._digests[name], int(self.shard_bytes[shard_index]))

    def read_waveform(self, row: int) -> np.ndarray:
        """Return the verified float32 samples of the utterance at `row`."""
        if not self.samples[row]:
            return np.zeros(0, np.float32)
        shard = self.get_shard(self.shards[row])
        for data in shard.iterate_reads(int(self._byte_offsets[row]), int(self._byte_sizes[row])):
            pcm = decode_clip(data, int(self._audio_hashes[row]))
            if pcm is not None:
                return from_pcm(pcm)
        if shard.read_verified() is not None:
            raise StoreUnavailableError(f"{self.store.uri}/{shard.key} is intact, but a range read of it failed.")
        raise self._discard_damaged_file(format_shard_name(self.shards[row]))

    def list_texts(self, field: str) -> list[str]:
        return self.index[field].to_pylist()

    def _discard_damaged_file(self, name: str) -> DamagedDataError:
        """Delete the file `name`, so that the next run rebuilds it, and return the error to raise."""
        key = f"{self._prefix}/{name}"
        self.store.delete(key)
        return DamagedDataError(f"{self.store.uri}/{key} is missing or damaged. Run the job again to rebuild it.")


class Mix:
    """The concatenation of `parts`, with the interface of a `PreparedSplit`.

    A split that is listed again gets new row and shard indices, and so its own augmentation and shuffled positions.
    """

    def __init__(self, parts: Sequence[PreparedSplit]) -> None:
        self.parts = parts
        fingerprints = [part.fingerprint for part in parts]
        self.fingerprint = fingerprints[0] if len(parts) == 1 else compute_value_digest(fingerprints)
        self._row_offsets = [0, *itertools.accumulate(len(part.rows) for part in parts)]
        self._shard_offsets = [0, *itertools.accumulate(len(part.shard_bytes) for part in parts)]
        self.samples = np.concatenate([part.samples for part in parts])
        self.shards = np.concatenate(
            [part.shards + offset for part, offset in zip(parts, self._shard_offsets[:-1], strict=True)]
        )
        self.rows = _LazyRows(len(self.samples), self._read_row)

    @property
    def shard_bytes(self) -> np.ndarray:
        return np.concatenate([part.shard_bytes for part in self.parts])

    def compute_subset_fingerprint(self, rows: np.ndarray | None) -> str:
        """Return the fingerprint of the distinct `rows`. If they are None or all rows, it is that of the mix."""
        if rows is None or len(rows) == len(self.rows):
            return self.fingerprint
        return compute_value_digest([self.fingerprint, np.asarray(rows).tolist()])

    def locate_row(self, row: int) -> tuple[PreparedSplit, int]:
        """Return the part that has `row`, and the row's index within that part."""
        part_index = bisect.bisect_right(self._row_offsets, row) - 1
        return self.parts[part_index], row - self._row_offsets[part_index]

    def get_shard(self, shard_index: int) -> Shard:
        part_index = bisect.bisect_right(self._shard_offsets, shard_index) - 1
        return self.parts[part_index].get_shard(shard_index - self._shard_offsets[part_index])

    def read_waveform(self, row: int) -> np.ndarray:
        part, part_row = self.locate_row(row)
        return part.read_waveform(part_row)

    def list_texts(self, field: str) -> list[str]:
        return [text for part in self.parts for text in part.list_texts(field)]

    def compute_text_lengths(self, field: str) -> np.ndarray:
        """Return the number of characters in `field` of each row."""
        return np.concatenate([pc.utf8_length(part.index[field]).to_numpy() for part in self.parts])

    def _read_row(self, row: int) -> Row:
        part, part_row = self.locate_row(row)
        return part.rows[part_row]
