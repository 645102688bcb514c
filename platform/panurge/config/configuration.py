"""One point of a job's sweep, at one of its stages."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from panurge.config.schema.job import Job


@dataclass(frozen=True)
class Configuration:
    swept_values: dict[str, Any]
    """The values of the swept keys, as the job file has them."""
    job: Job
    key_locations: dict[str, str]
    """The file and line, or the override, of each key that is set."""
    stage: str = ""
    """The stage's name, which is empty in a job without stages."""
    previous: Configuration | None = None
    """The stage that this one starts from."""
    display_values: dict[str, Any] | None = None
    """The swept values with each named variant's name in place of its keys, or None if no variant has a name."""

    @property
    def chain(self) -> list[Configuration]:
        """All stages up to and including this one, in order."""
        return [*self.previous.chain, self] if self.previous else [self]


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format `settings` as `KEY=VALUE` overrides."""
    overrides = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]
    return " ".join(overrides) or "(as in the job)"
