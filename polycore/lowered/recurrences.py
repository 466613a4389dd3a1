"""Each input's polynomials and their derivatives, a degree at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polycore.kernels.interface import Array, Direction
from polycore.lowered.primitives import Primitives
from polycore.terms.plan import Plan


class _Step(NamedTuple):
    growth: float
    decay: float
    stays: np.ndarray | None  # the columns of the last degree that reach this one, unless all do


class _Tables(NamedTuple):
    inputs: np.ndarray | None  # unless all are used
    center: np.ndarray | None
    half_residue: np.ndarray | None
    gain: np.ndarray | None
    double_gain: np.ndarray | None
    steps: tuple[_Step, ...]  # for degrees 2, 3, ...


def _tables(plan: Plan, dtype: str) -> _Tables:
    members, steps = plan.inputs, []
    for degree, (growth, decay) in enumerate(plan.recurrence(dtype).tolist()[2:], start=2):
        stays = np.isin(members, plan.factors[plan.factors[:, 1] == degree, 0])
        members = members[stays]
        steps.append(_Step(growth, decay, None if stays.all() else np.flatnonzero(stays)))
    center, residue, gain = plan.mapping(dtype)
    # A residue that moves t by less than its own rounding is not worth two operations.
    has_residue = (abs(residue * gain) > np.finfo(dtype).eps / 2).any()
    return _Tables(
        np.ascontiguousarray(plan.inputs) if len(plan.inputs) < plan.n_features else None,
        center if center.any() else None,
        residue / 2 if has_residue else None,
        gain if (gain != 1).any() else None,
        gain * 2 if has_residue else None,
        tuple(steps),
    )


def used_inputs(primitives: Primitives, plan: Plan, x: Array) -> Array:
    inputs = plan.derived(_tables, primitives.dtype).inputs
    return x if inputs is None else primitives.take(x, inputs)


def mapped(primitives: Primitives, plan: Plan, x: Array) -> Array:
    """t: the inputs that some term uses, mapped from their domain."""
    tables, constant = plan.derived(_tables, primitives.dtype), primitives.constant
    t = used_inputs(primitives, plan, x)
    if tables.center is not None:
        t = t - constant(tables.center)
    if tables.half_residue is not None and tables.double_gain is not None:
        # Compilers would add two constants in a row first, which loses the residue. Halving is
        # exact, and keeps them apart.
        return (t * 0.5 - constant(tables.half_residue)) * constant(tables.double_gain)
    return t if tables.gain is None else t * constant(tables.gain)


def levels(primitives: Primitives, plan: Plan, t: Array) -> list[Array]:
    """The factors of degree 1, 2, and so on."""
    found, before, last = [t], None, primitives.alias(t)
    for growth, decay, stays in plan.derived(_tables, primitives.dtype).steps:
        if stays is not None:
            t, last = primitives.take(t, stays), primitives.take(last, stays)
            before = primitives.take(before, stays) if decay and before is not None else None
        # Scaling t first would leave one more array for a backward pass to hold.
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
        steps = plan.derived(_tables, primitives.dtype).steps
        for degree, (growth, decay, stays) in enumerate(steps, start=2):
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
                level = level - before * decay if decay and degree - 2 >= order else level
            before = last
            own.append(level)
        found.append(own)
    return found


def chain_factor(primitives: Primitives, plan: Plan, values: Array, order: int) -> Array:
    """`values` times (dt / dx) ** order."""
    gain = plan.derived(_tables, primitives.dtype).gain
    if gain is not None:
        for _ in range(order):
            values = values * primitives.constant(gain)
    return values


def seeds(primitives: Primitives, plan: Plan, directions: Sequence[Direction]) -> list[Array]:
    """For each subset of the directions, as a bit mask, the product of their vectors in t."""
    found: list[Array] = [None]
    for vectors, order in directions:
        own = chain_factor(primitives, plan, used_inputs(primitives, plan, vectors), order)
        found += [own, *[other * own for other in found[1:]]]
    return found


def times_seed(
    primitives: Primitives, plan: Plan, slope_levels: Sequence[Array], seed: Array
) -> list[Array]:
    """Each factor's slope times its input's seed."""
    found = [slope_levels[0] * seed]
    steps = plan.derived(_tables, primitives.dtype).steps
    for level, step in zip(slope_levels[1:], steps, strict=True):
        seed = seed if step.stays is None else primitives.take(seed, step.stays)
        found.append(level * seed)
    return found
