"""Lazy expansion, and a fit whose expanded matrix is far larger than its workers' memory."""

import time
from collections.abc import Iterator

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from distributed.diagnostics import MemorySampler

from benchmarks.cases import Case, doubles
from benchmarks.contests import basis_of, their_features
from benchmarks.tables import Figures, Race
from benchmarks.timing import Contest
from polycore.adapters.dask import expand, fit
from polycore.adapters.sklearn import PolynomialRegressor

ROWS, INPUTS, DEGREE, TERMS = 8_000_000, 10, 3, 286


def dask_expand(case: Case) -> Contest:
    """Expanding, then the mean of each term."""
    x = case.points()
    lazy, width = da.from_array(x, chunks=(case.rows // 8, -1)), len(case.terms)
    theirs = lazy.map_blocks(
        their_features(case, x).transform, chunks=(lazy.chunks[0], (width,)), meta=x[:0]
    )
    ours = expand(lazy, basis_of(case)).mean(axis=0)
    return Contest(
        ours.compute,
        {"map_blocks(scikit-learn)": theirs.mean(axis=0).compute},
        x[:, :1].mean(axis=0),
    )


def _fit(rows: int) -> float:
    x = da.random.default_rng(0).uniform(-1, 1, (rows, INPUTS), chunks=(100_000, INPUTS))
    start = time.perf_counter()
    model = fit(PolynomialRegressor(DEGREE), x, 1 + x[:, 0] * x[:, 1] ** 2)
    elapsed = time.perf_counter() - start
    np.testing.assert_allclose(model.predict(np.full((1, INPUTS), 0.5)), 1.125)
    return elapsed


def _measure(workers: int, *row_counts: int) -> Iterator[tuple[float, float]]:
    """Seconds, and the workers' peak memory together, for each number of rows."""
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit="1GB",
        host="127.0.0.1",
        dashboard_address=None,
    )
    with cluster, Client(cluster):
        _fit(400_000)  # loads the kernels
        for rows in row_counts:
            with (sampler := MemorySampler()).sample():
                elapsed = _fit(rows)
            yield elapsed, sampler.to_pandas().max().item()


def _on_a_cluster() -> Iterator[tuple[float | str, ...]]:
    few = ROWS // 10
    [alone], (small, large) = _measure(1, few), _measure(2, few, ROWS)
    for workers, rows, (seconds, peak), *target in (
        (1, few, alone, "", ""),
        (2, few, small, "1.7× as fast as one worker", alone[0] / small[0] >= 1.7),
        (2, ROWS, large, "11× the time of a tenth", large[0] / small[0] <= 11),
    ):
        yield workers, rows, rows * TERMS * 8 / 1e9, seconds, peak / 1e6, *target


TITLE = "Dask"
TABLES = [
    Race("`expand`, then a mean", dask_expand, doubles((400_000, 10, 3), (3_000_000, 4, 3)), 3),
    Figures(
        f"`fit` on a cluster, {INPUTS} inputs at degree {DEGREE}",
        {
            "Workers": "",
            "Rows": "{:,}",
            "Expanded matrix": "{:.0f} GB",
            "Time": "seconds",
            "Peak memory": "{:.0f} MB",
            "Target": "",
            "": "",
        },
        _on_a_cluster,
        "Each worker has one thread and 1 GB. Memory is that of all workers together.",
    ),
]
