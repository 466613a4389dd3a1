"""Device functions for a tile's rows and its memory.

Row k of group g is row `first + g + k * stride`. So for each k neighbouring threads touch
neighbouring memory, and the four rows start alike within a sector of memory: writing part of a
sector costs several times as much as a whole one. Indices inside a tile are 32-bit; offsets into
arrays are 64-bit.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, cast

import numpy as np

from polycore.kernels.cuda.arguments import Matrix, PlanTables, Pointer, Sizes, TileFormat, word_of
from polycore.kernels.cuda.halves import codec
from polycore.kernels.cuda.quads import Quad, put
from polycore.kernels.cuda.toolkit import cuda, device_function

u32 = cast(Callable[[int], int], np.uint32)


@device_function
def split(index: int, size: int) -> tuple[int, int]:
    """`divmod` in 32 bits, which takes a card far fewer instructions than in 64."""
    quotient = u32(u32(index) // u32(size))
    return quotient, u32(index - quotient * u32(size))


@device_function
def has_row(sizes: Sizes, first: int, group: int, k: int) -> int:
    return sizes.is_whole or first + group + k * sizes.stride < sizes.rows


@device_function
def first_row(sizes: Sizes, tile: int) -> int:
    """The first row of a tile. It rises with the tile, so a block can stop once past the end."""
    band, place = split(tile, split(sizes.stride, sizes.groups)[0])
    return 4 * sizes.stride * band + sizes.groups * place


@device_function
def column_of(tables: PlanTables, sizes: Sizes, index: int) -> int:
    return tables.inputs[index] if sizes.inputs < sizes.features else u32(index)


def number_type(dtype: str) -> Callable[[float], float]:
    return np.dtype(dtype).type


class TileFunctions(NamedTuple):
    memory_of: Callable[..., tuple[Pointer, int]]
    unpack: Callable[[int], tuple[int, int]]
    read: Callable[..., Quad]
    write: Callable[..., None]
    hold_outputs: Callable[..., None]


@cache
def tile_functions(tile_format: TileFormat) -> TileFunctions:
    real, uses_workspace = number_type(tile_format.dtype), tile_format.uses_workspace
    _, decode, encode = codec(tile_format.stored)
    word, half_word = word_of(uses_workspace).type, 4 * word_of(uses_workspace).itemsize
    mask = 2**half_word - 1

    @device_function
    def memory_of(workspace: Pointer, sizes: Sizes) -> tuple[Pointer, int]:
        """This block's memory, and its first quad there."""
        if uses_workspace:
            block = cuda.blockIdx.y * cuda.gridDim.x + cuda.blockIdx.x
            return workspace, u32(block * sizes.groups * sizes.pitch)
        return cuda.shared.array(0, real, alignment=16), u32(0)

    @device_function
    def unpack(packed: int) -> tuple[int, int]:
        return u32(packed & word(mask)), u32(packed >> word(half_word))

    @device_function
    def read(matrix: Matrix, sizes: Sizes, first: int, group: int, column: int) -> Quad:
        """Reads a group's column by streaming loads, which leave the tables in the cache."""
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
    def hold_outputs(memory: Pointer, at: int, sizes: Sizes, first: int, cotangent: Matrix) -> None:
        """Copies the tile's rows of an evaluation's cotangent to each group's memory."""
        for item in range(cuda.threadIdx.x, sizes.groups * sizes.outputs, sizes.threads):
            group, output = split(item, sizes.outputs)
            held = read(cotangent, sizes, first, group, output)
            put(memory, at + group * sizes.pitch + output, held)
        cuda.syncthreads()

    return TileFunctions(memory_of, unpack, read, write, hold_outputs)
