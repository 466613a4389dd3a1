"""Each of `polycore.derivatives`' calls in the lowered form."""

from collections.abc import Sequence
from functools import reduce
from operator import add, mul
from typing import TypeAlias

import numpy as np

from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Array, Direction
from polycore.lowered import factors, products
from polycore.lowered.planes import PlaneColumns, factor_planes
from polycore.lowered.primitives import Primitives
from polycore.terms.plan import Plan

MeansAndStds: TypeAlias = tuple[Array, Array]


def compute(
    primitives: Primitives, plan: Plan, call: Call, statistics: MeansAndStds | None = None
) -> Array:
    """The result of a call. Its operands and the statistics must have `primitives.dtype`."""
    by, x, weights, cotangent, directions = call
    if by == Operand.X:
        if weights is not None:
            cotangent = primitives.linear(cotangent, primitives.transposed(weights))
        if statistics is not None:
            cotangent = cotangent / primitives.divisor(statistics[1])
        return _pull_back(primitives, plan, x, directions, cotangent)
    terms = expand(primitives, plan, x, statistics, directions)
    if by == Operand.WEIGHTS:
        return primitives.linear(primitives.transposed(cotangent), primitives.transposed(terms))
    return terms if weights is None else primitives.linear(terms, weights)


def expand(
    primitives: Primitives,
    plan: Plan,
    x: Array,
    statistics: MeansAndStds | None = None,
    directions: Sequence[Direction] = (),
) -> Array:
    """The standardized terms, differentiated along the directions: (..., d) -> (..., P)."""
    if plan.derived(_is_constant):
        terms = primitives.columns(primitives.with_ones([x]), 0, plan.n_terms)
        terms = terms * 0.0 if directions else terms
    elif directions:
        form = products.cheapest_form(primitives, plan, keeps_inputs_apart=True)
        [levels] = factor_planes(primitives, plan, factors.mapped(primitives, plan, x), directions)
        terms = form.run(PlaneColumns(primitives), levels).plane(2 ** len(directions) - 1)
    else:
        # A constant term may be far above its deviation of 1. It cancels only if it is rounded
        # as the kernels rounded its mean.
        is_exacting = statistics is not None and primitives.dtype == "float64"
        form = products.cheapest_form(primitives, plan, keeps_inputs_apart=is_exacting)
        t = factors.mapped(primitives, plan, x)
        levels = factors.levels(primitives, plan, t) if form.n_levels > 1 else [t]
        terms = form.run(primitives, levels)
    if statistics is None:
        return terms
    # Dividing, because a tiny deviation's reciprocal would overflow.
    means, stds = statistics[0], primitives.divisor(statistics[1])
    if directions:
        return terms / stds
    if primitives.is_compiled:
        # Halving keeps a term's last product from being fused, unrounded, into the difference.
        return (terms * 0.5 - means * 0.5) / stds * 2.0
    return (terms - means) / stds


def _is_constant(plan: Plan) -> bool:
    return plan.n_terms == len(plan.constant_columns)


def _owners(plan: Plan) -> tuple[np.ndarray, ...]:
    """For `factor_slots`, each factor's place among the used inputs; that of 1 is past the last."""
    places = np.append(len(plan.inputs), np.searchsorted(plan.inputs, plan.factors[:, 0]))
    return tuple(places[slots] for slots in plan.derived(products.factor_slots))


def _input_columns(plan: Plan) -> np.ndarray:
    return np.ascontiguousarray(plan.inputs)


def _pull_back(
    primitives: Primitives, plan: Plan, x: Array, directions: Sequence[Direction], cotangent: Array
) -> Array:
    """The product rule: each of a term's factors in turn gives way to its slope."""
    n_inputs = len(plan.inputs)
    if plan.derived(_is_constant):
        return primitives.ones_like(x) * 0.0
    t, columns = factors.mapped(primitives, plan, x), PlaneColumns(primitives)
    slots, slopes = map(columns.with_ones, factor_planes(primitives, plan, t, directions, 1))
    indices, shares = plan.derived(products.factor_slots), []
    taken = [columns.take(slots, index) for index in indices]
    for at, (index, owners) in enumerate(zip(indices, plan.derived(_owners), strict=True)):
        planes = reduce(mul, taken[:at] + taken[at + 1 :], columns.take(slopes, index))
        share = planes.plane(2 ** len(directions) - 1) * cotangent
        shares.append(primitives.add_at(share, owners, n_inputs + 1))
    by_t = primitives.columns(reduce(add, shares), 0, n_inputs)
    by_x = factors.chain_factor(primitives, plan, by_t, 1)
    if n_inputs < plan.n_features:
        return primitives.add_at(by_x, plan.derived(_input_columns), plan.n_features)
    return by_x
