"""The CPU kernels: the plan swept forwards and backwards over one tile of rows at a time.

Outputs pass through a *panel* of a few columns that stays in the first-level cache, so scratch
memory holds the plan's slots but never a row of terms. Each kernel takes a pointer to its scratch
values, its operands, the `Tables`, and the rows that it owns.
"""

from typing import Any

from numba import njit
from numba.extending import register_jitable

from polycore.kernels.cpu.program import Tables
from polycore.kernels.cpu.simd.lanes import lane_sum, larger_size, plus, times, weigh
from polycore.kernels.cpu.simd.pointers import (
    advance,
    keep_rolled,
    numbers,
    panel_count,
    pointer_to,
    smaller,
    spread,
    width,
)
from polycore.kernels.cpu.simd.transfer import JIT_OPTIONS, read, write

compiled = register_jitable(**JIT_OPTIONS)
# LLVM optimizes a function again in every caller above it, so the outer ones are pasted in instead.
inlined = njit(inline="always")


@inlined
def read_inputs(slots: Any, x: Any, row: int, rows: int, tables: Tables) -> int:
    """Fills slots 1, 2, ... from x, and returns the next free slot."""
    slot = 1
    for at in range(1, tables.recurrence_start):
        step = tables.steps[at]
        read(x, row, rows, step.left, step.length, advance(slots, slot))
        slot += step.length
    return slot


@compiled
def _multiply(slots: Any, step: Any, count: int, target: Any) -> Any:
    """Fills `count` values from the runs that `step` points at, and returns the next step."""
    keep_rolled(slots)
    while count > 0:
        left, right, length = slots[step[0].left], advance(slots, step[0].right), step[0].length
        for i in range(length):
            target[i] = left * right[i]
        target, count, step = advance(target, length), count - length, advance(step, 1)
    return step


@inlined
def _fill_slots(slots: Any, x: Any, row: int, rows: int, tables: Tables) -> None:
    slots[0] = spread(slots, 1.0)
    slot, mapping = read_inputs(slots, x, row, rows, tables), tables.mapping
    for i in range(mapping.shape[1]):
        slots[1 + i] = (slots[1 + i] - mapping[0, i] - mapping[1, i]) * mapping[2, i]
    for at in range(tables.recurrence_start, tables.helpers_start):
        step = tables.steps[at]
        t, last, target = (
            advance(slots, step.left),
            advance(slots, step.right),
            advance(slots, slot),
        )
        weights = pointer_to(tables.recurrence, step.degree, 0)
        growth, decay = weights[0], weights[1]
        if decay == 0:  # plain powers, where 0 * infinity must not appear
            for i in range(step.length):
                target[i] = t[i] * last[i]
        else:
            before, stride = advance(slots, step.before), step.degree > 2
            for i in range(step.length):
                target[i] = t[i] * last[i] * growth - before[i * stride] * decay
        slot += step.length
    helpers = advance(tables.steps, tables.helpers_start)
    _multiply(slots, helpers, tables.n_slots - slot, advance(slots, slot))


@inlined
def _terms(slots: Any, scaling: Any, step: Any, column: int, count: int, panel: Any) -> Any:
    """Fills the panel with standardized terms, and returns the next step."""
    step = _multiply(slots, step, count, panel)
    if scaling.size:
        means, scales = pointer_to(scaling, 0, column), pointer_to(scaling, 1, column)
        for i in range(count):
            panel[i] = (panel[i] - means[i]) * scales[i]
    return step


@inlined
def _rescale(panel: Any, scaling: Any, column: int, count: int) -> None:
    """The derivative of standardization, which is its own transpose."""
    if scaling.size:
        scales = pointer_to(scaling, 1, column)
        for i in range(count):
            panel[i] = panel[i] * scales[i]


@compiled
def forward(slots: Any, operands: Any, tables: Tables, start: int, stop: int, worker: int) -> None:
    keep_rolled(slots)
    x, out = operands
    panel, (n_rows, n_terms) = advance(slots, tables.n_slots), out.shape
    if out.strides[0] < out.strides[1] and stop - start < n_rows:
        # Workers that met in each fresh page would all clear it, so each opens its own columns.
        for column in range(n_terms * start // n_rows, n_terms * stop // n_rows):
            pointer_to(out, start, column)[0] = 0
    for row in range(start, stop, width(slots)):
        rows, step = smaller(width(slots), stop - row), advance(tables.steps, tables.outputs_start)
        _fill_slots(slots, x, row, rows, tables)
        column = 0
        while column < n_terms:
            count = panel_count(slots, n_terms - column)
            step = _terms(slots, tables.scaling, step, column, count, panel)
            write(out, row, rows, column, count, panel)
            column += count


@compiled
def _push(slots: Any, tangents: Any, step: Any, count: int, target: Any) -> Any:
    """The product rule for `_multiply`."""
    keep_rolled(slots)
    while count > 0:
        left, left_tangent, length = slots[step[0].left], tangents[step[0].left], step[0].length
        right, right_tangent = advance(slots, step[0].right), advance(tangents, step[0].right)
        for i in range(length):
            target[i] = weigh(left_tangent, right[i]) + weigh(right_tangent[i], left)
        target, count, step = advance(target, length), count - length, advance(step, 1)
    return step


@inlined
def _fill_tangents(slots: Any, tangents: Any, v: Any, row: int, rows: int, tables: Tables) -> None:
    tangents[0] = spread(slots, 0.0)
    slot = read_inputs(tangents, v, row, rows, tables)
    for i in range(tables.mapping.shape[1]):
        tangents[1 + i] = tangents[1 + i] * tables.mapping[2, i]
    for at in range(tables.recurrence_start, tables.helpers_start):
        t, last, before, degree, length = tables.steps[at]
        weights = pointer_to(tables.recurrence, degree, 0)
        growth, decay = weights[0], spread(slots, weights[1])
        for i in range(length):
            rise = weigh(tangents[t + i], slots[last + i]) + weigh(tangents[last + i], slots[t + i])
            tangents[slot + i] = rise * growth - weigh(decay, tangents[before + i * (degree > 2)])
        slot += length
    helpers = advance(tables.steps, tables.helpers_start)
    _push(slots, tangents, helpers, tables.n_slots - slot, advance(tangents, slot))


@compiled
def jvp(slots: Any, operands: Any, tables: Tables, start: int, stop: int, worker: int) -> None:
    keep_rolled(slots)
    x, v, out = operands
    tangents, panel = advance(slots, tables.n_slots), advance(slots, 2 * tables.n_slots)
    for row in range(start, stop, width(slots)):
        rows, step = smaller(width(slots), stop - row), advance(tables.steps, tables.outputs_start)
        _fill_slots(slots, x, row, rows, tables)
        _fill_tangents(slots, tangents, v, row, rows, tables)
        column = 0
        while column < out.shape[1]:
            count = panel_count(slots, out.shape[1] - column)
            step = _push(slots, tangents, step, count, panel)
            _rescale(panel, tables.scaling, column, count)
            write(out, row, rows, column, count, panel)
            column += count


@compiled
def _pull(slots: Any, adjoints: Any, step: Any, count: int, source: Any) -> Any:
    """The transpose of `_push`: adds what `count` products owe to their two slots."""
    keep_rolled(slots)
    while count > 0:
        left, right, length = slots[step[0].left], advance(slots, step[0].right), step[0].length
        left_adjoint, right_adjoint = (
            advance(adjoints, step[0].left),
            advance(adjoints, step[0].right),
        )
        total = spread(slots, 0.0)
        for i in range(length):
            owed = source[i]
            total = plus(total, times(owed, right[i]))
            right_adjoint[i] = plus(right_adjoint[i], times(owed, left))
        left_adjoint[0] = left_adjoint[0] + total
        source, count, step = advance(source, length), count - length, advance(step, 1)
    return step


@inlined
def _write_gradient(
    slots: Any, adjoints: Any, out: Any, row: int, rows: int, tables: Tables
) -> None:
    """Runs `_fill_slots` backwards, from the adjoints of the slots to those of the inputs."""
    slot = tables.n_slots
    for at in range(tables.outputs_start - 1, tables.helpers_start - 1, -1):
        length = tables.steps[at].length
        slot -= length
        _pull(slots, adjoints, advance(tables.steps, at), length, advance(adjoints, slot))
    for at in range(tables.helpers_start - 1, tables.recurrence_start - 1, -1):
        t, last, before, degree, length = tables.steps[at]
        weights = pointer_to(tables.recurrence, degree, 0)
        growth, decay = weights[0], weights[1]
        slot -= length
        owed = advance(adjoints, slot)
        for i in range(length):
            share = owed[i] * growth
            adjoints[t + i] = plus(adjoints[t + i], times(share, slots[last + i]))
            adjoints[last + i] = plus(adjoints[last + i], times(share, slots[t + i]))
        for i in range(length if decay != 0 and degree > 2 else 0):
            adjoints[before + i] = adjoints[before + i] - owed[i] * decay
    for i in range(tables.mapping.shape[1]):
        adjoints[1 + i] = adjoints[1 + i] * tables.mapping[2, i]
    slot = 1
    for at in range(1, tables.recurrence_start):
        step = tables.steps[at]
        write(out, row, rows, step.left, step.length, advance(adjoints, slot))
        slot += step.length


@compiled
def clear(values: Any, count: int) -> None:
    for i in range(count):
        values[i] = spread(values, 0.0)


@compiled
def vjp(slots: Any, operands: Any, tables: Tables, start: int, stop: int, worker: int) -> None:
    keep_rolled(slots)
    x, g, out = operands
    adjoints, panel = advance(slots, tables.n_slots), advance(slots, 2 * tables.n_slots)
    for row in range(start, stop, width(slots)):
        rows, step = smaller(width(slots), stop - row), advance(tables.steps, tables.outputs_start)
        _fill_slots(slots, x, row, rows, tables)
        clear(adjoints, tables.n_slots)
        column = 0
        while column < g.shape[1]:
            count = panel_count(slots, g.shape[1] - column)
            read(g, row, rows, column, count, panel)
            _rescale(panel, tables.scaling, column, count)
            step = _pull(slots, adjoints, step, count, panel)
            column += count
        _write_gradient(slots, adjoints, out, row, rows, tables)


@compiled
def evaluate(slots: Any, operands: Any, tables: Tables, start: int, stop: int, worker: int) -> None:
    """out = terms @ weights.T"""
    keep_rolled(slots)
    x, weights, out = operands
    totals, (n_outputs, n_terms) = advance(slots, tables.n_slots), weights.shape
    panel = advance(totals, n_outputs)
    for row in range(start, stop, width(slots)):
        rows, step = smaller(width(slots), stop - row), advance(tables.steps, tables.outputs_start)
        _fill_slots(slots, x, row, rows, tables)
        clear(totals, n_outputs)
        column = 0
        while column < n_terms:
            count = panel_count(slots, n_terms - column)
            step = _terms(slots, tables.scaling, step, column, count, panel)
            for output in range(n_outputs):
                total, weight = spread(slots, 0.0), pointer_to(weights, output, column)
                for i in range(count):
                    total = plus(total, times(panel[i], weight[i]))
                totals[output] = totals[output] + total
            column += count
        write(out, row, rows, 0, n_outputs, totals)


@compiled
def evaluate_vjp(
    slots: Any, operands: Any, tables: Tables, start: int, stop: int, worker: int
) -> None:
    """The gradients of `evaluate`: for x into `out`, for the weights added to `sums[worker]`.

    An empty `out` or `sums` is not computed.
    """
    keep_rolled(slots)
    x, weights, g, out, sums = operands
    scaling, (n_outputs, n_terms) = tables.scaling, weights.shape
    adjoints, owed = advance(slots, tables.n_slots), advance(slots, 2 * tables.n_slots)
    panel = advance(owed, n_outputs)
    for row in range(start, stop, width(slots)):
        rows, step = smaller(width(slots), stop - row), advance(tables.steps, tables.outputs_start)
        _fill_slots(slots, x, row, rows, tables)
        clear(adjoints, tables.n_slots)
        read(g, row, rows, 0, n_outputs, owed)
        column = 0
        while column < n_terms:
            count, first = panel_count(slots, n_terms - column), step
            if sums.size:
                step = _terms(slots, scaling, first, column, count, panel)
                silence_padding(panel, count, rows)
                for output in range(n_outputs):
                    total, weight = pointer_to(sums[worker], output, column), owed[output]
                    for i in range(count):
                        total[i] = total[i] + lane_sum(panel[i] * weight)
            if out.size:
                clear(panel, count)
                for output in range(n_outputs):
                    share, weight_row = owed[output], pointer_to(weights, output, column)
                    for i in range(count):
                        panel[i] = plus(panel[i], times(share, weight_row[i]))
                _rescale(panel, scaling, column, count)
                step = _pull(slots, adjoints, first, count, panel)
            column += count
        if out.size:
            _write_gradient(slots, adjoints, out, row, rows, tables)


@compiled
def silence_padding(values: Any, count: int, rows: int) -> None:
    """Zeroes the lanes that a ragged last tile has no rows for."""
    for lane in range(rows, width(values)):
        for i in range(count):
            numbers(advance(values, i))[lane] = 0.0


@compiled
def moments(slots: Any, operands: Any, tables: Tables, start: int, stop: int, worker: int) -> None:
    """Welford's update, in each lane apart.

    `state[worker]` gets a row for each lane: the means of all terms, their sums of squared
    deviations, their largest sizes, and then the count.
    """
    keep_rolled(slots)
    x, state = operands
    running, n_terms = advance(slots, tables.n_slots), state.shape[2] // 3
    counts, live = advance(running, 3 * n_terms), advance(running, 3 * n_terms + 1)
    panel = advance(live, 1)
    clear(running, 3 * n_terms + 1)
    for row in range(start, stop, width(slots)):
        rows, step = smaller(width(slots), stop - row), advance(tables.steps, tables.outputs_start)
        _fill_slots(slots, x, row, rows, tables)
        live[0] = spread(slots, 1.0)
        silence_padding(live, 1, rows)
        counts[0] = counts[0] + live[0]
        is_live, share = live[0], 1 / ((row - start) // width(slots) + 1)
        column = 0
        while column < n_terms:
            count = panel_count(slots, n_terms - column)
            step = _terms(slots, tables.scaling, step, column, count, panel)
            means = advance(running, column)
            squares, sizes = advance(means, n_terms), advance(means, 2 * n_terms)
            for i in range(count):
                deviation = weigh(is_live, panel[i] - means[i])
                means[i] = means[i] + deviation * share
                squares[i] = squares[i] + deviation * (deviation * (1 - share))
                sizes[i] = larger_size(sizes[i], deviation)
            column += count
    write(state[worker], 0, width(slots), 0, state.shape[2], running)
