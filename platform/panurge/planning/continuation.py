"""Finds a finished trial whose updates are the first updates of a longer one, so that they need not be repeated."""

from dataclasses import replace
from typing import NamedTuple

from panurge.config.recipe import Recipe
from panurge.planning.trial_id import Stage, make_trial_record
from panurge.results.schemas import TrialRecord
from panurge.results.store_keys import OPTIMIZER_FILE, get_checkpoint_prefix
from panurge.storage.base import Store
from panurge.storage.manifest import has_manifest, read_manifest

# The default of each of these keys is a fraction of `max_updates`.
_LENGTH_DEPENDENT_KEYS = (
    "warmup_updates",
    "hold_updates",
    "freeze_encoder_updates",
    "encoder_warmup_updates",
    "eval_every_updates",
)
_INIT_FROM_ADVICE = "model.init_from starts from their weights"


class ContinuationResult(NamedTuple):
    trial: TrialRecord | None = None
    """The trial to continue, if there is one."""
    note: str | None = None
    """Otherwise, why a shorter trial with the same settings cannot be continued, if there is one."""


class ContinuationFinder:
    """Searches `records`, the trials of a job's previous runs."""

    def __init__(self, store: Store, records: list[TrialRecord]) -> None:
        self._store = store
        finished_records = [record for record in records if record.status == "finished"]
        self._longest_first = sorted(finished_records, key=lambda record: -record.updates)

    def find_trial(self, stage: Stage, new_record: TrialRecord) -> ContinuationResult:
        """Find the longest finished trial that the trial `new_record` of `stage` can continue."""
        notes = []
        for record in self._longest_first:
            # An earlier release's record lacks the keys that were added later, so parsed settings are compared.
            if record.seed != new_record.seed or record.settings != new_record.settings:
                continue
            lengths = {key: record.recipe[key] for key in ("max_updates", *_LENGTH_DEPENDENT_KEYS)}
            short_recipe = stage.recipe.model_copy(update=lengths)
            if short_recipe.max_updates >= stage.recipe.max_updates:
                continue
            short_record = make_trial_record(replace(stage, recipe=short_recipe), new_record.seed, new_record.follows)
            if short_record.id != record.id:
                continue
            obstacle = find_continuation_obstacle(short_recipe, stage.recipe)
            if not obstacle and not self._has_optimizer_state(record):
                obstacle = f"their optimizer's state was freed. {_INIT_FROM_ADVICE}"
            if not obstacle:
                return ContinuationResult(trial=record)
            notes.append(
                f"Trials of {short_recipe.max_updates} updates are not continued, and start again: {obstacle}."
            )
        return ContinuationResult(note=notes[0] if notes else None)

    def _has_optimizer_state(self, record: TrialRecord) -> bool:
        prefix = get_checkpoint_prefix(record.id, record.updates)
        return has_manifest(self._store, prefix) and OPTIMIZER_FILE in read_manifest(self._store, prefix).sha256


def find_continuation_obstacle(short: Recipe, long: Recipe) -> str | None:
    """Return why the updates of the recipe `short` are not the first updates of `long`, or None if they are."""
    if long.schedule != "inverse_sqrt":
        return (
            f"the {long.schedule} decay depends on the length, so their learning rates differ from this job's. "
            f"{_INIT_FROM_ADVICE}"
        )
    changed_keys = [key for key in _LENGTH_DEPENDENT_KEYS if getattr(short, key) != getattr(long, key)]
    is_frozen_in_both = not short.unfreezes_encoder and long.freeze_encoder_updates >= short.max_updates
    if is_frozen_in_both:
        changed_keys = [key for key in changed_keys if "encoder" not in key]
    if changed_keys:
        return "to continue them, keep " + " ".join(f"train.{key}={getattr(short, key)}" for key in changed_keys)
    if short.unfreezes_encoder and short.freeze_encoder_updates + short.encoder_warmup_updates > short.max_updates:
        return "they ended within the encoder's warm-up, whose learning rates depended on their length"
    return None
