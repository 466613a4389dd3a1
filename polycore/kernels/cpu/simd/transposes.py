"""Moving a block of a row-major array to or from the lanes of a tile, transposed in registers.

A block has as many rows as a 32-byte vector has numbers; halves count as float32. Larger ones
are no faster with AVX-512, and overflow the registers without it.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from polycore.kernels.cpu.simd import storage
from polycore.kernels.cpu.simd.lanes import Intrinsic, element_of, shuffle, width_of


def side_of(stored: types.Type) -> int:
    """The rows of a block."""
    return 4 if stored.bitwidth == 64 else 8


def _transpose(builder: ir.IRBuilder, vectors: list[ir.Value], unit: int = 1) -> list[ir.Value]:
    """Transposes n vectors with each of their groups of n units, a unit being so many lanes."""
    count, lanes = len(vectors), vectors[0].type.count
    evens, odds = (
        [
            source + group + at * unit + lane
            for group in range(0, lanes, count * unit)
            for source in (0, lanes)
            for at in range(parity, count, 2)
            for lane in range(unit)
        ]
        for parity in (0, 1)
    )
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [shuffle(builder, *pair, picks) for picks in (evens, odds) for pair in pairs]
    return vectors


def _transpose_square(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Within each 16 bytes, and then among them, so that a shuffle is one cheap instruction."""
    unit = len(vectors) // 2
    halves = _transpose(builder, vectors[:unit]), _transpose(builder, vectors[unit:])
    across = [_transpose(builder, list(pair), unit) for pair in zip(*halves, strict=True)]
    return [vector for each in zip(*across, strict=True) for vector in each]


def _join(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """One vector of up to four."""
    if len(vectors) == 1:
        return vectors[0]
    if len(vectors) > 2:  # a shuffle takes two vectors of one length, so three are padded
        vectors = [_join(builder, vectors[:2]), _join(builder, [vectors[2], vectors[-1]])]
    first, second = vectors
    return shuffle(builder, first, second, range(2 * first.type.count))


def _fence(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Keeps LLVM from redoing a wide shuffle once for each of the pieces that are stored."""
    kind = vector.type
    name = f"llvm.arithmetic.fence.v{kind.count}{kind.element.intrinsic_name}"
    fence = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind]), name)
    return builder.call(fence, [vector])


class _Block:
    """The code for one block in the array. Its columns come and go as float vectors."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        corner: ir.Value,
        row_step: ir.Value,
        stored: types.Type,
        columns: int,
    ) -> None:
        self.builder, self.corner, self.row_step = builder, corner, row_step
        self.stored, self.rows, self.columns = stored, side_of(stored), columns

    def _at(self, row: int, count: int) -> ir.Value:
        first = self.builder.gep(
            self.corner, [self.builder.mul(self.row_step, self.row_step.type(row))]
        )
        return self.builder.bitcast(first, ir.VectorType(first.type.pointee, count).as_pointer())

    def _load(self, row: int, count: int) -> ir.Value:
        return self.builder.load(self._at(row, count), align=1)

    def read(self) -> list[ir.Value]:
        builder, rows, columns = self.builder, self.rows, self.columns

        def decoded(pieces: list[ir.Value]) -> ir.Value:
            return storage.decode(builder, _join(builder, pieces), self.stored)

        if columns == rows:
            return _transpose_square(
                builder, [decoded([self._load(at, rows)]) for at in range(rows)]
            )
        if columns == 4:
            quads = [self._load(row, 4) for row in range(rows)]
            return _transpose(builder, [decoded(quads[at::4]) for at in range(4)])
        size = rows * columns
        block = decoded([self._load(0, size)])
        return [shuffle(builder, block, block, range(at, size, columns)) for at in range(columns)]

    def write(self, vectors: list[ir.Value]) -> None:
        builder, rows, columns = self.builder, self.rows, self.columns
        if columns == rows:
            vectors = _transpose_square(builder, vectors)
        elif columns == 4:
            vectors = [_fence(builder, vector) for vector in _transpose(builder, vectors)]
        else:
            joined = _join(builder, vectors)
            order = [column * rows + row for row in range(rows) for column in range(columns)]
            vectors = [shuffle(builder, joined, joined, order)]
        pieces = [storage.encode(builder, vector, self.stored) for vector in vectors]
        if columns == 4:
            pieces = [
                shuffle(builder, piece, piece, range(at, at + 4))
                for at in range(0, rows, 4)
                for piece in pieces
            ]
        for row, piece in enumerate(pieces):
            builder.store(piece, self._at(row, piece.type.count), align=1)


def block_move(reading: bool, columns: int) -> Callable[..., None]:
    """`move(corner, row_step, tile, lane)`, for a square block or one of up to four columns.

    From four up, the columns must be adjacent in memory. With fewer, the block must be contiguous.
    """

    @intrinsic
    def move(
        typing: object, corner: types.Type, row_step: types.Type, tile: types.Type, lane: types.Type
    ) -> Intrinsic:
        stored, held = corner.dtype, tile.dtype.dtype
        moved = stored if isinstance(stored, types.Float) else types.float32

        def generate(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: list[ir.Value],
        ) -> None:
            block = _Block(builder, values[0], values[1], stored, columns)
            number = context.get_value_type(held)
            first = builder.gep(builder.bitcast(values[2], number.as_pointer()), [values[3]])
            places = [
                builder.bitcast(
                    builder.gep(first, [values[3].type(column * tile.dtype.width)]),
                    ir.VectorType(number, block.rows).as_pointer(),
                )
                for column in range(columns)
            ]
            if reading:
                for vector, place in zip(block.read(), places, strict=True):
                    builder.store(storage.resize(builder, vector, held), place, align=1)
            else:
                vectors = [builder.load(place, align=1) for place in places]
                block.write([storage.resize(builder, vector, moved) for vector in vectors])

        return types.void(corner, types.intp, tile, types.intp), generate

    return move


def value_move(reading: bool) -> Callable[..., None]:
    """`move(in_array, in_tile)`, for one number, or for lanes that are adjacent in the array."""

    @intrinsic
    def move(typing: object, in_array: types.Type, in_tile: types.Type) -> Intrinsic:
        stored, lanes = in_array.dtype, width_of(in_tile.dtype)

        def generate(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: list[ir.Value],
        ) -> None:
            place, value = values
            if lanes > 1:
                vector = ir.VectorType(place.type.pointee, lanes)
                place = builder.bitcast(place, vector.as_pointer())
            if reading:
                loaded = storage.decode(builder, builder.load(place, align=1), stored)
                builder.store(storage.resize(builder, loaded, element_of(in_tile.dtype)), value)
            else:
                held = builder.load(value)
                builder.store(storage.to_stored(builder, held, stored), place, align=1)

        return types.void(in_array, in_tile), generate

    return move
