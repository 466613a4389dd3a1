"""A fit whose expanded matrix would not fit in memory, on a local cluster of small workers."""

import time
from collections.abc import Iterator

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from distributed.diagnostics import MemorySampler

from benchmarks.tables import duration, header, row, verdict
from polycore.adapters.dask import fit
from polycore.adapters.sklearn import PolynomialRegressor

ROWS, INPUTS, DEGREE, TERMS = 18_000_000, 10, 3, 286


def _fit(rows: int) -> float:
    x = da.random.default_rng(0).uniform(-1, 1, (rows, INPUTS), chunks=(100_000, INPUTS))
    start = time.perf_counter()
    model = fit(PolynomialRegressor(DEGREE), x, 1 + x[:, 0] * x[:, 1] ** 2)
    elapsed = time.perf_counter() - start
    np.testing.assert_allclose(model.predict(np.full((1, INPUTS), 0.5)), 1.125)
    return elapsed


def _measure(workers: int, rows: int) -> tuple[float, float]:
    """Seconds, and the workers' peak memory together."""
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit="1GB",
        host="127.0.0.1",
        dashboard_address=None,
    )
    with cluster, Client(cluster):
        _fit(400_000)  # loads the kernels
        with (sampler := MemorySampler()).sample():
            elapsed = _fit(rows)
        return elapsed, sampler.to_pandas().max().item()


def lines() -> Iterator[str]:
    runs = {
        (workers, rows): _measure(workers, rows)
        for workers, rows in [(2, ROWS), (2, ROWS // 10), (1, ROWS // 10)]
    }
    yield f"\n## `fit`, {INPUTS} inputs at degree {DEGREE}\n\nEach worker: one thread, 1 GB.\n"
    yield from header("Workers", "Rows", "Expanded matrix", "Time", "Peak memory of all workers")
    for (workers, rows), (elapsed, peak) in runs.items():
        yield row(
            workers,
            f"{rows:,}",
            f"{rows * TERMS * 8 / 1e9:.0f} GB",
            duration(elapsed),
            f"{peak / 1e6:.0f} MB",
        )
    large, small, alone = (elapsed for elapsed, _ in runs.values())
    yield (
        f"\nTen times the rows take {large / small:.1f} times as long (target 11: "
        f"{verdict(large / small <= 11)}). Two workers are {alone / small:.2f}× one (target 1.7: "
        f"{verdict(alone / small >= 1.7)})."
    )
