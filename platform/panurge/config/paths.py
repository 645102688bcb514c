"""Resolves the job keys whose values are paths to absolute paths."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError

from panurge.config.mistakes import make_error
from panurge.config.parsing import Entry
from panurge.config.schema.data import MixedCorpus, TestSet
from panurge.config.schema.sweep import Reference
from panurge.storage import resolve_storage
from panurge_models.encoders.spec import LOG_MEL
from panurge_models.errors import InputError
from panurge_models.kinds import KINDS
from panurge_models.settings import Settings
from panurge_models.writing.settings import FusedEncoder

_TEXT_MODEL_KEYS = {f"model.{kind.settings.TEXT_MODEL_KEY}" for kind in KINDS.values() if kind.settings.TEXT_MODEL_KEY}
PRETRAINED_KEYS = {"model.encoder", *_TEXT_MODEL_KEYS}
_MODEL_KEYS = {*PRETRAINED_KEYS, "model.init_from", "label.teachers", "label.punctuation"}
_CORPUS_KEYS = {"data.corpus", "data.dev", "data.test", "label.recordings", "label.corpus", "label.held_out"}
_STORE_KEYS = {"storage", "label.output"}
# List keys that also accept a single item without brackets.
_OPTIONAL_BRACKET_KEYS = {"data.test", "model.fuse", "label.recordings", "label.held_out"}
_PATH_LIST_KEYS = {"label.recordings", "label.held_out", "label.teachers"}
_ITEM_SCHEMAS: dict[str, type[Settings]] = {
    "data.corpus": MixedCorpus,
    "data.test": TestSet,
    "model.fuse": FusedEncoder,
    "report.references": Reference,
}
_MAX_SHOWN_ITEM_LENGTH = 80


def resolve_paths(entry: Entry, on_cluster: bool) -> Any:
    """Return the value of `entry` with every path in it made absolute, or raise if one does not exist.

    With `on_cluster`, an absolute path that does not exist on this machine is left for the cluster's nodes to find.
    """
    value = entry.value
    if entry.key in _OPTIONAL_BRACKET_KEYS and isinstance(value, str):
        value = [value]
    with _report_at(entry):
        if isinstance(value, list) and entry.key in _ITEM_SCHEMAS:
            return [_resolve_list_item(entry, item, on_cluster) for item in value]
        if isinstance(value, list) and entry.key in _PATH_LIST_KEYS:
            return [_resolve_scalar(entry, item, on_cluster) for item in value]
        return _resolve_scalar(entry, value, on_cluster)


def match_stored_spelling(path: Path) -> Path:
    """Return `path` in the Unicode normalization that its components have on disk.

    macOS decomposes the accents in file names, and a job file may or may not.
    """
    matched = Path()
    for name in path.parts:
        spellings = [name]
        if not name.isascii():
            spellings += [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
        matched = next(filter(os.path.exists, (matched / spelling for spelling in spellings)), matched / name)
    return matched


@contextmanager
def _report_at(entry: Entry) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, ValueError, RuntimeError) as error:  # `expanduser` raises RuntimeError
        raise make_error(entry.location, str(error), entry.key) from error


def _resolve_scalar(entry: Entry, value: Any, on_cluster: bool) -> Any:
    if not isinstance(value, str) or not value:
        return value  # the schema rejects it
    if entry.key in _STORE_KEYS:
        return resolve_storage(value, entry.base_directory)
    if entry.key in _CORPUS_KEYS or entry.key == "decode.lm":
        return _resolve_directory(entry, value, on_cluster)
    if entry.key in _MODEL_KEYS and value != LOG_MEL:
        # The settings of `model.init_from` are read on this machine, so it cannot be left to the nodes.
        return _resolve_model(entry, value, on_cluster and entry.key != "model.init_from")
    return value


def _resolve_directory(entry: Entry, value: str, on_cluster: bool) -> str:
    """Resolve a path that must be a directory. A corpus may also be an S3 prefix or a single file."""
    is_corpus = entry.key in _CORPUS_KEYS
    if is_corpus and value.startswith("s3://"):
        return value.rstrip("/")
    if "://" in value:
        expected = "a directory or an s3:// prefix" if is_corpus else "a directory"
        raise InputError(f"{entry.key} must be {expected}, not {value}. Copy or mount it there.")
    path = match_stored_spelling(entry.base_directory / Path(value).expanduser()).resolve()
    if path.is_dir() or (is_corpus and path.is_file()):
        return str(path)
    if on_cluster and value.startswith("/"):
        return str(PurePosixPath(value))
    raise InputError(
        f"{entry.key} names {path}, which is not a directory. A relative path starts from the file that contains it."
    )


def _resolve_model(entry: Entry, value: str, on_cluster: bool) -> str:
    """Resolve a model's directory. A Hub id, a job name or a trial id is returned unchanged."""
    # Without config.json, a directory that happens to have a job's name is not a model.
    has_config = match_stored_spelling(entry.base_directory / Path(value).expanduser() / "config.json").is_file()
    if has_config or value.startswith((".", "/", "~")):
        return _resolve_directory(entry, value, on_cluster)
    return value


def _resolve_list_item(entry: Entry, item: Any, on_cluster: bool) -> dict[str, Any]:
    """Validate one item of a list of mappings, in which a bare value stands for the item's path or encoder."""
    schema = _ITEM_SCHEMAS[entry.key]
    main_field = "encoder" if schema is FusedEncoder else "path"
    fields = item if isinstance(item, dict) else {main_field: item}
    try:
        validated = schema.model_validate(fields)
    except ValidationError as error:
        details = error.errors()[-1]
        form = "is a directory, or has" if "path" in schema.model_fields else "has"
        raise InputError(
            f"an item of {entry.key} {form} the keys {', '.join(schema.model_fields)}. "
            f"In {str(item)[:_MAX_SHOWN_ITEM_LENGTH]}, {details['loc'][0]} is wrong: {details['msg'].lower()}."
        ) from error
    if isinstance(validated, FusedEncoder):
        return _resolve_fused_encoder(entry, validated, on_cluster)
    if fields.get("path"):
        return fields | {"path": _resolve_directory(entry, fields["path"], on_cluster)}
    return fields


def _resolve_fused_encoder(entry: Entry, item: FusedEncoder, on_cluster: bool) -> dict[str, Any]:
    if item.encoder == LOG_MEL:
        if item != FusedEncoder(encoder=LOG_MEL):
            raise InputError("in model.fuse, log-mel has no revision and no layers.")
        return item.model_dump()
    encoder = _resolve_model(entry, item.encoder, on_cluster)
    if item.encoder_revision and encoder.startswith("/"):
        raise InputError(f"in model.fuse, {item.encoder} is a directory, which has no encoder_revision.")
    return item.model_dump() | {"encoder": encoder}
