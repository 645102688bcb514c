"""Groups a scored set's utterances by speaker or recording: errors within one group are correlated."""

from collections.abc import Hashable, Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

ResamplingUnit = Literal["speaker", "recording", "utterance"]
# Below this count, Student's quantile is so large that the test would detect almost nothing.
MIN_CLUSTER_COUNT = 5


class UtteranceClusters(BaseModel):
    """The units that a verdict resamples in one set."""

    unit: ResamplingUnit
    count: int
    labels: list[int] = []
    """The cluster index of each utterance. Empty if each utterance is its own cluster."""
    too_few: dict[ResamplingUnit, int] = {}
    """The units of which the set has fewer than `MIN_CLUSTER_COUNT`, with their counts."""
    is_recorded: bool = True
    """False if the job's record predates this field, so that the speakers are unknown."""

    def get_labels(self) -> np.ndarray:
        return np.array(self.labels) if self.labels else np.arange(self.count)

    def compute_degrees_of_freedom(self) -> float:
        """Return Kish's effective cluster count minus one, which discounts clusters of unequal sizes."""
        sizes = np.bincount(self.get_labels())
        return max(1.0, float(sizes.sum() ** 2 / (sizes**2).sum()) - 1)

    def describe_scope(self) -> str:
        """Return the sentence of a verdict that names the unit, and the population that the verdict holds for."""
        method = f"The test resamples {self.count} {self.unit if self.count == 1 else f'{self.unit}s'}"
        if not self.is_recorded:
            return (
                f"{method}, so the verdict holds for these speakers only. To resample speakers or recordings, "
                "run the job again: that records them, and trains no finished trial."
            )
        if self.too_few:
            units = " and ".join(f"{unit}s" for unit in self.too_few)
            populations = " and ".join(
                f"this {unit}" if count == 1 else f"these {count} {unit}s" for unit, count in self.too_few.items()
            )
            return f"{method}. The set has too few {units}, so the verdict holds for {populations} only."
        if self.unit == "utterance":
            return f"{method}. The set names no speakers, so the verdict holds for these speakers only."
        return f"{method}."


def assign_clusters(speakers: Sequence[str], recordings: Sequence[Hashable]) -> UtteranceClusters:
    """Select the coarsest unit that has enough clusters.

    Args:
        speakers: The speaker of each utterance. An empty one is unknown, and is identified by its recording.
        recordings: The recording of each utterance.
    """
    labels: dict[ResamplingUnit, list[int]] = {}
    if any(speakers):
        # A tuple cannot equal a speaker's name.
        speaker_keys = [speaker or (recording,) for speaker, recording in zip(speakers, recordings, strict=True)]
        labels["speaker"] = _index_keys(speaker_keys)
    if len(set(recordings)) < len(recordings):
        labels["recording"] = _index_keys(recordings)
    counts = {unit: max(indices) + 1 for unit, indices in labels.items()}
    too_few = {unit: count for unit, count in counts.items() if count < MIN_CLUSTER_COUNT}
    usable_units = [unit for unit in counts if unit not in too_few]
    if not usable_units:
        return UtteranceClusters(unit="utterance", count=len(speakers), too_few=too_few)
    unit = min(usable_units, key=counts.__getitem__)
    return UtteranceClusters(unit=unit, count=counts[unit], labels=labels[unit], too_few=too_few)


def _index_keys(keys: Sequence[Hashable]) -> list[int]:
    """Number the distinct `keys` in order of first occurrence, and return the number of each item."""
    indices: dict[Hashable, int] = {}
    return [indices.setdefault(key, len(indices)) for key in keys]
