"""Leave-one-out errors of nested least-squares fits, without a design matrix.

The inverse of the fits' R is a triangle, so a general matrix product would do twice the
work, and then leave several passes over its result.
"""

from typing import NamedTuple

import numpy as np

from polycore.kernels.cpu.builds import Build, Role, Sweep
from polycore.kernels.cpu.simd.lanes import exceeds, fused, times_unless_zero
from polycore.kernels.cpu.simd.pointers import (
    Pointer,
    advance,
    broadcast,
    pointer_to,
    smaller,
)
from polycore.kernels.cpu.simd.transfer import read, write
from polycore.kernels.cpu.slots import clear, fill_slots, multiply, silence_padding
from polycore.kernels.cpu.steps import Tables
from polycore.kernels.cpu.subroutines import compiled
from polycore.kernels.cpu.tiling import RowCost
from polycore.terms.plan import Plan

MOST_TERMS = 1000  # beyond which the inverse leaves the cache, and BLAS is faster
_TILE_ROWS, _GROUP = 16, 4  # so many columns of Q share each load of a term


class Nest(NamedTuple):
    """D fits, each with the leading columns of Q of the next, as the kernel's float64 tables."""

    groups: np.ndarray  # (G, 4 P): for each term, its coefficients in four columns
    lengths: np.ndarray  # (1, G): the terms after these are 0
    ends: np.ndarray  # (1, D): how many columns each fit has
    components: np.ndarray  # (k, rank)


def nest(inverse: np.ndarray, ends: np.ndarray, components: np.ndarray) -> Nest:
    """`inverse` is that of R, (P, rank)."""
    n_terms, rank = inverse.shape
    padded = np.pad(inverse, ((0, 0), (0, -rank % _GROUP)))
    groups = padded.reshape(n_terms, -1, _GROUP).swapaxes(0, 1)
    lengths = n_terms - abs(groups[:, ::-1]).max(axis=2).astype(bool).argmax(axis=1)
    tables = groups.reshape(len(groups), -1), lengths[None], ends[None], components
    return Nest(*(np.ascontiguousarray(table, np.float64) for table in tables))


@compiled
def _combine(terms: Pointer, groups: np.ndarray, lengths: np.ndarray, values: Pointer) -> None:
    for group in range(len(groups)):
        a = b = c = d = broadcast(terms, 0.0)
        coef = pointer_to(groups, group, 0)
        for i in range(int(lengths[0, group])):
            a, b = fused(terms[i], coef[0], a), fused(terms[i], coef[1], b)
            c, d = fused(terms[i], coef[2], c), fused(terms[i], coef[3], d)
            coef = advance(coef, _GROUP)
        values[0], values[1], values[2], values[3] = a, b, c, d
        values = advance(values, _GROUP)


@compiled
def leave_one_out(
    slots: Pointer,
    directions: object,
    operands: tuple[np.ndarray, ...],
    tables: Tables,
    share: tuple[int, int, int],
) -> None:
    x, last_residuals, w, groups, lengths, ends, components, least, is_summed, sums = operands
    start, stop, worker = share
    n_terms, n_fits, k = groups.shape[1] // _GROUP, ends.shape[1], len(components)
    terms = advance(slots, tables.n_slots)
    values = advance(terms, n_terms)
    slack = advance(values, _GROUP * len(groups))
    totals, residuals = advance(slack, n_fits), advance(slack, 2 * n_fits)
    weight, flag = advance(residuals, k), advance(residuals, k + 1)
    clear(totals, n_fits)
    for row in range(start, stop, _TILE_ROWS):
        rows = smaller(_TILE_ROWS, stop - row)
        fill_slots(slots, x, row, rows, tables)
        multiply(slots, advance(tables.steps, tables.outputs_start), n_terms, terms)
        _combine(terms, groups, lengths, values)
        read(w, row, rows, 0, 1, weight)
        silence_padding(weight, 1, rows)
        squares, first = broadcast(slots, 0.0), 0
        for fit in range(n_fits):
            for i in range(first, int(ends[0, fit])):
                squares = fused(values[i], values[i], squares)
            slack[fit], first = broadcast(slots, 1.0) - squares * weight[0], int(ends[0, fit])
        flag[0] = exceeds(slack[n_fits - 1], broadcast(slots, least[0, 0]))
        write(is_summed, row, rows, 0, 1, flag)
        read(last_residuals, row, rows, 0, k, residuals)
        for fit in range(n_fits - 1, -1, -1):
            squares = broadcast(slots, 0.0)
            for target in range(k):
                residual = residuals[target]
                for i in range(int(ends[0, fit]), first):
                    residual = fused(values[i], components[target, i], residual)
                residuals[target], squares = residual, fused(residual, residual, squares)
            misses, first = squares / (slack[fit] * slack[fit]), int(ends[0, fit])
            totals[fit] = totals[fit] + times_unless_zero(weight[0] * flag[0], misses)
    write(sums[worker], 0, _TILE_ROWS, 0, n_fits, totals)


_FLOAT64 = np.dtype(np.float64)
_SWEEP = Sweep(leave_one_out, (*[Role.GIVEN] * 3, *[Role.WEIGHTS] * 5, Role.RESULT, Role.SUMS))


def squared_misses(
    plan: Plan,
    mapping: np.ndarray,
    fits: Nest,
    x: np.ndarray,
    residuals: np.ndarray,
    w: np.ndarray,
    least: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Σ w (r / (1 - h))² for each fit, and which rows are in it: those whose 1 - h exceeds `least`.

    `residuals`, (n, k), are the last fit's, and `w` is (n, 1).
    """
    n_fits, (k, rank) = fits.ends.size, fits.components.shape
    values = plan.n_slots + plan.n_terms + rank + _GROUP + 2 * n_fits + k + 2
    build = Build(_SWEEP, plan, RowCost(rank // 4 + 4, values), _FLOAT64, _FLOAT64, _TILE_ROWS)
    is_summed, sums = np.empty((len(x), 1)), np.empty((build.count_workers(x), _TILE_ROWS, n_fits))
    operands = x, residuals, w, *fits, np.full((1, 1), least), is_summed, sums
    build.run(None, (), operands, len(sums), np.ascontiguousarray(mapping))
    return sums.sum(axis=(0, 1)), is_summed[:, 0] != 0
