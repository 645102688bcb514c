"""Formats tables, numbers and training events as text."""

import re
from collections.abc import Sequence
from typing import Any

from panurge.results.schemas import Intervention

MISSING = "-"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB")
_MAX_LISTED_SKIPS = 5


def strip_control_characters(text: str) -> str:
    """Replace line breaks, terminal escapes and bidirectional controls in `text` with spaces."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def format_cell(value: Any) -> str:
    return MISSING if value is None else str(value)


def format_columns(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Return a table of aligned columns. No cell is truncated to fit the terminal, so ids survive a pipe."""
    cells = [[strip_control_characters(format_cell(value)) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def format_number(value: float | None, digits: int = 1) -> str:
    return MISSING if value is None else f"{value:.{digits}f}"


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` in decimal units, such as "512 B" or "1.5 GB"."""
    digit_count = len(str(int(byte_count)))
    exponent = min(len(_BYTE_UNITS) - 1, (digit_count - 1) // 3)
    value = format_number(byte_count / 1000**exponent, digits=1 if exponent else 0)
    return f"{value} {_BYTE_UNITS[exponent]}"


def format_interventions(interventions: Sequence[Intervention]) -> list[str]:
    """Return one line for all the skipped updates, then one line for each other intervention."""
    skips = [intervention for intervention in interventions if intervention.kind == "skip"]
    lines = [_format_skips(skips)] if skips else []
    return lines + [_format_recovery(intervention) for intervention in interventions if intervention.kind != "skip"]


def _format_skips(skips: Sequence[Intervention]) -> str:
    items = [f"{skip.update} ({skip.cause})" for skip in skips[:_MAX_LISTED_SKIPS]]
    if len(skips) > _MAX_LISTED_SKIPS:
        items.append("...")
    noun = "update" if len(skips) == 1 else "updates"
    return f"skipped {len(skips)} {noun}: {', '.join(items)}."


def _format_recovery(intervention: Intervention) -> str:
    cause = f"at update {intervention.update}, {intervention.cause.rstrip('.')}."
    if intervention.back_to is None:
        return cause
    action = "rolled back to" if intervention.kind == "rollback" else "resumed from"
    outcome = f"Training {action} update {intervention.back_to}"
    changes = [
        f"the {part}'s learning rate x {factor:.2g}" for part, factor in intervention.rates.items() if factor != 1
    ]
    if intervention.micro_batch_seconds:
        changes.append(f"micro-batches of {intervention.micro_batch_seconds:g} s")
    if changes:
        outcome += f", with {' and '.join(changes)}"
    return f"{cause} {outcome}."


def format_model_updates(update: int | None, averaged_updates: Sequence[int]) -> str:
    """Name the checkpoints of a model: `averaged_updates` if there are any, else `update`."""
    if averaged_updates:
        return f"the average of updates {', '.join(map(str, averaged_updates))}"
    return f"update {update}"
