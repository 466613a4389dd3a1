"""Making a sweep into a kernel that is loaded on a GPU."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from polycore.kernels.cuda import scaling
from polycore.kernels.cuda.arguments import (
    BUFFER_TYPES,
    Buffers,
    Build,
    Matrix,
    Operands,
    Sizes,
    Tables,
    parameters,
)
from polycore.kernels.cuda.driver import Function, Gpu
from polycore.kernels.cuda.scaling import double_scaling, needs_float64, single_scaling
from polycore.kernels.cuda.sweeps import DoTile
from polycore.kernels.cuda.tiles import first_row, u32
from polycore.kernels.cuda.tiling import Layout, Tiling
from polycore.kernels.cuda.toolkit import cuda, device_function


class Sweep(NamedTuple):
    make_tile: Callable[[Build], DoTile]
    lay_out: Callable[[Tiling], Layout]
    dtype: str | None = None  # of its arithmetic and of `out`, if x does not decide them


class Kernel(NamedTuple):
    sweep: Sweep
    builds: tuple[Build, ...]  # in float32, in float64, or both
    # It asks the statistics which arithmetic they need, and does nothing if it has no such build.
    chooses: bool
    # For a large job, all sizes but the rows. As constants they remove most index arithmetic.
    sizes: Sizes | None


class Widths(NamedTuple):
    """Of the contiguous operands of a kernel with constant sizes; otherwise 0."""

    x: int = 0
    cotangent: int = 0
    weights: int = 0
    out: int = 0


@cache
def load(gpu: Gpu, kernel: Kernel, widths: Widths) -> Function:
    sweep, builds, chooses, constants = kernel
    runs = {build.dtype: _over_tiles(sweep, build, constants, widths) for build in builds}
    run_single, run_double = runs.get("float32", _skip), runs.get("float64", _skip)
    sizes_of, is_double = _sizes_reader(constants), "float32" not in runs

    def main(tables: Tables, sizes: Sizes, buffers: Buffers, operands: Operands) -> None:
        if needs_float64(buffers, sizes_of(sizes, 0)) if chooses else is_double:
            run_double(tables, sizes, buffers, operands)
        else:
            run_single(tables, sizes, buffers, operands)

    return gpu.load(main, parameters(builds[0], sweep.dtype or builds[0].stored))


@cache
def load_tabulate(gpu: Gpu) -> Function:
    return gpu.load(scaling.tabulate, (0, BUFFER_TYPES))


@device_function
def _skip(tables: Tables, sizes: Sizes, buffers: Buffers, operands: Operands) -> None:
    pass


@device_function
def _given_sizes(given: Sizes, is_whole: int) -> Sizes:
    return given


def _sizes_reader(constants: Sizes | None) -> Callable[[Sizes, int], Sizes]:
    if constants is None:
        return _given_sizes
    others: tuple = (*map(int, constants[2:-1]), constants.orders)

    @device_function
    def constant_sizes(given: Sizes, is_whole: int) -> Sizes:
        return Sizes(given.rows, is_whole, *others)

    return constant_sizes


@device_function
def _pin(matrix: Matrix, width: int) -> Matrix:
    return Matrix(
        matrix.data, width if width else matrix.row_step, 1 if width else matrix.column_step
    )


@cache
def _tile_function(sweep: Sweep, build: Build) -> DoTile:
    """Numba compiles it once for all the kernels that share it."""
    return sweep.make_tile(build)


def _over_tiles(
    sweep: Sweep, build: Build, constants: Sizes | None, widths: Widths
) -> Callable[[Tables, Sizes, Buffers, Operands], None]:
    """The device function whose blocks stride over the tiles."""
    do_tile, sizes_of = _tile_function(sweep, build), _sizes_reader(constants)
    is_double, is_specialized = build.dtype == "float64", constants is not None
    scaling_of = double_scaling if is_double else single_scaling

    @device_function
    def run(tables: Tables, given: Sizes, buffers: Buffers, unpinned: Operands) -> None:
        operands = Operands(
            _pin(unpinned.x, widths.x),
            _pin(unpinned.cotangent, widths.cotangent),
            _pin(unpinned.weights, widths.weights),
            _pin(unpinned.out, widths.out),
            unpinned.directions,
        )
        whole, ragged = sizes_of(given, 1), sizes_of(given, 0)
        scales, tile = scaling_of(buffers, ragged), u32(cuda.blockIdx.x)
        workspace = buffers.double_workspace if is_double else buffers.single_workspace
        while first_row(ragged, tile) < ragged.rows:
            first = first_row(ragged, tile)
            if is_specialized and first + 4 * whole.stride <= whole.rows:
                do_tile(tables, whole, scales, workspace, operands, first)
            else:
                do_tile(tables, ragged, scales, workspace, operands, first)
            tile = u32(tile + cuda.gridDim.x)

    return run
