"""Runs a search with successive halving, and then the full search, which trains only what the first one skipped."""

import json
from pathlib import Path
from typing import Any

from benchmarks.commands import JOBS_DIRECTORY, capture_panurge_output, parse_job_arguments, print_panurge_output


def run_search(name: str, storage: Path, overrides: list[str]) -> list[dict[str, Any]]:
    """Run the search as the job `name`, and return the configurations of its report, best first."""
    job_path = JOBS_DIRECTORY / "prompts-search.yaml"
    print_panurge_output("run", job_path, f"storage={storage}", f"name={name}", *overrides)
    return json.loads(capture_panurge_output("report", name, "--storage", storage, "--json"))["configurations"]


def count_updates(configurations: list[dict[str, Any]]) -> int:
    return sum(trial["updates"] for configuration in configurations for trial in configuration["trials"])


def main() -> None:
    arguments = parse_job_arguments(__doc__)
    storage = arguments.output_directory
    overrides = [f"data.corpus={arguments.corpus}", *arguments.overrides]
    halved = run_search("halved", storage, overrides)
    full = run_search("full", storage, [*overrides, "sweep.halving=null"])

    halved_updates = count_updates(halved)
    full_updates = count_updates(full)
    rank = next(row["rank"] for row in full if row["settings"] == halved[0]["settings"])
    print(
        f"Halving took {halved_updates} of {full_updates} updates, or {halved_updates / full_updates:.0%}. "
        f"Its best configuration is #{rank} of the full search."
    )
    if rank > 1:
        print_panurge_output("compare", "halved", "full", "--storage", storage)


if __name__ == "__main__":
    main()
