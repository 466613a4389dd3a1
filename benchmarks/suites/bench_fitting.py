"""What a fitted polynomial's uncertainty, degree, coefficients and derivatives cost."""

import pickle
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from statsmodels.regression.linear_model import OLS

from benchmarks.cases import Case, doubles
from benchmarks.tables import Figures, Race
from benchmarks.timing import AFTER_BLAS, Call, Contest, peak_bytes
from polycore import Basis
from polycore.adapters.sklearn import CoefficientWarning, PolynomialRegressor, PolynomialRegressorCV

warnings.filterwarnings("ignore", category=CoefficientWarning)
Row = tuple[float | str | bool, ...]


def _data(case: Case, is_normal: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The best degree is 2."""
    random, shape = np.random.default_rng(0), (case.rows, case.inputs)
    x = random.normal(size=shape) if is_normal else random.uniform(-1, 1, shape)
    return x, x[:, 0] * x[:, -1] + random.normal(size=case.rows)


def _seconds(call: Call) -> float:
    return min(timeit.repeat(call, partial(time.sleep, AFTER_BLAS), repeat=3, number=1))


def _beside_refits(case: Case) -> Contest:
    x, y = _data(case)

    def refits(model_of: Callable[[int], object]) -> np.ndarray:
        score = partial(cross_val_score, cv=LeaveOneOut(), scoring="neg_mean_squared_error")
        return -np.array([score(model_of(p), x, y).mean() for p in range(1, case.degree + 1)])

    pipeline = partial(refits, lambda p: make_pipeline(PolynomialFeatures(p), LinearRegression()))
    return Contest(
        lambda: PolynomialRegressorCV(case.degree).fit(x, y).loo_errors_,
        {"the pipeline": pipeline, "PolynomialRegressor": partial(refits, PolynomialRegressor)},
        refits(PolynomialRegressor),
    )


def _beside_one_fit() -> Iterator[Row]:
    for case in doubles((400, 2, 10), (100_000, 10, 3), (100_000, 3, 8), (1_000_000, 1, 10)):
        for is_normal in (False, True):
            data = _data(case, is_normal)
            one, search = (
                _seconds(partial(model(case.degree).fit, *data))
                for model in (PolynomialRegressor, PolynomialRegressorCV)
            )
            inputs = "normal" if is_normal else "uniform"
            yield f"{case}, {inputs}", one, search, search / one, search <= 5 * one


def _standard_errors(case: Case) -> Contest:
    x, y = _data(case)

    def theirs() -> np.ndarray:
        return OLS(y, PolynomialFeatures(case.degree).fit_transform(x)).fit(method="qr").bse[1:]

    return Contest(
        lambda: PolynomialRegressor(case.degree).fit(x, y).coef_stderr_,
        {"statsmodels": theirs},
        theirs(),
        pause=AFTER_BLAS,
    )


def _first_call(model: PolynomialRegressor, x: np.ndarray, ask: Callable[..., object]) -> float:
    """Each call gets a model that is fresh from its pickle."""
    stored = pickle.dumps(model.fit(x, np.cos(np.arange(len(x)))))
    return _seconds(lambda: ask(pickle.loads(stored), x))


def _growth() -> Iterator[Row]:
    def coef(degree: int, x: np.ndarray) -> float:
        return _first_call(PolynomialRegressor(degree), x, lambda model, _: model.coef_)

    def by_inputs(inputs: int) -> float:
        return coef(1, _data(Case(20, inputs, 1))[0])

    def by_degree(degree: int) -> float:
        return coef(degree, np.cos(np.linspace(0, np.pi, 2 * degree))[:, None])

    def gradient(inputs: int) -> float:
        model = PolynomialRegressor(3, max_interaction=1)
        return _first_call(model, _data(Case(20, inputs, 3))[0], PolynomialRegressor.gradient)

    def jacobian(inputs: int) -> float:
        basis = Basis(inputs, terms=[(0, 1), (2, 2)])
        return _seconds(partial(basis.jacobian, _data(Case(2000, inputs, 2))[0]))

    for name, call, size, most in [
        ("`coef_`, degree 1, by inputs", by_inputs, 2000, 20),
        ("`coef_`, one input, by degree", by_degree, 30, 100),
        ("first `gradient`, pure powers to degree 3, by inputs", gradient, 100, 20),
        ("`jacobian` of two terms on 2,000 rows, by inputs", jacobian, 100, 40),
    ]:
        small, large = call(size), call(10 * size)
        yield name, size, small, large, large / small, large <= most * small


def _memory() -> Iterator[Row]:
    for case in doubles((4000, 10, 4), (8000, 10, 5)):
        model, n_terms = PolynomialRegressor(case.degree), len(case.terms) + 1
        squares = peak_bytes(partial(model.fit, *_data(case))) / (8 * n_terms**2)
        yield str(case), n_terms, len(pickle.dumps(model)) / 1e6, squares, squares <= 3


def _derived_columns() -> Iterator[Row]:
    random = np.random.default_rng(0)
    kelvins, t = random.uniform(250, 310, (20_000, 6)), random.uniform(0, 3, 5000)
    first, rounded = kelvins[:, 0], (1.8 * kelvins[:, 0] - 459.67).round(6)
    for name, columns, degree in [
        ("a logarithm and a reciprocal", [*kelvins.T[:4], np.log(first), 1 / first], 4),
        ("t, sin t, exp(-t), √(1 + t)", [t, np.sin(t), np.exp(-t), np.sqrt(1 + t)], 4),
        ("a copy rounded to six decimals", [*kelvins.T, rounded], 3),
    ]:
        x = np.column_stack(columns)
        y, times = x[:, 0] + random.normal(size=len(x)), []
        for each in (x, random.uniform(size=x.shape)):
            model = PolynomialRegressor(degree)
            calls = partial(model.fit, each, y), partial(model.predict_interval, each[:2000])
            times.append([_seconds(call) for call in calls])
        pipeline = make_pipeline(PolynomialFeatures(degree), LinearRegression())
        ours, ratios = times[0][0], np.divide(*times)
        speed_up = _seconds(partial(pipeline.fit, x, y)) / ours
        case = f"({len(x)}, {len(columns)}, {degree}) with {name}"
        yield case, ours, *ratios, speed_up, bool(ratios.max() <= 10 and speed_up >= 1)


def _many_targets(count: int) -> Contest:
    random = np.random.default_rng(0)
    x, y = random.uniform(size=(120, 1)), random.normal(size=(120, count))
    model, polyfit = PolynomialRegressor(2), partial(np.polyfit, x[:, 0], y, 2)
    np.testing.assert_allclose(model.fit(x, y).predict([[0]])[0], polyfit()[-1], atol=1e-12)
    return Contest(partial(model.fit, x, y), {"np.polyfit": polyfit}, None, pause=AFTER_BLAS)


TITLE = "Fitted polynomials"
TABLES = [
    Race(
        "`PolynomialRegressorCV`, beside `cross_val_score` with `LeaveOneOut`",
        _beside_refits,
        doubles((400, 1, 3)),
        100,
    ),
    Figures(
        "`PolynomialRegressorCV`, beside one fit of its highest degree",
        {
            "Case": "",
            "One fit": "seconds",
            "The search": "seconds",
            "Fits": "{:.1f}",
            "Target": "",
        },
        _beside_one_fit,
        "The target is five fits at most, with the last one at the chosen degree.",
    ),
    Race("`fit` and `coef_stderr_`", _standard_errors, doubles((400, 1, 5), (50_000, 5, 3))),
    Race("`fit` on 120 rows, by targets", _many_targets, [6500, 65_000], 0.5),
    Figures(
        "Derived columns, beside independent ones",
        {
            "Case": "",
            "`fit`": "seconds",
            "Times as long": "{:.1f}",
            "`predict_interval`, times as long": "{:.1f}",
            "Speed-up over the pipeline": "{:.2f}×",
            "Target": "",
        },
        _derived_columns,
        "The targets are 10 times as long at most, and the pipeline's speed.",
    ),
    Figures(
        "Growth with the answer",
        {
            "Call": "",
            "Size": "{:,}",
            "1×": "seconds",
            "10×": "seconds",
            "Ratio": "{:.1f}",
            "Target": "",
        },
        _growth,
        "Ten times the size should take at most 20 times as long; 40 where the answer outgrows the "
        "cache, and 100 for a degree, whose change of basis is a dense triangle.",
    ),
    Figures(
        "Memory of a tall fit",
        {
            "Case": "",
            "P": "{:,}",
            "Pickle": "{:.1f} MB",
            "Peak, in P² arrays": "{:.2f}",
            "Target": "",
        },
        _memory,
        "By `tracemalloc`. The target is three arrays.",
    ),
]
