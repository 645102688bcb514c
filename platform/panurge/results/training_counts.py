"""How many utterances a trial trained on, and how many were left out for each reason."""

import logging
from collections.abc import Sequence

from pydantic import BaseModel

from panurge.results.records import read_trial
from panurge.results.schemas import TrialRecord
from panurge.storage.base import Store
from panurge_models.records import DamagedRecordError

logger = logging.getLogger(__name__)


class TrainingCounts(BaseModel):
    training_utterances: int = 0
    left_out: dict[str, int] = {}
    """The number of utterances, by reason."""


def read_training_counts(store: Store, trial: TrialRecord) -> list[TrainingCounts]:
    """Return the counts of each stage up to the trial's own, omitting stages whose records cannot be read."""
    earlier_counts = []
    try:
        if trial.follows and (previous := read_trial(store, trial.follows)):
            earlier_counts = read_training_counts(store, previous)
    except DamagedRecordError:
        logger.debug("The record of the stage before %s is damaged", trial.id, exc_info=True)
    return [*earlier_counts, TrainingCounts.model_validate(trial.data)]


def describe_left_out(stages: Sequence[TrainingCounts]) -> list[str]:
    """Return a sentence for each stage that left utterances out."""
    sentences = []
    for number, counts in enumerate(stages, 1):
        if left_out_count := sum(counts.left_out.values()):
            stage = f" in stage {number}" if len(stages) > 1 else ""
            reasons = ", ".join(f"{count} {reason}" for reason, count in counts.left_out.items())
            total_count = left_out_count + counts.training_utterances
            sentences.append(f"Left out of training{stage}, {left_out_count} of {total_count} utterances: {reasons}.")
    return sentences
