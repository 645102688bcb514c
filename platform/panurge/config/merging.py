"""Merges a job file, the files that it extends and the overrides into one set of entries and one of sweep axes.

Each file or override is a layer. A later layer replaces the same key, or its equivalent in another unit
(`max_epochs` replaces `max_updates`), wherever an earlier layer set it: for the job, in a sweep or in a stage.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from panurge.config.key_validation import EXTENDS, SECTIONS, SPACE, check_key, find_equivalent_key, is_replaced_by
from panurge.config.mistakes import ALL_KEYS, JobFileError, Mistake, MistakeCollector, make_error
from panurge.config.parsing import Entries, Entry, parse_override, read_entries
from panurge.config.paths import match_stored_spelling
from panurge.config.search_space import add_axes, list_swept_keys, remove_swept_key
from panurge.config.stages import STAGES, group_by_stage, split_stage

Layer = list[Entry]


def merge_layers(path: Path, overrides: Sequence[str], collector: MistakeCollector) -> tuple[Entries, Entries]:
    """Return the job's entries and its sweep axes. An entry with a mistake is left out, and reported to `collector`."""
    merger = _LayerMerger(collector)
    for layer in read_file_layers(path, collector):
        merger.apply_layer(layer, can_add_stages=True)
    for layer in parse_override_layers(overrides, collector):
        merger.apply_layer(layer, can_add_stages=False)
    return merger.entries, merger.axes


def read_file_layers(path: Path, collector: MistakeCollector, descendants: Sequence[Path] = ()) -> list[Layer]:
    """Read the job file at `path` and the files that it extends, the base file first.

    `descendants` are the files that extend it, and serve to detect a cycle.
    """
    entries = read_entries(path, collector)
    layer = [entry for entry in entries if entry.key != EXTENDS]
    extends_entry = next((entry for entry in entries if entry.key == EXTENDS), None)
    if extends_entry is None:
        return [layer]
    descendants = [*descendants, path.resolve()]
    try:
        base_path = _resolve_file(extends_entry)
        if base_path.resolve() in descendants:
            message = f"{base_path} leads back to this file. Remove one `extends`."
            raise make_error(extends_entry.location, message, ALL_KEYS)
    except JobFileError as error:
        collector.add(*error.mistakes)
        return [layer]
    return [*read_file_layers(base_path, collector, descendants), layer]


def parse_override_layers(overrides: Sequence[str], collector: MistakeCollector) -> list[Layer]:
    layers = []
    for override in overrides:
        with collector.collect_errors():
            layers.append(parse_override(override))
    return layers


def set_entry(entries: Entries, entry: Entry) -> None:
    """Add `entry` to `entries` in place of those that it replaces. A null value only removes them."""
    check_key(entry.key, entry.value, entry.location)
    stage, inner_key = split_stage(entry.key)
    if stage and (inner_key or entry.value is not None):
        # This entry declares the stage, and its position gives the order of the stages.
        stage_key = f"{STAGES}.{stage}"
        entries.setdefault(stage_key, replace(entry, key=stage_key, value={}))
    elif stage and entry.key not in entries:
        raise make_error(entry.location, f"{entry.key} is empty. For a stage that changes nothing, write {{}}.", STAGES)
    if entry.value == {} and (inner_key in SECTIONS or inner_key in ("", STAGES)):
        return
    for key in list(entries):
        if is_replaced_by(key, entry.key):
            del entries[key]
    # Within a stage a null is kept, to clear what the job or an earlier stage set.
    if entry.value is not None or (stage and inner_key):
        entries[entry.key] = entry


def _resolve_file(entry: Entry) -> Path:
    path = match_stored_spelling(entry.base_directory / Path(str(entry.value)).expanduser())
    if not path.is_file():
        message = f"{entry.key} names {path}, which is not a file. A relative path starts from the job file."
        raise make_error(entry.location, message, ALL_KEYS)  # the missing file could have set any key
    return path


class _LayerMerger:
    def __init__(self, collector: MistakeCollector) -> None:
        self.collector = collector
        self.entries: Entries = {}
        self.axes: Entries = {}

    def apply_layer(self, layer: Layer, can_add_stages: bool) -> None:
        earlier_entries = dict(self.entries)
        axis_entries: list[Entry] = []
        applied_entries: list[Entry] = []
        for entry in self._drop_equivalent_keys(layer):
            with self.collector.collect_errors():
                if entry.key == SPACE:
                    axis_entries += self._read_space(entry)
                elif entry.key.startswith(f"{SPACE}."):
                    axis_entries.append(entry)
                elif entry.value == {}:
                    set_entry(self.entries, entry)
                else:
                    self._apply_entry(entry, can_add_stages)
                    applied_entries.append(entry)
        applied_entries += self._apply_axes(axis_entries)
        for entry in applied_entries:
            if not split_stage(entry.key).stage:
                self._override_stages(entry, earlier_entries)

    def _drop_equivalent_keys(self, layer: Layer) -> Layer:
        """Report each pair of equivalent keys in `layer`, and return the layer without the first of each pair."""
        remaining_keys = {entry.key for entry in layer if entry.value is not None}
        kept_entries = []
        for entry in layer:
            equivalent_key = find_equivalent_key(entry.key)
            if entry.key in remaining_keys and equivalent_key in remaining_keys:
                message = f"{entry.key} and {equivalent_key} set the same quantity. Keep one."
                self.collector.add(Mistake(entry.location, message, invalid_keys=(split_stage(entry.key).key,)))
                remaining_keys.remove(entry.key)
            else:
                kept_entries.append(entry)
        return kept_entries

    def _read_space(self, entry: Entry) -> list[Entry]:
        """Return the axes of the files that `sweep.space` names. An empty value clears the earlier axes."""
        if entry.value in (None, {}):
            self.axes.clear()
            return []
        paths = entry.value if isinstance(entry.value, list) else [entry.value]
        if not paths or not all(isinstance(path, str) for path in paths):
            message = f"{SPACE} takes keys with lists of values, or the paths of files that contain them."
            raise make_error(entry.location, message, ALL_KEYS)
        axis_entries = []
        for path in paths:
            axis_entries += read_entries(_resolve_file(replace(entry, value=path)), self.collector, key_prefix=SPACE)
        return axis_entries

    def _apply_entry(self, entry: Entry, can_add_stages: bool) -> None:
        if not can_add_stages:
            self._check_stage_exists(entry)
        set_entry(self.entries, entry)
        if entry.key == "sweep":  # `set_entry` has checked that the value is null
            self.axes.clear()
        else:
            remove_swept_key(self.axes, entry.key)

    def _apply_axes(self, axis_entries: list[Entry]) -> list[Entry]:
        """Add `axis_entries` to the axes, and return an entry for each job key that the new axes sweep."""
        earlier_locations = {key: axis.location for key, axis in self.axes.items()}
        add_axes(self.axes, axis_entries, self.collector)
        newly_swept = []
        for axis in self.axes.values():
            swept_entries = [replace(axis, key=key) for key in list_swept_keys(axis)]
            for entry in swept_entries:
                with self.collector.collect_errors():
                    self._check_stage_exists(entry)
            if axis.location != earlier_locations.get(axis.key):
                newly_swept += swept_entries
        return newly_swept

    def _check_stage_exists(self, entry: Entry) -> None:
        stage, inner_key = split_stage(entry.key)
        if stage and f"{STAGES}.{stage}" not in self.entries:
            stage_names = ", ".join(group_by_stage(self.entries)) or "none"
            message = f"there is no stage named {stage}. The job's stages are: {stage_names}."
            raise JobFileError(Mistake(entry.location, message, (inner_key,), depends_on=(STAGES,)))

    def _override_stages(self, job_entry: Entry, earlier_entries: Entries) -> None:
        """Remove the stage entries of earlier layers that the job-wide `job_entry` replaces."""
        first_stage = next(iter(group_by_stage(self.entries)), None)
        for full_key, stage_entry in list(self.entries.items()):
            stage, inner_key = split_stage(full_key)
            if not stage or not inner_key or not is_replaced_by(inner_key, job_entry.key):
                continue
            if earlier_entries.get(full_key) is stage_entry:
                del self.entries[full_key]
            elif stage == first_stage and job_entry.value is not None:
                message = f"{job_entry.key} has no effect, since the first stage sets it. Keep one."
                self.collector.add(Mistake(job_entry.location, message, depends_on=(STAGES,)))
