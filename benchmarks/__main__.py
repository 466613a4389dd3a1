"""Writes the named pages of docs/benchmarks/, or all that need no GPU."""

import argparse
import itertools
import subprocess
import sys
from importlib import import_module

from benchmarks import tables
from benchmarks.suites import SUITES

TITLES = {"conditions": "Start-up, memory and a busy core", "cluster": "A Dask cluster"}
ON_THE_CPU = [*SUITES, *TITLES, "sweep", "chart"]


def write(name: str, seed: int, cases: int) -> None:
    if name in SUITES:
        title, works = SUITES[name]
        tables.write_page(name, title, itertools.chain.from_iterable(map(tables.table, works)))
        return
    module = import_module(f"benchmarks.{name}")
    if name == "chart":
        module.draw()
    elif name == "sweep":
        tables.write_page(name, "Random cases", module.lines(module.OPERATIONS, seed, cases))
    elif name == "gpu":
        tables.write_page(
            name, "CUDA", module.lines(seed, cases), module.torch.cuda.get_device_name()
        )
    else:
        tables.write_page(name, TITLES[name], module.lines())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", help=f"any of: {', '.join(ON_THE_CPU)}, gpu")
    parser.add_argument("--seed", type=int, default=0, help="for the random cases")
    parser.add_argument("--cases", type=int, default=96, help="for the random cases")
    arguments = parser.parse_args()
    if len(arguments.pages) == 1:
        write(arguments.pages[0], arguments.seed, arguments.cases)
    else:
        # A process for each, so that one framework's threads do not disturb another's.
        options = [f"--seed={arguments.seed}", f"--cases={arguments.cases}"]
        for page in arguments.pages or ON_THE_CPU:
            subprocess.run([sys.executable, "-m", "benchmarks", page, *options], check=True)
