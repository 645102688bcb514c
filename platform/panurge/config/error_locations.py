"""Adds the job file's name and line to errors that are raised after the file has been loaded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from panurge.config.label_loading import LoadedLabelJob
from panurge.config.loading import LoadedJob
from panurge.config.mistakes import JobFileError, make_error
from panurge.storage import open_store
from panurge.storage.base import Store, StoreError
from panurge_models.errors import InputError


class HasKeyLocations(Protocol):
    """A `Configuration` or a `LoadedLabelJob`."""

    @property
    def key_locations(self) -> Mapping[str, str]: ...


@contextmanager
def annotate_error_location(configuration: HasKeyLocations, *fallback_keys: str) -> Iterator[None]:
    """Prefix an `InputError` or `StoreError` from the block with the location of the key at fault.

    That key is the error's `key` if `configuration` sets it, or else the first of `fallback_keys` that it sets.
    """
    try:
        yield
    except JobFileError:  # it already has its location
        raise
    except (InputError, StoreError) as error:
        error_key = error.key if isinstance(error, InputError) else None
        for key in (error_key, *fallback_keys):
            if key is not None and key in configuration.key_locations:
                raise make_error(configuration.key_locations[key], str(error), key) from error
        raise InputError(str(error), key=error_key) from error


def open_writable_store(loaded: LoadedJob | LoadedLabelJob) -> Store:
    """Open the job's store and check that it is writable. An error gives the location of `storage`."""
    configuration = loaded.configurations[0] if isinstance(loaded, LoadedJob) else loaded
    with annotate_error_location(configuration, "storage"):
        store = open_store(loaded.job.storage)
        store.check_writable()
    return store
