"""The settings that a model inherits from the one that it starts from: `model.init_from`, or the previous stage."""

from typing import Any

from panurge.config.mistakes import JobFileError, Mistake, is_within
from panurge.config.parsing import Entries, flatten_keys
from panurge.config.paths import PRETRAINED_KEYS
from panurge_models.kinds import KINDS
from panurge_models.pretrained.references import strip_directory
from panurge_models.settings import ModelSettings, SettingError


def inherit_model_settings(source: ModelSettings, values: dict[str, Any], entries: Entries) -> dict[str, Any]:
    """Return the job's `values` merged with the settings of `source`, the model that `model.init_from` names.

    Raises if one of `entries` contradicts a setting that the weights of `source` determine.
    """
    kind = str(values.get("model.kind", source.kind))
    if kind not in KINDS:
        return values  # the schema rejects the kind
    is_same_kind = kind == source.kind
    source_settings = source.to_record() if is_same_kind else KINDS[kind].settings.get_inherited_settings(source)
    if source_settings is None:
        message = f"a {kind} cannot start from a {source.kind}, which model.init_from names."
        raise JobFileError(Mistake(entries["model.kind"].location, message, invalid_keys=("model",)))

    if is_same_kind:
        adjustable_keys = {f"model.{name}" for name in KINDS[kind].settings.ADJUSTABLE_KEYS}
    else:  # only the encoder has to match
        adjustable_keys = {f"model.{name}" for name in source_settings if not name.startswith("encoder")}
    inherited = dict(flatten_keys(source_settings, "model"))

    mistakes = []
    for key, entry in entries.items():
        is_determined = key in inherited or (is_same_kind and is_within(key, "model"))
        if is_determined and key not in adjustable_keys and _to_recorded_form(key, values[key]) != inherited.get(key):
            message = (
                f"{key} differs from the model that init_from names, which has {inherited.get(key)}. "
                "Remove it or, if it is inherited, set it to null."
            )
            mistakes.append(Mistake(entry.location, message, invalid_keys=(key,)))
    if mistakes:
        raise JobFileError(*mistakes)
    fixed = {key: value for key, value in inherited.items() if key not in adjustable_keys}
    return inherited | values | fixed


def _to_recorded_form(key: str, value: Any) -> Any:
    """Return `value` as a trained model records it, which is without the directories of its pretrained parts."""
    if key == "model.fuse" and isinstance(value, list):
        return [item | {"encoder": strip_directory(item["encoder"])} for item in value]
    if key in PRETRAINED_KEYS and isinstance(value, str):
        return strip_directory(value)
    return value


def check_can_start_from(source: ModelSettings, model: ModelSettings, entries: Entries, default_location: str) -> None:
    """Raise if `model` changes an adjustable setting in a way that the weights of `source` do not allow."""
    if source.kind != model.kind:
        return
    try:
        model.check_can_continue_from(source)
    except SettingError as error:
        key = f"model.{error.key}"
        location = entries[key].location if key in entries else default_location
        invalid_key = key if key in entries else "model"
        raise JobFileError(Mistake(location, f"{key} {error}.", (invalid_key,), depends_on=("model",))) from error
