"""`SparsePolynomialRegressor(family="power")` beside PySINDy, on one thread."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pysindy
from threadpoolctl import threadpool_limits

from benchmarks.functions import SYSTEMS, chosen_terms
from benchmarks.tables import Figures
from benchmarks.timing import cpu_seconds, peak_bytes
from benchmarks.trajectories import FLOWS, OTHERS, TUNED_ON, observe
from polycore.adapters.sklearn import SparsePolynomialRegressor

threadpool_limits(1)
warnings.filterwarnings("ignore", module="sklearn|pysindy")

_THRESHOLDS = np.geomspace(0.01, 1, 9)


def _pysindy(
    degree: int, x: np.ndarray, y: np.ndarray, threshold: float = 0.1
) -> list[set[tuple[int, ...]]]:
    library = pysindy.PolynomialLibrary(degree)
    model = pysindy.SINDy(pysindy.STLSQ(threshold), library).fit(x, 1.0, x_dot=y)
    terms = [tuple(np.repeat(range(len(row)), row)) for row in model.feature_library.powers_]
    return [{terms[place] for place in np.flatnonzero(row)} for row in model.coefficients()]


def _polycore(degree: int | None, x: np.ndarray, y: np.ndarray) -> list[set[tuple[int, ...]]]:
    return chosen_terms(SparsePolynomialRegressor(degree, family="power").fit(x, y))


def _mistakes(found: list[set[tuple[int, ...]]], true: list[set[tuple[int, ...]]]) -> int:
    return sum(len(a ^ b) for a, b in zip(found, true, strict=True))


def _recovery() -> Iterator[tuple[float | str, ...]]:
    for name, system in SYSTEMS.items():
        d = len(system.terms)
        for case, unit, state_noise in [
            ("× 0.001", 1e-3, 0),
            ("× 1", 1, 0),
            ("× 1,000", 1e3, 0),
            ("each its own, 0.001 to 1,000", np.geomspace(1e-3, 1e3, d), 0),
            ("× 1, with 1% noise in the states too", 1, 0.01),
        ]:
            x, y = system.sample(10_000, seed=100)
            x += state_noise * x.std(axis=0) * np.random.default_rng(1).standard_normal(x.shape)
            wrong = [
                _mistakes(find(system.degree, x * unit, y * unit), system.terms)
                for find in (_polycore, _pysindy)
            ]
            yield name, case, *wrong, wrong[0] == 0


def _trajectories(names: Iterable[str]) -> Iterator[tuple[float | str, ...]]:
    for name in names:
        true = FLOWS[name].terms
        for case, noise in ("clean", 0), ("1% noise, smoothed", 0.01):
            x, y = observe(name, noise)
            ours = [_mistakes(_polycore(degree, x, y), true) for degree in (None, 3)]
            theirs = min(_mistakes(_pysindy(3, x, y, each), true) for each in _THRESHOLDS)
            yield name, case, *ours, theirs, max(ours) <= (theirs if noise else 0)


def _million_rows() -> Iterator[tuple[float | str, ...]]:
    for name, their_rows in ("Lorenz", 10**6), ("Lorenz-96", 200_000):
        system = SYSTEMS[name]
        x, y = system.sample(10**6, seed=100)
        find = partial(_polycore, system.degree, x, y)
        megabytes, (found, seconds) = peak_bytes(find) / 1e6, cpu_seconds(find)
        _, theirs = cpu_seconds(partial(_pysindy, system.degree, x[:their_rows], y[:their_rows]))
        ratio, wrong = theirs * len(x) / their_rows / seconds, _mistakes(found, system.terms)
        yield name, wrong, seconds, ratio, megabytes, not wrong and ratio >= 10 and megabytes < 100


_WRONG_TERMS = {
    "System": "",
    "States": "",
    "Wrong terms, no settings": "",
    "At degree 3": "",
    "PySINDy's fewest": "",
    "No more, and none if clean": "",
}
TITLE = "Equations"
TABLES = [
    Figures(
        "From one trajectory, on the systems that tuned the tolerance",
        _WRONG_TERMS,
        partial(_trajectories, TUNED_ON),
        "5,000 steps, with velocities from `np.gradient`. Noisy states are first smoothed by "
        "`savgol_filter(x, 31, 3)`. With no settings, polycore searches up to degree 8. PySINDy "
        "searches up to degree 3, and gets the best of nine thresholds from 0.01 to 1.",
    ),
    Figures("From one trajectory, on other systems", _WRONG_TERMS, partial(_trajectories, OTHERS)),
    Figures(
        "Equations in any units",
        {"System": "", "Units": "", "Wrong terms": "", "PySINDy's": "", "None wrong": ""},
        _recovery,
        "10,000 rows, with 1% noise in the velocities. Lorenz has 7 terms and is searched at "
        "degree 5; Lorenz-96, with 20 variables, has 80 and is searched at degree 2. A wrong term "
        "is a false or a missing one. PySINDy 2.1 has its defaults.",
    ),
    Figures(
        "Equations from a million rows",
        {
            "System": "",
            "Wrong terms": "",
            "Time": "seconds",
            "Speed-up over PySINDy": "{:.1f}×",
            "Memory": "{:.0f} MB",
            "None wrong, 10×, under 100 MB": "",
        },
        _million_rows,
        "Times are CPU seconds on one thread, and memory is the peak that the fit allocates. "
        "For Lorenz-96, PySINDy's time is five times that for 200,000 rows, which take it 2 GB.",
    ),
]
