"""`Polynomial` against the naive oracle: from Python, from compiled code, and as a stored value."""

import copy
import pickle

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba.core.errors import TypingError
from numpy.testing import assert_allclose, assert_array_equal

from polycore import Basis, Jacobi, Polynomial, Standardizer, domain_of
from tests import oracle
from tests.strategies import FAMILIES, bases, sample


def expected(x, coef, options, order, stds=1):
    """All derivatives of one order, (n, k, d, ..., d), for coef (P, k)."""
    terms = (oracle.expand, oracle.jacobian, oracle.hessian)[order](x, **options)
    return np.einsum("np...,pk->nk...", terms, (coef.T / stds).T)


def assert_close(actual, wanted, dtype=np.float64):
    assert (actual.shape, actual.dtype) == (wanted.shape, dtype)
    tolerance = 2e-5 if dtype == np.float32 else 1e-12
    assert_allclose(actual, wanted, rtol=0, atol=tolerance * max(abs(wanted).max(), 1))


@given(
    bases(most_inputs=5, highest=4, families=FAMILIES),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([1, 1, 3]),
    st.sampled_from([1, 7, 32, 101]),
    st.booleans(),
)
def test_values_and_derivatives(basis, dtype, outputs, n_rows, is_standardized):
    (d, options), means, stds = basis, 0, 1
    x, terms = sample((n_rows, d), dtype), Basis(d, **options)
    coef, intercept = sample((terms.n_terms, outputs), dtype, 1), sample(outputs, dtype, 2)
    if is_standardized:
        terms = Standardizer(terms).update(sample((200, d), seed=3))
        means, stds = oracle.statistics(sample((200, d), seed=3), **options)
    value, jacobian, hessian = Polynomial(terms, coef, intercept).derivatives(x, 2)
    assert_close(value, (oracle.expand(x, **options) - means) / stds @ coef + intercept, dtype)
    assert_close(jacobian, expected(x, coef, options, 1, stds), dtype)
    assert_close(hessian, expected(x, coef, options, 2, stds), dtype)


@pytest.mark.parametrize(
    ("d", "options"),
    [
        (3, {"degree": 4, "include_bias": True}),
        (3, {"degree": 4, "family": Jacobi(0.5, 2), "domain": (-2, 3)}),
        (120, {"terms": [(0,), (0, 0, 2), (2, 119), (119, 119)]}),  # a Hessian past the limit
    ],
)
@pytest.mark.parametrize("outputs", [(), (2,)])
def test_each_method(d, options, outputs):
    basis, x = Basis(d, **options), sample((2, d))
    coef = sample((basis.n_terms, *outputs), seed=1)
    p = Polynomial(basis, coef, 0.5)
    for by in [(), (2,), (0, 0, 2), (1,) * 40]:
        wanted = oracle.derivative(x, by, **options) @ coef + 0.5 * (by == ())
        assert_close(p.derivative(x, by), wanted)
    assert_close(p(x), p.derivative(x, ()))
    assert_close(p.laplacian(x), oracle.laplacian(x, **options) @ coef)
    value, jacobian, hessian = p.derivatives(x, 2)
    assert_close(value, p(x))
    assert_close(jacobian, np.einsum("npd,p...->n...d", oracle.jacobian(x, **options), coef))
    for i, j in [(0, 0), (0, 2), (2, 0), (1, 1), (2, d - 1)]:
        assert_close(hessian[..., i, j], oracle.derivative(x, (i, j), **options) @ coef)
    assert_close(p.jacobian(x), jacobian)
    assert_close(p.hessian(x), hessian)
    assert [each.shape for each in p.derivatives(x[0])] == [outputs, (*outputs, d)]
    assert p.hessian(x[:0, None]).shape == (0, 1, *outputs, d, d)


def test_a_polynomial_past_the_limit():
    options = {"degree": 4, "family": "legendre", "domain": (-2, 2)}
    basis, x = Basis(21, **options), sample((3, 21))
    p = Polynomial(basis, coef := sample(basis.n_terms, seed=1), 2)
    assert_close(p(x), basis.expand(x) @ coef + 2)
    assert_close(p.laplacian(x), basis.laplacian(x) @ coef)
    assert_close(p.jacobian(x[0]), coef @ basis.jacobian(x[0]))


def test_a_row_has_the_same_bits_in_any_layout_and_company():
    p, x = Polynomial(Basis(3, 4), sample(34)), sample((40_003, 3), seed=1)
    wanted = p.derivatives(x, 2)
    wide = np.repeat(x, 2, axis=1)
    for view, rows in [
        (np.asfortranarray(x), ...),
        (wide[:, ::2], ...),
        (x[::-1], np.s_[::-1]),
        (x[5:50].tolist(), np.s_[5:50]),
        (x[77], 77),
        (wide[77, ::2], 77),
        (np.broadcast_to(x[3], (40, 3)), [3] * 40),
        (x[:6].reshape(2, 3, 3), np.arange(6).reshape(2, 3)),
    ]:
        for actual, whole in zip(p.derivatives(view, 2), wanted, strict=True):
            assert_array_equal(actual, whole[rows], strict=True)


def test_the_result_has_the_wider_type():
    for x, coef, result in ["fff", "fdd", "dfd", "eef", "ifd", "?dd"]:
        p = Polynomial(Basis(1, 2), np.ones(2, coef))
        assert p(np.ones((1, 1), x)).dtype == p(np.ones(1, x)).dtype == result
    assert isinstance(p([3]), float)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_reaches_only_what_holds_its_input(bad):
    p = Polynomial(Basis(3, terms=[(0, 0), (0, 0, 1), (1, 1)]), [1, 1, 1])
    assert p([3, 2, bad]) == 31
    value, jacobian, hessian = p.derivatives([3, bad, 1], 2)
    assert_array_equal([value, *jacobian], [bad, bad, bad, 0])
    assert_array_equal(hessian, [[bad, 6, 0], [6, 2, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    ("center", "spread", "dtype"),
    [(300, 20, "f"), (1e5, 10, "f"), (0, 1e14, "f"), (0, 1e-14, "f"), (0, 1e-102, "d")],
)
def test_standardized_terms_in_real_units_keep_their_digits(center, spread, dtype):
    x = (center + spread * sample((300, 2))).astype(dtype)
    standardizer, coef = Standardizer(Basis(2, 3)).update(x), sample(9, dtype, 1)
    wanted = standardizer.expand(x.astype(float)) @ coef
    assert_allclose(Polynomial(standardizer, coef)(x), wanted, atol=40 * np.finfo(dtype).eps)


def test_a_constant_input_adds_nothing_to_standardized_terms():
    x = np.column_stack([sample(50), np.full(50, 1e10 / 3), np.full(50, 7e9 / 3)])
    basis = Basis(3, terms=[(0,), (1, 1, 1), (1, 2, 2)])
    p = Polynomial(Standardizer(basis).update(x), [1, 2, 3], 4)
    assert_close(p(x), 4 + (x[:, 0] - x[:, 0].mean()) / x[:, 0].std())


def test_it_is_a_value():
    standardizer, coef = Standardizer(Basis(2, 2)).update(sample((9, 2))), sample((5, 2))
    p = Polynomial(standardizer, coef, [1, 2], x_range=[[0, 0], [1, 1]])
    before = p([1, 2])
    coef[...] = 0
    standardizer.update([[5, 5]])
    p.basis.update([[6, 6]])
    for same in (p, copy.deepcopy(p), pickle.loads(pickle.dumps(p))):
        assert_array_equal(same([1, 2]), before)
        assert (same, hash(same), same.x_range.tolist()) == (p, hash(p), [[0, 0], [1, 1]])
    assert p != Polynomial(standardizer, p.coef, p.intercept)
    assert b"horner" not in pickle.dumps(p)
    with pytest.raises(AttributeError, match="immutable"):
        p.coef = coef
    with pytest.raises(ValueError, match="read-only"):
        p.coef[0] = 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: Polynomial(2, [1]), TypeError, "expected a polycore.Basis"),
        (lambda p: Polynomial(p.basis, [1]), ValueError, r"expected \(5,\) or \(5, k\)"),
        (lambda p: Polynomial(p.basis, p.coef * np.nan), ValueError, "coef holds nan"),
        (lambda p: Polynomial(p.basis, p.coef * 1j), TypeError, "real numbers"),
        (lambda p: Polynomial(p.basis, p.coef, [1, 2]), ValueError, "intercept has shape"),
        (lambda p: Polynomial(p.basis, p.coef, y_range=[2, 1]), ValueError, "low above"),
        (lambda p: p(np.ones(3)), ValueError, "2 features on the last axis"),
        (lambda p: p(1.0), ValueError, "2 features on the last axis"),
        (lambda p: p.derivatives([1, 2], 3), ValueError, "order must be 0, 1 or 2"),
        (lambda p: p.derivative([1, 2], (2,)), ValueError, "unknown column 2"),
        (lambda p: p.astype(np.float16), TypeError, "expected float32 or float64"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(Polynomial(Basis(2, 2), np.ones(5)))


def test_the_equation():
    standardizer = Standardizer(Basis(2, 1, include_bias=True)).update([[1, -3], [5, -1]])
    p = Polynomial(standardizer, [[1, 0], [-1, 0], [1 / 3, 0]], [0, 2])
    assert p.equation(3, ["a", "b"]) == "y0 = 1 - 0.5 (a - 3) + 0.333 (b + 2)\ny1 = 2"
    p = Polynomial(Basis(2, terms=[(1, 1)], family="legendre", domain=(-1, 3)), [-1])
    assert p.equation() == "y = -P2(t1)\nt1 = (x1 - 1) / 2"


def fitted(x, y, basis, **ranges):
    terms = np.column_stack([np.ones(len(x)), basis.expand(x)])
    sizes = abs(terms).max(axis=0)
    coef = np.linalg.lstsq(terms / sizes, y)[0] / sizes
    return Polynomial(basis, coef[1:], coef[0], **ranges)


def test_rounding_to_float32_is_right_or_refused():
    t = sample((400, 2)) / 1.2
    x, y = ([300, 1.01e5] + [20, 1e3] * t).astype("f"), np.sin(2 * t[:, 0]) * t[:, 1]
    p = fitted(x.astype(float), y, Basis(2, 4, family="legendre", domain=domain_of(x)))
    assert_allclose(p.astype("f")(x), p(x), atol=1e-6)
    assert p.astype("f")(x).dtype == np.float32
    x = x.astype(float)
    for refused, cause in [
        (fitted(x, y, Basis(2, 3), x_range=domain_of(x)), "cancel"),
        (fitted(x, y, Standardizer(Basis(2, 3)).update(x)), "cancel"),
        (Polynomial(p.basis, 1e3 * p.coef, y_range=(-1, 1)), "cancel"),
        (Polynomial(Basis(1, 1, domain=(1.7e9, 1.7e9 + 3600)), [1]), "cannot place input 0"),
        (Polynomial(Basis(1, 5), [0, 0, 0, 0, 1e-30], x_range=[[0], [1e9]]), "overflow"),
        (Polynomial(Basis(1, 1), [1e-50]), "ends of its range"),
        (Polynomial(Basis(1, 1), [1e50]), "beyond its range"),
    ]:
        with pytest.raises(ValueError, match=f"float32 cannot hold this polynomial: .*{cause}"):
            refused.astype("f")


GLOBAL = Polynomial(Basis(3, 3, family="chebyshev", domain=(-2, 3)), sample(19), 1)


@numba.njit
def _everything(p, row):
    single = p(row), p.jacobian(row), p.hessian(row), p.laplacian(row), p.derivative(row, (0, 0, 2))
    return single + p.derivatives(row, 2) + p.derivatives(row)


@pytest.mark.parametrize(
    "p",
    [GLOBAL, Polynomial(Standardizer(Basis(3, 3)).update(100 + sample((9, 3))), sample((19, 2)))],
)
def test_compiled_code_gives_the_same_bits(p):
    row = sample((3, 2), seed=1)[:, 0]
    for actual, wanted in zip(_everything(p, row), _everything.py_func(p, row), strict=True):
        assert_array_equal(actual, wanted, strict=True)
    builds, doubled = len(_everything.signatures), Polynomial(p.basis, 2 * p.coef, 2 * p.intercept)
    assert_array_equal(_everything(doubled, row)[0], 2 * p(row))
    assert len(_everything.signatures) == builds
    with pytest.raises(ValueError, match="wrong length, expected 3"):
        _everything(p, row[:2])


def test_a_parallel_loop_takes_an_argument_and_a_global():
    @numba.njit(parallel=True, fastmath=True)
    def both(p, x):
        out = np.empty((len(x), 2))
        for i in numba.prange(len(x)):
            out[i, 0], out[i, 1] = p(x[i]), GLOBAL.jacobian(x[i])[1] + 0 * GLOBAL(x[i])
        return out

    p, x = Polynomial(Basis(3, 2), sample(9)), sample((1000, 3), np.float32)
    assert_array_equal(both(p, x), np.column_stack([p(x), GLOBAL.jacobian(x)[:, 1]]))


def test_a_value_needs_no_allocator():
    at_tuple = numba.njit(lambda p, a: p((a, 2.0, 3)) + GLOBAL((1.0, 2.0, 3.0)), _nrt=False)
    assert at_tuple(GLOBAL, 1) == 2 * GLOBAL([1, 2, 3])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p, x: p(x), "expected one point"),
        (lambda p, x: p((1.0, 2)), "x has 2 numbers, expected 3"),
        (lambda p, x: p.derivatives(x[0], len(x)), "order must be written out as a constant"),
    ],
)
def test_compiled_code_refuses_what_it_cannot_do(function, message):
    with pytest.raises(TypingError, match=message):
        numba.njit(function)(GLOBAL, np.ones((2, 3)))
