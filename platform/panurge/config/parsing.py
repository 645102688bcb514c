"""Parses YAML files and KEY=VALUE overrides into flat entries, each with the location where it was written."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from panurge.config.mistakes import ALL_KEYS, JobFileError, Mistake, MistakeCollector, make_error
from panurge_models.errors import InputError

_MAX_FILE_BYTES = 100_000
_MAX_YAML_NODES = 50_000


@dataclass(frozen=True)
class Entry:
    key: str
    """A dotted key, such as `train.max_updates`."""
    value: Any
    location: str
    """`FILE:LINE`, or a description of an override."""
    base_directory: Path
    """The directory that a relative path in `value` starts from."""


Entries = dict[str, Entry]


def flatten_keys(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of the nested mapping `value` with their dotted keys, each prefixed with `key`.

    An empty mapping below the root is a leaf.
    """
    if isinstance(value, Mapping) and (value or not key):
        for name, child in value.items():
            yield from flatten_keys(child, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def nest_keys(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a mapping with dotted keys to nested dictionaries."""
    root: dict[str, Any] = {}
    for key, value in flat.items():
        *section_names, name = key.split(".")
        section = root
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = value
    return root


def read_entries(path: Path, collector: MistakeCollector, key_prefix: str = "") -> list[Entry]:
    """Read the YAML file at `path`, with its keys placed under `key_prefix`.

    A duplicate key is added to `collector`, and its first value is kept. A file that cannot be parsed raises.
    """
    root, document = _parse_yaml(_read_bounded(path), str(path))
    if not isinstance(document, dict):
        raise _make_syntax_error(f"{path}:1", "this file must hold lines of `key: value`.")

    line_numbers: dict[str, int] = {}
    for key, line_number in _iterate_key_lines(root, key_prefix):
        if key in line_numbers:
            message = f"{key} is already set on line {line_numbers[key]}. Keep one of the two."
            collector.add(Mistake(f"{path}:{line_number}", message, invalid_keys=(key,)))
        else:
            line_numbers[key] = line_number

    entries: Entries = {}
    for key, value in flatten_keys(document, key_prefix):
        if key == "name" and isinstance(value, str):
            value = unicodedata.normalize("NFC", value)  # jobs are looked up by name, and keyboards produce NFC
        entries.setdefault(key, Entry(key, value, f"{path}:{line_numbers.get(key, 1)}", path.parent))
    return list(entries.values())


def parse_override(override: str) -> list[Entry]:
    """Parse `KEY=VALUE`, where VALUE is YAML. A mapping gives one entry for each of its leaves."""
    key, _, text = override.partition("=")
    key = key.strip()
    location = f"the override {override}"
    if not key or not text.strip():
        raise _make_syntax_error(
            location, "write KEY=VALUE, such as train.max_updates=100. A value of null clears a key."
        )
    _, document = _parse_yaml(text.encode(), location)
    return [Entry(leaf_key, value, location, Path()) for leaf_key, value in flatten_keys(document, key)]


def _make_syntax_error(location: str, message: str) -> JobFileError:
    return make_error(location, message, ALL_KEYS)  # text that cannot be parsed could have set any key


def _read_bounded(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    if len(data) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {_MAX_FILE_BYTES // 1000} kB, the limit for a job file.")
    return data


def _parse_yaml(data: bytes, source: str) -> tuple[Node, Any]:
    """Return the node tree of `data`, which has line numbers, and its value. `source` names it in errors."""
    yaml = YAML(typ="safe", pure=True)
    yaml.allow_duplicate_keys = True  # `read_entries` reports them, with both lines
    try:
        root = yaml.compose(data)
        _validate_nodes(root, source)
        return root, yaml.load(data)
    except MarkedYAMLError as error:
        raise _describe_syntax_error(error, data, source) from error
    except YAMLError as error:
        raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8.") from error
    except (RecursionError, ValueError, TypeError) as error:
        raise _make_syntax_error(source, f"this is not valid YAML ({error}).") from error


def _describe_syntax_error(error: MarkedYAMLError, data: bytes, source: str) -> JobFileError:
    mark = error.problem_mark
    # ruamel.yaml has no error codes. An unclosed quote is detected far from where it was opened.
    if "scanning" in (error.context or "") and error.context_mark:
        mark = error.context_mark
    is_at_tab = b"\t" in b"".join(data.splitlines()[mark.line : mark.line + 1])
    advice = "Indent with spaces, not tabs." if is_at_tab else "Check indentation and quotes."
    no_break_space_offset = data.find("\N{NO-BREAK SPACE}".encode())
    if no_break_space_offset >= 0:
        line_number = len(data[: no_break_space_offset + 1].splitlines())
        advice += f" Line {line_number} has a no-break space, which YAML does not treat as whitespace."
    return _make_syntax_error(f"{source}:{mark.line + 1}", f"this is not valid YAML ({error.problem}). {advice}")


def _validate_nodes(root: Node, source: str) -> None:
    """Reject decimal commas, and aliases that expand a small file into a huge or infinite document."""
    pending = [root]
    node_count = 0
    while pending:
        node = pending.pop()
        node_count += 1
        if node_count > _MAX_YAML_NODES:
            raise _make_syntax_error(source, f"its aliases expand to more than {_MAX_YAML_NODES} values.")
        if isinstance(node, SequenceNode):
            _reject_decimal_commas(node, source)
            pending += node.value
        elif isinstance(node, MappingNode):
            pending += itertools.chain.from_iterable(node.value)


def _reject_decimal_commas(node: SequenceNode, source: str) -> None:
    """Reject a list such as [1e-4, 2,5e-4] or [0,1, 0,2], which YAML would read as three and four numbers."""
    items = node.value
    if not node.flow_style or not all(item.tag.endswith((":int", ":float")) for item in items):
        return
    unspaced_pairs = [
        (first, second)
        for first, second in itertools.pairwise(items)
        if second.start_mark.index == first.end_mark.index + 1
    ]
    has_mixed_spacing = len(unspaced_pairs) < len(items) - 1
    has_duplicates = len({item.value for item in items}) < len(items)
    has_floats = any(item.tag.endswith(":float") for item in items)
    is_suspicious_list = has_mixed_spacing and (has_duplicates or has_floats)
    for first, second in unspaced_pairs:
        decimals = re.fullmatch(r"\d+(?P<exponent>[eE]-?\d+)?", second.value)
        if not first.value.isdigit() or not decimals:
            continue
        if is_suspicious_list or (decimals["exponent"] and first.value != "0"):
            raise _make_syntax_error(
                f"{source}:{first.start_mark.line + 1}",
                f"{first.value},{second.value} may be one number or two. "
                "Write a decimal point, or a space after the comma.",
            )


def _iterate_key_lines(node: Node, key: str) -> Iterator[tuple[str, int]]:
    """Yield each dotted key below `node`, duplicates included, with its line number."""
    if isinstance(node, MappingNode):
        for name, child in node.value:
            child_key = f"{key}.{name.value}" if key else str(name.value)
            yield child_key, name.start_mark.line + 1
            yield from _iterate_key_lines(child, child_key)
    elif isinstance(node, SequenceNode):
        for index, child in enumerate(node.value):
            yield from _iterate_key_lines(child, f"{key}[{index}]")
