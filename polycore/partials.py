"""Partial derivatives of the terms, as derivatives along the axes."""

import itertools
from collections import Counter
from collections.abc import Iterable

from polycore import operations
from polycore.arrays.checks import check_points
from polycore.arrays.spaces import Space
from polycore.kernels.interface import MOST_DIRECTIONS, Array, Direction, Terms
from polycore.operations import rows
from polycore.terms.options import is_sequence, whole_number

Orders = dict[int, int]  # how often to differentiate by each input


def parse_by(by: Iterable[int], n_features: int) -> Orders:
    """Checks a derivative that a user wrote like a term."""
    if not is_sequence(by):
        raise TypeError(f"by must be a tuple of columns, such as (0, 0, 2), got {by!r}")
    orders = Counter(whole_number("a column in by", column, 0) for column in by)
    if orders and max(orders) >= n_features:
        raise ValueError(f"by has the unknown column {max(orders)}; expected 0 to {n_features - 1}")
    if len(orders) > MOST_DIRECTIONS:
        raise ValueError(
            f"by has {len(orders)} distinct inputs, expected at most {MOST_DIRECTIONS}"
        )
    return dict(sorted(orders.items()))


def _direction(space: Space, x: Array, columns: int | slice, order: int) -> Direction:
    """Ones in those columns of every row, with no memory for each row."""
    vector = space.empty((x.shape[-1],), x)
    vector[...] = 0
    vector[columns] = 1
    return Direction(space.broadcast(vector, tuple(x.shape)), order)


def derivative(space: Space, terms: Terms, orders: Orders, out: Array | None = None) -> Array:
    """One partial derivative of every term: (..., P)."""
    check_points(terms.x.shape, terms.plan.n_features)
    directions = tuple(_direction(space, terms.x, *each) for each in orders.items())
    return operations.expand(space, terms._replace(directions=directions), out)


def laplacian(space: Space, terms: Terms) -> Array:
    check_points(terms.x.shape, terms.plan.n_features)
    direction = _direction(space, terms.x, slice(None), 2)
    return operations.expand(space, terms._replace(directions=(direction,)))


def all_of_order(space: Space, terms: Terms, order: int) -> Array:
    """Every partial derivative of one order: (..., d, ..., d, P), so that each fills whole rows."""
    plan, x = terms.plan, terms.x
    check_points(x.shape, d := plan.n_features)
    out = space.empty((*x.shape[:-1], *[d] * order, plan.n_terms), x)
    if 0 in out.shape:
        return out
    terms, targets = terms._replace(x=rows(x)), out.reshape(-1, *out.shape[-order - 1 :])
    if len(plan.inputs) == d <= plan.n_terms and d ** (order + 1) <= space.kernels.block_size:
        _on_copies(space, terms, order, targets)
        return out
    if len(plan.inputs) < d:
        out[...] = 0
    for by in itertools.product(plan.inputs.tolist(), repeat=order):
        derivative(space, terms, Counter(by), targets[:, *by])
    return out


def _on_copies(space: Space, terms: Terms, order: int, targets: Array) -> None:
    """All of a block's derivatives in one call, on a copy of its rows for each."""
    x, d = terms.x, terms.plan.n_features
    step = min(space.kernels.block_size // d ** (order + 1), len(x))
    copies, *units = (space.empty((step, *[d] * order, d), x) for _ in range(order + 1))
    for axis, unit in enumerate(units, start=1):
        unit[...] = 0
        for column in range(d):
            unit[*[slice(None)] * axis, column, ..., column] = 1
    for start in range(0, len(x), step):
        count = len(block := x[start : start + step])
        copies[:count] = block.reshape(count, *[1] * order, d)
        directions = tuple(Direction(unit[:count]) for unit in units)
        repeated = Terms(terms.plan, copies[:count], terms.statistics, directions)
        operations.expand(space, repeated, targets[start : start + step])
