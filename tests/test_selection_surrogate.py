"""`SparsePolynomialRegressor` as a surrogate: its accuracy, its error estimate, and its result."""

import pickle
import tracemalloc

import dask.array as da
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from skl2onnx import to_onnx
from sklearn.linear_model import LinearRegression

from benchmarks import real_tables
from benchmarks.functions import FUNCTIONS
from polycore import Jacobi, Laguerre
from polycore.adapters import dask
from polycore.adapters.sklearn import PolynomialFeatures, SparsePolynomialRegressor
from polycore.adapters.torch import PolynomialExpansion
from tests import oracle
from tests.oracle import assert_close
from tests.processes import run_python


def uniform(n, d, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (n, d))


def noise(n, seed=0):
    return np.random.default_rng(seed + 1000).standard_normal(n)


def relative_error(model, x, y):
    return np.sqrt(np.mean((model.predict(x) - y) ** 2)) / y.std()


def test_check_estimator():
    run_python(
        """
        from sklearn.utils.estimator_checks import check_estimator
        from polycore.adapters.sklearn import SparsePolynomialRegressor
        for family in "legendre", "hermite", "power":
            for result in check_estimator(SparsePolynomialRegressor(family=family), on_fail=None):
                assert result["status"] == "passed", result
        """,
        SCIPY_ARRAY_API="1",
    )


@pytest.mark.parametrize(
    "family", ["legendre", "chebyshev", "hermite", Jacobi(1, 0.5), Laguerre(1)]
)
@pytest.mark.parametrize("degree", [None, 7])
def test_an_exact_polynomial_gives_its_own_terms(family, degree):
    terms, coef = [(1,), (0, 3), (2, 2, 2), (0, 1, 4, 4), (2,) * 7], [2, -1, 0.5, 0.25, 1e-4]
    options = {"family": family, "domain": (2, 8)}
    t = {"hermite": noise((150, 5)), Laguerre(1): np.random.default_rng(0).gamma(2, size=(150, 5))}
    x = 5 + 3 * t.get(family, uniform(150, 5))
    y = 3 + oracle.expand(x, terms=terms, **options) @ coef
    model = SparsePolynomialRegressor(degree, **options).fit(x, y)
    assert model.terms_ == terms
    assert_allclose([model.intercept_, *model.coef_], [3, *coef], rtol=1e-9)
    assert_close(
        model.gradient(x), np.einsum("npd,p->nd", oracle.jacobian(x, terms=terms, **options), coef)
    )
    hessians = oracle.hessian(x, terms=terms, **options)
    assert_close(model.hessian(x), np.einsum("npij,p->nij", hessians, coef))


# Each bound is about the best that OpenTURNS or a lasso reaches on the usual candidates.
@pytest.mark.parametrize(
    ("name", "n", "bound"),
    [
        ("Ishigami", 200, 1e-9),
        ("borehole", 200, 2e-3),
        ("Morris", 500, 0.24),
        ("piston", 200, 0.05),
    ],
)
def test_standard_functions_need_no_settings(name, n, bound):
    model = SparsePolynomialRegressor().fit(*FUNCTIONS[name].sample(n, seed=7))
    assert relative_error(model, *FUNCTIONS[name].sample(2000, seed=8)) < bound


@pytest.mark.parametrize(
    ("name", "n", "noise_share"),
    [("borehole", 100, 0), ("Sobol's g", 150, 0), ("Friedman", 100, 0.2), ("Morris", 100, 0)],
)
def test_the_error_estimate_holds_on_new_rows(name, n, noise_share):
    function, ratios = FUNCTIONS[name], []
    new_x, new_y = function.sample(3000, seed=99)
    deviation = noise_share * new_y.std()
    for seed in range(7):
        x, y = function.sample(n, seed)
        model = SparsePolynomialRegressor().fit(x, y + deviation * noise(n, seed))
        error = np.mean((model.predict(new_x) - new_y) ** 2) + deviation**2
        ratios.append(model.loo_error_ / error)
    assert 0.9 < np.median(ratios) < 5


@pytest.mark.parametrize(
    ("draw", "n", "function", "family", "bound"),
    [
        (uniform, 60, np.abs, "legendre", 0.15),
        (lambda n, d, seed: noise((n, d), seed), 200, np.abs, "hermite", 0.6),
        (lambda n, d, seed: noise((n, d), seed), 300, np.tanh, "legendre", 0.3),
    ],
    ids=["even", "normal, Hermite", "normal, Legendre"],
)
def test_no_wild_values_just_beyond_the_sample(draw, n, function, family, bound):
    new_x, errors, ratios = draw(11 * n, 1, 99), [], []
    new_y = function(new_x[:, 0])
    for seed, rows in enumerate(np.split(np.arange(11 * n), 11), 20):
        x = draw(n, 1, seed)
        model = SparsePolynomialRegressor(family=family).fit(x, function(x[:, 0]))
        errors.append(relative_error(model, new_x, new_y))
        # The more rows are held out, the further their extremes lie. Here they are as many as fit.
        ratios.append(model.loo_error_ / np.mean((model.predict(new_x) - new_y)[rows] ** 2))
    assert np.median(errors) < bound
    assert np.sqrt(np.median(ratios)) > 0.5


def saturating(n, seed):
    """A long-tailed input, on which high degrees are nearly dependent."""
    x = np.column_stack([4 * np.exp(0.4 * noise(n, seed)), uniform(n, 1, seed)])
    return x, x[:, 0] / (2 + x[:, 0]) + x[:, 1] / 2


def test_nearly_dependent_terms_do_not_derail_the_search():
    for seed in range(20):
        x, y = saturating(200, seed)
        model = SparsePolynomialRegressor().fit(x, y)
        assert model.score(x, y) > 0.999
        assert model.score(*saturating(50, 99)) > 0.999


@pytest.mark.parametrize("column", ["CHits", "CHmRun", "CWalks"])
def test_a_skewed_column_never_gives_a_wild_salary(column):
    hitters = real_tables.table("ISLR/Hitters")
    x, y = hitters[[column]].to_numpy(), hitters.Salary.to_numpy()
    for seed in range(15):
        train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [197])
        models = SparsePolynomialRegressor(), LinearRegression()
        ours, line = (relative_error(m.fit(x[train], y[train]), x[test], y[test]) for m in models)
        assert ours < 1.5 * line


@pytest.mark.parametrize("case", ["weak inputs", "an outlier", "more rows than are searched"])
def test_never_clearly_worse_than_a_line_nor_better_than_its_training_error(case):
    if case == "weak inputs":
        x = noise((120, 40))
        y = x.sum(axis=1) + 3 * noise(120, 1)
    else:
        x = noise((40 if case == "an outlier" else 20_000, 2))
        y = x[:, 0] + 3 * noise(len(x), 1)
        x[0], y[0] = [0, 500], 5000
    model = SparsePolynomialRegressor().fit(x, y)
    ours, line = (np.mean((m.predict(x) - y) ** 2) for m in (model, LinearRegression().fit(x, y)))
    assert ours < 1.2 * line
    assert model.loo_error_ > ours


@pytest.mark.parametrize(("n", "d"), [(300, 30), (4000, 300)])  # the second is sampled
def test_a_linear_fit_with_a_repeated_column(n, d):
    x = noise((n, d))
    y = x.sum(axis=1) + 0.3 * np.sqrt(n) * noise(n, 1)
    x = np.column_stack([x, 1.8 * x[:, 0] + 32])
    model = SparsePolynomialRegressor().fit(x, y)
    assert_allclose(model.predict(x), LinearRegression().fit(x, y).predict(x), atol=1e-8)
    assert abs(model.coef_).max() < 20


def test_the_estimate_counts_outliers_that_the_search_did_not_see():
    x = uniform(50_000, 2)
    y = np.repeat(x[:, :1] + 0.1 * noise((50_000, 1)), 4, axis=1)
    y[range(4), range(4)] = 1000
    model = SparsePolynomialRegressor().fit(x, y)
    assert (model.loo_error_ > np.mean((model.predict(x) - y) ** 2, axis=0)).all()


def test_a_designed_sample_allows_high_degrees():
    x, new_x = np.cos(np.pi * (np.arange(100) + 0.5) / 100)[:, None], uniform(500, 1)
    y, new_y = (1 / (1 + 25 * t[:, 0] ** 2) for t in (x, new_x))
    assert relative_error(SparsePolynomialRegressor().fit(x, y), new_x, new_y) < 1e-3


def test_pure_noise_gives_next_to_no_terms_and_its_own_variance():
    fits = [SparsePolynomialRegressor().fit(uniform(80, 30, s), noise(80, s)) for s in range(9)]
    assert np.median([len(model.terms_) for model in fits]) == 0
    assert 0.85 < np.mean([model.loo_error_ for model in fits]) < 1.2


def test_repeated_rows_do_not_flatter_the_estimate():
    x, y = uniform(60, 4), noise(60)
    once = SparsePolynomialRegressor().fit(x, y)
    again = SparsePolynomialRegressor().fit(np.tile(x, (5, 1)), np.tile(y, 5))
    assert (again.terms_, again.loo_error_) == (once.terms_, once.loo_error_)


@pytest.mark.parametrize("family", ["legendre", "power"])
@pytest.mark.parametrize("n", [900, 15_000])
def test_rows_that_repeat_by_chance_all_count(family, n):
    random = np.random.default_rng(0)
    x = random.integers(0, 2, (n, 3))
    y = random.random(n) < 0.2 + 0.5 * x[:, 0]
    model = SparsePolynomialRegressor(family=family).fit(x, y)
    means = np.where(x[:, 0], y[x[:, 0] == 1].mean(), y[x[:, 0] == 0].mean())
    assert_allclose(model.predict(x), means, atol=0.03)
    assert model.loo_error_ == pytest.approx(np.mean((y - means) ** 2), rel=0.1)


def test_interactions_with_no_lower_term_among_millions_of_candidates():
    x, terms = uniform(1000, 100), [(3, 17, 41, 99), (8, 20, 64, 65)]
    y = oracle.expand(x, terms=terms).sum(axis=1) + 0.02 * noise(1000)
    SparsePolynomialRegressor().fit(x[:20], y[:20])  # compiling allocates too
    tracemalloc.start()
    model = SparsePolynomialRegressor(4).fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.terms_ == terms
    assert peak < 100e6


@pytest.mark.parametrize(
    "options",
    [
        {"degree": 3},
        {"degree": 6, "q_norm": 0.6},
        {"degree": 11, "q_norm": 0.8},  # too many to list
        {"degree": 11, "max_interaction": 3},
        {"degree": 5, "interaction_only": True},
        {"degree": (2, 4)},
    ],
)
def test_terms_stay_within_the_candidates(options):
    x = uniform(300, 7)
    model = SparsePolynomialRegressor(**options).fit(x, np.cos(x @ np.linspace(1, 0.2, 7)))
    assert len(model.terms_) > 10
    assert set(model.terms_) <= set(oracle.list_terms(7, **options))


@pytest.mark.parametrize("family", ["legendre", "power"])
def test_the_candidates_may_be_listed_or_limited(family):
    frame = pd.DataFrame(uniform(80, 3), columns=["a", "b", "c"])
    y = 2 + frame.a * frame.b * frame.c - frame.b
    options = {"family": family, "domain": None if family == "power" else (-1, 1)}
    for limit in {"terms": [("a", "b", "c"), (), (2, 2), ("b",)]}, {"interaction_only": True}:
        model = SparsePolynomialRegressor(**options, **limit).fit(frame, y)
        assert model.equation() == "y = 2 - b + a b c"
        assert (0, 0) not in model.fit(frame, frame.a**2).terms_
    assert (1,) not in SparsePolynomialRegressor((2, 3), **options).fit(frame, y).terms_


def test_laguerre_learns_where_its_inputs_start_and_their_scale():
    x = 7 + np.random.default_rng(0).gamma(3, 0.1, (200, 2))
    y = np.exp(7 - x[:, 0]) * x[:, 1]
    model = SparsePolynomialRegressor(family=Laguerre(2)).fit(x, y)
    scale = (x.mean(axis=0) - x.min(axis=0)) / 3
    assert_allclose(model.domain_, x.min(axis=0) + np.outer([-1, 1], scale))
    assert relative_error(model, x, y) < 1e-6


def test_candidates_grow_further_in_the_inputs_that_matter():
    x = uniform(400, 30)
    model = SparsePolynomialRegressor().fit(x, np.sin(9 * x[:, 7]) + x[:, 7] * x[:, 21])
    assert {column for term in model.terms_ for column in term} == {7, 21}
    assert max(map(len, model.terms_)) > 20


def test_terms_serve_any_layer_and_each_target_has_its_own():
    x = uniform(120, 3) + np.array([0, 10, 2000])
    y = np.column_stack([np.exp(x[:, 0]), x[:, 1] * x[:, 2], np.full(120, 7.0)])
    model = SparsePolynomialRegressor().fit(x, y)
    alone = [SparsePolynomialRegressor().fit(x, target) for target in y.T]
    assert set(model.terms_) == {term for each in alone for term in each.terms_}
    assert_array_equal(model.loo_error_, [each.loo_error_ for each in alone])
    assert (alone[2].terms_, alone[2].equation()) == ([], "y = 7")
    options = {"terms": model.terms_, "family": "legendre", "domain": model.domain_}
    for terms in (
        PolynomialExpansion(3, **options)(torch.from_numpy(x)).numpy(),
        PolynomialFeatures(**options).fit_transform(x)[:, 1:],
    ):
        assert_allclose(terms @ model.coef_.T + model.intercept_, y, rtol=1e-11)


def test_sobol_indices_of_ishigami():
    model = SparsePolynomialRegressor(domain=(-np.pi, np.pi))
    indices = model.fit(*FUNCTIONS["Ishigami"].sample(200, 7)).sobol_indices(
        stats.uniform(-np.pi, 2 * np.pi)
    )
    assert_allclose([indices.mean, indices.variance], [3.5, 13.8446], atol=1e-4)
    assert_allclose(indices.first_order, [0.3139, 0.4424, 0], atol=1e-4)
    assert_allclose(indices.total_order, [0.5576, 0.4424, 0.2437], atol=1e-4)


@pytest.mark.parametrize("family", ["legendre", "hermite", "power"])
@pytest.mark.parametrize("slope", [0, 1])
def test_onnx(family, slope):
    x = uniform(60, 3)
    y = 2 + slope * np.column_stack([x[:, 0] * x[:, 2], x[:, 2] ** 3])
    graph = to_onnx(SparsePolynomialRegressor(family=family).fit(x, y), x[:1]).SerializeToString()
    assert_close(onnxruntime.InferenceSession(graph).run(None, {"X": x})[0], y)


def test_the_same_model_in_any_order_of_rows_on_dask_and_after_pickling():
    x, y = FUNCTIONS["borehole"].sample(90, seed=0)
    model, order = SparsePolynomialRegressor().fit(x, y), np.random.default_rng(0).permutation(90)
    for other in (
        SparsePolynomialRegressor().fit(x[order], y[order]),
        dask.fit(SparsePolynomialRegressor(), da.from_array(x, (25, -1)), da.from_array(y, 40)),
        pickle.loads(pickle.dumps(model)),
    ):
        assert (other.terms_, other.loo_error_) == (model.terms_, model.loo_error_)
        assert_array_equal(other.predict(x), model.predict(x))


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_extreme_units(unit):
    x = uniform(60, 2)
    y = 1 + x[:, 0] * x[:, 1]
    model = SparsePolynomialRegressor().fit(x * unit, y * unit, sample_weight=unit)
    assert_close(model.predict(x * unit) / unit, y)


def test_weights_discount_bad_rows():
    x, is_bad = uniform(200, 2), np.arange(200) % 4 == 0
    y = np.exp(x[:, 0]) * x[:, 1]
    spoiled = y + np.where(is_bad, 1, 1e-4) * noise(200)
    model = SparsePolynomialRegressor().fit(x, spoiled, np.where(is_bad, 1, 1e8))
    assert relative_error(model, x, y) < 3e-4


def test_discrete_and_constant_inputs_get_no_idle_powers():
    random = np.random.default_rng(0)
    totals = random.dirichlet(np.ones(7), 200).sum(axis=1)  # 1, but for rounding
    x = np.column_stack([random.integers(0, 2, 200), totals, uniform(200, 1)])
    model = SparsePolynomialRegressor().fit(x, np.abs(x[:, 2] - x[:, 0] / 2))
    assert model.score(x, np.abs(x[:, 2] - x[:, 0] / 2)) > 0.99
    assert all(term.count(0) <= 1 and 1 not in term for term in model.terms_)


def test_hermite_learns_the_mean_and_deviation():
    x, new_x = (noise((n, 3), n) * [1, 5, 0.1] + 10 for n in (200, 500))
    y, new_y = (np.exp((z[:, 0] - 10) / 3) * z[:, 1] for z in (x, new_x))
    model = SparsePolynomialRegressor(family="hermite").fit(x, y)
    assert_allclose(model.domain_, x.mean(axis=0) + np.outer([-1, 1], x.std(axis=0)))
    assert relative_error(model, new_x, new_y) < 1e-6


def test_many_rows_are_sampled_to_choose_and_all_used_to_fit():
    x, w = uniform(60_000, 3), 1.5 + uniform(60_000, 1, seed=1)[:, 0]
    y = x[:, 0] * x[:, 1] + x[:, 2] ** 3 + 0.1 * noise(60_000)
    model = SparsePolynomialRegressor().fit(x, y, w)
    assert model.terms_ == [(2,), (0, 1), (2, 2, 2)]
    terms = oracle.expand(x, terms=[(), *model.terms_], family="legendre", domain=model.domain_)
    expected = np.linalg.lstsq(terms * np.sqrt(w)[:, None], y * np.sqrt(w))[0]
    assert_close([model.intercept_, *model.coef_], expected)
    assert model.loo_error_ == pytest.approx(0.01, rel=0.05)


def test_frames_and_progress(capsys):
    frame = pd.DataFrame(uniform(40, 2), columns=["p", "T"])
    model = SparsePolynomialRegressor(domain=(-1, 1), verbose=True).fit(frame, 3 * frame["T"] ** 2)
    assert "search" in capsys.readouterr().err
    assert model.get_feature_names_out().tolist() == ["P2(T)"]
    assert model.equation() == "y = 3 T^2"
    assert not hasattr(model, "coef_stderr_")


@pytest.mark.parametrize("family", ["legendre", "power"])
def test_three_rows_on_a_line(family):
    model = SparsePolynomialRegressor(family=family).fit([[1], [2], [3]] * 4, [2, 4, 6] * 4)
    assert model.equation() == "y = 2 x0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degree": 0}, "at least 1"),
        ({"degree": 1.5}, "must be an integer"),
        ({"degree": (2, 100)}, "at most 100,000 candidates"),
        ({"degree": 3, "terms": [(0,)]}, "either degree or terms"),
        ({"tolerance": 0.1}, "for equations"),
        ({"family": "power", "tolerance": -1}, "at least 0 and below 1"),
        ({"degree": 101}, "at most 100"),
        ({"family": "fourier"}, "legendre"),
        ({"q_norm": 2}, "q_norm"),
        ({"domain": (1, 0)}, "domain"),
        ({"family": "power", "domain": (0, 1)}, "no domain"),
        ({"family": "power", "degree": 40}, "4,000 candidates"),
    ],
)
def test_bad_options_are_refused_and_change_nothing(options, message):
    x = uniform(30, 3)
    model = SparsePolynomialRegressor().fit(x, x[:, 0])
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(x, x[:, 1])
    assert model.terms_ == [(0,)]
