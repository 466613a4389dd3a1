"""The CUDA sweep from a cotangent of the terms to that of x. It runs the phases of `program`.

A slot's *adjoint* is the gradient by that slot. The cotangent is loaded a *panel* of columns at a
time, since a whole row of it may not fit in the tile.

With directions, the same sweep is differentiated along them: adjoints and partial sums have planes
as the slots do. Leibniz's rule holds for them, since no adjoint shares an input with its slot. The
cotangent is a constant, so its panel has no planes, and lies behind the last.
"""

from polycore.kernels.cuda.arguments import (
    Matrices,
    PlanTables,
    Pointer,
    Sizes,
    TileFormat,
    Transpose,
    word_of,
)
from polycore.kernels.cuda.program import SEGMENT, WARP
from polycore.kernels.cuda.quads import (
    Quad,
    add,
    get,
    multiply,
    put,
    same,
    scale,
    times_unless_zero,
)
from polycore.kernels.cuda.scaling import Scaling, scaling_functions
from polycore.kernels.cuda.slots import leibniz, product, slot_functions
from polycore.kernels.cuda.sweeps import DoTile
from polycore.kernels.cuda.tiles import column_of, number_type, split, tile_functions, u32
from polycore.kernels.cuda.toolkit import cuda, device_function

LOADS_IN_FLIGHT = 5  # quads of the cotangent that a thread asks for before it stores any


def pull_back(tile_format: TileFormat, is_weighted: bool) -> DoTile:
    """If `is_weighted`, the cotangent of the terms is `cotangent @ weights`."""
    memory_of, unpack, read, write, hold_outputs = tile_functions(tile_format)
    fill_factors, fill_helpers, _, input_gradient = slot_functions(tile_format)
    real, word = number_type(tile_format.dtype), word_of(tile_format.uses_workspace).type
    _, statistics_of, mapping_of, _ = scaling_functions(tile_format.dtype)
    n_loaded = 5 * LOADS_IN_FLIGHT  # a quad and a factor for each load
    n_directions, planes = tile_format.directions, 2**tile_format.directions

    @device_function
    def cotangent_of(
        memory: Pointer,
        origin: int,
        sizes: Sizes,
        first: int,
        group: int,
        column: int,
        matrices: Matrices,
    ) -> Quad:
        if not is_weighted:
            return read(matrices.cotangent, sizes, first, group, column)
        weights = matrices.weights
        total, held = same(real(0)), origin + (group + 1) * sizes.pitch - sizes.outputs
        for output in range(sizes.outputs):
            weight = real(weights.data[output * weights.row_step + column * weights.column_step])
            total = add(total, scale(get(memory, held + output), weight))
        return total

    @device_function
    def load_panel(
        memory: Pointer,
        origin: int,
        sizes: Sizes,
        scaling: Scaling,
        first: int,
        start: int,
        matrices: Matrices,
    ) -> None:
        """Copies the panel that begins at column `start`, times the terms' factors, to the tile."""
        loaded = cuda.local.array(n_loaded, real)
        item, items = u32(cuda.threadIdx.x), u32(sizes.groups * sizes.panel)
        while item < items:
            for load in range(LOADS_IN_FLIGHT):
                group, offset = split(item + load * sizes.threads, sizes.panel)
                column, cotangent, factor = u32(start + offset), same(real(0)), real(0)
                if u32(item + load * sizes.threads) < items and column < sizes.terms:
                    cotangent = cotangent_of(memory, origin, sizes, first, group, column, matrices)
                    factor = statistics_of(scaling, sizes, column)[1]
                put(loaded, load, cotangent)
                loaded[4 * LOADS_IN_FLIGHT + load] = factor
            for load in range(LOADS_IN_FLIGHT):
                group, offset = split(item + load * sizes.threads, sizes.panel)
                if u32(item + load * sizes.threads) < items:
                    scaled = scale(get(loaded, load), loaded[4 * LOADS_IN_FLIGHT + load])
                    put(
                        memory, origin + group * sizes.pitch + planes * sizes.plane + offset, scaled
                    )
            item = u32(item + LOADS_IN_FLIGHT * sizes.threads)

    @device_function
    def share_of(memory: Pointer, sizes: Sizes, base: int, entry: int, subset: int) -> Quad:
        """The plane `subset` of the product of the two places that an entry names."""
        source, other = unpack(entry)
        if n_directions:
            if source >= u32(sizes.plane):
                cotangent = get(memory, u32(base + (planes - 1) * sizes.plane + source))
                slope = get(memory, u32(base + subset * sizes.plane + other))
                return times_unless_zero(slope, cotangent) if subset else multiply(slope, cotangent)
            if subset:
                return leibniz(memory, sizes, base, source, other, subset)
        return product(memory, base, source, other)

    @device_function
    def sum_segments(
        memory: Pointer, origin: int, sizes: Sizes, transpose: Transpose, start: int, count: int
    ) -> None:
        """Runs one phase. A *team* has a thread for each group, and sums one segment at a time."""
        item, group = split(cuda.threadIdx.x, sizes.groups)
        base, teams = u32(origin + group * sizes.pitch), split(sizes.threads, sizes.groups)[0]
        entries, items = cuda.local.array(SEGMENT, word), u32(planes * count)
        if item >= teams:
            item = items
        while item < items:
            subset, segment = split(item, count) if n_directions else (u32(0), item)
            warp, lane = split(start + segment, WARP)
            # With directions the sum below is too long to unroll, so it cannot index registers.
            if not n_directions:
                for position in range(SEGMENT):
                    entries[position] = transpose.entries[(warp * SEGMENT + position) * WARP + lane]
            target, total = transpose.targets[start + segment], same(real(0))
            own = u32(base + subset * sizes.plane)
            if target < u32(2 * sizes.slots):  # an adjoint; a partial sum starts afresh
                total = get(memory, own + target)
            for position in range(SEGMENT):
                if n_directions:
                    entry = transpose.entries[(warp * SEGMENT + position) * WARP + lane]
                else:
                    entry = entries[position]
                if entry == 0:
                    break
                total = add(total, share_of(memory, sizes, base, entry, subset))
            put(memory, own + target, total)
            item = u32(item + teams)
        cuda.syncthreads()

    @device_function
    def do_tile(
        tables: PlanTables,
        sizes: Sizes,
        scaling: Scaling,
        workspace: Pointer,
        matrices: Matrices,
        first: int,
    ) -> None:
        transpose = tables.transpose
        memory, origin = memory_of(workspace, sizes)
        fill_factors(memory, origin, tables, sizes, scaling, first, matrices)
        item = u32(cuda.threadIdx.x)
        while item < u32(sizes.groups * sizes.slots):
            group, slot = split(item, sizes.slots)
            adjoint = origin + group * sizes.pitch + sizes.slots + slot
            for subset in range(planes):
                put(memory, adjoint + subset * sizes.plane, same(real(0)))
            item = u32(item + sizes.threads)
        if is_weighted:
            held = origin + sizes.pitch - sizes.outputs
            hold_outputs(memory, held, sizes, first, matrices.cotangent)
        load_panel(memory, origin, sizes, scaling, first, 0, matrices)
        fill_helpers(memory, origin, tables, sizes)
        for phase in range(sizes.phases):
            start, count = transpose.phases[2 * phase], transpose.phases[2 * phase + 1]
            if 0 < phase * sizes.panel < sizes.terms:
                load_panel(memory, origin, sizes, scaling, first, phase * sizes.panel, matrices)
                cuda.syncthreads()
            sum_segments(memory, origin, sizes, transpose, start, count)
        item = u32(cuda.threadIdx.x)
        while item < u32(sizes.groups * sizes.inputs):
            group, index = split(item, sizes.inputs)
            base, column = u32(origin + group * sizes.pitch), column_of(tables, sizes, index)
            value = input_gradient(memory, tables, sizes, base, index)
            value = scale(value, mapping_of(scaling, sizes, column)[2])
            write(matrices.out, sizes, first, group, column, scale(value, scaling.gain))
            item = u32(item + sizes.threads)

    return do_tile
