"""The estimators, beside scikit-learn's."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import rivals
from benchmarks.cases import MEDIUM, UNUSUAL, USUAL, Case, doubles, large
from benchmarks.contests import first_terms, their_features, then_dot
from benchmarks.tables import Race
from benchmarks.timing import AFTER_BLAS, CHECKED_ROWS, Call, Contest


def sklearn_transform(case: Case, order: str = "C", kind: str = "array") -> Contest:
    import pandas as pd
    import scipy.sparse

    from polycore.adapters.sklearn import PolynomialFeatures

    x: Any = case.points()
    expected = None if kind == "csr" and case.inputs > 200 else first_terms(case, x)
    if kind == "frame":
        x = pd.DataFrame(x, columns=[f"column {j}" for j in range(case.inputs)])
    elif kind == "csr":
        x = scipy.sparse.random_array(
            x.shape, density=min(10 / case.inputs, 0.2), format="csr", dtype=case.dtype, rng=0
        )
        expected = None if expected is None else first_terms(case, x[:CHECKED_ROWS].toarray())
    ours = PolynomialFeatures(**{"include_bias": False} | case.options, order=order).fit(x)
    if case.suits_scikit_learn:
        theirs = {f"scikit-learn {order}": partial(their_features(case, x, order).transform, x)}
    else:
        theirs = {
            name: partial(lambda form: np.asarray(form(x), order=order), form)
            for name, form in rivals.numpy_forms(case).items()
        }
    return Contest(
        partial(ours.transform, x),
        dict(theirs),
        expected,
        None if kind == "csr" else rivals.floor(case),
    )


def _regression(case: Case, linear_model: str, is_skewed: bool = False) -> tuple[Any, ...]:
    from sklearn import linear_model as models
    from sklearn.pipeline import make_pipeline

    from polycore.adapters.sklearn import PolynomialRegressor

    x = 4 * case.points() - 3
    if is_skewed:
        x = x[:, :1] + x / 300
    y = x[:, 0] * x[:, -1] + case.random(1, 1)[:, 0]
    pipeline = make_pipeline(their_features(case, x), getattr(models, linear_model)())
    return PolynomialRegressor(case.degree), pipeline, x, y


def sklearn_fit(
    case: Case, linear_model: str = "LinearRegression", is_skewed: bool = False
) -> Contest:
    ours, pipeline, x, y = _regression(case, linear_model, is_skewed)
    residuals = [np.linalg.norm(model.fit(x, y).predict(x) - y) for model in (ours, pipeline)]
    if residuals[0] > residuals[1] * (1 + 1e-6) + 1e-6:
        raise AssertionError("our fit is not the least-squares one")
    return Contest(
        partial(ours.fit, x, y),
        {f"{linear_model} pipeline": partial(pipeline.fit, x, y)},
        None,
        pause=AFTER_BLAS,
    )


def sklearn_predict(case: Case) -> Contest:
    ours, pipeline, x, y = _regression(case._replace(rows=5000), "LinearRegression")
    ours.fit(x, y), pipeline.fit(x, y)
    x = 4 * case.points() - 3
    calls: dict[str, Call] = {"pipeline": partial(pipeline.predict, x)}
    unchecked = then_dot(case, x, ours.coef_) if case.rows > 1 else {}  # they add no intercept
    expected = first_terms(case, x) @ ours.coef_ + ours.intercept_
    return Contest(
        partial(ours.predict, x),
        calls | unchecked,
        expected,
        unchecked=tuple(unchecked),
        pause=AFTER_BLAS,
    )


def sobol_indices(case: Case) -> Contest:
    from scipy import stats

    from polycore.adapters.sklearn import PolynomialRegressor

    x, dists = 4 * case.points() - 3, [stats.uniform(-1, 2)] * case.inputs
    # The noise gives every term a coefficient.
    y = x.sum(axis=1) + x[:, 0] * x[:, 1] + 1e-5 * case.random(1, 1)[:, 0]
    model = PolynomialRegressor(**case.options).fit(x, y)

    def sampled() -> np.ndarray:
        found = stats.sobol_indices(func=lambda x: model.predict(x.T), n=4096, dists=dists, rng=0)
        return found.total_order

    shares = (3 + (np.arange(case.inputs) < 2)) / (3 * case.inputs + 1)
    return Contest(
        lambda: model.sobol_indices(dists).total_order,
        {"SciPy's sampling": sampled},
        shares,
        unchecked=("SciPy's sampling",),
    )


FITS = doubles((100_000, 10, 3), (500_000, 5, 3), (2_000_000, 2, 3))
in_order_f = partial(sklearn_transform, order="F")
on_csr = partial(sklearn_transform, kind="csr")

TITLE = "scikit-learn"
TABLES = [
    Race("`transform`, order C", sklearn_transform, USUAL + UNUSUAL[:1], 3, first_call=1.2),
    Race(
        "`transform`, order F",
        in_order_f,
        USUAL + UNUSUAL,
        3,
        first_call=1.2,
        bar="transform, order F",
    ),
    Race("`transform`, order F, 1 to 8 MB", in_order_f, MEDIUM, 2.5),
    Race("`transform`, one row", sklearn_transform, doubles((1, 4, 3)), 5),
    Race(
        "`transform`, one row of a DataFrame",
        partial(sklearn_transform, kind="frame"),
        doubles((1, 30, 2)),
        5,
    ),
    Race(
        "CSR, up to 10 non-zeros a row",
        on_csr,
        doubles((100, 50, 2), (50_000, 1000, 2), (20_000, 100, 3)),
        3,
    ),
    Race("CSR, degree 4", on_csr, doubles((2000, 12, 4)), 50),
    Race("`fit`, large", sklearn_fit, FITS, 10, bar="PolynomialRegressor.fit"),
    Race("`fit`, large, beside Ridge", partial(sklearn_fit, linear_model="Ridge"), FITS[:2], 2),
    Race("`fit`, small", sklearn_fit, doubles((20, 1, 2), (442, 10, 2)), 1),
    Race(
        "`fit`, nearly collinear inputs",
        partial(sklearn_fit, is_skewed=True),
        doubles((500, 3, 3), (50_000, 10, 3)),
        1,
    ),
    Race("`predict`, large", sklearn_predict, [large(4, 3, "float64")], 8),
    Race("`predict`, one row", sklearn_predict, doubles((1, 4, 3)), 10),
    Race(
        "`sobol_indices`, 2,001 terms",
        sobol_indices,
        [Case(5000, 20, 5, "float64", extra=(("max_interaction", 2),))],
        seconds=0.1,
        note="The rival estimates the indices from 90,112 predictions.",
    ),
]
