"""Runs the main job on real speech as a user would: a sweep on an S3 store, a pull, and three checks of the model."""

import json
import os
import time
from pathlib import Path

from benchmarks.commands import (
    JOBS_DIRECTORY,
    capture_module_output,
    capture_panurge_output,
    parse_job_arguments,
    print_panurge_output,
)
from infra.seaweed import BUCKET
from tests.support.s3 import run_seaweedfs

JOB_PATH = JOBS_DIRECTORY / "prompts-fr-en.yaml"


def train_and_pull(corpus: str, output_directory: Path, overrides: list[str]) -> Path:
    """Run the sweep on a local S3 server, and return the directory of its best model."""
    model_directory = output_directory / "model"
    (output_directory / "s3").mkdir(parents=True)
    with run_seaweedfs(output_directory / "s3") as variables:
        os.environ.update(variables, PANURGE_STORAGE=f"s3://{BUCKET}/panurge")
        start_time = time.monotonic()
        print_panurge_output("run", JOB_PATH, f"data.corpus={corpus}", *overrides)
        print(f"The sweep took {(time.monotonic() - start_time) / 60:.1f} minutes.")
        print_panurge_output("pull", JOB_PATH.stem, model_directory)
    return model_directory


def score_with_sacrebleu(reference_path: Path, hypothesis_path: Path) -> dict[str, float]:
    metrics = ["bleu", "chrf"]
    output = capture_module_output("sacrebleu", reference_path, "-i", hypothesis_path, "-m", *metrics, "-b", "-w", 6)
    return dict(zip(metrics, json.loads(output), strict=True))


def main() -> None:
    arguments = parse_job_arguments(__doc__)
    output_directory = arguments.output_directory
    model_directory = train_and_pull(arguments.corpus, output_directory, arguments.overrides)
    stored_results = json.loads((model_directory / "results.json").read_text())
    evaluate = ["evaluate", model_directory, arguments.corpus, "--json"]
    scores_by_source = {
        "stored": stored_results["scores"]["splits"]["test"]["scores"],
        "evaluate": json.loads(capture_panurge_output(*evaluate, "--out", output_directory))["scores"],
        "shuffled": json.loads(capture_panurge_output(*evaluate, "--shuffle-audio"))["scores"],
        "sacrebleu": score_with_sacrebleu(output_directory / "test.ref", output_directory / "test.hyp"),
    }
    for source, scores in scores_by_source.items():
        print(f"{source:10} test BLEU {scores['bleu']:.4f}  chrF {scores['chrf']:.4f}")


if __name__ == "__main__":
    main()
