"""A trial's training curves, which determine its best checkpoint and when it stops."""

import logging

from pydantic import BaseModel

from panurge.config.recipe import Recipe
from panurge.results.degeneration import DegenerationRates
from panurge.results.metrics import make_ranking_key
from panurge.results.records import read_record
from panurge.results.schemas import Intervention
from panurge.results.store_keys import get_curves_key
from panurge.storage.base import Store
from panurge_models.records import DamagedRecordError, Record

logger = logging.getLogger(__name__)


class DevEvaluation(BaseModel):
    update: int
    scores: dict[str, float]
    degenerate: bool


class DevProbeResult(BaseModel):
    """The result of decoding a fixed subset of dev, to detect divergence."""

    update: int
    skill: float
    """chrF, or 100 minus the CER: the score that responds earliest in training. Higher is better."""
    flaws: DegenerationRates


class History(Record):
    losses: list[float | None] = []
    """The loss of each update, or None if the update was skipped."""
    gradient_norms: list[float | None] = []
    evaluations: list[DevEvaluation] = []
    loss_scale: float = 1.0
    looks: list[DevProbeResult] = []
    interventions: list[Intervention] = []
    """A rollback rewinds the fields above, but keeps these."""
    lost: list[int] = []
    """The updates whose checkpoints were missing or damaged when they were needed."""
    diagnosis: str | None = None
    """The cause of the collapse that ended training, if any."""

    @property
    def update(self) -> int:
        return len(self.losses)

    @property
    def rollbacks(self) -> list[Intervention]:
        return [intervention for intervention in self.interventions if intervention.kind == "rollback"]

    def find_best_evaluation(self, recipe: Recipe, max_update: int | None = None) -> DevEvaluation | None:
        """Return the best evaluation up to `max_update` whose checkpoint is not lost. The earliest wins a tie."""

        def get_rank(evaluation: DevEvaluation) -> tuple[float, ...]:
            return not evaluation.degenerate, *make_ranking_key(evaluation.scores, recipe.select_by)

        return max(self._list_usable_evaluations(max_update), key=get_rank, default=None)

    def list_averaging_candidates(self, recipe: Recipe, max_update: int | None = None) -> list[list[int]]:
        """Return groups of updates, up to `max_update`, whose checkpoints can be averaged. The preferred one is first.

        Checkpoints from before and after the encoder is unfrozen have different encoders, so they never share a group.
        """
        if recipe.average_checkpoints <= 1:
            return []

        def get_priority(evaluation: DevEvaluation) -> tuple[float, ...]:
            if recipe.average_of == "best":
                return make_ranking_key(evaluation.scores, recipe.select_by)
            return (evaluation.update,)

        updates_by_phase: dict[bool, list[int]] = {}
        for evaluation in sorted(self._list_usable_evaluations(max_update), key=get_priority, reverse=True):
            if not evaluation.degenerate:
                is_unfrozen = evaluation.update > recipe.freeze_encoder_updates
                updates_by_phase.setdefault(is_unfrozen, []).append(evaluation.update)
        return [sorted(updates[: recipe.average_checkpoints]) for updates in updates_by_phase.values()]

    def _list_usable_evaluations(self, max_update: int | None) -> list[DevEvaluation]:
        if max_update is None:
            max_update = self.update
        return [
            evaluation
            for evaluation in self.evaluations
            if evaluation.update <= max_update and evaluation.update not in self.lost
        ]

    def drop_unscheduled_evaluations(self, recipe: Recipe) -> History:
        """Return a copy without the evaluation that was run only because training ended at its update."""
        unscheduled_updates = {
            evaluation.update for evaluation in self.evaluations if evaluation.update % recipe.eval_every_updates
        }
        evaluations = [evaluation for evaluation in self.evaluations if evaluation.update not in unscheduled_updates]
        probes = [probe for probe in self.looks if probe.update not in unscheduled_updates]
        return self.model_copy(update={"evaluations": evaluations, "looks": probes})

    def should_stop(self, recipe: Recipe) -> bool:
        """Return whether training has reached `max_updates`, collapsed, or exhausted early stopping's patience."""
        if self.update >= recipe.max_updates or self.diagnosis:
            return True
        best = self.find_best_evaluation(recipe)
        if best is None or recipe.patience is None:
            return False
        patience_start = max(best.update, recipe.warmup_end_update)
        return sum(evaluation.update > patience_start for evaluation in self.evaluations) >= recipe.patience


def read_curves(store: Store, trial_id: str) -> History | None:
    return read_record(store, get_curves_key(trial_id), History)


def read_intact_curves(store: Store, trial_id: str) -> History | None:
    """Return None for damaged curves too, which must not stop a report: a warning names the file."""
    try:
        return read_curves(store, trial_id)
    except DamagedRecordError as error:
        logger.warning("%s", error)
        return None
