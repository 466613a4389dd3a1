"""A naive reference that shares nothing with the product: itertools and one term at a time."""

import itertools
from collections import Counter

import numpy as np
from numpy import polynomial
from scipy import special

SERIES = {
    "power": polynomial.Polynomial,
    "legendre": polynomial.Legendre,
    "chebyshev": polynomial.Chebyshev,
    "hermite": polynomial.HermiteE,
}


def list_terms(
    d,
    degree=None,
    include_bias=False,
    interaction_only=False,
    max_interaction=None,
    q_norm=None,
    terms=None,
    **_,
):
    """Every term as a tuple of columns."""
    if terms is None:
        lowest, highest = (1, degree) if np.ndim(degree) == 0 else degree
        choose = (
            itertools.combinations if interaction_only else itertools.combinations_with_replacement
        )
        terms = [
            term
            for size in range(max(lowest, 1), highest + 1)
            for term in choose(range(d), size)
            if len(set(term)) <= (max_interaction or d)
            and (q_norm is None or _norm(term, q_norm) <= highest + 1e-9)
        ]
    return [()] * include_bias + [tuple(term) for term in terms]


def _norm(term, q):
    return sum(exponent**q for exponent in Counter(term).values()) ** (1 / q)


def _factor(family, n, order, low, high, x):
    """The polynomial of degree n, differentiated `order` times."""
    if isinstance(family, str):
        return SERIES[family].basis(n, domain=[low, high]).deriv(order)(x)
    if order > n:
        return np.zeros_like(x)
    t, chain = (2 * x - low - high) / (high - low), (2 / (high - low)) ** order
    if not hasattr(family, "beta"):
        return (-1) ** order * chain * special.eval_genlaguerre(n - order, family.alpha + order, t)
    a, b = family.alpha, family.beta
    scale = special.poch(n + a + b + 1, order) / 2**order
    return scale * chain * special.eval_jacobi(n - order, a + order, b + order, t)


def derivative(x, by, family="power", domain=None, **options):
    """The terms of x, differentiated once by each input in `by`."""
    x = np.asarray(x, np.float64)
    d = x.shape[-1]
    low, high = (np.broadcast_to(end, d) for end in ((-1, 1) if domain is None else domain))
    terms = list_terms(d, **options)
    factors = {}
    out = np.ones((*x.shape[:-1], len(terms)))
    for column, term in enumerate(terms):
        exponents = Counter(term)
        for j in set(term) | set(by):
            if (j, exponents[j]) not in factors:
                factors[j, exponents[j]] = _factor(
                    family, exponents[j], by.count(j), low[j], high[j], x[..., j]
                )
            out[..., column] *= factors[j, exponents[j]]
    return out


def expand(x, **options):
    return derivative(x, (), **options)


def jacobian(x, **options):
    return np.stack([derivative(x, (j,), **options) for j in range(np.shape(x)[-1])], axis=-1)


def hessian(x, **options):
    inputs = range(np.shape(x)[-1])
    rows = [np.stack([derivative(x, (i, j), **options) for j in inputs], -1) for i in inputs]
    return np.stack(rows, -2)


def laplacian(x, **options):
    return sum(derivative(x, (j, j), **options) for j in range(np.shape(x)[-1]))


def along(x, directions, **options):
    """The terms, differentiated along each (vectors, order) in turn, one input at a time."""
    total = 0
    for inputs in itertools.product(range(np.shape(x)[-1]), repeat=len(directions)):
        by, factor = (), 1
        for j, (vectors, order) in zip(inputs, directions, strict=True):
            by, factor = by + (j,) * order, factor * np.float64(vectors)[..., j, None]
        total = total + factor * derivative(x, by, **options)
    return total


def jvp(x, v, **options):
    return np.einsum("...pd,...d->...p", jacobian(x, **options), v)


def vjp(x, g, **options):
    return np.einsum("...pd,...p->...d", jacobian(x, **options), g)


def statistics(x, **options):
    """What standardization subtracts and divides by."""
    terms = expand(np.reshape(x, (-1, np.shape(x)[-1])), **options)
    is_bias = [term == () for term in list_terms(np.shape(x)[-1], **options)]
    is_constant = (terms == terms[0]).all(axis=0)
    return np.where(is_bias, 0, terms.mean(axis=0)), np.where(is_constant, 1, terms.std(axis=0))


def assert_close(actual, expected, dtype=np.float64):
    """Equal to a few dozen roundings of the largest expected value in the same column.

    A column is a place on the last axis. One that is small may have cancelled from values of about
    1, or of the largest column's size if that is less, so it is held to those.
    """
    expected = np.asarray(expected, np.float64)
    assert np.shape(actual) == expected.shape
    sizes = np.where(np.isfinite(expected), abs(expected), 0)
    sizes = sizes.max(axis=tuple(range(expected.ndim - 1)), initial=0)
    sizes = np.maximum(sizes, min(sizes.max(initial=0), 1) or 1)
    tolerance = {4: 5e-6, 8: 1e-12}[np.dtype(dtype).itemsize]
    actual = np.asarray(actual, np.float64)
    np.testing.assert_allclose(actual / sizes, expected / sizes, rtol=0, atol=tolerance)
