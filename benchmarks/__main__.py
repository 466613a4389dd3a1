"""Runs the named pages, or all that need no GPU. Each gets a process of its own."""

import argparse
import itertools
import subprocess
import sys

from benchmarks import tables
from benchmarks.suites import SUITES


def write(name: str, seed: int) -> None:
    title, works = SUITES[name]
    import os; works=[w for w in works if os.environ.get("ONLY","") in w.title]
    lines = itertools.chain.from_iterable(map(tables.table, works))
    tables.write_page(name, title, lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*")
    arguments = parser.parse_args()
    write(arguments.pages[0], 0)
