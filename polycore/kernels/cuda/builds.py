"""Makes a sweep into a kernel whose blocks stride over the tiles, and compiles that to PTX."""

from collections.abc import Callable
from functools import cache, partial

from polycore.kernels.cuda import backward, scaling, sweeps, toolkit
from polycore.kernels.cuda.arguments import (
    OUTPUTS_AT_ONCE,
    Buffers,
    KernelKey,
    Matrices,
    Matrix,
    PlanTables,
    Sizes,
    SweepName,
    TileFormat,
    Transpose,
    word_of,
)
from polycore.kernels.cuda.halves import codec
from polycore.kernels.cuda.sweeps import DoTile
from polycore.kernels.cuda.tiles import first_row, u32
from polycore.kernels.cuda.toolkit import cuda, device_function

_SWEEPS: dict[str, Callable[[TileFormat], DoTile]] = {
    "expand": sweeps.expand,
    "pull_back": partial(backward.pull_back, is_weighted=False),
    "pull_back_weighted": partial(backward.pull_back, is_weighted=True),
    **{name: partial(sweeps.evaluate, at_once=count) for name, count in OUTPUTS_AT_ONCE.items()},
    "weight_gradient": sweeps.weight_gradient,
    "moments": sweeps.moments,
}


def compile_prepare(capability: tuple[int, int]) -> str:
    signature = 0, 0, 0, _buffer_types("float64")
    return toolkit.compile_ptx(scaling.prepare, signature, capability)


def compile_sweep(key: KernelKey, capability: tuple[int, int]) -> str:
    sweep, tile_format, constants, widths = key
    do_tile, sizes_of = _tile_function(sweep, tile_format), _sizes_reader(constants)
    read_scaling = scaling.scaling_functions(tile_format.dtype).read_scaling
    is_specialized = constants is not None

    def kernel(tables: PlanTables, given: Sizes, buffers: Buffers, strided: Matrices) -> None:
        matrices = Matrices(
            _with_width(strided.x, widths.x),
            _with_width(strided.cotangent, widths.cotangent),
            _with_width(strided.weights, widths.weights),
            _with_width(strided.out, widths.out),
            strided.directions,
        )
        whole, ragged = sizes_of(given, True), sizes_of(given, False)
        is_needed, scales = read_scaling(buffers, ragged)
        tile = u32(cuda.blockIdx.x)
        while is_needed and first_row(ragged, tile) < ragged.rows:
            first = first_row(ragged, tile)
            if is_specialized and first + 4 * whole.stride <= whole.rows:
                do_tile(tables, whole, scales, buffers.workspace, matrices, first)
            else:
                do_tile(tables, ragged, scales, buffers.workspace, matrices, first)
            tile = u32(tile + cuda.gridDim.x)

    return toolkit.compile_ptx(kernel, _signature(sweep, tile_format), capability)


def _signature(sweep: SweepName, tile: TileFormat) -> toolkit.Description:
    word = word_of(tile.uses_workspace).name
    tables = PlanTables(
        inputs="uint32",
        following="uint32",
        stages="uint32",
        helpers=word,
        outputs=word,
        recurrence=tile.dtype,
        transpose=Transpose(phases="uint32", targets="uint32", entries=word),
    )
    given = Matrix(codec(tile.stored)[0])
    out = Matrix("float64") if sweep == "moments" else given
    matrices = Matrices(given, given, given, out, (given,) * tile.directions)
    return tables, Sizes(orders=(0,) * tile.directions), _buffer_types(tile.dtype), matrices


def _buffer_types(dtype: str) -> Buffers:
    return Buffers(
        linear="float64",
        domain="float64",
        means="float64",
        stds="float64",
        findings="int32",
        single_table="float32",
        double_table="float64",
        workspace=dtype,
    )


@cache
def _tile_function(sweep: SweepName, tile_format: TileFormat) -> DoTile:
    """Numba compiles it once for the general kernel and all the specialized ones."""
    return _SWEEPS[sweep](tile_format)


@device_function
def _given_sizes(given: Sizes, is_whole: bool) -> Sizes:
    return given


def _sizes_reader(constants: Sizes | None) -> Callable[[Sizes, bool], Sizes]:
    if constants is None:
        return _given_sizes
    others: tuple = (*map(int, constants[2:-1]), constants.orders)

    @device_function
    def constant_sizes(given: Sizes, is_whole: bool) -> Sizes:
        return Sizes(given.rows, int(is_whole), *others)

    return constant_sizes


@device_function
def _with_width(matrix: Matrix, width: int) -> Matrix:
    """The same matrix, with constant steps if it is known to be contiguous."""
    return Matrix(
        matrix.data, width if width else matrix.row_step, 1 if width else matrix.column_step
    )
