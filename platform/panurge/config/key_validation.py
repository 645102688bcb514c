"""The set of job keys, and the errors for a key that is not in it."""

import difflib
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from panurge.config.mistakes import ALL_KEYS, JobFileError, is_within, make_error
from panurge.config.schema.job import EQUIVALENT_KEYS, Job
from panurge.config.stages import STAGES, check_stage_key, split_stage
from panurge_models.settings import Settings

SPACE = "sweep.space"
EXTENDS = "extends"
_MIN_SUGGESTION_SIMILARITY = 0.7
_BATCH_SIZE_ADVICE = (
    "Set train.effective_batch to the utterances in one update (batch size x accumulation x GPUs); "
    "Panurge shards and accumulates by itself."
)
# Key names that other toolkits use.
_ADVICE_BY_FOREIGN_NAME = {
    "batch_size": _BATCH_SIZE_ADVICE,
    "gradient_accumulation": _BATCH_SIZE_ADVICE,
    "gradient_accumulation_steps": _BATCH_SIZE_ADVICE,
    "seed": "Write sweep.seeds: [1].",
    "variants": "List them under sweep.space.variants, each with a name.",
    "num_samples": "Did you mean sweep.configurations?",
    "n_trials": "Did you mean sweep.configurations, or sweep.max_trials?",
    "lr": "Did you mean train.learning_rate?",
    "mask_time_prob": "Set train.augment.time_mask, which is the fraction of frames masked.",
    "max_eval_batches": "Dev and test are always scored in full. Remove it.",
}


def _walk_schema(section: type[Settings], prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Yield each dotted key below `section`, and whether it is a section itself."""
    for name, field in section.model_fields.items():
        field_types: list[Any] = [field.annotation]
        if get_origin(field.annotation) in (Union, UnionType):
            field_types = [member for member in get_args(field.annotation) if member is not NoneType]
        is_section = all(isinstance(member, type) and issubclass(member, Settings) for member in field_types)
        yield prefix + name, is_section
        if is_section:
            for member in field_types:
                yield from _walk_schema(member, f"{prefix}{name}.")


def list_keys(schema: type[Settings]) -> list[str]:
    """Return the dotted keys of `schema` that take a value."""
    return [key for key, is_section in dict(_walk_schema(schema)).items() if not is_section]


def list_sections(schema: type[Settings]) -> list[str]:
    """Return the dotted keys of `schema` that contain other keys."""
    return [key for key, is_section in dict(_walk_schema(schema)).items() if is_section]


KEYS = list_keys(Job)
SECTIONS = set(list_sections(Job))
_EQUIVALENT_KEY = {
    f"train.{first}": f"train.{second}" for pair in EQUIVALENT_KEYS for first, second in (pair, pair[::-1])
}


def find_equivalent_key(key: str) -> str | None:
    """Return the key that sets the same quantity in another unit, such as `max_epochs` for `max_updates`."""
    inner_key = split_stage(key).key
    if inner_key not in _EQUIVALENT_KEY:
        return None
    return key.removesuffix(inner_key) + _EQUIVALENT_KEY[inner_key]


def is_replaced_by(earlier_key: str, key: str) -> bool:
    """Return whether setting `key` replaces `earlier_key`: the same key, its equivalent, or a key below it."""
    return earlier_key == find_equivalent_key(key) or is_within(earlier_key, key)


def check_key(key: str, value: Any, location: str) -> None:
    """Raise unless a job may set `key`. A section accepts only null or an empty mapping as its `value`."""
    stage, inner_key = split_stage(key)
    is_empty = value in (None, {})
    if key == STAGES or (stage is not None and not inner_key):
        if not is_empty:
            message = f"{STAGES} takes names, each with the keys that it changes: `long: {{train: ...}}`."
            raise make_error(location, message, STAGES)
    elif inner_key in SECTIONS:
        if not is_empty:
            example = next(known_key for known_key in KEYS if is_within(known_key, inner_key))
            raise make_error(
                location, f"{inner_key} is a section, not a value. It takes keys such as {example}.", inner_key
            )
    elif inner_key not in KEYS:
        raise _describe_unknown_key(inner_key, location)
    if stage is not None:
        check_stage_key(stage, inner_key, location)


def _describe_unknown_key(key: str, location: str) -> JobFileError:
    section, _, name = key.rpartition(".")
    invalid_keys = [key]
    if name in _ADVICE_BY_FOREIGN_NAME:
        advice = _ADVICE_BY_FOREIGN_NAME[name]
    elif section == "model.fuse":
        advice = "model.fuse takes a list, such as [log-mel, {encoder: openai/whisper-small, encoder_layer: 7}]."
    elif section in ("data.corpus", "data.test"):
        advice = f"{section} takes a directory or a list, such as [{{path: DIRECTORY}}]."
    elif section in KEYS:
        advice = f"{section} takes a value, not keys of its own."
    elif suggestion := find_similar_key(key, [*KEYS, EXTENDS, STAGES]):
        advice = f"Did you mean {suggestion}?"
        invalid_keys.append(ALL_KEYS if suggestion == EXTENDS else suggestion)
    else:
        advice = "`panurge schema` lists the keys."
    return make_error(location, f"unknown key {key}. {advice}", *invalid_keys)


def find_similar_key(key: str, known_keys: list[str]) -> str | None:
    """Return the key that was probably meant: the same name in another section, or else a close spelling."""
    key = key.lower()
    name = key.rpartition(".")[2]
    same_name = [known_key for known_key in known_keys if known_key.rpartition(".")[2] == name]
    same_depth = [known_key for known_key in same_name if known_key.count(".") == key.count(".")]
    if same_name:
        matches = difflib.get_close_matches(key, same_depth or same_name, n=1, cutoff=0)
    else:
        matches = difflib.get_close_matches(key, known_keys, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    return matches[0] if matches else None
