"""Records which lists a reader has read, and why it has skipped others."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from panurge.data.types import Corpus, UnreadList
from panurge.storage.filesystem import get_basename

_READ_URIS: ContextVar[set[str] | None] = ContextVar("read_uris", default=None)


@contextmanager
def track_reads() -> Iterator[set[str]]:
    """Yield the set that collects every URI passed to `mark_read` in this context."""
    token = _READ_URIS.set(uris := set[str]())
    try:
        yield uris
    finally:
        _READ_URIS.reset(token)


def mark_read(uri: str) -> None:
    if (uris := _READ_URIS.get()) is not None:
        uris.add(uri)


def mark_unread(corpus: Corpus, uri: str, reason: str) -> None:
    corpus.unread_lists.append(UnreadList(uri, reason.rstrip(".")))


def is_marked_unread(corpus: Corpus, uri: str) -> bool:
    return any(entry.uri == uri for entry in corpus.unread_lists)


def mark_blind_test(corpus: Corpus, uri: str) -> None:
    """Record that the test list at `uri` has no references, so that it cannot be scored."""
    corpus.splits.setdefault("test", [])
    mark_unread(corpus, uri, "a blind test split: it has no transcripts or translations")


def has_blind_test(corpus: Corpus) -> bool:
    """Return whether the test split exists, and is empty for a reason other than unreadable rows."""
    return corpus.splits.get("test") == [] and not corpus.get_problems("test")


def describe_blind_test(corpus: Corpus) -> str:
    return f"The test split of {get_basename(corpus.uri)} has no references."
