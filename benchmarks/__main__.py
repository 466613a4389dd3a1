"""Measures the named suites, or all that need no GPU, and writes docs/benchmarks/ from the data."""

import argparse
import subprocess
import sys
import time
from importlib import import_module

from benchmarks import chart, markdown, records
from benchmarks.suites import PAGES, UNLISTED
from benchmarks.tables import Settings

SUITES = [suite for page in PAGES.values() for suite in page.suites] + UNLISTED


def measure(suite: str, part: str, settings: Settings) -> None:
    """Runs the tables whose titles hold `part`, and saves each as soon as it is done."""
    module = import_module(f"benchmarks.suites.bench_{suite}")
    titles = [table.title for table in module.TABLES]
    chosen = [table for table in module.TABLES if part.lower() in table.title.lower()]
    if not chosen:
        sys.exit(f"no table of {suite} has {part!r} in its title; they are: {'; '.join(titles)}")
    for table in chosen:
        start, record = time.perf_counter(), table.measure(settings)
        if settings.is_timed:
            record["origin"] = records.origin(getattr(module, "HARDWARE", ""))
            records.save(suite, module.TITLE, titles, record)
            print(*markdown.in_full(record), sep="\n")
        print(f"\n{suite}: {table.title} took {time.perf_counter() - start:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of: {', '.join(SUITES)}")
    parser.add_argument("--table", default="", help="only tables with this in their title")
    parser.add_argument("--seed", type=int, default=0, help="for the random cases")
    parser.add_argument("--cases", type=int, default=36, help="how many random cases")
    parser.add_argument("--check", action="store_true", help="compile and check; time nothing")
    parser.add_argument("--show", action="store_true", help="print the saved cases; run nothing")
    given = parser.parse_args()
    if unknown := set(given.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}; expected any of: {', '.join(SUITES)}")
    suites = given.suites or [suite for suite in SUITES if suite not in PAGES["gpu"].suites]
    if given.show:
        for record in (record for suite in suites for record in records.load(suite)["tables"]):
            print(*markdown.in_full(record), sep="\n")
    elif len(suites) == 1:
        measure(suites[0], given.table, Settings(given.seed, given.cases, not given.check))
    else:
        # A process for each, so that one framework's threads do not disturb another's.
        options = [f"--{name}={getattr(given, name)}" for name in ("table", "seed", "cases")]
        command = [sys.executable, "-m", "benchmarks", *options, *["--check"] * given.check]
        failed = [suite for suite in suites if subprocess.run([*command, suite]).returncode]
        sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
    if not given.check:
        markdown.write_pages()
        chart.draw()


if __name__ == "__main__":
    main()
