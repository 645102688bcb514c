"""Detects degenerate outputs: empty, looping, or the same for every input."""

import re
from collections import Counter
from collections.abc import Sequence

from pydantic import BaseModel

# A word or a phrase five times in a row, or a character ten times.
_LOOP_PATTERN = re.compile(r"(\S.{1,60}?)(?: ?\1){4,}|(\S)(?: ?\2){9,}")
_MAX_SEARCHED_CHARACTERS = 500
_MIN_DEGENERATE_FRACTION = 0.9


class DegenerationRates(BaseModel):
    """Fractions of the utterances. An output does not count if its reference has the same property."""

    empty: float = 0.0
    looping: float = 0.0
    same: float = 0.0

    @property
    def total(self) -> float:
        return self.empty + self.looping + self.same

    @property
    def is_degenerate(self) -> bool:
        return self.total >= _MIN_DEGENERATE_FRACTION

    def __str__(self) -> str:
        rates = {"an empty output": self.empty, "a looping output": self.looping, "the same output": self.same}
        return f"the model gave {max(rates, key=rates.__getitem__)} for most of dev"


def is_looping(text: str) -> bool:
    return bool(_LOOP_PATTERN.search(text[:_MAX_SEARCHED_CHARACTERS]))


def compute_degeneration_rates(hypotheses: Sequence[str], references: Sequence[str]) -> DegenerationRates:
    constant_output = _find_majority_line(hypotheses) if _find_majority_line(references) is None else None
    counts: Counter[str] = Counter()
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        if not hypothesis.strip():
            if reference.strip():
                counts["empty"] += 1
        elif is_looping(hypothesis) and not is_looping(reference):
            counts["looping"] += 1
        elif hypothesis == constant_output:
            counts["same"] += 1
    return DegenerationRates(**{name: count / len(hypotheses) for name, count in counts.items()})


def _find_majority_line(lines: Sequence[str]) -> str | None:
    """Return the line that makes up more than half of `lines`, if there is one."""
    line, count = Counter(lines).most_common(1)[0]
    return line if count / len(lines) > 0.5 else None
