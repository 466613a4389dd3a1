"""PolynomialRegressorCV against refits without each row, and against exact rational arithmetic."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from polycore.adapters.sklearn import PolynomialRegressor, PolynomialRegressorCV
from polycore.fitting import limits
from polycore.kernels.cpu import leverages
from tests import oracle, rational
from tests.strategies import sample

pytestmark = pytest.mark.filterwarnings("error")

X, NOISE = sample((40, 3)), sample(40, seed=1)


def refitted_error(design, y, w):
    squares = []
    for row, others in enumerate(~np.eye(len(y), dtype=bool)):
        roots = np.sqrt(w[others, None])
        coef = np.linalg.lstsq(design[others] * roots, y[others] * roots)[0]
        squares.append(np.mean((y[row] - design[row] @ coef) ** 2))
    return np.average(squares, weights=w)


@given(
    st.integers(1, 3),
    st.integers(1, 2),
    st.booleans(),
    st.booleans(),
    st.sampled_from([{}, {"interaction_only": True}, {"max_interaction": 1}, {"q_norm": 0.7}]),
)
def test_the_errors_are_those_of_refits(d, k, is_weighted, intercept, options):
    x, w = X[:, :d] + 1, np.arange(40) % 4 * 0.7 if is_weighted else np.ones(40)
    y = x[:, :1] * x[:, -1:] + sample((40, k), seed=1) / 5
    model = PolynomialRegressorCV(3, fit_intercept=intercept, **options)
    model.fit(x, y, w if is_weighted else None)
    expected = [
        refitted_error(oracle.expand(x, degree=degree, include_bias=intercept, **options), y, w)
        for degree in range(1, 1 + (d if "interaction_only" in options else 3))
    ]
    assert_allclose(model.loo_errors_, expected, rtol=1e-9)
    assert model.degree_ <= np.argmin(expected) + 1
    plain = PolynomialRegressor(model.degree_, fit_intercept=intercept, **options).fit(x, y, w)
    model = pickle.loads(pickle.dumps(model))
    assert (model.equation(), model.rank_) == (plain.equation(), plain.rank_)
    assert_allclose(model.predict_interval(X[:, :d]), plain.predict_interval(X[:, :d]))


def exact_error(x, y, degree, w):
    *_, residuals, leverages = rational.inference(x, y, oracle.list_terms(1, degree, True), w)
    w = np.array([Fraction(each) for each in w])
    return float(w @ (residuals / (1 - leverages)) ** 2 / w.sum())


LINE, ONES = X[:24, :1], np.ones(24)
HARD = {
    "high degree": (LINE, NOISE[:24], ONES, 13),
    "skewed": (np.exp(3 * LINE), NOISE[:24], ONES, 6),
    "an outlier": (np.vstack([LINE[1:], [[300]]]), NOISE[:24], ONES, 3),
    "timestamps": (1.7e9 + np.arange(24.0)[:, None], NOISE[:24], ONES, 6),
    "faint noise": (LINE, 1e9 + LINE[:, 0] ** 2 + 1e-5 * NOISE[:24], ONES, 4),
    "a heavy row": (LINE, NOISE[:24], np.append(1e12, ONES[1:]), 4),
    "weights over decades": (LINE, NOISE[:24], np.logspace(0, 14, 24), 4),
    "tiny scales": (LINE * 1e-100, NOISE[:24] * 1e-140, ONES * 1e-200, 3),
}


@pytest.mark.parametrize("name", HARD)
def test_leverages_near_one_and_extreme_scales(name):
    x, y, w, top = HARD[name]
    errors = PolynomialRegressorCV(top).fit(x, y, w).loo_errors_
    assert len(errors) == top
    for degree in (1, 2, top):
        assert_allclose(errors[degree - 1], exact_error(x, y, degree, w), rtol=1e-6)


@pytest.mark.parametrize("most_terms", [0, leverages.MOST_TERMS], ids=["BLAS", "kernel"])
def test_many_tiles_of_rows(most_terms, monkeypatch):
    monkeypatch.setattr(leverages, "MOST_TERMS", most_terms)
    x = np.append(sample(150_000), 40)[:, None]
    y, expected = x[:, 0] ** 2 + sample(len(x), seed=1), []
    for degree in (1, 2, 3):
        design = oracle.expand(x, degree=degree, include_bias=True)
        q = np.linalg.qr(design)[0]
        misses = (y - q @ (q.T @ y)) / (1 - (q**2).sum(axis=1))
        misses[-1] = y[-1] - design[-1] @ np.linalg.lstsq(design[:-1], y[:-1])[0]
        expected.append(np.mean(misses**2))
    assert_allclose(PolynomialRegressorCV(3).fit(x, y).loo_errors_, expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("x", "count"),
    [
        (X[:6, :1], 4),
        (X, 4),
        (np.arange(40)[:, None] % 3, 2),
        (np.append(np.arange(39) % 3, 5)[:, None], 2),
        (np.column_stack([X[:14, 0], np.arange(14) % 2]), 6),  # of rank 13
        (X[:4], 0),
        (X[:1], 0),
        (np.ones((40, 1)), 0),
    ],
)
def test_it_stops_before_degrees_that_the_data_cannot_settle(x, count):
    model = PolynomialRegressorCV(10**9).fit(x, NOISE[: len(x)])
    assert len(model.loo_errors_) == count
    assert np.isfinite(model.loo_errors_).all()
    assert 1 <= model.degree_ <= max(count, 1)


def refitted_by_the_regressor(x, y, degree):
    fits = cross_val_predict(PolynomialRegressor(degree), x, y, cv=LeaveOneOut())
    return np.mean((fits - y) ** 2)


@pytest.mark.parametrize("rows_in_level", [1, 2])
def test_a_rare_level_gets_its_exact_miss_and_does_not_end_the_search(rows_in_level):
    x = np.column_stack([X[:, 0], np.arange(40) < rows_in_level])
    y = 10 * X[:, 0] ** 3 + NOISE / 10
    model = PolynomialRegressorCV(3).fit(x, y)
    assert model.degree_ == 3
    assert_allclose(model.loo_errors_, [refitted_by_the_regressor(x, y, p) for p in (1, 2, 3)])


def test_errors_that_would_take_too_many_refits_are_not_guessed():
    levels = np.maximum(np.arange(600) - 499, 0)  # a hundred of one row each
    x = np.column_stack([sample(600), np.eye(101)[levels, 1:]])
    model = PolynomialRegressorCV(2, max_interaction=1).fit(
        x, x[:, 0] ** 2 + sample(600, seed=1) / 9
    )
    assert model.degree_ == 2
    assert np.isnan(model.loo_errors_).tolist() == [True, True]


def test_a_degree_that_explodes_just_outside_the_sample_loses():
    ratios, wins_by_a_hair = [], 0
    for seed in range(40):
        random = np.random.default_rng(seed)
        x = random.lognormal(0, 0.8, (260, 1))
        y = np.log1p(x[:, 0]) + random.normal(0, 0.4, 260)
        models = PolynomialRegressorCV(), PolynomialRegressor(1)
        ours, line = (model.fit(x[:200], y[:200]).predict(x[200:]) - y[200:] for model in models)
        ratios.append(np.linalg.norm(ours) / np.linalg.norm(line))
        wins_by_a_hair += models[0].loo_errors_.argmin() + 1 > models[0].degree_
    assert max(ratios) < 1.5
    assert wins_by_a_hair > 10


def test_it_goes_up_only_while_degrees_help():
    x = sample((1500, 12))
    model = PolynomialRegressorCV().fit(x, x[:, 0] ** 3 + sample(1500, seed=1) / 10)
    assert (model.degree_, len(model.loo_errors_)) == (3, 3)


def test_a_degree_that_it_lacks_the_memory_for_ends_the_search(monkeypatch):
    monkeypatch.setattr(limits, "_free_bytes", lambda: 0)
    x = sample((5000, 25))  # degree 3 has 3,276 terms
    model = PolynomialRegressorCV().fit(x, x[:, 0] * x[:, 1] + sample(5000, seed=1) / 10)
    assert (model.degree_, len(model.loo_errors_)) == (2, 2)


def test_only_independent_terms_count_against_the_rows():
    x = np.column_stack([sample(80), np.eye(6)[np.arange(80) % 6]])
    y = 5 * x[:, :1] ** 3 + sample((80, 1), seed=1) / 10
    model = PolynomialRegressorCV(4).fit(x, y)
    designs = [oracle.expand(x, degree=degree, include_bias=True) for degree in (1, 2, 3, 4)]
    assert_allclose(model.loo_errors_, [refitted_error(each, y, np.ones(80)) for each in designs])
    assert model.degree_ == 3


def test_a_pinned_row_does_not_rule_the_choice():
    x, y = X[:, :1], X[:, 0] ** 3 + NOISE / 100
    pinned = PolynomialRegressorCV(4).fit(x, y, np.append(1e60, np.ones(39)))
    assert pinned.degree_ == 3
    miss = np.polyval(np.polyfit(x[1:, 0], y[1:], 3), x[0, 0]) - y[0]
    assert_allclose(pinned.loo_errors_[2], miss**2)


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
@pytest.mark.parametrize("unit", [1e-250, 1, 1e250])
def test_exact_data_get_their_own_degree(degree, unit):
    for x in (X[:, :1], X[:, 1:2], np.arange(30.0)[:, None]):
        assert PolynomialRegressorCV().fit(x, (0.3 + x[:, 0] ** degree) * unit).degree_ == degree
    assert PolynomialRegressorCV().fit(x, np.zeros(30)).degree_ == 1


def test_bad_arguments_leave_a_fitted_model_alone():
    model = PolynomialRegressorCV().fit(X, NOISE)
    before = model.predict(X)
    for name, value in [("max_degree", 0), ("max_degree", 2.5), ("fit_intercept", "no")]:
        with pytest.raises(ValueError, match=name):
            model.set_params(**{"max_degree": 2, name: value}).fit(X[:, :1], NOISE)
    assert_array_equal(model.predict(X), before)
