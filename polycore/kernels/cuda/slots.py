"""Device functions that fill a tile's slots, and differentiate them along any directions.

Each subset of the directions, taken as a bit mask, has a *plane* in a group's memory: the slots
differentiated along those directions. The first plane is the slots themselves. A product's planes
follow from Leibniz's rule. A factor holds one input, so its planes come from running the
differentiated recurrence over the plane with one direction fewer.

Here t is an input's factor of degree 1, which the recurrence is written in.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from polycore.kernels.cuda.arguments import Matrices, PlanTables, Pointer, Sizes, TileFormat
from polycore.kernels.cuda.quads import (
    Quad,
    add,
    get,
    multiply,
    put,
    same,
    scale,
    shift,
    times_unless_either_is_zero,
    times_unless_zero,
)
from polycore.kernels.cuda.scaling import Scaling, scaling_functions
from polycore.kernels.cuda.tiles import column_of, number_type, split, tile_functions, u32
from polycore.kernels.cuda.toolkit import cuda, device_function


@device_function
def _following(tables: PlanTables, sizes: Sizes, slot: int) -> int:
    """The slot of the same input's next degree, or 0."""
    if sizes.factors == 0:
        return u32(tables.following[slot])
    return u32(slot + sizes.inputs) if u32(slot + sizes.inputs) <= sizes.factors else u32(0)


@device_function
def product(memory: Pointer, base: int, left: int, right: int) -> Quad:
    return multiply(get(memory, base + left), get(memory, base + right))


@device_function
def leibniz(memory: Pointer, sizes: Sizes, base: int, left: int, right: int, subset: int) -> Quad:
    """Any plane of a product but the first, by Leibniz's rule.

    A zero derivative times NaN or infinity counts as zero, so that a bad input reaches only the
    derivatives that hold it.
    """
    own = u32(base + subset * sizes.plane)
    total = add(
        times_unless_zero(get(memory, own + left), get(memory, base + right)),
        times_unless_zero(get(memory, own + right), get(memory, base + left)),
    )
    part = u32(subset - 1 & subset)
    while part:
        offset = u32(part * sizes.plane)
        slopes = get(memory, u32(base + offset + left)), get(memory, u32(own - offset + right))
        total = add(total, times_unless_either_is_zero(slopes[0], slopes[1]))
        part = u32(part - 1 & subset)
    return total


class SlotFunctions(NamedTuple):
    fill_factors: Callable[..., None]
    fill_helpers: Callable[..., None]
    fill_slots: Callable[..., None]
    input_gradient: Callable[..., Quad]


@cache
def slot_functions(tile_format: TileFormat) -> SlotFunctions:
    tile, real = tile_functions(tile_format), number_type(tile_format.dtype)
    mapping_of = scaling_functions(tile_format.dtype).mapping_of
    read, unpack = tile.read, tile.unpack
    n_directions, planes = tile_format.directions, 2**tile_format.directions
    # Only directions make slopes that are zero by construction, and so need the guard of `leibniz`.
    slope_times = times_unless_zero if n_directions else multiply
    adjoint_times = times_unless_either_is_zero if n_directions else times_unless_zero

    @device_function
    def order_of(sizes: Sizes, subset: int) -> int:
        """The total order of a subset of the directions."""
        order = 0
        if n_directions:
            for at in range(n_directions):
                order += sizes.orders[at] if subset >> at & 1 else 0
        return order

    @device_function
    def recur(
        tables: PlanTables, sizes: Sizes, degree: int, rise: Quad, last: Quad, before: Quad
    ) -> Quad:
        """f[e] from t * f[e-1], f[e-1] and f[e-2], or a derivative of f[e] from theirs."""
        if sizes.is_power:  # where 0 * infinity must not appear
            return rise
        recurrence, at = tables.recurrence, 3 * degree
        growth, decay, offset = recurrence[at], recurrence[at + 1], recurrence[at + 2]
        total = add(scale(rise, growth), scale(before, -decay))
        return add(total, scale(last, offset)) if offset != 0 else total

    @device_function
    def rise_of(order: int, t: Quad, lower: Quad, slope: Quad) -> Quad:
        """The derivative of t * f of that order, from f's `lower` derivative and its `slope`."""
        return add(scale(lower, real(order)), slope_times(slope, t))

    @device_function
    def fill_factor_planes(
        memory: Pointer,
        base: int,
        tables: PlanTables,
        sizes: Sizes,
        index: int,
        gain: float,
        at: int,
        along: Quad,
    ) -> None:
        """For one input, fills the planes whose last direction is the one `at`."""
        t = get(memory, base + 1 + index)
        for subset in range(1 << at):
            source = u32(base + subset * sizes.plane)
            target = u32(source + (1 << at) * sizes.plane)
            seed, lowest = scale(along, gain), order_of(sizes, subset) + 1
            for order in range(lowest, lowest + sizes.orders[at]):
                slot, degree = u32(1 + index), 1
                slope, before = same(real(order == 1)), same(real(0))
                while True:
                    lower = get(memory, source + slot)
                    if order == 1:
                        put(memory, target + slot, times_unless_zero(seed, slope))
                    else:
                        put(memory, target + slot, times_unless_either_is_zero(seed, slope))
                    slot, degree = _following(tables, sizes, slot), degree + 1
                    if slot == 0:
                        break
                    rise = rise_of(order, t, lower, slope)
                    before, slope = slope, recur(tables, sizes, degree, rise, slope, before)
                source, seed = target, same(gain)

    @device_function
    def fill_factors(
        memory: Pointer,
        origin: int,
        tables: PlanTables,
        sizes: Sizes,
        scaling: Scaling,
        first: int,
        matrices: Matrices,
    ) -> None:
        """Fills every plane of slot 0 and of the factors. A thread takes one input of a group."""
        cuda.syncthreads()  # the last tile may still be in use
        group = u32(cuda.threadIdx.x)
        if group < sizes.groups:
            for subset in range(planes):
                one = same(real(subset == 0))
                put(memory, origin + group * sizes.pitch + subset * sizes.plane, one)
        item = u32(cuda.threadIdx.x)
        while item < u32(sizes.groups * sizes.inputs):
            group, index = split(item, sizes.inputs)
            base, slot, degree = u32(origin + group * sizes.pitch), u32(1 + index), 1
            column = column_of(tables, sizes, index)
            t = read(matrices.x, sizes, first, group, column)
            center, residue, gain = mapping_of(scaling, sizes, column)
            if sizes.is_mapped:
                t = scale(shift(shift(t, center), residue), gain)
            last, before = t, same(real(1))
            while True:
                put(memory, base + slot, last)
                slot, degree = _following(tables, sizes, slot), degree + 1
                if slot == 0:
                    break
                before, last = last, recur(tables, sizes, degree, multiply(t, last), last, before)
            if n_directions:
                for at in range(n_directions):
                    along = read(matrices.directions[at], sizes, first, group, column)
                    fill_factor_planes(memory, base, tables, sizes, index, gain, at, along)
            item = u32(item + sizes.threads)

    @device_function
    def fill_helpers(memory: Pointer, origin: int, tables: PlanTables, sizes: Sizes) -> None:
        cuda.syncthreads()
        for stage in range(sizes.stages):
            start = tables.stages[stage]
            count, item = u32(tables.stages[stage + 1] - start), u32(cuda.threadIdx.x)
            while item < u32(sizes.groups * count):
                index, group = split(item, sizes.groups)
                base, slot = u32(origin + group * sizes.pitch), u32(start + index)
                left, right = unpack(tables.helpers[slot])
                put(memory, base + slot, product(memory, base, left, right))
                if n_directions:
                    for subset in range(1, planes):
                        value = leibniz(memory, sizes, base, left, right, subset)
                        put(memory, u32(base + subset * sizes.plane + slot), value)
                item = u32(item + sizes.threads)
            cuda.syncthreads()

    @device_function
    def fill_slots(
        memory: Pointer,
        origin: int,
        tables: PlanTables,
        sizes: Sizes,
        scaling: Scaling,
        first: int,
        matrices: Matrices,
    ) -> None:
        fill_factors(memory, origin, tables, sizes, scaling, first, matrices)
        fill_helpers(memory, origin, tables, sizes)

    @device_function
    def input_gradient(
        memory: Pointer, tables: PlanTables, sizes: Sizes, base: int, index: int
    ) -> Quad:
        """The gradient by t: the last plane of the sum of its factors' adjoints times slopes."""
        t = get(memory, base + u32(1 + index))
        last = u32(base + (planes - 1) * sizes.plane)
        total = get(memory, last + sizes.slots + u32(1 + index))
        for subset in range(planes):
            factors, order = u32(base + subset * sizes.plane), order_of(sizes, subset) + 1
            adjoints = u32(last - subset * sizes.plane) + sizes.slots
            slot, degree = u32(1 + index), 1
            slope, before = same(real(order == 1)), same(real(0))
            while _following(tables, sizes, slot) != 0:
                rise = rise_of(order, t, get(memory, factors + slot), slope)
                slot, degree = _following(tables, sizes, slot), degree + 1
                before, slope = slope, recur(tables, sizes, degree, rise, slope, before)
                total = add(total, adjoint_times(get(memory, adjoints + slot), slope))
        return total

    return SlotFunctions(fill_factors, fill_helpers, fill_slots, input_gradient)
