"""`SparsePolynomialRegressor` for equations: exactly the true terms, in any units and any noise."""

import tracemalloc
from functools import cache

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from benchmarks.functions import SYSTEMS, chosen_terms
from benchmarks.trajectories import FLOWS, observe
from polycore.adapters import dask
from polycore.adapters.sklearn import SparsePolynomialRegressor
from tests import oracle

LORENZ = SYSTEMS["Lorenz"]


def find(x, y, degree=None, sample_weight=None, **options):
    return SparsePolynomialRegressor(degree, family="power", **options).fit(x, y, sample_weight)


@cache
def exact(name, n):
    return SYSTEMS[name].sample(n, seed=0, noise=0)


def noisy(values, share, seed=0):
    random = np.random.default_rng(seed)
    return values + share * values.std(axis=0) * random.standard_normal(values.shape)


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.parametrize("units", [(1e-3, 1e-3), (1e3, 1e3), (1e-3, 1e3)])
def test_chaotic_systems_in_any_units(name, units):
    system, (x, y) = SYSTEMS[name], exact(name, 3000)
    scales = np.geomspace(*units, x.shape[1])
    model = find(x * scales, noisy(y, 0.01) * scales, system.degree)
    assert chosen_terms(model) == system.terms


@pytest.mark.parametrize("name", ["Lorenz", "Van der Pol", "Rössler", "Brusselator"])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_velocities_from_differences_give_the_true_terms_in_any_units(name, noise):
    x, y = observe(name, noise)
    units = np.geomspace(1e-3, 1e3, x.shape[1])
    assert chosen_terms(find(x * units, y * units / 60)) == FLOWS[name].terms


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_exact_data_keep_their_small_terms_unless_a_tolerance_is_given(dtype):
    x = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    x, y = x.astype(dtype), (x[:, 0] + 1e-4 * x[:, 0] * x[:, 1]).astype(dtype)
    assert find(x, y).terms_ == [(0,), (0, 1)]
    assert find(x, y, tolerance=1e-3).terms_ == [(0,)]


def test_the_tolerance_is_a_share_of_the_targets_deviation():
    x = np.random.default_rng(0).standard_normal((2000, 4))
    y = 500 + noisy(x @ [1, 0.05, 0.004, 0.0003], 1e-5)
    for tolerance, count in (0.1, 1), (None, 2), (0.002, 3), (0, 4):
        assert find(x, y, 2, tolerance=tolerance).terms_ == [(j,) for j in range(count)]


def test_a_small_designed_experiment_gives_its_quadratic():
    # The yield of a chemical process, from Montgomery's "Design and Analysis of Experiments".
    time = [80, 80, 90, 90, 85, 85, 85, 85, 85, 92.07, 77.93, 85, 85]
    kelvin = 275 + np.array([170, 180, 170, 180, 175, 175, 175, 175, 175, 175, 175, 182.07, 167.93])
    y = [76.5, 77, 78, 79.5, 79.9, 80.3, 80, 79.7, 79.8, 78.4, 75.6, 78.5, 77]
    x = np.column_stack([time, kelvin])
    design = oracle.expand(x - [85, 450], degree=2, include_bias=True)
    for degree in 2, None:
        assert_allclose(find(x, y, degree).predict(x), design @ np.linalg.lstsq(design, y)[0])


@pytest.mark.parametrize(("d", "low", "n"), [(7, 0, 1000), (12, 0, 1000), (32, -1, 2000)])
def test_a_dense_equation_keeps_all_its_terms(d, low, n):
    random = np.random.default_rng(0)
    x = random.uniform(low, 1, (n, d))
    y = x.sum(axis=1) ** 2 + 0.01 * random.standard_normal(n)
    assert chosen_terms(find(x, y)) == [set(oracle.list_terms(d, (2, 2)))]


def test_many_weak_terms_are_not_lost():
    random = np.random.default_rng(0)
    x = random.standard_normal((200, 30))
    y = x.sum(axis=1) + 5 * random.standard_normal(200)
    line = np.column_stack([np.ones(200), x])
    assert find(x, y).score(x, y) > 0.8 * (1 - np.linalg.lstsq(line, y)[1][0] / 200 / y.var())


def test_the_lorenz_equations_as_text_with_no_settings():
    assert find(*exact("Lorenz", 3000)).equation().splitlines() == [
        "y0 = -10 x0 + 10 x1",
        "y1 = 28 x0 - x1 - x0 x2",
        "y2 = -2.66667 x2 + x0 x1",
    ]


@pytest.mark.parametrize("kind", ["in proportion", "outliers", "float32", "states", "repeated"])
def test_other_kinds_of_noise_add_no_terms(kind):
    (x, y), random = exact("Lorenz", 10_000), np.random.default_rng(1)
    x, y = {
        "in proportion": (x, y + 2e-4 * y * x[:, :1] ** 2 * random.standard_normal(y.shape)),
        "outliers": (x, y + 0.2 * random.standard_t(2, y.shape)),
        "float32": (x.astype(np.float32), y.astype(np.float32)),
        "states": (noisy(x, 0.01), y),
        "repeated": (np.tile(x[::5], (20, 1)), np.tile(noisy(y[::5], 0.01), (20, 1))),
    }[kind]
    assert chosen_terms(find(x, y, 5)) == LORENZ.terms


@pytest.mark.parametrize("n", [8, 40, 2000])
def test_pure_noise_has_no_terms(n):
    random = np.random.default_rng(n)
    model = find(random.uniform(0, 1, (n, 3)), random.standard_normal((n, 30)), 4)
    assert not any(chosen_terms(model))


@settings(max_examples=40)
@given(
    st.sets(st.sampled_from(oracle.list_terms(3, 4, include_bias=True)), min_size=1, max_size=6),
    st.sampled_from([0, 1e-9, 1e-4]),
    st.sampled_from([-1, 0, 1]),
)
def test_any_sparse_polynomial_with_its_least_squares_coefficients(terms, share, low):
    random = np.random.default_rng(len(terms))
    x = random.uniform(low, 3, (400, 3))
    values = oracle.expand(x, terms=sorted(terms))
    y = values @ random.choice([-2, -1, 0.5, 3], len(terms)) + share * random.standard_normal(400)
    model = find(x, y, 4)
    assert chosen_terms(model) == [terms]
    oracle.assert_close(model.predict(x), values @ np.linalg.lstsq(values, y)[0])


def test_enough_rows_find_a_term_far_below_the_noise():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (200_000, 1))
    y = x[:, 0] - 0.05 * x[:, 0] ** 3 + 0.3 * random.standard_normal(len(x))
    assert find(x, y, 3).terms_ == [(0,), (0, 0, 0)]


@pytest.mark.parametrize("share", [0, 1e-7, 1e-3, 0.1])
@pytest.mark.parametrize("weight", [1e-300, 1, 1e307])
def test_many_rows_give_the_least_squares_coefficients_at_any_noise(share, weight):
    x = np.random.default_rng(0).uniform(-1, 3, (6000, 3))
    values = oracle.expand(x, terms=[(1,), (0, 2)])
    y = noisy(values @ [2, -1], share)
    model = find(x, y, 2, sample_weight=weight)
    assert chosen_terms(model) == [{(1,), (0, 2)}]
    assert_allclose(model.coef_, np.linalg.lstsq(values, y)[0], rtol=1e-12)


def test_inputs_far_from_zero_or_over_many_decades():
    years = np.arange(2000.0, 2030)[:, None]
    assert find(years, (years[:, 0] - 2010) ** 2).equation() == "y = 4040100 - 4020 x0 + x0^2"
    x = np.logspace(0, 6, 13)[:, None]
    y = 1 + x[:, 0] + x[:, 0] ** 3
    model = find(x, y, 4, sample_weight=y**-2)
    assert chosen_terms(model) == [{(), (0,), (0, 0, 0)}]
    assert_allclose(model.predict(x), y, rtol=1e-10)
    assert model.equation() == "y = 1 + x0 + x0^3"


@pytest.mark.parametrize("case", ["timestamps", "a fill value", "two heavy rows", "underflow"])
def test_an_equation_that_float64_cannot_see_is_refused(case):
    t, x = np.arange(600.0), np.random.default_rng(0).uniform(1, 2, (600, 2))
    filled = np.vstack([[9.97e36, 1], x[1:]])
    x, y, w, message = {
        "timestamps": (1.7e9 + t[:, None], (t - 100) ** 2, None, "column 0 .* Subtract an offset"),
        "a fill value": (filled, 1 + filled.prod(axis=1), None, "fill value"),
        "two heavy rows": (t[:, None], 2 + t**2, np.where(t % 599, 1, 1e40), "weights"),
        "underflow": (x * 1e200, x.prod(axis=1), None, "rescale"),
    }[case]
    with pytest.raises(ValueError, match=message):
        find(x, y, sample_weight=w)


def test_an_offset_that_hides_no_needed_power_is_not_refused():
    t = np.arange(600.0)
    y = np.column_stack([3 * t, noisy(3 * t, 0.01), np.ones(600)])
    assert chosen_terms(find(1.7e9 + t[:, None], y)) == [{(), (0,)}, {(), (0,)}, {()}]


def test_dummies():
    assert find([[0, 0], [1, 0], [0, 1]] * 5, [1, 3, 4] * 5).equation() == "y = 1 + 2 x0 + 3 x1"


def test_of_terms_that_the_data_cannot_tell_apart_the_lowest_is_chosen():
    random = np.random.default_rng(0)
    flag, angle = random.integers(0, 2, 300), random.uniform(0, 6, 300)
    x = np.column_stack([flag, np.zeros(300), np.full(300, 5), np.cos(angle), np.sin(angle)])
    y = np.column_stack([1 + 2 * flag, flag * x[:, 4] ** 2])
    assert chosen_terms(find(x, noisy(y, 0.01), 4)) == [{(), (0,)}, {(0, 4, 4)}]


def test_fewer_rows_than_candidates():
    x = np.random.default_rng(0).standard_normal((60, 10))
    y = x[:, 0] * x[:, 3] - 2 * x[:, 7] + x[:, 2] ** 2 * x[:, 9]
    assert find(x, noisy(y, 0.01), 3).terms_ == [(7,), (0, 3), (2, 2, 9)]


def test_the_error_is_that_of_leaving_each_row_out():
    random = np.random.default_rng(0)
    x, w = random.uniform(1, 2, (50, 2)), random.uniform(1, 3, 50) * 1e6
    y = noisy(x[:, 0] ** 2 - x[:, 1], 0.01)
    model = find(x, y, 2, sample_weight=w)
    assert chosen_terms(model) == [{(1,), (0, 0)}]
    design, errors = oracle.expand(x, terms=model.terms_) * np.sqrt(w)[:, None], []
    for row, target in enumerate(targets := y * np.sqrt(w)):
        coef = np.linalg.lstsq(np.delete(design, row, 0), np.delete(targets, row))[0]
        errors.append((target - design[row] @ coef) ** 2)
    assert model.loo_error_ == pytest.approx(sum(errors) / w.sum(), rel=1e-9)


def test_rows_are_streamed_on_dask_too():
    x, y = LORENZ.sample(200_000, seed=0)
    model = find(x[:50], y[:50], 5)  # compiling allocates too
    tracemalloc.start()
    model.fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(x) * 56 * 8 / 10
    lazy = da.from_array(x, (70_000, -1)), da.from_array(y, (45_000, -1))
    other = dask.fit(SparsePolynomialRegressor(5, family="power"), *lazy)
    assert chosen_terms(other) == chosen_terms(model) == LORENZ.terms
    assert_allclose(other.coef_, model.coef_, rtol=1e-10)
    assert_allclose(other.loo_error_, model.loo_error_, rtol=1e-10)
