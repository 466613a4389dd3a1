"""A sweep compiled for a dtype and a tile height, with its tables for one plan."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

import numba
import numpy as np
from numba import types

from polycore.kernels.cpu import threads
from polycore.kernels.cpu.compiled import Kernel
from polycore.kernels.cpu.planes import Directions, Planes, make_planes
from polycore.kernels.cpu.simd.lanes import Lanes
from polycore.kernels.cpu.simd.pointers import (
    ALIGNMENT,
    PANEL_SLACK,
    columns_in_panel,
    keep_rolled,
    pointer_to,
    records_in,
    smaller,
    values_in,
)
from polycore.kernels.cpu.simd.storage import STORED_TYPES
from polycore.kernels.cpu.slots import compiled
from polycore.kernels.cpu.steps import Step, Tables, make_steps
from polycore.kernels.cpu.tiling import RowCost
from polycore.kernels.interface import MOST_DIRECTIONS, Direction, Intervals
from polycore.terms.plan import Plan

_WORKER_GAP = 4096  # bytes, so that no core prefetches the scratch memory of the next
_LAYOUT_SIZE = len(Planes._fields)
# Allocating scratch memory would be a tenth of a small call. A thread pops some, and puts it back.
_SPARE_BYTES = 2**16
_spare_scratch: list[np.ndarray] = []


class Role(Enum):
    """What an operand is to a sweep, which settles its type."""

    GIVEN = auto()
    RESULT = auto()
    STREAMED_ROWS = auto()  # a result in order C; see `simd.streaming`
    STREAMED_COLUMNS = auto()  # one in order F
    WEIGHTS = auto()  # contiguous, in the dtype of the arithmetic
    SUMS = auto()  # float64, (workers, rows, columns)
    WATCH = auto()  # a float64 vector that all workers share


@dataclass(frozen=True, eq=False)
class Sweep:
    function: Callable[..., None]
    operands: tuple[Role, ...]  # x comes first
    passes: int = 1  # the cost of a term for each output, where writing it is 1
    has_adjoints: bool = False
    has_state: bool = False  # three running values for each term, in float64


class Build:
    """It serves the calls on one plan that are alike."""

    def __init__(
        self,
        sweep: Sweep,
        plan: Plan,
        cost: RowCost,
        stored: np.dtype,
        dtype: np.dtype,
        rows: int,
        orders: tuple[int, ...] = (),
    ) -> None:
        panel = columns_in_panel(rows, dtype.itemsize)
        self.dtype, self.rows, self._plan = dtype, rows, plan
        self._steps = plan.derived(make_steps, panel)
        self._recurrence = plan.derived(Plan.recurrence_table, dtype)
        self._planes = make_planes(plan, orders, sweep.has_adjoints)
        self.mapping, self._no_scaling = plan.mapping(dtype), np.empty((2, 0), dtype)
        values = cost.values + panel + PANEL_SLACK
        self._scratch_bytes = values * rows * dtype.itemsize + ALIGNMENT + _WORKER_GAP
        self._row_work = cost.passes * plan.n_terms + len(plan.inputs)
        self._kernel = _compile(sweep, stored, dtype, rows, bool(orders))

    def count_workers(self, x: np.ndarray) -> int:
        return min(threads.count_workers(len(x) * self._row_work), -(-len(x) // self.rows))

    def _mapping_of(self, domain: Intervals) -> np.ndarray:
        ends, memo = domain
        if memo is None:
            return self._plan.mapping(self.dtype, ends)
        if (mapping := memo.get(self)) is None:
            mapping = memo[self] = self._plan.mapping(self.dtype, ends)
        return mapping

    def run(
        self,
        scaling: np.ndarray | None,
        directions: tuple[Direction, ...],
        operands: tuple[np.ndarray, ...],
        workers: int = 0,
        domain: Intervals | None = None,
    ) -> None:
        """`workers`, if given, is what `count_workers` said."""
        x, given = operands[0], None
        work = len(x) * self._row_work
        if directions:
            vectors: tuple[np.ndarray, ...] = ()
            for each in directions:
                vectors += (each.vectors,)
            given = vectors + (x,) * (MOST_DIRECTIONS - len(vectors)), self._planes
        is_small = work < threads.PARALLEL_WORK and self._scratch_bytes <= _SPARE_BYTES
        if is_small:
            try:
                scratch = _spare_scratch.pop()
            except IndexError:
                scratch = np.empty((1, _SPARE_BYTES), np.uint8)
        else:
            scratch = np.empty((workers or self.count_workers(x), self._scratch_bytes), np.uint8)
        table = self._no_scaling if scaling is None else scaling
        mapping = self.mapping if domain is None else self._mapping_of(domain)
        arguments = self._steps, self._recurrence, mapping, table, scratch, given, operands
        if is_small:
            self._kernel.run_share(arguments, 0, 1)
            _spare_scratch.append(scratch)
        else:
            self._kernel(arguments, len(scratch), work)


@compiled
def _directions_from(given: tuple[tuple[np.ndarray, ...], np.ndarray]) -> Directions:
    vectors, planes = given
    return Directions(vectors, pointer_to(planes, 0, _LAYOUT_SIZE), records_in(Planes, planes)[0])


@compiled
def _no_directions(given: None) -> None:
    return None


@cache
def _compile(
    sweep: Sweep, stored: np.dtype, dtype: np.dtype, rows: int, has_directions: bool
) -> Kernel:
    computed, element = numba.from_dtype(dtype), STORED_TYPES[stored.name]
    kind = Lanes(computed, rows) if rows > 1 else computed
    function, directions_from = (
        sweep.function,
        _directions_from if has_directions else _no_directions,
    )

    def run_share(arguments: tuple, worker: int, workers: int) -> None:
        table, recurrence, mapping, scaling, scratch, given, operands = arguments
        slots, steps = values_in(kind, scratch, worker), records_in(Step, table)
        keep_rolled(slots)
        first, second, third, end, n_slots = steps[0]
        tables = Tables(steps, first, second, third, end, n_slots, recurrence, mapping, scaling)
        n_rows = operands[0].shape[0]
        tiles = (n_rows + rows - 1) // rows
        start = tiles * worker // workers * rows
        stop = smaller(tiles * (worker + 1) // workers * rows, n_rows)
        function(slots, directions_from(given), operands, tables, (start, stop, worker))

    type_of = {
        Role.GIVEN: types.Array(element, 2, "A", readonly=True),
        Role.RESULT: types.Array(element, 2, "A"),
        Role.STREAMED_ROWS: types.Array(element, 2, "C"),
        Role.STREAMED_COLUMNS: types.Array(element, 2, "F"),
        Role.WEIGHTS: types.Array(computed, 2, "C", readonly=True),
        Role.SUMS: types.float64[:, :, ::1],
        Role.WATCH: types.float64[::1],
    }
    indices, table = types.int64[:, ::1], types.Array(computed, 2, "C")
    vectors = types.UniTuple(type_of[Role.GIVEN], MOST_DIRECTIONS)
    given = types.Tuple([vectors, indices]) if has_directions else types.none
    operands = types.Tuple([type_of[role] for role in sweep.operands])
    arguments = indices, table, table, table, types.uint8[:, ::1], given, operands
    name = f"{function.__name__}{'_along' * has_directions}_{element}_{dtype}_{rows}"
    name += "_" + "".join(str(role.value) for role in sweep.operands)
    # Counting references to the arrays would be a tenth of a small call.
    return Kernel(run_share, name, arguments, _nrt=False)
