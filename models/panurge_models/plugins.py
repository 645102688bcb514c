"""Discovers the model kinds and encoders that other installed packages register as entry points."""

from functools import cache
from importlib.metadata import entry_points

KINDS_GROUP = "panurge.kinds"
ENCODERS_GROUP = "panurge.encoders"


@cache
def list_entry_points(group: str) -> dict[str, str]:
    """Return the `module:attribute` of each entry point in `group`, by name, without importing any."""
    return {entry_point.name: entry_point.value for entry_point in entry_points(group=group)}
