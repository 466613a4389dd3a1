"""Each input's polynomials and their derivatives, a degree at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polycore.kernels.interface import Array, Direction
from polycore.lowered.mapping import InputMap
from polycore.lowered.primitives import Primitives
from polycore.terms.plan import Plan


class _Degree(NamedTuple):
    growth: float
    decay: float
    shift: float
    stays: np.ndarray | None  # the columns of the last degree that reach this one, unless all do


def _degrees(plan: Plan, dtype: str) -> list[_Degree]:
    """The steps of the recurrence, to degrees 2, 3, and so on."""
    members, steps = plan.inputs, []
    for degree, row in enumerate(plan.recurrence_table(dtype).tolist()[2:], start=2):
        stays = np.isin(members, plan.factors[plan.factors[:, 1] == degree, 0])
        members = members[stays]
        steps.append(_Degree._make([*row, None if stays.all() else np.flatnonzero(stays)]))
    return steps


def levels(primitives: Primitives, plan: Plan, t: Array) -> list[Array]:
    """The factors of degree 1, 2, and so on."""
    found, before, last = [t], None, primitives.alias(t)
    for growth, decay, shift, stays in plan.derived(_degrees, primitives.dtype):
        if stays is not None:
            t, last = primitives.take(t, stays), primitives.take(last, stays)
            before = primitives.take(before, stays) if decay and before is not None else None
        if shift:
            level = (t * growth + shift) * last
        else:  # scaling t first would leave one more array for a backward pass to hold
            level = t * last if growth == 1 else t * last * growth
        if decay:
            level = level - (decay if before is None else before if decay == 1 else before * decay)
        before, last = last, level
        found.append(level)
    return found


def slopes(primitives: Primitives, plan: Plan, t: Array, highest: int) -> list[list[Array]]:
    """`levels`, and their derivatives by t of order 1 to `highest`."""
    found, ones = [levels(primitives, plan, t)], primitives.ones_like(t)
    zeros = ones * 0.0
    for order in range(1, highest + 1):
        own, rest, before = [ones if order == 1 else zeros], t, zeros
        steps = plan.derived(_degrees, primitives.dtype)
        for degree, (growth, decay, shift, stays) in enumerate(steps, start=2):
            last, lower = own[-1], found[-1][degree - 2]
            if stays is not None:
                rest, before, last, lower = (
                    primitives.take(each, stays) for each in (rest, before, last, lower)
                )
            level = last
            if degree >= order:
                level = lower if order == 1 else lower * float(order)
                level = level + rest * last if degree > order else level
                level = level if growth == 1 else level * growth
                level = level + last * shift if shift and degree > order else level
                level = level - before * decay if decay and degree - 2 >= order else level
            before = last
            own.append(level)
        found.append(own)
    return found


def seeds(inputs: InputMap, directions: Sequence[Direction]) -> list[Array]:
    """For each subset of the directions, as a bit mask, the product of their vectors in t."""
    found: list[Array] = [None]
    for vectors, order in directions:
        own = inputs.chain(inputs.used(vectors), order)
        found += [own, *[other * own for other in found[1:]]]
    return found


def times_seed(
    primitives: Primitives, plan: Plan, slope_levels: Sequence[Array], seed: Array
) -> list[Array]:
    """Each factor's slope times its input's seed."""
    found = [slope_levels[0] * seed]
    steps = plan.derived(_degrees, primitives.dtype)
    for level, step in zip(slope_levels[1:], steps, strict=True):
        seed = seed if step.stays is None else primitives.take(seed, step.stays)
        found.append(level * seed)
    return found
