"""Moving tiles between a 2-D array of any layout and consecutive values in scratch memory.

A value holds one column of a tile, so a row-major array is transposed on the way, in registers.
The array and the values may differ in precision.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from polycore.kernels.lanes import Lanes, advance, numbers, shuffle, smaller, spread, width

# Inner functions own no memory, and reference counting would cost more than a small tile.
JIT_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_ROWS = 16  # rows in one block move
_BLOCK = 4 * _ROWS
_CACHE_LINE = 64
_LONGEST_PREFETCHED_ROW = 4096  # bytes; a tile of longer rows would not stay in the cache


def _transpose_quads(builder: Any, vectors: list[Any]) -> list[Any]:
    """Four vectors, with each group of four lanes transposed: the cheapest shuffles there are."""

    def mix(pair: list[Any], picks: tuple[int, ...]) -> Any:
        order = [quad + p % 4 + p // 4 * _ROWS for quad in range(0, _ROWS, 4) for p in picks]
        return shuffle(builder, pair[0], pair[1], order)

    low, high = (
        [mix(vectors[at : at + 2], picks) for at in (0, 2)]
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
    )
    return [mix(pair, picks) for pair in (low, high) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _join(builder: Any, vectors: list[Any]) -> Any:
    """One vector of up to four."""
    if len(vectors) == 1:
        return vectors[0]
    if len(vectors) > 2:  # a shuffle takes two vectors of one length, so three are padded
        vectors = [_join(builder, vectors[:2]), _join(builder, [vectors[2], vectors[-1]])]
    first, second = vectors
    return shuffle(builder, first, second, range(2 * first.type.count))


def _block_move(reading: bool, columns: int) -> Any:
    """Moves 16 rows of `columns` columns.

    Four columns must be adjacent in memory. With fewer, the whole block must be contiguous.
    """

    @intrinsic
    def move(typing: Any, matrix: Any, row: Any, column: Any, tile: Any, lane: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            array = context.make_array(matrix)(context, builder, values[0])
            row_stride, column_stride = cgutils.unpack_tuple(builder, array.strides)
            stored, held = map(context.get_value_type, (matrix.dtype, tile.dtype.dtype))
            corner = builder.add(
                builder.mul(values[1], row_stride), builder.mul(values[2], column_stride)
            )

            def in_matrix(row: int, count: int) -> Any:
                offset = builder.add(corner, builder.mul(row_stride, corner.type(row)))
                vector = ir.VectorType(stored, count).as_pointer()
                return cgutils.pointer_add(builder, array.data, offset, vector)

            def in_tile(column: int) -> Any:
                lanes = builder.gep(values[3], [corner.type(column)])
                at = builder.gep(builder.bitcast(lanes, held.as_pointer()), [values[4]])
                return builder.bitcast(at, ir.VectorType(held, _ROWS).as_pointer())

            def cast(vector: Any, element: Any) -> Any:
                if vector.type.element == element:
                    return vector
                resize = builder.fpext if element == ir.DoubleType() else builder.fptrunc
                return resize(vector, ir.VectorType(element, _ROWS))

            emit = _emit_read if reading else _emit_write
            emit(
                builder, columns, in_matrix, in_tile, lambda v: cast(v, held if reading else stored)
            )

        return types.void(matrix, types.intp, types.intp, tile, types.intp), generate

    return move


def _emit_read(builder: Any, columns: int, in_matrix: Any, in_tile: Any, cast: Any) -> None:
    if columns == 4:
        quads = [builder.load(in_matrix(row, 4), align=1) for row in range(_ROWS)]
        vectors = _transpose_quads(builder, [_join(builder, quads[at::4]) for at in range(4)])
    else:
        size = _ROWS * columns
        block = builder.load(in_matrix(0, size), align=1)
        vectors = [
            shuffle(builder, block, block, range(at, size, columns)) for at in range(columns)
        ]
    for column, vector in enumerate(vectors):
        builder.store(cast(vector), in_tile(column))


def _emit_write(builder: Any, columns: int, in_matrix: Any, in_tile: Any, cast: Any) -> None:
    vectors = [cast(builder.load(in_tile(column))) for column in range(columns)]
    if columns == 4:
        vectors = _transpose_quads(builder, vectors)
        for row in range(_ROWS):
            vector, at = vectors[row % 4], row - row % 4
            quad = shuffle(builder, vector, vector, range(at, at + 4))
            builder.store(quad, in_matrix(row, 4), align=1)
    else:
        joined = _join(builder, vectors)
        order = [column * _ROWS + row for row in range(_ROWS) for column in range(columns)]
        builder.store(shuffle(builder, joined, joined, order), in_matrix(0, len(order)), align=1)


@intrinsic
def _pointer_to(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(matrix)(context, builder, values[0])
        return cgutils.get_item_pointer(context, builder, matrix, array, values[1:])

    return types.CPointer(matrix.dtype)(matrix, types.intp, types.intp), generate


@intrinsic(prefer_literal=True)
def _prefetch(typing: Any, pointer: Any, count: Any) -> Any:
    """A hint to fetch `count` numbers. It is harmless past the end of an array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        first = builder.bitcast(values[0], cgutils.voidptr_t)
        for byte in range(0, count.literal_value * pointer.dtype.bitwidth // 8, _CACHE_LINE):
            builder.call(hint, [builder.gep(first, [flag(byte)]), flag(0), flag(3), flag(1)])

    return types.void(pointer, count), generate


def _number_move(reading: bool) -> Any:
    @intrinsic
    def move(typing: Any, in_matrix: Any, in_tile: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            source, target = (0, 1) if reading else (1, 0)
            dtypes = signature.args[source].dtype, signature.args[target].dtype
            builder.store(
                context.cast(builder, builder.load(values[source]), *dtypes), values[target]
            )

        return types.void(in_matrix, in_tile), generate

    return move


def _transfer(reading: bool) -> Callable[..., None]:
    one, two, three, four = (_block_move(reading, columns) for columns in (1, 2, 3, 4))
    number = _number_move(reading)

    def move_row(matrix: Any, row: Any, rows: Any, column: Any, count: Any, tile: Any) -> None:
        first, step = _pointer_to(matrix, row, column), matrix.strides[1] // matrix.itemsize
        if step == 1:  # spelled out so that LLVM vectorizes it
            for at in range(count):
                number(advance(first, at), advance(tile, at))
        else:
            for at in range(count):
                number(advance(first, at * step), advance(tile, at))

    def move_tile(matrix: Any, row: Any, rows: Any, column: Any, count: Any, tile: Any) -> None:
        row_stride, column_stride = matrix.strides
        adjacent = column_stride == matrix.itemsize
        if reading and rows < width(tile):
            for at in range(count):
                tile[at] = spread(tile, 0.0)
        done = rows - rows % _ROWS
        if row_stride == matrix.itemsize:
            for at in range(count):
                for lane in range(0, done, _ROWS):
                    _prefetch(_pointer_to(matrix, row + lane + 2 * width(tile), column + at), _ROWS)
                    one(matrix, row + lane, column + at, advance(tile, at), lane)
        elif adjacent and count >= 4:
            # Short bursts on many rows defeat the hardware's prefetcher, so fetch the next tile.
            ahead = advance(_pointer_to(matrix, row + width(tile), 0), column * width(tile))
            for lane in range(0, done, _ROWS):
                for start in range(0, count, 4):
                    if row_stride <= _LONGEST_PREFETCHED_ROW:
                        _prefetch(advance(ahead, lane * count + start * _ROWS), _BLOCK)
                    at = smaller(start, count - 4)
                    four(matrix, row + lane, column + at, advance(tile, at), lane)
        elif adjacent and row_stride == count * matrix.itemsize:
            for lane in range(0, done, _ROWS):
                if count == 2:
                    two(matrix, row + lane, column, tile, lane)
                else:
                    three(matrix, row + lane, column, tile, lane)
        elif reading and row_stride == 0 and rows == width(tile):  # the gradient of a sum
            for at in range(count):
                tile[at] = spread(tile, _pointer_to(matrix, row, column + at)[0])
        else:
            done = 0
        for at in range(count if done < rows else 0):
            lanes = numbers(advance(tile, at))
            for lane in range(done, rows):
                number(_pointer_to(matrix, row + lane, column + at), advance(lanes, lane))

    def transfer(matrix: Any, row: Any, rows: Any, column: Any, count: Any, tile: Any) -> None:
        raise NotImplementedError("only compiled code moves tiles")

    @overload(transfer, jit_options=JIT_OPTIONS)
    def _choose(matrix: Any, row: Any, rows: Any, column: Any, count: Any, tile: Any) -> Any:
        return move_tile if isinstance(tile.dtype, Lanes) else move_row

    return transfer


# read(matrix, row, rows, column, count, tile): tile[c] = matrix[row : row + rows, column + c] for
# c below count, and zero in the lanes past `rows`. write(...) is the reverse.
read = _transfer(reading=True)
write = _transfer(reading=False)
