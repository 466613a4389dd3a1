"""The core's derivatives of every order, and the checks in front of the kernels."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from polycore import Basis, Standardizer, derivatives, measuring, operations
from polycore.arrays.spaces import HOST
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Direction, Statistics, Terms
from tests import oracle
from tests.oracle import assert_close
from tests.strategies import bases, sample

ROWS = st.sampled_from([2, 37])


def standardized(d, options):
    data = sample((40, d), seed=9)
    return Standardizer(Basis(d, **options)).update(data), *oracle.statistics(data, **options)


@given(
    bases(most_inputs=3), st.lists(st.integers(1, 2), max_size=3), ROWS, st.sampled_from([2, 20])
)
def test_every_operation_along_directions(case, orders, n, outputs):
    d, options = case
    standardizer, means, stds = standardized(d, options)
    x = sample((n, d))
    directions = [Direction(sample((n, d), seed=1 + at), each) for at, each in enumerate(orders)]
    terms = standardizer.terms_at(x, tuple(directions))
    values = (oracle.along(x, directions, **options) - means * (not orders)) / stds
    units = [(np.broadcast_to(unit, x.shape), 1) for unit in np.eye(d)]
    slopes = np.stack([oracle.along(x, [*directions, u], **options) / stds for u in units], -1)
    g, weights, h = sample(values.shape), sample((outputs, len(stds))), sample((n, outputs))

    assert_close(operations.expand(HOST, terms), values)
    assert_close(operations.pull_back(HOST, terms, g), np.einsum("np,npd->nd", g, slopes))
    assert_close(operations.evaluate(HOST, terms, weights), values @ weights.T)
    for_x, for_weights = operations.evaluate_gradients(HOST, terms, weights, h)
    assert_close(for_x, np.einsum("np,npd->nd", h @ weights, slopes))
    assert_close(for_weights, h.T @ values)


@given(bases(most_inputs=4), st.lists(st.integers(0, 3), max_size=5), ROWS, st.sampled_from("fd"))
def test_partial_derivatives(case, columns, n, dtype):
    d, options = case
    standardizer, means, stds = standardized(d, options)
    x, by = sample((n, 1, d), dtype), tuple(column % d for column in columns)
    expected = (oracle.derivative(x, by, **options) - means * (not by)) / stds
    assert_close(standardizer.derivative(x, by), expected, dtype)
    assert_close(standardizer.laplacian(x), oracle.laplacian(x, **options) / stds, dtype)
    hessian = standardizer.hessian(x)
    assert hessian.dtype == dtype
    assert_close(
        np.moveaxis(hessian, -3, -1),
        np.moveaxis(oracle.hessian(x, **options), -3, -1) / stds,
        dtype,
    )


def test_derivatives_of_the_highest_orders():
    basis, x = Basis(6, terms=[(0,) * 20, (0, 1, 2, 3, 4, 5, 5)]), np.arange(1.0, 7)
    assert basis.derivative(x, (0,) * 18).tolist() == [np.prod(np.arange(3.0, 21)), 0]
    assert basis.derivative(x, range(6)).tolist() == [0, 12]
    assert basis.derivative(x, (0,) * 5000).tolist() == [0, 0]


def test_nan_and_infinity_reach_only_the_derivatives_that_hold_them():
    basis = Basis(2, terms=[(0, 0), (0, 0, 1), (1, 1), (1, 1, 1)])
    for bad in (np.inf, np.nan):
        for x in ([[3, bad]], [[3, bad]] * 40):
            assert_array_equal(basis.laplacian(x)[0], [2, bad, 2, bad])
            assert_array_equal(basis.hessian(x)[0, :, 0], [[2, 0], [bad, 6], [0, 0], [0, 0]])


@pytest.mark.parametrize(
    ("by", "error", "message"),
    [
        (0, TypeError, "tuple of columns"),
        ((0.5,), TypeError, "integer"),
        ((-1,), ValueError, "at least 0"),
        ((8,), ValueError, "unknown column 8"),
        (range(7), ValueError, "7 distinct inputs, expected at most 6"),
    ],
)
def test_a_bad_derivative_is_refused(by, error, message):
    with pytest.raises(error, match=message):
        Basis(8, 2).derivative(np.ones(8), by)


def test_a_jacobian_takes_one_pass_for_each_used_input(monkeypatch):
    calls, expand = [], HOST.kernels.expand
    monkeypatch.setattr(HOST.kernels, "expand", lambda *a: (calls.append(a[1].size), expand(*a)))
    jacobian = Basis(1000, terms=[(0,), (7, 7)]).jacobian(np.full((5, 1000), 3.0))
    assert (jacobian.sum(), jacobian[0, 1, 7], calls) == (5 * 7, 6, [10, 10])


@pytest.mark.parametrize("by", Operand)
def test_the_rules_agree_with_differences_and_with_each_other(by):
    plan, random = Basis(2, 4).plan, np.random.default_rng(0)
    shapes = [(3, 2), (2, plan.n_terms), (3, 2), (3, 2)]
    operands = [None if at == by != 0 else random.random(shape) for at, shape in enumerate(shapes)]

    def run(call):
        return derivatives.run(HOST, plan, None, call)

    call = Call.of(by, [1], operands)
    upstream = random.random(call.result_shape(plan.n_terms))
    for position, operand in enumerate(operands):
        if operand is not None:
            tangent = random.random(operand.shape)
            ahead, behind = (
                [*operands[:position], operand + step * tangent, *operands[position + 1 :]]
                for step in (1e-6, -1e-6)
            )
            difference = (run(Call.of(by, [1], ahead)) - run(Call.of(by, [1], behind))) / 2e-6
            pushed = run(call.pushed_forward(position, tangent))
            assert_allclose(pushed, difference, atol=1e-7)
            pulled = run(call.pulled_back(position, upstream))
            assert_allclose(np.vdot(pulled, tangent), np.vdot(pushed, upstream))


def test_deviations_too_small_to_have_a_reciprocal():
    x = np.array([[1.0], [2], [4]])
    tiny, usual = (Standardizer(Basis(1, 2)).update(x * size) for size in (1e-155, 1))
    g = np.full((3, 2), 100.0)
    assert_allclose(tiny.expand(x * 1e-155), usual.expand(x), rtol=1e-11)
    assert_allclose(tiny.evaluate(x * 1e-155, [1, 2]), usual.evaluate(x, [1, 2]), rtol=1e-11)
    assert_allclose(tiny.jvp(x * 1e-155, x * 1e-155), usual.jvp(x, x), rtol=1e-11)
    assert_allclose(tiny.vjp(x * 1e-155, g) * 1e-155, usual.vjp(x, g), rtol=1e-11)


X, PLAN = np.ones((4, 2)), Basis(2, 2).plan
UNALIGNED = np.ndarray((4, 2), float, bytearray(65), 1)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (Terms(PLAN, X[:, :1]), "2 features"),
        (Terms(PLAN, X.astype(int)), "expected floats"),
        (Terms(PLAN, X.astype(">f8")), "native byte order"),
        (Terms(PLAN, UNALIGNED), "not aligned"),
        (Terms(PLAN, X, Statistics(np.ones(4), np.ones(5), {})), r"means has shape \(4,\)"),
        (Terms(PLAN, X, Statistics(np.ones(5), np.ones(5, "f"))), "contiguous float64"),
        (Terms(PLAN, X, Statistics(np.ones(10)[::2], np.ones(5))), "contiguous float64"),
        (Terms(PLAN, X, None, (Direction(X[:3]),)), "direction has shape"),
        (Terms(PLAN, X, None, (Direction(X.astype("f")),)), "direction has dtype"),
    ],
)
def test_nothing_unchecked_reaches_a_kernel(terms, message):
    for operation, *others in [
        (operations.expand,),
        (operations.pull_back, np.ones((4, 5))),
        (operations.evaluate, np.ones((1, 5))),
        (operations.evaluate_gradients, np.ones((1, 5)), np.ones((4, 1))),
        (operations.measure_groups,),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            operation(HOST, terms, *others)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"means": np.zeros(2)}, r"means has shape \(2,\), expected \(5,\)"),
        ({"spreads": np.zeros(2)}, "spreads has shape"),
        ({"means": np.full(5, np.nan)}, "means holds nan"),
        ({"spreads": -np.ones(5)}, "spreads holds -1"),
        ({"n_rows": -3}, "count holds -3"),
    ],
)
def test_a_damaged_pickle_is_refused(change, message, monkeypatch):
    standardizer = Standardizer(Basis(2, 2)).update(sample((9, 2)))
    state = standardizer.__getstate__() | change
    monkeypatch.setattr(Standardizer, "__getstate__", lambda self: state)
    with pytest.raises(ValueError, match=message):
        pickle.loads(pickle.dumps(standardizer))


def test_a_large_batch_is_measured_in_parts_between_which_it_can_be_interrupted(monkeypatch):
    sizes, moments, x = [], HOST.kernels.moments, sample((300, 2))
    monkeypatch.setattr(measuring, "_BLOCKS_IN_A_PART", 0)
    monkeypatch.setattr(HOST.kernels, "moments", lambda t: (sizes.append(len(t.x)), moments(t))[1])
    standardizer = Standardizer(Basis(2, 2)).update(x)
    assert sizes == [128, 128, 44]
    assert_close([standardizer.means, standardizer.stds], oracle.statistics(x, degree=2))
