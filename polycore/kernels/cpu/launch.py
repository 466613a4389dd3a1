"""`polycore.kernels.interface.Kernels` on the CPU, for NumPy arrays.

A build depends on the plan and the dtype, and never on the number of rows.
"""

import numpy as np

from polycore.kernels.cpu import sweeps, tiling
from polycore.kernels.cpu.builds import Build, Role, Sweep
from polycore.kernels.cpu.planes import PlaneLayout, make_planes
from polycore.kernels.cpu.scaling import mapping_of, scaling_of
from polycore.kernels.interface import GroupMoments, Terms
from polycore.terms.plan import Plan

GIVEN, RESULT, WEIGHTS, SUMS, SHARED = Role
_EXPAND = Sweep(sweeps.expand, (GIVEN, RESULT, SHARED), has_directions=True)
_PULL_BACK = Sweep(sweeps.pull_back, (GIVEN, GIVEN, RESULT), has_directions=True, has_adjoints=True)
_EVALUATE = Sweep(sweeps.evaluate, (GIVEN, WEIGHTS, RESULT), has_directions=True)
_EVALUATE_GRADIENTS = Sweep(
    sweeps.evaluate_gradients,
    (GIVEN, WEIGHTS, GIVEN, RESULT, SUMS),
    passes=2,
    has_directions=True,
    has_adjoints=True,
)
_MOMENTS = Sweep(sweeps.moments, (GIVEN, SUMS, SHARED), passes=3, has_state=True)
_NO_WATCH = np.empty(0)


class CpuKernels:
    most_fused_outputs = 16
    block_size = 2**20

    def expand(self, terms: Terms, out: np.ndarray, watch: np.ndarray = _NO_WATCH) -> None:
        """For `watch`, see `sweeps.expand`."""
        is_column_major = out.strides[0] == out.itemsize
        build, scaling, mapping = _prepare(_EXPAND, terms, 0, is_column_major)
        build.run(scaling, terms.directions, (terms.x, out, watch), 0, mapping)

    def pull_back(self, terms: Terms, cotangent: np.ndarray, out: np.ndarray) -> None:
        build, scaling, mapping = _prepare(_PULL_BACK, terms)
        build.run(scaling, terms.directions, (terms.x, cotangent, out), 0, mapping)

    def evaluate(self, terms: Terms, weights: np.ndarray, out: np.ndarray) -> None:
        build, scaling, mapping = _prepare(_EVALUATE, terms, len(weights))
        weights = np.ascontiguousarray(weights, build.dtype)
        build.run(scaling, terms.directions, (terms.x, weights, out), 0, mapping)

    def evaluate_gradients(
        self,
        terms: Terms,
        weights: np.ndarray | None,
        cotangent: np.ndarray,
        for_x: np.ndarray | None,
        for_weights: np.ndarray | None,
    ) -> None:
        x, shape = terms.x, (cotangent.shape[1], terms.plan.n_terms)
        build, scaling, mapping = _prepare(_EVALUATE_GRADIENTS, terms, shape[0])
        workers = build.count_workers(x)
        sums = np.zeros((0 if for_weights is None else workers, *shape))
        weights = np.ascontiguousarray(x[:0] if for_x is None else weights, build.dtype)
        operands = x, weights, cotangent, x[:0] if for_x is None else for_x, sums
        build.run(scaling, terms.directions, operands, workers, mapping)
        if for_weights is not None:
            with np.errstate(all="ignore"):  # as quiet about overflow as the kernels are
                for_weights[...] = sums[0] if workers == 1 else sums.sum(axis=0)

    def moments(self, terms: Terms) -> GroupMoments:
        build, scaling, mapping = _prepare(_MOMENTS, terms)
        workers = build.count_workers(terms.x)
        state, counts = np.empty((workers, 3, terms.plan.n_terms)), np.empty(workers)
        build.run(scaling, (), (terms.x, state, counts), workers, mapping)
        return GroupMoments(counts[:, None], *state.swapaxes(0, 1))


def _prepare(
    sweep: Sweep, terms: Terms, outputs: int = 0, is_column_major: bool = False
) -> tuple[Build, np.ndarray | None, np.ndarray | None]:
    """Returns the build for a call, and the tables of its statistics and of its domain."""
    plan, x, statistics, directions, domain = terms
    is_double = x.itemsize == 8 or sweep.has_state
    scaling = None if statistics is None else scaling_of(plan, statistics, is_double)
    if scaling is not None:
        is_double = scaling.itemsize == 8
    orders = tuple([each.order for each in directions]) if directions else ()
    key = sweep, x.dtype, is_double, orders, outputs, is_column_major
    build = plan.memo.get(key) or plan.memo.setdefault(key, _build(plan, *key))
    return build, scaling, None if domain is None else mapping_of(plan, domain, build.dtype)


def _build(
    plan: Plan,
    sweep: Sweep,
    stored: np.dtype,
    is_double: bool,
    orders: tuple[int, ...],
    outputs: int,
    is_column_major: bool,
) -> Build:
    layout = make_planes(plan, orders, sweep.has_adjoints)[0, : len(PlaneLayout._fields)]
    planes = PlaneLayout(*layout.tolist())
    values = planes.end + outputs
    values += sweep.has_adjoints * planes.slopes + sweep.has_state * 3 * plan.n_terms
    passes = sweep.passes * max(outputs, 1) + 2 * (planes.subsets - 1)
    dtype = np.dtype(np.float64 if is_double else np.float32)
    rows = tiling.tile_rows(plan, values, dtype.itemsize, is_column_major)
    return Build(sweep, plan, tiling.RowCost(passes, values), stored, dtype, rows, orders)
