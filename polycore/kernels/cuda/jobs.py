"""The launches that a call needs: all that follows from its shapes, worked out once.

A kernel has one arithmetic. Where x is narrower than float64 and the statistics may change, only
the GPU can tell which they need. The float32 and the float64 kernel are then both launched, and
one of them ends at once. That way float32 keeps its own registers and tiles.
"""

from array import array
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from polycore.kernels.cuda import program
from polycore.kernels.cuda.arguments import (
    KernelKey,
    PlanTables,
    SweepName,
    TileFormat,
    Transpose,
    flatten,
    word_of,
)
from polycore.kernels.cuda.driver import Gpu, Upload
from polycore.kernels.cuda.tiling import TABLE_BYTES, THREADS, BlockLayout, Tiling
from polycore.terms.plan import Plan

# From this many values on, a job is *large*, and gets kernels that are specialized for its basis.
# Smaller ones take little longer than a launch, and trying many bases should not wait for builds.
LARGE_JOB = 2**24
# Every block of a small job looks through the statistics, unless a thread would read over 16.
_MOST_UNPREPARED_TERMS = 16 * THREADS
_ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
SINGLE, DOUBLE, EITHER = ("float32",), ("float64",), ("float32", "float64")


class CallShape(NamedTuple):
    """All that a call's launches depend on, beside its plan and its GPU."""

    sweep: SweepName
    stored: str  # the dtype of the arrays
    dtypes: tuple[str, ...]  # the arithmetics that it may need
    rows: int
    outputs: int  # of an evaluation
    orders: tuple[int, ...]  # of the directions
    is_scaled: bool
    is_mapped: bool


class Launch(NamedTuple):
    key: KernelKey
    layout: BlockLayout
    leading_words: array  # the tables and the sizes


class CudaJob(NamedTuple):
    launches: list[Launch]
    uploads: list[Upload]  # the tables that they point at
    linear: int  # the address for `Buffers.linear`
    preparers: int  # the blocks of `scaling.prepare`, if it runs first
    prepared: tuple[int, int, int]  # its leading arguments
    scratch: dict[str, tuple[int, str]]  # the length and dtype of each of `Buffers` to allocate
    row_sets: int  # the sets of rows with running sums of their own, in a sweep that keeps any


def recent_jobs(plan: Plan, gpu: Gpu) -> Callable[[CallShape], CudaJob]:
    """For `Plan.derived`, which keeps it as long as the plan."""
    return lru_cache(maxsize=256)(lambda shape: _make_job(plan, gpu, shape))


def _make_job(plan: Plan, gpu: Gpu, shape: CallShape) -> CudaJob:
    # Moments are measured once, and divide in float64 for every term, so a build would not pay.
    is_large = shape.rows * plan.n_terms >= LARGE_JOB and shape.sweep != "moments"
    terms, features = plan.n_terms * shape.is_scaled, plan.n_features * shape.is_mapped
    table_size, preparers, scratch = 2 * terms + 3 * features, 0, {}
    is_tabulated = is_large and 0 < table_size * (4 + 8) <= TABLE_BYTES
    if is_tabulated:
        scratch = {"single_table": (table_size, "float32"), "double_table": (table_size, "float64")}
    if is_tabulated or terms > _MOST_UNPREPARED_TERMS:
        # Each thread of the next kernel reads at most one block's findings.
        preparers = min(-(-max(terms, features) // THREADS), THREADS)
        scratch["findings"] = preparers, "int32"

    linear = plan.derived(_upload, gpu, program.make_linear)
    launches, uploads = [], [linear]
    for dtype in shape.dtypes:
        layout = _lay_out(plan, gpu, shape, dtype, is_large)
        tile = TileFormat(shape.stored, dtype, layout.workspace_bytes > 0, len(shape.orders))
        sizes = layout.sizes._replace(
            is_scaled=shape.is_scaled,
            is_mapped=shape.is_mapped,
            is_conditional=shape.dtypes == EITHER,
            preparers=preparers,
            is_tabulated=is_tabulated,
            orders=shape.orders,
        )
        own = plan.derived(_upload, gpu, program.make_tables, word_of(tile.uses_workspace), dtype)
        transpose = Transpose(**layout.transpose.addresses) if layout.transpose else Transpose()
        tables = PlanTables(**own.addresses, transpose=transpose)
        key = KernelKey(shape.sweep, tile, sizes._replace(rows=0) if is_large else None)
        launches.append(Launch(key, layout, array("q", flatten((tables, sizes)))))
        uploads += filter(None, [own, layout.transpose])

    layouts = [launch.layout for launch in launches]
    if workspace_bytes := max(layout.workspace_bytes for layout in layouts):
        scratch["workspace"] = workspace_bytes // 8, "float64"
    row_sets = max(layout.grid[0] * layout.sizes.period for layout in layouts)
    prepared = terms, features, is_tabulated
    address = linear.addresses["linear"]
    return CudaJob(launches, uploads, address, preparers, prepared, scratch, row_sets)


def _lay_out(plan: Plan, gpu: Gpu, shape: CallShape, dtype: str, is_large: bool) -> BlockLayout:
    itemsizes, planes = (_ITEMSIZES[shape.stored], _ITEMSIZES[dtype]), 2 ** len(shape.orders)
    layout = Tiling(gpu, plan, shape.rows, is_large, *itemsizes, shape.outputs, planes).of(
        shape.sweep
    )
    is_seldom_needed = shape.dtypes == EITHER and dtype == "float64"
    return layout.in_few_blocks(gpu) if is_seldom_needed else layout


def _upload(
    plan: Plan, gpu: Gpu, make: Callable[..., dict[str, np.ndarray]], *arguments: object
) -> Upload:
    return Upload(gpu, make(plan, *arguments))
