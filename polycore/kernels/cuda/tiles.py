"""Device functions that every CUDA kernel shares: a tile's rows, its slots and its terms.

Row k of group g is row `first + g + k * stride`. So for each k neighbouring threads touch
neighbouring memory, and the four rows start alike within a sector of memory: writing part of a
sector costs several times as much as a whole one. Indices inside a tile are 32-bit; offsets into
arrays are 64-bit.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from polycore.kernels.cuda.halves import codec
from polycore.kernels.cuda.quads import (
    Quad,
    add,
    get,
    multiply,
    product_rule,
    put,
    same,
    scale,
    shift,
    weigh,
)
from polycore.kernels.cuda.toolkit import cuda, device_function

u32: Any = np.uint32


class Build(NamedTuple):
    """All that a kernel is compiled for."""

    stored: str  # the arrays' dtype
    dtype: str  # that of the arithmetic
    is_wide: bool  # a tile is too large for shared memory, and lives in a global workspace


class Matrix(NamedTuple):
    data: Any
    row_step: Any  # in elements
    column_step: Any


class Sizes(NamedTuple):
    rows: Any = 0
    is_whole: Any = 0  # no tile is ragged
    threads: Any = 0  # in a block
    terms: Any = 0
    inputs: Any = 0
    factors: Any = 0  # their number if all inputs reach the same degree, else 0
    slots: Any = 0
    stages: Any = 0
    is_gathered: Any = 0  # some inputs are unused
    is_power: Any = 0
    is_mapped: Any = 0
    is_scaled: Any = 0
    is_tabulated: Any = 0  # the scaling has been converted to a row of means and one of 1 / std
    groups: Any = 0  # in a tile
    stride: Any = 0  # a multiple of groups; so many tiles interleave
    pitch: Any = 0  # quads of memory for a group
    period: Any = 0  # a thread that keeps to one column takes every period-th group
    span: Any = 0  # of the period * terms places in a period, one block takes this many
    alignment: Any = 0  # of the places that a block starts at
    panel: Any = 0  # columns of the gradient that the backward sweep holds at once
    outputs: Any = 0  # outputs of an evaluation
    phases: Any = 0


@device_function
def split(index: int, size: int) -> tuple[int, int]:
    quotient = u32(u32(index) // u32(size))
    return quotient, u32(index - quotient * u32(size))


@device_function
def has_row(sizes: Sizes, first: int, group: int, k: int) -> bool:
    return sizes.is_whole or first + group + k * sizes.stride < sizes.rows


@device_function
def first_row(sizes: Sizes, tile: int) -> int:
    """It rises with `tile`."""
    band, place = split(tile, split(sizes.stride, sizes.groups)[0])
    return 4 * sizes.stride * band + sizes.groups * place


@device_function
def column_of(tables: Any, sizes: Sizes, index: int) -> int:
    return tables.inputs[index] if sizes.is_gathered else u32(index)


@device_function
def following(tables: Any, sizes: Sizes, slot: int) -> int:
    """The slot of the same input's next degree, or 0."""
    if sizes.factors == 0:
        return u32(tables.following[slot])
    return u32(slot + sizes.inputs) if u32(slot + sizes.inputs) <= sizes.factors else u32(0)


@cache
def tile_functions(build: Build) -> SimpleNamespace:
    real, is_wide = np.dtype(build.dtype).type, build.is_wide
    _, decode, encode = codec(build.stored)
    word, half_word = (np.uint64, 32) if is_wide else (np.uint32, 16)
    mask = 2**half_word - 1

    @device_function
    def memory_of(workspace: Any, sizes: Sizes) -> tuple[Any, int]:
        """This block's memory, and its first quad there."""
        if is_wide:
            block = cuda.blockIdx.y * cuda.gridDim.x + cuda.blockIdx.x
            return workspace, u32(block * sizes.groups * sizes.pitch)
        return cuda.shared.array(0, real, alignment=16), u32(0)

    @device_function
    def unpack(packed: Any) -> tuple[int, int]:
        return u32(packed & word(mask)), u32(packed >> word(half_word))

    @device_function
    def read(matrix: Matrix, sizes: Sizes, first: int, group: int, column: int) -> Quad:
        """A streaming load, which leaves the tables in the cache."""
        data, step = matrix.data, sizes.stride * matrix.row_step
        at = (first + group) * matrix.row_step + column * matrix.column_step
        return (
            real(decode(cuda.ldcs(data, at))) if has_row(sizes, first, group, 0) else real(0),
            real(decode(cuda.ldcs(data, at + step)))
            if has_row(sizes, first, group, 1)
            else real(0),
            real(decode(cuda.ldcs(data, at + 2 * step)))
            if has_row(sizes, first, group, 2)
            else real(0),
            real(decode(cuda.ldcs(data, at + 3 * step)))
            if has_row(sizes, first, group, 3)
            else real(0),
        )

    @device_function
    def write(
        matrix: Matrix, sizes: Sizes, first: int, group: int, column: int, quad: Quad
    ) -> None:
        at = (first + group) * matrix.row_step + column * matrix.column_step
        for k in range(4):
            if has_row(sizes, first, group, k):
                matrix.data[at + k * sizes.stride * matrix.row_step] = encode(quad[k])

    @device_function
    def gain_of(tables: Any, sizes: Sizes, index: int) -> Any:
        return tables.mapping[3 * index + 2] if sizes.is_mapped else real(1)

    @device_function
    def recur(tables: Any, sizes: Sizes, degree: int, product: Quad, before: Quad) -> Quad:
        """The family's next polynomial from t * f[e-1] and f[e-2], or likewise its tangent."""
        if sizes.is_power:  # where 0 * infinity must not appear
            return product
        growth, decay = tables.recurrence[2 * degree], tables.recurrence[2 * degree + 1]
        return add(scale(product, growth), scale(before, -decay))

    @device_function
    def fill_factors(
        memory: Any, origin: int, tables: Any, sizes: Sizes, first: int, x: Matrix, v: Any
    ) -> None:
        """Fills the first slots, and behind them their tangents unless `v` is None."""
        cuda.syncthreads()
        group = u32(cuda.threadIdx.x)
        if group < sizes.groups:
            put(memory, origin + group * sizes.pitch, same(real(1)))
            if v is not None:
                put(memory, origin + group * sizes.pitch + sizes.slots, same(real(0)))
        item = u32(cuda.threadIdx.x)
        while item < u32(sizes.groups * sizes.inputs):
            group, index = split(item, sizes.inputs)
            base, slot, degree = u32(origin + group * sizes.pitch), u32(1 + index), 1
            t = read(x, sizes, first, group, column_of(tables, sizes, index))
            if sizes.is_mapped:
                t = shift(shift(t, tables.mapping[3 * index]), tables.mapping[3 * index + 1])
                t = scale(t, gain_of(tables, sizes, index))
            dt = same(real(0))
            if v is not None:
                dt = read(v, sizes, first, group, column_of(tables, sizes, index))
                dt = scale(dt, gain_of(tables, sizes, index))
            last, before, d_last, d_before = t, same(real(1)), dt, same(real(0))
            while True:
                put(memory, base + slot, last)
                if v is not None:
                    put(memory, base + sizes.slots + slot, d_last)
                slot, degree = following(tables, sizes, slot), degree + 1
                if slot == 0:
                    break
                rise = product_rule(t, dt, last, d_last)
                d_before, d_last = d_last, recur(tables, sizes, degree, rise, d_before)
                before, last = last, recur(tables, sizes, degree, multiply(t, last), before)
            item = u32(item + sizes.threads)

    @device_function
    def fill_helpers(memory: Any, origin: int, tables: Any, sizes: Sizes, v: Any) -> None:
        cuda.syncthreads()
        for stage in range(sizes.stages):
            start = tables.stages[stage]
            count, item = u32(tables.stages[stage + 1] - start), u32(cuda.threadIdx.x)
            while item < u32(sizes.groups * count):
                index, group = split(item, sizes.groups)
                base, slot = u32(origin + group * sizes.pitch), u32(start + index)
                left, right = unpack(tables.helpers[slot])
                put(memory, base + slot, product(memory, base, left, right))
                if v is not None:
                    put(
                        memory, base + sizes.slots + slot, tangent(memory, sizes, base, left, right)
                    )
                item = u32(item + sizes.threads)
            cuda.syncthreads()

    @device_function
    def fill_slots(
        memory: Any, origin: int, tables: Any, sizes: Sizes, first: int, x: Matrix, v: Any
    ) -> None:
        fill_factors(memory, origin, tables, sizes, first, x, v)
        fill_helpers(memory, origin, tables, sizes, v)

    @device_function
    def input_gradient(memory: Any, tables: Any, sizes: Sizes, base: int, index: int) -> Quad:
        """Sums the adjoints of one input's factors, each times that factor's slope."""
        slot, degree = u32(1 + index), 1
        t, total = get(memory, base + slot), get(memory, base + sizes.slots + slot)
        slope, slope_before = same(real(1)), same(real(0))
        while following(tables, sizes, slot) != 0:
            rise = add(get(memory, base + slot), multiply(slope, t))
            slot, degree = following(tables, sizes, slot), degree + 1
            slope_before, slope = slope, recur(tables, sizes, degree, rise, slope_before)
            total = add(total, weigh(get(memory, base + sizes.slots + slot), slope))
        return scale(total, gain_of(tables, sizes, index))

    @device_function
    def statistics_of(scaling: Any, sizes: Sizes, column: int) -> tuple[Any, Any]:
        """A column's mean and 1 / std."""
        if sizes.is_tabulated:
            return scaling[2][column], scaling[2][sizes.terms + column]
        if sizes.is_scaled:
            return real(scaling[0][column]), real(1) / real(scaling[1][column])
        return real(0), real(1)

    @device_function
    def term(memory: Any, base: int, pair: Any, statistics: Any, one: Any) -> Quad:
        # `one` is 1 read from memory. It rounds the product before the mean is subtracted, as it
        # was when the mean was measured; fused, a constant term would not come out as 0.
        rounded = scale(product(memory, base, pair[0], pair[1]), one)
        return scale(shift(rounded, statistics[0]), statistics[1])

    return SimpleNamespace(
        real=real,
        word=word,
        memory_of=memory_of,
        unpack=unpack,
        read=read,
        write=write,
        fill_factors=fill_factors,
        fill_helpers=fill_helpers,
        fill_slots=fill_slots,
        input_gradient=input_gradient,
        statistics_of=statistics_of,
        term=term,
    )


@device_function
def product(memory: Any, base: int, left: int, right: int) -> Quad:
    return multiply(get(memory, base + left), get(memory, base + right))


@device_function
def tangent(memory: Any, sizes: Sizes, base: int, left: int, right: int) -> Quad:
    tangents = base + sizes.slots
    return product_rule(
        get(memory, base + left),
        get(memory, tangents + left),
        get(memory, base + right),
        get(memory, tangents + right),
    )
