"""Turns the entries of one configuration into a `Job`, and continues past mistakes to find the remaining ones."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import ValidationError

from panurge.config.inheritance import check_can_start_from, inherit_model_settings
from panurge.config.key_validation import find_equivalent_key
from panurge.config.mistakes import JobFileError, Mistake, MistakeCollector, is_within
from panurge.config.parsing import Entries, nest_keys
from panurge.config.paths import resolve_paths
from panurge.config.schema.job import Job
from panurge.config.value_errors import convert_validation_error
from panurge.storage import resolve_storage
from panurge_models.errors import InputError
from panurge_models.kinds import KINDS, parse_model_settings
from panurge_models.settings import ModelSettings

ModelFinder = Callable[[str, str], Mapping[str, Any]]
"""Takes the value of `model.init_from` and the store's URI, and returns that model's recorded settings."""

# Valid values that stand in for invalid required keys, so that the other keys can still be checked.
_PLACEHOLDERS = {
    "name": "placeholder",
    "data.corpus": "/",
    "model.kind": "translator",
    "model.encoder": "placeholder/encoder",
}


@dataclass
class JobValidator:
    default_location: str
    """Where to report a mistake in a key that is not set."""
    on_cluster: bool
    find_model: ModelFinder
    lookup_cache: dict[str, Any]
    """The results of filesystem and store lookups, which this class adds to."""
    collector: MistakeCollector
    _model_errors: dict[tuple[str, str], InputError] = field(default_factory=dict)
    """Failed `find_model` calls, which are not repeated for each configuration of a sweep."""

    def validate(self, entries: Entries) -> tuple[Job, Entries]:
        """Return the job that `entries` describe, and those of them that are valid.

        Each invalid entry is reported to `collector` and left out, so the job is only usable if there was none.
        """
        placeholders: dict[str, str] = {}
        while True:
            try:
                return self._build_job(entries, placeholders), entries
            except JobFileError as error:
                self.collector.add(*error.mistakes)
                invalid_keys = [key for mistake in error.mistakes for key in mistake.invalid_keys]
                valid_entries = {key: entry for key, entry in entries.items() if not _is_within_any(key, invalid_keys)}
                required = {key: value for key, value in _PLACEHOLDERS.items() if _is_within_any(key, invalid_keys)}
                if len(valid_entries) == len(entries) and required.keys() <= placeholders.keys():
                    raise  # another attempt would fail in the same way
                entries = valid_entries
                placeholders |= required

    def _build_job(self, entries: Entries, placeholders: Mapping[str, str]) -> Job:
        values = self._resolve_values(entries)
        source = self._find_source_model(values, entries)
        if source:
            values = inherit_model_settings(source, values, entries)
        values = _add_kind_defaults({**placeholders, **values})
        try:
            job = Job.model_validate(nest_keys(values))
        except ValidationError as error:
            raise JobFileError(*convert_validation_error(error, Job, entries, self.default_location)) from error
        if source:
            check_can_start_from(source, job.model, entries, self.default_location)
        return job

    def _resolve_values(self, entries: Entries) -> dict[str, Any]:
        values = {}
        for key, entry in entries.items():
            values[key] = entry.value
            if isinstance(entry.value, str | list):
                query = [key, entry.base_directory, entry.value]
                values[key] = self._look_up(query, partial(resolve_paths, entry, self.on_cluster))
        if "storage" not in values:
            values["storage"] = self._look_up(["storage"], partial(resolve_storage, None))
        return values

    def _find_source_model(self, values: dict[str, Any], entries: Entries) -> ModelSettings | None:
        """Return the settings of the model that `model.init_from` names, if it is set."""
        reference = values.get("model.init_from")
        storage = values["storage"]
        if not isinstance(reference, str) or not isinstance(storage, str):
            return None
        try:
            if reference == values.get("name"):
                raise InputError("a job's own best trial changes as it runs. Give the trial's id, or a new name.")
            if (reference, storage) in self._model_errors:
                raise self._model_errors[reference, storage]
            return parse_model_settings(
                self._look_up([reference, storage], partial(self.find_model, reference, storage))
            )
        except InputError as error:
            self._model_errors[reference, storage] = error
            location = entries["model.init_from"].location
            mistake = Mistake(location, f"model.init_from: {error}", ("model",), depends_on=("storage",))
            raise JobFileError(mistake) from error

    def _look_up(self, query: list[Any], compute: Callable[[], Any]) -> Any:
        cache_key = json.dumps(query, default=str, skipkeys=True)
        if cache_key not in self.lookup_cache:
            self.lookup_cache[cache_key] = compute()
        return self.lookup_cache[cache_key]


def _is_within_any(key: str, sections: list[str]) -> bool:
    return any(is_within(key, section) for section in sections)


def _add_kind_defaults(values: dict[str, Any]) -> dict[str, Any]:
    kind = KINDS.get(str(values.get("model.kind")))
    if kind is None:
        return values
    defaults = kind.settings.job_defaults(values)
    return {key: value for key, value in defaults.items() if find_equivalent_key(key) not in values} | values
