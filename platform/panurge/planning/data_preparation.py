"""Runs the preparation of a corpus: on Ray Data if it is large, and otherwise in local threads."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from filelock import FileLock

from panurge.cluster.threads import map_in_threads
from panurge.data.accounting import has_blind_test
from panurge.data.executors import MapFunction, make_lazy_map
from panurge.data.shards.dataset import PreparedSplit, remove_split_if_damaged
from panurge.data.shards.writer import SplitWriter, revise_fingerprint
from panurge.data.types import Corpus
from panurge.data.validation import find_row_problems, make_missing_audio_problems, reject_unreadable_rows
from panurge.reports.console import progress
from panurge.results.store_keys import get_input_prefix
from panurge.storage.base import Store
from panurge.storage.cache_eviction import ensure_capacity, get_cache_root, make_capacity_error, pin_entry
from panurge.storage.filesystem import FileStamp, FileStamps, is_readable, read_stamp
from panurge.storage.local import DirectoryStore, DirectoryStoreError
from panurge_models.errors import InputError

# Below both limits, local threads finish before Ray's workers have started.
_LARGE_UTTERANCES = 5000
_LARGE_BYTES = 5e8
_COLUMN_LAYOUTS = ("tsv", "csv", "jsonl", "audiofolder", "parquet", "table", "xlsx", "json", "elan", "textgrid", "srt")
_SAMPLED_FILE_COUNT = 20
_PROGRESS_INTERVAL_SECONDS = 30

# Returns the ids of the nodes on which the given predicate is true.
NodeFinder = Callable[[Callable[[], bool]], list[str]]


def with_progress_logging(map_function: MapFunction, description: str) -> MapFunction:
    """Wrap `map_function` so that it periodically prints `description` and the number of finished tasks."""

    def map_with_progress(function: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
        last_print_time = time.monotonic()
        for done_count, result in enumerate(map_function(function, items), 1):
            if time.monotonic() > last_print_time + _PROGRESS_INTERVAL_SECONDS:
                progress.print(f"{description}: {done_count} of {len(items)} tasks")
                last_print_time = time.monotonic()
            yield result

    return map_with_progress


@contextmanager
def create_shared_filesystem_check(stores: list[Store], stamps: FileStamps) -> Iterator[Callable[[], bool]]:
    """Yield a picklable predicate: whether the calling node sees `stores`, and the same files as `stamps` describe."""
    stride = len(stamps) // _SAMPLED_FILE_COUNT + 1
    sampled_items = itertools.islice(stamps.items(), 0, None, stride)
    sampled_stamps = {uri: stamp for uri, stamp in sampled_items if stamp and is_readable(uri)}
    probe_key = f"probe-{uuid.uuid4().hex}"
    try:
        for store in stores:
            store.write(probe_key, b"")
        yield partial(_has_shared_filesystem, stores, probe_key, sampled_stamps)
    finally:
        for store in stores:
            store.delete(probe_key)


def _has_shared_filesystem(stores: list[Store], probe_key: str, stamps: dict[str, FileStamp]) -> bool:
    if any(store.read(probe_key) is None for store in stores):
        return False
    return all(read_stamp(uri) == stamp and is_readable(uri) for uri, stamp in stamps.items())


@dataclass(frozen=True)
class Preparer:
    """Decides where the tasks that read a corpus run.

    Attributes:
        store: Receives the prepared splits.
        find_nodes: Finds the Ray nodes that can run tasks. None if there is no Ray.
        extra_stores: Other stores that the tasks write to.
    """

    store: Store
    find_nodes: NodeFinder | None = None
    extra_stores: tuple[Store, ...] = ()

    def select_map_function(self, stamps: FileStamps, utterance_count: int) -> MapFunction:
        """Return a `map` for tasks that read the files of `stamps`. Ray starts only when it is first needed."""
        total_bytes = sum(stamp.size_bytes for stamp in stamps.values() if stamp)
        is_large = utterance_count >= _LARGE_UTTERANCES or total_bytes >= _LARGE_BYTES
        find_nodes = self.find_nodes
        if not is_large or not find_nodes:
            return map_in_threads

        def create_executor() -> MapFunction:
            from panurge.cluster.ray_data import RayDataExecutor

            with create_shared_filesystem_check([self.store, *self.extra_stores], stamps) as has_shared_filesystem:
                node_ids = find_nodes(has_shared_filesystem)
            return RayDataExecutor(node_ids) if node_ids else map_in_threads

        return make_lazy_map(create_executor)

    def run(self, writer: SplitWriter, description: str) -> PreparedSplit:
        map_function = self.select_map_function(writer.stamps, len(writer.utterances))
        return writer.run(self.store, with_progress_logging(map_function, description))


def prepare_scored_split(corpus: Corpus, split: str, first: int | None, field: str) -> PreparedSplit:
    """Prepare `split`, or its `first` utterances, in this machine's cache: for commands that have no store.

    `field` is the text that the split will be scored against.
    """
    reject_blind_test(corpus, split, "Score the dev split, with --split dev.")
    utterances = corpus.splits.get(split, [])[:first]
    writer = SplitWriter(utterances)
    reject_unreadable_rows(corpus, split, make_missing_audio_problems(utterances, writer.missing_rows, split))
    require_texts(corpus, split, field)
    prepared = _prepare_in_cache(writer, with_progress_logging(map_in_threads, f"Reading {split}"))
    reject_unreadable_rows(corpus, split, find_row_problems(utterances, prepared.index, split, ()).values())
    return prepared


def _prepare_in_cache(writer: SplitWriter, map_function: MapFunction) -> PreparedSplit:
    store = DirectoryStore(get_cache_root())
    original_fingerprint = writer.compute_fingerprint(map_function)
    # Only decoding shows which of the two the split has.
    fingerprints = [original_fingerprint, revise_fingerprint(original_fingerprint)]
    for fingerprint in fingerprints:
        pin_entry(store.root / get_input_prefix(fingerprint))
    ensure_capacity(0)
    try:
        # Without the lock, a process that found damage could delete the split that another has just rebuilt.
        with FileLock(store.root / f"{get_input_prefix(original_fingerprint)}.lock"):
            for fingerprint in fingerprints:
                remove_split_if_damaged(store, fingerprint)
            return writer.run(store, map_function)
    except (DirectoryStoreError, OSError) as error:
        raise make_capacity_error(error.__cause__ or error) from error


def reject_blind_test(corpus: Corpus, split: str, advice: str, key: str | None = None) -> None:
    """Raise an `InputError` for the job key `key`, ending with `advice`, if `split` is a test without references."""
    if split == "test" and has_blind_test(corpus):
        raise InputError(f"The test split of {corpus.uri} has no references, so it cannot be scored. {advice}", key=key)


def require_texts(corpus: Corpus, split: str, field: str) -> None:
    """Raise `InputError` if `field` is empty in every utterance of `split`."""
    if any(getattr(utterance, field) for utterance in corpus.splits[split]):
        return
    message = f"The {split} split of {corpus.uri} has no {field}s."
    if corpus.layout in _COLUMN_LAYOUTS:
        message += f" If a column has them, name it in data.columns.{field}."
    raise InputError(message)
