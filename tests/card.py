"""Makes the most of eight minutes on a GPU: the tests, the sanitizers, then a short benchmark.

Each stage writes its log as it runs, and a line of summary.txt when it ends. One that fails, or
runs out of time, does not stop the next. With POLYCORE_EMULATOR=1 it all runs on the emulator.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.devices import IS_EMULATED
from tests.processes import ROOT


class Stage(NamedTuple):
    commands: dict[str, list[str]]  # by the names of their logs; they run side by side
    deadline: float | None  # in seconds from the start, so that spare time goes to later stages


def stages(folder):
    python = [sys.executable, "-u", "-m"]
    names = ["cuda_torch", "cuda_kernels", "contract"]
    names = names if IS_EMULATED else ["gpu", *names, "manual"]
    tests = [*python, "pytest", "-v", "-n", "auto", "--maxprocesses", "12", "--dist", "worksteal"]
    tests += [f"tests/test_{name}.py" for name in names] + ([] if IS_EMULATED else ["-m", "gpu"])
    sanitizers = {
        tool: [
            *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool),
            *("--error-exitcode", "1", "--kernel-name", "kns=polycore"),
        ]
        for tool in ("memcheck", "racecheck")
    }
    sanitizers = {"hazards": []} if IS_EMULATED else sanitizers  # the emulator checks for both
    kernels = [*python, "tests.every_cuda_kernel"]
    return {
        "tests": Stage({"tests": tests}, 190),
        "sanitizers": Stage({name: each + kernels for name, each in sanitizers.items()}, 320),
        "benchmark": Stage({"benchmark": [*python, "benchmarks.short", str(folder)]}, 470),
    }


def run(chosen, folder):
    """Whether every command passed."""
    folder.mkdir(parents=True, exist_ok=True)
    start, summary = time.monotonic(), folder / "summary.txt"
    summary.write_text("")

    def run_command(name, command, deadline):
        began = time.monotonic()
        with (folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | {"POLYCORE_REQUIRE_GPU": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        running.append(process)
        try:
            code = process.wait(deadline and start + deadline - began)
            outcome = f"failed with exit code {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            _stop(process)
            outcome = "ran out of time"
        line = f"{name}: {outcome} after {time.monotonic() - began:.0f} s; see {name}.log"
        with summary.open("a") as file:
            print(line, file=file)
        print(line, flush=True)
        return outcome == "passed"

    passed, running = [], []
    with ThreadPoolExecutor() as pool:
        try:
            for commands, deadline in chosen:
                passed += pool.map(
                    run_command, commands, commands.values(), [deadline] * len(commands)
                )
        finally:
            for process in running:
                if process.poll() is None:  # after an interrupt
                    _stop(process)
    return all(passed)


def _stop(process):
    """Its workers go too, or they would keep the GPU busy. An interrupt gets pytest to report."""
    for sent, patience in [(signal.SIGINT, 5), (signal.SIGKILL, None)]:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, sent)
            process.wait(patience)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.card", description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve(), help="for the results")
    parser.add_argument("--only", choices=stages(None), help="one stage, with no limit on its time")
    given = parser.parse_args()
    known = stages(given.folder)
    chosen = [known[given.only]._replace(deadline=None)] if given.only else known.values()
    sys.exit(not run(chosen, given.folder))


if __name__ == "__main__":
    main()
