"""The speed of a sparse surrogate beside OpenTURNS and scikit-learn's lasso, on one thread."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.functions import FUNCTIONS, Function
from benchmarks.peers import PEERS, SEEDS, Fitter, Predict, test_error
from benchmarks.tables import Figures
from benchmarks.timing import cpu_seconds, peak_bytes
from polycore.adapters.sklearn import SparsePolynomialRegressor


def ours(function: Function, x: np.ndarray, y: np.ndarray, degree: int, q: float) -> Predict:
    domain = tuple(np.transpose(function.ranges))
    return SparsePolynomialRegressor(degree, q_norm=q, domain=domain).fit(x, y).predict


def _trial(
    fitter: Fitter, name: str, n: int, seed: int, degree: int, q: float
) -> tuple[float, ...]:
    """The relative test error, and the seconds of the fit."""
    function = FUNCTIONS[name]
    predict, seconds = cpu_seconds(partial(fitter, function, *function.sample(n, seed), degree, q))
    return test_error(function, predict), seconds


def _speed() -> Iterator[tuple[float | str, ...]]:
    for name, n, *candidates in [
        ("Ishigami", 200, 14, 1),
        ("borehole", 200, 6, 0.75),
        ("Morris", 500, 6, 0.55),
        ("borehole", 1000, 6, 0.75),
        ("piston", 1000, 5, 1),
        ("Morris", 2000, 6, 0.55),
    ]:
        # From 1,000 samples, OpenTURNS's LARS takes ten times as long as its OMP.
        fitters = {"": ours} | {k: v for k, v in PEERS.items() if n < 1000 or "LARS" not in k}
        _trial(ours, name, n, 0, *candidates)
        turns = [
            [_trial(fitter, name, n, seed, *candidates) for fitter in fitters.values()]
            for seed in SEEDS[: 3 if n < 1000 else 1]
        ]
        (error, seconds), *others = np.median(turns, axis=0)
        fastest, peer = min(zip(np.array(others)[:, 1], list(fitters)[1:], strict=True))
        ratio, target = fastest / seconds, 2 if n < 1000 else 5
        case, lowest = f"{name}, {n}, {tuple(candidates)}", np.min(others, axis=0)[0]
        yield case, error, lowest, seconds, peer, ratio, f"{target}×", ratio >= target


def _many_inputs() -> Iterator[tuple[float | str, ...]]:
    random = np.random.default_rng(100)
    x, inputs = random.uniform(-1, 1, (1000, 100)), np.sort(random.choice(100, 8, replace=False))
    a, b, c, d, e, f, g, h = x[:, inputs].T
    for name, y in {
        "a smooth function": np.exp((a + b * c) / 2) + np.sin(2 * d) * e + f * g**2 + h / (2 + a),
        "`a b c d + e f g h`, 10% noise": a * b * c * d
        + e * f * g * h
        + random.normal(0, 0.016, 1000),
    }.items():
        fit = partial(SparsePolynomialRegressor(4).fit, x, y)
        megabytes, (model, seconds) = peak_bytes(fit) / 1e6, cpu_seconds(fit)
        found = {column for term in model.terms_ for column in term}
        hits, others = len(found & set(inputs)), len(found - set(inputs))
        yield name, hits, others, seconds, megabytes, hits == 8 and seconds < 10 and megabytes < 300


TITLE = "Sparse surrogates: speed"
TABLES = [
    Figures(
        "Surrogates on the peers' candidates",
        {
            "Function, samples, (degree, q)": "",
            "Test error": "{:.2g}",
            "Best peer's": "{:.2g}",
            "Time": "seconds",
            "Fastest peer": "",
            "Speed-up": "{:.1f}×",
            "Target": "",
            "": "",
        },
        _speed,
        "Times are CPU seconds on one thread: medians of three seeds, or one from 1,000 samples.",
    ),
    Figures(
        "8 of 100 inputs, from 1,000 samples at degree 4",
        {
            "Function": "",
            "Inputs found": "",
            "Others in a term": "",
            "Time": "seconds",
            "Memory": "{:.0f} MB",
            "All 8, in 10 s and 300 MB": "",
        },
        _many_inputs,
        "There are 4.6 million candidates. Memory is the peak that the fit allocates.",
    ),
]
