"""Checks Panurge on this machine's first GPU: the numerical tests, the demo on Ray, and the speed table.

It prints one JSON object, which is also in OUTPUT/report.json after each part. Each failure is appended to
OUTPUT/failures.jsonl as it happens. Nothing is downloaded.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.suite import ROOT, Results, Suite, compute_ratios
from benchmarks.speed.workload import SIZES, write_workload

_TESTS = ["tests/gpu", "tests/models/ops"]
_MAX_TEST_PROCESSES = 8
_PART_TIMEOUT_SECONDS = 300


class Report:
    """Collects the results of all parts in `directory`. Any thread may add one."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.failures_path = directory / "failures.jsonl"
        self.results: Results = {}
        self._start_time = time.monotonic()
        self._lock = threading.Lock()
        directory.mkdir(parents=True, exist_ok=True)
        self.failures_path.write_text("")

    def add(self, name: str, result: dict[str, Any]) -> None:
        with self._lock:
            self.results[name] = result
            if "error" in result:
                with self.failures_path.open("a") as file:
                    file.write(json.dumps({"name": name, "error": result["error"]}) + "\n")
            print(
                f"{time.monotonic() - self._start_time:.0f} s: {name} {json.dumps(result)}", file=sys.stderr, flush=True
            )
            (self.directory / "report.json").write_text(self.to_json())

    def to_json(self) -> str:
        fields = {
            "device": torch.cuda.get_device_name(),
            "cores": os.cpu_count(),
            "versions": {name: version(name) for name in ("panurge", "torch", "transformers", "deepspeed")},
            "seconds": round(time.monotonic() - self._start_time),
            "failures": [json.loads(line)["name"] for line in self.failures_path.read_text().splitlines()],
            "ratios": compute_ratios(self.results),
            "results": self.results,
        }
        return json.dumps(fields, indent=1)

    def run_command(self, name: str, arguments: list[object], directory: Path, **variables: str) -> None:
        """Run Python with `arguments` in `directory`, and add the end of its output."""
        log = self.directory / f"{name}.log"
        with log.open("w") as output:
            command = ["timeout", str(_PART_TIMEOUT_SECONDS), sys.executable, *map(str, arguments)]
            result = subprocess.run(command, cwd=directory, env=os.environ | variables, stdout=output, stderr=output)
        lines = log.read_text().splitlines()
        if result.returncode:
            self.add(name, {"error": "\n".join([f"exit status {result.returncode}", *lines[-8:]])})
        else:
            self.add(name, {"summary": [line for line in lines if line.startswith("Test BLEU") or " passed" in line]})


def run_checks(report: Report, workload: Path, baseline: Path | None) -> None:
    process_count = min(_MAX_TEST_PROCESSES, max(1, (os.cpu_count() or 1) // 2))
    pytest_arguments = [
        "-m",
        "pytest",
        "-q",
        "--gpu",
        f"--failures={report.failures_path}",
        f"-n{process_count}",
        "--maxschedchunk=1",
        *_TESTS,
    ]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        # Nothing here is timed, so all of it runs together.
        demo_arguments = ["-m", "panurge", "demo"]
        tasks = [
            pool.submit(report.run_command, "tests", pytest_arguments, ROOT, OMP_NUM_THREADS="1"),
            pool.submit(report.run_command, "demo", demo_arguments, Path(scratch), PANURGE_CACHE=f"{scratch}/cache"),
        ]
        write_workload(workload, SIZES["full"])
        suite = Suite(workload, "full")
        compilations = suite.start_compilations()
        tasks += [pool.submit(lambda name=name: report.add(name, compilations[name].run())) for name in compilations]
        measurements = suite.start_measurements(baseline=baseline)
        for task in tasks:
            task.result()
    suite.run_sequentially(measurements, report.add)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("output", type=Path, nargs="?", default=Path("gpu-check"), help="default: ./gpu-check")
    parser.add_argument("--baseline", type=Path, help="another checkout, timed by its benchmarks/speed/ours.py")
    parser.add_argument("--workload", type=Path, help="keep the benchmark's 25 GB of files and its logs there")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA GPU on this machine.")
    report = Report(options.output.resolve())
    baseline = options.baseline.resolve() if options.baseline else None
    with tempfile.TemporaryDirectory() as scratch:
        run_checks(report, (options.workload or Path(scratch)).resolve(), baseline)
    print(report.to_json())
    sys.exit(bool(report.failures_path.read_text()))


if __name__ == "__main__":
    main()
