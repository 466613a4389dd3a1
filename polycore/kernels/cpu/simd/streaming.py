"""Writing a worker's tiles to the output, past the caches if it is too large for them.

An ordinary store first reads its cache line, which doubles the traffic. A streaming store skips
the read, but must cover whole lines. Tiles at the ends are written as usual.

- Column-major: each column starts at its own place in a line. So tiles overlap by a line's worth of
  rows, and each column takes the part of a tile that is aligned for it.
- Row-major: a tile is transposed into one of two *stages* in scratch memory. The tile before it is
  streamed from the other meanwhile, a few lines at a time, so that neither waits for the other.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from polycore.kernels.cpu.simd import storage
from polycore.kernels.cpu.simd.blocks import block_move, side_of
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
)
from polycore.kernels.cpu.simd.transfer import CACHE_LINE, JIT_OPTIONS, write

STREAMED_BYTES = 2**25  # a smaller output may still be in the cache when it is read
_FEWEST_TILES = 8  # for a column-major output
# With more terms the stages leave the first-level cache, and then streaming gains nothing.
_FEWEST_STAGED_TERMS, _MOST_STAGED_TERMS = 16, 128


@register_jitable(inline="always", **JIT_OPTIONS)
def staged_values(n_rows: int, n_terms: int, itemsize: int) -> int:
    """The values that `write_share` needs after the panel, for an output of at most this size."""
    is_large = n_rows * n_terms * itemsize >= STREAMED_BYTES
    suits = (n_terms >= _FEWEST_STAGED_TERMS) & (n_terms <= _MOST_STAGED_TERMS)
    return 2 * n_terms * (is_large & suits)


def tile_pace(out: np.ndarray, panel: Pointer) -> int:
    """The rows from one tile of `out` to the next."""
    raise NotImplementedError("only compiled code moves tiles")


def write_share(
    out: np.ndarray, start: int, stop: int, row: int, column: int, count: int, panel: Pointer
) -> None:
    """`write` for the worker with these rows, which must give every panel of its tiles in order."""
    raise NotImplementedError("only compiled code moves tiles")


@overload(tile_pace, jit_options=JIT_OPTIONS)
def _tile_pace(out: np.ndarray, panel: Pointer) -> Callable[..., int]:
    height = width_of(panel.dtype)
    pace = _aligned_rows(out.dtype, panel.dtype) or height

    def choose(out: np.ndarray, panel: Pointer) -> int:
        is_large = (out.nbytes >= STREAMED_BYTES) & (out.shape[0] >= _FEWEST_TILES * height)
        return pace if is_large & (out.strides[0] == out.itemsize) else height

    return choose


@overload(write_share, jit_options=JIT_OPTIONS)
def _write_share(
    out: np.ndarray, start: int, stop: int, row: int, column: int, count: int, panel: Pointer
) -> Callable[..., None]:
    stored: types.Type = out.dtype  # the arguments of an overload are Numba's types
    height, size, side = width_of(panel.dtype), stored.bitwidth // 8, side_of(stored)
    stages_start = columns_in_panel(height, element_of(panel.dtype).bitwidth // 8) + PANEL_SLACK
    block, square = side * side, block_move(False, side)
    stream_block = _streamer(block)
    stream_column = _streamer(_aligned_rows(out.dtype, panel.dtype))
    can_stage = height * size >= CACHE_LINE

    def one_row(
        out: np.ndarray, start: int, stop: int, row: int, column: int, count: int, panel: Pointer
    ) -> None:
        write(out, row, 1, column, count, panel)

    def tile(
        out: np.ndarray, start: int, stop: int, row: int, column: int, count: int, panel: Pointer
    ) -> None:
        keep_rolled(panel)
        (n_rows, n_terms), first = out.shape, pointer_to(out, row, 0)
        is_whole = row + height <= stop
        is_packed = (out.strides[0] == n_terms * size) & (out.strides[1] == size)
        is_staged = can_stage & is_packed & (staged_values(n_rows, n_terms, size) > 0)
        if is_whole & (start < row) & (tile_pace(out, panel) < height):
            for at in range(count):
                target = pointer_to(out, row, column + at)
                gap, lanes = _gap(target), numbers(advance(panel, at))
                stream_column(advance(lanes, gap), advance(target, gap))
        elif is_whole & is_staged & (_gap(first) == 0):
            stages, turn = _as(first, advance(panel, stages_start)), (row - start) // height & 1
            values = height * n_terms
            stage, other = advance(stages, turn * values), advance(stages, (1 - turn) * values)
            done, end = column * height, (column + count) * height if start < row else 0
            for lane in range(0, height, side):
                for left in range(0, count, side):
                    at = smaller(left, count - side)
                    corner = advance(stage, lane * n_terms + column + at)
                    square(corner, n_terms, advance(panel, at), lane)
                    if done < end:
                        at, done = smaller(done, end - block), done + block
                        stream_block(advance(other, at), advance(first, at - values))
            if (row + 2 * height > stop) & (column + count == n_terms):  # no whole tile follows
                for done in range(0, values, block):
                    at = smaller(done, values - block)
                    stream_block(advance(stage, at), advance(first, at))
        else:
            # It is told where the share ends, so that it prefetches no other worker's rows.
            write(out[:stop], row, smaller(height, stop - row), column, count, panel)
        if (row + height >= stop) & (column + count == n_terms):
            _fence()

    return tile if height > 1 else one_row


def _aligned_rows(stored: types.Type, kind: types.Type) -> int:
    """The rows that a column takes from a tile; none if tiles would overlap by over a quarter."""
    line = CACHE_LINE * 8 // stored.bitwidth
    return width_of(kind) - line if 4 * line <= width_of(kind) else 0


def _streamer(count: int) -> Callable[..., None]:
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
                builder.store(vector, place, align=CACHE_LINE).set_metadata("nontemporal", hint)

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
