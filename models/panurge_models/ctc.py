"""The length constraint of CTC, for any model kind that uses it."""

import itertools
from collections.abc import Sequence


def why_too_long(labels: Sequence[int], outputs: int) -> str | None:
    """Return the reason to exclude an utterance if `outputs` frames cannot be aligned with `labels`, or else None.

    CTC needs one frame for each label, and a blank frame between repeated labels.
    """
    repeat_count = sum(label == next_label for label, next_label in itertools.pairwise(labels))
    if len(labels) + repeat_count > outputs:
        return "with more CTC labels than frames"
    return None
