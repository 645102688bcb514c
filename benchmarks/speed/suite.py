"""Runs the timed processes one at a time, and derives the table of ratios."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed.workload import SIZES, Case, get_cases, write_job

ROOT = Path(__file__).parents[2]
Results = dict[str, dict[str, Any]]
_BASELINE_UPDATES = 24
# From the start of a process, so it includes the wait for its turn.
_TIMEOUT_SECONDS = 1800


class TimedProcess:
    """A command that prepares itself, prints "ready", waits for a line, and prints its result as JSON."""

    def __init__(self, arguments: list[object], log: Path, environment: dict[str, str]) -> None:
        self.log = log
        self.is_ready = False
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                ["timeout", str(_TIMEOUT_SECONDS), sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def wait_until_ready(self) -> None:
        while not self.is_ready:
            self.is_ready = self.process.stdout.readline() in ("ready\n", "")

    def run(self) -> dict[str, Any]:
        start_time = time.monotonic()
        output, _ = self.process.communicate("\n")
        if self.process.returncode:
            return {"error": f"exit status {self.process.returncode}: {self.log.read_text()[-2000:]}"}
        return json.loads(output.splitlines()[-1]) | {"process_seconds": time.monotonic() - start_time}


class Suite:
    """The measurements on the files in `workload`, at the sizes that `sizes_name` selects in SIZES."""

    def __init__(self, workload: Path, sizes_name: str) -> None:
        self.workload = workload
        self.sizes_name = sizes_name
        self.cases = get_cases(SIZES[sizes_name])
        self.environment = {"PANURGE_CACHE": str(workload / "cache")}

    def _start_job(self, name: str, case: Case, checkout: Path | None = None, *extra_arguments: object) -> TimedProcess:
        job = write_job(self.workload, f"{name}-{secrets.token_hex(3)}", case.keys, secrets.randbelow(1 << 30))
        environment = dict(self.environment)
        if checkout:
            paths = [checkout / "platform", checkout / "models", os.environ.get("PYTHONPATH", "")]
            environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        arguments = [(checkout or ROOT) / "benchmarks/speed/ours.py", job, case.update_count, *extra_arguments]
        return TimedProcess(arguments, self.workload / f"{name}.log", environment)

    def start_compilations(self) -> dict[str, TimedProcess]:
        """Start jobs on the lowest layers of each encoder. They fill the compiler's cache, and may run together."""
        layers = {next(iter(self.cases)): 2, "pantagruel": 2, "steno": [0, 1, 2, 3]}
        keys = {"data.corpus": "small-corpus", "cluster.micro_batch_seconds": 1500}
        return {
            f"compile-{name}": self._start_job(
                f"compile-{name}",
                Case(self.cases[name].keys | keys | {"model.encoder_layer": layer}, 4),
            )
            for name, layer in layers.items()
        }

    def start_measurements(self, only: Collection[str] = (), baseline: Path | None = None) -> dict[str, TimedProcess]:
        """Start the processes named `only`, or all. With `baseline`, that checkout's jobs are timed too."""
        model_directory = self.workload / "translator"
        shutil.rmtree(model_directory, ignore_errors=True)
        starters: dict[str, Callable[[], TimedProcess]] = {}
        for name, case in self.cases.items():
            starters[name] = partial(self._start_job, name, case, None, model_directory)
            if baseline:
                short_case = Case(case.keys, min(_BASELINE_UPDATES, case.update_count - 1))
                starters[f"baseline-{name}"] = partial(self._start_job, f"baseline-{name}", short_case, baseline)
        for name, argument in (("trainer", self.sizes_name), ("generate", model_directory)):
            arguments = ["-m", f"benchmarks.speed.{name}", self.workload, argument]
            starters[name] = partial(TimedProcess, arguments, self.workload / f"{name}.log", self.environment)

        processes = {}
        for name, start_process in starters.items():
            if only and name not in only:
                continue
            processes[name] = start_process()
            if len(processes) == 1:
                processes[name].wait_until_ready()  # it prepares the corpus for the others
        return processes

    def run_sequentially(
        self, processes: dict[str, TimedProcess], report: Callable[[str, dict[str, Any]], None]
    ) -> None:
        """Run `processes` once all are ready, so that nothing else takes the cores."""
        for process in processes.values():
            process.wait_until_ready()
        for name, process in processes.items():
            if name.endswith("frozen"):  # it also times the filling of the cache
                shutil.rmtree(self.workload / "cache" / "states", ignore_errors=True)
            report(name, process.run())


def compute_ratios(results: Results) -> dict[str, float]:
    """Return each ratio of speeds whose two sides are in `results`."""
    speed_key = "audio_seconds_per_second"
    fill_key = "fill_audio_seconds_per_second"
    speed_pairs = {}
    for name, result in results.items():
        trainer = results.get("trainer", {}).get(name, {})
        baseline = results.get(f"baseline-{name}", {})
        speed_pairs[f"{name} / Trainer"] = result.get(speed_key), trainer.get(speed_key)
        speed_pairs[f"{name} / baseline"] = result.get(speed_key), baseline.get(speed_key)
        if name == "frozen":
            speed_pairs["cache fill / baseline"] = result.get(fill_key), baseline.get(fill_key)
    decoding = results.get("generate", {})
    for name, result in decoding.items():
        if name.startswith("generate-"):
            speed_pairs[f"beam 5 / {name}"] = decoding["panurge"][speed_key], result[speed_key]
    return {name: speed / peer_speed for name, (speed, peer_speed) in speed_pairs.items() if speed and peer_speed}
