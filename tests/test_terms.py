"""Choosing and counting terms: `q_norm`, and counts too large to list."""

import math
import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

from polycore import Basis
from polycore.adapters.sklearn import PolynomialFeatures, PolynomialRegressor
from tests import oracle
from tests.oracle import assert_close
from tests.strategies import sample


@pytest.mark.parametrize("q_norm", [0.2, 0.5, 0.62, 0.75, 0.9, 0.999])
@pytest.mark.parametrize(
    ("d", "options"),
    [
        (2, {"degree": 18}),  # at a norm of 0.5, a^8 b^2 lies on the bound
        (5, {"degree": 9, "include_bias": False}),
        (6, {"degree": (4, 8), "max_interaction": 3}),
        (7, {"degree": (2, 6), "interaction_only": True}),
    ],
)
def test_q_norm_keeps_the_terms_within_the_norm(d, options, q_norm):
    options = {"include_bias": True, **options, "q_norm": q_norm}
    basis, x = Basis(d, **options), sample((9, d)) * (sample((9, d), seed=1) > -0.5)
    terms = oracle.list_terms(d, **options)
    assert basis.n_terms == len(terms)
    assert basis.powers.tolist() == [[term.count(j) for j in range(d)] for term in terms]
    expected = oracle.expand(x, **options)
    assert_close(basis.expand(x), expected)
    out = PolynomialFeatures(**options).fit_transform(sparse.csr_array(x))
    assert out.has_canonical_format
    assert_close(out.toarray(), expected)


def test_q_norm_costs_what_it_keeps():
    basis = Basis(300, 12, q_norm=0.4)  # pure powers, a b to a^3 b, and a^2 b^2
    assert basis.n_terms == 300 * 12 + math.comb(300, 2) * 6
    assert basis.plan.n_slots == 1 + 300 * 12
    assert (basis.expand(np.ones(300)) == np.ones(basis.n_terms)).all()


def test_q_norm_on_sparse_input_too_wide_to_list():
    d = 10**6
    x = sparse.csr_array(([2.0, 3.0], [0, d - 1], [0, 2]), (1, d))
    out = PolynomialFeatures(4, q_norm=0.5, include_bias=False).fit_transform(x)
    cubes = d + math.comb(d + 1, 2)
    assert out.data.tolist() == [2, 3, 4, 6, 9, 8, 27, 16, 81]
    assert out.indices.tolist() == [
        *(0, d - 1, d, 2 * d - 1, cubes - 1),
        *(cubes, cubes + d - 1, cubes + d, cubes + 2 * d - 1),
    ]


def test_the_regressor_fits_the_terms_of_a_q_norm():
    x, y = sample((80, 3)) + 2, sample(80, seed=1)
    terms = oracle.expand(x, degree=4, q_norm=0.5, include_bias=True)
    model = PolynomialRegressor(4, q_norm=0.5).fit(x, y)
    np.testing.assert_allclose(model.coef_, np.linalg.lstsq(terms, y)[0][1:], rtol=1e-7)


@pytest.mark.parametrize("kind", [PolynomialFeatures, PolynomialRegressor])
def test_estimators_pickled_without_q_norm_can_be_cloned_and_refitted(kind):
    estimator = kind(3)
    del estimator.q_norm
    loaded = pickle.loads(pickle.dumps(estimator))
    assert clone(loaded).get_params() == kind(3).get_params()
    assert loaded.fit(sample((9, 1)), sample(9)).get_feature_names_out()[-1] == "x0^3"


def test_a_q_norm_of_one_is_the_full_basis():
    assert Basis(3, 4, q_norm=1) == Basis(3, 4) != Basis(3, 4, q_norm=np.float32(0.5))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(({"degree": 2, "q_norm": q}, ValueError, "above 0") for q in (0, -1, 1.5, np.nan)),
        *(({"degree": 2, "q_norm": q}, TypeError, "a number") for q in (True, "0.5")),
        ({"terms": [(0,)], "q_norm": 0.5}, ValueError, "give degree"),
    ],
)
def test_a_bad_q_norm_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        Basis(3, **options)


@pytest.mark.parametrize(
    ("degree", "options", "message"),
    [
        (10**6, {}, "more than 1e4000 terms"),
        ((10**6, 10**6), {}, "more than 1e4000 terms"),
        (10**6, {"interaction_only": True}, "more than 1e4000 terms"),
        (10**6, {"max_interaction": 10**5}, "more than 1e4000 terms"),
        (10**6, {"q_norm": 0.9}, "100,000 patterns"),
    ],
)
def test_a_count_that_would_take_long_is_refused(degree, options, message):
    with pytest.raises(ValueError, match=message):
        _ = Basis(10**6, degree, **options).n_terms


def test_counts_are_exact_however_large_the_arguments():
    assert Basis(10**6, (10**6 - 1, 10**6), interaction_only=True).n_terms == 10**6 + 1
    assert Basis(10**9, 10**9, max_interaction=1).n_terms == 10**18
    assert Basis(2, 10**12).n_terms == math.comb(10**12 + 2, 2) - 1
    assert Basis(13_000, 13_000, interaction_only=True).n_terms == 2**13_000 - 1
