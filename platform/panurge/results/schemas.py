"""The schemas of the trial and job records in a store. Field names are part of the stored format."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel

from panurge.config.configuration import format_settings
from panurge.config.parsing import flatten_keys
from panurge.results.resampling_units import UtteranceClusters
from panurge.results.store_keys import get_average_prefix, get_checkpoint_prefix
from panurge.results.throughput import ThroughputStats
from panurge_models.encoders.spec import EncoderSpec, Precision
from panurge_models.kinds import parse_model_settings
from panurge_models.pretrained.references import Pretrained, Role
from panurge_models.records import Lineage, Record
from panurge_models.settings import DecodeSettings, ModelSettings

TrialStatus = Literal["pending", "running", "stopped", "failed", "collapsed", "finished"]


class Intervention(BaseModel):
    """A recovery action that kept a trial training."""

    kind: Literal["skip", "rollback", "memory", "damage", "restart"]
    update: int
    """The update at which the cause was detected."""
    cause: str
    back_to: int | None = None
    """The update of the checkpoint that training resumed from."""
    rates: dict[str, float] = {}
    """After a rollback, the factors on the learning rates of the head and the encoder."""
    micro_batch_seconds: float | None = None


class CheckpointAverage(BaseModel):
    updates: list[int]
    """The updates of the averaged checkpoints."""
    greedy_dev: float
    is_kept: bool
    """Whether the average beat the best checkpoint on dev, which makes it the trial's model."""


class TrialRecord(Record):
    id: str
    seed: int
    model: dict[str, Any]
    encoder: EncoderSpec
    parts: dict[Role, Pretrained] = {}
    recipe: dict[str, Any]
    data: dict[str, Any]
    starts_from: str | None = None
    """The digest of the model that initialized the weights."""
    follows: str | None = None
    """The id of the previous stage's trial, whose best checkpoint initialized the weights."""
    continues: str | None = None
    """The id of a shorter trial whose updates are this trial's first updates."""
    inputs: list[str] = []
    """The digests of the prepared splits that the trial reads."""
    lineage: Lineage = Lineage()
    status: TrialStatus = "pending"
    activity: str = ""
    is_waiting: bool = False
    """Whether `activity` describes a wait for resources."""
    updates: int = 0
    loss: float | None = None
    greedy_dev: float | None = None
    """The best dev score so far, with greedy decoding."""
    best_update: int | None = None
    average: CheckpointAverage | None = None
    skipped_updates: int = 0
    interventions: list[Intervention] = []
    """Responses to divergence, which the job and the seed determine."""
    incidents: list[Intervention] = []
    """Responses to faults of the cluster or the store."""
    workers: int | None = None
    micro_batch_seconds: float | None = None
    training_seconds: float = 0.0
    checkpoint_wait_seconds: float = 0.0
    """The part of `training_seconds` in which updates waited for a checkpoint to be taken, stored or read back."""
    worker_seconds: dict[str, float] = {}
    """By device type, the time summed over workers, including scoring and lost work."""
    pace: ThroughputStats | None = None
    has_weights: bool = True
    """False once `rm` or `gc` has deleted the weights."""
    error: str | None = None
    versions: dict[str, str] = {}

    @property
    def settings(self) -> ModelSettings:
        return parse_model_settings(self.model)

    @property
    def is_trained(self) -> bool:
        return self.status in ("finished", "collapsed")

    @property
    def averaged_updates(self) -> list[int]:
        """The updates averaged into the trial's model. Empty if the model is a single checkpoint."""
        return self.average.updates if self.average and self.average.is_kept else []

    @property
    def model_update(self) -> int:
        """The last update that contributes to the trial's model."""
        return max(self.averaged_updates, default=self.best_update or 0)

    @property
    def model_prefix(self) -> str:
        if self.averaged_updates:
            return get_average_prefix(self.id)
        return get_checkpoint_prefix(self.id, self.model_update)

    @property
    def worker_hours(self) -> dict[str, float]:
        """The hours summed over workers, by device type."""
        # Formats 1 and 2 record at most the training time.
        seconds_by_device = self.worker_seconds or {"worker": self.training_seconds * (self.workers or 1)}
        return {device: seconds / 3600 for device, seconds in seconds_by_device.items() if seconds}


def sum_worker_hours(trials: Iterable[TrialRecord]) -> float:
    return sum(sum(trial.worker_hours.values()) for trial in trials)


class SplitScores(BaseModel):
    utterances: int
    fingerprint: str
    scores: dict[str, float]
    signatures: dict[str, str]


class ScoresRecord(Record):
    """The scores of a trial's model under one decoding protocol."""

    update: int
    averaged: list[int] = []
    decode: DecodeSettings
    splits: dict[str, SplitScores]
    """Dev, then the test sets."""


class SetAside(BaseModel):
    """Why a search pruned a configuration. The optional fields describe where successive halving stopped it."""

    reason: Literal["halved", "outranked", "failed"]
    update: int | None = None
    audio_hours: float | None = None
    greedy_dev: float | None = None


class LineageCheck(BaseModel):
    """The overlap between the scored sets and the training data of the model in `model.init_from`."""

    is_complete: bool = False
    overlap_counts: dict[str, int] = {}
    """By set, the number of utterances that the model was trained on."""
    has_redacted_hashes: bool = False
    """Whether the model has hashes only of whole sentences, as a pulled model does."""

    def describe_overlaps(self) -> str:
        return " and ".join(
            f"{count} {'utterances' if count > 1 else 'utterance'} of {name}"
            for name, count in self.overlap_counts.items()
        )

    def list_caveats(self) -> list[str]:
        caveats = []
        if self.overlap_counts:
            caveats.append(f"The starting model was trained on {self.describe_overlaps()}.")
        if not self.is_complete:
            caveats.append(
                "The starting model is unchecked for overlap with dev and test: its training data's hashes are missing."
            )
        if self.has_redacted_hashes:
            caveats.append(
                "The starting model was checked by whole sentences: "
                "a scored text inside a longer training sentence is not detected."
            )
        return caveats


class ConfigurationRecord(BaseModel):
    settings: dict[str, Any]
    named: dict[str, Any] | None = None
    """`settings`, with each variant's name in place of its keys."""
    job: dict[str, Any]
    protocol: str
    trials: list[str]
    decode: DecodeSettings | None = None
    """With a language model, its digest and the weights used for scoring."""
    lm_held_out: list[str] | None = None
    set_aside: SetAside | None = None
    lineage_check: LineageCheck | None = None
    output_language: str | None = None
    """The language of dev's references, or `und` if it is unknown. None in a record that predates this field."""

    @property
    def label(self) -> str:
        return format_settings(self.named or self.settings)

    def list_lineage_caveats(self) -> list[str]:
        if not self.job.get("model", {}).get("init_from"):
            return []
        return (self.lineage_check or LineageCheck()).list_caveats()

    def has_setting(self, key: str, value: Any) -> bool:
        """Return whether `key` has `value`, as resolved or, if the key was swept, as written in the search space."""
        actual_values = [dict(flatten_keys(source)).get(key) for source in (self.job, self.settings)]
        variant_names = self.named or {}
        return value in actual_values or (key in variant_names and str(value) == variant_names[key])


class CorpusSignature(BaseModel):
    """Identifies a job's training corpus after it has been moved or edited."""

    fingerprints: list[str]
    """Fingerprints that include the train split's."""
    sounds: list[int] = []
    """A sample of the utterances' audio hashes."""


class JobRecord(Record):
    name: str
    updated: str
    metric: str
    segmentation: str
    about_corpus: str
    precision: Precision
    micro_batch_seconds: float
    configurations: list[ConfigurationRecord]
    stages: list[ConfigurationRecord] = []
    """The stages before the last."""
    earlier: list[ConfigurationRecord] = []
    """The configurations that earlier runs under this name trained, and that the last run omitted."""
    is_searching: bool = False
    """Whether the search may still sample configurations, prune them or add seeds."""
    is_out_of_budget: bool = False
    notes: list[str] = []
    clusters: dict[str, UtteranceClusters] = {}
    """The resampling units of each scored set, by its fingerprint."""
    corpora: dict[str, CorpusSignature] = {}
    """The training corpora, by path."""

    @property
    def all_configurations(self) -> list[ConfigurationRecord]:
        return self.configurations + self.stages + self.earlier

    @property
    def last_run_trial_ids(self) -> list[str]:
        """The trials of the last run, each after the trial that it starts from."""
        return _list_trial_ids(self.stages + self.configurations)

    @property
    def all_trial_ids(self) -> list[str]:
        return _list_trial_ids(self.all_configurations)


def _list_trial_ids(configurations: Iterable[ConfigurationRecord]) -> list[str]:
    return list(dict.fromkeys(trial_id for configuration in configurations for trial_id in configuration.trials))


class SearchRecord(Record):
    """The samples and observations of a search, so that a rerun makes the same decisions."""

    draws: list[dict[str, int | float]] = []
    seen: dict[str, list[float]] = {}
    """By `TRIAL@UPDATE`, the trial's ranking key at that update. A later rollback may rewrite its curves."""
    closed_by_hours: float | None = None
    """The budget, in hours, that left no capacity for more samples."""


class MemoryProbeRecord(Record):
    micro_batch_seconds: float
