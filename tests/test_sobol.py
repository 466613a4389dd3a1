"""Sobol indices, against tensor quadrature of the predictions and against exact moments."""

import itertools
import math
import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.exceptions import NotFittedError

from benchmarks import real_tables
from benchmarks.functions import borehole
from polycore import Basis, Jacobi, Laguerre
from polycore.adapters.sklearn import (
    PolynomialRegressor,
    PolynomialRegressorCV,
    SparsePolynomialRegressor,
)
from polycore.fitting.model.fitted import Model
from polycore.fitting.sobol import indices as sobol
from tests import oracle, rational
from tests.processes import ROOT


def on_a_grid(function, rules):
    """The definitions, for one target. A rule is an input's nodes and weights."""
    nodes, weights = zip(*((x, np.divide(w, np.sum(w))) for x, w in rules), strict=True)
    grid, inputs = np.stack(np.meshgrid(*nodes, indexing="ij"), axis=-1), range(len(rules))
    values = function(grid.reshape(-1, len(rules))).reshape(grid.shape[:-1])

    def average(array, kept=()):
        for j in set(inputs) - set(kept):
            array = np.average(np.broadcast_to(array, values.shape), j, weights[j], keepdims=True)
        return array

    def explained(*kept):
        return average((average(values, kept) - average(values)) ** 2).flat[0]

    variance = explained(*inputs)
    first = np.array([explained(j) for j in inputs]) / variance
    total = [1 - explained(*set(inputs) - {j}) / variance for j in inputs]
    pairs = np.array([[explained(i, j) for i in inputs] for j in inputs]) / variance
    second = (pairs - first - first[:, None]) * (1 - np.eye(len(rules)))
    return average(values).flat[0], variance, first, total, second


def assert_same(found, expected, tolerance=1e-11):
    assert abs(found[0] - expected[0]) <= tolerance * (abs(expected[0]) + expected[1] ** 0.5)
    assert_allclose(found[1], expected[1], rtol=tolerance)
    for ours, theirs in zip(found[2:], expected[2:], strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=False)


def moved(rule, loc, scale):
    return loc + scale * rule[0], rule[1]


def between(low, high, n=12):
    return moved(special.roots_legendre(n), low / 2 + high / 2, high / 2 - low / 2)


def model_of(terms, coef, x_range, **options):
    basis = Basis(len(x_range[0]), terms=terms, **options)
    return Model(
        basis, np.array([coef, np.zeros(len(coef))]), 0, np.array(x_range, float), np.ones((2, 1))
    )


def indices_of(model, dists):
    return [part[0] for part in sobol.indices(model, dict(enumerate(dists)), None, np.zeros(1))]


@pytest.fixture(scope="module")
def named():
    x = pd.DataFrame(np.random.default_rng(0).uniform(0, 2, (60, 3)), columns=["a", "b", "c"])
    return PolynomialRegressor(2).fit(x, x.a * x.b + x.c**2 - x.a)


def test_ishigami():
    x = np.random.default_rng(0).uniform(-np.pi, np.pi, (1500, 3))
    a, b, c = x.T
    y = np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)
    terms = [(1,) * e for e in range(1, 17)]
    terms += [(0,) * i + (2,) * j for i in range(12) for j in range(5) if i + j]
    found = (
        PolynomialRegressor(terms=terms).fit(x, y).sobol_indices(stats.uniform(-np.pi, 2 * np.pi))
    )
    assert_allclose([found.mean, found.variance], [3.5, 13.8446], atol=5e-5)
    assert_allclose(found.first_order, [0.3139, 0.4424, 0], atol=5e-5)
    assert_allclose(found.total_order, [0.5576, 0.4424, 0.2437], atol=5e-5)
    assert_allclose(found.second_order, [[0, 0, 0.2437], [0, 0, 0], [0.2437, 0, 0]], atol=5e-5)


RULES = [
    (None, between(-1, 2)),
    (0.7, ([0.7], [1])),
    (stats.uniform(scale=3, loc=-2), between(-2, 1)),
    (stats.norm(1, 0.5), moved(special.roots_hermitenorm(12), 1, 0.5)),
    (stats.gamma(2.5, -1, 0.3), moved(special.roots_genlaguerre(12, 1.5), -1, 0.3)),
    (stats.beta(b=0.5, a=2), moved(special.roots_jacobi(12, -0.5, 1), 0.5, 0.5)),
    (stats.bernoulli(0.3), ([0, 1], [7, 3])),
    (stats.randint(0, 3, loc=-1), ([-1, 0, 1], [1, 1, 1])),
    (stats.rv_discrete(values=([-0.5, 0.25, 2], [0.5, 0, 0.5])), ([-0.5, 2], [1, 1])),
    (stats.Normal(mu=-1, sigma=2), moved(special.roots_hermitenorm(12), -1, 2)),
]
TERM = st.lists(st.integers(0, 3), min_size=1, max_size=8).map(lambda term: tuple(sorted(term)))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(TERM, min_size=1, max_size=8, unique=True),
    st.sampled_from(["power", "legendre", "chebyshev", "hermite", Jacobi(2, -0.5), Laguerre(1)]),
    st.sampled_from([None, (-1.5, 2.5)]),
    st.lists(st.sampled_from(RULES), min_size=3, max_size=3),
)
def test_any_terms_family_and_distributions(terms, family, domain, chosen):
    terms = list(dict.fromkeys([(0,), *terms]))
    coef, options = (
        np.random.default_rng(0).normal(size=len(terms)),
        {"family": family, "domain": domain},
    )
    dists, rules = zip(RULES[0], *chosen, strict=True)
    expected = on_a_grid(lambda x: oracle.expand(x, terms=terms, **options) @ coef, rules)
    assert_same(indices_of(model_of(terms, coef, [[-1] * 4, [2] * 4], **options), dists), expected)


@pytest.mark.parametrize(
    "options", [{}, {"alpha": 3}, {"fit_intercept": False}, {"degree": (2, 3)}, {"q_norm": 0.7}]
)
def test_several_targets(options):
    rng = np.random.default_rng(1)
    x, y = rng.uniform(1, 3, (200, 3)), rng.normal(size=(200, 2)) * [1, 1e-9]
    model = PolynomialRegressor(**{"degree": 3} | options).fit(x, y)
    found, rules = model.sobol_indices(), list(map(between, x.min(axis=0), x.max(axis=0)))
    for target in range(2):
        expected = on_a_grid(lambda x, at=target: model.predict(x)[:, at], rules)
        assert_same([part[target] for part in found], expected)


@pytest.mark.parametrize("family", ["legendre", "hermite", "power"])
def test_chosen_terms_among_many_inputs(family):
    x = np.random.default_rng(5).uniform(1, 3, (300, 20))
    model = SparsePolynomialRegressor(2, family=family).fit(x, x[:, 3] * x[:, 17] + x[:, 3] ** 2)
    found, used = model.sobol_indices(stats.uniform(1, 2)), [3, 17]
    expected = on_a_grid(lambda x: x[:, 0] * x[:, 1] + x[:, 0] ** 2, [between(1, 3)] * 2)
    shares = found.first_order[used], found.total_order[used], found.second_order[used][:, used]
    assert_same((found.mean, found.variance, *shares), expected)


@pytest.mark.parametrize(
    ("family", "rule"),
    [
        ("legendre", special.roots_legendre(5)),
        ("hermite", special.roots_hermitenorm(5)),
        (Jacobi(2, 0.5), special.roots_jacobi(5, 2, 0.5)),
        (Laguerre(1), special.roots_genlaguerre(5, 1)),
    ],
    ids=str,
)
def test_a_surrogates_inputs_follow_its_family_on_its_domain(family, rule):
    def function(x):
        return x[:, 0] + x[:, 1] ** 2

    rule = moved(rule, 3, 2)
    x = np.array(list(itertools.product(rule[0], repeat=2)))
    model = SparsePolynomialRegressor(family=family, domain=(1, 5)).fit(x, function(x))
    assert_same(model.sobol_indices(), on_a_grid(function, [rule] * 2), 1e-9)


def test_three_gauss_points_stand_for_the_whole_domain():
    x = np.array(list(itertools.product(special.roots_legendre(3)[0], repeat=2)))
    model = SparsePolynomialRegressor(domain=(-1, 1)).fit(x, x[:, 0] + x[:, 1] ** 2)
    assert model.sobol_indices().variance == pytest.approx(1 / 3 + 4 / 45)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_hermite_on_a_normal_sample(noise):
    a, b, errors = np.random.default_rng(0).standard_normal((3, 2000))
    model = SparsePolynomialRegressor(family="hermite").fit(np.c_[a, b], a + b**2 + noise * errors)
    assert model.sobol_indices().variance == pytest.approx(3, rel=0.1)


BOREHOLE = [
    stats.norm(0.1, 0.0161812),
    stats.lognorm(1.0056, scale=np.exp(7.71)),
    *(
        stats.uniform(low, high - low)
        for low, high in [
            (63_070, 115_600), (990, 1110), (63.1, 116), (700, 820), (1120, 1680), (9855, 12_045)
        ]
    ),
]  # fmt: skip


@pytest.fixture(scope="module")
def borehole_truth():
    """The total indices, by sampling the function itself."""
    return stats.sobol_indices(
        func=lambda x: borehole(*x), n=2**13, dists=BOREHOLE, rng=0
    ).total_order


def borehole_runs(seed):
    quantiles = np.random.default_rng(seed).random((200, 8))
    x = np.column_stack([dist.ppf(u) for dist, u in zip(BOREHOLE, quantiles.T, strict=True)])
    return quantiles, x, borehole(*x.T)


@pytest.mark.parametrize("model", [SparsePolynomialRegressor(), PolynomialRegressor(3)], ids=repr)
def test_the_borehole_is_right_or_refused(model, borehole_truth):
    refusals = []
    for seed in range(6):
        try:
            found = model.fit(*borehole_runs(seed)[1:]).sobol_indices(BOREHOLE)
        except ValueError as error:
            refusals.append(str(error))
        else:
            assert_allclose(found.total_order, borehole_truth, atol=0.05)
    assert refusals
    assert all("quantiles" in message for message in refusals)


def test_the_borehole_on_its_quantiles(borehole_truth):
    for seed in range(6):
        quantiles, _, y = borehole_runs(seed)
        found = SparsePolynomialRegressor(domain=(0, 1)).fit(quantiles, y).sobol_indices()
        assert_allclose(found.total_order, borehole_truth, atol=0.02)


def test_a_chosen_degree_is_refused_in_a_long_tail():
    dists = [stats.lognorm(0.8, scale=4), stats.uniform()]
    x = np.column_stack([dist.rvs(200, random_state=seed) for seed, dist in enumerate(dists)])
    model = PolynomialRegressorCV().fit(x, x[:, 0] / (2 + x[:, 0]) + x[:, 1])
    with pytest.raises(ValueError, match="x0 far beyond its training range"):
        model.sobol_indices(dists)


@pytest.mark.parametrize("options", [{}, {"alpha": 0.01}])
def test_the_empty_corners_of_a_real_table_are_refused(options):
    boston = real_tables.table("Ecdat/Hedonic")
    model = PolynomialRegressor(2, **options).fit(
        boston.drop(columns=["mv", "townid"]), np.exp(boston.mv)
    )
    with pytest.raises(ValueError, match="far beyond the training targets"):
        model.sobol_indices()


def test_only_an_exact_fit_is_trusted_far_from_its_sample():
    x, errors = np.split(np.random.default_rng(0).uniform(1, 2, (60, 3)), [2], axis=1)
    y, dists = x[:, :1] ** 2 + x[:, 1:], [stats.lognorm(1), 1.5]
    assert_allclose(
        PolynomialRegressor(2).fit(x, y).sobol_indices(dists).variance, np.e**8 - np.e**4
    )
    with pytest.raises(ValueError, match=r"target 1.*x0 far beyond"):
        PolynomialRegressor(2).fit(x, np.hstack([y, y + errors / 10])).sobol_indices(dists)
    with pytest.raises(ValueError, match="far beyond"):  # it has as many terms as rows
        PolynomialRegressor(2).fit(x[:6], (y + errors)[:6]).sobol_indices(dists)


def test_a_high_degree_in_years():
    rng = np.random.default_rng(2)
    x = np.column_stack([rng.uniform(1990, 2020, 2000), rng.uniform(-1, 1, 2000)])
    model = PolynomialRegressor(20).fit(x, np.sin(x[:, 0] / 2 + x[:, 1]))
    rules = [
        moved(special.roots_jacobi(22, 3, 1), 2005, 10),
        between(x[:, 1].min(), x[:, 1].max(), 22),
    ]
    assert_same(
        model.sobol_indices([stats.beta(2, 4, 1995, 20), None]), on_a_grid(model.predict, rules)
    )


@pytest.mark.parametrize("outlier", [1e5, 1e30])
def test_the_bulk_of_skewed_data(outlier):
    x = np.random.default_rng(3).lognormal(size=(80, 2))
    x[0, 0] = outlier
    y = np.sqrt(x[:, 0]) * x[:, 1]
    terms = oracle.list_terms(2, degree=4, include_bias=True)
    coef, _ = rational.least_squares(x, y, terms)
    expected = on_a_grid(lambda x: rational.predict(x, terms, coef), [between(0.5, 2, 5)] * 2)
    assert_same(
        PolynomialRegressor(4).fit(x, y).sobol_indices(stats.uniform(0.5, 1.5)), expected, 1e-9
    )


def test_a_narrow_distribution_at_a_large_offset():
    x = np.random.default_rng(4).uniform(0, 1, (30, 2)) + np.array([1.7e9, 0])
    model = PolynomialRegressor(2).fit(x, (x[:, 0] - 1.7e9) ** 2 + x[:, 1])
    found = model.sobol_indices([stats.expon(1.7e9, 1e-3), 0])
    assert_allclose([found.mean, found.variance], [2e-6, 20e-12], rtol=1e-9)


def rising(a, n):
    return math.prod(Fraction(a) + i for i in range(n))


def touchard(mean, n):
    return sum(int(special.stirling2(n, i, exact=True)) * Fraction(mean) ** i for i in range(n + 1))


def sum_of_powers(count, n):
    """Of the integers below `count`."""
    terms = (
        int(special.stirling2(n, i, exact=True)) * math.factorial(i) * math.comb(count, i + 1)
        for i in range(n + 1)
    )
    return Fraction(sum(terms))


def student(nu, n):
    return (n % 2 == 0) * math.prod(
        Fraction(nu) * (2 * i + 1) / (Fraction(nu) - 2 * i - 2) for i in range(n // 2)
    )


def steps(heights, edges, n):
    parts = zip(heights, itertools.pairwise(map(Fraction, edges)), strict=True)
    return (
        sum(h * (b ** (n + 1) - a ** (n + 1)) / (b - a) for h, (a, b) in parts)
        / (n + 1)
        / sum(heights)
    )


HISTOGRAM = [3, 0, 5, 1], [0, 0.3, 1.1, 1.7, 4]
MANY_BINS = np.random.default_rng(0).integers(0, 9, 1000).tolist(), 1.7e9 + np.arange(1001)


MOMENTS = {
    "a histogram": (
        stats.rv_histogram(HISTOGRAM, density=False),
        6,
        lambda n: steps(*HISTOGRAM, n),
    ),
    "many bins of times": (stats.rv_histogram(MANY_BINS), 2, lambda n: steps(*MANY_BINS, n)),
    "truncated": (stats.truncate(stats.Uniform(a=0, b=2), 0, 1), 5, lambda n: Fraction(1, n + 1)),
    "gamma": (stats.gamma(3), 25, lambda n: rising(3, n)),
    "a pole at 0": (stats.gamma(0.01), 6, lambda n: rising(0.01, n)),
    "two poles": (
        stats.beta(0.1, 0.2),
        20,
        lambda n: rising(0.1, n) / rising(Fraction(0.1) + Fraction(0.2), n),
    ),
    "a narrow peak": (stats.beta(3000, 2000), 8, lambda n: rising(3000, n) / rising(5000, n)),
    "a kink": (
        stats.triang(0.3),
        10,
        lambda n: 2 * (1 - Fraction(0.3) ** (n + 1)) / (1 - Fraction(0.3)) / (n + 1) / (n + 2),
    ),
    "lognormal": (stats.lognorm(math.sqrt(math.log(4))), 10, lambda n: Fraction(2) ** (n * n)),
    "Student": (stats.t(6.5), 3, lambda n: student(6.5, n)),
    "Pareto": (stats.pareto(4.5), 2, lambda n: Fraction(9, 9 - 2 * n)),
    "Poisson": (stats.poisson(3), 15, lambda n: touchard(3, n)),
    "a rare event": (stats.poisson(1e-9), 4, lambda n: touchard(1e-9, n)),
    "a wide Poisson": (stats.poisson(20_000), 4, lambda n: touchard(20_000, n)),
    "a billion integers": (stats.randint(0, 10**9), 5, lambda n: sum_of_powers(10**9, n) / 10**9),
    "as many values as terms": (stats.randint(0, 31), 30, lambda n: sum_of_powers(31, n) / 31),
    "Zipf": (stats.zipf(6), 2, lambda n: Fraction(special.zeta(6 - n) / special.zeta(6))),
}
# Quadrature over the quantiles is exact only for smooth ones, and a sum over integers must end.
ROUGH = {"a histogram": 1e-3, "many bins of times": 1e-3, "Zipf": 1e-3, "a kink": 1e-7}
ROUGH["a billion integers"] = 1e-7


@pytest.mark.parametrize("name", MOMENTS)
def test_against_exact_moments(name):
    """A Chebyshev polynomial over the bulk: in powers, its terms cancel by many digits."""
    dist, degree, moment = MOMENTS[name]
    center, half = (
        Fraction(round(moment(1) * 64), 64),
        Fraction(2) ** math.ceil(math.log2(2 * float(moment(2) - moment(1) ** 2) ** 0.5)),
    )
    t = np.array([-center / half, 1 / half])
    last, powers = np.array([Fraction(1)]), t
    for _ in range(degree - 1):
        last, powers = powers, 2 * np.convolve(t, powers) - np.append(last, [0, 0])
    moments = np.array([Fraction(moment(n)) for n in range(2 * degree + 1)])
    mean = powers @ moments[: degree + 1]
    variance = np.convolve(powers, powers) @ moments - mean**2
    ends = [[float(center - half)], [float(center + half)]]
    model = model_of([(0,) * degree], [1], ends, family="chebyshev", domain=ends)
    expected = float(mean), float(variance), [1], [1], [[0]]
    assert_same(indices_of(model, [dist]), expected, ROUGH.get(name, 1e-10))


@pytest.mark.parametrize(
    "dist",
    [
        stats.cauchy(),
        stats.t(4),
        stats.t(3.9, 2000, 5),
        stats.pareto(4),
        stats.invgamma(3),
        stats.fisk(3.5),
        stats.f(5, 8),
        stats.levy_l(),
        stats.zipf(5),
        stats.crystalball(9, 3),  # its heavy tail has a probability of 1e-18
    ],
    ids=lambda dist: f"{dist.dist.name}{dist.args}",
)
def test_too_few_moments(named, dist):
    with pytest.raises(ValueError, match=r"degree 2 in 'c'.*moment of order 4"):
        named.sobol_indices({"c": dist})


@pytest.mark.parametrize("dist", [stats.invgauss(0.5), stats.exponnorm(1.5), stats.rice(1)])
def test_distributions_whose_far_quantiles_scipy_gets_wrong(named, dist):
    moments = [dist.expect(lambda c, n=n: c**n) for n in (2, 4)]
    found = named.sobol_indices([0, 0, dist])
    assert_allclose([found.mean, found.variance], [moments[0], moments[1] - moments[0] ** 2], 1e-6)


def test_only_the_terms_that_are_there_need_moments():
    model = model_of([(0,), (1,) * 4, (0, 0), (2,)], [1, 1, 0, 0], [[0] * 4, [1] * 4])
    found = indices_of(model, [stats.t(3), stats.norm(), stats.cauchy(), stats.cauchy()])
    shares = [3 / 99, 96 / 99, 0, 0]
    assert_same(found, (3, 99, shares, shares, np.zeros((4, 4))))


def test_long_terms_among_short_ones():
    terms = [tuple(range(10)), (0, 0, *range(2, 11)), (0,), (1, 2), (10, 10), (3, 4, 5)]
    coef = np.array([1, -2, 3, 1, 0.5, 2])
    rules = [between(0, 2, 3 if j in (0, 10) else 2) for j in range(11)]
    expected = on_a_grid(lambda x: oracle.expand(x, terms=terms) @ coef, rules)
    assert_same(indices_of(model_of(terms, coef, [[0] * 11, [2] * 11]), []), expected)


def test_a_product_of_sixty_inputs_out_of_a_thousand():
    found = indices_of(model_of([tuple(range(60))], [1], [[0] * 1000, [2] * 1000]), [])
    variance, is_used = (4 / 3) ** 60 - 1, np.arange(1000) < 60
    first, total = is_used / 3 / variance, is_used * (4 / 3) ** 59 / 3 / variance
    second = np.outer(is_used, is_used) * (1 - np.eye(1000)) / 9 / variance
    for ours, expected in zip(found, (1, variance, first, total, second), strict=True):
        assert_allclose(ours, expected, rtol=1e-12)


def test_constant_and_two_valued_inputs():
    x = np.array([[a, flag, 7] for a in range(5) for flag in (0, 1)])
    model = PolynomialRegressor(3).fit(x, x[:, 0] ** 2 * (1 + x[:, 1]))
    for dist, rule in (None, between(0, 1)), (stats.bernoulli(0.2), ([0, 1], [4, 1])):
        found = model.sobol_indices({1: dist})
        assert_same(found, on_a_grid(model.predict, [between(0, 4), rule, ([7], [1])]))
        assert found.total_order[2] == 0


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_a_variance_beyond_float64_keeps_its_shares(unit):
    x = np.array(list(itertools.product([-1, 0, 1], repeat=2)))
    found = PolynomialRegressor(2).fit(x, unit * x[:, 0] * (1 + x[:, 1])).sobol_indices()
    assert_allclose(found.total_order, [1, 0.25])


@pytest.mark.parametrize(
    ("degree", "y", "dists", "mean"),
    [
        (2, [0, 0, 0, 0], None, 0),
        (3, [0.3, 0.1 + 0.2, 0.3, 0.3], None, 0.3),
        (1, [1, -1, -1, 1], None, 0),
        (0, [1, 2, 3, 4], None, 2.5),
        (2, [9, 1, 1, 9], 2, 4),
        (2, [9, 1, 1, 9], stats.rv_discrete(values=([-2, 2], [0.3, 0.7])), 4),
    ],
)
def test_a_constant_model_has_no_indices(degree, y, dists, mean):
    model = PolynomialRegressor(degree).fit([[-3], [-1], [1], [3]], y)
    with pytest.warns(RuntimeWarning, match="constant.*undefined") as caught:
        found = model.sobol_indices(dists)
    assert caught[0].filename == __file__
    assert_allclose([found.mean, found.variance], [mean, 0], atol=1e-15)
    assert np.isnan(found.first_order + found.total_order + found.second_order).all()


def test_one_constant_target_leaves_the_others():
    model = PolynomialRegressor(1).fit([[0], [1], [2]], [[0, 5], [1, 5], [2, 5]])
    with pytest.warns(RuntimeWarning, match=r"targets \[1\]"):
        assert_array_equal(model.sobol_indices().first_order, [[1], [np.nan]])


def test_the_ways_to_give_distributions(named):
    normal, wide = stats.norm(1, 0.2), stats.expon()
    expected = named.sobol_indices([normal, None, wide])
    for dists in (
        {"c": wide, "a": normal},
        {np.int64(0): normal, "b": None, 2: wide},
        pd.Series({"c": wide, "a": normal}),
        np.array([normal, None, wide]),
        iter([normal, None, stats.expon]),
    ):
        assert_same(named.sobol_indices(dists), expected, 0)
    assert_same(named.sobol_indices(wide), named.sobol_indices([stats.expon() for _ in "abc"]), 0)


@pytest.mark.parametrize(
    ("dists", "message"),
    [
        ([stats.norm()] * 2, "2 entries, but X had 3"),
        ({"z": stats.norm()}, "unknown column 'z'"),
        ({3: stats.norm()}, "column 3"),
        ({-1: stats.norm()}, "a column of dists"),
        ({0: 1, "a": 2}, "twice"),
        ({1, 2, 3}, "no order"),
        ("normal", "'normal' for 'a'; expected a frozen"),
        ([(0, 1)] * 3, "expected a frozen"),
        (stats.multivariate_normal([0, 0, 0]), "of one variable"),
        (stats.Normal, "expected a frozen"),
        (stats.beta, r"write beta\(a, b\)"),
        (stats.norm([0, 1, 2]), "arrays for parameters"),
        ({"b": stats.norm(0, -1)}, "'b' has invalid parameters"),
        (stats.norm(np.nan), "invalid parameters"),
        (stats.norm(0, np.inf), "invalid parameters"),
        (stats.poisson(-1), "invalid parameters"),
        (np.nan, "finite number"),
    ],
)
def test_bad_distributions(named, dists, message):
    with pytest.raises(ValueError, match=message):
        named.sobol_indices(dists)


def test_before_fit():
    with pytest.raises(NotFittedError):
        PolynomialRegressor().sobol_indices()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_model_stored_in_format_1():
    model = pickle.loads((ROOT / "tests/stored/1/objects.pickle").read_bytes())["regressor"]
    expected = on_a_grid(
        lambda x: 1 + 2 * x[:, 0] + 3 * x[:, 0] * x[:, 1] + x[:, 1] ** 2,
        [between(0, 4), between(1, 5)],
    )
    assert_same(model.sobol_indices(), expected)


@pytest.mark.parametrize(
    "time",
    [np.timedelta64(2 * 86_400 * 10**9, "ns"), pd.Timedelta(hours=48), pd.Timestamp("1970-01-03")],
)
def test_an_input_fixed_at_a_time(time):
    x = np.array(list(itertools.product([-1, 1], [0, 5])))
    model = PolynomialRegressor(1).fit(x, x[:, 0] + 3 * x[:, 1])
    assert model.sobol_indices({1: time}).mean == pytest.approx(6)
