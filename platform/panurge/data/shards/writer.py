"""Decodes a split's audio once, into shuffled shards of 16 kHz mono in a store.

A recording with one utterance is decoded directly into its shard. The utterances of a longer recording go to many
shards, so it is first cut into a *piece*: a temporary object in the store, from which those shards read their clips.
A shard or a piece is complete once its JSON record exists.

A split's fingerprint is a digest of its rows and files. If the decoder gives any row other samples than its version 1
did, the split has a revised fingerprint instead. Only decoding shows that, so such a split's preparation restarts once.

Several drivers may prepare one split at the same time, without a lock: they write the same objects.
"""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from panurge.data.executors import MapFunction, batch_by_weight
from panurge.data.shards.audio_loading import MISSING_AUDIO_MESSAGE, Cut, DecodedAudio, decode_cuts
from panurge.data.shards.checksums import UNREADABLE_DIGEST, compute_cached_digests, is_unchanged
from panurge.data.shards.dataset import (
    INDEX_FILE,
    PreparedSplit,
    format_shard_name,
    get_shards_prefix,
    make_index,
    write_index,
)
from panurge.data.shards.flac import Clip, EncodedClip, encode_clip
from panurge.data.shards.streaming import is_streamed
from panurge.data.types import Utterance
from panurge.results.records import read_record
from panurge.results.store_keys import get_input_prefix
from panurge.storage.base import Store, StoreError
from panurge.storage.cache_eviction import open_scratch_directory, translate_cache_errors
from panurge.storage.filesystem import FileStamp, read_stamps
from panurge.storage.hashing import compute_file_digest, compute_list_digest, compute_value_digest
from panurge.storage.manifest import Manifest, get_manifest_key
from panurge_models.audio.io import DECODER_VERSION
from panurge_models.errors import InputError
from panurge_models.records import Record

logger = logging.getLogger(__name__)

# This and the order of `assign_rows_to_shards` determine every update of every stored trial, and must not change.
_UTTERANCES_PER_SHARD = 128
_UTTERANCES_PER_PIECE = 512
_SECONDS_PER_PIECE = 1800
_MAX_CONCURRENT_REQUESTS = 16
_MAX_ATTEMPTS = 3
# An empty object under a split's prefix: all of its stored samples are those that this decoder version gives.
_DECODER_MARKER = f"decoder-{DECODER_VERSION}"
# An empty object under a split's prefix: its manifest may predate a rebuilt shard. The manifest itself is never
# deleted, since a concurrent run may be reading it.
_REPAIR_MARKER = "repairing"
_MISSING_CLIP = Clip(flaw=MISSING_AUDIO_MESSAGE)


class _RevisedAudioError(Exception):
    """The split needs its revised fingerprint."""


class _ConcurrentDeletionError(StoreError):
    """Another process deleted an object after this one listed it."""


class _ClipsRecord(Record):
    """The record of a shard or a piece: its checksum, and its clips in their stored order."""

    sha256: str
    clips: list[Clip]
    decoder_version: int = 1


class _ClipInPiece(NamedTuple):
    piece_key: str
    byte_offset: int
    clip: Clip


# Where a task finds a row's audio. None if the row's file is missing.
type _ClipSource = Cut | _ClipInPiece | None


class _Task(NamedTuple):
    """Writes one shard or piece.

    Attributes:
        key: The object to write.
        sources: The source of each of its clips.
        files: For each file that it decodes, the stamp and digest from which the fingerprint was computed.
    """

    key: str
    sources: list[_ClipSource]
    files: dict[str, tuple[FileStamp | None, str]]


type _TaskRunner = Callable[[list[str], list[_Task]], list[_ClipsRecord]]


def revise_fingerprint(fingerprint: str) -> str:
    return compute_value_digest([fingerprint, DECODER_VERSION])


def assign_rows_to_shards(row_count: int) -> list[list[int]]:
    """Return the rows of each shard, in a pseudorandom order that depends only on `row_count`."""
    shuffled_rows = sorted(range(row_count), key=lambda row: hashlib.sha256(str(row).encode()).digest())
    return [
        shuffled_rows[start : start + _UTTERANCES_PER_SHARD] for start in range(0, row_count, _UTTERANCES_PER_SHARD)
    ]


class SplitWriter:
    """Prepares the split that consists of `utterances`. Each `map_function` runs the tasks that read audio files."""

    def __init__(self, utterances: Sequence[Utterance]) -> None:
        self.utterances = utterances
        self.stamps = read_stamps(utterance.audio for utterance in utterances)
        self._missing_uris = {uri for uri, stamp in self.stamps.items() if not stamp}
        self._digests: dict[str, str] = {}

    @property
    def missing_rows(self) -> list[int]:
        """The rows whose audio file is missing, which is known before any is decoded."""
        if not self._missing_uris:
            return []
        return [row for row, utterance in enumerate(self.utterances) if utterance.audio in self._missing_uris]

    def compute_fingerprint(self, map_function: MapFunction) -> str:
        """Hash the audio files, and return the split's unrevised fingerprint."""
        self._digests = compute_cached_digests(self.stamps, map_function)
        self._missing_uris = {uri for uri, digest in self._digests.items() if digest == UNREADABLE_DIGEST}
        return compute_list_digest(map(self._get_hashed_fields, self.utterances))

    def inspect_audio(self, map_function: MapFunction) -> pa.Table:
        """Decode every row, and return an index with the clips that `run` would store. Nothing is stored."""
        row_batches = list(self._batch_rows(self._group_rows_by_source()))
        clip_batches = map_function(_inspect_cuts, [self._list_cuts(rows) for rows in row_batches])
        missing_rows = self.missing_rows
        missing_clips = [_MISSING_CLIP] * len(missing_rows)
        return make_index(self.utterances, [*row_batches, missing_rows], [*clip_batches, missing_clips])

    def run(self, store: Store, map_function: MapFunction = map) -> PreparedSplit:
        """Write the objects of the split that `store` lacks, and open it."""
        fingerprint = self.compute_fingerprint(map_function)
        for _ in range(_MAX_ATTEMPTS - 1):
            try:
                return self._prepare(store, map_function, fingerprint)
            except _ConcurrentDeletionError:
                # Usually another driver has finished the split and deleted its pieces, which a new listing shows.
                logger.debug("Restarting the preparation of %s", fingerprint, exc_info=True)
        return self._prepare(store, map_function, fingerprint)

    def _get_hashed_fields(self, utterance: Utterance) -> tuple[Any, ...]:
        fields = (
            utterance.id,
            self._digests[utterance.audio],
            utterance.offset_seconds,
            utterance.duration_seconds,
            utterance.transcript,
            utterance.translation,
        )
        # These two are hashed only if set, so that splits from before they existed keep their fingerprints.
        if utterance.part or utterance.channel is not None:
            return (*fields, utterance.part, utterance.channel)
        return fields

    def _prepare(self, store: Store, map_function: MapFunction, fingerprint: str) -> PreparedSplit:
        revised_fingerprint = revise_fingerprint(fingerprint)
        if not store.list_keys(get_input_prefix(revised_fingerprint)):
            try:
                return self._write_split(store, map_function, fingerprint, allows_revised=False)
            except _RevisedAudioError:
                logger.debug("The split %s has revised audio, and becomes %s", fingerprint, revised_fingerprint)
        return self._write_split(store, map_function, revised_fingerprint, allows_revised=True)

    def _write_split(
        self, store: Store, map_function: MapFunction, fingerprint: str, allows_revised: bool
    ) -> PreparedSplit:
        split_prefix = get_input_prefix(fingerprint)
        shards_prefix = get_shards_prefix(fingerprint)
        pieces_prefix = f"{split_prefix}/pieces"
        decoder_marker_key = f"{split_prefix}/{_DECODER_MARKER}"
        repair_marker_key = f"{split_prefix}/{_REPAIR_MARKER}"
        manifest_key = get_manifest_key(shards_prefix)
        shard_count = math.ceil(len(self.utterances) / _UTTERANCES_PER_SHARD)
        shard_keys = [f"{shards_prefix}/{format_shard_name(index)}" for index in range(shard_count)]

        stored_keys = set(store.list_keys(split_prefix))
        if decoder_marker_key not in stored_keys and _has_outdated_records(store, stored_keys):
            self._check_unrevised(map_function)
            store.write(decoder_marker_key, b"")

        has_all_keys = stored_keys.issuperset([*shard_keys, f"{shards_prefix}/{INDEX_FILE}", manifest_key])
        if not has_all_keys or repair_marker_key in stored_keys:
            if manifest_key in stored_keys:
                store.write(repair_marker_key, b"")
            rows_by_shard = assign_rows_to_shards(len(self.utterances))
            pending_shards = {
                key: rows
                for key, rows in zip(shard_keys, rows_by_shard, strict=True)
                if not _is_complete(key, stored_keys)
            }
            pending_rows = {row for rows in pending_shards.values() for row in rows}
            run_tasks = partial(_run_tasks, store, map_function, allows_revised)
            sources = self._write_pieces(run_tasks, pieces_prefix, stored_keys, pending_rows)
            tasks = [self._make_task(key, [sources[row] for row in rows]) for key, rows in pending_shards.items()]
            records = run_tasks(shard_keys, tasks)
            store.write(decoder_marker_key, b"")
            self._write_index_and_manifest(store, shards_prefix, rows_by_shard, records)
            store.delete(repair_marker_key)

        for key in store.list_keys(pieces_prefix):
            store.delete(key)
        return PreparedSplit(store, fingerprint)

    def _check_unrevised(self, map_function: MapFunction) -> None:
        """Decode every row without storing it, and raise `_RevisedAudioError` at the first revised one."""
        cut_batches = [self._list_cuts(rows) for rows in self._batch_rows(self._group_rows_by_source())]
        if any(map_function(_has_revised_audio, cut_batches)):
            raise _RevisedAudioError

    def _list_cuts(self, rows: list[int]) -> list[Cut]:
        return [Cut.from_utterance(self.utterances[row]) for row in rows]

    def _make_task(self, key: str, sources: list[_ClipSource]) -> _Task:
        uris = (source.audio for source in sources if isinstance(source, Cut))
        return _Task(key, sources, {uri: (self.stamps[uri], self._digests[uri]) for uri in uris})

    def _group_rows_by_source(self) -> list[list[int]]:
        """Group the rows that have a file by `Cut.source`."""
        rows_by_source = defaultdict(list)
        for row, utterance in enumerate(self.utterances):
            if utterance.audio not in self._missing_uris:
                rows_by_source[Cut.from_utterance(utterance).source].append(row)
        return list(rows_by_source.values())

    def _batch_rows(self, row_groups: Iterable[list[int]]) -> Iterator[list[int]]:
        """Concatenate consecutive `row_groups` into batches of about the size of a piece."""

        def compute_weight(rows: list[int]) -> float:
            seconds = sum(self.utterances[row].duration_seconds or 0 for row in rows)
            return len(rows) / _UTTERANCES_PER_PIECE + seconds / _SECONDS_PER_PIECE

        for batch in batch_by_weight(row_groups, compute_weight):
            yield [row for rows in batch for row in rows]

    def _write_pieces(
        self, run_tasks: _TaskRunner, prefix: str, stored_keys: set[str], pending_rows: set[int]
    ) -> list[_ClipSource]:
        """Write the pieces that hold any of `pending_rows`, and return the source of every row of the split."""
        sources: list[_ClipSource] = [
            None if utterance.audio in self._missing_uris else Cut.from_utterance(utterance)
            for utterance in self.utterances
        ]
        multi_row_groups = (rows for rows in self._group_rows_by_source() if len(rows) > 1)
        # A piece is named by its rows: a copy of the corpus may have two files where this one has one.
        rows_by_piece = {
            f"{prefix}/{compute_list_digest(rows)}": rows
            for rows in self._batch_rows(multi_row_groups)
            if pending_rows.intersection(rows)
        }
        tasks = [
            self._make_task(key, [sources[row] for row in rows])
            for key, rows in rows_by_piece.items()
            if not _is_complete(key, stored_keys)
        ]
        records = run_tasks(list(rows_by_piece), tasks)
        for (key, rows), record in zip(rows_by_piece.items(), records, strict=True):
            byte_offset = 0
            for row, clip in zip(rows, record.clips, strict=True):
                sources[row] = _ClipInPiece(key, byte_offset, clip)
                byte_offset += clip.size_bytes
        return sources

    def _write_index_and_manifest(
        self, store: Store, prefix: str, rows_by_shard: list[list[int]], records: list[_ClipsRecord]
    ) -> None:
        index = make_index(self.utterances, rows_by_shard, [record.clips for record in records])
        digests = {format_shard_name(shard_index): record.sha256 for shard_index, record in enumerate(records)}
        with open_scratch_directory() as scratch:
            index_path = scratch / INDEX_FILE
            with translate_cache_errors():
                write_index(index, index_path)
            store.upload(index_path, f"{prefix}/{INDEX_FILE}")
            digests[INDEX_FILE] = compute_file_digest(index_path)
        store.write(get_manifest_key(prefix), Manifest(sha256=digests).to_bytes())


def _get_record_key(key: str) -> str:
    return f"{key}.json"


def _is_complete(key: str, stored_keys: Collection[str]) -> bool:
    return key in stored_keys and _get_record_key(key) in stored_keys


def _has_outdated_records(store: Store, stored_keys: set[str]) -> bool:
    """Return whether an earlier decoder version wrote any shard or piece among `stored_keys`."""

    def is_outdated(key: str) -> bool:
        record = read_record(store, _get_record_key(key), _ClipsRecord)
        return record is not None and record.decoder_version < DECODER_VERSION

    pool = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS)
    try:
        return any(pool.map(is_outdated, [key for key in stored_keys if _is_complete(key, stored_keys)]))
    finally:
        pool.shutdown(cancel_futures=True)


def _has_revised_audio(cuts: list[Cut]) -> bool:
    return any(audio.is_revised for _, audio in decode_cuts(cuts))


def _read_listed_record(store: Store, key: str) -> _ClipsRecord:
    record = read_record(store, _get_record_key(key), _ClipsRecord)
    if record is None:
        raise _ConcurrentDeletionError(
            f"Another process deleted a part of {store.uri}/{key} while it was being prepared. Run again."
        )
    return record


def _run_tasks(
    store: Store, map_function: MapFunction, allows_revised: bool, keys: list[str], tasks: list[_Task]
) -> list[_ClipsRecord]:
    """Run `tasks`, which write those of `keys` that the store lacks, and return the records of all `keys`."""
    records = {}
    for task, record in zip(tasks, map_function(partial(_run_task, store, allows_revised), tasks), strict=True):
        if record is None:
            raise _RevisedAudioError
        records[task.key] = record
    existing_keys = [key for key in keys if key not in records]
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        records.update(zip(existing_keys, pool.map(partial(_read_listed_record, store), existing_keys), strict=True))
    return [records[key] for key in keys]


def _encode_audio(audio: DecodedAudio) -> EncodedClip:
    return EncodedClip(Clip(flaw=audio.error)) if audio.error else encode_clip(audio.pcm)


def _inspect_cuts(cuts: list[Cut]) -> list[Clip]:
    clips = {cut_index: _encode_audio(audio).clip for cut_index, audio in decode_cuts(cuts)}
    return [clips[cut_index] for cut_index in range(len(cuts))]


def _run_task(store: Store, allows_revised: bool, task: _Task) -> _ClipsRecord | None:
    """Store a shard or a piece. Store nothing and return None if it has revised audio and `allows_revised` is False."""
    encoded_clips = [EncodedClip(_MISSING_CLIP)] * len(task.sources)

    cuts = {position: source for position, source in enumerate(task.sources) if isinstance(source, Cut)}
    cut_positions = list(cuts)
    is_revised = False
    for cut_index, audio in decode_cuts(list(cuts.values())):
        encoded_clips[cut_positions[cut_index]] = _encode_audio(audio)
        is_revised |= audio.is_revised
    for uri, (stamp, digest) in task.files.items():
        if not is_unchanged(uri, stamp, digest):
            raise InputError(f"{uri} changed while it was read. Run again.")
    if is_revised and not allows_revised:
        return None

    piece_clips = {position: source for position, source in enumerate(task.sources) if isinstance(source, _ClipInPiece)}
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS if is_streamed(store) else 1) as pool:
        reads = pool.map(partial(_read_from_piece, store), piece_clips.values())
        for (position, source), data in zip(piece_clips.items(), reads, strict=True):
            if data is None:  # another driver has finished the split, and deleted its pieces
                return _read_listed_record(store, task.key)
            encoded_clips[position] = EncodedClip(source.clip, data)

    content = b"".join(encoded.data for encoded in encoded_clips)
    record = _ClipsRecord(
        sha256=hashlib.sha256(content).hexdigest(),
        clips=[encoded.clip for encoded in encoded_clips],
        decoder_version=DECODER_VERSION,
    )
    store.write(task.key, content)
    store.write(_get_record_key(task.key), record.model_dump_json().encode())
    return record


def _read_from_piece(store: Store, source: _ClipInPiece) -> bytes | None:
    if not source.clip.size_bytes:
        return b""
    return store.read_range(source.piece_key, source.byte_offset, source.clip.size_bytes)
