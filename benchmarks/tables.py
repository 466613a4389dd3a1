"""Markdown tables of results, with the hardware that they were measured on."""

import os
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import Case, Contest, Result, race

FOLDER = Path(__file__).parent.parent / "docs" / "benchmarks"
_PACKAGES = "numpy", "numba", "torch", "jax", "tensorflow", "scikit-learn", "dask"


class Work(NamedTuple):
    title: str
    contest: Callable[[Case], Contest]
    cases: Iterable[Case]
    ratio: float  # the target: so many times the fastest rival's speed
    of_floor: float = 0  # or, if given, within this many times the floor


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.3g} µs"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def header(*cells: str) -> list[str]:
    return [row(*cells), "|" + "---|" * len(cells)]


def result_cells(result: Result) -> list[str]:
    return [
        duration(result.ours),
        f"{duration(result.theirs)} ({result.rival})",
        f"{result.ratio:.2f}×",
    ]


def table(work: Work) -> Iterator[str]:
    floor = f", or within {work.of_floor:g}× of the floor" if work.of_floor else ""
    yield f"\n## {work.title}\n\nTarget: {work.ratio:.3g}× the fastest rival's speed{floor}.\n"
    yield from header(
        "Case", "polycore", "Fastest rival", "Speed-up", *["Over the floor"] * bool(floor), "Target"
    )
    for case in work.cases:
        result = race(work.contest(case))
        over = [result.ours / result.floor] if floor and result.floor else []
        is_met = result.ratio >= work.ratio or any(each <= work.of_floor for each in over)
        cells = [f"{each:.2f}×" for each in over] or ["not measured"] * bool(floor)
        yield row(case, *result_cells(result), *cells, verdict(is_met))


def write_page(name: str, title: str, lines: Iterable[str], hardware: str = "") -> None:
    versions = []
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    page = [
        f"# {title}\n\nWritten by `python -m benchmarks {name}`; see [the method](index.md). "
        f"{hardware or _processor()}; Python {platform.python_version()}, {', '.join(versions)}."
    ]
    for line in lines:
        print(line, flush=True)
        page.append(line)
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.md").write_text("\n".join(page) + "\n", encoding="utf-8")


def _processor() -> str:
    name = platform.processor()
    with suppress(OSError, IndexError):
        name = (
            Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
        )
    return f"{os.cpu_count()} cores of {name}"
