"""Derivatives along directions, as one more kind of value to take products of.

A value has a *plane* for each subset of the directions, taken as a bit mask: itself, differentiated
along those. A plane is computed when it is first asked for, so no graph holds an unused one.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import add

import numpy as np

from polycore.kernels.interface import Array, Direction
from polycore.lowered import recurrences
from polycore.lowered.mapping import InputMap
from polycore.lowered.primitives import Primitives
from polycore.terms.plan import Plan


class Planes:
    def __init__(self, plane: Callable[[int], Array]) -> None:
        self.plane = cache(plane)

    def __mul__(self, other: "Planes") -> "Planes":
        """Leibniz's rule. Above order 1, it holds only if the two sides share no input."""

        def plane(subset: int) -> Array:
            parts = [part for part in range(subset + 1) if part & subset == part]
            return reduce(add, (self.plane(part) * other.plane(subset - part) for part in parts))

        return Planes(plane)


class PlaneColumns:
    """The primitives that move columns, applied to every plane."""

    def __init__(self, primitives: Primitives) -> None:
        self._primitives = primitives

    def take(self, values: Planes, index: np.ndarray) -> Planes:
        return Planes(lambda subset: self._primitives.take(values.plane(subset), index))

    def columns(self, values: Planes, start: int, stop: int) -> Planes:
        return Planes(lambda subset: self._primitives.columns(values.plane(subset), start, stop))

    def concatenate(self, parts: Sequence[Planes]) -> Planes:
        held = tuple(parts)
        return Planes(lambda subset: self._primitives.concatenate([p.plane(subset) for p in held]))

    def with_ones(self, parts: Sequence[Planes]) -> Planes:
        held, primitives = tuple(parts), self._primitives

        def plane(subset: int) -> Array:
            arrays = [part.plane(subset) for part in held]
            if not subset:
                return primitives.with_ones(arrays)
            zeros = primitives.ones_like(primitives.columns(arrays[0], 0, 1)) * 0.0
            return primitives.concatenate([zeros, *arrays])

        return Planes(plane)


def factor_planes(
    inputs: InputMap, plan: Plan, x: Array, directions: Sequence[Direction], further: int = 0
) -> list[list[Planes]]:
    """The factors by degree; and then the same, differentiated by t up to `further` more times."""
    primitives, t, orders = inputs.primitives, inputs.first_factors(x), [0]
    for direction in directions:
        orders += [order + direction.order for order in orders]
    slopes = recurrences.slopes(primitives, plan, t, orders[-1] + further)
    seeds = recurrences.seeds(inputs, directions)

    @cache
    def levels(subset: int, extra: int) -> list[Array]:
        own = slopes[orders[subset] + extra]
        return recurrences.times_seed(primitives, plan, own, seeds[subset]) if subset else own

    def level(at: int, extra: int) -> Planes:
        return Planes(lambda subset: levels(subset, extra)[at])

    return [[level(at, extra) for at in range(len(slopes[0]))] for extra in range(further + 1)]
