"""Panurge trains and compares speech models on Ray clusters."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from panurge_models.errors import InputError

if TYPE_CHECKING:
    from panurge.results.ranking import Report

__all__ = ["InputError", "run"]


def run(job: str | Path, overrides: Sequence[str] = (), until: datetime | None = None, replace: bool = False) -> Report:
    """Run a job to its end, as `panurge run` does, and return its report.

    Args:
        job: The path of the job file.
        overrides: `KEY=VALUE` strings that replace keys of the job file.
        until: The time at which the trials write a checkpoint and stop. A naive time is local.
        replace: Whether the job may take over the name of a stored job that has another corpus.

    Raises:
        InputError: If the job is invalid, or cannot run on this cluster.
    """
    from panurge.artifacts.selection import read_initial_model_settings
    from panurge.config.loading import is_cluster_configured, load_job

    loaded = load_job(Path(job), overrides, is_cluster_configured()).resolve(read_initial_model_settings)
    from panurge.runner.run import run_job  # importing torch and Ray is slow, so validation comes first

    return run_job(loaded, until.astimezone() if until else None, replace=replace)
