"""Standard errors, intervals and summaries, against statsmodels and exact rational arithmetic."""

import pickle
import pickletools
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.regression.linear_model import WLS

from polycore.adapters.sklearn import CoefficientWarning, PolynomialRegressor
from polycore.fitting.inference import report
from polycore.fitting.solve import solver
from tests import oracle, rational
from tests.strategies import bases, sample
from tests.test_regressor import HARD
from tests.test_regressor_draws import draw

pytestmark = pytest.mark.filterwarnings("error")

X, NOISE, W = sample((60, 2)), sample(60, seed=1), 2 + sample(60, seed=2)
Y = 1 + X[:, 0] * X[:, 1] + NOISE
FIGURES = "coef_stderr_", "intercept_stderr_", "covariance_", "residual_std_"


def column(table, name):
    return [row[table.columns.index(name)] for row in table.rows]


@given(bases(most_inputs=2, highest=3), st.booleans())
def test_every_figure_equals_statsmodels(case, is_weighted):
    d, options = case
    intercept = options["include_bias"]
    options = {k: v for k, v in options.items() if k not in ("family", "domain", "include_bias")}
    terms = oracle.list_terms(d, include_bias=intercept, **options)
    assume(terms and () not in terms[intercept:])
    x, new, w = X[:, :d] + 0.5, sample((23, d), seed=3), W if is_weighted else np.ones(60)
    expand = partial(oracle.expand, include_bias=intercept, **options)
    ours = PolynomialRegressor(fit_intercept=intercept, **options)
    ours = pickle.loads(pickle.dumps(ours.fit(x, Y, W if is_weighted else None)))
    theirs = WLS(Y, expand(x), w, hasconst=intercept).fit()
    close = partial(assert_allclose, rtol=1e-9, atol=1e-13)

    close(np.append([ours.intercept_stderr_] * intercept, ours.coef_stderr_), theirs.bse)
    close(ours.covariance_, theirs.cov_params())
    close(ours.residual_std_**2, theirs.scale)
    predicted = theirs.get_prediction(expand(new), weights=W[:23])
    close(ours.predict(new, return_std=True), [predicted.predicted_mean, predicted.se_mean])
    close(ours.predict_interval(new, 0.8, "mean"), predicted.conf_int(False, 0.2))
    close(ours.predict_interval(new, sample_weight=W[:23]), predicted.conf_int(True))
    close(ours.predict_interval(new), theirs.get_prediction(expand(new), weights=1).conf_int(True))

    (section,) = ours.summary().sections
    figures = theirs.params, theirs.bse, theirs.tvalues, theirs.pvalues
    close([row[1:] for row in section.terms.rows], np.transpose(figures))
    close(column(section.fit, "value"), [60, theirs.df_resid, theirs.rsquared, theirs.scale**0.5])
    degrees = np.array([len(term) for term in terms])
    assert column(section.degrees, "degree") == sorted(set(degrees) - {0})
    for degree, count, f, p in section.degrees.rows:
        lower, own = (
            WLS(Y, expand(x)[:, held], w).fit().ssr if held.any() else w @ Y**2
            for held in (degrees < degree, degrees <= degree)
        )
        assert count == (degrees == degree).sum()
        close(f, (lower - own) / count / theirs.scale, rtol=1e-7)
        close(p, stats.f.sf(f, count, theirs.df_resid))


def test_several_targets_are_each_on_their_own():
    both = PolynomialRegressor().fit(X, np.column_stack([Y, 1e6 * NOISE]), W)
    for at, y in enumerate([Y, 1e6 * NOISE]):
        alone = PolynomialRegressor().fit(X, y, W)
        for name in FIGURES:
            oracle.assert_close(getattr(both, name)[at], getattr(alone, name))
        assert_allclose(both.predict(X, True)[1][:, at], alone.predict(X, True)[1])
        assert_allclose(both.predict_interval(X)[:, at], alone.predict_interval(X))
        assert f"y{at}\n\n{alone.summary()}" in str(both.summary())


def assert_exact(x, y, degree, w=None, rtol=1e-8):
    terms = oracle.list_terms(x.shape[1], degree, include_bias=True)
    covariance, variance, *_ = rational.inference(x, y, terms, w)
    model = pickle.loads(pickle.dumps(PolynomialRegressor(degree).fit(x, y, w)))
    stderr = np.append(model.intercept_stderr_, model.coef_stderr_)
    assert_allclose(stderr, rational.roots(covariance.diagonal()), rtol=rtol)
    assert_allclose(model.residual_std_, rational.roots([variance]), rtol=rtol)
    design = rational.design(x[::5], terms)
    expected = rational.roots((design @ covariance * design).sum(axis=1))
    assert_allclose(model.predict(x[::5], return_std=True)[1], expected, rtol=rtol)


@pytest.mark.parametrize("name", sorted(HARD.keys() - {"very skewed"}))
def test_ill_conditioned_inputs(name):
    x, degree = HARD[name]
    assert_exact(x[::-2], NOISE[:30], min(degree, 7))


def test_twelve_digits_at_a_high_degree_and_at_a_large_offset():
    assert_exact(np.arange(41.0)[:, None] / 7 - 8.8, NOISE[:41], 10, rtol=1e-12)
    load = np.tile(np.arange(1.0, 21) * 150_000, 2)
    assert_exact(load[:, None], 7e-7 * load + 2e-4 * NOISE[:40], 2, rtol=1e-12)


@pytest.mark.parametrize(
    ("x_unit", "y_unit", "w"),
    [
        (1e-110, 1e-200, None),
        (1e110, 1e200, None),
        (1, 1e-150, 1e-200 * W[:20]),
        (1, 1, np.append([1e28, 1e60], W[:18])),
        (1, 1, np.append([1e300, 1e300], W[:18])),
        (np.append(9.97e36, np.ones(19))[:, None], 1, None),
    ],
)
def test_extreme_scales_weights_and_fill_values(x_unit, y_unit, w):
    assert_exact(X[:20, :1] * x_unit, Y[:20] * y_unit, 3, w)


def test_hard_draws_of_every_kind():
    checked = 0
    for x, y, w, degree, _ in map(draw, range(60, 110)):
        model = PolynomialRegressor(degree).fit(x, y, w)
        if not {*model.summary().sections[0].notes} - {report.CANCELS}:
            assert_exact(x, y, degree, w, rtol=1e-6)
            checked += 1
    assert checked >= 15


def test_only_the_residual_deviation_follows_the_scale_of_the_weights():
    one, other = (PolynomialRegressor().fit(X, Y, W * unit) for unit in (1, 4))
    assert_allclose(other.covariance_, one.covariance_)
    assert_allclose(other.residual_std_, 2 * one.residual_std_)
    assert_allclose(other.predict_interval(X, sample_weight=4), one.predict_interval(X))


def test_rows_without_weight_add_no_freedom():
    some = PolynomialRegressor().fit(X, Y, np.arange(60) < 20)
    assert str(some.summary()) == str(PolynomialRegressor().fit(X[:20], Y[:20]).summary())


LEVELS, FAR = np.eye(3)[np.arange(60) % 3], X[:, 0] + 50


@pytest.mark.parametrize(
    ("columns", "degree", "settled", "others"),
    [
        ([np.arange(60) % 3 + 1], 3, [(), (0,), (0, 0)], []),
        ([FAR, np.full(60, 3)], 1, [(), (0,)], []),
        (LEVELS.T[:2], 2, [(), (0,), (1,)], []),
        ([FAR, *LEVELS.T], 1, [(0,)], [(), (1,), (2,)]),
        ([FAR, *LEVELS.T], 2, [(0, 0)], [(), (0,), (1,), (2,), (0, 1), (0, 2)]),
        ([FAR, 2 * FAR, X[:, 1]], 1, [(), (2,)], [(0,)]),
        ([FAR, 1.8 * FAR + 32, X[:, 1]], 1, [(2,)], [(), (0,)]),
        ([np.sin(FAR), np.cos(FAR)], 2, [(0,), (1,), (0, 1)], [(), (0, 0)]),
        (np.tile(X[:4].T, 15), 2, [], [(), (0,), (1,), (0, 0)]),
    ],
)
def test_unsettled_terms_get_no_number(columns, degree, settled, others):
    x = np.column_stack(columns)
    model, terms = PolynomialRegressor(degree).fit(x, Y), oracle.list_terms(len(x.T), degree, True)
    reduced = WLS(Y, oracle.expand(x, terms=settled + others)).fit()
    expected = dict(zip(settled, reduced.bse, strict=False))
    with pytest.warns(CoefficientWarning, match="do not settle"):
        stderr = np.append(model.intercept_stderr_, model.coef_stderr_)
        assert_allclose(model.covariance_.diagonal(), stderr**2)
    assert_allclose(stderr, [expected.get(term, np.nan) for term in terms], rtol=1e-7)
    assert_allclose(model.predict(x, True)[1], reduced.get_prediction().se_mean, rtol=1e-7)
    (section,) = model.summary().sections
    assert [p is not None for p in column(section.terms, "p")] == [t in settled for t in terms]
    assert "do not settle" in section.notes[0]


@pytest.mark.parametrize(
    ("model", "n", "reason"),
    [(PolynomialRegressor(alpha=1), 60, "penalty"), (PolynomialRegressor(), 6, "residual freedom")],
)
def test_undefined_figures_say_why(model, n, reason):
    model.fit(X[:n], Y[:n])
    asks = [partial(getattr, model, name) for name in FIGURES]
    for ask in [*asks, partial(model.predict, X, True), partial(model.predict_interval, X)]:
        with pytest.raises(ValueError, match=reason):
            ask()
    assert not hasattr(model, "covariance_")
    assert "PolynomialRegressor" in model._repr_html_()
    (section,) = model.summary().sections
    assert {row[2:] for row in section.terms.rows} == {(None, None, None)}
    assert reason in section.notes[0]


@pytest.mark.parametrize(("y", "r_squared"), [(1 + X[:, 0] ** 2, 1), (np.full(60, 0.1), None)])
def test_an_exact_fit_has_no_tests(y, r_squared):
    model = PolynomialRegressor(3).fit(X, y)
    (section,) = model.summary().sections
    assert {*column(section.terms, "t"), *column(section.degrees, "F")} == {None}
    assert dict(section.fit.rows)["R²"] == r_squared
    assert "only rounding" in section.notes[0]
    assert model.residual_std_ < 1e-15


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("degree", [1, 2])
def test_terms_that_span_a_constant_count_as_an_intercept(degree, dtype):
    parts = 2 + sample((60, 3))
    x = (parts / parts.sum(axis=1, keepdims=True)).astype(dtype)
    model = PolynomialRegressor(degree, fit_intercept=False).fit(x, 50 + NOISE, W)
    (ours,) = model.summary().sections
    (theirs,) = PolynomialRegressor(degree).fit(x[:, 1:], 50 + NOISE, W).summary().sections
    assert_allclose(column(ours.fit, "value"), column(theirs.fit, "value"), rtol=1e-3)
    assert_allclose(ours.degrees.rows, theirs.degrees.rows, rtol=1e-3)
    assert_allclose(dict(ours.fit.rows)["R²"], model.score(x, 50 + NOISE, W), rtol=1e-3)


def test_a_large_and_badly_conditioned_fit_keeps_seven_digits():
    x = np.column_stack([X[:30, 0], X[:30, 0] + 1e-4 * X[:30, 1]])
    covariance, *_ = rational.inference(x, Y[:30], oracle.list_terms(2, 3, include_bias=True))
    model = PolynomialRegressor(3).fit(np.tile(x, (12_000, 1)), np.tile(Y[:30], 12_000))
    expected = rational.roots(covariance.diagonal())[1:] * np.sqrt(20 / (360_000 - 10))
    assert_allclose(model.coef_stderr_, expected, rtol=1e-7)


def test_a_pickle_names_only_public_classes():
    model = PolynomialRegressor().fit(X, Y, np.append(1e80, W[1:]))
    texts = {argument for _, argument, _ in pickletools.genops(pickle.dumps(model))}
    modules = {text for text in texts if str(text).startswith(("polycore", "decimal"))}
    assert modules == {PolynomialRegressor.__module__, "polycore.basis"}


def test_the_stored_size_and_its_limit(monkeypatch):
    x, y = sample((600, 10)), sample(600, seed=1)
    kept = PolynomialRegressor(3).fit(x, y)
    assert len(pickle.dumps(kept)) < 4.4 * 286**2
    monkeypatch.setattr(solver, "MOST_TERMS", 285)
    model = PolynomialRegressor(3).fit(x, y)
    assert len(pickle.dumps(model)) < 50 * 286
    with pytest.raises(ValueError, match="does not keep their covariance"):
        model.predict_interval(x)
    assert model.summary().sections[0].degrees == kept.summary().sections[0].degrees


def test_the_summary_as_text_and_as_html():
    frame = pd.DataFrame({"a<b": [0, 1, 2, 3, 4]})
    summary = PolynomialRegressor(1).fit(frame, [1, 3, 4, 7, 10]).summary()
    assert str(summary).splitlines()[:2] == [
        "term       estimate  std error        t           p",
        "intercept       0.6   0.565685  1.06066    0.366672",
    ]
    assert str(summary).isascii()  # so that it prints in any code page
    assert "<td>a&lt;b</td><td>2.2</td><td>0.23094</td>" in summary._repr_html_()


def test_rows_as_users_bring_them():
    model = PolynomialRegressor().fit(X, Y)
    expected = model.predict(X, return_std=True)
    assert_array_equal(model.predict(sparse.csr_array(X), return_std=True), expected)
    assert_allclose(model.predict(X.astype(np.float32), return_std=True), expected, atol=1e-6)
    assert_allclose(model.predict(np.tile(X, (2000, 1)), True)[1][-60:], expected[1])
    assert model.predict_interval(X[:0]).shape == (0, 2)
    pipeline = make_pipeline(StandardScaler(), PolynomialRegressor()).fit(X, Y)
    assert_allclose(pipeline.predict(X, return_std=True), expected)


def test_bad_arguments():
    model = PolynomialRegressor()
    for ask in (model.summary, lambda: model.covariance_, partial(model.predict_interval, X)):
        with pytest.raises(NotFittedError):
            ask()
    for message, arguments in [
        ("level must be", {"level": 95}),
        ("of must be", {"of": "median"}),
        ("negative", {"sample_weight": -1}),
        ("sample_weight has shape", {"sample_weight": [1, 2]}),
        ("NaN", {"X": [[0, np.nan]]}),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, Y).predict_interval(**{"X": X} | arguments)
