"""The lowered form on NumPy's operations, against the oracle."""

import itertools
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from polycore import Basis, Standardizer, lowered
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Direction, Intervals
from polycore.lowered import forms, mapping, recurrences
from tests import oracle
from tests.oracle import assert_close
from tests.strategies import FAMILIES, bases, sample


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

    def split(self, ends):
        rounded = ends.astype(self.dtype)
        return rounded, (ends - rounded).astype(self.dtype)


any_primitives = st.builds(
    NumpyPrimitives,
    st.just("float64"),
    st.sampled_from([None, 1, 10**3, 10**7]),
    st.booleans(),
    st.booleans(),
)


@given(
    bases(4, 4, FAMILIES),
    any_primitives,
    st.sampled_from([(), (1,), (2,), (3,), (1, 1), (1, 2)]),
    st.booleans(),
    st.booleans(),
)
@settings(max_examples=150)
def test_every_call(case, primitives, orders, is_standardized, is_domain_constant):
    d, options = case
    basis, x = Basis(d, **options), sample((2, 3, d))
    plan, domain = basis.with_domain(None).plan, basis.intervals
    domain = domain if is_domain_constant or domain is None else Intervals(domain.ends)
    directions = tuple(Direction(sample(x.shape, seed=1 + i), o) for i, o in enumerate(orders))
    means, stds = sample(plan.n_terms, seed=5), 2 + sample(plan.n_terms, seed=6)
    statistics = (means, stds) if is_standardized else None
    means, stds = statistics or (0, 1)
    weights, cotangent = sample((2, plan.n_terms), seed=7), sample((2, 3, 2), seed=8)

    def compute(by, *operands):
        return lowered.compute(
            primitives, plan, Call(by, x, *operands, directions), statistics, domain
        )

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


@given(bases(5, 6), st.booleans())
@example((3, {"terms": [(0, 1), (), (2, 2), (0,)]}), False)
@example((2, {"terms": [(0,), ()]}), False)
@example((4, {"degree": (2, 4), "include_bias": True}), True)
@example((4, {"degree": (3, 3), "interaction_only": True}), False)
@example((3, {"degree": (2, 2), "max_interaction": 1}), False)
@settings(max_examples=200)
def test_every_form_gives_the_terms_in_a_new_array(case, is_compiled):
    d, options = case
    plan, primitives, x = Basis(d, **options).plan, NumpyPrimitives("float64"), sample((3, d))
    assume(plan.n_terms > options.get("include_bias", 0))
    inputs = mapping.input_map(primitives, plan, Basis(d, **options).intervals)
    levels = recurrences.levels(primitives, plan, inputs.first_factors(x))
    for is_apart, rows in itertools.product([False, True], [1, 10**9]):
        form = forms.choose(NumpyPrimitives("float64", rows, is_compiled), plan, is_apart)
        terms = form.run(primitives, levels[: form.n_levels])
        assert_close(terms, oracle.expand(x, **options))
        assert not np.shares_memory(terms, x)


def operations_of(basis, rows, is_compiled=False):
    """How often each primitive is used."""
    primitives = mock.Mock(wraps=NumpyPrimitives("float64"), dtype="float64", epsilon=1e-16)
    primitives.rows, primitives.is_compiled, primitives.is_brief = rows, is_compiled, False
    lowered.expand(primitives, basis.plan, sample((1, basis.n_features)))
    return Counter(call[0] for call in primitives.method_calls if call[0] != "alias")


@pytest.mark.parametrize("rows", [None, 1, 10**6])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_single_factors_need_no_gather(rows, is_compiled):
    for basis in (Basis(32, 6, max_interaction=1, family="chebyshev"), Basis(1, 9), Basis(7, 1)):
        assert operations_of(basis, rows, is_compiled) == {"concatenate": 1}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_many_rows_are_sliced_unless_the_graph_would_be_huge(is_compiled):
    assert "take" not in operations_of(Basis(10, 3), 10**5, is_compiled)
    assert operations_of(Basis(1500, 2), 10**5, is_compiled).total() < 8


@given(any_primitives)
def test_huge_constant_terms_cancel(primitives):
    x = np.tile([12345.678, -9876.543, 7777.7], (2, 1))
    standardizer = Standardizer(Basis(3, 5)).update(x)
    statistics = standardizer.means, standardizer.stds
    assert not lowered.expand(primitives, standardizer.plan, x, statistics).any()
