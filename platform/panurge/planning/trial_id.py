"""What a trial trains, and the id that is derived from it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from panurge.config.configuration import Configuration
from panurge.config.recipe import Recipe
from panurge.planning.data_filtering import TrainingSet
from panurge.planning.datasets import Dataset
from panurge.planning.model_sources import ModelSource
from panurge.results.schemas import TrialRecord
from panurge.storage.hashing import compute_value_digest
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.kinds import KINDS
from panurge_models.pretrained.references import TEXT_MODEL_ROLE
from panurge_models.records import Lineage
from panurge_models.text.normalization import NEUTRAL_NORMALIZER

UNPARSED_ROW_REASON = "whose line cannot be read"
# The parameter, and its copy in the mapped file.
_BYTES_PER_LOADED_PARAMETER = 8
# In addition: its gradient and Adam's moments, with a checkpoint's copy.
_BYTES_PER_TRAINED_PARAMETER = 20
_BLOCK_AUDIO_FRACTION = 0.95


@dataclass(frozen=True)
class Stage:
    """What the seeds of a configuration share at one of its stages.

    Attributes:
        epochs: The length of the recipe, in passes over `training_set`.
        lineage_files: The hashes of the training sets of the initial model, the earlier stages and this one, by digest.
    """

    configuration: Configuration
    model_source: ModelSource
    dataset: Dataset
    training_set: TrainingSet
    recipe: Recipe
    epochs: float
    lineage_files: dict[str, Path]

    @property
    def lineage(self) -> Lineage:
        return Lineage(training_sets=list(self.lineage_files), is_complete=self.model_source.is_lineage_complete)

    @property
    def depth(self) -> int:
        """The number of earlier stages."""
        return len(self.configuration.chain) - 1

    @cached_property
    def samples(self) -> np.ndarray:
        """The sample count of each training utterance."""
        return self.dataset.splits["train"].samples[self.training_set.rows]

    @cached_property
    def update_seconds(self) -> float:
        """The mean duration of the audio in an update."""
        return float(self.samples.sum() / SAMPLE_RATE * self.epochs / self.recipe.max_updates)

    @property
    def start_kind(self) -> str | None:
        """The kind of the model that `model.init_from` names, if it differs and this is the first stage."""
        initial_settings = self.model_source.initial_settings
        if self.depth or not initial_settings or initial_settings.kind == self.configuration.job.model.kind:
            return None
        return initial_settings.kind

    @property
    def pretrained_bytes(self) -> int:
        """An estimate of the memory that a worker needs for all pretrained parts."""
        encoder = self.model_source.encoder
        encoder_count = _estimate_parameter_count(encoder)
        text_model_count = self.model_source.text_parameter_count
        loaded_count = encoder_count + sum(map(_estimate_parameter_count, encoder.fused)) + text_model_count
        trained_count = 0
        if self.recipe.unfreezes_encoder:
            trained_count += encoder_count
        if self.configuration.job.model.tunes_text_model:
            trained_count += text_model_count
        return _BYTES_PER_LOADED_PARAMETER * loaded_count + _BYTES_PER_TRAINED_PARAMETER * trained_count

    @cached_property
    def block_seconds(self) -> float:
        """The block length for long recordings: 95% of the training audio is in utterances no longer than this."""
        sorted_counts = np.sort(self.samples)
        index = np.searchsorted(sorted_counts.cumsum(), _BLOCK_AUDIO_FRACTION * sorted_counts.sum())
        max_seconds = KINDS[self.configuration.job.model.kind].max_block_seconds
        return float(np.clip(np.ceil(sorted_counts[index] / SAMPLE_RATE), 1, max_seconds))


def make_trial_record(stage: Stage, seed: int, follows: str | None) -> TrialRecord:
    """Return the initial record of the trial of `stage` and `seed`. `follows` is the previous stage's trial id."""
    source = stage.model_source
    starts_from = source.digest if source.initial_settings else None
    # Dev affects training, since it selects the checkpoint and triggers early stopping. Test does not.
    fingerprints = {split: stage.dataset.splits[split].fingerprint for split in ("train", "dev")}
    return TrialRecord(
        id=_compute_trial_id(stage, seed, follows or starts_from, fingerprints),
        seed=seed,
        model=stage.configuration.job.model.to_record() | {"encoder": source.encoder.name},
        encoder=source.encoder,
        parts=source.pins,
        recipe=stage.recipe.model_dump(mode="json"),
        data=_describe_data(stage, fingerprints),
        starts_from=starts_from,
        follows=follows,
        inputs=sorted(stage.dataset.fingerprints),
        lineage=stage.lineage,
    )


def _compute_trial_id(stage: Stage, seed: int, initial_weights: str | None, fingerprints: dict[str, str]) -> str:
    """Stored trials are found by this id, so no hashed key may change. A new key is added only where it applies."""
    model = stage.configuration.job.model
    encoder = stage.model_source.encoder
    identity: dict[str, Any] = {
        "seed": seed,
        "model": model.model_dump(exclude=model.source_keys, exclude_defaults=True),
        "encoder": [encoder.revision, encoder.layers],
        "starts_from": initial_weights,
        "recipe": stage.recipe.get_identity_fields(),
        "data": fingerprints,
        "left_out": sorted(row for rows in stage.training_set.excluded_rows.values() for row in rows),
    }
    if dev_rules := stage.dataset.changed_rules.get("dev"):
        identity["dev_rules"] = dev_rules
    if stage.training_set.has_neutral_targets:
        identity["targets"] = NEUTRAL_NORMALIZER.version
    if model.parts:
        text_model = stage.model_source.pins.get(TEXT_MODEL_ROLE)
        fused_encoders = [[fused.revision, fused.layers] for fused in encoder.fused]
        identity["parts"] = [text_model.revision if text_model else None, *fused_encoders]
    # The letter keeps YAML from parsing an id as a number.
    return f"t{compute_value_digest(identity, 12)}"


def _describe_data(stage: Stage, fingerprints: dict[str, str]) -> dict[str, Any]:
    """Return `TrialRecord.data`."""
    excluded_counts = {reason: len(rows) for reason, rows in stage.training_set.excluded_rows.items()}
    if unparsed_count := sum(len(corpus.get_problems("train")) for corpus in stage.dataset.corpora):
        excluded_counts[UNPARSED_ROW_REASON] = unparsed_count
    return stage.configuration.job.data.model_dump(include={"segmentation", "min_seconds", "max_seconds"}) | {
        "name": stage.dataset.name,
        "about": stage.dataset.about,
        "fingerprints": fingerprints,
        "training_utterances": len(stage.training_set.rows),
        "left_out": excluded_counts,
        "block_seconds": stage.block_seconds,
    }


def _estimate_parameter_count(encoder: EncoderSpec) -> int:
    """A Transformer layer has about 12 * width**2 parameters."""
    return 12 * encoder.width**2 * encoder.layers[-1]
