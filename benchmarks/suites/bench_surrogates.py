"""The accuracy of `SparsePolynomialRegressor` with no settings, beside the best-set peer."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.functions import FUNCTIONS
from benchmarks.peers import SEEDS, median_error, test_error
from benchmarks.tables import Figures
from benchmarks.timing import cpu_seconds
from polycore.adapters.sklearn import SparsePolynomialRegressor

OMP, LARS, LASSO = "OpenTURNS OMP", "OpenTURNS LARS", "LassoLarsCV"
# The function and its samples; then the peer, degree and q that `benchmarks.peers` finds for them.
Case = tuple[str, int, str, int, float]
TUNED_ON = [
    ("Ishigami", 200, LARS, 30, 0.55),
    ("borehole", 200, OMP, 4, 1),
    ("Morris", 500, LASSO, 5, 0.75),
    ("Sobol's g", 200, LASSO, 8, 0.55),
    ("Franke", 150, LASSO, 13, 0.75),
]
OTHERS = [
    ("piston", 200, LASSO, 4, 1),
    ("OTL circuit", 100, OMP, 9, 0.55),
    ("wing weight", 200, OMP, 5, 0.75),
    ("cantilever", 150, LASSO, 10, 0.55),
    ("Friedman", 150, LASSO, 9, 0.55),
    ("Dette and Pepelyshev", 200, LARS, 5, 0.75),
    ("Park", 60, OMP, 8, 0.55),
    ("oscillatory", 200, LASSO, 3, 1),
    ("Gaussian peak", 200, LASSO, 9, 0.75),
    ("corner peak", 200, OMP, 6, 0.75),
    ("kinked peak", 200, LASSO, 9, 0.55),
    ("robot arm", 200, OMP, 2, 1),
]


def _accuracy(cases: list[Case]) -> Iterator[tuple[float | str, ...]]:
    for name, n, peer, degree, q in cases:
        function, results = FUNCTIONS[name], []
        for x, y in (function.sample(n, seed) for seed in SEEDS):
            model, seconds = cpu_seconds(partial(SparsePolynomialRegressor().fit, x, y))
            error, estimate = test_error(function, model.predict), np.sqrt(model.loo_error_)
            results.append((error, estimate / y.std(), len(model.terms_), seconds))
        medians, theirs = np.median(results, axis=0), median_error(name, n, peer, degree, q)
        share, target = (0.5, "half") if function.is_smooth else (1, "as low")
        is_met = medians[0] <= share * theirs
        yield name, n, *medians, theirs, f"{peer} ({degree}, {q})", target, is_met


_ACCURACY = {
    "Function": "",
    "Samples": "",
    "Test error": "{:.2g}",
    "Its own estimate": "{:.2g}",
    "Terms": "{:.0f}",
    "Time": "seconds",
    "Best peer's error": "{:.2g}",
    "That peer (degree, q)": "",
    "Target": "",
    "": "",
}
TITLE = "Sparse surrogates: accuracy"
TABLES = [
    Figures(
        "No settings, on the functions that tuned the method",
        _ACCURACY,
        partial(_accuracy, TUNED_ON),
        "Times are CPU seconds on one thread. Errors are root mean squares on 5,000 "
        "new points, over the function's deviation. Figures are medians of five uniform random "
        "samples. The estimate is the root of `loo_error_`. The peers are OpenTURNS 1.28 (OMP and "
        "LARS, with corrected leave-one-out) and scikit-learn's `LassoLarsCV` on polycore's terms. "
        "They are told the true ranges, and their candidates are chosen by the test error.",
    ),
    Figures("No settings, on other functions", _ACCURACY, partial(_accuracy, OTHERS)),
]
