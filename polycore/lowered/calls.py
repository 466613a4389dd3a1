"""Each of `polycore.derivatives`' calls in the lowered form."""

from collections.abc import Sequence
from functools import reduce
from operator import add, mul
from typing import TypeAlias

import numpy as np

from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Array, Direction, Intervals
from polycore.lowered import forms, recurrences
from polycore.lowered.leibniz import PlaneColumns, Planes, factor_planes
from polycore.lowered.mapping import InputMap, input_map
from polycore.lowered.primitives import Primitives
from polycore.terms.plan import Plan

MeansAndStds: TypeAlias = tuple[Array, Array]


def compute(
    primitives: Primitives,
    plan: Plan,
    call: Call,
    statistics: MeansAndStds | None = None,
    domain: Intervals | None = None,
) -> Array:
    """The result of a call. Its operands and the statistics must have `primitives.dtype`.

    The domain is a NumPy constant if it has a memo, and otherwise what `primitives.split` takes.
    """
    by, x, weights, cotangent, directions = call
    if by == Operand.X:
        if weights is not None:
            cotangent = primitives.linear(cotangent, primitives.transposed(weights))
        if statistics is not None:
            cotangent = cotangent / primitives.divisor(statistics[1])
        return _pull_back(input_map(primitives, plan, domain), plan, x, directions, cotangent)
    terms = expand(primitives, plan, x, statistics, directions, domain)
    if by == Operand.WEIGHTS:
        return primitives.linear(primitives.transposed(cotangent), primitives.transposed(terms))
    return terms if weights is None else primitives.linear(terms, weights)


def expand(
    primitives: Primitives,
    plan: Plan,
    x: Array,
    statistics: MeansAndStds | None = None,
    directions: Sequence[Direction] = (),
    domain: Intervals | None = None,
) -> Array:
    """The standardized terms, differentiated along the directions: (..., d) -> (..., P)."""
    if plan.derived(_is_constant):
        terms = primitives.columns(primitives.with_ones([x]), 0, plan.n_terms)
        terms = terms * 0.0 if directions else terms
    elif directions:
        form = forms.choose(primitives, plan, keeps_inputs_apart=True)
        [levels] = factor_planes(input_map(primitives, plan, domain), plan, x, directions)
        terms = form.run(PlaneColumns(primitives), levels).plane(2 ** len(directions) - 1)
    else:
        # A constant term may be far above its deviation of 1. It cancels only if it is rounded
        # as the kernels rounded its mean.
        is_exacting = statistics is not None and primitives.dtype == "float64"
        form = forms.choose(primitives, plan, keeps_inputs_apart=is_exacting)
        t = input_map(primitives, plan, domain).first_factors(x)
        levels = recurrences.levels(primitives, plan, t) if form.n_levels > 1 else [t]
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
    """For each place in the terms, its input among the used ones; that of 1 is past the last."""
    places = np.append(len(plan.inputs), np.searchsorted(plan.inputs, plan.factors[:, 0]))
    return tuple(places[slots] for slots in plan.derived(forms.gathers, True).places)


def _slots_and_slopes(
    inputs: InputMap, plan: Plan, x: Array, directions: Sequence[Direction]
) -> list[Planes]:
    found = factor_planes(inputs, plan, x, directions, 1)
    return [PlaneColumns(inputs.primitives).with_ones(each) for each in found]


def _pull_back(
    inputs: InputMap, plan: Plan, x: Array, directions: Sequence[Direction], cotangent: Array
) -> Array:
    """The product rule: each of a term's factors in turn gives way to its slope."""
    primitives, n_inputs = inputs.primitives, len(plan.inputs)
    if plan.derived(_is_constant):
        return primitives.ones_like(x) * 0.0
    columns = PlaneColumns(primitives)
    slots, slopes = _slots_and_slopes(inputs, plan, x, directions)
    indices, shares = plan.derived(forms.gathers, True).places, []
    taken = [columns.take(slots, index) for index in indices]
    for at, (index, owners) in enumerate(zip(indices, plan.derived(_owners), strict=True)):
        planes = reduce(mul, taken[:at] + taken[at + 1 :], columns.take(slopes, index))
        share = planes.plane(2 ** len(directions) - 1) * cotangent
        shares.append(primitives.add_at(share, owners, n_inputs + 1))
    by_t = primitives.columns(reduce(add, shares), 0, n_inputs)
    by_x = inputs.chain(by_t, 1)
    if inputs.inputs is not None:
        return primitives.add_at(by_x, inputs.inputs, plan.n_features)
    return by_x
