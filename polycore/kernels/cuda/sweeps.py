"""The CUDA kernels. Each is built for a precision and a kind of memory, never for a basis.

All take (tables, sizes, scaling, workspace, operands). Blocks stride over the tiles of rows.
"""

from typing import Any

from polycore.kernels.cuda.program import WARP
from polycore.kernels.cuda.quads import add, get, put, same, scale
from polycore.kernels.cuda.tiles import (
    Build,
    Sizes,
    product,
    rows_left,
    split,
    tangent,
    tile_functions,
    u32,
)
from polycore.kernels.cuda.toolkit import cuda, device_function

MOST_OUTPUTS = 8  # of a fused evaluation
LOADS_IN_FLIGHT = 4  # quads of the gradient that a thread asks for before it stores any


@device_function
def _tiles(sizes: Sizes) -> tuple[int, int, int]:
    """The range of this block's first rows."""
    return 4 * sizes.groups * cuda.blockIdx.x, sizes.rows, 4 * sizes.groups * cuda.gridDim.x


def _by_column(build: Build, prepare: Any, visit: Any) -> Any:
    """A kernel whose threads each keep to a column, so that its table entries load once."""
    tile = tile_functions(build)
    memory_of, unpack, statistics_of = tile.memory_of, tile.unpack, tile.statistics_of

    def kernel(tables: Any, sizes: Sizes, scaling: Any, workspace: Any, operands: Any) -> None:
        memory, origin = memory_of(workspace, sizes)
        start = cuda.blockIdx.y * sizes.columns
        columns = u32(min(sizes.columns, sizes.terms - start))
        first, stop, step = _tiles(sizes)
        while first < stop:
            prepare(memory, origin, tables, sizes, first, operands)
            item = u32(cuda.threadIdx.x)
            while item < u32(sizes.period * columns):
                group, offset = split(item, columns)
                column = u32(start + offset)
                pair = unpack(tables.outputs[column])
                statistics = statistics_of(scaling, sizes, column)
                visit(memory, origin, sizes, first, group, column, pair, statistics, operands)
                item = u32(item + cuda.blockDim.x)
            first += step

    return kernel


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
    def visit(
        memory: Any,
        origin: int,
        sizes: Sizes,
        first: int,
        group: int,
        column: int,
        pair: Any,
        statistics: Any,
        operands: Any,
    ) -> None:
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
    def visit(
        memory: Any,
        origin: int,
        sizes: Sizes,
        first: int,
        group: int,
        column: int,
        pair: Any,
        statistics: Any,
        operands: Any,
    ) -> None:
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
    def visit(
        memory: Any,
        origin: int,
        sizes: Sizes,
        first: int,
        group: int,
        column: int,
        pair: Any,
        statistics: Any,
        operands: Any,
    ) -> None:
        state, step, one = operands[1], sizes.terms, memory[4 * origin]
        at = 4 * step * (cuda.blockIdx.x * sizes.period + group) + column
        count, mean = state[at], state[at + step]
        squares, size = state[at + 2 * step], state[at + 3 * step]
        while group < u32(sizes.groups):
            value = term(memory, origin + group * sizes.pitch, pair, statistics, one)
            for k in range(4):
                if group + k * sizes.groups < rows_left(sizes, first):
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
    def visit(
        memory: Any,
        origin: int,
        sizes: Sizes,
        first: int,
        group: int,
        column: int,
        pair: Any,
        statistics: Any,
        operands: Any,
    ) -> None:
        sums, one = operands[2], memory[4 * origin]
        at = sizes.count * sizes.terms * (cuda.blockIdx.x * sizes.period + group) + column
        totals = cuda.local.array(MOST_OUTPUTS, real)
        for output in range(MOST_OUTPUTS):
            totals[output] = 0
        while group < u32(sizes.groups):
            base = u32(origin + group * sizes.pitch)
            value = term(memory, base, pair, statistics, one)
            for output in range(MOST_OUTPUTS):
                if output < sizes.count:
                    owed = get(memory, base + sizes.slots + output)
                    for k in range(4):
                        if u32(group + k * sizes.groups) < rows_left(sizes, first):
                            totals[output] += value[k] * owed[k]
            group = u32(group + sizes.period)
        for output in range(MOST_OUTPUTS):
            if output < sizes.count:
                sums[at + output * sizes.terms] += totals[output]

    return _by_column(build, prepare, visit)


def _output_holder(read: Any) -> Any:
    @device_function
    def hold(memory: Any, at: int, sizes: Sizes, first: int, g: Any) -> None:
        """Copies the tile's rows of the few columns of g to each group's memory."""
        for item in range(cuda.threadIdx.x, sizes.groups * sizes.count, cuda.blockDim.x):
            group, output = split(item, sizes.count)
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

    def kernel(tables: Any, sizes: Sizes, scaling: Any, workspace: Any, operands: Any) -> None:
        x, weights, out = operands
        memory, origin = memory_of(workspace, sizes)
        part, group = split(cuda.threadIdx.x, sizes.groups)
        base, is_used = u32(origin + group * sizes.pitch), part < sizes.period
        partials = u32(base + sizes.slots + part * outputs)
        totals = cuda.local.array(n_totals, real)
        first, stop, step = _tiles(sizes)
        while first < stop:
            fill_slots(memory, origin, tables, sizes, first, x, None)
            for lowest in range(0, sizes.count, outputs):
                for output in range(outputs):
                    put(totals, output, same(real(0)))
                column, one = part, memory[4 * origin]
                while is_used and column < u32(sizes.terms):
                    pair = unpack(tables.outputs[column])
                    value = term(memory, base, pair, statistics_of(scaling, sizes, column), one)
                    for output in range(outputs):
                        row = min(lowest + output, sizes.count - 1)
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
                    if part == 0 and lowest + output < sizes.count:
                        write(out, sizes, first, group, lowest + output, get(totals, output))
                cuda.syncthreads()
            first += step

    return kernel


def vjp(build: Build, is_evaluation: bool) -> Any:
    """The phases of `polycore.kernels.cuda.program`. Operands: transpose, x, g, weights, out.

    If `is_evaluation`, the gradient of the terms is g @ weights; otherwise it is g.
    """
    tile = tile_functions(build)
    real, memory_of, fill_slots, read = tile.real, tile.memory_of, tile.fill_slots, tile.read
    unpack, statistics_of, input_gradient = tile.unpack, tile.statistics_of, tile.input_gradient
    write, hold_outputs = tile.write, _output_holder(read)
    n_loaded = 4 * LOADS_IN_FLIGHT

    @device_function
    def gradient(
        memory: Any, origin: int, sizes: Sizes, first: int, group: int, column: int, operands: Any
    ) -> Any:
        g, weights = operands[2], operands[3]
        if not is_evaluation:
            return read(g, sizes, first, group, column)
        total, held = same(real(0)), origin + (group + 1) * sizes.pitch - sizes.count
        for output in range(sizes.count):
            weight = real(weights.data[output * weights.row_step + column * weights.column_step])
            total = add(total, scale(get(memory, held + output), weight))
        return total

    @device_function
    def load_panel(
        memory: Any,
        origin: int,
        sizes: Sizes,
        scaling: Any,
        first: int,
        start: int,
        columns: int,
        operands: Any,
    ) -> None:
        loaded = cuda.local.array(n_loaded, real)
        item, items = u32(cuda.threadIdx.x), u32(sizes.groups * columns)
        while item < items:
            for load in range(LOADS_IN_FLIGHT):
                group, offset = split(
                    min(u32(item + load * cuda.blockDim.x), u32(items - 1)), columns
                )
                column = u32(start + offset)
                put(loaded, load, gradient(memory, origin, sizes, first, group, column, operands))
            for load in range(LOADS_IN_FLIGHT):
                own = u32(item + load * cuda.blockDim.x)
                group, offset = split(min(own, u32(items - 1)), columns)
                if own < items:
                    owed = scale(
                        get(loaded, load), statistics_of(scaling, sizes, u32(start + offset))[1]
                    )
                    put(memory, origin + group * sizes.pitch + 2 * sizes.slots + offset, owed)
            item = u32(item + LOADS_IN_FLIGHT * cuda.blockDim.x)
        cuda.syncthreads()

    @device_function
    def sum_segments(
        memory: Any, origin: int, sizes: Sizes, transpose: Any, start: int, count: int
    ) -> None:
        segment, group = split(cuda.threadIdx.x, sizes.groups)
        base, teams = u32(origin + group * sizes.pitch), split(cuda.blockDim.x, sizes.groups)[0]
        if segment >= teams:
            segment = count
        while segment < count:
            target, span = transpose.targets[start + segment], transpose.spans[start + segment]
            entry, total = u32(span >> u32(4)), same(real(0))
            if target < u32(2 * sizes.slots):  # an adjoint; a partial sum starts afresh
                total = get(memory, base + target)
            for position in range(u32(span & u32(15))):
                source, other = unpack(transpose.entries[entry + WARP * position])
                total = add(total, product(memory, base, source, other))
            put(memory, base + target, total)
            segment = u32(segment + teams)
        cuda.syncthreads()

    def kernel(tables: Any, sizes: Sizes, scaling: Any, workspace: Any, operands: Any) -> None:
        transpose, x, g, _, out = operands
        memory, origin = memory_of(workspace, sizes)
        first, stop, step = _tiles(sizes)
        while first < stop:
            fill_slots(memory, origin, tables, sizes, first, x, None)
            item = u32(cuda.threadIdx.x)
            while item < u32(sizes.groups * sizes.slots):
                group, slot = split(item, sizes.slots)
                put(memory, origin + group * sizes.pitch + sizes.slots + slot, same(real(0)))
                item = u32(item + cuda.blockDim.x)
            if is_evaluation:
                hold_outputs(memory, origin + sizes.pitch - sizes.count, sizes, first, g)
            for phase in range(sizes.phases):
                start, columns = transpose.phases[4 * phase + 2], transpose.phases[4 * phase + 3]
                if columns > 0:
                    load_panel(memory, origin, sizes, scaling, first, start, columns, operands)
                start, count = transpose.phases[4 * phase], transpose.phases[4 * phase + 1]
                sum_segments(memory, origin, sizes, transpose, start, count)
            item = u32(cuda.threadIdx.x)
            while item < u32(sizes.groups * sizes.inputs):
                group, index = split(item, sizes.inputs)
                value = input_gradient(
                    memory, tables, sizes, u32(origin + group * sizes.pitch), index
                )
                write(out, sizes, first, group, tables.inputs[index], value)
                item = u32(item + cuda.blockDim.x)
            first += step

    return kernel
