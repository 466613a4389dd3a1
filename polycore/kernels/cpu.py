"""Launching the CPU kernels.

Operands are 2-D NumPy arrays of any layout with at least one row, all float32 or all float64.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types

from polycore.kernels import precise, sweeps, threads
from polycore.kernels.compiled import Kernel
from polycore.kernels.lanes import ALIGNMENT, Lanes, smaller, values_in
from polycore.kernels.program import TILE_ROWS, make_program
from polycore.plan import Plan
from polycore.scaling import Scaling

_FLOAT64 = np.dtype(np.float64)
_FEWEST_TILED_ROWS = 16
_FEWEST_ROWS_WITH_STATE = 1024
_MOST_TILE_BYTES = 2**20
# Rows this wide, in runs this long, vectorize well alone, and are written in memory order.
_WIDE_ROW, _LONG_RUN = 2**14, 48


def forward(plan: Plan, scaling: Scaling | None, x: np.ndarray, out: np.ndarray) -> None:
    _Launch(plan, scaling, x, by_column=out.strides[0] < out.strides[1]).run(
        sweeps.forward, (x, out), slot_sets=1
    )


def jvp(plan: Plan, scaling: Scaling | None, x: np.ndarray, v: np.ndarray, out: np.ndarray) -> None:
    _Launch(plan, scaling, x).run(sweeps.jvp, (x, v, out), slot_sets=2)


def vjp(plan: Plan, scaling: Scaling | None, x: np.ndarray, g: np.ndarray, out: np.ndarray) -> None:
    """Leaves the columns of unused inputs as they are."""
    _Launch(plan, scaling, x).run(sweeps.vjp, (x, g, out), slot_sets=2)


def evaluate(
    plan: Plan, scaling: Scaling | None, x: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """out = terms @ weights.T"""
    launch = _Launch(plan, scaling, x, passes=len(weights))
    operands = (x, np.ascontiguousarray(weights, launch.dtype), out)
    launch.run(sweeps.evaluate, operands, slot_sets=1, extra=len(weights))


def evaluate_vjp(
    plan: Plan,
    scaling: Scaling | None,
    x: np.ndarray,
    weights: np.ndarray,
    g: np.ndarray,
    out: np.ndarray | None,
    for_weights: bool,
) -> np.ndarray:
    """Writes the gradient of `evaluate` for x as `vjp` does, and returns that for the weights."""
    launch = _Launch(plan, scaling, x, passes=2 * len(weights))
    sums = np.zeros((launch.workers if for_weights else 0, *weights.shape))
    weights = np.ascontiguousarray(weights, launch.dtype)
    operands = (x, weights, g, x[:0] if out is None else out, sums)
    launch.run(sweeps.evaluate_vjp, operands, slot_sets=2, extra=len(weights))
    return sums.sum(axis=0)


def moments(plan: Plan, scaling: Scaling | None, x: np.ndarray) -> tuple[np.ndarray, ...]:
    """Float64 moments of separate groups of rows.

    Returns counts (groups, 1), then means, sums of squared deviations and the largest distance
    from a running mean that starts at 0, each (groups, P).
    """
    launch = _Launch(plan, scaling, x, passes=3, state=3 * plan.n_terms)
    state = np.empty((launch.workers, launch.rows, 3 * plan.n_terms + 1))
    launch.run(sweeps.moments, (x, state), slot_sets=1, extra=3 * plan.n_terms + 2)
    groups = state.reshape(-1, state.shape[2])
    return groups[:, -1:], *np.split(groups[:, :-1], 3, axis=1)


def precise_values(plan: Plan, mapping: np.ndarray, x: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """`evaluate` in twice the precision of float64. See `polycore.kernels.precise`."""
    out = np.empty((len(x), len(coef)))
    _run_precise(plan, mapping, x, coef, x[:0], x[:0], out)
    return out


def precise_gradient(
    plan: Plan, mapping: np.ndarray, x: np.ndarray, coef: np.ndarray, y: np.ndarray, w: np.ndarray
) -> np.ndarray:
    """Shares of (w * (y - values)).T @ terms, shaped (shares, *coef.shape)."""
    return _run_precise(plan, mapping, x, coef, y, w, np.empty((0, 0))).reshape(-1, *coef.shape)


def _run_precise(
    plan: Plan,
    mapping: np.ndarray,
    x: np.ndarray,
    coef: np.ndarray,
    y: np.ndarray,
    *rest: np.ndarray,
) -> np.ndarray:
    program, rows = plan.derived(make_program, _FLOAT64, False), precise.TILE_ROWS
    work = 2 * len(x) * coef.size
    workers = min(threads.count_workers(work), -(-len(x) // rows))
    sums = np.empty((workers, rows, coef.size if y.size else 0))
    values = 2 * (plan.n_slots + plan.n_terms) + 2 * len(coef) + 1 + sums.shape[2]
    scratch = np.empty((workers, values * rows * 8 + ALIGNMENT), np.uint8)
    tables = program.steps, program.recurrence, np.ascontiguousarray(mapping), program.no_scaling
    operands = x, np.ascontiguousarray(coef), y, *rest, sums
    _compile(precise.evaluate, _FLOAT64, _FLOAT64, rows)(
        (*tables, scratch, *operands), workers, work
    )
    return sums


def _operand_types(kernel: Any, stored: Any, computed: Any) -> tuple[Any, ...]:
    given, result = types.Array(stored, 2, "A", readonly=True), types.Array(stored, 2, "A")
    weights, sums = types.Array(computed, 2, "C", readonly=True), types.float64[:, :, ::1]
    return {
        sweeps.forward: (given, result),
        sweeps.jvp: (given, given, result),
        sweeps.vjp: (given, given, result),
        sweeps.evaluate: (given, weights, result),
        sweeps.evaluate_vjp: (given, weights, given, result, sums),
        sweeps.moments: (given, sums),
        precise.evaluate: (given, weights, given, given, result, sums),
    }[kernel]


def _suits_tiles(plan: Plan, tile_bytes: int, work: int, by_column: bool) -> bool:
    if work < threads.PARALLEL_WORK:
        # Lenient, so that raising the degree on small data does not call for another build.
        return tile_bytes <= 8 * _MOST_TILE_BYTES
    if by_column:  # a row at a time would touch a cache line for every value
        return tile_bytes <= max(8 * _MOST_TILE_BYTES, work // 8)
    has_long_runs = plan.n_terms >= max(_WIDE_ROW, _LONG_RUN * len(plan.outputs))
    return tile_bytes <= _MOST_TILE_BYTES and not has_long_runs


class _Launch:
    """The precision, the tiling and the threads for one call."""

    __slots__ = ("dtype", "program", "rows", "scaling", "stored", "work", "workers")

    def __init__(
        self,
        plan: Plan,
        scaling: Scaling | None,
        x: np.ndarray,
        passes: int = 1,
        state: int = 0,
        by_column: bool = False,
    ) -> None:
        """`passes` is the cost of a term, and `state` the running float64 values of a lane."""
        self.stored, self.scaling, n_rows = x.dtype, scaling, len(x)
        self.dtype = _FLOAT64 if state or (scaling and scaling.needs_float64) else x.dtype
        work = n_rows * plan.n_terms
        fewest = _FEWEST_ROWS_WITH_STATE if state else _FEWEST_TILED_ROWS
        tile_bytes = (plan.n_slots + state) * TILE_ROWS * self.dtype.itemsize
        tiled = n_rows >= fewest and _suits_tiles(plan, tile_bytes, work, by_column)
        self.rows = TILE_ROWS if tiled else 1
        self.program = plan.derived(make_program, self.dtype, tiled, tiled and by_column)
        self.work = work * passes
        self.workers = min(threads.count_workers(self.work), -(-n_rows // self.rows))

    def run(self, kernel: Any, operands: tuple[Any, ...], slot_sets: int, extra: int = 0) -> None:
        steps, recurrence, mapping, no_scaling, n_slots, panel = self.program
        table = self.scaling.table(self.dtype) if self.scaling else no_scaling
        size = (slot_sets * n_slots + panel + extra) * self.rows * self.dtype.itemsize
        scratch = np.empty((self.workers, size + ALIGNMENT), np.uint8)
        compiled = _compile(kernel, self.stored, self.dtype, self.rows)
        compiled((steps, recurrence, mapping, table, scratch, *operands), self.workers, self.work)


@cache
def _compile(kernel: Any, stored: np.dtype, dtype: np.dtype, rows: int) -> Kernel:
    computed = numba.from_dtype(dtype)
    kind = Lanes(computed, rows) if rows > 1 else computed
    operands = _operand_types(kernel, numba.from_dtype(stored), computed)
    table = types.Array(computed, 2, "C")
    tables = (types.int64[:, ::1], table, table, table)

    def run_share(arguments: Any, worker: int, workers: int) -> None:
        tables, scratch, operands = arguments[:4], arguments[4], arguments[5:]
        n_rows = operands[0].shape[0]
        tiles = (n_rows + rows - 1) // rows
        start = tiles * worker // workers * rows
        stop = smaller(tiles * (worker + 1) // workers * rows, n_rows)
        kernel(values_in(kind, scratch, worker), operands, tables, start, stop, worker)

    name = f"{kernel.__name__}_{stored}_{dtype}_{rows}"
    return Kernel(run_share, name, (*tables, types.uint8[:, ::1], *operands))
