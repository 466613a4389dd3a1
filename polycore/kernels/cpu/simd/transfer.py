"""Moving tiles between a 2-D array of any layout and consecutive values in scratch memory.

A value holds one column of a tile, so a row-major array is transposed on the way. The array and
the values may differ in precision.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from polycore.kernels.cpu.simd.lanes import Intrinsic, Lanes
from polycore.kernels.cpu.simd.pointers import (
    Pointer,
    advance,
    broadcast,
    keep_rolled,
    numbers,
    pointer_to,
    smaller,
)
from polycore.kernels.cpu.simd.transposes import block_move, side_of, value_move
from polycore.kernels.cpu.subroutines import overload

CACHE_LINE = 64
_LEAD = 4096  # bytes by which fetching runs ahead of a pass through consecutive memory
# Bytes in a row, and in a column-major tile, past which the next tile would not stay in the cache.
_LONGEST_ROW, _LARGEST_TILE = 4096, 2**18


def _prefetcher(count: int) -> Callable[..., None]:
    """`prefetch(pointer, step)` hints at `count` places. It is harmless past an array's end."""

    @intrinsic
    def prefetch(typing: object, pointer: types.Type, step: types.Type) -> Intrinsic:
        def generate(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: list[ir.Value],
        ) -> None:
            flag = ir.IntType(32)
            kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
            hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            for at in range(count):
                place = builder.gep(values[0], [builder.mul(values[1], values[1].type(at))])
                builder.call(
                    hint, [builder.bitcast(place, kind.args[0]), flag(0), flag(3), flag(1)]
                )

        return types.void(pointer, types.intp), generate

    return prefetch


def _row_move(reading: bool, stored: types.Type) -> Callable[..., None]:
    """Makes `read` or `write` for a kernel that takes one row at a time."""
    value, fetch, size = value_move(reading), _prefetcher(1), stored.bitwidth // 8

    def move(
        matrix: np.ndarray, row: int, rows: int, column: int, count: int, tile: Pointer
    ) -> None:
        first, step = pointer_to(matrix, row, column), matrix.strides[1] // matrix.itemsize
        if step == 1:  # spelled out so that LLVM vectorizes it
            for at in range(0, count, CACHE_LINE // size):
                fetch(advance(first, at + _LEAD // size), 0)
            for at in range(count):
                value(advance(first, at), advance(tile, at))
        else:
            for at in range(count):
                value(advance(first, at * step), advance(tile, at))

    return move


def _tile_move(reading: bool, stored: types.Type, height: int) -> Callable[..., None]:
    """Makes `read` or `write` for tiles of `height` rows, with a loop for each common layout."""
    side, size = side_of(stored), stored.bitwidth // 8
    line, value = CACHE_LINE // size, value_move(reading)
    one, two, three, four, square = (block_move(reading, n) for n in (1, 2, 3, 4, side))
    fetch_four, fetch_square = (_prefetcher(-(-side * n // line)) for n in (4, side))
    fetch_rows, fetch_value = _prefetcher(side), _prefetcher(-(-height // line))

    def move(
        matrix: np.ndarray, row: int, rows: int, column: int, count: int, tile: Pointer
    ) -> None:
        keep_rolled(tile)
        first = pointer_to(matrix, row, column)
        row_step, column_step = matrix.strides[0] // size, matrix.strides[1] // size
        if reading and rows < height:
            for at in range(count):
                tile[at] = broadcast(tile, 0.0)
        # A last block that is not whole overlaps the one before it.
        last = rows - side
        if last >= 0 and row_step == 1:  # column-major, so there is nothing to transpose
            # Fetch a later tile of these columns, or else this tile of the next ones.
            ahead = count * column_step
            if matrix.shape[1] * height * size <= _LARGEST_TILE:
                ahead = 2 * height if row + 3 * height <= matrix.shape[0] else 0
            for at in range(count):
                if rows == height:
                    fetch_value(advance(first, at * column_step + ahead), line)
                    value(advance(first, at * column_step), advance(tile, at))
                    continue
                for start in range(0, rows, side):
                    lane = smaller(start, last)
                    corner = advance(first, at * column_step + lane)
                    one(corner, 1, advance(tile, at), lane)
        elif last >= 0 and column_step == 1 and count >= 4:  # row-major
            # Short bursts on many rows defeat the hardware's prefetcher, so fetch the next tile,
            # or else what follows in these rows.
            ahead = advance(first, height * row_step + column * (height - 1))
            is_short = row_step * size <= _LONGEST_ROW and row + height < matrix.shape[0]
            squared = count if count > side and count % side > side // 2 else count - count % side
            for start in range(0, rows, side):
                lane = smaller(start, last)
                corner = advance(first, lane * row_step)
                for left in range(0, squared, side):
                    at = smaller(left, count - side)
                    if is_short:
                        fetch_square(advance(ahead, start * count + left * side), line)
                    else:
                        fetch_rows(advance(corner, at + count), row_step)
                    square(advance(corner, at), row_step, advance(tile, at), lane)
                for left in range(squared, count, 4):
                    at = smaller(left, count - 4)
                    if is_short:
                        fetch_four(advance(ahead, start * count + left * side), line)
                    four(advance(corner, at), row_step, advance(tile, at), lane)
        elif last >= 0 and column_step == 1 and row_step == count:  # two or three whole columns
            for start in range(0, rows, side):
                lane = smaller(start, last)
                corner = advance(first, lane * count)
                fetch_four(advance(corner, _LEAD // size), line)
                if count == 2:
                    two(corner, 2, tile, lane)
                else:
                    three(corner, 3, tile, lane)
        elif reading and row_step == 0 and rows == height:  # the gradient of a sum
            for at in range(count):
                lanes = numbers(advance(tile, at))
                value(advance(first, at * column_step), lanes)
                tile[at] = broadcast(tile, lanes[0])
        else:  # any other layout, or only a few rows
            for lane in range(rows):
                in_array, in_tile = advance(first, lane * row_step), advance(numbers(tile), lane)
                for at in range(count):
                    value(advance(in_array, at * column_step), advance(in_tile, at * height))

    return move


def _transfer(reading: bool) -> Callable[..., None]:
    def transfer(
        matrix: np.ndarray, row: int, rows: int, column: int, count: int, tile: Pointer
    ) -> None:
        raise NotImplementedError("only compiled code moves tiles")

    def choose(matrix: types.Array, *others: types.Type) -> Callable[..., None]:
        kind = others[-1].dtype
        if isinstance(kind, Lanes):
            move = _tile_move(reading, matrix.dtype, kind.width)
        else:
            move = _row_move(reading, matrix.dtype)
        move.__qualname__ = "read" if reading else "write"
        return move

    overload(transfer, choose)
    return transfer


# read(matrix, row, rows, column, count, tile): tile[c] = matrix[row : row + rows, column + c] for
# c below count, and zero in the lanes past `rows`. write(...) is the reverse.
read = _transfer(reading=True)
write = _transfer(reading=False)
