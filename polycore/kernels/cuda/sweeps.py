"""The CUDA kernels.

Each is given as a function that does one tile, and takes (tables, sizes, scaling, workspace,
operands, first row). `over_tiles` makes a kernel of it.
"""

from typing import Any

from polycore.kernels.cuda.program import SEGMENT, WARP
from polycore.kernels.cuda.quads import add, get, put, same, scale
from polycore.kernels.cuda.tiles import (
    Build,
    Matrix,
    Sizes,
    column_of,
    first_row,
    has_row,
    product,
    split,
    tangent,
    tile_functions,
    u32,
)
from polycore.kernels.cuda.toolkit import cuda, device_function

MOST_OUTPUTS = 8  # of a fused evaluation
LOADS_IN_FLIGHT = 5  # quads of the gradient that a thread asks for before it stores any


@device_function
def _pin(matrix: Matrix, width: int) -> Matrix:
    return Matrix(
        matrix.data, width if width else matrix.row_step, 1 if width else matrix.column_step
    )


def over_tiles(do_tile: Any, fixed: tuple[int, ...] | None) -> Any:
    """The kernel whose blocks stride over the tiles.

    For a large job, `fixed` has all sizes but the rows, and then the widths of four matrices, or 0
    for one that is not contiguous. As constants they remove most of the index arithmetic.
    """
    if fixed is None:

        def kernel(tables: Any, sizes: Sizes, scaling: Any, workspace: Any, operands: Any) -> None:
            tile = u32(cuda.blockIdx.x)
            while first_row(sizes, tile) < sizes.rows:
                do_tile(tables, sizes, scaling, workspace, operands, first_row(sizes, tile))
                tile = u32(tile + cuda.gridDim.x)

        return kernel

    constants, widths = fixed[2:-4], fixed[-4:]

    def specialized(tables: Any, given: Sizes, scaling: Any, workspace: Any, operands: Any) -> None:
        pinned = (
            _pin(operands[0], widths[0]),
            _pin(operands[1], widths[1]),
            _pin(operands[2], widths[2]),
            _pin(operands[3], widths[3]),
            operands[4],
        )
        whole, ragged = Sizes(given.rows, 1, *constants), Sizes(given.rows, 0, *constants)
        tile = u32(cuda.blockIdx.x)
        while first_row(whole, tile) < whole.rows:
            first = first_row(whole, tile)
            if first + 4 * whole.stride <= whole.rows:
                do_tile(tables, whole, scaling, workspace, pinned, first)
            else:
                do_tile(tables, ragged, scaling, workspace, pinned, first)
            tile = u32(tile + cuda.gridDim.x)

    return specialized


def tabulate(build: Build) -> Any:
    """The kernel that converts the scaling once, to save a large job doing it for every tile."""
    statistics_of = tile_functions(build).statistics_of

    def kernel(tables: Any, sizes: Sizes, scaling: Any, workspace: Any, operands: Any) -> None:
        column, table = cuda.blockIdx.x * sizes.threads + cuda.threadIdx.x, scaling[2]
        if column < sizes.terms:
            table[column], table[sizes.terms + column] = statistics_of(scaling, sizes, column)

    return kernel


def _by_column(build: Build, prepare: Any, visit: Any) -> Any:
    """Threads each keep to a column, so that its table entries load once."""
    tile = tile_functions(build)
    memory_of, unpack, statistics_of = tile.memory_of, tile.unpack, tile.statistics_of

    @device_function
    def do_tile(
        tables: Any, sizes: Sizes, scaling: Any, workspace: Any, operands: Any, first: int
    ) -> None:
        memory, origin = memory_of(workspace, sizes)
        prepare(memory, origin, tables, sizes, first, operands)
        # Starting early puts each warp on whole sectors. Running sums need one owner instead.
        lead = u32(first * sizes.terms & sizes.alignment - 1)
        item = u32(cuda.blockIdx.y * sizes.span + cuda.threadIdx.x)
        end = u32(min((cuda.blockIdx.y + 1) * sizes.span, sizes.period * sizes.terms + lead))
        while item < end:
            if item >= lead:
                group, column = split(item - lead, sizes.terms)
                pair = unpack(tables.outputs[column])
                statistics = statistics_of(scaling, sizes, column)
                visit(memory, sizes, (origin, first, group, column, pair, statistics), operands)
            item = u32(item + sizes.threads)

    return do_tile


def _slots_of_x(build: Build) -> Any:
    fill_slots = tile_functions(build).fill_slots

    @device_function
    def prepare(
        memory: Any, origin: int, tables: Any, sizes: Sizes, first: int, operands: Any
    ) -> None:
        fill_slots(memory, origin, tables, sizes, first, operands[0], None)

    return prepare


def forward(build: Build) -> Any:
    """Operands: x, out."""
    term, write = tile_functions(build).term, tile_functions(build).write

    @device_function
    def visit(memory: Any, sizes: Sizes, place: Any, operands: Any) -> None:
        origin, first, group, column, pair, statistics = place
        one = memory[4 * origin]
        while group < u32(sizes.groups):
            value = term(memory, origin + group * sizes.pitch, pair, statistics, one)
            write(operands[1], sizes, first, group, column, value)
            group = u32(group + sizes.period)

    return _by_column(build, _slots_of_x(build), visit)


def jvp(build: Build) -> Any:
    """Operands: x, v, out."""
    fill_slots, write = tile_functions(build).fill_slots, tile_functions(build).write

    @device_function
    def prepare(
        memory: Any, origin: int, tables: Any, sizes: Sizes, first: int, operands: Any
    ) -> None:
        fill_slots(memory, origin, tables, sizes, first, operands[0], operands[1])

    @device_function
    def visit(memory: Any, sizes: Sizes, place: Any, operands: Any) -> None:
        origin, first, group, column, pair, statistics = place
        while group < u32(sizes.groups):
            value = tangent(memory, sizes, origin + group * sizes.pitch, pair[0], pair[1])
            write(operands[2], sizes, first, group, column, scale(value, statistics[1]))
            group = u32(group + sizes.period)

    return _by_column(build, prepare, visit)


def moments(build: Build) -> Any:
    """Welford's update. Operands: x, and zeroed state (blocks * period, 4, P).

    The four are the count, the mean, the sum of squared deviations and the largest deviation.
    """
    term = tile_functions(build).term

    @device_function
    def visit(memory: Any, sizes: Sizes, place: Any, operands: Any) -> None:
        origin, first, group, column, pair, statistics = place
        state, step, one = operands[4], sizes.terms, memory[4 * origin]
        at = 4 * step * (cuda.blockIdx.x * sizes.period + group) + column
        count, mean = state[at], state[at + step]
        squares, size = state[at + 2 * step], state[at + 3 * step]
        while group < u32(sizes.groups):
            value = term(memory, origin + group * sizes.pitch, pair, statistics, one)
            for k in range(4):
                if has_row(sizes, first, group, k):
                    count, deviation = count + 1, value[k] - mean
                    mean += deviation / count
                    squares += deviation * (value[k] - mean)
                    size = max(size, abs(deviation))
            group = u32(group + sizes.period)
        state[at], state[at + step] = count, mean
        state[at + 2 * step], state[at + 3 * step] = squares, size

    return _by_column(build, _slots_of_x(build), visit)


def weight_gradient(build: Build) -> Any:
    """g.T @ terms. Operands: x, g, and zeroed partial sums (blocks * period, outputs, P)."""
    tile = tile_functions(build)
    real, read, fill_slots, term = tile.real, tile.read, tile.fill_slots, tile.term
    hold_outputs = _output_holder(read)

    @device_function
    def prepare(
        memory: Any, origin: int, tables: Any, sizes: Sizes, first: int, operands: Any
    ) -> None:
        fill_slots(memory, origin, tables, sizes, first, operands[0], None)
        hold_outputs(memory, origin + sizes.slots, sizes, first, operands[1])

    @device_function
    def visit(memory: Any, sizes: Sizes, place: Any, operands: Any) -> None:
        origin, first, group, column, pair, statistics = place
        sums, one = operands[4], memory[4 * origin]
        at = sizes.outputs * sizes.terms * (cuda.blockIdx.x * sizes.period + group) + column
        totals = cuda.local.array(MOST_OUTPUTS, real)
        for output in range(MOST_OUTPUTS):
            totals[output] = 0
        while group < u32(sizes.groups):
            base = u32(origin + group * sizes.pitch)
            value = term(memory, base, pair, statistics, one)
            for output in range(MOST_OUTPUTS):
                if output < sizes.outputs:
                    owed = get(memory, base + sizes.slots + output)
                    for k in range(4):
                        if has_row(sizes, first, group, k):
                            totals[output] += value[k] * owed[k]
            group = u32(group + sizes.period)
        for output in range(MOST_OUTPUTS):
            if output < sizes.outputs:
                sums[at + output * sizes.terms] += totals[output]

    return _by_column(build, prepare, visit)


def _output_holder(read: Any) -> Any:
    @device_function
    def hold(memory: Any, at: int, sizes: Sizes, first: int, g: Any) -> None:
        """Copies the tile's rows of the few columns of g to each group's memory."""
        for item in range(cuda.threadIdx.x, sizes.groups * sizes.outputs, sizes.threads):
            group, output = split(item, sizes.outputs)
            put(memory, at + group * sizes.pitch + output, read(g, sizes, first, group, output))
        cuda.syncthreads()

    return hold


def evaluate(build: Build, outputs: int) -> Any:
    """terms @ weights.T, `outputs` at a time. Operands: x, weights, out.

    `period` threads share the columns of a group, and then add up their sums in a tree.
    """
    tile = tile_functions(build)
    real, memory_of, fill_slots = tile.real, tile.memory_of, tile.fill_slots
    unpack, statistics_of, term = tile.unpack, tile.statistics_of, tile.term
    write, n_totals = tile.write, 4 * outputs

    @device_function
    def do_tile(
        tables: Any, sizes: Sizes, scaling: Any, workspace: Any, operands: Any, first: int
    ) -> None:
        x, weights, out = operands[0], operands[1], operands[2]
        memory, origin = memory_of(workspace, sizes)
        part, group = split(cuda.threadIdx.x, sizes.groups)
        base, is_used = u32(origin + group * sizes.pitch), part < sizes.period
        partials = u32(base + sizes.slots + part * outputs)
        totals = cuda.local.array(n_totals, real)
        fill_slots(memory, origin, tables, sizes, first, x, None)
        for lowest in range(0, sizes.outputs, outputs):
            for output in range(outputs):
                put(totals, output, same(real(0)))
            column, one = part, memory[4 * origin]
            while is_used and column < u32(sizes.terms):
                pair = unpack(tables.outputs[column])
                value = term(memory, base, pair, statistics_of(scaling, sizes, column), one)
                for output in range(outputs):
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
                    for output in range(outputs):
                        put(memory, partials + output, get(totals, output))
                cuda.syncthreads()
                if part + kept < left:
                    for output in range(outputs):
                        other = get(memory, partials + kept * outputs + output)
                        put(totals, output, add(get(totals, output), other))
                left = kept
            for output in range(outputs):
                if part == 0 and lowest + output < sizes.outputs:
                    write(out, sizes, first, group, lowest + output, get(totals, output))
            cuda.syncthreads()

    return do_tile


def vjp(build: Build, is_evaluation: bool) -> Any:
    """The phases of `polycore.kernels.cuda.program`. Operands: x, g, weights, out, transpose.

    If `is_evaluation`, the gradient of the terms is g @ weights; otherwise it is g.
    """
    tile = tile_functions(build)
    real, memory_of, read = tile.real, tile.memory_of, tile.read
    fill_factors, fill_helpers = tile.fill_factors, tile.fill_helpers
    unpack, statistics_of, input_gradient = tile.unpack, tile.statistics_of, tile.input_gradient
    write, hold_outputs = tile.write, _output_holder(read)
    word, n_loaded = tile.word, 5 * LOADS_IN_FLIGHT

    @device_function
    def gradient(
        memory: Any, origin: int, sizes: Sizes, first: int, group: int, column: int, operands: Any
    ) -> Any:
        g, weights = operands[1], operands[2]
        if not is_evaluation:
            return read(g, sizes, first, group, column)
        total, held = same(real(0)), origin + (group + 1) * sizes.pitch - sizes.outputs
        for output in range(sizes.outputs):
            weight = real(weights.data[output * weights.row_step + column * weights.column_step])
            total = add(total, scale(get(memory, held + output), weight))
        return total

    @device_function
    def load_panel(
        memory: Any, origin: int, sizes: Sizes, scaling: Any, first: int, start: int, operands: Any
    ) -> None:
        loaded = cuda.local.array(n_loaded, real)
        item, items = u32(cuda.threadIdx.x), u32(sizes.groups * sizes.panel)
        while item < items:
            for load in range(LOADS_IN_FLIGHT):
                group, offset = split(item + load * sizes.threads, sizes.panel)
                column, owed, factor = u32(start + offset), same(real(0)), real(0)
                if group < sizes.groups and column < sizes.terms:
                    owed = gradient(memory, origin, sizes, first, group, column, operands)
                    factor = statistics_of(scaling, sizes, column)[1]
                put(loaded, load, owed)
                loaded[4 * LOADS_IN_FLIGHT + load] = factor
            for load in range(LOADS_IN_FLIGHT):
                group, offset = split(item + load * sizes.threads, sizes.panel)
                if group < sizes.groups:
                    owed = scale(get(loaded, load), loaded[4 * LOADS_IN_FLIGHT + load])
                    put(memory, origin + group * sizes.pitch + 2 * sizes.slots + offset, owed)
            item = u32(item + LOADS_IN_FLIGHT * sizes.threads)

    @device_function
    def sum_segments(
        memory: Any, origin: int, sizes: Sizes, transpose: Any, start: int, count: int
    ) -> None:
        segment, group = split(cuda.threadIdx.x, sizes.groups)
        base, teams = u32(origin + group * sizes.pitch), split(sizes.threads, sizes.groups)[0]
        entries = cuda.local.array(SEGMENT, word)
        if segment >= teams:
            segment = count
        while segment < count:
            warp, lane = split(start + segment, WARP)
            for position in range(SEGMENT):
                entries[position] = transpose.entries[(warp * SEGMENT + position) * WARP + lane]
            target, total = transpose.targets[start + segment], same(real(0))
            if target < u32(2 * sizes.slots):  # an adjoint; a partial sum starts afresh
                total = get(memory, base + target)
            for position in range(SEGMENT):
                if entries[position] == 0:
                    break
                source, other = unpack(entries[position])
                total = add(total, product(memory, base, source, other))
            put(memory, base + target, total)
            segment = u32(segment + teams)
        cuda.syncthreads()

    @device_function
    def do_tile(
        tables: Any, sizes: Sizes, scaling: Any, workspace: Any, operands: Any, first: int
    ) -> None:
        x, g, _, out, transpose = operands
        memory, origin = memory_of(workspace, sizes)
        fill_factors(memory, origin, tables, sizes, first, x, None)
        item = u32(cuda.threadIdx.x)
        while item < u32(sizes.groups * sizes.slots):
            group, slot = split(item, sizes.slots)
            put(memory, origin + group * sizes.pitch + sizes.slots + slot, same(real(0)))
            item = u32(item + sizes.threads)
        if is_evaluation:
            hold_outputs(memory, origin + sizes.pitch - sizes.outputs, sizes, first, g)
        load_panel(memory, origin, sizes, scaling, first, 0, operands)
        fill_helpers(memory, origin, tables, sizes, None)
        for phase in range(sizes.phases):
            start, count = transpose.phases[2 * phase], transpose.phases[2 * phase + 1]
            if 0 < phase * sizes.panel < sizes.terms:
                load_panel(memory, origin, sizes, scaling, first, phase * sizes.panel, operands)
                cuda.syncthreads()
            sum_segments(memory, origin, sizes, transpose, start, count)
        item = u32(cuda.threadIdx.x)
        while item < u32(sizes.groups * sizes.inputs):
            group, index = split(item, sizes.inputs)
            value = input_gradient(memory, tables, sizes, u32(origin + group * sizes.pitch), index)
            write(out, sizes, first, group, column_of(tables, sizes, index), value)
            item = u32(item + sizes.threads)

    return do_tile
