"""The function that runs a program over rows, a tile at a time, as LLVM's IR.

Its arguments are the table, the number of outputs, the first row and the end of the rows; then for
each of `MOST_ARRAYS` inputs its address and its two strides in bytes; then the address of each of
`MOST_ARRAYS` results, which are contiguous and shaped (rows, outputs, entries).

A whole tile of contiguous rows is transposed in registers. Anything else goes through a buffer a
number or a row at a time, so one build serves every layout and every number of rows.
"""

from llvmlite import ir
from numba.core import cgutils

from polycore.kernels.cpu.horner.instructions import INDEX, emit
from polycore.kernels.cpu.horner.scheme import Program
from polycore.kernels.cpu.simd.lanes import shuffle

NAME, MOST_ARRAYS = "rows", 3
FUNCTION_TYPE = ir.FunctionType(ir.VoidType(), [INDEX] * (4 + 4 * MOST_ARRAYS))
# A tile's stores come in one burst, which the processor does not foresee. Fetching their lines this
# far ahead takes a third off the time of Hessians that outgrow the caches.
_BYTES_AHEAD = 8192


def write_loop(
    program: Program, stored: ir.Type, computed: ir.Type, width: int, vectors: int
) -> ir.Module:
    """A tile has so many `vectors`, each with `width` rows. The arrays hold `stored` numbers."""
    module = ir.Module()
    function = ir.Function(module, FUNCTION_TYPE, NAME)
    builder = ir.IRBuilder(function.append_basic_block())
    table, outputs, start, stop, *arrays = function.args
    table = builder.inttoptr(table, computed.as_pointer())
    tile = _Tile(builder, stored, width, vectors)
    inputs = [tile.buffer(columns, is_zeroed=True) for columns in program.widths]
    staging = [tile.buffer(len(result)) for result in program.results]
    kind, stored_kind = (ir.VectorType(real, tile.rows) for real in (computed, stored))

    def read(at: int, column: int) -> ir.Value:
        value = tile.load(inputs[at], column * tile.rows, stored_kind)
        return value if stored == computed else builder.fpext(value, kind)

    with cgutils.for_range_slice(builder, start, stop, INDEX(tile.rows)) as (row, _):
        left = builder.sub(stop, row)
        is_whole = builder.icmp_signed(">=", left, INDEX(tile.rows))
        tile.move_to(row, builder.select(is_whole, INDEX(tile.rows), left), is_whole)
        for at, columns in enumerate(program.widths):
            address, row_stride, column_stride = arrays[3 * at : 3 * at + 3]
            tile.read(address, row_stride, column_stride, columns, inputs[at])
        with cgutils.for_range(builder, outputs) as output:
            results = emit(builder, program, kind, table, output.index, read)
            if stored != computed:
                results = [[builder.fptrunc(v, stored_kind) for v in each] for each in results]
            tile.write(results, arrays[3 * MOST_ARRAYS :], staging, output.index, outputs)
    builder.ret_void()
    return module


class _Tile:
    """Moves the rows of a tile between arrays and vectors."""

    def __init__(self, builder: ir.IRBuilder, real: ir.Type, width: int, vectors: int) -> None:
        self.builder, self.real, self.width, self.rows = builder, real, width, width * vectors
        self.vector = ir.VectorType(real, width)
        self.itemsize = 8 if real == ir.DoubleType() else 4

    def move_to(self, row: ir.Value, count: ir.Value, is_whole: ir.Value) -> None:
        self.row, self.count, self.is_whole = row, count, is_whole

    def buffer(self, columns: int, is_zeroed: bool = False) -> ir.Value:
        """Lanes without a row are computed too, and leftovers in them could be slow subnormals."""
        pointer = self.builder.alloca(self.real, columns * self.rows)
        pointer.align = 64
        if is_zeroed:
            cgutils.memset(self.builder, pointer, INDEX(columns * self.rows * self.itemsize), 0)
        return pointer

    def _at(self, pointer: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(pointer, [INDEX(offset)]), kind.as_pointer())

    def load(self, pointer: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        return self.builder.load(self._at(pointer, offset, kind), align=self.itemsize)

    def store(self, value: ir.Value, pointer: ir.Value, offset: int) -> None:
        self.builder.store(value, self._at(pointer, offset, value.type), align=self.itemsize)

    def _prefetch(self, pointer: ir.Value, offset: int) -> None:
        """Asks for a cache line that will be written. Any address is allowed."""
        flag, builder = ir.IntType(32), self.builder
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_writing, into_every_cache, as_data = flag(1), flag(3), flag(1)
        line = builder.gep(pointer, [INDEX(offset)])
        builder.call(prefetch, [line, for_writing, into_every_cache, as_data])

    def _address(self, base: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
        return self.builder.add(base, self.builder.mul(index, stride))

    def _pointer(self, address: ir.Value) -> ir.Value:
        return self.builder.inttoptr(address, self.real.as_pointer())

    def _equals(self, value: ir.Value, number: int) -> ir.Value:
        return self.builder.icmp_signed("==", value, INDEX(number))

    def read(
        self,
        address: ir.Value,
        row_stride: ir.Value,
        column_stride: ir.Value,
        columns: int,
        buffer: ir.Value,
    ) -> None:
        """Fills the buffer with one column after another."""
        builder, width = self.builder, self.width
        address = self._address(address, self.row, row_stride)
        is_packed = builder.and_(self.is_whole, self._equals(row_stride, columns * self.itemsize))
        if columns > 1:
            is_packed = builder.and_(is_packed, self._equals(column_stride, self.itemsize))
        with builder.if_else(is_packed, likely=True) as (packed, otherwise):
            with packed:
                source = self._pointer(address)
                for first in range(0, self.rows, width):
                    offsets = range(first * columns, (first + width) * columns, width)
                    loaded = [self.load(source, offset, self.vector) for offset in offsets]
                    for column, vector in enumerate(self._to_columns(loaded)):
                        self.store(vector, buffer, column * self.rows + first)
            with otherwise, cgutils.for_range(builder, INDEX(columns)) as column:
                top = self._address(address, column.index, column_stride)
                target = builder.gep(buffer, [builder.mul(column.index, INDEX(self.rows))])
                is_run = builder.and_(self.is_whole, self._equals(row_stride, self.itemsize))
                with builder.if_else(is_run) as (run, scattered):
                    with run:
                        whole = ir.VectorType(self.real, self.rows)
                        self.store(self.load(self._pointer(top), 0, whole), target, 0)
                    with scattered, cgutils.for_range(builder, self.count) as lane:
                        source = self._pointer(self._address(top, lane.index, row_stride))
                        number = builder.load(source, align=1)
                        builder.store(number, builder.gep(target, [lane.index]))

    def write(
        self,
        results: list[list[ir.Value]],
        addresses: list[ir.Value],
        buffers: list[ir.Value],
        output: ir.Value,
        outputs: ir.Value,
    ) -> None:
        """Writes one output's entries into the rows of the results."""
        builder, width = self.builder, self.width
        is_packed = builder.and_(self.is_whole, self._equals(outputs, 1))
        place, copies = self._address(output, self.row, outputs), []
        # All are stored before any branch, or LLVM would move each result's arithmetic down to its
        # own stores, and so keep all that the results share on the stack.
        for values, address, buffer in zip(results, addresses, buffers, strict=False):
            size = INDEX(len(values) * self.itemsize)
            address = self._address(address, place, size)
            target = builder.select(is_packed, self._pointer(address), buffer)
            for first in range(0, self.rows, width):
                parts = [shuffle(builder, v, v, range(first, first + width)) for v in values]
                for at, vector in enumerate(self._to_rows(parts)):
                    self.store(vector, target, offset := first * len(values) + at * width)
                    if len(values) > 1:
                        self._prefetch(target, offset + _BYTES_AHEAD // self.itemsize)
            copies.append((address, size, builder.ptrtoint(buffer, INDEX)))

        def copy_row(lane: ir.Value) -> None:
            for address, size, buffer in copies:
                row = self._address(address, builder.mul(lane, outputs), size)
                source = self._address(buffer, lane, size)
                cgutils.raw_memcpy(builder, self._pointer(row), self._pointer(source), size, 1)

        with builder.if_then(builder.not_(is_packed)):
            first_left = INDEX(0)
            if sum(map(len, results)) == 1:  # then a loop's own steps take longer than its copies
                with builder.if_then(self.is_whole):
                    for at in range(self.rows):
                        copy_row(INDEX(at))
                first_left = builder.select(self.is_whole, self.count, first_left)
            with cgutils.for_range(builder, self.count, first_left) as lane:
                copy_row(lane.index)

    def _to_columns(self, vectors: list[ir.Value]) -> list[ir.Value]:
        """Transposes `width` rows of any length, by log2(width) perfect shuffles.

        A perfect shuffle interleaves the two halves of a sequence. Of N numbers, it moves number i
        to 2 i modulo N - 1, and the transposition moves it to `width` i modulo N - 1.
        """
        count, half = len(vectors), self.width // 2
        for _ in range(half.bit_length() if count > 1 else 0):
            shuffled = []
            for low, high in zip(range(count), range(count, 2 * count), strict=True):
                starts = low % 2 * half, high % 2 * half + self.width
                picks = [start + lane for lane in range(half) for start in starts]
                shuffled.append(shuffle(self.builder, vectors[low // 2], vectors[high // 2], picks))
            vectors = shuffled
        return vectors

    def _to_rows(self, vectors: list[ir.Value]) -> list[ir.Value]:
        """The inverse of `_to_columns`: each step puts the even places before the odd ones."""
        count, width = len(vectors), self.width
        for _ in range((width // 2).bit_length() if count > 1 else 0):
            shuffled = []
            for half in range(0, 2 * count, 2):
                (odd, low), (next_odd, high) = divmod(half, count), divmod(half + 1, count)
                picks = [*range(odd, width, 2), *range(width + next_odd, 2 * width, 2)]
                shuffled.append(shuffle(self.builder, vectors[low], vectors[high], picks))
            vectors = shuffled
        return vectors
