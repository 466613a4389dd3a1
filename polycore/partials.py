"""Partial derivatives of the terms, as derivatives along the axes."""

import itertools
from collections import Counter
from collections.abc import Iterable

from polycore import operations
from polycore.arrays.checks import check_points
from polycore.arrays.spaces import Space
from polycore.kernels.cpu.horner.scheme import By, Request
from polycore.kernels.interface import MOST_DIRECTIONS, Array, Direction, Terms
from polycore.operations import rows
from polycore.terms.options import is_sequence, whole_number

_SMALL_JOB = 2**12  # values, below which a call costs more than copying its rows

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


def _direction(space: Space, x: Array, columns: int | slice | list[int], order: int) -> Direction:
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
    """Every partial derivative of one order: (..., P, d, ..., d). In memory, each lies apart."""
    plan, x = terms.plan, terms.x
    check_points(x.shape, d := plan.n_features)
    terms = terms._replace(x=rows(x))
    out = space.empty((*[d] * order, len(terms.x), plan.n_terms), x)
    is_small = len(terms.x) * max(plan.n_terms, d) < _SMALL_JOB
    if is_small and 1 < d == len(plan.inputs) <= plan.n_terms:
        _on_copies(space, terms, order, out)
    else:
        if len(plan.inputs) < d:
            out[...] = 0
        for by in itertools.combinations_with_replacement(plan.inputs.tolist(), order):
            derivative(space, terms, Counter(by), out[by])
            for twin in set(itertools.permutations(by)) - {by}:
                out[twin] = out[by]
    shaped = out.reshape(*[d] * order, *x.shape[:-1], plan.n_terms)
    return shaped.transpose(*range(order, shaped.ndim), *range(order))


def _on_copies(space: Space, terms: Terms, order: int, out: Array) -> None:
    """All the derivatives in one call, on a copy of the rows for each."""
    x, d = terms.x, terms.plan.n_features
    copies, *units = (space.empty((*[d] * order, *x.shape), x) for _ in range(order + 1))
    copies[...] = x
    for axis, unit in enumerate(units):
        unit[...] = 0
        for column in range(d):
            unit[*[slice(None)] * axis, column, ..., column] = 1
    directions = tuple(map(Direction, units))
    operations.expand(space, terms._replace(x=copies, directions=directions), out)


def of_sums(space: Space, terms: Terms, weights: Array, request: Request) -> list[Array]:
    """The derivatives of `terms @ weights.T` that a request asks for, each (..., k, d, ..., d)."""
    x, d = terms.x, terms.plan.n_features
    check_points(x.shape, d)
    is_compiled = operations.suits_routines(x, d ** max(request.orders))
    if is_compiled and (results := operations.by_routine(space, terms, weights, request)):
        return results
    results = []
    for order in request.orders:
        out = space.empty((*x.shape[:-1], len(weights), *[d] * order), x)
        _fill_derivatives(space, _differentiated(space, terms, request.partials), weights, out)
        results.append(out)
    return results


def _differentiated(space: Space, terms: Terms, partials: tuple[By, ...]) -> Terms:
    """The terms after one partial derivative, or after a sum of several in one input each."""
    if len(partials) > 1:
        orders = [([by[0] for by in partials], len(partials[0]))]
    else:
        orders = [([column], order) for column, order in Counter(partials[0]).items()]
    added = tuple(_direction(space, terms.x, *each) for each in orders)
    return terms._replace(directions=terms.directions + added)


def _fill_derivatives(space: Space, terms: Terms, weights: Array, out: Array) -> None:
    """All the derivatives of one order, which is the number of axes that `out` has after k."""
    x, d, order = terms.x, terms.plan.n_features, out.ndim - terms.x.ndim
    if order == 0:
        out[...] = operations.evaluate(space, terms, weights)
    elif order == 1 and len(weights) < d:  # then a gradient for each output takes fewer sweeps
        ones = _direction(space, x[..., :1], [0], 1).vectors
        for output in range(len(weights)):
            out[..., output, :] = operations.evaluate_gradients(
                space, terms, weights[output : output + 1], ones, for_weights=False
            )[0]
    else:
        out[...] = 0
        for column in terms.plan.inputs.tolist():
            along = _differentiated(space, terms, ((column,),))
            _fill_derivatives(space, along, weights, out[..., column])
            if order == 2:  # the two orders of differentiation round differently
                out[..., column, :column] = out[..., :column, column]
