"""Turns configurations into trials, and finds how much of each the store already has."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from panurge.config.configuration import Configuration
from panurge.config.error_locations import annotate_error_location
from panurge.config.recipe import make_recipe
from panurge.planning.continuation import ContinuationFinder
from panurge.planning.data_filtering import TrainingSet, select_training_set
from panurge.planning.datasets import Dataset, DatasetBuilder
from panurge.planning.eval_protocol import EvalProtocol, make_protocol
from panurge.planning.lineage import LineageChecker
from panurge.planning.model_sources import ModelSource, resolve_model_source
from panurge.planning.trial_id import Stage, make_trial_record
from panurge.results.records import get_last_checkpoint_update, read_scores, read_trial, read_trials
from panurge.results.schemas import ConfigurationRecord, JobRecord, LineageCheck, SetAside, TrialRecord
from panurge.storage.base import Store
from panurge.training.dataloading.batch_sampler import compute_updates_per_epoch
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.encoders.spec import Precision
from panurge_models.errors import InputError
from panurge_models.inference.bundle import read_vocabulary
from panurge_models.text.languages import UNDETERMINED

# The job keys that determine which utterances are trained on, in the form of pydantic's `include`.
_TRAINING_SET_KEYS: Any = {"data": True, "model": True, "train": {"augment": {"speeds"}}}


@dataclass
class PlannedTrial:
    """A trial, and the work that remains for it.

    Attributes:
        resume_update: The update of its last checkpoint, or 0.
        continuation_update: If it has no checkpoint, the length of the shorter trial that it continues, or 0.
        is_stored: Whether the store has its record.
        pending_protocols: The protocols under which it has no scores yet, by name.
        pause_update: The update at which a search pauses it.
        is_suspended: Whether a search has stopped it, temporarily or permanently.
    """

    record: TrialRecord
    stage: Stage
    resume_update: int
    continuation_update: int = 0
    is_stored: bool = True
    pending_protocols: dict[str, EvalProtocol] = field(default_factory=dict)
    pause_update: int | None = None
    is_suspended: bool = False

    @property
    def state(self) -> Literal["new", "resumed", "continued", "rescored", "reused", "paused"]:
        if self.record.is_trained:
            needs_scores = self.pending_protocols and self.record.best_update and not self.is_suspended
            return "rescored" if needs_scores else "reused"
        if self.is_suspended:
            return "paused"
        if self.resume_update:
            return "resumed"
        return "continued" if self.continuation_update else "new"

    @property
    def has_work(self) -> bool:
        return self.state not in ("reused", "paused")

    @property
    def inputs(self) -> dict[str, dict[str, Path]]:
        """The files of each input that its workers fetch from the store, by digest."""
        language_models = {
            protocol.decode.lm: protocol.files for protocol in self.pending_protocols.values() if protocol.decode.lm
        }
        return self.stage.model_source.inputs | language_models

    def make_pending_record(self, stored_record: TrialRecord) -> TrialRecord:
        """Return `stored_record` as it should read while this trial waits for workers."""
        if stored_record.is_trained:
            return stored_record
        changes = {
            "status": "pending",
            "activity": "",
            "error": None,
            "updates": self.resume_update,
            "continues": self.record.continues,
        }
        return stored_record.model_copy(update=changes)


class StageTrials(NamedTuple):
    stage: Stage
    records: list[TrialRecord]
    """A new record for each of the job's seeds."""


@dataclass(eq=False)
class Candidate:
    """A configuration, and its state in a search.

    Attributes:
        chain: Its stages, in order.
        seed_count: How many of the job's seeds the search has given it.
        lineage_check: The comparison of its scored sets with the initial model's training data, if there is one.
        set_aside: Why the search has stopped it, if it has.
    """

    chain: list[StageTrials]
    protocol: EvalProtocol
    seed_count: int
    lineage_check: LineageCheck | None = None
    set_aside: SetAside | None = None

    @property
    def stage(self) -> Stage:
        """The last stage."""
        return self.chain[-1].stage

    @property
    def trial_ids(self) -> tuple[str, ...]:
        """The last stage's trial for each seed in use."""
        return tuple(record.id for record in self.chain[-1].records[: self.seed_count])

    @property
    def identity(self) -> tuple[str, str]:
        """Equal for equivalent configurations, such as those with `last` and with the last layer's index."""
        return self.trial_ids[0], self.protocol.name

    def make_records(self) -> list[ConfigurationRecord]:
        """Return the record of each stage."""
        return [self._make_record(stage, trial_records) for stage, trial_records in self.chain]

    def _make_record(self, stage: Stage, trial_records: list[TrialRecord]) -> ConfigurationRecord:
        configuration = stage.configuration
        is_last = stage is self.stage
        stage_setting = {} if is_last else {"stage": configuration.stage}
        return ConfigurationRecord(
            settings=stage_setting | configuration.swept_values,
            named=configuration.display_values and stage_setting | configuration.display_values,
            job=configuration.job.model_dump(mode="json", exclude={"sweep": {"space"}}),
            protocol=self.protocol.name,
            trials=[record.id for record in trial_records[: self.seed_count]],
            decode=self.protocol.decode if self.protocol.files else None,
            lm_held_out=self.protocol.held_out,
            set_aside=self.set_aside if is_last else None,
            lineage_check=self.lineage_check,
            output_language=stage.dataset.languages["dev"] or UNDETERMINED,
        )


class Planner:
    """Plans the trials of one job, and memoizes what its configurations share.

    Args:
        previous_job: The record of the job's last run, if there is one.
        precision: What `train.precision: auto` resolves to for this job.
    """

    def __init__(
        self, store: Store, datasets: DatasetBuilder, previous_job: JobRecord | None, precision: Precision
    ) -> None:
        self.store = store
        self.datasets = datasets
        self.precision = precision
        self.notes: list[str] = []
        self._previous_job = previous_job
        self._model_sources: dict[str, ModelSource] = {}
        self._training_sets: dict[str, TrainingSet] = {}
        # These two spare a search the reads of what can no longer change.
        self._final_records: dict[str, TrialRecord] = {}
        self._scored_pairs: set[tuple[str, str]] = set()
        self._lineage_checker = LineageChecker()

    @cached_property
    def previous_trials(self) -> dict[str, TrialRecord]:
        """The job's trials before this run, by id."""
        return read_trials(self.store, self._previous_job.all_trial_ids if self._previous_job else [])

    @cached_property
    def _continuation_finder(self) -> ContinuationFinder:
        return ContinuationFinder(self.store, list(self.previous_trials.values()))

    def add_note(self, note: str | None) -> None:
        if note and note not in self.notes:
            self.notes.append(note)

    def get_model_source(self, configuration: Configuration) -> ModelSource:
        model = configuration.job.model
        key = model.model_dump_json(include={"kind", *model.source_keys})
        if key not in self._model_sources:
            resolve_directory = self.datasets.input_directories.resolve_directory
            self._model_sources[key] = resolve_model_source(configuration, self.store, resolve_directory)
        return self._model_sources[key]

    def make_candidate(self, last_stage: Configuration) -> Candidate:
        """Prepare the data of every stage of the configuration `last_stage`, and compute its trial ids."""
        model_source = self.get_model_source(last_stage)
        seeds = last_stage.job.sweep.seeds
        # Later stages keep the first stage's vocabulary, and that keeps the one of an initial model of its kind.
        vocabulary = None
        if model_source.initial_settings and model_source.initial_settings.kind == last_stage.job.model.kind:
            vocabulary = read_vocabulary(model_source.directory, last_stage.job.model)
        last_dataset = self.datasets.prepare(last_stage, last_stage)
        with annotate_error_location(last_stage, "decode.lm"):
            resolve_directory = self.datasets.input_directories.resolve_directory
            protocol = make_protocol(last_stage.job.decode, last_dataset, resolve_directory)

        chain = []
        lineage_files = model_source.lineage_files
        previous_ids: list[str] = []
        for configuration in last_stage.chain:
            dataset = self.datasets.prepare(configuration, last_stage)
            training_set = self._get_training_set(configuration, dataset, model_source, vocabulary)
            vocabulary = training_set.vocabulary
            lineage_files = lineage_files | training_set.hash_files
            stage = self._make_stage(configuration, model_source, dataset, training_set, lineage_files)
            records = [
                make_trial_record(stage, seed, previous_id)
                for seed, previous_id in itertools.zip_longest(seeds, previous_ids)
            ]
            chain.append(StageTrials(stage, records))
            previous_ids = [record.id for record in records]

        lineage_check = self._lineage_checker.check_stages([stage for stage, _ in chain])
        for caveat in lineage_check.list_caveats() if lineage_check else ():
            self.add_note(caveat)
        return Candidate(chain, protocol, len(seeds), lineage_check)

    def plan_trials(self, candidates: Iterable[Candidate]) -> dict[str, PlannedTrial]:
        """Return the trials of `candidates` in their current state, by id, each after the trial that it follows."""
        trials: dict[str, PlannedTrial] = {}
        for candidate in candidates:
            for stage, records in candidate.chain:
                for record in records[: candidate.seed_count]:
                    if record.id not in trials:
                        trials[record.id] = self._plan_trial(stage, record)
            protocol = candidate.protocol
            for trial_id in candidate.trial_ids:
                pair = (trial_id, protocol.name)
                if pair in self._scored_pairs or read_scores(self.store, trial_id, protocol.name):
                    self._scored_pairs.add(pair)
                else:
                    trials[trial_id].pending_protocols[protocol.name] = protocol
        return trials

    def _get_training_set(
        self,
        configuration: Configuration,
        dataset: Dataset,
        model_source: ModelSource,
        vocabulary: dict[str, bytes] | None,
    ) -> TrainingSet:
        # The first stage is part of the key, since it determines the vocabulary.
        jobs = (configuration.chain[0].job, configuration.job)
        key = "".join(dict.fromkeys(job.model_dump_json(include=_TRAINING_SET_KEYS) for job in jobs))
        if key not in self._training_sets:
            with annotate_error_location(configuration, "data.corpus"):
                self._training_sets[key] = select_training_set(configuration.job, dataset, model_source, vocabulary)
        return self._training_sets[key]

    def _make_stage(
        self,
        configuration: Configuration,
        model_source: ModelSource,
        dataset: Dataset,
        training_set: TrainingSet,
        lineage_files: dict[str, Path],
    ) -> Stage:
        precision = configuration.job.train.precision
        if precision == "auto":
            precision = "fp32" if self.precision == "fp16" and model_source.overflows_fp16 else self.precision
        sample_counts = dataset.splits["train"].samples[training_set.rows]
        with annotate_error_location(configuration, "train.effective_batch_seconds", "train.effective_batch"):
            updates_per_epoch = _compute_checked_updates_per_epoch(configuration, sample_counts)
        recipe = make_recipe(configuration, updates_per_epoch, precision)

        used_layer_count = model_source.encoder.layers[-1]
        if recipe.tune_encoder_layers != "all" and recipe.tune_encoder_layers > used_layer_count:
            with annotate_error_location(configuration, "model.encoder_layer", "model.encoder"):
                raise InputError(
                    f"train.tune_encoder_layers is {recipe.tune_encoder_layers}, and {used_layer_count} layers are "
                    "used. Lower it, or raise model.encoder_layer.",
                    key="train.tune_encoder_layers",
                )
        epochs = recipe.max_updates / updates_per_epoch
        return Stage(configuration, model_source, dataset, training_set, recipe, epochs, lineage_files)

    def _plan_trial(self, stage: Stage, new_record: TrialRecord) -> PlannedTrial:
        stored_record = self._final_records.get(new_record.id) or read_trial(self.store, new_record.id)
        if stored_record and stored_record.is_trained:
            if not stored_record.activity:
                self._final_records[stored_record.id] = stored_record
            return PlannedTrial(stored_record, stage, resume_update=0)
        if stored_record and (resume_update := get_last_checkpoint_update(self.store, new_record.id)):
            return PlannedTrial(stored_record, stage, resume_update)

        shorter_trial, note = self._continuation_finder.find_trial(stage, new_record)
        self.add_note(note)
        continued_id = shorter_trial.id if shorter_trial else None
        return PlannedTrial(
            (stored_record or new_record).model_copy(update={"continues": continued_id}),
            stage,
            resume_update=0,
            continuation_update=shorter_trial.updates if shorter_trial else 0,
            is_stored=stored_record is not None,
        )


def _compute_checked_updates_per_epoch(configuration: Configuration, sample_counts: np.ndarray) -> float:
    """Raise `InputError` if the effective batch is too large or too small for utterances of `sample_counts`."""
    train = configuration.job.train
    updates_per_epoch = compute_updates_per_epoch(sample_counts, train.effective_batch, train.effective_batch_seconds)
    if updates_per_epoch < 1:
        size = f"{len(sample_counts)} utterances, {sample_counts.sum() / SAMPLE_RATE:.0f} s"
        key = "train.effective_batch_seconds" if train.effective_batch_seconds else "train.effective_batch"
        raise InputError(f"An update would be larger than the training set ({size}). Lower {key}.", key=key)
    min_seconds = 2 * sample_counts.max() / SAMPLE_RATE
    if train.effective_batch_seconds and train.effective_batch_seconds < min_seconds:
        raise InputError(
            f"train.effective_batch_seconds must be {min_seconds:.1f} or more: twice the longest utterance.",
            key="train.effective_batch_seconds",
        )
    return updates_per_epoch
