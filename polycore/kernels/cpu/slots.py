"""The plan on a tile's slots: filling and multiplying them, and running both backwards.

A slot's *adjoint* is the derivative of the final sum by that slot, as in reverse-mode autodiff.
"""

import numpy as np

from polycore.kernels.cpu.simd.lanes import plus, times
from polycore.kernels.cpu.simd.pointers import (
    Pointer,
    advance,
    broadcast,
    numbers,
    pointer_to,
    width,
)
from polycore.kernels.cpu.simd.transfer import read
from polycore.kernels.cpu.steps import Tables
from polycore.kernels.cpu.subroutines import compiled


@compiled
def clear(values: Pointer, count: int) -> None:
    for i in range(count):
        values[i] = broadcast(values, 0.0)


@compiled
def silence_padding(values: Pointer, count: int, rows: int) -> None:
    """Zeroes the lanes that a partly filled last tile has no rows for."""
    for lane in range(rows, width(values)):
        for i in range(count):
            numbers(advance(values, i))[lane] = 0.0


@compiled
def read_inputs(slots: Pointer, x: np.ndarray, row: int, rows: int, tables: Tables) -> int:
    """Fills slots 1, 2, ... from x, and returns the next free slot."""
    slot = 1
    for at in range(1, tables.recurrence_start):
        step = tables.steps[at]
        read(x, row, rows, step.left, step.length, advance(slots, slot))
        slot += step.length
    return slot


@compiled
def multiply(slots: Pointer, step: Pointer, count: int, target: Pointer) -> Pointer:
    """Fills `count` values from the runs that `step` points at, and returns the next step."""
    while count > 0:
        left, right, length = slots[step[0].left], advance(slots, step[0].right), step[0].length
        for i in range(length):
            target[i] = left * right[i]
        target, count, step = advance(target, length), count - length, advance(step, 1)
    return step


@compiled
def fill_slots(slots: Pointer, x: np.ndarray, row: int, rows: int, tables: Tables) -> None:
    """Maps a tile of x from its domain, runs the family's recurrence, and makes the helpers."""
    slots[0] = broadcast(slots, 1.0)
    slot, mapping = read_inputs(slots, x, row, rows, tables), tables.mapping
    for i in range(mapping.shape[1]):
        slots[1 + i] = (slots[1 + i] - mapping[0, i] - mapping[1, i]) * mapping[2, i]
    for at in range(tables.recurrence_start, tables.helpers_start):
        step = tables.steps[at]
        t, last = advance(slots, step.left), advance(slots, step.right)
        target, weights = advance(slots, slot), pointer_to(tables.recurrence, step.degree, 0)
        growth, decay, shift = weights[0], weights[1], weights[2]
        # At degree 2, f[e-2] is the one slot that holds 1; later each input has its own.
        before, stride = advance(slots, step.before), step.degree > 2
        if decay == 0:  # plain powers, where 0 * infinity must not appear
            for i in range(step.length):
                target[i] = t[i] * last[i]
        elif shift == 0:
            for i in range(step.length):
                target[i] = t[i] * last[i] * growth - before[i * stride] * decay
        else:
            for i in range(step.length):
                target[i] = (t[i] * growth + shift) * last[i] - before[i * stride] * decay
        slot += step.length
    helpers = advance(tables.steps, tables.helpers_start)
    multiply(slots, helpers, tables.n_slots - slot, advance(slots, slot))


@compiled
def pull_run(
    slots: Pointer, adjoints: Pointer, left: int, right: int, length: int, cotangents: Pointer
) -> None:
    """Adds the cotangents of one run of products to the adjoints of their two sides."""
    factor, rests, rest_adjoints = slots[left], advance(slots, right), advance(adjoints, right)
    total = broadcast(slots, 0.0)
    for i in range(length):
        cotangent = cotangents[i]
        total = plus(total, times(cotangent, rests[i]))
        rest_adjoints[i] = plus(rest_adjoints[i], times(cotangent, factor))
    adjoints[left] = adjoints[left] + total


@compiled
def pull_factors(slots: Pointer, adjoints: Pointer, end: int, tables: Tables) -> None:
    """Runs the recurrence backwards, from the factors before slot `end` to the inputs."""
    slot = end
    for at in range(tables.helpers_start - 1, tables.recurrence_start - 1, -1):
        t, last, before, degree, length = tables.steps[at]
        weights = pointer_to(tables.recurrence, degree, 0)
        growth, decay, shift = weights[0], weights[1], weights[2]
        slot -= length
        cotangents = advance(adjoints, slot)
        for i in range(length):
            share = cotangents[i] * growth
            adjoints[t + i] = plus(adjoints[t + i], times(share, slots[last + i]))
            adjoints[last + i] = plus(adjoints[last + i], times(share, slots[t + i]))
        for i in range(length if shift != 0 else 0):
            adjoints[last + i] = adjoints[last + i] + cotangents[i] * shift
        for i in range(length if decay != 0 and degree > 2 else 0):
            adjoints[before + i] = adjoints[before + i] - cotangents[i] * decay
    for i in range(tables.mapping.shape[1]):
        adjoints[1 + i] = adjoints[1 + i] * tables.mapping[2, i]
