"""Tests divergence detection on real speech, on the local two-node cluster.

It runs a job that collapses, with `train.guard` and without, and ten seeds of a healthy job.
"""

import os
import statistics
import sys

from benchmarks.commands import JOBS_DIRECTORY, parse_job_arguments, resolve_path
from infra.local_cluster import LocalCluster
from panurge.reports.formatting import format_interventions
from panurge.results.history import History
from panurge.results.ranking import make_report
from panurge.results.records import read_job, read_record
from panurge.results.store_keys import get_curves_key
from panurge.storage import open_store
from tests.support.fault_injection_run import run_panurge

JOB_PATH = JOBS_DIRECTORY / "mboshi-guard.yaml"
OVERRIDES_BY_JOB_NAME = {
    "collapse": ["train.encoder_learning_rate=3e-2", "sweep.space={train.guard: [true, false]}"],
    "healthy": [f"sweep.seeds={list(range(1, 11))}"],
}


def print_trials(job_name: str) -> None:
    store = open_store(None)
    for row in make_report(store, read_job(store, job_name)).configurations:
        for trial in row.trials:
            history = read_record(store, get_curves_key(trial.id), History)
            final_score = history.evaluations[-1].scores[row.metric]
            print(f"{job_name} {row.settings} seed {trial.seed}: {trial.status}; dev {final_score:.1f} at the end,")
            interventions = format_interventions(trial.interventions)
            print(f"  {trial.dev:.1f} when scored; {len(history.rollbacks)} rollbacks.", *interventions)
        dev_scores = [trial.dev for trial in row.trials]
        if len(dev_scores) > 1:
            print(f"{job_name}: {statistics.fmean(dev_scores):.1f} ± {statistics.stdev(dev_scores):.1f}")
    sys.stdout.flush()


def main() -> None:
    arguments = parse_job_arguments(__doc__)
    corpus = resolve_path(arguments.corpus)
    with LocalCluster(arguments.output_directory) as cluster:
        os.environ.update(cluster.variables)
        for name, overrides in OVERRIDES_BY_JOB_NAME.items():
            run_panurge("submit", JOB_PATH, f"name={name}", f"data.corpus={corpus}", *overrides, *arguments.overrides)
            logs = run_panurge("logs", "-f", name, expected_status=None).stdout
            (arguments.output_directory / f"{name}.log").write_text(logs)
            print_trials(name)


if __name__ == "__main__":
    main()
