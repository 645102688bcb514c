"""Loads a labelling job, which has a `label` section in place of `data` and `model`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from panurge.config.key_validation import find_similar_key, is_replaced_by, list_keys, list_sections
from panurge.config.merging import parse_override_layers, read_file_layers
from panurge.config.mistakes import JobFileError, Mistake, MistakeCollector, is_within, make_error
from panurge.config.parsing import Entries, Entry, nest_keys
from panurge.config.paths import resolve_paths
from panurge.config.schema.label import LabelJob
from panurge.config.value_errors import convert_validation_error
from panurge.storage import resolve_storage

KEYS = list_keys(LabelJob)
_SECTIONS = list_sections(LabelJob)


class LoadedLabelJob(BaseModel):
    job: LabelJob
    key_locations: dict[str, str]
    """The file and line, or the override, of each key that the job sets."""


def is_label_job(path: Path) -> bool:
    layers = read_file_layers(path, MistakeCollector())  # loading the job reports the mistakes
    return any(is_within(entry.key, "label") for layer in layers for entry in layer)


def load_label_job(path: Path, overrides: Sequence[str] = (), on_cluster: bool = False) -> LoadedLabelJob:
    """Load and validate the labelling job at `path`, or raise a `JobFileError` that lists all of its mistakes."""
    collector = MistakeCollector()
    default_location = f"{path}:1"
    with collector.raise_on_exit():
        layers = [*read_file_layers(path, collector), *parse_override_layers(overrides, collector)]
        if not is_label_job(path):
            message = "a labelling job has a `label` section. To train, use `panurge run`."
            raise JobFileError(Mistake(default_location, message, depends_on=("label",)))
        entries = _merge_entries([entry for layer in layers for entry in layer], collector)

        values: dict[str, Any] = {"storage": resolve_storage(None)}
        for key, entry in entries.items():
            with collector.collect_errors():
                values[key] = resolve_paths(entry, on_cluster)
        try:
            job = LabelJob.model_validate(nest_keys(values))
        except ValidationError as error:
            raise JobFileError(*convert_validation_error(error, LabelJob, entries, default_location)) from error
    return LoadedLabelJob(job=job, key_locations={key: entry.location for key, entry in entries.items()})


def _merge_entries(all_entries: list[Entry], collector: MistakeCollector) -> Entries:
    entries: Entries = {}
    for entry in all_entries:
        with collector.collect_errors():
            _check_label_key(entry)
            if entry.value != {}:
                entries = {key: earlier for key, earlier in entries.items() if not is_replaced_by(key, entry.key)}
                if entry.value is not None:
                    entries[entry.key] = entry
    return entries


def _check_label_key(entry: Entry) -> None:
    if entry.key in KEYS or (entry.key in _SECTIONS and entry.value in (None, {})):
        return
    suggestion = find_similar_key(entry.key, KEYS)
    advice = f"Did you mean {suggestion}?" if suggestion else f"Its keys are {', '.join(KEYS)}."
    raise make_error(entry.location, f"a labelling job has no key {entry.key}. {advice}", suggestion or entry.key)
