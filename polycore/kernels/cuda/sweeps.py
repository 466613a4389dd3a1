"""The CUDA sweeps that go from x to the terms. Each makes the device function for one tile."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeAlias

from polycore.kernels.cuda.arguments import (
    MOST_OUTPUTS,
    Matrices,
    Matrix,
    PlanTables,
    Pointer,
    Sizes,
    TileFormat,
)
from polycore.kernels.cuda.quads import Quad, add, get, put, same, scale, shift
from polycore.kernels.cuda.scaling import Scaling, scaling_functions
from polycore.kernels.cuda.slots import leibniz, product, slot_functions
from polycore.kernels.cuda.tiles import has_row, number_type, split, tile_functions, u32
from polycore.kernels.cuda.toolkit import cuda, device_function

# It takes (tables, sizes, scaling, workspace, matrices, the tile's first row).
DoTile: TypeAlias = Callable[[PlanTables, Sizes, Scaling, Pointer, Matrices, int], None]


class _TermColumn(NamedTuple):
    number: int
    slots: tuple[int, int]  # whose product it is
    statistics: tuple[float, float, float]


@cache
def _term_functions(
    tile_format: TileFormat,
) -> tuple[Callable[..., _TermColumn], Callable[..., Quad]]:
    """Device functions that look up a column's table entries, and compute its term for a group."""
    unpack = tile_functions(tile_format).unpack
    statistics_of = scaling_functions(tile_format.dtype).statistics_of
    last_plane = 2**tile_format.directions - 1

    @device_function
    def look_up(tables: PlanTables, sizes: Sizes, scaling: Scaling, number: int) -> _TermColumn:
        slots = unpack(tables.outputs[number])
        return _TermColumn(number, slots, statistics_of(scaling, sizes, number))

    @device_function
    def term(memory: Pointer, sizes: Sizes, base: int, column: _TermColumn, one: float) -> Quad:
        (left, right), (mean, factor, gain) = column.slots, column.statistics
        if last_plane:
            centered = leibniz(memory, sizes, base, left, right, last_plane)
        else:
            # `one` is 1 read from memory. It rounds the product before the mean is subtracted, as
            # it was when the mean was measured; fused, a constant term would not come out as 0.
            centered = shift(scale(product(memory, base, left, right), one), mean)
        return scale(scale(centered, factor), gain)

    return look_up, term


def _by_column(
    tile_format: TileFormat, prepare: Callable[..., None], visit: Callable[..., None]
) -> DoTile:
    """A sweep in which each thread keeps to a column, so that it loads the table entries once.

    `prepare` fills the tile's memory, and `visit` does one column for every period-th group.
    """
    memory_of, look_up = tile_functions(tile_format).memory_of, _term_functions(tile_format)[0]

    @device_function
    def do_tile(
        tables: PlanTables,
        sizes: Sizes,
        scaling: Scaling,
        workspace: Pointer,
        matrices: Matrices,
        first: int,
    ) -> None:
        memory, origin = memory_of(workspace, sizes)
        prepare(memory, origin, tables, sizes, scaling, first, matrices)
        # The first few threads skip their turn, so that each warp writes whole sectors. Running
        # sums have an alignment of 1 instead, since each must always go to the same thread.
        lead = u32(first * sizes.terms & sizes.alignment - 1)
        item = u32(cuda.blockIdx.y * sizes.span + cuda.threadIdx.x)
        end = u32(min((cuda.blockIdx.y + 1) * sizes.span, sizes.period * sizes.terms + lead))
        while item < end:
            if item >= lead:
                group, number = split(item - lead, sizes.terms)
                column = look_up(tables, sizes, scaling, number)
                visit(memory, origin, sizes, first, group, column, matrices.out)
            item = u32(item + sizes.threads)

    return do_tile


def expand(tile_format: TileFormat) -> DoTile:
    """Writes the terms to `out`."""
    term, write = _term_functions(tile_format)[1], tile_functions(tile_format).write

    @device_function
    def visit(
        memory: Pointer,
        origin: int,
        sizes: Sizes,
        first: int,
        group: int,
        column: _TermColumn,
        out: Matrix,
    ) -> None:
        one = memory[4 * origin]
        while group < u32(sizes.groups):
            value = term(memory, sizes, origin + group * sizes.pitch, column, one)
            write(out, sizes, first, group, column.number, value)
            group = u32(group + sizes.period)

    return _by_column(tile_format, slot_functions(tile_format).fill_slots, visit)


def moments(tile_format: TileFormat) -> DoTile:
    """Updates `out` by Welford's method. It starts as zeros, (sets of rows, 4, P).

    The four rows are the count, the mean, the sum of squared deviations and the largest deviation.
    """
    term = _term_functions(tile_format)[1]

    @device_function
    def visit(
        memory: Pointer,
        origin: int,
        sizes: Sizes,
        first: int,
        group: int,
        column: _TermColumn,
        out: Matrix,
    ) -> None:
        state, step, one = out.data, sizes.terms, memory[4 * origin]
        at = 4 * step * (cuda.blockIdx.x * sizes.period + group) + column.number
        count, mean = state[at], state[at + step]
        squares, size = state[at + 2 * step], state[at + 3 * step]
        while group < u32(sizes.groups):
            value = term(memory, sizes, origin + group * sizes.pitch, column, one)
            for k in range(4):
                if has_row(sizes, first, group, k):
                    count, deviation = count + 1, value[k] - mean
                    mean += deviation / count
                    squares += deviation * (value[k] - mean)
                    size = max(size, abs(deviation))
            group = u32(group + sizes.period)
        state[at], state[at + step] = count, mean
        state[at + 2 * step], state[at + 3 * step] = squares, size

    return _by_column(tile_format, slot_functions(tile_format).fill_slots, visit)


def weight_gradient(tile_format: TileFormat) -> DoTile:
    """Adds cotangent.T @ terms to `out`, where each set of rows has k rows of its own."""
    real, term = number_type(tile_format.dtype), _term_functions(tile_format)[1]
    fill_slots = slot_functions(tile_format).fill_slots
    hold_outputs, planes = tile_functions(tile_format).hold_outputs, 2**tile_format.directions

    @device_function
    def prepare(
        memory: Pointer,
        origin: int,
        tables: PlanTables,
        sizes: Sizes,
        scaling: Scaling,
        first: int,
        matrices: Matrices,
    ) -> None:
        fill_slots(memory, origin, tables, sizes, scaling, first, matrices)
        hold_outputs(memory, origin + planes * sizes.plane, sizes, first, matrices.cotangent)

    @device_function
    def visit(
        memory: Pointer,
        origin: int,
        sizes: Sizes,
        first: int,
        group: int,
        column: _TermColumn,
        out: Matrix,
    ) -> None:
        sums, one = out.data, memory[4 * origin]
        row = sizes.outputs * (cuda.blockIdx.x * sizes.period + group)
        at = row * out.row_step + column.number * out.column_step
        totals = cuda.local.array(MOST_OUTPUTS, real)
        for output in range(MOST_OUTPUTS):
            totals[output] = 0
        while group < u32(sizes.groups):
            base = u32(origin + group * sizes.pitch)
            value = term(memory, sizes, base, column, one)
            for output in range(MOST_OUTPUTS):
                if output < sizes.outputs:
                    cotangent = get(memory, base + planes * sizes.plane + output)
                    for k in range(4):
                        if has_row(sizes, first, group, k):
                            totals[output] += value[k] * cotangent[k]
            group = u32(group + sizes.period)
        for output in range(MOST_OUTPUTS):
            if output < sizes.outputs:
                sums[at + output * out.row_step] += totals[output]

    return _by_column(tile_format, prepare, visit)


def evaluate(tile_format: TileFormat, at_once: int) -> DoTile:
    """Computes terms @ weights.T, for `at_once` outputs in each pass over the terms.

    `period` threads share the columns of a group, and then add up their sums in a tree.
    """
    real, (look_up, term) = number_type(tile_format.dtype), _term_functions(tile_format)
    memory_of, _, _, write, _ = tile_functions(tile_format)
    fill_slots = slot_functions(tile_format).fill_slots
    n_totals, planes = 4 * at_once, 2**tile_format.directions

    @device_function
    def do_tile(
        tables: PlanTables,
        sizes: Sizes,
        scaling: Scaling,
        workspace: Pointer,
        matrices: Matrices,
        first: int,
    ) -> None:
        weights = matrices.weights
        memory, origin = memory_of(workspace, sizes)
        part, group = split(cuda.threadIdx.x, sizes.groups)
        base, is_used = u32(origin + group * sizes.pitch), part < sizes.period
        partials = u32(base + planes * sizes.plane + part * at_once)
        totals = cuda.local.array(n_totals, real)
        fill_slots(memory, origin, tables, sizes, scaling, first, matrices)
        for lowest in range(0, sizes.outputs, at_once):
            for output in range(at_once):
                put(totals, output, same(real(0)))
            column, one = part, memory[4 * origin]
            while is_used and column < u32(sizes.terms):
                value = term(memory, sizes, base, look_up(tables, sizes, scaling, column), one)
                for output in range(at_once):
                    row = min(lowest + output, sizes.outputs - 1)
                    weight = real(
                        weights.data[row * weights.row_step + column * weights.column_step]
                    )
                    put(totals, output, add(get(totals, output), scale(value, weight)))
                column = u32(column + sizes.period)
            left = sizes.period
            while left > 1:
                kept = (left + 1) // 2
                if kept <= part < left:
                    for output in range(at_once):
                        put(memory, partials + output, get(totals, output))
                cuda.syncthreads()
                if part + kept < left:
                    for output in range(at_once):
                        other = get(memory, partials + kept * at_once + output)
                        put(totals, output, add(get(totals, output), other))
                left = kept
            for output in range(at_once):
                if part == 0 and lowest + output < sizes.outputs:
                    write(matrices.out, sizes, first, group, lowest + output, get(totals, output))
            cuda.syncthreads()

    return do_tile
