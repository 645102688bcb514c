"""Training stages. `stages.NAME.KEY` sets KEY from stage NAME on, and each stage starts from the previous one."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from panurge.config.mistakes import is_within, make_error
from panurge.config.parsing import Entry
from panurge_models.kinds import KINDS

STAGES = "stages"
_MAX_STAGES = 50
_DATA_KEYS = {"data.corpus", "data.dev", "data.min_seconds", "data.max_seconds"}
_MODEL_KEYS = {
    f"model.{name}"
    for kind in KINDS.values()
    for name in kind.settings.ADJUSTABLE_KEYS - {"init_from", "trust_remote_code"}
}
# What a stage may change besides the `train` section.
_CHANGEABLE_KEYS = _DATA_KEYS | _MODEL_KEYS


class StagedKey(NamedTuple):
    stage: str | None
    """None for a key outside `stages`."""
    key: str
    """The key within the stage, which is empty for `stages.NAME` itself."""


def split_stage(key: str) -> StagedKey:
    if not key.startswith(f"{STAGES}."):
        return StagedKey(None, key)
    stage, _, inner_key = key.removeprefix(f"{STAGES}.").partition(".")
    return StagedKey(stage, inner_key)


def check_stage_key(stage: str, key: str, location: str) -> None:
    """Raise unless `stage` is a valid name and a stage may change `key`."""
    if not re.fullmatch(r"\w[\w-]{0,49}", stage):
        message = f"a stage's name is up to 50 letters, digits, hyphens and underscores, not {stage!r}."
        raise make_error(location, message, key or STAGES)
    is_training_key = is_within(key, "train") and key != "train.select_by"
    if not is_training_key and key not in {*_CHANGEABLE_KEYS, "data", "model", ""}:
        message = (
            f"a stage cannot change {key}. Set it outside `stages`. "
            f"A stage takes keys of train, and {', '.join(sorted(_CHANGEABLE_KEYS))}."
        )
        raise make_error(location, message, key)


def group_by_stage(entries: Mapping[str, Entry]) -> dict[str, list[Entry]]:
    """Return each stage's entries without their `stages.NAME` prefix, in the order that the stages were declared."""
    stages: dict[str, list[Entry]] = {}
    for full_key, entry in entries.items():
        stage, key = split_stage(full_key)
        if stage and not key:
            if len(stages) == _MAX_STAGES:
                raise make_error(entry.location, f"a job has {_MAX_STAGES} stages at most.", STAGES)
            stages[stage] = []
    for full_key, entry in entries.items():
        stage, key = split_stage(full_key)
        if stage and key:
            stages[stage].append(replace(entry, key=key))
    return stages
