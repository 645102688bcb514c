"""Identifies the installed Panurge, so that the hosts of a cluster can check that they run the same code."""

import hashlib
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path


@cache
def get_source_version() -> str:
    """Return the package version with a hash of the source, since two checkouts of one version may differ."""
    digest = hashlib.sha256()
    for package_name in ("panurge", "panurge_models"):
        if spec := find_spec(package_name):
            package_directory = Path(spec.origin or "").parent
            for path in sorted(package_directory.rglob("*.py"), key=lambda path: path.parts):
                digest.update(path.read_text(encoding="utf-8").encode())
    return f"{version('panurge')}+{digest.hexdigest()[:8]}"


def format_version_mismatch(host: str, host_version: str, job_version: str) -> str:
    return f"{host} has Panurge {host_version}, and this job comes from {job_version}. Install the same one everywhere."
