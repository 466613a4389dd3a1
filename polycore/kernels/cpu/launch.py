"""`polycore.kernels.interface.Kernels` on the CPU, for NumPy arrays."""

import numpy as np

from polycore.kernels.cpu import sweeps
from polycore.kernels.cpu.builds import Build, Role, Sweep
from polycore.kernels.cpu.planes import Planes, make_planes
from polycore.kernels.cpu.scaling import table_of
from polycore.kernels.cpu.simd.streaming import STREAMED_BYTES, staged_values, streamed_order
from polycore.kernels.cpu.tiling import RowCost, tile_rows
from polycore.kernels.interface import GroupMoments, Terms
from polycore.terms.plan import Plan

GIVEN, RESULT, STREAMED_ROWS, STREAMED_COLUMNS, WEIGHTS, SUMS, WATCH = Role
_EXPAND = Sweep(sweeps.expand, (GIVEN, RESULT, WATCH))
_STREAM = {
    "C": Sweep(sweeps.expand, (GIVEN, STREAMED_ROWS, WATCH)),
    "F": Sweep(sweeps.expand, (GIVEN, STREAMED_COLUMNS, WATCH)),
    "": _EXPAND,
}
_PULL_BACK = Sweep(sweeps.pull_back, (GIVEN, GIVEN, RESULT), has_adjoints=True)
_EVALUATE = Sweep(sweeps.evaluate, (GIVEN, WEIGHTS, RESULT))
_EVALUATE_GRADIENTS = Sweep(
    sweeps.evaluate_gradients, (GIVEN, WEIGHTS, GIVEN, RESULT, SUMS), passes=2, has_adjoints=True
)
_MOMENTS = Sweep(sweeps.moments, (GIVEN, SUMS), passes=3, has_state=True)
_NO_WATCH = np.empty(0)


class CpuKernels:
    most_fused_outputs = 16
    block_size = 2**20

    def expand(self, terms: Terms, out: np.ndarray, watch: np.ndarray = _NO_WATCH) -> None:
        """For `watch`, see `sweeps.expand`."""
        x, sweep, order = terms.x, _EXPAND, ""
        if len(x) > 1:  # a single row has no layout
            row_stride, column_stride = out.strides
            order = "F" if row_stride < column_stride else "C" if x.flags.c_contiguous else ""
            if out.nbytes >= STREAMED_BYTES:
                sweep = _STREAM[streamed_order(out)]
        build, scaling = _prepare(sweep, terms, 0, order)
        build.run(scaling, terms.directions, (x, out, watch), 0, terms.domain)

    def pull_back(self, terms: Terms, cotangent: np.ndarray, out: np.ndarray) -> None:
        build, scaling = _prepare(_PULL_BACK, terms)
        build.run(scaling, terms.directions, (terms.x, cotangent, out), 0, terms.domain)

    def evaluate(self, terms: Terms, weights: np.ndarray, out: np.ndarray) -> None:
        build, scaling = _prepare(_EVALUATE, terms, len(weights))
        weights = np.ascontiguousarray(weights, build.dtype)
        build.run(scaling, terms.directions, (terms.x, weights, out), 0, terms.domain)

    def evaluate_gradients(
        self,
        terms: Terms,
        weights: np.ndarray | None,
        cotangent: np.ndarray,
        for_x: np.ndarray | None,
        for_weights: np.ndarray | None,
    ) -> None:
        x, shape = terms.x, (cotangent.shape[1], terms.plan.n_terms)
        build, scaling = _prepare(_EVALUATE_GRADIENTS, terms, shape[0])
        workers = build.count_workers(x)
        sums = np.zeros((0 if for_weights is None else workers, *shape))
        weights = np.ascontiguousarray(x[:0] if for_x is None else weights, build.dtype)
        operands = x, weights, cotangent, x[:0] if for_x is None else for_x, sums
        build.run(scaling, terms.directions, operands, workers, terms.domain)
        if for_weights is not None:
            with np.errstate(all="ignore"):  # as quiet about overflow as the kernels are
                for_weights[...] = sums[0] if workers == 1 else sums.sum(axis=0)

    def moments(self, terms: Terms) -> GroupMoments:
        (build, scaling), n_terms = _prepare(_MOMENTS, terms), terms.plan.n_terms
        state = np.empty((build.count_workers(terms.x), build.rows, 3 * n_terms + 1))
        build.run(scaling, (), (terms.x, state), len(state), terms.domain)
        groups = state.reshape(-1, state.shape[2])
        return GroupMoments(groups[:, -1:], *np.split(groups[:, :-1], 3, axis=1))


def _prepare(
    sweep: Sweep, terms: Terms, outputs: int = 0, order: str = ""
) -> tuple[Build, np.ndarray | None]:
    """The build for a call, and its table of statistics."""
    plan, x, statistics, directions, _ = terms
    is_double = x.itemsize == 8 or sweep.has_state
    scaling = None
    if statistics is not None and (scaling := table_of(statistics, is_double)) is not None:
        is_double = scaling.itemsize == 8
    orders: tuple[int, ...] = ()
    for each in directions:  # quicker than a comprehension, for so few
        orders += (each.order,)
    key = sweep, x.dtype, is_double, orders, len(x).bit_length(), outputs, order
    return plan.memo.get(key) or plan.memo.setdefault(key, _build(plan, *key)), scaling


def _build(
    plan: Plan,
    sweep: Sweep,
    stored: np.dtype,
    is_double: bool,
    orders: tuple[int, ...],
    row_bits: int,
    outputs: int,
    order: str,
) -> Build:
    """It serves every number of rows with so many binary digits."""
    planes = Planes(
        *make_planes(plan, orders, sweep.has_adjoints)[0, : len(Planes._fields)].tolist()
    )
    values = (planes.end if orders else plan.n_slots) + sweep.has_adjoints * planes.slopes
    values += outputs + sweep.has_state * (3 * plan.n_terms + 2)
    passes = sweep.passes * max(outputs, 1) + 2 * (planes.subsets - 1)
    staged = staged_values(plan.n_terms) if sweep is _STREAM["C"] else 0
    cost = RowCost(passes, values + staged, order, sweep.has_state, staged, sweep is not _EVALUATE)
    dtype = np.dtype(np.float64 if is_double else np.float32)
    rows = tile_rows(plan, cost, dtype.itemsize, 2 ** (row_bits - 1))
    if rows == 1 and sweep.function is sweeps.expand:  # only tiles are streamed
        sweep = _EXPAND
    return Build(sweep, plan, cost, stored, dtype, rows, orders)
