"""The lowered form on NumPy's operations, against the oracle."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from polycore import Basis, lowered
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Direction
from tests import oracle
from tests.oracle import assert_close
from tests.strategies import bases, sample


class NumpyPrimitives(lowered.Primitives):
    def constant(self, table):
        assert table.dtype == self.dtype
        return table

    def take(self, values, index):
        return values[..., index]

    def concatenate(self, parts):
        return np.concatenate(parts, -1)

    def ones_like(self, values):
        return np.ones_like(values)

    def add_at(self, values, index, width):
        out = np.zeros((*values.shape[:-1], width), values.dtype)
        np.add.at(out, (..., index), values)
        return out


settings = st.builds(
    NumpyPrimitives, st.just("float64"), st.sampled_from([None, 1, 10**3, 10**7]), st.booleans()
)


@given(
    bases(4, 4), settings, st.sampled_from([(), (1,), (2,), (3,), (1, 1), (1, 2)]), st.booleans()
)
def test_every_call(case, primitives, orders, is_standardized):
    d, options = case
    plan, x = Basis(d, **options).plan, sample((2, 3, d))
    directions = tuple(Direction(sample(x.shape, seed=1 + i), o) for i, o in enumerate(orders))
    means, stds = sample(plan.n_terms, seed=5), 2 + sample(plan.n_terms, seed=6)
    statistics = (means, stds) if is_standardized else None
    means, stds = statistics or (0, 1)
    weights, cotangent = sample((2, plan.n_terms), seed=7), sample((2, 3, 2), seed=8)

    def compute(by, *operands):
        return lowered.compute(primitives, plan, Call(by, x, *operands, directions), statistics)

    terms = (oracle.along(x, directions, **options) - (0 if orders else means)) / stds
    assert_close(compute(Operand.COTANGENT, None, None), terms)
    assert_close(compute(Operand.COTANGENT, weights, None), terms @ weights.T)
    by_weights = np.einsum("abk,abp->kp", cotangent, terms)
    assert_close(compute(Operand.WEIGHTS, None, cotangent), by_weights)
    slopes = [oracle.along(x, [*directions, (unit, 1)], **options) / stds for unit in np.eye(d)]
    by_x = np.einsum("jabp,abp->abj", slopes, cotangent @ weights)
    assert_close(compute(Operand.X, weights, cotangent), by_x)
    assert_close(compute(Operand.X, None, cotangent @ weights), by_x)


def test_a_deviation_whose_reciprocal_overflows():
    x, plan = np.array([[1e-155], [3e-155]]), Basis(1, (2, 2)).plan
    statistics = np.array([5e-310]), np.array([4e-310])
    assert_close(lowered.expand(NumpyPrimitives("float64"), plan, x, statistics), [[-1], [1]])
