"""Mapping the inputs from their domain, which may be a constant or an array of the graph."""

from typing import NamedTuple

import numpy as np

from polycore.kernels.interface import Array, Intervals
from polycore.lowered.primitives import Primitives
from polycore.terms.families import recurrence_of
from polycore.terms.plan import Plan


class InputMap(NamedTuple):
    """`polycore.terms.domains.mapping` over the used inputs. None is a step that does nothing."""

    primitives: Primitives
    inputs: np.ndarray | None  # the columns that some term uses, unless all are
    center: Array | None
    half_residue: Array | None
    gain: Array | None

    def first_factors(self, x: Array) -> Array:
        """The polynomial of degree 1 in each used input."""
        t = self.used(x)
        if self.center is not None:
            t = t - self.center
        if self.half_residue is not None:
            # Compilers would add two constants in a row first, which loses the residue. Halving is
            # exact, and keeps them apart.
            t = (t * 0.5 - self.half_residue) * 2.0
        return self.chain(t, 1)

    def used(self, x: Array) -> Array:
        return x if self.inputs is None else self.primitives.take(x, self.inputs)

    def chain(self, values: Array, order: int) -> Array:
        """The chain rule: `values` times the first factors' slope by x, to the power `order`."""
        for _ in range(0 if self.gain is None else order):
            values = values * self.gain
        return values


def input_map(primitives: Primitives, plan: Plan, domain: Intervals | None) -> InputMap:
    inputs, precision = plan.derived(_used_columns), (primitives.dtype, primitives.epsilon)
    if domain is None:
        tables = plan.derived(_constant_tables, *precision, None)
    elif domain.memo is None:
        return InputMap(primitives, inputs, *_computed_tables(primitives, plan, domain.ends))
    else:
        if (key := (_constant_tables, plan, precision)) not in domain.memo:
            domain.memo[key] = _constant_tables(plan, *precision, domain.ends)
        tables = domain.memo[key]
    arrays = [None if table is None else primitives.constant(table) for table in tables]
    return InputMap(primitives, inputs, *arrays)


def _used_columns(plan: Plan) -> np.ndarray | None:
    return np.ascontiguousarray(plan.inputs) if len(plan.inputs) < plan.n_features else None


def _constant_tables(
    plan: Plan, dtype: str, epsilon: float, ends: np.ndarray | None
) -> tuple[np.ndarray | None, ...]:
    center, residue, gain = plan.mapping(dtype, ends)
    # A residue that moves a factor by less than its own rounding is not worth three operations.
    has_residue = (abs(residue * gain) > epsilon / 2).any()
    return (
        center if center.any() else None,
        residue / 2 if has_residue else None,
        gain if (gain != 1).any() else None,
    )


def _computed_tables(primitives: Primitives, plan: Plan, ends: Array) -> tuple[Array, ...]:
    """As `domains.mapping` computes them, but with no type wider than the call's."""
    rounded, rest = primitives.split(ends)
    if (inputs := plan.derived(_used_columns)) is not None:
        rounded, rest = primitives.take(rounded, inputs), primitives.take(rest, inputs)
    _, _, slope, root = recurrence_of(plan.options.family)
    low, high, low_rest, high_rest = (each[at] * 0.5 for each in (rounded, rest) for at in (0, 1))
    center, radius = low + high, (high - low) + (high_rest - low_rest)
    residue = (low - center * 0.5) + (high - center * 0.5) + (low_rest + high_rest) + radius * root
    return center, residue * 0.5, primitives.ones_like(radius) * slope / radius
