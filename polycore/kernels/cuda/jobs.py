"""The launches that a call needs: all that follows from its shapes, worked out once.

Where x is narrower than float64 and the statistics may change, the GPU chooses the arithmetic. A
small job is then one kernel that holds both, since each launch costs as much as its work. A large
job is two, of which one ends at once, so that float32 keeps its own registers and tiles.
"""

from array import array
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from polycore.kernels.cuda import program
from polycore.kernels.cuda.arguments import Build, Coefficients, Tables, Transpose, leaves, word_of
from polycore.kernels.cuda.builds import Kernel, Sweep
from polycore.kernels.cuda.driver import Gpu, Upload
from polycore.kernels.cuda.halves import codec
from polycore.kernels.cuda.tiling import Layout, Tiling
from polycore.terms.plan import Plan

# From this many values on, a job gets kernels for its own sizes. Smaller ones share general
# kernels, so that trying many bases does not wait for the compiler.
SPECIALIZED_WORK = 2**24
MOST_UNTABULATED_TERMS = 2**12  # whose statistics every block of a small job looks through
SINGLE, DOUBLE, EITHER = ("float32",), ("float64",), ("float32", "float64")


class Launch(NamedTuple):
    kernel: Kernel
    layout: Layout
    leading_words: array  # the tables and the sizes


class Job(NamedTuple):
    launches: list[Launch]
    uploads: list[Upload]  # which they point at
    tabulators: int  # the blocks that tabulate the statistics first, if any
    workspace_bytes: int
    row_sets: int  # that have running sums of their own, in a sweep that keeps any


def recent_jobs(plan: Plan) -> Callable[..., Job]:
    """For `Plan.derived`."""

    @lru_cache(maxsize=256)
    def prepare(
        gpu: Gpu,
        sweep: Sweep,
        stored: str,
        dtypes: tuple[str, ...],
        rows: int,
        outputs: int,
        orders: tuple[int, ...],
        is_scaled: bool,
    ) -> Job:
        is_large, tabulators = rows * plan.n_terms >= SPECIALIZED_WORK, 0
        if is_scaled and (is_large or plan.n_terms > MOST_UNTABULATED_TERMS):
            # Each thread of the next kernel reads at most one block's findings.
            tabulators = min(-(-plan.n_terms // gpu.threads), gpu.threads)
        launches, uploads = [], []
        for served in [(each,) for each in dtypes] if is_large else [dtypes]:
            itemsizes = (np.dtype(each).itemsize for each in (codec(stored)[0], served[-1]))
            stored_size, itemsize = itemsizes
            tiling = Tiling(gpu, plan, rows, stored_size, itemsize, outputs, 2 ** len(orders))
            layout = sweep.lay_out(tiling)
            if dtypes == EITHER and served == DOUBLE:
                layout = layout.on_standby(gpu)
            uses_workspace = layout.workspace_bytes > 0
            builds = tuple(Build(stored, each, uses_workspace, len(orders)) for each in served)
            sizes = layout.sizes._replace(is_scaled=is_scaled, tabulators=tabulators, orders=orders)
            constants = sizes._replace(rows=0) if is_large else None
            tables, own_uploads = _tables(plan, gpu, builds, layout)
            kernel = Kernel(sweep, builds, dtypes == EITHER, constants)
            launches.append(Launch(kernel, layout, array("q", leaves((tables, sizes)))))
            uploads += own_uploads
        layouts = [launch.layout for launch in launches]
        workspace_bytes = max(layout.workspace_bytes for layout in layouts)
        row_sets = max(layout.grid[0] * layout.sizes.period for layout in layouts)
        return Job(launches, uploads, tabulators, workspace_bytes, row_sets)

    return prepare


def _tables(
    plan: Plan, gpu: Gpu, builds: tuple[Build, ...], layout: Layout
) -> tuple[Tables, list[Upload]]:
    products = plan.derived(_upload, gpu, program.make_tables, word_of(builds[0].uses_workspace))
    coefficients = {
        build.dtype: plan.derived(_upload, gpu, program.make_coefficients, build.dtype)
        for build in builds
    }
    single, double = (_addresses(coefficients.get(dtype)) for dtype in EITHER)
    tables = Tables(
        **_addresses(products),
        single=Coefficients(**single),
        double=Coefficients(**double),
        transpose=Transpose(**_addresses(layout.transpose)),
    )
    return tables, [products, *coefficients.values(), *filter(None, [layout.transpose])]


def _addresses(upload: Upload | None) -> dict[str, int]:
    return upload.addresses if upload else {}


def _upload(
    plan: Plan, gpu: Gpu, make: Callable[..., dict[str, np.ndarray]], dtype: str | np.dtype
) -> Upload:
    return gpu.upload(make(plan, dtype))
