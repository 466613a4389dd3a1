"""Launching the CUDA kernels: the twins of the functions in `polycore.kernels.cpu.launch`.

Each takes the `GpuSpace` that owns its arrays first. Nothing here waits for the GPU, except
`moments`, whose small result goes to the host.
"""

from array import array
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from polycore.arrays.gpu_space import GpuScaling, GpuSpace
from polycore.arrays.spaces import Array
from polycore.kernels.cuda import program, sweeps
from polycore.kernels.cuda.halves import codec
from polycore.kernels.cuda.tiles import Build, Matrix, Sizes
from polycore.kernels.cuda.tiling import Layout, Tiling
from polycore.statistics.scaling import Scaling
from polycore.terms.plan import Plan

AnyScaling = Scaling | GpuScaling | None
_OUTPUTS_AT_ONCE = 4
_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# From this many values on, a job gets a build for its own sizes. Smaller ones share a general
# build, so that trying many bases does not wait for the compiler.
SPECIALIZED_WORK = 2**24


class _Call(NamedTuple):
    """Everything about a launch but the addresses of its operands."""

    kernel: tuple[str, Build, tuple[Any, ...]]  # its name, and what it is built from
    fixed: tuple[int, ...] | None  # the sizes, if the job is worth a build of its own
    layout: Layout
    dtype: str
    shared_bytes: int
    leading_words: array  # tables and sizes
    transpose: tuple[int, ...]


def forward(space: GpuSpace, plan: Plan, scaling: AnyScaling, x: Array, out: Array) -> None:
    _run(space, _call(space, "forward", plan, scaling, x), scaling, (x, out))


def jvp(space: GpuSpace, plan: Plan, scaling: AnyScaling, x: Array, v: Array, out: Array) -> None:
    _run(space, _call(space, "jvp", plan, scaling, x), scaling, (x, v, out))


def vjp(space: GpuSpace, plan: Plan, scaling: AnyScaling, x: Array, g: Array, out: Array) -> None:
    _run(space, _call(space, "vjp", plan, scaling, x), scaling, (x, g, g, out))


def evaluate(
    space: GpuSpace, plan: Plan, scaling: AnyScaling, x: Array, weights: Array, out: Array
) -> None:
    _run(
        space, _call(space, "evaluate", plan, scaling, x, len(weights)), scaling, (x, weights, out)
    )


def evaluate_vjp(
    space: GpuSpace,
    plan: Plan,
    scaling: AnyScaling,
    x: Array,
    weights: Array,
    g: Array,
    out: Array | None,
    for_weights: bool,
) -> Array | None:
    if out is not None and len(plan.inputs):
        _run(
            space,
            _call(space, "vjp", plan, scaling, x, len(weights)),
            scaling,
            (x, g, weights, out),
        )
    if not for_weights:
        return None
    call = _call(space, "weight_gradient", plan, scaling, x, len(weights))
    return _accumulate(space, call, scaling, len(weights), (x, g)).sum(0)


def moments(space: GpuSpace, plan: Plan, scaling: AnyScaling, x: Array) -> tuple[np.ndarray, ...]:
    state = _accumulate(space, _call(space, "moments", plan, scaling, x), scaling, 4, (x,))
    counts, *others = space.to_host(state).swapaxes(0, 1)
    return counts[:, :1], *others


def _accumulate(
    space: GpuSpace, call: _Call, scaling: AnyScaling, depth: int, operands: tuple[Array, ...]
) -> Array:
    """Runs a kernel that keeps `depth` running values for each column and set of rows."""
    sizes = call.layout.sizes
    state = space.allocate((call.layout.grid[0] * sizes.period, depth, sizes.terms), call.dtype)
    state[...] = 0
    _run(space, call, scaling, operands, space.address(state))
    return state


def _run(
    space: GpuSpace, call: _Call, scaling: AnyScaling, matrices: tuple[Array, ...], *state: int
) -> None:
    gpu, shape = space.gpu, call.layout
    words = call.leading_words[:]
    words.extend((*(scaling.addresses(gpu) if scaling else (0, 0)), 0, 0))
    if shape.is_wide:
        # The allocator orders its reuse after this launch, since both follow the stream.
        workspace = space.allocate((shape.grid[0] * shape.grid[1] * shape.tile_values,), call.dtype)
        words[-1] = space.address(workspace)
    layouts = [*map(space.describe, matrices), *[(0, 0, 1)] * (4 - len(matrices))]
    words.extend(sum(layouts, ()) + (state or call.transpose))
    threads, fixed = shape.sizes.threads, None
    if call.fixed:
        # Builds are kept for good, so other strides, which are endless, stay arguments.
        widths = [0] * 4
        for at, (matrix, (_, *steps)) in enumerate(zip(matrices, layouts, strict=False)):
            widths[at] = matrix.shape[1] if steps == [matrix.shape[1], 1] else 0
        fixed = (*call.fixed, *widths)
        if scaling:
            table = space.allocate((2, shape.sizes.terms), call.dtype)
            words[len(call.leading_words) + 2] = space.address(table)
            grid = -(-shape.sizes.terms // threads), 1
            gpu.launch(_load_tabulate(gpu, call.kernel), grid, threads, 0, space.stream, words)
    function = _load(gpu, call.kernel, fixed)
    gpu.launch(function, shape.grid, threads, call.shared_bytes, space.stream, words)


def _call(
    space: GpuSpace, kernel: str, plan: Plan, scaling: AnyScaling, x: Array, count: int = 0
) -> _Call:
    stored = space.dtype_name(x)
    is_double = stored == "float64" or kernel == "moments" or (scaling and scaling.needs_float64)
    dtype = "float64" if is_double else "float32"
    prepare = plan.derived(_recent_calls)
    return prepare(space.gpu, kernel, stored, dtype, x.shape[0], count, scaling is not None)


def _recent_calls(plan: Plan) -> Any:
    @lru_cache(maxsize=256)
    def prepare(
        gpu: Any, kernel: str, stored: str, dtype: str, rows: int, count: int, is_scaled: bool
    ) -> _Call:
        tiling = Tiling(gpu, plan, rows, _SIZES[dtype], count)
        variant: tuple[Any, ...] = ()
        transpose: tuple[int, ...] = (0,)
        if kernel == "vjp":
            panel, is_wide = tiling.panel()
            upload, quads, phases = plan.derived(_upload_transpose, gpu, panel, is_wide)
            variant, transpose = (count > 0,), upload.addresses
            shape = tiling.backward(panel, is_wide, quads, phases)
        elif kernel == "evaluate":
            variant = (1 if count == 1 else _OUTPUTS_AT_ONCE,)
            shape = tiling.evaluation(*variant)
        else:
            written = _SIZES[stored] if kernel in ("forward", "jvp") else 0
            shape = tiling.by_column(2 if kernel == "jvp" else 1, written)
        tables = plan.derived(_upload_tables, gpu, dtype, shape.is_wide)
        sizes = shape.sizes._replace(is_scaled=is_scaled)
        fixed = tuple(map(int, sizes._replace(rows=0, is_tabulated=is_scaled)))
        return _Call(
            (kernel, Build(stored, dtype, shape.is_wide), variant),
            fixed if rows * plan.n_terms >= SPECIALIZED_WORK else None,
            shape,
            dtype,
            0 if shape.is_wide else shape.tile_values * tiling.itemsize,
            array("q", (*tables.addresses, *sizes)),
            transpose,
        )

    return prepare


def _upload_tables(plan: Plan, gpu: Any, dtype: str, is_wide: bool) -> Any:
    return gpu.upload(program.make_tables(plan, dtype, is_wide))


def _upload_transpose(plan: Plan, gpu: Any, panel: int, is_wide: bool) -> tuple[Any, int, int]:
    transpose, size = program.make_transpose(plan, panel, is_wide)
    return gpu.upload(transpose), size, len(transpose.phases) // 2


def parameters(kernel: str, build: Build) -> tuple[Any, ...]:
    """A kernel's parameter types: a dtype's name stands for a pointer."""
    dtype, word = build.dtype, program.word_dtype(build.is_wide)
    matrix = Matrix(codec(build.stored)[0], int, int)
    extra = program.Transpose("uint32", "uint32", word) if kernel == "vjp" else dtype
    operands = (matrix, matrix, matrix, matrix, extra)
    tables = program.Tables("uint32", "uint32", "uint32", word, word, dtype, dtype)
    return (
        tables,
        Sizes(*[int] * len(Sizes._fields)),
        ("float64", "float64", dtype),
        dtype,
        operands,
    )


@cache
def _load(gpu: Any, kernel: tuple[Any, ...], fixed: tuple[int, ...] | None) -> Any:
    name, build, variant = kernel
    return gpu.load(sweeps.over_tiles(_tile(name, build, variant), fixed), parameters(name, build))


@cache
def _load_tabulate(gpu: Any, kernel: tuple[Any, ...]) -> Any:
    name, build, _ = kernel
    return gpu.load(sweeps.tabulate(build), parameters(name, build))


@cache
def _tile(name: str, build: Build, variant: tuple[Any, ...]) -> Any:
    return getattr(sweeps, name)(build, *variant)
