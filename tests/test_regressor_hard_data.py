"""Weighted, skewed and dependent data: right in every row, or refused. And what they cost."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from polycore import Basis, Jacobi
from polycore.adapters.sklearn import CoefficientWarning, PolynomialRegressor
from polycore.fitting import limits
from polycore.fitting.model import rewriting
from polycore.fitting.model.fitted import Model
from polycore.fitting.solve import exact
from tests import oracle, rational
from tests.strategies import sample

pytestmark = pytest.mark.filterwarnings("error")


def exact_values(x, y, degree, weights=None, at=None):
    terms = oracle.list_terms(x.shape[1], degree, include_bias=True)
    coef, _ = rational.least_squares(x, y, terms, weights)
    return rational.predict(x if at is None else at, terms, coef)


@pytest.fixture
def no_exact_route(monkeypatch):
    monkeypatch.setattr(exact, "solve", lambda *_: pytest.fail("ordinary data took the slow route"))


@pytest.mark.parametrize("n", [13, 100_000])
def test_a_calibration_curve_is_right_at_its_low_end(n, no_exact_route):
    x = np.logspace(0, 6, n)[:, None]
    y = 1 + x[:, 0] + x[:, 0] ** 3
    model = PolynomialRegressor(3).fit(x, y, y**-2)
    assert model.equation() == "y = 1 + x0 + x0^3"
    assert_allclose(model.predict(x), y, rtol=1e-12)
    assert_allclose(model.gradient(x), 1 + 3 * x**2, rtol=1e-12)
    assert_allclose(model.hessian(x)[:, 0], 6 * x, rtol=1e-12)


def test_a_small_constant_stays_in_the_equation_and_rounding_does_not():
    x = np.arange(100_001.0)[:, None]
    assert PolynomialRegressor(3).fit(x, 1 + x[:, 0] ** 3).equation() == "y = 1 + x0^3"
    x = sample((100_000, 1))
    assert PolynomialRegressor(4).fit(x, x[:, 0] ** 3).equation() == "y = x0^3"


def test_targets_that_touch_zero_need_no_more_digits(no_exact_route):
    x = sample((60_000, 3))
    assert PolynomialRegressor(8).fit(x, x[:, 0] ** 8).equation() == "y = x0^8"


@pytest.mark.parametrize("heavy", [1e28, 1e60, 1e300])
def test_heavy_weights_pin_the_ends(heavy):
    x, y = np.arange(11.0)[:, None], [1, 2, 3, 3, 5, 4, 6, 8, 7, 9, 2]
    model = PolynomialRegressor(3).fit(x, y, [heavy, *[1] * 9, heavy])
    assert_allclose(model.predict([[0], [5], [10]]), [1, 6.04920492, 2], rtol=1e-9)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(x), model.predict(x), rtol=0)


def test_narrow_gaussian_weights():
    x, y = np.linspace(0, 10, 30)[:, None], sample(30)
    w = np.exp(-(((x[:, 0] - 5.1) / 0.05) ** 2))
    assert_allclose(PolynomialRegressor(3).fit(x, y, w).predict(x), exact_values(x, y, 3, w), 1e-9)


@pytest.mark.parametrize("n", [40, 3000])
def test_a_fill_value(n):
    x = 1.5 + sample((40, 2)) / 2
    y = 1 + x[:, 0] * x[:, 1] + x[:, 1] ** 2
    x[7, 0] = 9.97e36
    again = np.arange(n) % 40
    model = PolynomialRegressor(2).fit(x[again], y[again])
    assert_allclose(model.predict(x), exact_values(x, y, 2), rtol=1e-9)
    with pytest.warns(CoefficientWarning):
        model.equation()


@pytest.mark.parametrize(
    ("y_unit", "w_unit"), [(1e-150, 1e-200), (1e200, 1e307), (1e-305, 1), (1, 5e-324 * 2**20)]
)
def test_the_scales_of_targets_and_weights_change_nothing(y_unit, w_unit):
    x, y, w = sample((50, 2)), 3 + sample(50, seed=1), np.arange(50) % 4 + 1.0
    model = PolynomialRegressor(2).fit(x, y * y_unit, w * w_unit)
    assert_allclose(model.predict(x) / y_unit, exact_values(x, y, 2, w), rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("options", [{}, {"alpha": 0.1}])
def test_a_total_of_proportions_is_constant(options, dtype):
    x, shares = sample((200, 1)), (2 + sample((200, 7), seed=1)).astype(dtype)
    total = (shares / shares.sum(axis=1, keepdims=True)).sum(axis=1)
    assert np.ptp(total) > 0
    y = x[:, 0] ** 2 + sample(200, seed=2)
    model = PolynomialRegressor(3, **options).fit(np.column_stack([x, total]), y)
    alone = PolynomialRegressor(3, **options).fit(x, y)
    assert_allclose(model.predict([[0.3, 1 - 1e-7]]), alone.predict([[0.3]]), rtol=1e-12)


@pytest.mark.parametrize("n", [300, 30_000])
@pytest.mark.parametrize("sigma", [0.1, 2, 4])
def test_one_float32_amount_in_two_currencies(n, sigma):
    random = np.random.default_rng(0)
    amount = random.lognormal(3, sigma, (n, 1)).astype(np.float32)
    x, y = np.hstack([amount, amount * np.float32(0.9173)]), random.normal(size=n)
    model = PolynomialRegressor(3).fit(x, y)
    assert model.rank_ == 3
    assert_allclose(
        model.predict(x), PolynomialRegressor(3).fit(amount, y).predict(amount), atol=1e-5
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("sigma", [0.3, 3])
@pytest.mark.parametrize(("third", "rank"), [(np.add, 5), (np.multiply, 8)])
def test_a_rounded_sum_or_product_of_other_inputs(third, rank, sigma, dtype):
    pair = np.random.default_rng(0).lognormal(0, sigma, (2000, 2)).astype(dtype)
    x = np.column_stack([pair, third(*pair.T)])
    assert PolynomialRegressor(2).fit(x, sample(2000)).rank_ == rank


def test_levels_that_differ_by_rounding_are_one():
    quarters = np.cos(np.arange(40) * np.pi / 2)[:, None]
    tenths = np.resize([0.1, 0.3, 0.1 + 0.2, 0.7], (40, 1))
    for x in (quarters, tenths):
        assert PolynomialRegressor(3).fit(x, sample(40)).rank_ == 2
    hours = np.arange(240) * np.pi / 12
    x = np.column_stack([np.sin(hours), np.cos(hours)])
    assert PolynomialRegressor(3).fit(x, sample(240)).rank_ == 6


def test_the_lowest_degree_comes_first():
    x = np.repeat([[1.0], [2], [3]], 4, axis=0)
    assert PolynomialRegressor(3).fit(x, 2 * x[:, 0]).equation() == "y = 2 x0"
    dummies = np.array([[0, 0], [1, 0], [0, 1]])
    assert PolynomialRegressor(2).fit(dummies, [1, 3, 4]).equation() == "y = 1 + 2 x0 + 3 x1"
    x = sample((8, 4))
    assert PolynomialRegressor(3).fit(x, 1 + 2 * x[:, 3]).equation() == "y = 1 + 2 x3"
    # Within a degree, equal columns share equally.
    assert PolynomialRegressor(2).fit(x[:, [0, 0]], 2 * x[:, 0]).equation() == "y = x0 + x1"


def test_a_rare_level_among_many_rows_is_fitted(no_exact_route):
    random = np.random.default_rng(0)
    level = np.minimum(random.geometric(0.6, 40_000), 11) - 1
    x = np.column_stack([random.lognormal(0, 2, len(level)), np.eye(11)[level]])
    y = level * x[:, 0] + level**2 + 1
    model = PolynomialRegressor(2).fit(x, y)
    assert model.rank_ == np.minimum(np.bincount(level), 2).sum()
    assert_allclose(model.predict(x), y, rtol=1e-11)


@pytest.mark.parametrize("offset", [1e15, 2.0**53])
def test_large_offsets_give_the_line(offset):
    steps = np.arange(0.0, 2000, 2)
    x = offset + steps[:, None]
    assert_allclose(PolynomialRegressor(2).fit(x, steps).predict(x), steps, atol=1e-12)


def test_an_offset_that_swallows_the_steps_is_refused():
    with pytest.raises(ValueError, match=r"column 0 .* Subtract an offset"):
        PolynomialRegressor(1).fit(1.7e18 + np.arange(1000.0)[:, None], np.arange(1000))


def test_a_fit_out_of_reach_is_refused_with_a_way_out():
    x = sample((20_000, 12))
    x[7, 0] = 9.97e36
    with pytest.raises(ValueError, match=r"more than 32 digits.*fill value.*lower the degree"):
        PolynomialRegressor(3).fit(x, sample(20_000, seed=1))


@pytest.mark.parametrize("family", ["power", "legendre", "chebyshev", "hermite", Jacobi(1, 2)])
@pytest.mark.parametrize("domain", [None, ([-2, 0, 1], [1, 3, 2])])
def test_a_model_of_any_terms(family, domain):
    options = {"terms": [(0, 0, 0), (0, 2, 2), (2,) * 4], "family": family, "domain": domain}
    options["include_bias"] = True
    x, coef = sample((30, 3)), sample((2, 4), seed=1)
    ranges = [np.array([each.min(axis=0), each.max(axis=0)]) for each in (x, sample((9, 2)))]
    model = Model(Basis(3, **options), np.vstack([coef, 0 * coef]), 4, *ranges)
    for model.cancels in (False, True):
        oracle.assert_close(model.predict(x), oracle.expand(x, **options) @ coef.T)
        oracle.assert_close(model.derivatives(x, 1), coef @ oracle.jacobian(x, **options))
        second = np.einsum("kp,npij->nkij", coef, oracle.hessian(x, **options))
        oracle.assert_close(model.derivatives(x, 2), second)
        assert model.derivatives(x[:0], 2).shape == (0, 2, 3, 3)
        for bad in np.where(np.eye(3), np.inf, 1):
            with pytest.raises(ValueError, match="infinity"):
                model.derivatives(bad[None], 2)
    oracle.assert_close(model.raw_basis.evaluate(x, model.raw.coef.T), model.predict(x))


def test_reading_coefficients_rewrites_each_factor_once(monkeypatch):
    seen, apply_rule = [], rewriting.apply_rule
    monkeypatch.setattr(
        rewriting, "apply_rule", lambda *each: seen.append(len(each[0])) or apply_rule(*each)
    )
    x, y = sample((20, 500)), sample(20, seed=1)
    model = PolynomialRegressor(1).fit(x, y)
    assert_allclose(x @ model.coef_ + model.intercept_, y, atol=1e-12)
    assert sum(seen) == 500


def test_the_first_gradient_takes_memory_like_its_answer():
    x = sample((5, 2000))
    model = PolynomialRegressor(3, max_interaction=1, alpha=1).fit(x, sample(5, seed=1))
    pickle.loads(pickle.dumps(model)).gradient(x)  # which builds the kernels
    tracemalloc.start()
    model.gradient(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 6000 * 8 / 10


def test_a_tall_fit_holds_three_squares():
    x, y = sample((4000, 10)), sample(4000, seed=1)
    PolynomialRegressor(4).fit(x, y)
    tracemalloc.start()
    PolynomialRegressor(4).fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 8 * 1001**2


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/host/path", "memory/memory.limit_in_bytes")],
)
def test_a_container_s_memory_limit_counts(line, file, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    for name, text in {"cgroup": line, "memory.max": "max", file: "100000000"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    with pytest.raises(MemoryError, match=r"3,003 terms .* 0\.0 GB are free"):
        PolynomialRegressor(5).fit(sample((4000, 10)), sample(4000))


def test_a_fit_too_large_for_memory_is_refused_before_it_starts():
    x = np.broadcast_to(sample((1, 20)), (2_000_000, 20))
    with pytest.raises(MemoryError, match=r"888,030 terms .* GB .* fewer terms"):
        PolynomialRegressor(7).fit(x, x[:, 0])
