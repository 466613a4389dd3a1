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
from polycore.kernels.cpu.planes import Directions, PlaneLayout, make_planes
from polycore.kernels.cpu.simd.lanes import Lanes
from polycore.kernels.cpu.simd.pointers import (
    ALIGNMENT,
    PANEL_SLACK,
    columns_in_panel,
    items_in,
    keep_rolled,
    pointer_to,
    records_in,
    smaller,
    values_in,
)
from polycore.kernels.cpu.simd.storage import STORED_TYPES
from polycore.kernels.cpu.steps import Step, Tables, make_steps
from polycore.kernels.cpu.tiling import RowCost
from polycore.kernels.interface import MOST_DIRECTIONS, Direction
from polycore.terms.plan import Plan

_WORKER_GAP = 4096  # bytes, so that no core prefetches the scratch memory of the next
_LAYOUT_SIZE = len(PlaneLayout._fields)


class Role(Enum):
    """What an operand is to a sweep, which settles its type."""

    GIVEN = auto()
    RESULT = auto()
    WEIGHTS = auto()  # contiguous, in the dtype of the arithmetic
    SUMS = auto()  # float64, (workers, rows, columns)
    SHARED = auto()  # a float64 vector that all workers may write to


@dataclass(frozen=True, eq=False)
class Sweep:
    """A function of `polycore.kernels.cpu.sweeps`, or one like them, and what it needs."""

    function: Callable[..., None]
    operands: tuple[Role, ...]  # x comes first
    passes: int = 1  # the cost of a term for each output, where writing it is 1
    has_directions: bool = False
    has_adjoints: bool = False
    has_state: bool = False  # three running values for each term, in float64


class Build:
    """A compiled sweep with the tables of one plan. It takes any number of rows."""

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
        self.dtype, self.rows = dtype, rows
        self._steps = plan.derived(make_steps, panel)
        self._recurrence = plan.derived(Plan.recurrence_table, dtype)
        self._planes = make_planes(plan, orders, sweep.has_adjoints)
        self.mapping, self._no_scaling = plan.mapping(dtype), np.empty((2, 0), dtype)
        values = cost.values + panel + PANEL_SLACK
        self._scratch_bytes = values * rows * dtype.itemsize + ALIGNMENT + _WORKER_GAP
        self._row_work = cost.passes * plan.n_terms + len(plan.inputs)
        self._kernel = _compile(sweep, stored, dtype, rows)

    def count_workers(self, x: np.ndarray) -> int:
        return threads.count_workers(len(x) * self._row_work, -(-len(x) // self.rows))

    def run(
        self,
        scaling: np.ndarray | None,
        directions: tuple[Direction, ...],
        operands: tuple[np.ndarray, ...],
        workers: int = 0,
        mapping: np.ndarray | None = None,
    ) -> None:
        """`workers`, if given, is what `count_workers` said. `mapping` is `Plan.mapping`'s."""
        x, vectors = operands[0], None
        if directions:  # padded to one length, so that one build takes any number
            vectors = (*[each.vectors for each in directions], *[x] * MOST_DIRECTIONS)
            vectors = vectors[:MOST_DIRECTIONS]
        workers = workers or self.count_workers(x)
        arguments = (
            self._steps,
            self._recurrence,
            self.mapping if mapping is None else mapping,
            self._no_scaling if scaling is None else scaling,
            np.empty((workers, self._scratch_bytes), np.uint8),
            self._planes,
            vectors,
            operands,
        )
        self._kernel(arguments, workers, len(x) * self._row_work)


@cache
def _compile(sweep: Sweep, stored: np.dtype, dtype: np.dtype, rows: int) -> Kernel:
    computed, element = numba.from_dtype(dtype), STORED_TYPES[stored.name]
    function, kind = sweep.function, Lanes(computed, rows) if rows > 1 else computed

    def run_share(arguments: tuple, worker: int, workers: int) -> None:
        table, recurrence, mapping, scaling, scratch, planes, vectors, operands = arguments
        slots, steps = values_in(kind, scratch, worker), records_in(Step, table)
        keep_rolled(slots)
        first, second, third, end, n_slots = steps[0]
        tables = Tables(steps, first, second, third, end, n_slots, recurrence, mapping, scaling)
        orders = pointer_to(planes, 0, _LAYOUT_SIZE)
        directions = Directions(items_in(vectors), orders, records_in(PlaneLayout, planes)[0])
        n_rows = operands[0].shape[0]
        tiles = (n_rows + rows - 1) // rows
        start = tiles * worker // workers * rows
        stop = smaller(tiles * (worker + 1) // workers * rows, n_rows)
        function(slots, directions, operands, tables, (start, stop, worker))

    type_of = {
        Role.GIVEN: types.Array(element, 2, "A", readonly=True),
        Role.RESULT: types.Array(element, 2, "A"),
        Role.WEIGHTS: types.Array(computed, 2, "C", readonly=True),
        Role.SUMS: types.float64[:, :, ::1],
        Role.SHARED: types.float64[::1],
    }
    indices, table = types.int64[:, ::1], types.Array(computed, 2, "C")
    most_directions = MOST_DIRECTIONS if sweep.has_directions else 1
    vectors = types.Optional(types.UniTuple(type_of[Role.GIVEN], most_directions))
    operands = types.Tuple([type_of[role] for role in sweep.operands])
    arguments = indices, table, table, table, types.uint8[:, ::1], indices, vectors, operands
    return Kernel(run_share, f"{function.__name__}_{element}_{dtype}_{rows}", arguments, _nrt=False)
