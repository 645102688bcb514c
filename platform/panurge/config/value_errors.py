"""Converts pydantic's validation errors to mistakes that name the job key, its line, its value and the fix."""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from panurge.config.key_validation import SPACE, is_replaced_by, list_keys, list_sections
from panurge.config.mistakes import Mistake, is_within
from panurge.config.parsing import Entries
from panurge.config.schema.job import Job
from panurge_models.kinds import KINDS
from panurge_models.settings import SettingError, Settings

_MAX_SHOWN_VALUE_LENGTH = 80
_EXPECTED_BY_ERROR_TYPE = {
    "union_tag_invalid": " or ".join(KINDS),
    "int_type": "a whole number",
    "float_type": "a number (with a decimal point, not a comma)",
    "string_type": "text",
    "bool_type": "true or false",
    "list_type": "a list such as [1, 2]",
    "too_short": "a non-empty list",
    "too_long": "a shorter list",
    "string_too_short": "non-empty text",
    "string_pattern_mismatch": "up to 100 letters, digits, dots, hyphens and underscores",
}
# For an error of length or pattern.
_EXPECTED_BY_FIELD: dict[int | str, str] = {
    "teachers": "a list of two",
    "language": "a code such as fr",
    "target_language": "a code such as fr",
}
_FIRST_REQUIRED_KEY = {"data": "data.corpus", "model": "model.kind"}
# What the validator of `Job` itself reads. That of a section reads only the section.
_JOB_VALIDATOR_KEYS = ("model.kind", "model.task", "model.init_from", "data.test")


def convert_validation_error(
    error: ValidationError, schema: type[Settings], entries: Entries, default_location: str
) -> list[Mistake]:
    """Return one mistake for each key that `schema` rejected.

    `entries` give the keys' locations and their values as written. `default_location` is for a key that is not set.
    """
    known_keys = {*list_keys(schema), *list_sections(schema)}
    details_by_key: dict[str, list[ErrorDetails]] = defaultdict(list)
    for details in error.errors():
        details_by_key[_get_job_key(details, known_keys)].append(details)

    mistakes = []
    for key, key_details in details_by_key.items():
        details = key_details[0]
        location = _find_location(key, entries)
        if details["type"] in ("missing", "union_tag_not_found"):
            mistakes.append(_describe_missing_key(key, details, schema, default_location))
        elif _find_setting_error(details):
            mistakes.append(_describe_conflict(key, details, entries, default_location))
        elif details["type"] == "extra_forbidden":
            message = f"a {details['loc'][1]} model has no {key}. Remove it, or set it to null."
            mistakes.append(Mistake(location or default_location, message, (key,), ("model.init_from",)))
        else:
            value = entries[key].value if key in entries else details["input"]
            invalid_keys = ("model",) if key == "model.kind" else (key,)
            # A key that the job does not set has a default that was derived from other keys.
            depends_on = () if location else (key.partition(".")[0],)
            message = _describe_wrong_value(key, value, key_details)
            mistakes.append(Mistake(location or default_location, message, invalid_keys, depends_on))
    return mistakes


def _find_setting_error(details: ErrorDetails) -> SettingError | None:
    cause = details.get("ctx", {}).get("error")
    return cause if isinstance(cause, SettingError) else None


def _get_key_parts(details: ErrorDetails) -> list[str]:
    """Return pydantic's path to the error, without the kind's name, which it inserts below `model`."""
    return [str(part) for part in details["loc"] if part not in KINDS]


def _get_job_key(details: ErrorDetails, known_keys: Collection[str]) -> str:
    parts = _get_key_parts(details)
    if details["type"].startswith("union_tag"):
        parts.append("kind")
    if setting_error := _find_setting_error(details):
        parts.append(setting_error.key)
    # The path may go on into a list's items or a union's members.
    prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next(prefix for prefix in prefixes if prefix in known_keys)


def _find_location(key: str, entries: Entries) -> str | None:
    """Return the location of `key`, of its equivalent, or of the first key below it."""
    return next((entry.location for written_key, entry in entries.items() if is_replaced_by(written_key, key)), None)


def _describe_missing_key(key: str, details: ErrorDetails, schema: type[Settings], location: str) -> Mistake:
    key = _FIRST_REQUIRED_KEY.get(key, key)
    is_model_key = is_within(key, "model")
    if schema is not Job:
        advice = "Labelling needs name, label.recordings, label.teachers and label.held_out, which may be []."
    elif is_model_key and key not in ("model.kind", "model.encoder"):
        advice = f"A {details['loc'][1]} model needs it."
    else:
        advice = "A job needs name, data.corpus, model.kind and model.encoder."
    invalid_key = "model" if is_model_key and key != "model.encoder" else key
    depends_on = (key, "model.init_from") if is_model_key else (key,)
    return Mistake(location, f"{key} is missing. {advice}", (invalid_key,), depends_on)


def _describe_conflict(key: str, details: ErrorDetails, entries: Entries, default_location: str) -> Mistake:
    """Describe the error of a validator that compares several keys."""
    section = ".".join(_get_key_parts(details))
    invalid_key = key
    if section and not _find_location(key, entries):
        invalid_key = section  # `key` has its default, so another key of the section is at fault
    location = _find_location(invalid_key, entries) or default_location
    depends_on = (section,) if section else _JOB_VALIDATOR_KEYS
    return Mistake(location, f"{key}: {_find_setting_error(details)}.", (invalid_key,), depends_on)


def _describe_wrong_value(key: str, value: Any, key_details: list[ErrorDetails]) -> str:
    """`key_details` has one item for each member of a union type."""
    expected = " or ".join(dict.fromkeys(_describe_expected(details) for details in key_details))
    shown_value = json.dumps(value, default=str, ensure_ascii=False)[:_MAX_SHOWN_VALUE_LENGTH]
    message = f"{key} must be {expected}, not {shown_value}."
    advice = _find_advice(key, value, key_details)
    return f"{message} {advice}" if advice else message


def _describe_expected(details: ErrorDetails) -> str:
    field = details["loc"][-1]
    if field in _EXPECTED_BY_FIELD and details["type"] in ("too_short", "too_long", "string_pattern_mismatch"):
        return _EXPECTED_BY_FIELD[field]
    expected = _EXPECTED_BY_ERROR_TYPE.get(details["type"], details["msg"].removeprefix("Input should be "))
    return f"a list whose items are each {expected}" if isinstance(field, int) else expected


def _find_advice(key: str, value: Any, key_details: list[ErrorDetails]) -> str | None:
    error_types = {details["type"] for details in key_details}
    if isinstance(value, list):
        has_wrong_item = any(isinstance(details["loc"][-1], int) for details in key_details)
        accepts_list = has_wrong_item or error_types & {"too_short", "too_long"}
        is_sweepable = key.partition(".")[0] in ("model", "train", "decode")
        return f"To try several values, list them under {SPACE}." if is_sweepable and not accepts_list else None
    if isinstance(value, str):
        if value.lower() in ("yes", "no", "on", "off"):
            return "YAML 1.2 reads only true and false as booleans."
        if error_types & {"int_type", "float_type"} and re.fullmatch(r"[\d.]+(e-?\d+)?", value):
            return "Remove its quotes."
    return "Put it in quotes." if error_types == {"string_type"} else None
