"""Writing a worker's tiles to the output, past the caches if it is too large for them.

An ordinary store first reads its cache line, which doubles the traffic. A streaming store skips
the read, but must cover whole lines. Tiles at the ends are written as usual.

- Column-major: each column starts at its own place in a line. So tiles overlap by a line's worth of
  rows, and each column takes the part of a tile that is aligned for it.
- Short rows: a tile is transposed into one of two *stages* in scratch memory. The tile before it is
  streamed from the other meanwhile, a few lines at a time, so that neither waits for the other.
- Long rows: only a panel is staged, with a line's room around each row. What a row leaves of its
  last line waits there for the next panel, and the row's end is made up with the next row's start.

Streaming is slow to compile, so only a build whose output has a contiguous type holds it.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from polycore.kernels.cpu.simd import storage
from polycore.kernels.cpu.simd.lanes import Intrinsic, element_of, width_of
from polycore.kernels.cpu.simd.pointers import (
    PANEL_SLACK,
    Pointer,
    advance,
    columns_in_panel,
    keep_rolled,
    numbers,
    pointer_to,
    smaller,
    width,
)
from polycore.kernels.cpu.simd.transfer import CACHE_LINE, JIT_OPTIONS, inlined, write
from polycore.kernels.cpu.simd.transposes import block_move, side_of

STREAMED_BYTES = 2**25  # a smaller output may still be in the cache when it is read
_FEWEST_ROWS, _FEWEST_TERMS = 512, 16  # of a column-major output; of a row-major one
_LONGEST_SHORT_ROW = 128  # terms; with more, two whole tiles would leave the first-level cache
_PIECE, _MOST_PITCH = 64, 192  # numbers of a long row in a panel, and with the room around them


def streamed_order(out: np.ndarray) -> str:
    """For a large output: "C" or "F" if it can be streamed in that order, and otherwise ""."""
    if out.flags.f_contiguous:
        return "F" if len(out) >= _FEWEST_ROWS else ""
    is_aligned = out.flags.c_contiguous and out.ctypes.data % CACHE_LINE == 0
    return "C" if is_aligned and out.shape[1] >= _FEWEST_TERMS else ""


def staged_values(n_terms: int) -> int:
    """The values that `write_share` needs after the panel, to stream rows."""
    return 2 * n_terms if n_terms <= _LONGEST_SHORT_ROW else _MOST_PITCH


def tile_pace(out: np.ndarray, panel: Pointer) -> int:
    """The rows from one tile of `out` to the next."""
    raise NotImplementedError("only compiled code moves tiles")


def write_share(
    out: np.ndarray, start: int, stop: int, row: int, column: int, count: int, panel: Pointer
) -> None:
    """`write` for the worker with these rows, which must give every panel of its tiles in order."""
    raise NotImplementedError("only compiled code moves tiles")


@overload(tile_pace, jit_options=JIT_OPTIONS)
def _tile_pace(out: types.Array, panel: Pointer) -> Callable[..., int]:
    overlaps = out.layout == "F" and _aligned_rows(out.dtype, panel.dtype)
    pace = overlaps or width_of(panel.dtype)

    def constant(out: types.Array, panel: Pointer) -> int:
        return pace

    return constant


@overload(write_share, jit_options=JIT_OPTIONS)
def _write_share(
    out: np.ndarray, start: int, stop: int, row: int, column: int, count: int, panel: Pointer
) -> Callable[..., None]:
    array: types.Array = out  # the arguments of an overload are Numba's types
    if array.layout == "F" and _aligned_rows(array.dtype, panel.dtype):
        return _columns(array.dtype, panel.dtype)
    if array.layout == "C" and width_of(panel.dtype) * array.dtype.bitwidth >= 8 * CACHE_LINE:
        return _rows(array.dtype, panel.dtype)
    return _write_as_usual.py_func


@inlined
def _write_as_usual(
    out: np.ndarray, start: int, stop: int, row: int, column: int, count: int, panel: Pointer
) -> None:
    # It is told where the share ends, so that it prefetches no other worker's rows. With a step,
    # the slice has the same type whatever `out`'s, so one function is compiled for all.
    write(out[:stop:1], row, smaller(width(panel), stop - row), column, count, panel)


def _columns(stored: types.Type, kind: types.Type) -> Callable[..., None]:
    height, stream_column = width_of(kind), _streamer(_aligned_rows(stored, kind))

    def tile(
        out: np.ndarray, start: int, stop: int, row: int, column: int, count: int, panel: Pointer
    ) -> None:
        keep_rolled(panel)
        if (start < row) & (row + height <= stop):
            for at in range(count):
                target = pointer_to(out, row, column + at)
                gap, lanes = _gap(target), numbers(advance(panel, at))
                stream_column(advance(lanes, gap), advance(target, gap))
        else:
            _write_as_usual(out, start, stop, row, column, count, panel)
        if (row + height > stop) & (column + count == out.shape[1]):  # the last tile is never whole
            _fence()

    return tile


def _rows(stored: types.Type, kind: types.Type) -> Callable[..., None]:
    height = width_of(kind)
    columns = columns_in_panel(height, element_of(kind).bitwidth // 8)
    stages_start, has_pieces = columns + PANEL_SLACK, columns == _PIECE
    short_rows, long_rows = _short_rows(stored, height), _long_rows(stored, height)

    def tile(
        out: np.ndarray, start: int, stop: int, row: int, column: int, count: int, panel: Pointer
    ) -> None:
        keep_rolled(panel)
        n_terms, first = out.shape[1], pointer_to(out, row, 0)
        stages, is_short = _as(first, advance(panel, stages_start)), n_terms <= _LONGEST_SHORT_ROW
        if (row + height > stop) | (not (is_short | has_pieces)):
            _write_as_usual(out, start, stop, row, column, count, panel)
        elif is_short:
            number, is_last = (row - start) // height, row + 2 * height > stop
            short_rows(first, n_terms, column, count, panel, stages, number, is_last)
        elif has_pieces:
            long_rows(first, n_terms, column, count, panel, stages)
        if (row + height >= stop) & (column + count == n_terms):
            _fence()

    return tile


def _short_rows(stored: types.Type, height: int) -> Callable[..., None]:
    side = side_of(stored)
    block, square, stream_block = side * side, block_move(False, side), _streamer(side * side)

    @inlined
    def stream(
        first: Pointer,
        n_terms: int,
        column: int,
        count: int,
        panel: Pointer,
        stages: Pointer,
        number: int,
        is_last: bool,
    ) -> None:
        """`first` is the tile's place in the output, and `number` counts the worker's tiles."""
        values, turn = height * n_terms, number & 1
        stage, other = advance(stages, turn * values), advance(stages, (1 - turn) * values)
        done, end = column * height, (column + count) * height * (number > 0)
        for lane in range(0, height, side):
            for left in range(0, count, side):
                at = smaller(left, count - side)
                corner = advance(stage, lane * n_terms + column + at)
                square(corner, n_terms, advance(panel, at), lane)
                if done < end:
                    at, done = smaller(done, end - block), done + block
                    stream_block(advance(other, at), advance(first, at - values))
        if is_last & (column + count == n_terms):
            for done in range(0, values, block):
                at = smaller(done, values - block)
                stream_block(advance(stage, at), advance(first, at))

    return stream


def _long_rows(stored: types.Type, height: int) -> Callable[..., None]:
    side, line = side_of(stored), CACHE_LINE * 8 // stored.bitwidth
    square, stream_line = block_move(False, side), _streamer(line)
    copy_line = _streamer(line, is_past_caches=False)
    # A row's piece has a line before it and one after it, and then one for the start of the row.
    kept = (-(-(_PIECE + PANEL_SLACK) // line) + 1) * line
    pitch = kept + 2 * line

    @inlined
    def stream(
        first: Pointer, n_terms: int, column: int, count: int, panel: Pointer, stage: Pointer
    ) -> None:
        pieces, is_last = advance(stage, line), column + count == n_terms
        for lane in range(0, height + side, side):
            for left in range(0, count * (lane < height), side):
                at = smaller(left, count - side)
                square(advance(pieces, lane * pitch + at), pitch, advance(panel, at), lane)
            # Loading what has just been stored is slow, so the rows before these are streamed.
            for row in range(lane - side * (lane > 0), lane):
                piece, target = advance(pieces, row * pitch), advance(first, row * n_terms + column)
                if column == 0:
                    copy_line(piece, advance(piece, kept))
                elif is_last & (row + 1 < height):
                    copy_line(advance(piece, pitch + kept), advance(piece, count))
                gap = _gap(target)
                begin = gap - line * ((gap > 0) & (column > 0))
                for at in range(begin, count if is_last else count - line + 1, line):
                    stream_line(advance(piece, at), advance(target, at))
                copy_line(advance(piece, count - line), advance(piece, -line))

    return stream


def _aligned_rows(stored: types.Type, kind: types.Type) -> int:
    """The rows that a column takes from a tile; none if tiles would overlap by over a quarter."""
    line = CACHE_LINE * 8 // stored.bitwidth
    return width_of(kind) - line if 4 * line <= width_of(kind) else 0


def _streamer(count: int, is_past_caches: bool = True) -> Callable[..., None]:
    """`stream(source, target)` copies `count` numbers, which fill whole lines of the target."""

    @intrinsic
    def stream(typing: object, source: types.CPointer, target: types.CPointer) -> Intrinsic:
        line = CACHE_LINE * 8 // target.dtype.bitwidth

        def generate(_: object, builder: ir.IRBuilder, __: object, ends: list[ir.Value]) -> None:
            hint = builder.module.add_metadata([ir.IntType(32)(1)])
            firsts = [
                builder.bitcast(p, ir.VectorType(p.type.pointee, line).as_pointer()) for p in ends
            ]
            for at in range(count // line):
                given, place = (builder.gep(first, [ir.IntType(64)(at)]) for first in firsts)
                vector = builder.load(given, align=1)
                if source != target:
                    vector = storage.to_stored(builder, vector, target.dtype)
                if is_past_caches:
                    builder.store(vector, place, align=CACHE_LINE).set_metadata("nontemporal", hint)
                else:
                    builder.store(vector, place, align=1)

        return types.void(source, target), generate

    return stream


@intrinsic
def _gap(typing: object, pointer: types.CPointer) -> Intrinsic:
    """How many numbers lie between `pointer` and the next start of a line."""

    def generate(_: object, builder: ir.IRBuilder, __: object, values: list[ir.Value]) -> ir.Value:
        address = builder.ptrtoint(values[0], integer := ir.IntType(64))
        gap = builder.urem(builder.neg(address), integer(CACHE_LINE))
        return builder.udiv(gap, integer(pointer.dtype.bitwidth // 8))

    return types.int64(pointer), generate


@intrinsic
def _as(typing: object, like: types.CPointer, pointer: types.CPointer) -> Intrinsic:
    """`pointer`, with the type of `like`."""

    def generate(_: object, builder: ir.IRBuilder, __: object, values: list[ir.Value]) -> ir.Value:
        return builder.bitcast(values[1], values[0].type)

    return like(like, pointer), generate


@intrinsic
def _fence(typing: object) -> Intrinsic:
    """Makes what was streamed visible to other threads."""

    def generate(_: object, builder: ir.IRBuilder, *__: object) -> None:
        builder.fence("seq_cst")

    return types.void(), generate
