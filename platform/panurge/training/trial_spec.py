"""The description of a trial that the driver sends to its workers."""

from dataclasses import dataclass, field

import numpy as np

from panurge.config.recipe import Recipe
from panurge.config.schema.job import Cluster
from panurge.results.leases import TrialLease
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.pretrained.references import Pretrained
from panurge_models.settings import DecodeSettings, ModelSettings


@dataclass(frozen=True)
class MemoryProbeSpec:
    """How to resolve `cluster.micro_batch_seconds: auto`."""

    key: str
    """The store key of the result. The first worker to finish the probe writes it, and later trials reuse it."""
    min_memory_gibibytes: float
    """The memory of the smallest device that a worker of this job may get."""


@dataclass(frozen=True)
class TrialSpec:
    """A worker's only input. Data and weights are named by fingerprint, and come from the store or the node's cache."""

    trial_id: str
    seed: int
    """Differs between stages, which would otherwise repeat the same batches and masks."""
    storage_uri: str
    model: ModelSettings
    encoder: EncoderSpec
    recipe: Recipe
    splits: dict[str, list[str]]
    """For train, dev and each test set, the fingerprints of its prepared parts."""
    train_rows: np.ndarray
    """The rows of the train split that remain after filtering."""
    protocols: dict[str, DecodeSettings]
    """The evaluation protocols that have no scores yet, by id."""
    cluster: Cluster
    micro_batch_seconds: float
    """The maximum audio in a micro-batch. With `memory_probe`, this is the probe's upper bound."""
    memory_probe: MemoryProbeSpec | None
    update_seconds: float
    """The mean audio in an update."""
    epoch_count: float
    """The number of passes over `train_rows` in `recipe.max_updates` updates."""
    parts: dict[str, Pretrained] = field(default_factory=dict)
    """The pretrained parts other than the main encoder, by role."""
    start_kind: str | None = None
    """The kind of the model that initializes this one, if the two kinds differ."""
    scored_rows: dict[str, np.ndarray] = field(default_factory=dict)
    """For each test set that is limited by duration, the rows to score."""
    languages: dict[str, str | None] = field(default_factory=dict)
    """For each scored set, the language of its references, if it is known."""
    window_bytes: int = 0
    """The part of the node's cache that is reserved for streaming shards."""
    pause_at_update: int | None = None
    """The evaluation after which training pauses, so that a search can compare the trial with others."""
    lease: TrialLease | None = None
    """Set for each attempt."""

    def should_pause_at(self, update: int) -> bool:
        return self.pause_at_update is not None and update >= self.pause_at_update
