"""The CPU kernels: the plan swept forwards and backwards over one tile of rows at a time.

Outputs pass through a *panel* of a few columns that stays in the first-level cache, so scratch
memory holds the plan's slots but never a row of terms. Each kernel takes a pointer to its scratch
values, its operands, the tables of `polycore.kernels.program`, and the rows that it owns.
"""

from typing import Any

from numba import njit
from numba.extending import register_jitable

from polycore.kernels.lanes import (
    advance,
    lane_sum,
    larger_size,
    numbers,
    plus,
    smaller,
    spread,
    times,
    weigh,
    width,
)
from polycore.kernels.transfer import JIT_OPTIONS, read, write

compiled = register_jitable(**JIT_OPTIONS)
# LLVM optimizes a function again in every caller above it, so the outer ones are pasted in instead.
inlined = njit(inline="always")

# `steps` has a run in each row: inputs, recurrence, helpers, then outputs. Row 0 says where each
# kind starts. A run ends with its length, and never crosses from one panel into the next.
RECURRENCE, HELPERS, OUTPUTS, SLOTS, PANEL, TILES = range(6)
LENGTH = 5


@inlined
def read_inputs(slots: Any, x: Any, row: int, rows: int, steps: Any) -> int:
    """Fills slots 1, 2, ... from x, and returns the next free slot."""
    slot = 1
    for step in range(1, steps[0, RECURRENCE]):
        read(x, row, rows, steps[step, 0], steps[step, LENGTH], advance(slots, slot))
        slot += steps[step, LENGTH]
    return slot


@compiled
def _multiply(slots: Any, steps: Any, step: int, count: int, target: Any) -> int:
    """Fills `count` values from the runs that start at `step`, and returns the next step."""
    while count > 0:
        left, right = slots[steps[step, 0]], advance(slots, steps[step, 1])
        length = steps[step, LENGTH]
        for i in range(length):
            target[i] = left * right[i]
        target, count, step = advance(target, length), count - length, step + 1
    return step


@inlined
def _fill_slots(slots: Any, x: Any, row: int, rows: int, tables: Any) -> None:
    steps, recurrence, mapping, _ = tables
    slots[0] = spread(slots, 1.0)
    slot = read_inputs(slots, x, row, rows, steps)
    for i in range(mapping.shape[1]):
        slots[1 + i] = (slots[1 + i] - mapping[0, i] - mapping[1, i]) * mapping[2, i]
    for step in range(steps[0, RECURRENCE], steps[0, HELPERS]):
        t, last = advance(slots, steps[step, 0]), advance(slots, steps[step, 1])
        degree, length, target = steps[step, 3], steps[step, LENGTH], advance(slots, slot)
        growth, decay = recurrence[degree, 0], recurrence[degree, 1]
        if decay == 0:  # plain powers, where 0 * infinity must not appear
            for i in range(length):
                target[i] = t[i] * last[i]
        else:
            before, stride = advance(slots, steps[step, 2]), degree > 2
            for i in range(length):
                target[i] = t[i] * last[i] * growth - before[i * stride] * decay
        slot += length
    _multiply(slots, steps, steps[0, HELPERS], steps[0, SLOTS] - slot, advance(slots, slot))


@inlined
def _terms(slots: Any, tables: Any, step: int, column: int, count: int, panel: Any) -> int:
    """Fills the panel with standardized terms, and returns the next step."""
    steps, _, _, scaling = tables
    step = _multiply(slots, steps, step, count, panel)
    if scaling.size:
        means, scales = scaling[0, column:], scaling[1, column:]
        for i in range(count):
            panel[i] = (panel[i] - means[i]) * scales[i]
    return step


@compiled
def _rescale(panel: Any, scaling: Any, column: int, count: int) -> None:
    """The derivative of standardization, which is its own transpose."""
    if scaling.size:
        scales = scaling[1, column:]
        for i in range(count):
            panel[i] = panel[i] * scales[i]


@compiled
def forward(slots: Any, operands: Any, tables: Any, start: int, stop: int, worker: int) -> None:
    """For a column-major `out` it holds several tiles, to write a long stretch of each column."""
    x, out = operands
    steps = tables[0]
    panel, height = (
        advance(slots, steps[0, TILES] * steps[0, SLOTS]),
        steps[0, TILES] * width(slots),
    )
    for top in range(start, stop, height):
        bottom, step, own = smaller(top + height, stop), steps[0, OUTPUTS], slots
        for row in range(top, bottom, width(slots)):
            _fill_slots(own, x, row, smaller(width(slots), stop - row), tables)
            own = advance(own, steps[0, SLOTS])
        for column in range(0, out.shape[1], steps[0, PANEL]):
            count, first, own = smaller(steps[0, PANEL], out.shape[1] - column), step, slots
            for row in range(top, bottom, width(slots)):
                step = _terms(own, tables, first, column, count, panel)
                write(out, row, smaller(width(slots), stop - row), column, count, panel)
                own = advance(own, steps[0, SLOTS])


@compiled
def _push(slots: Any, tangents: Any, steps: Any, step: int, count: int, target: Any) -> int:
    """The product rule for `_multiply`."""
    while count > 0:
        left, left_tangent = slots[steps[step, 0]], tangents[steps[step, 0]]
        right, right_tangent = advance(slots, steps[step, 1]), advance(tangents, steps[step, 1])
        length = steps[step, LENGTH]
        for i in range(length):
            target[i] = weigh(left_tangent, right[i]) + weigh(right_tangent[i], left)
        target, count, step = advance(target, length), count - length, step + 1
    return step


@inlined
def _fill_tangents(slots: Any, tangents: Any, v: Any, row: int, rows: int, tables: Any) -> None:
    steps, recurrence, mapping, _ = tables
    tangents[0] = spread(slots, 0.0)
    slot = read_inputs(tangents, v, row, rows, steps)
    for i in range(mapping.shape[1]):
        tangents[1 + i] = tangents[1 + i] * mapping[2, i]
    for step in range(steps[0, RECURRENCE], steps[0, HELPERS]):
        t, last, before, degree = steps[step, 0], steps[step, 1], steps[step, 2], steps[step, 3]
        growth, decay = recurrence[degree, 0], spread(slots, recurrence[degree, 1])
        for i in range(steps[step, LENGTH]):
            rise = weigh(tangents[t + i], slots[last + i]) + weigh(tangents[last + i], slots[t + i])
            tangents[slot + i] = rise * growth - weigh(decay, tangents[before + i * (degree > 2)])
        slot += steps[step, LENGTH]
    helpers = advance(tangents, slot)
    _push(slots, tangents, steps, steps[0, HELPERS], steps[0, SLOTS] - slot, helpers)


@compiled
def jvp(slots: Any, operands: Any, tables: Any, start: int, stop: int, worker: int) -> None:
    x, v, out = operands
    steps, _, _, scaling = tables
    tangents, panel = advance(slots, steps[0, SLOTS]), advance(slots, 2 * steps[0, SLOTS])
    for row in range(start, stop, width(slots)):
        rows, step = smaller(width(slots), stop - row), steps[0, OUTPUTS]
        _fill_slots(slots, x, row, rows, tables)
        _fill_tangents(slots, tangents, v, row, rows, tables)
        for column in range(0, out.shape[1], steps[0, PANEL]):
            count = smaller(steps[0, PANEL], out.shape[1] - column)
            step = _push(slots, tangents, steps, step, count, panel)
            _rescale(panel, scaling, column, count)
            write(out, row, rows, column, count, panel)


@compiled
def _pull(slots: Any, adjoints: Any, steps: Any, step: int, count: int, source: Any) -> int:
    """The transpose of `_push`: adds what `count` products owe to their two slots."""
    while count > 0:
        left, right = slots[steps[step, 0]], advance(slots, steps[step, 1])
        right_adjoint, length = advance(adjoints, steps[step, 1]), steps[step, LENGTH]
        total = spread(slots, 0.0)
        for i in range(length):
            owed = source[i]
            total = plus(total, times(owed, right[i]))
            right_adjoint[i] = plus(right_adjoint[i], times(owed, left))
        adjoints[steps[step, 0]] = adjoints[steps[step, 0]] + total
        source, count, step = advance(source, length), count - length, step + 1
    return step


@inlined
def _write_gradient(slots: Any, adjoints: Any, out: Any, row: int, rows: int, tables: Any) -> None:
    """Runs `_fill_slots` backwards, from the adjoints of the slots to those of the inputs."""
    steps, recurrence, mapping, _ = tables
    slot = steps[0, SLOTS]
    for step in range(steps[0, OUTPUTS] - 1, steps[0, HELPERS] - 1, -1):
        slot -= steps[step, LENGTH]
        _pull(slots, adjoints, steps, step, steps[step, LENGTH], advance(adjoints, slot))
    for step in range(steps[0, HELPERS] - 1, steps[0, RECURRENCE] - 1, -1):
        t, last, before, degree = steps[step, 0], steps[step, 1], steps[step, 2], steps[step, 3]
        growth, decay = recurrence[degree, 0], recurrence[degree, 1]
        slot -= steps[step, LENGTH]
        owed = advance(adjoints, slot)
        for i in range(steps[step, LENGTH]):
            adjoints[t + i] = adjoints[t + i] + owed[i] * growth * slots[last + i]
        for i in range(steps[step, LENGTH]):
            adjoints[last + i] = adjoints[last + i] + owed[i] * growth * slots[t + i]
        for i in range(steps[step, LENGTH] if decay != 0 and degree > 2 else 0):
            adjoints[before + i] = adjoints[before + i] - owed[i] * decay
    for i in range(mapping.shape[1]):
        adjoints[1 + i] = adjoints[1 + i] * mapping[2, i]
    slot = 1
    for step in range(1, steps[0, RECURRENCE]):
        write(out, row, rows, steps[step, 0], steps[step, LENGTH], advance(adjoints, slot))
        slot += steps[step, LENGTH]


@compiled
def clear(values: Any, count: int) -> None:
    for i in range(count):
        values[i] = spread(values, 0.0)


@compiled
def vjp(slots: Any, operands: Any, tables: Any, start: int, stop: int, worker: int) -> None:
    x, g, out = operands
    steps, _, _, scaling = tables
    adjoints, panel = advance(slots, steps[0, SLOTS]), advance(slots, 2 * steps[0, SLOTS])
    for row in range(start, stop, width(slots)):
        rows, step = smaller(width(slots), stop - row), steps[0, OUTPUTS]
        _fill_slots(slots, x, row, rows, tables)
        clear(adjoints, steps[0, SLOTS])
        for column in range(0, g.shape[1], steps[0, PANEL]):
            count = smaller(steps[0, PANEL], g.shape[1] - column)
            read(g, row, rows, column, count, panel)
            _rescale(panel, scaling, column, count)
            step = _pull(slots, adjoints, steps, step, count, panel)
        _write_gradient(slots, adjoints, out, row, rows, tables)


@compiled
def evaluate(slots: Any, operands: Any, tables: Any, start: int, stop: int, worker: int) -> None:
    """out = terms @ weights.T"""
    x, weights, out = operands
    steps, (n_outputs, n_terms) = tables[0], weights.shape
    panel = advance(slots, steps[0, SLOTS])
    totals = advance(panel, steps[0, PANEL])
    for row in range(start, stop, width(slots)):
        rows, step = smaller(width(slots), stop - row), steps[0, OUTPUTS]
        _fill_slots(slots, x, row, rows, tables)
        clear(totals, n_outputs)
        for column in range(0, n_terms, steps[0, PANEL]):
            count = smaller(steps[0, PANEL], n_terms - column)
            step = _terms(slots, tables, step, column, count, panel)
            for output in range(n_outputs):
                total, weight = spread(slots, 0.0), weights[output, column:]
                for i in range(count):
                    total = plus(total, times(panel[i], weight[i]))
                totals[output] = totals[output] + total
        write(out, row, rows, 0, n_outputs, totals)


@compiled
def evaluate_vjp(
    slots: Any, operands: Any, tables: Any, start: int, stop: int, worker: int
) -> None:
    """The gradients of `evaluate`: for x into `out`, for the weights added to `sums[worker]`.

    An empty `out` or `sums` is not computed.
    """
    x, weights, g, out, sums = operands
    steps, scaling, (n_outputs, n_terms) = tables[0], tables[3], weights.shape
    adjoints, panel = advance(slots, steps[0, SLOTS]), advance(slots, 2 * steps[0, SLOTS])
    owed = advance(panel, steps[0, PANEL])
    for row in range(start, stop, width(slots)):
        rows, step = smaller(width(slots), stop - row), steps[0, OUTPUTS]
        _fill_slots(slots, x, row, rows, tables)
        clear(adjoints, steps[0, SLOTS])
        read(g, row, rows, 0, n_outputs, owed)
        for column in range(0, n_terms, steps[0, PANEL]):
            count, first = smaller(steps[0, PANEL], n_terms - column), step
            if sums.size:
                step = _terms(slots, tables, first, column, count, panel)
                silence_padding(panel, count, rows)
                for output in range(n_outputs):
                    total, weight = sums[worker, output, column:], owed[output]
                    for i in range(count):
                        total[i] += lane_sum(panel[i] * weight)
            if out.size:
                clear(panel, count)
                for output in range(n_outputs):
                    share, weight_row = owed[output], weights[output, column:]
                    for i in range(count):
                        panel[i] = plus(panel[i], times(share, weight_row[i]))
                _rescale(panel, scaling, column, count)
                step = _pull(slots, adjoints, steps, first, count, panel)
        if out.size:
            _write_gradient(slots, adjoints, out, row, rows, tables)


@compiled
def silence_padding(values: Any, count: int, rows: int) -> None:
    """Zeroes the lanes that a ragged last tile has no rows for."""
    for lane in range(rows, width(values)):
        for i in range(count):
            numbers(advance(values, i))[lane] = 0.0


@compiled
def moments(slots: Any, operands: Any, tables: Any, start: int, stop: int, worker: int) -> None:
    """Welford's update, in each lane apart.

    `state[worker]` gets a row for each lane: the means of all terms, their sums of squared
    deviations, their largest sizes, and then the count.
    """
    x, state = operands
    steps, n_terms = tables[0], state.shape[2] // 3
    panel = advance(slots, steps[0, SLOTS])
    running = advance(panel, steps[0, PANEL])
    counts, live = advance(running, 3 * n_terms), advance(running, 3 * n_terms + 1)
    clear(running, 3 * n_terms + 1)
    for row in range(start, stop, width(slots)):
        rows, step = smaller(width(slots), stop - row), steps[0, OUTPUTS]
        _fill_slots(slots, x, row, rows, tables)
        live[0] = spread(slots, 1.0)
        silence_padding(live, 1, rows)
        counts[0] = counts[0] + live[0]
        is_live, share = live[0], 1 / ((row - start) // width(slots) + 1)
        for column in range(0, n_terms, steps[0, PANEL]):
            count = smaller(steps[0, PANEL], n_terms - column)
            step = _terms(slots, tables, step, column, count, panel)
            means = advance(running, column)
            squares, sizes = advance(means, n_terms), advance(means, 2 * n_terms)
            for i in range(count):
                deviation = weigh(is_live, panel[i] - means[i])
                means[i] = means[i] + deviation * share
                squares[i] = squares[i] + deviation * (deviation * (1 - share))
                sizes[i] = larger_size(sizes[i], deviation)
    write(state[worker], 0, width(slots), 0, state.shape[2], running)
