"""PolynomialRegressor against exact rational arithmetic."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import preprocessing
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from polycore.adapters.sklearn import (
    CoefficientWarning,
    PolynomialRegressor,
    PolynomialRegressorCV,
    SparsePolynomialRegressor,
)
from polycore.fitting.solve import products
from tests import oracle, rational
from tests.strategies import bases, sample

pytestmark = pytest.mark.filterwarnings("error")


def assert_exact_fit(x, y, weights=None, fit_intercept=True, digits=None, **options):
    """Predictions to ten digits of y's spread; with `digits`, every coefficient as well."""
    terms = oracle.list_terms(x.shape[1], include_bias=fit_intercept, **options)
    coef, rank = rational.least_squares(x, y, terms, weights)
    model = PolynomialRegressor(fit_intercept=fit_intercept, **options).fit(x, y, weights)
    assert model.rank_ == rank - fit_intercept
    assert_allclose(
        model.predict(x), rational.predict(x, terms, coef), rtol=1e-14, atol=1e-10 * np.ptp(y)
    )
    if digits:
        with warnings.catch_warnings(action="ignore", category=CoefficientWarning):
            ours = np.append([model.intercept_] * fit_intercept, model.coef_)
        assert_allclose(ours, coef.astype(float), rtol=10.0**-digits)
    return model


@given(
    bases(most_inputs=2, highest=3),
    st.booleans(),
    st.sampled_from([0, 1, 2000]),
    st.sampled_from([1e-9, 1, 1e12]),
)
def test_any_terms_units_and_offsets(case, is_weighted, offset, unit):
    d, options = case
    intercept = options["include_bias"]
    options = {k: v for k, v in options.items() if k not in ("family", "domain", "include_bias")}
    if oracle.list_terms(d, **options):
        random = np.random.default_rng(0)
        x, y, w = (random.random((25, d)) + offset) * unit, random.random(25), random.random(25)
        assert_exact_fit(x, y, w if is_weighted else None, intercept, digits=10, **options)


RANDOM = np.random.default_rng(1)
LINE = RANDOM.normal(size=(60, 1))
HARD = {
    "skewed": (np.exp(LINE), 10),
    "very skewed": (np.exp(1.5 * LINE), 14),
    "clustered": (1e-4 * LINE + np.arange(60)[:, None] % 2, 7),
    "one outlier": (np.vstack([LINE[1:], [[1e6]]]), 4),
    "correlated": (LINE + 1e-3 * RANDOM.normal(size=(60, 2)), 3),
    "very correlated": (LINE + 1e-6 * RANDOM.normal(size=(60, 2)), 2),
    "timestamps": (1.7e9 + np.arange(60.0)[:, None], 8),
}


@pytest.mark.parametrize("name", HARD)
def test_ill_conditioned_inputs(name):
    x, degree = HARD[name]
    model = assert_exact_fit(x, sample(60), degree=degree, digits=8)
    # Many rows take another route to the same answer.
    many = PolynomialRegressor(degree).fit(np.tile(x, (100, 1)), np.tile(sample(60), 100))
    assert_allclose(many.predict(x), model.predict(x), atol=1e-9)
    if x.shape[1] == 1:
        coef, _ = rational.least_squares(x, sample(60), terms := oracle.list_terms(1, degree, True))
        slopes = rational.predict(x, terms[:-1], coef[1:] * np.arange(1, degree + 1).astype(object))
        assert_allclose(model.gradient(x)[:, 0], slopes, rtol=1e-6)


@pytest.mark.parametrize("options", [{"degree": (2, 6)}, {"degree": 5, "fit_intercept": False}])
def test_gaps_with_an_offset(options):
    assert_exact_fit(2000.0 + np.arange(21)[:, None], sample(21), digits=8, **options)


@pytest.mark.parametrize("noise", [0, 1, 1e4, 1e8])
def test_twelve_digits_however_large_the_residuals(noise):
    x = np.arange(21.0)[:, None]
    assert_exact_fit(x, (x ** np.arange(6)).sum(axis=1) + noise * sample(21), degree=5, digits=13)
    assert_exact_fit(x / 3.5 - 8.8, sample(21), degree=10, digits=13)


UNIT = np.random.default_rng(0).random((60, 2))


def test_a_huge_weight_drops_no_term():
    assert_exact_fit(UNIT, sample(60), np.append(1e30, np.ones(59)), degree=2)


@pytest.mark.parametrize(
    ("x", "degree"),
    [
        (np.vstack([LINE[1:], [[1e6]]]), 5),
        (1e-5 * LINE + 1 + (LINE > 2), 5),
        (np.vstack([sample((59, 2)), [9_999_999] * 2]), (2, 3)),
        (np.exp(3 * LINE), 16),
        (np.vstack([UNIT[1:], [1e9] * 2]), 4),
    ],
)
def test_condition_numbers_near_and_beyond_32_digits(x, degree):
    assert_exact_fit(x, sample(60), degree=degree)


@pytest.mark.parametrize("n", [60, 4000])
def test_what_cancels_beyond_the_tolerance_is_dropped(n):
    """Of z = (x1 - x0) / 1e-9, the first power is resolved and the second is not."""
    (x, z), y = sample((2, n)), sample(n, seed=1)
    given = np.column_stack([x, x + 1e-9 * z])
    model = PolynomialRegressor(4).fit(given, y)
    kept = np.hstack([np.vander(x, 5), np.vander(x, 4) * (given[:, 1:] - given[:, :1]) * 1e9])
    assert model.rank_ == 8
    assert_allclose(model.predict(given), kept @ np.linalg.lstsq(kept, y)[0], atol=1e-5)


def test_a_high_degree_on_evenly_spaced_points():
    x, y = np.linspace(-1, 1, 90)[:, None], sample(90)
    model = PolynomialRegressor(64).fit(x, y)
    q = np.linalg.qr(np.polynomial.chebyshev.chebvander(x[:, 0], 64))[0]
    assert model.rank_ == 64
    assert_allclose(model.predict(x), q @ (q.T @ y), atol=1e-4)


def test_many_targets_take_memory_in_proportion():
    x, y = sample((30, 1)), sample((30, 20_000), seed=1)
    PolynomialRegressor().fit(x, y[:, :2])
    tracemalloc.start()
    model = PolynomialRegressor().fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * y.nbytes  # and targets × targets would be 670 times
    assert_allclose(model.predict(x), np.vander(x[:, 0], 3) @ np.polyfit(x[:, 0], y, 2), atol=1e-12)


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("offset", [0, 280])
def test_dependence_up_to_float32_rounding(degree, offset):
    celsius = (UNIT[:, :1] * 30 + offset).astype(np.float32)
    model = PolynomialRegressor(degree).fit(
        x := np.hstack([celsius, celsius * 1.8 + 32]), sample(60)
    )
    assert model.rank_ == degree
    alone = PolynomialRegressor(degree).fit(celsius, sample(60))
    assert_allclose(model.gradient(x) @ [1, 1.8], alone.gradient(celsius)[:, 0], atol=1e-5)


def test_powers_of_a_binary_input_get_no_coefficient():
    x = np.column_stack([UNIT, UNIT[:, 0] > 0.5])
    assert (
        PolynomialRegressor(3).fit(x, 1 + x[:, 0] * x[:, 1] + 2 * x[:, 2]).equation()
        == "y = 1 + 2 x2 + x0 x1"
    )
    # Each tile of these rows holds two values, but the input has three.
    x = np.repeat([0.0, 1, 1, 2], 2**16)[:, None]
    assert PolynomialRegressor(2).fit(x, x[:, 0] ** 2).equation() == "y = x0^2"


def test_known_fits():
    years = PolynomialRegressor(2).fit([[2000], [2010], [2020]], [100, 0, 100])
    assert (years.intercept_, *years.coef_) == (4040100, -4020, 1)
    x = np.arange(0, 1001, 100)[:, None]
    for degree in range(3, 7):
        assert PolynomialRegressor(degree).fit(x, x[:, 0]).score(x, x[:, 0]) == 1

    random = np.random.RandomState(0)
    x = random.rand(50, 1)
    y = 2 * x + 1 + 0.5 * random.randn(50, 1)
    models = [PolynomialRegressor(degree).fit(x, y) for degree in (1, 5, 10, 25)]
    residuals = [((model.predict(x) - y) ** 2).sum() for model in models]
    assert_allclose(
        residuals, [10.6940946085, 10.2408016952, 6.9089732526, 3.4429308567], rtol=2e-11
    )
    for ask in (lambda m: m.coef_, lambda m: m.intercept_, PolynomialRegressor.equation):
        ask(models[1])
        with pytest.warns(CoefficientWarning, match="cannot reproduce"):
            ask(models[3])


@pytest.mark.parametrize("options", [{}, {"terms": [("a",), ("a", "b"), ("b", "b")]}])
def test_derivatives_and_equation(options):
    grid = pd.DataFrame(
        [(a, b) for a in np.linspace(-1, 4, 7) for b in np.linspace(0, 5, 7)], columns=["a", "b"]
    )
    y, point = 1 + 2 * grid.a + 3 * grid.a * grid.b + grid.b**2, pd.DataFrame({"a": [2], "b": [3]})
    model = pickle.loads(pickle.dumps(PolynomialRegressor(**options).fit(grid, y)))
    assert_allclose(model.predict(point), [32])
    assert_allclose(model.gradient(point), [[11, 12]])
    assert_allclose(model.hessian(point), [[[0, 3], [3, 2]]], atol=1e-12)
    assert model.equation() == "y = 1 + 2 a + 3 a b + b^2"
    assert dict(zip(model.get_feature_names_out(), model.coef_, strict=True))[
        "a b"
    ] == pytest.approx(3)
    both = PolynomialRegressor(**options).fit(grid, np.column_stack([y, -y / 2]))
    assert both.equation().splitlines()[1] == "y1 = -0.5 - a - 1.5 a b - 0.5 b^2"
    assert_allclose(both.hessian(point)[0, 1], [[0, -1.5], [-1.5, -1]], atol=1e-12)


@pytest.mark.parametrize(
    "model", [PolynomialRegressor(3), PolynomialRegressorCV(), SparsePolynomialRegressor()]
)
@pytest.mark.parametrize("targets", [(), (2,)])
def test_every_regressor_has_its_polynomial(model, targets):
    x = sample((80, 2)) * [20, 1e3] + [300, 1e5]
    y = np.multiply.outer((x[:, 0] - 300) ** 2 * (x[:, 1] - 1e5), np.ones(targets))
    p = model.fit(x, y).polynomial_
    for ours, theirs in zip(
        p.derivatives(x, 2), (y, model.gradient(x), model.hessian(x)), strict=True
    ):
        assert_allclose(ours, theirs, atol=1e-9 * abs(theirs).max())
    assert_allclose(p.astype("float32")(x.astype("f4")), y, atol=1e-4 * abs(y).max())


def test_a_polynomial_that_float64_cannot_hold_says_so():
    model = PolynomialRegressor(4).fit(HARD["one outlier"][0], sample(60))
    with pytest.warns(CoefficientWarning, match="cannot reproduce"):
        _ = model.polynomial_


def test_derivatives_at_high_degree():
    x = sample((200, 3))
    model = PolynomialRegressor(5).fit(x, sample(200, seed=1))
    oracle.assert_close(model.gradient(x), model.coef_ @ oracle.jacobian(x, degree=5))
    oracle.assert_close(
        model.hessian(x), np.einsum("p,npij->nij", model.coef_, oracle.hessian(x, degree=5))
    )


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("targets", [(), (1,), (3,), (20,)])
def test_shapes_are_linear_regressions(targets, intercept):
    x, y = sample((40, 2)), sample((40, *targets), seed=1)
    ours = PolynomialRegressor(fit_intercept=intercept).fit(x, y)
    theirs = LinearRegression(fit_intercept=intercept).fit(terms := oracle.expand(x, degree=2), y)
    for name in ("coef_", "intercept_", "rank_"):
        oracle.assert_close(getattr(ours, name), getattr(theirs, name))
    oracle.assert_close(ours.predict(x), theirs.predict(terms))


@given(bases(most_inputs=3, highest=3), st.booleans(), st.sampled_from([0, 0.5]))
def test_many_rows_of_any_terms(case, is_weighted, alpha):
    """From 60,000 rows, the Gram matrix comes from the sums of the terms of twice the degree."""
    d, options = case
    options = {k: v for k, v in options.items() if k not in ("family", "domain")}
    assume(oracle.list_terms(d, **options))
    options["fit_intercept"] = options.pop("include_bias")
    x, y, w = 1 + sample((90, d)), sample((90, 2), seed=1), 2 + sample(90, seed=2)
    again = np.arange(90 * 700) % 90
    few = PolynomialRegressor(alpha=alpha, **options).fit(x, y, w if is_weighted else None)
    many = PolynomialRegressor(alpha=700 * alpha, **options)
    many.fit(x[again], y[again], w[again] if is_weighted else None)
    assert_allclose(many.predict(x), few.predict(x), atol=1e-10)


@pytest.mark.parametrize("last", ["free", "a sum", "three values", "nearly equal"])
def test_many_rows_give_the_fit_of_their_distinct_ones(last, monkeypatch):
    """Repeated rows round every running sum the same way, which is the worst case for it."""
    x, y, calls = sample((40, 3)).round(3), sample(40, seed=1), []
    x[:, 2] = {
        "free": x[:, 2],
        "a sum": x[:, 0] + x[:, 1],
        "three values": np.resize([0.1, 0.3, 1.1], 40),
        "nearly equal": x[:, 0] + x[:, 2] / 100,
    }[last]
    gram = products.gram
    monkeypatch.setattr(products, "gram", lambda *each: calls.append(1) or gram(*each))
    few = PolynomialRegressor(3).fit(x, y)
    many = PolynomialRegressor(3).fit(np.tile(x, (8000, 1)), np.tile(y, 8000))
    assert (many.rank_, calls) == (few.rank_, [1])
    assert_allclose(many.predict(x), few.predict(x), atol=1e-10)


@pytest.mark.parametrize("repeated", [0, 3])
def test_fewer_rows_than_terms_give_the_least_curved_interpolant(repeated):
    x, y, new = sample((12, 5)), sample((12, 2), seed=1), sample((5, 5), seed=2)
    # The unit is the median distance of the other values from the one nearest 0.
    distances = [np.sort(abs(np.unique(c) - c[abs(c).argmin()]))[1:] for c in x.T]
    unit = np.array([np.quantile(each, 0.5, method="lower") for each in distances])
    lower, top = np.hsplit(oracle.expand(x / unit, degree=2, include_bias=True), [6])
    rest = np.eye(12) - lower @ np.linalg.pinv(lower)
    curved = np.linalg.pinv(rest @ top, rcond=1e-10) @ y
    coef = np.vstack([np.linalg.pinv(lower) @ (y - top @ curved), curved])
    again = np.arange(12 + repeated) % 12
    model = PolynomialRegressor(2).fit(x[again], y[again], 2 + sample(len(again), seed=3))
    assert model.rank_ == 11
    expected = oracle.expand(new / unit, degree=2, include_bias=True) @ coef
    assert_allclose(model.predict(new), expected, atol=1e-11)


def test_dependent_terms():
    x, y = sample((30, 1)), sample(30, seed=1)
    assert_exact_fit(np.hstack([x, np.eye(3)[np.arange(30) % 3]]), y, degree=2)
    assert_exact_fit(sample((6, 3)), y[:6], degree=3)
    one_hot = np.hstack([sample((9000, 1)), np.eye(3)[np.arange(9000) % 3], np.ones((9000, 1))])
    many = PolynomialRegressor(3).fit(one_hot, one_hot[:, 0] ** 2 * one_hot[:, 1])
    assert many.rank_ == 9
    assert_allclose(many.predict([[2, 1, 0, 0, 1]]), [4])
    constant = assert_exact_fit(np.hstack([x, 0 * x + 0.3]), y, degree=3)
    assert not constant.gradient([[0.5, 7]])[0, 1]
    alone = PolynomialRegressor(3).fit(x + 300, y)
    # The same quantity in two units, dependent only to rounding.
    twice = PolynomialRegressor(3).fit(np.hstack([x + 300, (x + 300) * 1.8 + 32]), y)
    assert twice.rank_ == 3
    assert_allclose(twice.predict([[300.1, 572.18]]), alone.predict([[300.1]]))
    assert PolynomialRegressor().fit([[1, 2]], [5]).predict([[3, 4]]) == [5]
    assert PolynomialRegressor(fit_intercept=False).fit([[0], [0]], [1, 2]).predict([[3]]) == [0]


@pytest.mark.parametrize("n", [8, 60])
def test_alpha_is_ridge_on_standardized_inputs(n):
    x, y, w = sample((n, 3)), sample(n, seed=1), np.arange(n) % 3 + 0.5
    scaler = preprocessing.StandardScaler().fit(x, sample_weight=w)
    ridge = make_pipeline(preprocessing.PolynomialFeatures(3, include_bias=False), Ridge(0.7))
    expected = ridge.fit(scaler.transform(x), y, ridge__sample_weight=w).predict(
        scaler.transform(x + 1)
    )
    for unit, offset in [(1, 0), ([1e-6, 1.8, 1e9], [0, 32, 0])]:
        model = PolynomialRegressor(3, alpha=0.7).fit(x * unit + offset, y, w)
        assert_allclose(model.predict((x + 1) * unit + offset), expected)
        assert model.rank_ is None
    terms = oracle.expand(x / np.sqrt(np.average(x**2, axis=0, weights=w)), degree=3)
    model = PolynomialRegressor(3, alpha=0.7, fit_intercept=False).fit(x * 50, y, w)
    assert_allclose(
        model.predict(x * 50), Ridge(0.7, fit_intercept=False).fit(terms, y, w).predict(terms)
    )


@pytest.mark.parametrize("is_skewed", [False, True])
def test_memory_mapped_rows_in_constant_memory(tmp_path, is_skewed):
    peaks = []
    for n in (600_000, 2_400_000):
        x = np.lib.format.open_memmap(tmp_path / f"{n}.npy", "w+", np.float32, (n, 2))
        x[:] = np.round(sample((n, 1)) * 64) + np.round(sample((n, 2), seed=1) * 64) / (
            4096 if is_skewed else 1
        )
        y = x[:, 0].astype(float) * x[:, 1] + 5
        PolynomialRegressor().fit(x, y)
        tracemalloc.start()
        model = PolynomialRegressor().fit(x, y)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert model.equation() == "y = 5 + x0 x1"
        assert_allclose(model.predict(x), y, atol=1e-9)
    assert peaks[1] < 1.1 * peaks[0] < 30e6


def test_bad_input_leaves_a_fitted_model_alone():
    x, y = sample((20, 2)), sample(20)
    model = PolynomialRegressor().fit(x, y)
    before, wide = model.predict(x), np.ones((3, 5))
    for message, arguments in [
        ("X contains NaN", (wide * np.nan, y[:3])),
        ("y contains NaN or infinity", (wide, [1, 2, np.inf])),
        ("y has shape", (wide, y)),
        ("negative", (wide, y[:3], [1, -1, 1])),
        ("weight is zero", (wide, y[:3], 0)),
        ("masked", (np.ma.masked_equal(wide, 1), y[:3])),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(*arguments)
    assert_allclose(model.predict(x), before, rtol=0)
    for method in (model.predict, model.gradient, model.hessian):
        with pytest.raises(ValueError, match="NaN or infinity"):
            method([[1, np.inf]])
    with pytest.raises(ValueError, match="alpha"):
        PolynomialRegressor(alpha=-1).fit(x, y)


def test_grid_search_and_progress(capsys):
    x = sample((80, 1))
    y = x[:, 0] ** 3 + 0.01 * sample(80, seed=1)
    assert GridSearchCV(PolynomialRegressor(), {"degree": [1, 3, 20]}).fit(x, y).best_params_ == {
        "degree": 3
    }
    assert not capsys.readouterr().err
    PolynomialRegressor(verbose=True).fit(x, y)
    assert "100%" in capsys.readouterr().err
