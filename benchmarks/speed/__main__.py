"""Times Panurge against transformers and, if given, an earlier release. docs/benchmarks.md has the method."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.speed.suite import Results, Suite, compute_ratios
from benchmarks.speed.workload import SIZES, write_workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="a directory for the corpus, the encoders, the store and the logs")
    parser.add_argument("--baseline", type=Path, help="another checkout, timed by its benchmarks/speed/ours.py")
    parser.add_argument("--only", nargs="+", default=[], help="such as batch-64 trainer; generate needs frozen")
    parser.add_argument("--sizes", choices=SIZES, default="full", help="tiny is a dry run")
    options = parser.parse_args()
    workload = options.workload.resolve()
    write_workload(workload, SIZES[options.sizes])
    suite = Suite(workload, options.sizes)
    results: Results = {}

    def add_result(name: str, result: dict[str, Any]) -> None:
        results[name] = result
        print(name, json.dumps(result), file=sys.stderr, flush=True)

    baseline = options.baseline.resolve() if options.baseline else None
    suite.run_sequentially(suite.start_measurements(options.only, baseline), add_result)
    print(json.dumps({"results": results, "ratios": compute_ratios(results)}, indent=1))
    sys.exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
