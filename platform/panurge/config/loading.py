"""Loads a job file, validates it, and expands its sweep and stages into configurations."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from panurge.config.applicability import find_inapplicable_keys
from panurge.config.configuration import Configuration
from panurge.config.inheritance import check_can_start_from
from panurge.config.job_validation import JobValidator, ModelFinder
from panurge.config.key_validation import check_key
from panurge.config.merging import merge_layers, set_entry
from panurge.config.mistakes import JobFileError, Mistake, MistakeCollector
from panurge.config.parsing import Entries, Entry, flatten_keys
from panurge.config.recipe import find_length_mistakes
from panurge.config.schema.job import Job
from panurge.config.search_space import SearchPoint, find_choice_name, find_range, get_axis_values, list_choices
from panurge.config.stages import group_by_stage, split_stage
from panurge.config.sweep_size import find_size_mistakes


@dataclass(frozen=True)
class JobFile:
    """A job whose layers are merged. `resolve` validates it, which may need the store."""

    path: Path
    entries: Entries
    axes: Entries
    on_cluster: bool = False
    """Whether its paths may exist only on other machines."""
    mistakes: list[Mistake] = field(default_factory=list)
    """The mistakes found while merging. `resolve` raises them together with its own."""
    lookup_cache: dict[str, Any] = field(default_factory=dict)
    """Resolved paths and models. It is submitted with the job, so the head node builds the same configurations."""

    def resolve(self, find_model: ModelFinder) -> LoadedJob:
        """Validate the job and expand its sweep, or raise a `JobFileError` that lists all of its mistakes."""
        collector = MistakeCollector(self.mistakes)
        with collector.raise_on_exit():
            return _JobResolver(self, find_model, collector).resolve()

    def build_configuration(self, point: SearchPoint, find_model: ModelFinder) -> Configuration:
        """Return the last stage of the configuration at `point` of the search space, or raise if it is invalid."""
        collector = MistakeCollector()
        with collector.raise_on_exit():
            return _JobResolver(self, find_model, collector).build_configuration(point)


@dataclass(frozen=True)
class LoadedJob:
    job: Job
    """The last stage of the first configuration, with the whole `sweep.space`."""
    configurations: list[Configuration]
    """All those of a grid. For a sampled search, enough to cover every listed value and both bounds of every range."""
    file: JobFile


def is_cluster_configured() -> bool:
    """Return whether RAY_ADDRESS names an existing cluster."""
    return os.environ.get("RAY_ADDRESS", "").strip() not in ("", "local")


def load_job(path: Path, overrides: Sequence[str] = (), on_cluster: bool = False) -> JobFile:
    """Read the job file at `path` and apply the `KEY=VALUE` `overrides`. `JobFile.resolve` validates the result."""
    collector = MistakeCollector()
    entries, axes = merge_layers(path, overrides, collector)
    return JobFile(path, entries, axes, on_cluster, collector.mistakes)


class _JobResolver:
    """Builds the configurations of `file`, and reports their mistakes to `collector`."""

    def __init__(self, file: JobFile, find_model: ModelFinder, collector: MistakeCollector) -> None:
        self.file = file
        self.find_model = find_model
        self.collector = collector
        self.default_location = f"{file.path}:1"
        self.validator = JobValidator(self.default_location, file.on_cluster, find_model, file.lookup_cache, collector)
        self.first_point: SearchPoint = {key: list_choices(axis)[0] for key, axis in file.axes.items()}
        # By key and location. Each is a mistake only if no configuration uses that entry.
        self.inapplicable_entries: dict[tuple[str, str], Mistake] = {}

    def resolve(self) -> LoadedJob:
        first = self.build_configuration(self.first_point)
        sweep = first.job.sweep
        size_mistakes = find_size_mistakes(
            sweep, self.file.axes, len(first.chain), first.key_locations, self.default_location
        )
        self.collector.add(*size_mistakes)

        points = self._iterate_axis_points() if sweep.is_sampled or size_mistakes else self._iterate_grid_points()
        configurations: dict[str, Configuration] = {}
        for point in points:
            configuration = self.build_configuration(point)
            # Points that differ only in inapplicable keys give the same configuration.
            signature = "".join(stage.job.model_dump_json() for stage in configuration.chain)
            configurations.setdefault(signature, configuration)

        self._check_stages([stage for last in configurations.values() for stage in last.chain])
        self._check_continuous_ranges()
        self._check_reference_conditions(first)
        space = {key: axis.value for key, axis in self.file.axes.items()}
        job = first.job.model_copy(update={"sweep": sweep.model_copy(update={"space": space})})
        return LoadedJob(job, list(configurations.values()), self.file)

    def build_configuration(self, point: SearchPoint) -> Configuration:
        """Return the last stage of the configuration at `point`."""
        entries = dict(self.file.entries)
        swept_values: dict[str, Any] = {}
        display_values: dict[str, Any] = {}
        for axis_key, axis in self.file.axes.items():
            axis_values = get_axis_values(axis, point[axis_key])
            choice_name = find_choice_name(axis, point[axis_key])
            swept_values |= axis_values
            display_values |= {axis_key: choice_name} if choice_name else axis_values
            for key, value in axis_values.items():
                set_entry(entries, replace(axis, key=key, value=value))

        stage_entries = {key: entry for key, entry in entries.items() if not split_stage(key).stage}
        unused_keys = set(swept_values)  # those that no stage so far has used
        chain: list[Configuration] = []
        for stage_name, changes in (group_by_stage(entries) or {"": []}).items():
            for entry in changes:
                set_entry(stage_entries, entry)
            previous = chain[-1] if chain else None
            if previous and "data.dev" not in stage_entries:
                # Adding training data in a later stage must not change the dev and test sets.
                location = chain[0].key_locations.get("data.corpus", self.default_location)
                set_entry(stage_entries, Entry("data.dev", chain[0].job.data.dev_corpus, location, Path()))

            job, used_entries, inapplicable_keys = self._build_stage_job(stage_entries, previous)
            unused_keys &= inapplicable_keys
            used_values = {key: value for key, value in swept_values.items() if key not in unused_keys}
            shown_values = {key: value for key, value in display_values.items() if key not in unused_keys}
            chain.append(
                Configuration(
                    swept_values=used_values,
                    job=job,
                    key_locations={key: entry.location for key, entry in used_entries.items()},
                    stage=stage_name,
                    previous=previous,
                    display_values=None if shown_values == used_values else shown_values,
                )
            )
        return chain[-1]

    def _build_stage_job(self, entries: Entries, previous: Configuration | None) -> tuple[Job, Entries, set[str]]:
        """Return the job without its inapplicable keys, the entries that it uses, and all keys inapplicable to it."""
        job, entries = self.validator.validate(entries)
        inapplicable = find_inapplicable_keys(job)
        for key, entry in entries.items():
            if finding := inapplicable.get(key):
                message = (
                    f"{key} has no effect, since {finding.reason}. Remove it or, if it is inherited, set it to null."
                )
                depends_on = (*finding.depends_on, "model.kind", "model.init_from")  # they set other keys' defaults
                self.inapplicable_entries[key, entry.location] = Mistake(entry.location, message, depends_on=depends_on)
        if inapplicable.keys() & entries.keys():
            job, entries = self.validator.validate({key: entries[key] for key in entries if key not in inapplicable})
        if previous:
            with self.collector.collect_errors():
                check_can_start_from(previous.job.model, job.model, entries, self.default_location)
        return job, entries, set(inapplicable)

    def _iterate_grid_points(self) -> Iterator[SearchPoint]:
        for combination in itertools.product(*(list_choices(axis) for axis in self.file.axes.values())):
            yield dict(zip(self.file.axes, combination, strict=True))

    def _iterate_axis_points(self) -> Iterator[SearchPoint]:
        """Yield the first point, and each point that differs from it on one axis."""
        yield self.first_point
        for key, axis in self.file.axes.items():
            for choice in list_choices(axis)[1:]:
                yield self.first_point | {key: choice}

    def _check_stages(self, stages: list[Configuration]) -> None:
        """Run the checks that need every stage of every configuration."""
        used_entries = {key_and_location for stage in stages for key_and_location in stage.key_locations.items()}
        for key_and_location, mistake in self.inapplicable_entries.items():
            if key_and_location not in used_entries:
                self.collector.add(mistake)
        for stage in stages:
            self.collector.add(*find_length_mistakes(stage))
        if len({stage.job.model.purpose for stage in stages}) > 1:
            message = "one report cannot rank translation and transcription. Make two jobs."
            self.collector.add(Mistake(self.default_location, message, depends_on=("model.kind", "model.task")))

    def _check_continuous_ranges(self) -> None:
        """Reject a continuous range on an integer key, which passes the other checks if its bounds are whole."""
        for key, axis in self.file.axes.items():
            value_range = find_range(axis)
            if value_range is None or value_range.kind == "integer":
                continue
            fractional_value = value_range.low + min(0.5, (value_range.high - value_range.low) / 2)
            probe_collector = MistakeCollector()
            probe = _JobResolver(self.file, self.find_model, probe_collector)
            with probe_collector.collect_errors():
                probe.build_configuration(self.first_point | {key: fractional_value})
            if set(probe_collector.mistakes) - set(self.collector.mistakes):
                message = f"{key} takes whole numbers. Make its range `integer`."
                self.collector.add(Mistake(axis.location, message, depends_on=(split_stage(key).key,)))

    def _check_reference_conditions(self, configuration: Configuration) -> None:
        for reference in configuration.job.report.references or ():
            for key, value in flatten_keys(reference.where):
                if key in self.file.axes:
                    continue
                try:
                    check_key(key, value, configuration.key_locations["report.references"])
                except JobFileError as error:
                    for mistake in error.mistakes:  # the key may be the name of an axis that was dropped
                        self.collector.add(replace(mistake, invalid_keys=(), depends_on=("sweep.space",)))
