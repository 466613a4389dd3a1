"""Derivatives along directions, whose number and orders are data.

Each subset of the directions, taken as a bit mask, has a *plane*: the slots differentiated along
those directions. The empty subset's is the slots themselves. A product's plane follows from
Leibniz's rule. A factor holds one input, so its plane is a plain derivative, its *slope* of that
order, times that input's entries in the directions, its *seed*.

Scratch memory holds the planes, then the slopes of order 1, 2, ..., then each subset's seeds.
"""

from typing import NamedTuple

import numpy as np

from polycore.kernels.cpu.simd.lanes import (
    times_unless_either_is_zero,
    times_unless_zero,
)
from polycore.kernels.cpu.simd.pointers import Pointer, advance, broadcast, pointer_to
from polycore.kernels.cpu.slots import pull_run, read_inputs
from polycore.kernels.cpu.steps import Tables
from polycore.kernels.cpu.subroutines import compiled
from polycore.terms.plan import ONE, Plan


class PlaneLayout(NamedTuple):
    """The layout of scratch memory. Sizes and places count values."""

    directions: int
    subsets: int
    highest: int  # the highest order of the slopes
    input_slots: int  # this and the next count the slot that holds 1 too
    factor_slots: int
    slopes: int  # where they start
    seeds: int
    end: int


class Directions(NamedTuple):
    vectors: Pointer  # to a matrix for each direction
    orders: Pointer  # by subset, the sum of its directions' orders
    planes: PlaneLayout


def make_planes(plan: Plan, orders: tuple[int, ...], is_pulled: bool) -> np.ndarray:
    """Returns a table of one row: the `PlaneLayout`, and then the order of each subset."""
    totals = [0]
    for order in orders:
        totals += [total + order for total in totals]
    count, highest = len(totals), totals[-1] + is_pulled if orders else 0
    inputs, factors, slopes = 1 + len(plan.inputs), 1 + len(plan.factors), count * plan.n_slots
    seeds = slopes + highest * factors
    end = seeds + count * inputs if orders else seeds
    planes = PlaneLayout(len(orders), count, highest, inputs, factors, slopes, seeds, end)
    return np.array([[*planes, *totals]], np.int64)


@compiled
def _slopes(slots: Pointer, planes: PlaneLayout, order: int) -> Pointer:
    return advance(slots, planes.slopes + (order - 1) * planes.factor_slots if order else 0)


@compiled
def _seeds(slots: Pointer, planes: PlaneLayout, subset: int) -> Pointer:
    return advance(slots, planes.seeds + subset * planes.input_slots)


@compiled
def _fill_slopes(slots: Pointer, planes: PlaneLayout, order: int, tables: Tables) -> None:
    """Runs the recurrence, differentiated `order` times by the first factor."""
    own, lower = _slopes(slots, planes, order), _slopes(slots, planes, order - 1)
    own[ONE], slot = broadcast(slots, 0.0), planes.input_slots
    for i in range(1, slot):
        own[i] = broadcast(slots, order == 1)
    multiple = broadcast(slots, order)
    for at in range(tables.recurrence_start, tables.helpers_start):
        t, last, before, degree, length = tables.steps[at]
        weights = pointer_to(tables.recurrence, degree, 0)
        growth, decay, shift = weights[0], broadcast(slots, weights[1]), weights[2]
        for i in range(length):
            rise = times_unless_zero(own[last + i], slots[t + i]) + lower[last + i] * multiple
            fall = times_unless_zero(decay, own[before + i * (degree > 2)])
            own[slot + i] = rise * growth - fall
        for i in range(length if shift != 0 else 0):
            own[slot + i] = own[slot + i] + own[last + i] * shift
        slot += length


@compiled
def _fill_seeds(
    slots: Pointer, directions: Directions, row: int, rows: int, tables: Tables
) -> None:
    """Reads each direction, applies the domain's chain rule, and multiplies those of a subset."""
    planes, gains = directions.planes, tables.mapping
    for at in range(planes.directions):
        single = 1 << at
        own = _seeds(slots, planes, single)
        read_inputs(own, directions.vectors[at], row, rows, tables)
        for _ in range(directions.orders[single]):
            for i in range(gains.shape[1]):
                own[1 + i] = own[1 + i] * gains[2, i]
        for subset in range(1, single):
            others, both = _seeds(slots, planes, subset), _seeds(slots, planes, single + subset)
            for i in range(1, planes.input_slots):
                both[i] = times_unless_either_is_zero(own[i], others[i])


@compiled
def push(
    slots: Pointer, n_slots: int, subset: int, step: Pointer, count: int, target: Pointer
) -> Pointer:
    """Fills one plane of `multiply` by Leibniz's rule. A zero derivative silences NaN and infinity.

    `part - 1 & subset` steps through the subsets of `subset`, each the left side's directions.
    """
    plane = advance(slots, subset * n_slots)
    while count > 0:
        left, right, length = step[0].left, step[0].right, step[0].length
        factor, slope = slots[left], plane[left]
        rests, rest_slopes = advance(slots, right), advance(plane, right)
        for i in range(length):
            target[i] = times_unless_zero(slope, rests[i]) + times_unless_zero(
                rest_slopes[i], factor
            )
        part = subset - 1 & subset if left != ONE else 0
        while part:
            slope = slots[part * n_slots + left]
            rest_slopes = advance(slots, (subset - part) * n_slots + right)
            for i in range(length):
                target[i] = target[i] + times_unless_either_is_zero(slope, rest_slopes[i])
            part = part - 1 & subset
        target, count, step = advance(target, length), count - length, advance(step, 1)
    return step


@compiled
def fill_planes(
    slots: Pointer, directions: Directions, row: int, rows: int, tables: Tables
) -> None:
    """Fills every plane but the first, which holds the slots already."""
    planes, n_slots = directions.planes, tables.n_slots
    for order in range(1, planes.highest + 1):
        _fill_slopes(slots, planes, order, tables)
    _fill_seeds(slots, directions, row, rows, tables)
    for subset in range(1, planes.subsets):
        plane, seeds = advance(slots, subset * n_slots), _seeds(slots, planes, subset)
        slopes, slot = _slopes(slots, planes, directions.orders[subset]), planes.input_slots
        plane[ONE] = broadcast(slots, 0.0)
        for i in range(1, slot):
            plane[i] = times_unless_zero(slopes[i], seeds[i])
        for at in range(tables.recurrence_start, tables.helpers_start):
            t, length = tables.steps[at].left, tables.steps[at].length
            for i in range(length):
                plane[slot + i] = times_unless_zero(seeds[t + i], slopes[slot + i])
            slot += length
        helpers = advance(tables.steps, tables.helpers_start)
        push(slots, n_slots, subset, helpers, n_slots - slot, advance(plane, slot))


@compiled
def pull(
    slots: Pointer,
    adjoints: Pointer,
    n_slots: int,
    subset: int,
    step: Pointer,
    count: int,
    cotangents: Pointer,
) -> Pointer:
    """Runs `push` backwards, or `multiply` for subset 0. The adjoints come in planes too."""
    while count > 0:
        left, right, length = step[0].left, step[0].right, step[0].length
        part = subset if left != ONE else 0
        while part >= 0:
            own, other = part * n_slots + left, (subset - part) * n_slots + right
            pull_run(slots, adjoints, own, other, length, cotangents)
            part = part - 1 & subset if part else -1
        cotangents, count, step = advance(cotangents, length), count - length, advance(step, 1)
    return step


@compiled
def pull_planes(slots: Pointer, adjoints: Pointer, directions: Directions, tables: Tables) -> None:
    """Runs the helpers and then `fill_planes` backwards, into the first plane's factors."""
    planes, n_slots = directions.planes, tables.n_slots
    slot = n_slots
    for at in range(tables.outputs_start - 1, tables.helpers_start - 1, -1):
        step, length = advance(tables.steps, at), tables.steps[at].length
        slot -= length
        for subset in range(planes.subsets):
            cotangents = advance(adjoints, subset * n_slots + slot)
            pull(slots, adjoints, n_slots, subset, step, length, cotangents)
    for subset in range(1, planes.subsets):
        plane, seeds = advance(adjoints, subset * n_slots), _seeds(slots, planes, subset)
        slopes, slot = _slopes(slots, planes, directions.orders[subset] + 1), planes.input_slots
        for at in range(tables.recurrence_start, tables.helpers_start):
            t, length = tables.steps[at].left, tables.steps[at].length
            for i in range(length):
                slope = times_unless_zero(seeds[t + i], slopes[slot + i])
                share = times_unless_zero(slope, plane[slot + i])
                adjoints[t + i] = adjoints[t + i] + share
            slot += length
