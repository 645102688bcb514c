"""Collects a job file's mistakes, so that all are reported at once and none is a consequence of another.

Validation goes on after a mistake, without the keys that it invalidates. A later check that reads one of those keys
sees a default instead of what the user meant, so its finding is not reported.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from panurge_models.errors import InputError

ALL_KEYS = ""
"""The root section, which contains every key."""


@dataclass(frozen=True)
class Mistake:
    location: str
    """`FILE:LINE`, or a description of an override."""
    message: str
    invalid_keys: tuple[str, ...] = ()
    """The keys or sections whose intended values are unknown because of this mistake."""
    depends_on: tuple[str, ...] = ()
    """The other keys or sections that were read to find this mistake."""

    def __str__(self) -> str:
        return f"{self.location}: {self.message}"


class JobFileError(InputError):
    """One or more mistakes in a job file or its overrides. The message has one line for each."""

    def __init__(self, *mistakes: Mistake) -> None:
        super().__init__("\n".join(str(mistake) for mistake in mistakes))
        self.mistakes = mistakes

    def __reduce__(self) -> tuple[type[JobFileError], tuple[Mistake, ...]]:
        return type(self), self.mistakes


def make_error(location: str, message: str, *invalid_keys: str) -> JobFileError:
    """Return the error for a single mistake that depends on no other key."""
    return JobFileError(Mistake(location, message, invalid_keys))


def is_within(key: str, section: str) -> bool:
    """Return whether `key` is `section` itself or lies under it."""
    return section in (ALL_KEYS, key) or key.startswith(f"{section}.")


class MistakeCollector:
    def __init__(self, mistakes: Iterable[Mistake] = ()) -> None:
        self._mistakes = dict.fromkeys(mistakes)  # an ordered set: each configuration of a sweep finds the same ones

    @property
    def mistakes(self) -> list[Mistake]:
        return list(self._mistakes)

    def add(self, *mistakes: Mistake) -> None:
        self._mistakes.update(dict.fromkeys(mistakes))

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record a `JobFileError` that ends the block, and continue after the block."""
        try:
            yield
        except JobFileError as error:
            self.add(*error.mistakes)

    @contextmanager
    def raise_on_exit(self) -> Iterator[None]:
        """Raise the collected mistakes when the block ends, together with a `JobFileError` that ends it early."""
        try:
            yield
        except JobFileError as error:
            self.add(*error.mistakes)
            raise self.build_error() from error
        if self._mistakes:
            raise self.build_error()

    def build_error(self) -> JobFileError:
        """Return an error that lists the mistakes by file and line, without those that may follow from another."""
        reported = [mistake for mistake in self._mistakes if not mistake.depends_on]
        invalid_keys = {key for mistake in reported for key in mistake.invalid_keys}
        for mistake in self._mistakes:
            if mistake.depends_on:
                if not _has_overlap(mistake.depends_on, invalid_keys):
                    reported.append(mistake)
                invalid_keys.update(mistake.invalid_keys)
        distinct = {str(mistake): mistake for mistake in reported}
        return JobFileError(*sorted(distinct.values(), key=_get_sort_key))


def _has_overlap(first_keys: Iterable[str], second_keys: set[str]) -> bool:
    return any(is_within(first, second) or is_within(second, first) for first in first_keys for second in second_keys)


def _get_sort_key(mistake: Mistake) -> tuple[bool, str, int]:
    """Order by file and line, with the overrides last."""
    path, _, line = mistake.location.rpartition(":")
    if line.isdecimal():
        return False, path, int(line)
    return True, "", 0
