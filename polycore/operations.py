"""The operations on arrays of any space, with any leading axes.

Whatever reaches a kernel through them passes `_checked`, by whichever route it came.
"""

import math
from collections.abc import Iterator

import numpy as np

from polycore import copies
from polycore.arrays.checks import check_points, check_shape
from polycore.arrays.spaces import HOST, Space
from polycore.kernels.cpu.horner.launch import MOST_OPERATIONS, caller, routine_for
from polycore.kernels.cpu.horner.scheme import Request
from polycore.kernels.cpu.horner.table import make_table
from polycore.kernels.interface import (
    MOST_DIRECTIONS,
    Array,
    Direction,
    GroupMoments,
    Statistics,
    Terms,
)

_FEWEST_BLOCK_ROWS = 16
# Building a routine takes as long as the sweeps take for a million rows, whatever the terms. With
# fewer rows than this in a call, over a hundred calls would be needed to make that up.
FEWEST_COMPILED_ROWS = 2**13
# With fewer terms than these, moving the numbers is most of the work for values, and the sweeps do
# that as fast as a routine.
_TERMS_FOR_AN_OUTPUT, _TERMS_FOR_AN_INPUT = 8, 2


def rows(array: Array) -> Array:
    """(..., k) as (n, k); a view wherever the layout allows."""
    if array.ndim == 2:
        return array
    if array.ndim == 1:  # quicker than reshaping
        return array[None]
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _checked(space: Space, terms: Terms) -> Terms:
    """The same terms with their arrays as matrices, if the kernels can take them."""
    plan, x, statistics, directions, domain = terms
    shape = x.shape
    if not (shape and shape[-1] == plan.n_features):
        check_points(shape, plan.n_features)
    space.check_memory("x", x)
    if statistics is not None:
        memo = statistics.memo
        if memo is None or memo.get("checked size") != plan.n_terms:
            _check_statistics(space, statistics, plan.n_terms)
    if domain is not None and domain.memo is None:
        check_shape("domain", domain.ends.shape, (2, plan.n_features))
        _check_state(space, "domain", domain.ends)
    if not directions:
        return terms if len(shape) == 2 else Terms(plan, rows(x), statistics, (), domain)
    if len(directions) > MOST_DIRECTIONS:
        raise ValueError(f"got {len(directions)} directions, expected at most {MOST_DIRECTIONS}")
    matrices: tuple[Direction, ...] = ()
    for each in directions:
        matrix = _operand(space, "the direction", each.vectors, tuple(shape), x)
        if len(shape) != 2:
            matrices += (Direction(matrix, each.order),)
    return Terms(plan, rows(x), statistics, matrices, domain) if matrices else terms


def _check_statistics(space: Space, statistics: Statistics, size: int) -> None:
    means, stds, memo = statistics
    holder = space if memo is None else HOST
    for name, vector in (("means", means), ("stds", stds)):
        if vector.shape != (size,):
            check_shape(name, vector.shape, (size,))
        _check_state(holder, name, vector)
    if memo is not None:  # they never change
        memo["checked size"] = size


def _check_state(space: Space, name: str, array: Array) -> None:
    if not space.is_float64_vector(array):
        raise TypeError(f"{name} has dtype {array.dtype}, expected contiguous float64")
    if space is not HOST:
        space.check_memory(name, array)


def _operand(space: Space, name: str, array: Array, shape: tuple[int, ...], x: Array) -> Array:
    """An array that goes with x, as a matrix."""
    if array.shape != shape:
        check_shape(name, array.shape, shape)
    if array.dtype != x.dtype:
        raise TypeError(f"{name} has dtype {array.dtype}, expected that of x, {x.dtype}")
    space.check_memory(name, array)
    return array if len(shape) == 2 else rows(array)


def _checked_weights(space: Space, terms: Terms, weights: Array) -> Array:
    if terms.x.itemsize < 4:
        raise TypeError(f"x has dtype {terms.x.dtype}, expected float32 or float64 beside weights")
    shape = len(weights) if weights.ndim else 1, terms.plan.n_terms
    return _operand(space, "weight", weights, shape, terms.x)


def _vanishes(terms: Terms) -> bool:
    """Whether there are no terms, or all are differentiated away."""
    plan, directions = terms.plan, terms.directions
    if not directions:
        return not plan.n_terms
    degree = plan.options.highest
    for each in directions:
        degree -= each.order
    return degree < 0 or not (len(plan.inputs) and plan.n_terms)


def expand(space: Space, terms: Terms, out: Array | None = None) -> Array:
    """The terms: (..., P). `out` must have a 2-D view."""
    x, n_terms = terms.x, terms.plan.n_terms
    terms = _checked(space, terms)
    if out is not None:
        target = _operand(space, "out", out, (*x.shape[:-1], n_terms), x)
    elif x.ndim == 2:
        target = out = space.empty((len(x), n_terms), x)
    else:
        target = rows(out := space.empty((*x.shape[:-1], n_terms), x))
    if terms.directions and _vanishes(terms):
        target[...] = 0
    elif n_terms and len(target):
        space.kernels.expand(terms, target)
    return out


def _gradient_array(space: Space, terms: Terms, vanishes: bool) -> Array:
    plan, x = terms.plan, terms.x
    out = space.empty(tuple(x.shape), x)
    if vanishes or len(plan.inputs) < plan.n_features:
        out[...] = 0
    return out


def pull_back(space: Space, terms: Terms, cotangent: Array, name: str = "the cotangent") -> Array:
    """The gradient by x of sum(cotangent * terms): (..., d)."""
    checked, x, plan = _checked(space, terms), terms.x, terms.plan
    cotangent = _operand(space, name, cotangent, (*x.shape[:-1], plan.n_terms), x)
    out = _gradient_array(space, terms, vanishes := _vanishes(terms))
    if len(cotangent) and len(plan.inputs) and not vanishes:
        space.kernels.pull_back(checked, cotangent, rows(out))
    return out


def part(terms: Terms, span: slice) -> Terms:
    """The terms of some rows of 2-D x."""
    directions = tuple(Direction(vectors[span], order) for vectors, order in terms.directions)
    return terms._replace(x=terms.x[span], directions=directions)


def _blocks(space: Space, terms: Terms, is_filled: bool = True) -> Iterator[tuple[slice, Array]]:
    """The terms of 2-D x, a block of rows at a time, in one reused buffer."""
    n_rows, n_terms = len(terms.x), terms.plan.n_terms
    step = max(_FEWEST_BLOCK_ROWS, space.kernels.block_size // max(n_terms, 1))
    buffer = space.empty((min(step, n_rows), n_terms), terms.x)
    for start in range(0, n_rows, step):
        span, block = slice(start, start + step), buffer[: min(step, n_rows - start)]
        yield span, expand(space, part(terms, span), block) if is_filled else block


def suits_routines(x: Array, passes: int = 1) -> bool:
    """Whether to compile for x, whose rows the sweeps would pass over so many times.

    Only the shape counts, never the calls so far, so the same call always gives the same bits.
    """
    if type(x) is not np.ndarray or x.itemsize < 4 or not x.ndim:
        return False
    caller()  # so that more rows, later on, never wait for Numba
    return x.size * passes >= FEWEST_COMPILED_ROWS * max(x.shape[-1], 1)


def by_routine(
    space: Space, terms: Terms, weights: Array, request: Request, cotangent: Array | None = None
) -> list[Array] | None:
    """Each result of a request, (..., k, d, ..., d), or None if its program is too large."""
    x, terms = terms.x, _checked(space, terms)
    weights = _checked_weights(space, terms, weights)
    inputs = [terms.x] + [each.vectors for each in terms.directions]
    if cotangent is not None:
        inputs.append(_operand(space, "the cotangent", cotangent, (*x.shape[:-1], 1), x))
    if not weights.size or terms.plan.n_terms > MOST_OPERATIONS:
        return None
    layout, table = make_table(terms, weights)
    if (routine := routine_for(terms.plan, layout, request, x.dtype)) is None:
        return None
    if not routine.has_run:
        _build_sweeps(space, part(terms, slice(1)), weights[:1], max(request.orders) > 0)
    shapes = [(*x.shape[:-1], len(weights), *x.shape[-1:] * order) for order in request.orders]
    results = [space.empty(shape, x) for shape in shapes]
    routine.run(table, len(weights), inputs, results)
    return results


def _build_sweeps(space: Space, row: Terms, weights: Array, with_gradient: bool) -> None:
    """A last batch with few rows goes to the sweeps, and must not then wait for Numba."""
    values = evaluate(space, row, weights)
    if with_gradient:
        evaluate_gradients(space, row, weights, values, for_weights=False)


def _call_by_routine(
    space: Space, terms: Terms, weights: Array, cotangent: Array | None = None
) -> Array | None:
    """`evaluate`, or with a cotangent its gradient by x, if a routine suits the call."""
    x = terms.x
    if not suits_routines(x) or weights.ndim != 2:
        return None
    for each in terms.directions:
        check_shape("the direction", each.vectors.shape, x.shape)
    if cotangent is not None:
        check_shape("the cotangent", cotangent.shape, (*x.shape[:-1], len(weights)))
    if (call := copies.reduced(terms, cotangent)) is None:
        return None
    fewest_terms = _TERMS_FOR_AN_OUTPUT * len(weights) + _TERMS_FOR_AN_INPUT * x.shape[-1]
    if terms.plan.n_terms < fewest_terms and not call.axes and call.request.partials == ((),):
        return None
    if (results := by_routine(space, call.terms, weights, call.request, call.cotangent)) is None:
        return None
    if not call.axes:
        return results[0] if cotangent is None else results[0].reshape(x.shape)
    return np.ascontiguousarray(np.moveaxis(results[0], range(-len(call.axes), 0), call.axes))


def evaluate(space: Space, terms: Terms, weights: Array) -> Array:
    """terms @ weights.T, for weights (k, P): (..., k)."""
    if (out := _call_by_routine(space, terms, weights)) is not None:
        return out
    x, terms = terms.x, _checked(space, terms)
    weights = _checked_weights(space, terms, weights)
    is_matrix = x.ndim == 2
    out = space.empty((len(x), len(weights)) if is_matrix else (*x.shape[:-1], len(weights)), x)
    if _vanishes(terms) or 0 in out.shape:
        out[...] = 0
    elif len(weights) <= space.kernels.most_fused_outputs:
        space.kernels.evaluate(terms, weights, out if is_matrix else rows(out))
    else:
        for span, block in _blocks(space, terms):
            space.matmul(block, weights.T, rows(out)[span])
    return out


def evaluate_gradients(
    space: Space,
    terms: Terms,
    weights: Array | None,
    cotangent: Array,
    for_x: bool = True,
    for_weights: bool = True,
) -> tuple[Array, Array]:
    """The gradients of sum(cotangent * evaluate) by x and by the weights; None where not wanted.

    Only that by x needs the weights.
    """
    is_only_for_x = for_x and not for_weights
    if is_only_for_x and (out := _call_by_routine(space, terms, weights, cotangent)) is not None:
        return out, None
    checked, x, n_terms = _checked(space, terms), terms.x, terms.plan.n_terms
    outputs = cotangent.shape[-1] if cotangent.ndim else 1
    if for_x:
        outputs = len(weights := _checked_weights(space, checked, weights))
    cotangent = _operand(space, "the cotangent", cotangent, (*x.shape[:-1], outputs), x)
    by_x: Array = _gradient_array(space, terms, _vanishes(terms)) if for_x else None
    by_weights: Array = None
    if for_weights:
        by_weights = _checked_weights(space, checked, space.empty((outputs, n_terms), x))
    x_rows = rows(by_x) if for_x and len(terms.plan.inputs) else None
    if len(cotangent) and 0 < outputs <= space.kernels.most_fused_outputs and not _vanishes(terms):
        if for_weights or x_rows is not None:
            space.kernels.evaluate_gradients(checked, weights, cotangent, x_rows, by_weights)
        return by_x, by_weights
    if for_weights:
        by_weights[...], share = 0, space.empty((outputs, n_terms), x)
    for span, block in _blocks(space, checked, is_filled=for_weights):
        if for_weights:
            by_weights += space.matmul(cotangent[span].T, block, share)
        if x_rows is not None:
            by_terms = space.matmul(cotangent[span], weights, block)
            x_rows[span] = pull_back(space, part(checked, span), by_terms)
    return by_x, by_weights


def measure_groups(space: Space, terms: Terms) -> GroupMoments:
    """The moments of separate groups of the rows, of which there must be one at least."""
    return space.kernels.moments(_checked(space, terms))
