"""The CPU kernels: the plan swept forwards and backwards over one tile of rows at a time.

Outputs pass through a *panel* of a few columns that stays in the first-level cache, so scratch
memory holds the plan's slots but never a row of terms. Each kernel takes a pointer to its scratch
values, the `Directions`, its operands, the `Tables`, and its `Share` of the rows.
"""

import numpy as np

from polycore.kernels.cpu.planes import Directions, fill_planes, pull, pull_planes, push
from polycore.kernels.cpu.simd.lanes import (
    exceeds,
    lane_sum,
    larger_size,
    largest_size,
    plus,
    times,
    times_unless_zero,
)
from polycore.kernels.cpu.simd.pointers import (
    Pointer,
    advance,
    broadcast,
    numbers,
    panel_count,
    pointer_to,
    smaller,
    width,
)
from polycore.kernels.cpu.simd.transfer import read, write
from polycore.kernels.cpu.slots import (
    clear,
    fill_slots,
    multiply,
    pull_factors,
    silence_padding,
)
from polycore.kernels.cpu.steps import Tables
from polycore.kernels.cpu.subroutines import compiled

Operands = tuple[np.ndarray, ...]
Share = tuple[int, int, int]  # the first row, the end of the rows, and the worker


@compiled
def _fill(
    slots: Pointer, directions: Directions, x: np.ndarray, row: int, rows: int, tables: Tables
) -> Pointer:
    """Prepares a tile, and returns the step of its first term."""
    fill_slots(slots, x, row, rows, tables)
    if directions.planes.directions:
        fill_planes(slots, directions, row, rows, tables)
    return advance(tables.steps, tables.outputs_start)


@compiled
def _scale(panel: Pointer, scaling: np.ndarray, column: int, count: int) -> None:
    """Applies the derivative of standardization, which is its own transpose."""
    if scaling.size:
        scales = pointer_to(scaling, 1, column)
        for i in range(count):
            panel[i] = panel[i] * scales[i]


@compiled
def _amplify(values: Pointer, scaling: np.ndarray, count: int) -> None:
    """Applies the scaling's gain. It comes last, so that nothing before it overflows."""
    if scaling.size:
        gain = pointer_to(scaling, 0, scaling.shape[1] - 1)[0]
        for i in range(count if gain != 1 else 0):
            values[i] = values[i] * gain


@compiled
def _standardize(panel: Pointer, scaling: np.ndarray, column: int, count: int) -> None:
    if scaling.size:
        means, scales = pointer_to(scaling, 0, column), pointer_to(scaling, 1, column)
        for i in range(count):
            panel[i] = (panel[i] - means[i]) * scales[i]


@compiled
def _terms(
    slots: Pointer,
    directions: Directions,
    tables: Tables,
    step: Pointer,
    column: int,
    count: int,
    panel: Pointer,
) -> Pointer:
    """Fills the panel with standardized terms, and returns the next step."""
    if directions.planes.directions:
        following = push(slots, tables.n_slots, directions.planes.subsets - 1, step, count, panel)
        _scale(panel, tables.scaling, column, count)
    else:
        following = multiply(slots, step, count, panel)
        _standardize(panel, tables.scaling, column, count)
    _amplify(panel, tables.scaling, count)
    return following


@compiled
def _pull_terms(
    slots: Pointer,
    adjoints: Pointer,
    directions: Directions,
    tables: Tables,
    step: Pointer,
    column: int,
    count: int,
    panel: Pointer,
) -> Pointer:
    """Runs `_terms` backwards: adds the cotangents in the panel to the adjoints of the slots."""
    _scale(panel, tables.scaling, column, count)
    if directions.planes.directions:
        every = directions.planes.subsets - 1
        return pull(slots, adjoints, tables.n_slots, every, step, count, panel)
    # With the subset as a constant, LLVM drops the loop over its parts.
    return pull(slots, adjoints, tables.n_slots, 0, step, count, panel)


@compiled
def _write_gradient(
    slots: Pointer,
    adjoints: Pointer,
    directions: Directions,
    out: np.ndarray,
    row: int,
    rows: int,
    tables: Tables,
) -> None:
    """Runs `_fill` backwards, from the adjoints of the slots to those of the inputs."""
    pull_planes(slots, adjoints, directions, tables)
    pull_factors(slots, adjoints, directions.planes.factor_slots, tables)
    inputs = advance(adjoints, 1)
    for at in range(1, tables.recurrence_start):
        step = tables.steps[at]
        _amplify(inputs, tables.scaling, step.length)
        write(out, row, rows, step.left, step.length, inputs)
        inputs = advance(inputs, step.length)


@compiled
def _watch_inputs(
    slots: Pointer, spare: Pointer, rows: int, tables: Tables, watch: np.ndarray
) -> None:
    """Sets `watch[1]` if a mapped input's size exceeds `watch[0]`, so that terms may overflow.

    It counts such inputs, since a sum vectorizes along a row and a maximum does not.
    """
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
    slots: Pointer, directions: Directions, operands: Operands, tables: Tables, share: Share
) -> None:
    """Writes the terms to `out`. `watch` is empty, or is for `_watch_inputs`."""
    (x, out, watch), (start, stop, _) = operands, share
    panel, (n_rows, n_terms) = advance(slots, directions.planes.end), out.shape
    if out.strides[0] < out.strides[1] and stop - start < n_rows:
        # In column-major memory all workers reach each fresh page together, and each would have
        # it cleared. So each worker first touches its own share of the columns.
        for column in range(n_terms * start // n_rows, n_terms * stop // n_rows):
            pointer_to(out, start, column)[0] = 0
    for row in range(start, stop, width(slots)):
        rows, column = smaller(width(slots), stop - row), 0
        step = _fill(slots, directions, x, row, rows, tables)
        if watch.size:
            _watch_inputs(slots, panel, rows, tables, watch)
        while column < n_terms:
            count = panel_count(slots, n_terms - column)
            step = _terms(slots, directions, tables, step, column, count, panel)
            write(out, row, rows, column, count, panel)
            column += count


@compiled
def pull_back(
    slots: Pointer, directions: Directions, operands: Operands, tables: Tables, share: Share
) -> None:
    """Writes the gradient by x of `sum(cotangent * terms)` to `out`."""
    (x, cotangent, out), (start, stop, _) = operands, share
    held, n_adjoints = directions.planes.end, directions.planes.slopes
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
    slots: Pointer, directions: Directions, operands: Operands, tables: Tables, share: Share
) -> None:
    """Writes `terms @ weights.T` to `out`."""
    (x, weights, out), (start, stop, _) = operands, share
    totals, (n_outputs, n_terms) = advance(slots, directions.planes.end), weights.shape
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
    slots: Pointer, directions: Directions, operands: Operands, tables: Tables, share: Share
) -> None:
    """Differentiates `sum(cotangent * evaluate)` by x, and by the weights.

    The first goes to `out`, and the second is added to `sums[worker]`. An empty one is skipped.
    """
    (x, weights, cotangent, out, sums), (start, stop, worker) = operands, share
    n_outputs, n_terms = sums.shape[1:]
    held, n_adjoints = directions.planes.end, directions.planes.slopes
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
    slots: Pointer, directions: object, operands: Operands, tables: Tables, share: Share
) -> None:
    """Welford's update in each lane apart, and then Chan's rule for merging the lanes.

    `state[worker]` gets three rows: the terms' means, their sums of squared deviations, and their
    largest deviations. `counted[worker]` gets the number of rows.
    """
    (x, state, counted), (start, stop, worker) = operands, share
    n_terms, counts = state.shape[2], broadcast(slots, 0.0)
    means = advance(slots, tables.n_slots)
    squares, sizes = advance(means, n_terms), advance(means, 2 * n_terms)
    panel = advance(means, 3 * n_terms)
    clear(means, 3 * n_terms)
    for row in range(start, stop, width(slots)):
        rows, column = smaller(width(slots), stop - row), 0
        fill_slots(slots, x, row, rows, tables)
        step = advance(tables.steps, tables.outputs_start)
        panel[0] = broadcast(slots, 1.0)
        silence_padding(panel, 1, rows)
        is_live, newest = panel[0], 1 / ((row - start) // width(slots) + 1)
        counts = counts + is_live
        while column < n_terms:
            count = panel_count(slots, n_terms - column)
            step = multiply(slots, step, count, panel)
            _standardize(panel, tables.scaling, column, count)
            _amplify(panel, tables.scaling, count)
            for i in range(column, column + count):
                deviation = times_unless_zero(is_live, panel[i - column] - means[i])
                means[i] = means[i] + deviation * newest
                squares[i] = squares[i] + deviation * (deviation * (1 - newest))
                sizes[i] = larger_size(sizes[i], deviation)
            column += count
    out, shares = pointer_to(state[worker], 0, 0), counts / float(stop - start)
    for i in range(n_terms):
        first = numbers(advance(means, i))[0]  # offsets from it keep a constant term exact
        out[i] = first + lane_sum((means[i] - first) * shares)
        offsets = means[i] - out[i]
        out[n_terms + i] = lane_sum(squares[i] + counts * offsets * offsets)
        out[2 * n_terms + i] = largest_size(sizes[i])
    counted[worker] = stop - start
