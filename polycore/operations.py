"""The operations, for checked arrays in any space: leading axes, allocation, and blocks for BLAS.

Operands share x's dtype and device. `scaling` is None, or standardization in the form that the
space's kernels read.
"""

import math
from collections.abc import Iterator
from typing import Any

from polycore.arrays.spaces import Array, Space
from polycore.terms.plan import Plan

_FEWEST_BLOCK_ROWS = 16


def rows(array: Array) -> Array:
    """(..., k) as (n, k); a view wherever the layout allows."""
    if array.ndim == 2:
        return array
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _fill(
    space: Space, kernel: str, plan: Plan, scaling: Any, width: int, x: Array, *others: Array
) -> Array:
    if x.ndim != 2:
        out = space.empty((*x.shape[:-1], width), x)
        points, target = rows(x), rows(out)
    else:  # the usual case, which is worth a sixth of a small call
        points, target = x, (out := space.empty((x.shape[0], width), x))
    if width and points.shape[0]:
        space.launch(kernel, plan, scaling, points, *others, target)
    return out


def expand(space: Space, plan: Plan, scaling: Any, x: Array) -> Array:
    return _fill(space, "forward", plan, scaling, plan.n_terms, x)


def expand_into(space: Space, plan: Plan, scaling: Any, x: Array, out: Array) -> None:
    """`out` must have a 2-D view."""
    if 0 not in out.shape:
        space.launch("forward", plan, scaling, rows(x), rows(out))


def jvp(space: Space, plan: Plan, scaling: Any, x: Array, v: Array) -> Array:
    return _fill(space, "jvp", plan, scaling, plan.n_terms, x, rows(v))


def _gradient_array(space: Space, plan: Plan, x: Array) -> Array:
    out = space.empty(tuple(x.shape), x)
    if len(plan.inputs) < plan.n_features:
        out[...] = 0
    return out


def vjp(space: Space, plan: Plan, scaling: Any, x: Array, g: Array) -> Array:
    out = _gradient_array(space, plan, x)
    if 0 not in x.shape and len(plan.inputs):
        space.launch("vjp", plan, scaling, rows(x), rows(g), rows(out))
    return out


def jacobian(space: Space, plan: Plan, scaling: Any, x: Array) -> Array:
    """One JVP for each input, laid out so that each writes whole rows."""
    d = plan.n_features
    out = space.empty((*x.shape[:-1], d, plan.n_terms), x)
    if 0 in out.shape:
        return out.swapaxes(-1, -2)
    points, targets = rows(x), out.reshape(-1, d, plan.n_terms)
    # Small blocks take all inputs in one call, on copies of each row.
    step = max(1, space.block_size // (d * d))
    if d * d <= space.block_size:
        for start in range(0, len(points), step):
            block = points[start : start + step]
            copies, units = (space.empty((len(block), d, d), x) for _ in range(2))
            copies[...], units[...] = block[:, None], 0
            units.reshape(-1, d * d)[:, :: d + 1] = 1
            target = rows(targets[start : start + step])
            space.launch("jvp", plan, scaling, rows(copies), rows(units), target)
    else:
        unit = space.empty(tuple(points.shape), x)
        unit[...] = 0
        for column in range(d):
            unit[:, column] = 1
            space.launch("jvp", plan, scaling, points, unit, targets[:, column])
            unit[:, column] = 0
    return out.swapaxes(-1, -2)


def term_blocks(space: Space, plan: Plan, scaling: Any, x: Array) -> Iterator[tuple[slice, Array]]:
    """The terms of 2-D x, a block of rows at a time, in one reused buffer."""
    step = max(_FEWEST_BLOCK_ROWS, space.block_size // max(plan.n_terms, 1))
    buffer = space.empty((min(step, len(x)), plan.n_terms), x)
    for start in range(0, len(x), step):
        span = slice(start, start + step)
        terms = buffer[: min(step, len(x) - start)]
        expand_into(space, plan, scaling, x[span], terms)
        yield span, terms


def evaluate(space: Space, plan: Plan, scaling: Any, x: Array, weights: Array) -> Array:
    """expand(x) @ weights.T, for float32 or float64."""
    if len(weights) <= space.most_fused_outputs:
        return _fill(space, "evaluate", plan, scaling, len(weights), x, weights)
    out = space.empty((*x.shape[:-1], len(weights)), x)
    for span, terms in term_blocks(space, plan, scaling, rows(x)):
        space.xp.matmul(terms, weights.T, out=rows(out)[span])
    return out


def evaluate_vjp(
    space: Space, plan: Plan, scaling: Any, x: Array, weights: Array, g: Array, wanted: Any
) -> tuple[Array | None, Array | None]:
    """The gradients of `evaluate` for x and for the weights, as the pair `wanted` asks."""
    for_x = _gradient_array(space, plan, x) if wanted[0] else None
    for_weights = space.empty(tuple(weights.shape), weights) if wanted[1] else None
    x, g, x_rows = rows(x), rows(g), None if for_x is None else rows(for_x)
    if len(x) and 0 < len(weights) <= space.most_fused_outputs and plan.n_terms:
        sums = space.launch("evaluate_vjp", plan, scaling, x, weights, g, x_rows, wanted[1])
        if for_weights is not None:
            for_weights[...] = space.xp.asarray(sums, device=x.device)
        return for_x, for_weights
    if for_weights is not None:
        for_weights[...], share = 0, space.empty(tuple(weights.shape), weights)
    for span, terms in term_blocks(space, plan, scaling, x):
        if for_weights is not None:
            for_weights += space.xp.matmul(g[span].T, terms, out=share)
        if x_rows is not None:
            owed = space.xp.matmul(g[span], weights, out=terms)
            x_rows[span] = vjp(space, plan, scaling, x[span], owed)
    return for_x, for_weights
