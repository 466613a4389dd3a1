"""Launching the CPU kernels.

Operands are 2-D NumPy arrays of any layout with at least one row, all of one float type.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types

from polycore.kernels.cpu import precise, sweeps, threads
from polycore.kernels.cpu.compiled import Kernel
from polycore.kernels.cpu.program import Step, Tables, make_steps
from polycore.kernels.cpu.simd.lanes import Lanes
from polycore.kernels.cpu.simd.pointers import (
    ALIGNMENT,
    PANEL_SLACK,
    columns_in_panel,
    keep_rolled,
    records_in,
    smaller,
    values_in,
)
from polycore.kernels.cpu.simd.storage import STORED_TYPES
from polycore.kernels.cpu.tiling import Demand, tile_rows
from polycore.statistics.scaling import Scaling
from polycore.terms.plan import Plan

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def forward(plan: Plan, scaling: Scaling | None, x: np.ndarray, out: np.ndarray) -> None:
    row_stride, column_stride = out.strides
    order = "F" if row_stride < column_stride else "C" if x.flags.c_contiguous else ""
    _launch(sweeps.forward, plan, scaling, x, 0, order).run(scaling, (x, out))


def jvp(plan: Plan, scaling: Scaling | None, x: np.ndarray, v: np.ndarray, out: np.ndarray) -> None:
    order = "C" if x.flags.c_contiguous and v.flags.c_contiguous else ""
    _launch(sweeps.jvp, plan, scaling, x, 0, order).run(scaling, (x, v, out))


def vjp(plan: Plan, scaling: Scaling | None, x: np.ndarray, g: np.ndarray, out: np.ndarray) -> None:
    """Leaves the columns of unused inputs as they are."""
    _launch(sweeps.vjp, plan, scaling, x).run(scaling, (x, g, out))


def evaluate(
    plan: Plan, scaling: Scaling | None, x: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """out = terms @ weights.T"""
    launch = _launch(sweeps.evaluate, plan, scaling, x, len(weights))
    launch.run(scaling, (x, np.ascontiguousarray(weights, launch.dtype), out))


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
    launch = _launch(sweeps.evaluate_vjp, plan, scaling, x, len(weights))
    workers = launch.count_workers(x)
    sums = np.zeros((workers if for_weights else 0, *weights.shape))
    weights = np.ascontiguousarray(weights, launch.dtype)
    launch.run(scaling, (x, weights, g, x[:0] if out is None else out, sums), workers)
    return sums.sum(axis=0)


def moments(plan: Plan, scaling: Scaling | None, x: np.ndarray) -> tuple[np.ndarray, ...]:
    """Float64 moments of separate groups of rows.

    Returns counts (groups, 1), then means, sums of squared deviations and the largest distance
    from a running mean that starts at 0, each (groups, P).
    """
    launch, n_terms = _launch(sweeps.moments, plan, scaling, x), plan.n_terms
    state = np.empty((launch.count_workers(x), launch.rows, 3 * n_terms + 1))
    launch.run(scaling, (x, state), len(state))
    groups = state.reshape(-1, state.shape[2])
    return groups[:, -1:], *(groups[:, at * n_terms : (at + 1) * n_terms] for at in range(3))


def precise_values(plan: Plan, mapping: np.ndarray, x: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """`evaluate` in twice the precision of float64. See `polycore.kernels.cpu.precise`."""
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
    n_sums = coef.size if y.size else 0
    values = 2 * (plan.n_slots + plan.n_terms) + 2 * len(coef) + 1 + n_sums
    demand = Demand(2 * len(coef), values)
    launch = _Launch(precise.evaluate, plan, demand, _FLOAT64, _FLOAT64, precise.TILE_ROWS)
    launch.mapping = np.ascontiguousarray(mapping)
    sums = np.empty((launch.count_workers(x), launch.rows, n_sums))
    launch.run(None, (x, np.ascontiguousarray(coef), y, *rest, sums), len(sums))
    return sums


class _Launch:
    """A compiled kernel with its tables, for calls on one plan that are alike."""

    def __init__(
        self, kernel: Any, plan: Plan, demand: Demand, stored: np.dtype, dtype: np.dtype, rows: int
    ) -> None:
        panel = columns_in_panel(rows, dtype.itemsize)
        self.dtype, self.rows = dtype, rows
        self._steps, self._recurrence = (
            plan.derived(make_steps, panel),
            plan.derived(Plan.recurrence, dtype),
        )
        self.mapping, self._no_scaling = plan.mapping(dtype), np.empty((2, 0), dtype)
        self._scratch_bytes = (
            demand.values + panel + PANEL_SLACK
        ) * rows * dtype.itemsize + ALIGNMENT
        self._row_work = demand.passes * plan.n_terms + len(plan.inputs)
        self._kernel = _compile(kernel, stored, dtype, rows)

    def count_workers(self, x: np.ndarray) -> int:
        return min(threads.count_workers(len(x) * self._row_work), -(-len(x) // self.rows))

    def run(self, scaling: Scaling | None, operands: tuple[Any, ...], workers: int = 0) -> None:
        work = len(operands[0]) * self._row_work
        workers = workers or (
            1 if work < threads.PARALLEL_WORK else self.count_workers(operands[0])
        )
        table = scaling.table(self.dtype) if scaling else self._no_scaling
        scratch = np.empty((workers, self._scratch_bytes), np.uint8)
        self._kernel(
            (self._steps, self._recurrence, self.mapping, table, scratch, *operands), workers, work
        )


def _launch(
    kernel: Any,
    plan: Plan,
    scaling: Scaling | None,
    x: np.ndarray,
    outputs: int = 0,
    order: str = "",
) -> _Launch:
    is_double = scaling is not None and scaling.needs_float64
    return plan.derived(_prepare, kernel, x.dtype, is_double, len(x).bit_length(), outputs, order)


def _prepare(
    plan: Plan,
    kernel: Any,
    stored: np.dtype,
    is_double: bool,
    row_bits: int,
    outputs: int,
    order: str,
) -> _Launch:
    """It serves every number of rows with so many binary digits."""
    slots, terms = plan.n_slots, plan.n_terms
    demand = {
        sweeps.forward: Demand(1, slots, order),
        sweeps.jvp: Demand(1, 2 * slots, order),
        sweeps.vjp: Demand(1, 2 * slots),
        sweeps.evaluate: Demand(outputs, slots + outputs),
        sweeps.evaluate_vjp: Demand(2 * outputs, 2 * slots + outputs),
        sweeps.moments: Demand(3, slots + 3 * terms + 2, has_state=True),
    }[kernel]
    dtype = _FLOAT64 if is_double or demand.has_state or stored == _FLOAT64 else _FLOAT32
    rows = tile_rows(plan, demand, dtype.itemsize, 2 ** (row_bits - 1))
    return _Launch(kernel, plan, demand, stored, dtype, rows)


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


@cache
def _compile(kernel: Any, stored: np.dtype, dtype: np.dtype, rows: int) -> Kernel:
    computed, element = numba.from_dtype(dtype), STORED_TYPES[stored.name]
    kind = Lanes(computed, rows) if rows > 1 else computed
    operands = _operand_types(kernel, element, computed)
    table = types.Array(computed, 2, "C")

    def run_share(arguments: Any, worker: int, workers: int) -> None:
        table, recurrence, mapping, scaling, scratch = arguments[:5]
        operands = arguments[5:]
        slots, steps = values_in(kind, scratch, worker), records_in(Step, table)
        keep_rolled(slots)
        first, second, third, end, n_slots = steps[0]
        tables = Tables(steps, first, second, third, end, n_slots, recurrence, mapping, scaling)
        n_rows = operands[0].shape[0]
        tiles = (n_rows + rows - 1) // rows
        start = tiles * worker // workers * rows
        stop = smaller(tiles * (worker + 1) // workers * rows, n_rows)
        kernel(slots, operands, tables, start, stop, worker)

    arguments = types.int64[:, ::1], table, table, table, types.uint8[:, ::1], *operands
    # Counting references to the arrays would be a tenth of a small call.
    return Kernel(run_share, f"{kernel.__name__}_{element}_{dtype}_{rows}", arguments, _nrt=False)
