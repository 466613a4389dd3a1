"""Start-up, memory, and a core that another process keeps busy."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.cases import USUAL, Case, large
from benchmarks.contests import basis_of
from benchmarks.records import Record
from benchmarks.suites.bench_sklearn import FITS, sklearn_fit, sklearn_transform
from benchmarks.tables import Figures, Race, Settings
from benchmarks.timing import peak_bytes
from tests.processes import run_python

_FIRST_CALL = """
import time, numpy
x = numpy.ones(({rows}, 4), "float32")
start = time.perf_counter()
import polycore
polycore.expand(x, 3)
print(time.perf_counter() - start)
"""


def _start_up() -> Iterator[tuple[int, float, float, bool]]:
    for rows in (1, 400_000):
        with tempfile.TemporaryDirectory() as cache:
            code = _FIRST_CALL.format(rows=rows)
            cold, warm = (float(run_python(code, NUMBA_CACHE_DIR=cache)) for _ in range(2))
        yield rows, cold, warm, cold <= 3 and warm <= 1


def _memory() -> Iterator[tuple[str, float, bool]]:
    for case in (USUAL[0], large(200, 2)):
        expand = partial(basis_of(case).expand, case.points())
        peak = peak_bytes(partial(expand, out=(out := expand())))
        yield f"`expand` at {case}", peak / 1e6, peak <= 0.05 * out.nbytes
    peak = peak_bytes(sklearn_fit(FITS[0]).ours)
    yield f"`fit` at {FITS[0]}", peak / 1e6, peak <= 50e6


class _BesideABusyCore(Race):
    def measure(self, settings: Settings) -> Record:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return super().measure(settings)
            finally:
                busy.kill()


TITLE = "A busy core, start-up and memory"
TABLES = [
    _BesideABusyCore(
        "`transform`, with another process on one core",
        sklearn_transform,
        [Case(rows, 10, 3) for rows in (500, 2000, 8000, 48_000)],
        1,
    ),
    Figures(
        "Start-up",
        {"Rows": "{:,}", "Empty cache": "seconds", "A later process": "seconds", "Target": ""},
        _start_up,
        "Importing polycore, and one `expand`. The targets are 3 s and 1 s.",
    ),
    Figures(
        "Memory",
        {"Call": "", "Peak": "{:.2g} MB", "Target": ""},
        _memory,
        "Beside input and output, by `tracemalloc`. The targets are 5% of the output, and 50 MB.",
    ),
]
