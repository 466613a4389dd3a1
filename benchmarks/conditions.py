"""Start-up, memory, and a core that another process keeps busy."""

import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Iterator
from functools import partial

import polycore
from benchmarks import contests
from benchmarks.suites import FITS, UNUSUAL, USUAL
from benchmarks.tables import Work, duration, header, row, table, verdict
from benchmarks.timing import Call, Case
from tests.processes import run_python

_FIRST_CALL = """
import time, numpy
x = numpy.ones(({rows}, 4), "float32")
start = time.perf_counter()
import polycore
polycore.expand(x, 3)
print(time.perf_counter() - start)
"""


def _peak(call: Call) -> int:
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def lines() -> Iterator[str]:
    yield "\n## Start-up\n\nImporting polycore and one `expand`. Targets: 3 s and 1 s.\n"
    yield from header("Rows", "Empty cache", "A later process", "Target")
    for rows in (1, 500, 400_000):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (
                float(run_python(_FIRST_CALL.format(rows=rows), NUMBA_CACHE_DIR=cache))
                for _ in range(2)
            )
        yield row(rows, duration(cold), duration(warm), verdict(cold <= 3 and warm <= 1))

    yield "\n## Memory\n\nAs `tracemalloc` sees it. Targets: the output plus 5%, and 50 MB.\n"
    yield from header("Call", "Case", "Peak", "Target")
    for case in USUAL + UNUSUAL[-2:]:
        call = partial(polycore.Basis(case.inputs, case.degree).expand, case.points())
        share = _peak(call) / call().nbytes
        yield row("`expand`", case, f"{share:.3f}× the output", verdict(share <= 1.05))
    peak = _peak(contests.sklearn_fit(FITS[0]).ours)
    yield row("`fit`", FITS[0], f"{peak / 1e6:.0f} MB", verdict(peak <= 50e6))

    sizes = [Case(rows, 10, 3) for rows in (1, 500, 8000, 48_000, 400_000)] + [Case(1000, 128, 2)]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            yield from table(
                Work("With another process busy on one core", contests.sklearn_transform, sizes, 1)
            )
        finally:
            busy.kill()
