"""The CPU kernels: the plan swept forwards and backwards over one tile of rows at a time.

Outputs pass through a *panel* of a few columns that stays in the first-level cache, so scratch
memory holds the plan's slots but never a row of terms. Each kernel takes a pointer to its scratch
values, the `Directions`, its operands, the `Tables`, and its `Share` of the rows. A build without
directions gets None, and Numba drops the code for them.
"""

import numpy as np

from polycore.kernels.cpu.planes import Directions, fill_planes, pull_plane, pull_planes, push
from polycore.kernels.cpu.simd.lanes import (
    exceeds,
    lane_sum,
    larger_size,
    plus,
    times,
    times_unless_zero,
)
from polycore.kernels.cpu.simd.pointers import (
    Pointer,
    advance,
    broadcast,
    keep_rolled,
    panel_count,
    pointer_to,
    smaller,
    width,
)
from polycore.kernels.cpu.simd.streaming import tile_pace, write_share
from polycore.kernels.cpu.simd.transfer import read, write
from polycore.kernels.cpu.slots import (
    clear,
    compiled,
    fill_slots,
    inlined,
    multiply,
    pull,
    pull_factors,
    pull_helpers,
    silence_padding,
)
from polycore.kernels.cpu.steps import Tables

Operands = tuple[np.ndarray, ...]
Share = tuple[int, int, int]  # the first row, the end of the rows, and the worker


@inlined
def _sizes(directions: Directions | None, tables: Tables) -> tuple[int, int]:
    """How many values the slots take with all that goes with them, and how many their adjoints."""
    if directions is None:
        return tables.n_slots, tables.n_slots
    return directions.planes.end, directions.planes.slopes


@inlined
def _fill(
    slots: Pointer,
    directions: Directions | None,
    x: np.ndarray,
    row: int,
    rows: int,
    tables: Tables,
) -> Pointer:
    """Prepares a tile, and returns the step of its first term."""
    fill_slots(slots, x, row, rows, tables)
    if directions is not None:
        fill_planes(slots, directions, row, rows, tables)
    return advance(tables.steps, tables.outputs_start)


@inlined
def _scale(panel: Pointer, scaling: np.ndarray, column: int, count: int) -> None:
    """The derivative of standardization, which is its own transpose."""
    if scaling.size:
        scales = pointer_to(scaling, 1, column)
        for i in range(count):
            panel[i] = panel[i] * scales[i]


@inlined
def _amplify(values: Pointer, scaling: np.ndarray, count: int) -> None:
    """Applies the scaling's gain. It comes last, so that nothing before it overflows."""
    if scaling.size:
        gain = pointer_to(scaling, 0, scaling.shape[1] - 1)[0]
        for i in range(count if gain != 1 else 0):
            values[i] = values[i] * gain


@inlined
def _terms(
    slots: Pointer,
    directions: Directions | None,
    tables: Tables,
    step: Pointer,
    column: int,
    count: int,
    panel: Pointer,
) -> Pointer:
    """Fills the panel with standardized terms, and returns the next step."""
    scaling = tables.scaling
    if directions is None:
        following = multiply(slots, step, count, panel)
        if scaling.size:
            means, scales = pointer_to(scaling, 0, column), pointer_to(scaling, 1, column)
            for i in range(count):
                panel[i] = (panel[i] - means[i]) * scales[i]
    else:
        following = push(slots, tables.n_slots, directions.planes.subsets - 1, step, count, panel)
        _scale(panel, scaling, column, count)
    _amplify(panel, scaling, count)
    return following


@inlined
def _pull_terms(
    slots: Pointer,
    adjoints: Pointer,
    directions: Directions | None,
    tables: Tables,
    step: Pointer,
    column: int,
    count: int,
    panel: Pointer,
) -> Pointer:
    """The transposed derivative of `_terms`, for cotangents in the panel."""
    _scale(panel, tables.scaling, column, count)
    if directions is None:
        return pull(slots, adjoints, step, count, panel)
    every = directions.planes.subsets - 1
    return pull_plane(slots, adjoints, tables.n_slots, every, step, count, panel)


@inlined
def _write_gradient(
    slots: Pointer,
    adjoints: Pointer,
    directions: Directions | None,
    out: np.ndarray,
    row: int,
    rows: int,
    tables: Tables,
) -> None:
    """Runs `_fill` backwards, from the adjoints of the slots to those of the inputs."""
    if directions is None:
        end = pull_helpers(slots, adjoints, tables)
    else:
        end = pull_planes(slots, adjoints, directions, tables)
    pull_factors(slots, adjoints, end, tables)
    inputs = advance(adjoints, 1)
    for at in range(1, tables.recurrence_start):
        step = tables.steps[at]
        _amplify(inputs, tables.scaling, step.length)
        write(out, row, rows, step.left, step.length, inputs)
        inputs = advance(inputs, step.length)


@inlined
def _watch_inputs(
    slots: Pointer, spare: Pointer, rows: int, tables: Tables, watch: np.ndarray
) -> None:
    """It counts the large ones, since a sum vectorizes along a row and a maximum does not."""
    count, size, inputs = broadcast(slots, 0.0), broadcast(slots, watch[0]), advance(slots, 1)
    for at in range(1, tables.recurrence_start):
        length = tables.steps[at].length
        for i in range(length):
            count = plus(count, exceeds(inputs[i], size))
        inputs = advance(inputs, length)
    spare[0] = count
    silence_padding(spare, 1, rows)
    if lane_sum(spare[0]) > 0:
        watch[1] = 1


@compiled
def expand(
    slots: Pointer, directions: Directions | None, operands: Operands, tables: Tables, share: Share
) -> None:
    """Unless `watch` is empty, `watch[1]` is set if a mapped input's size exceeds `watch[0]`."""
    keep_rolled(slots)
    (x, out, watch), (start, stop, _) = operands, share
    panel, (n_rows, n_terms) = advance(slots, _sizes(directions, tables)[0]), out.shape
    if out.strides[0] < out.strides[1] and stop - start < n_rows:
        # Workers that met in each fresh page would all clear it, so each opens its own columns.
        for column in range(n_terms * start // n_rows, n_terms * stop // n_rows):
            pointer_to(out, start, column)[0] = 0
    for row in range(start, stop, tile_pace(out, panel)):
        rows, column = smaller(width(slots), stop - row), 0
        step = _fill(slots, directions, x, row, rows, tables)
        if watch.size:
            _watch_inputs(slots, panel, rows, tables, watch)
        while column < n_terms:
            count = panel_count(slots, n_terms - column)
            step = _terms(slots, directions, tables, step, column, count, panel)
            write_share(out, start, stop, row, column, count, panel)
            column += count


@compiled
def pull_back(
    slots: Pointer, directions: Directions | None, operands: Operands, tables: Tables, share: Share
) -> None:
    keep_rolled(slots)
    (x, cotangent, out), (start, stop, _) = operands, share
    held, n_adjoints = _sizes(directions, tables)
    adjoints, panel = advance(slots, held), advance(slots, held + n_adjoints)
    for row in range(start, stop, width(slots)):
        rows, column = smaller(width(slots), stop - row), 0
        step = _fill(slots, directions, x, row, rows, tables)
        clear(adjoints, n_adjoints)
        while column < cotangent.shape[1]:
            count = panel_count(slots, cotangent.shape[1] - column)
            read(cotangent, row, rows, column, count, panel)
            step = _pull_terms(slots, adjoints, directions, tables, step, column, count, panel)
            column += count
        _write_gradient(slots, adjoints, directions, out, row, rows, tables)


@compiled
def evaluate(
    slots: Pointer, directions: Directions | None, operands: Operands, tables: Tables, share: Share
) -> None:
    keep_rolled(slots)
    (x, weights, out), (start, stop, _) = operands, share
    totals, (n_outputs, n_terms) = advance(slots, _sizes(directions, tables)[0]), weights.shape
    panel = advance(totals, n_outputs)
    for row in range(start, stop, width(slots)):
        rows, column = smaller(width(slots), stop - row), 0
        step = _fill(slots, directions, x, row, rows, tables)
        clear(totals, n_outputs)
        while column < n_terms:
            count = panel_count(slots, n_terms - column)
            step = _terms(slots, directions, tables, step, column, count, panel)
            for output in range(n_outputs):
                total, weight = broadcast(slots, 0.0), pointer_to(weights, output, column)
                for i in range(count):
                    total = plus(total, times(panel[i], weight[i]))
                totals[output] = totals[output] + total
            column += count
        write(out, row, rows, 0, n_outputs, totals)


@compiled
def evaluate_gradients(
    slots: Pointer, directions: Directions | None, operands: Operands, tables: Tables, share: Share
) -> None:
    """That by x goes to `out`; that by the weights is added to `sums[worker]`.

    An empty `out` or `sums` is not computed.
    """
    keep_rolled(slots)
    (x, weights, cotangent, out, sums), (start, stop, worker) = operands, share
    n_outputs, n_terms = sums.shape[1:]
    held, n_adjoints = _sizes(directions, tables)
    adjoints, cotangents = advance(slots, held), advance(slots, held + n_adjoints)
    panel = advance(cotangents, n_outputs)
    for row in range(start, stop, width(slots)):
        rows, column = smaller(width(slots), stop - row), 0
        step = _fill(slots, directions, x, row, rows, tables)
        clear(adjoints, n_adjoints if out.size else 0)
        read(cotangent, row, rows, 0, n_outputs, cotangents)
        while column < n_terms:
            count, first = panel_count(slots, n_terms - column), step
            if sums.size:
                step = _terms(slots, directions, tables, first, column, count, panel)
                silence_padding(panel, count, rows)
                for output in range(n_outputs):
                    total, factor = pointer_to(sums[worker], output, column), cotangents[output]
                    for i in range(count):
                        total[i] = total[i] + lane_sum(panel[i] * factor)
            if out.size:
                clear(panel, count)
                for output in range(n_outputs):
                    factor, weight = cotangents[output], pointer_to(weights, output, column)
                    for i in range(count):
                        panel[i] = plus(panel[i], times(factor, weight[i]))
                step = _pull_terms(slots, adjoints, directions, tables, first, column, count, panel)
            column += count
        if out.size:
            _write_gradient(slots, adjoints, directions, out, row, rows, tables)


@compiled
def moments(
    slots: Pointer, directions: None, operands: Operands, tables: Tables, share: Share
) -> None:
    """Welford's update, in each lane apart.

    `state[worker]` gets a row for each lane: the means of all terms, their sums of squared
    deviations, their largest sizes, and then the count.
    """
    keep_rolled(slots)
    (x, state), (start, stop, worker) = operands, share
    running, n_terms = advance(slots, tables.n_slots), state.shape[2] // 3
    counts, live = advance(running, 3 * n_terms), advance(running, 3 * n_terms + 1)
    panel = advance(live, 1)
    clear(running, 3 * n_terms + 1)
    for row in range(start, stop, width(slots)):
        rows, column = smaller(width(slots), stop - row), 0
        step = _fill(slots, directions, x, row, rows, tables)
        live[0] = broadcast(slots, 1.0)
        silence_padding(live, 1, rows)
        counts[0] = counts[0] + live[0]
        is_live, newest = live[0], 1 / ((row - start) // width(slots) + 1)
        while column < n_terms:
            count = panel_count(slots, n_terms - column)
            step = _terms(slots, directions, tables, step, column, count, panel)
            means = advance(running, column)
            squares, sizes = advance(means, n_terms), advance(means, 2 * n_terms)
            for i in range(count):
                deviation = times_unless_zero(is_live, panel[i] - means[i])
                means[i] = means[i] + deviation * newest
                squares[i] = squares[i] + deviation * (deviation * (1 - newest))
                sizes[i] = larger_size(sizes[i], deviation)
            column += count
    write(state[worker], 0, width(slots), 0, state.shape[2], running)
