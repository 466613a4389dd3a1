"""Jacobi's and Laguerre's polynomials, and the ways to write a domain."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import polycore
from polycore import Basis, Jacobi, Laguerre, Standardizer
from tests import oracle
from tests.oracle import assert_close
from tests.strategies import FAMILIES, bases, sample

PARAMETERS = [-0.9, -0.5, 0, 0.5, 3, 40]  # nearer to -1, SciPy's own error passes 1e-10
DEGREES = np.arange(1, 201)


def assert_near_envelope(actual, expected):
    """Polynomials oscillate, so each degree is held to its largest value."""
    sizes = abs(expected).max(axis=0)
    assert_allclose(actual / sizes, expected / sizes, rtol=0, atol=1e-10)


@pytest.mark.parametrize("alpha", PARAMETERS)
@pytest.mark.parametrize("beta", PARAMETERS)
def test_jacobi_equals_scipys_to_degree_200(alpha, beta):
    t = np.linspace(-1, 1, 41)[:, None]
    terms = Basis(1, 200, family=Jacobi(alpha, beta)).expand(t)
    assert_near_envelope(terms, special.eval_jacobi(DEGREES, alpha, beta, t))


@pytest.mark.parametrize("alpha", PARAMETERS)
@pytest.mark.parametrize("reach", [1, 100])
def test_laguerre_equals_scipys_to_degree_200(alpha, reach):
    t = np.linspace(0, reach, 41)[:, None]
    terms = Basis(1, 200, family=Laguerre(alpha)).expand(t)
    assert_near_envelope(terms, special.eval_genlaguerre(DEGREES, alpha, t))


@given(bases(3, 5, FAMILIES[-2:]), st.sampled_from([1, 21]))
def test_derivatives(case, n):
    d, options = case
    basis, x = Basis(d, **options), sample((n, d))
    g = sample((n, basis.n_terms), seed=1)
    assert_close(basis.vjp(x, g), oracle.vjp(x, g, **options))
    assert_close(basis.hessian(x), oracle.hessian(x, **options))


@pytest.mark.parametrize("family", FAMILIES[-2:])
def test_a_family_is_stored_and_named(family):
    basis = Basis(2, 2, family=family, domain=([0, 1], [5, 10]))
    assert basis == pickle.loads(pickle.dumps(basis)) == Basis.from_text(basis.text)
    assert basis == Basis(**basis.arguments()) == eval(repr(basis), vars(polycore))
    assert basis.names()[2] == f"{type(family).__name__[0]}2(x0)"


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf, "1", None])
def test_bad_parameters_are_refused(bad):
    for make in (lambda: Jacobi(0, bad), lambda: Laguerre(bad)):
        with pytest.raises((ValueError, TypeError), match=r"(alpha|beta) must be"):
            make()


def test_the_domain_of_a_gamma_sample_makes_laguerres_polynomials_uncorrelated():
    x = 7 + np.random.default_rng(0).gamma(2, 30, (200_000, 1))
    family = Laguerre(1)
    terms = Basis(1, 2, family=family, domain=polycore.domain_of(x, family)).expand(x)
    assert abs(np.corrcoef(terms.T)[0, 1]) < 0.05


@pytest.mark.parametrize("outer", [list, tuple])
def test_a_tuple_for_each_of_two_inputs_is_ambiguous(outer):
    with pytest.raises(ValueError, match=r"ambiguous.*\(\[280.0, 100000.0\], \[320.0, 102000.0"):
        Basis(2, 1, domain=outer([(280, 320), (1e5, 1.02e5)]))
    basis = Basis(2, 1, domain=outer([[280, 1e5], [320, 1.02e5]]))
    assert basis.expand([320, 1e5]).tolist() == [1, -1]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_that_cannot_resolve_the_domain_are_refused(dtype):
    x = np.array([[0.5, 2010]], dtype)
    basis = Basis(2, 2, domain=([0, 2000], [1, 2025]))
    for call in (basis.expand, basis.laplacian, Standardizer(basis).update):
        with pytest.raises(ValueError, match="cannot tell apart the values of input 1"):
            call(x)
    assert Basis(2, terms=[(0,)], domain=basis.domain).expand(x).tolist() == [[0]]


@given(bases(4, 4, FAMILIES), bases(4, 4, FAMILIES))
def test_the_fingerprint_follows_the_terms_and_the_family_alone(first, second):
    def identity(d, options):
        return d, options["family"], [sorted(term) for term in oracle.list_terms(d, **options)]

    (d, family, terms), mark = identity(*first), Basis(first[0], **first[1]).plan.fingerprint
    is_same = mark == Basis(second[0], **second[1]).plan.fingerprint
    assert is_same == ((d, family, terms) == identity(*second))
    if terms:
        assert mark == Basis(d, terms=terms, family=family).plan.fingerprint
    if len(terms) > 1:
        assert mark != Basis(d, terms=terms[::-1], family=family).plan.fingerprint
