"""The lowered form: the plan written with a framework's own gather, multiply and concatenate.

It serves wherever a foreign kernel cannot: export, XLA, nested derivatives and other devices. It
multiplies in the kernels' order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from polycore.kernels.interface import Array
from polycore.terms.plan import Plan, unroll


class Primitives(NamedTuple):
    """A framework's operations. The first two act on the last axis."""

    take: Callable[[Array, Array], Array]
    concatenate: Callable[[list[Array]], Array]
    ones_like: Callable[[Array], Array]
    alias: Callable[[Array], Array] = lambda values: values  # for the second t in t * t


class Recipe(NamedTuple):
    """Plain Python data, and a flat list of tables for the framework to turn into constants.

    `steps` names the tables by their position; None stands for a step that is not needed.
    """

    steps: tuple[Any, ...]
    tables: tuple[np.ndarray, ...]


def make_recipe(plan: Plan, dtype: DTypeLike) -> Recipe:
    tables: list[np.ndarray] = []

    def table(array: np.ndarray) -> int:
        tables.append(np.ascontiguousarray(array))
        return len(tables) - 1

    members = plan.inputs
    inputs = table(members) if len(members) < plan.n_features else None
    mapping = tuple(map(table, plan.mapping(dtype))) if plan.options.domain else None
    levels = []
    for degree, (growth, decay) in enumerate(plan.recurrence(dtype).tolist()[2:], start=2):
        stays = np.isin(members, plan.factors[plan.factors[:, 1] == degree, 0])
        members = members[stays]
        levels.append((growth, decay, None if stays.all() else table(np.flatnonzero(stays))))
    products = [tuple(map(table, unroll(runs))) for runs in (*plan.stages, plan.outputs)]
    return Recipe((inputs, mapping, tuple(levels), tuple(products)), tuple(tables))


def expand(
    primitives: Primitives,
    steps: tuple[Any, ...],
    table: Callable[[int], Array],
    x: Array,
    statistics: tuple[Array, Array] | None = None,
) -> Array:
    """The terms of float x. `table(i)` is table i of the recipe; `statistics` are (means, stds)."""
    take, concatenate, ones_like, alias = primitives
    inputs, mapping, levels, products = steps
    t = x if inputs is None else take(x, table(inputs))
    if mapping is not None:
        t = (t - table(mapping[0]) - table(mapping[1])) * table(mapping[2])

    parts = [ones_like(x[..., :1]), t]
    before, last = None, alias(t)
    for growth, decay, stays in levels:
        if stays is not None:
            t, last = take(t, table(stays)), take(last, table(stays))
            before = None if before is None else take(before, table(stays))
        level = t * last
        if decay:
            level = level * growth - (decay if before is None else before * decay)
        before, last = last, level
        parts.append(level)

    for left, right in products:
        slots = concatenate(parts)
        parts = [slots, take(slots, table(left)) * take(slots, table(right))]
    if statistics is None:
        return parts[1]
    return (parts[1] - statistics[0]) * (1 / statistics[1])
