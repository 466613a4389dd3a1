"""`polycore.kernels.interface.Kernels` on one stream of one GPU, for any library's arrays.

Nothing here waits for the GPU, except `moments`, whose small result goes to the host.
"""

from array import array
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from polycore.kernels.cuda import program, sweeps
from polycore.kernels.cuda.driver import Gpu, Upload
from polycore.kernels.cuda.halves import codec
from polycore.kernels.cuda.tiles import Build, Matrix, Sizes
from polycore.kernels.cuda.tiling import Layout, Tiling
from polycore.kernels.interface import Array, GroupMoments, Statistics, Terms
from polycore.statistics.precision import exceeds_float32
from polycore.terms.plan import Plan

# From this many values on, a job gets a build for its own sizes. Smaller ones share a general
# build, so that trying many bases does not wait for the compiler.
SPECIALIZED_WORK = 2**24


class Owner(Protocol):
    """What the kernels need from the library that owns the arrays."""

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Contiguous memory, whose reuse is ordered after the stream's earlier launches."""

    def address(self, array: Array) -> int: ...

    def steps(self, matrix: Array) -> tuple[int, ...]:
        """Its strides, in elements."""

    def dtype_name(self, array: Array) -> str: ...

    def to_host(self, array: Array) -> np.ndarray: ...


class Sweep(NamedTuple):
    tile_function: Callable[[Build], Any]
    lay_out: Callable[[Tiling], Layout]
    sums_by_output: int = 0  # running values that it keeps for each column and set of rows
    is_double: bool = False
    is_transposed: bool = False


_EXPAND = Sweep(sweeps.forward, partial(Tiling.expansion, planes=1))
_ALONG = Sweep(sweeps.jvp, partial(Tiling.expansion, planes=2))
_PULL_BACK, _PULL_BACK_WEIGHTED = (
    Sweep(partial(sweeps.vjp, is_evaluation=each), Tiling.backward, is_transposed=True)
    for each in (False, True)
)
_EVALUATE_ONE, _EVALUATE_MANY = (
    Sweep(partial(sweeps.evaluate, outputs=each), partial(Tiling.evaluation, at_once=each))
    for each in (1, 4)
)
_WEIGHT_GRADIENT = Sweep(sweeps.weight_gradient, Tiling.running_sums, sums_by_output=1)
_MOMENTS = Sweep(sweeps.moments, Tiling.running_sums, sums_by_output=4, is_double=True)
_NO_MATRIX = Matrix(data=0, row_step=0, column_step=1)


class _Buffers(NamedTuple):
    means: int = 0
    stds: int = 0
    table: int = 0
    workspace: int = 0


class CudaKernels:
    most_fused_outputs = sweeps.MOST_OUTPUTS
    block_size = 2**24

    def __init__(self, gpu: Gpu, stream: int, owner: Owner) -> None:
        self._gpu, self._stream, self._owner = gpu, stream, owner

    def expand(self, terms: Terms, out: Array) -> None:
        if [direction.order for direction in terms.directions] == [1]:
            along = terms.directions[0].vectors
            self._run(_ALONG, terms._replace(directions=()), 0, along, out)
        else:
            self._run(_EXPAND, terms, 0, out)

    def pull_back(self, terms: Terms, cotangent: Array, out: Array) -> None:
        self._run(_PULL_BACK, terms, 0, cotangent, cotangent, out)

    def evaluate(self, terms: Terms, weights: Array, out: Array) -> None:
        sweep = _EVALUATE_ONE if len(weights) == 1 else _EVALUATE_MANY
        self._run(sweep, terms, len(weights), weights, out)

    def evaluate_gradients(
        self,
        terms: Terms,
        weights: Array | None,
        cotangent: Array,
        for_x: Array | None,
        for_weights: Array | None,
    ) -> None:
        outputs = cotangent.shape[1]
        if for_x is not None:
            self._run(_PULL_BACK_WEIGHTED, terms, outputs, cotangent, weights, for_x)
        if for_weights is not None:
            for_weights[...] = self._run(_WEIGHT_GRADIENT, terms, outputs, cotangent).sum(0)

    def moments(self, terms: Terms) -> GroupMoments:
        counts, *others = self._owner.to_host(self._run(_MOMENTS, terms, 0)).swapaxes(0, 1)
        return GroupMoments(counts[:, :1], *others)

    def _run(self, sweep: Sweep, terms: Terms, outputs: int, *others: Array) -> Array:
        """Returns the sweep's running sums, if it keeps any."""
        gpu, owner, (plan, x, statistics, directions) = self._gpu, self._owner, terms
        if directions:
            raise NotImplementedError("the CUDA kernels only expand along one vector")
        stored, buffers, is_double = owner.dtype_name(x), _Buffers(), sweep.is_double
        if statistics is not None and statistics.memo is None:
            buffers, is_double = _Buffers(*map(owner.address, statistics[:2])), True
        elif statistics is not None:
            upload, exceeds = _on_device(gpu, statistics)
            buffers, is_double = _Buffers(*upload.addresses), is_double or exceeds
        dtype = "float64" if is_double or stored == "float64" else "float32"
        layout, build, constants, fixed = plan.derived(_recent_launches)(
            gpu, sweep, stored, dtype, x.shape[0], outputs, statistics is not None
        )
        sizes, grid, sums = layout.sizes, layout.grid, None
        if layout.is_wide:
            workspace = owner.allocate((grid[0] * grid[1] * layout.tile_values,), dtype)
            buffers = buffers._replace(workspace=owner.address(workspace))
        if fixed and statistics is not None:
            table = owner.allocate((2, sizes.terms), dtype)
            buffers = buffers._replace(table=owner.address(table))
        last = layout.transpose.addresses if layout.transpose else (0,)
        if sweep.sums_by_output:
            depth = sweep.sums_by_output * max(outputs, 1)
            sums = owner.allocate((grid[0] * sizes.period, depth, sizes.terms), dtype)
            sums[...] = 0
            last = (owner.address(sums),)
        matrices, widths = [_NO_MATRIX] * 4, [0] * 4
        for at, operand in enumerate((x, *others)):
            matrices[at] = Matrix(owner.address(operand), *owner.steps(operand))
            # Builds are kept for good, so other strides, which are endless, stay arguments.
            widths[at] = operand.shape[1] if matrices[at][1:] == (operand.shape[1], 1) else 0
        words = constants + array("q", chain(buffers, *matrices, last))
        if buffers.table:
            blocks = -(-sizes.terms // sizes.threads), 1
            tabulate = _load_tabulate(gpu, sweep, build)
            gpu.launch(tabulate, blocks, sizes.threads, 0, self._stream, words)
        function = _load(gpu, sweep, build, fixed and (*fixed, *widths))
        gpu.launch(function, grid, sizes.threads, layout.shared_bytes, self._stream, words)
        return sums


def _on_device(gpu: Gpu, statistics: Statistics) -> tuple[Upload, bool]:
    """A copy of constant statistics, and whether they need float64."""
    means, stds, memo = statistics
    assert memo is not None
    if gpu not in memo:
        memo.setdefault(gpu, (gpu.upload([means, stds]), exceeds_float32(means, stds).any()))
    return memo[gpu]


class _Launch(NamedTuple):
    """Everything about a launch but the addresses of its operands."""

    layout: Layout
    build: Build
    constants: array  # tables and sizes
    fixed: tuple[int, ...] | None  # the sizes, if the job is worth a build of its own


def _recent_launches(plan: Plan) -> Callable[..., _Launch]:
    @lru_cache(maxsize=256)
    def prepare(
        gpu: Gpu, sweep: Sweep, stored: str, dtype: str, rows: int, outputs: int, is_scaled: bool
    ) -> _Launch:
        sizes_of = (np.dtype(each).itemsize for each in (codec(stored)[0], dtype))
        layout = sweep.lay_out(Tiling(gpu, plan, rows, *sizes_of, outputs))
        tables = plan.derived(_upload_tables, gpu, dtype, layout.is_wide)
        sizes = layout.sizes._replace(is_scaled=is_scaled)
        fixed = tuple(map(int, sizes._replace(rows=0, is_tabulated=is_scaled)))
        return _Launch(
            layout,
            Build(stored, dtype, layout.is_wide),
            array("q", (*tables.addresses, *sizes)),
            fixed if rows * plan.n_terms >= SPECIALIZED_WORK else None,
        )

    return prepare


def _upload_tables(plan: Plan, gpu: Gpu, dtype: str, is_wide: bool) -> Upload:
    return gpu.upload(program.make_tables(plan, dtype, is_wide))


def _parameters(sweep: Sweep, build: Build) -> tuple[Any, ...]:
    """A kernel's parameter types: a dtype's name stands for a pointer."""
    dtype, word = build.dtype, program.word_dtype(build.is_wide)
    matrix = Matrix(codec(build.stored)[0], int, int)
    last = program.Transpose("uint32", "uint32", word) if sweep.is_transposed else dtype
    tables = program.Tables("uint32", "uint32", "uint32", word, word, dtype, dtype)
    sizes = Sizes(*[int] * len(Sizes._fields))
    return tables, sizes, ("float64", "float64", dtype), dtype, (*[matrix] * 4, last)


@cache
def _load(gpu: Gpu, sweep: Sweep, build: Build, fixed: tuple[int, ...] | None) -> Any:
    kernel = sweeps.over_tiles(_tile_function(sweep, build), fixed)
    return gpu.load(kernel, _parameters(sweep, build))


@cache
def _load_tabulate(gpu: Gpu, sweep: Sweep, build: Build) -> Any:
    return gpu.load(sweeps.tabulate(build), _parameters(sweep, build))


@cache
def _tile_function(sweep: Sweep, build: Build) -> Any:
    return sweep.tile_function(build)
