"""Pointers into scratch memory, operands and tables, and what a kernel can ask of them.

A pointer carries the kind of its values, so the sizes that follow from it are constants.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from polycore.kernels.cpu.simd.lanes import Intrinsic, Lanes, convert, element_of, width_of

Pointer: TypeAlias = Any  # Numba's CPointer, which exists only in compiled code

ALIGNMENT = 512  # bytes; at least the size of the widest value
_PANEL_BYTES = 8192  # leaves most of the first-level cache to the slots
PANEL_SLACK = 7  # further columns that the last panel takes, since a narrow one is slow to move


@intrinsic
def values_in(
    typing: object, kind: types.Type, scratch: types.Type, worker: types.Type
) -> Intrinsic:
    """A pointer to values of `kind`, at the first aligned byte of `scratch[worker]`."""
    pointer = types.CPointer(kind.instance_type)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        array = context.make_array(scratch)(context, builder, values[1])
        integer = values[2].type
        offset = builder.mul(values[2], builder.extract_value(array.strides, 0))
        address = builder.add(builder.ptrtoint(array.data, integer), offset)
        aligned = builder.and_(builder.add(address, integer(ALIGNMENT - 1)), integer(-ALIGNMENT))
        return builder.inttoptr(aligned, context.get_value_type(pointer))

    return pointer(kind, scratch, types.intp), generate


@intrinsic
def pointer_to(
    typing: object, matrix: types.Type, row: types.Type, column: types.Type
) -> Intrinsic:
    """The place of `matrix[row, column]`, without Numba's test for negative indices."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        array = context.make_array(matrix)(context, builder, values[0])
        return cgutils.get_item_pointer(context, builder, matrix, array, values[1:])

    return types.CPointer(matrix.dtype)(matrix, types.intp, types.intp), generate


@intrinsic
def records_in(typing: object, kind: types.Type, table: types.Type) -> Intrinsic:
    """A pointer to the rows of a contiguous table, as named tuples of the class `kind`."""
    record = kind.instance_class
    pointer = types.CPointer(types.NamedUniTuple(table.dtype, len(record._fields), record))

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        array = context.make_array(table)(context, builder, values[1])
        return builder.bitcast(array.data, context.get_value_type(pointer))

    return pointer(kind, table), generate


@intrinsic
def items_in(typing: object, optional: types.Optional) -> Intrinsic:
    """A pointer to the items of a tuple of one type. It must not be followed if that is None."""
    pointer = types.CPointer(optional.type.dtype)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        items = context.make_helper(builder, optional, values[0]).data
        # The copy is on the stack, so it lasts until the calling function returns.
        copy = cgutils.alloca_once_value(builder, items)
        return builder.bitcast(copy, context.get_value_type(pointer))

    return pointer(optional), generate


@intrinsic
def advance(typing: object, pointer: types.Type, count: types.Type) -> Intrinsic:
    """The pointer `count` values further on."""
    return pointer(pointer, types.intp), lambda _, builder, __, v: builder.gep(v[0], [v[1]])


@intrinsic
def numbers(typing: object, pointer: types.Type) -> Intrinsic:
    """A pointer to the same memory as single numbers."""
    plain = types.CPointer(element_of(pointer.dtype))

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        return builder.bitcast(values[0], context.get_value_type(plain))

    return plain(pointer), generate


@intrinsic
def width(typing: object, pointer: types.Type) -> Intrinsic:
    """How many rows one of the values at `pointer` holds."""
    lanes = width_of(pointer.dtype)
    return types.intp(pointer), lambda context, *_: context.get_constant(types.intp, lanes)


def columns_in_panel(rows: int, itemsize: int) -> int:
    """How many values a kernel takes between its scratch memory and an array at a time."""
    return max(_PANEL_BYTES // (rows * itemsize), 16)


@intrinsic
def panel_count(typing: object, pointer: types.Type, remaining: types.Type) -> Intrinsic:
    """How many of the `remaining` columns go in the next panel of the values at `pointer`."""
    columns = columns_in_panel(width_of(pointer.dtype), element_of(pointer.dtype).bitwidth // 8)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        left = values[1]
        is_last = builder.icmp_signed("<=", left, left.type(columns + PANEL_SLACK))
        return builder.select(is_last, left, left.type(columns))

    return types.intp(pointer, types.intp), generate


@intrinsic
def keep_rolled(typing: object, pointer: types.Type) -> Intrinsic:
    """Stops LLVM from unrolling the calling function's loops, if they are over `Lanes`.

    Those loops are short, and several vectors wide already: unrolling them only delays the build.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> None:
        if isinstance(pointer.dtype, Lanes):
            builder.function.attributes.add("optsize")

    return types.void(pointer), generate


@intrinsic
def broadcast(typing: object, pointer: types.Type, number: types.Type) -> Intrinsic:
    """`number` as a value of the kind at `pointer`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        return convert(context, builder, values[1], number, pointer.dtype)

    return pointer.dtype(pointer, number), generate


@intrinsic
def smaller(typing: object, first: types.Type, second: types.Type) -> Intrinsic:
    """`min` of two integers; Numba's own is one more function to compile."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        return builder.select(builder.icmp_signed("<", *values), *values)

    return types.intp(types.intp, types.intp), generate
