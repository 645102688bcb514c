"""Times `report` and `ls` on a synthetic job of 500 trials in SeaweedFS, with a test set of m-TEDx's size."""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.commands import capture_panurge_output, make_parser
from infra.seaweed import BUCKET
from panurge.storage import open_store
from tests.support.s3 import run_seaweedfs
from tests.support.sweeps import corrupt_words, make_score_files, make_sentences, write_job

SENTENCE_COUNT = 1059
CONFIGURATION_COUNT = 100
SEED_COUNT = 5
# Scoring is slow, so the trials reuse a few outputs.
DISTINCT_OUTPUT_COUNT = 20
REPEAT_COUNT = 3


def write_large_job(name: str) -> None:
    references = make_sentences(SENTENCE_COUNT)
    outputs = [
        make_score_files(corrupt_words(references, 0.3 + seed / 500, seed), references)
        for seed in range(DISTINCT_OUTPUT_COUNT)
    ]
    outputs_by_configuration = {}
    for index in range(CONFIGURATION_COUNT):
        start = index % (DISTINCT_OUTPUT_COUNT - SEED_COUNT + 1)
        outputs_by_configuration[f"e{index}"] = outputs[start : start + SEED_COUNT]
    write_job(open_store(None), name, outputs_by_configuration)


def time_command(arguments: list[str]) -> float:
    start_time = time.monotonic()
    capture_panurge_output(*arguments)
    return time.monotonic() - start_time


def main() -> None:
    make_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as directory, run_seaweedfs(Path(directory)) as variables:
        os.environ.update(variables, PANURGE_STORAGE=f"s3://{BUCKET}/panurge")
        write_large_job("big")
        for arguments in (["report", "big"], ["report", "big", "--html", f"{directory}/big.html"], ["ls"]):
            durations = [f"{time_command(arguments):.1f}" for _ in range(REPEAT_COUNT)]
            print(f"{' '.join(arguments[:3])}: {', '.join(durations)} s")


if __name__ == "__main__":
    main()
