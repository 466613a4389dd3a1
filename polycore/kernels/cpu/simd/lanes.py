"""Values that hold one number for each row of a tile.

The CPU kernels are written once over a `kind` of value. With `Lanes` they vectorize across the
rows of a tile, however short the plan's runs are. With a plain float they take one row at a time,
and LLVM vectorizes along the runs. Everything here accepts both kinds.

The vectors are LLVM's generic ones, so nothing depends on an instruction set.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Value: TypeAlias = Any  # `Lanes` or a float, in compiled code
Intrinsic: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]

_INT32 = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: types.Type, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes({dtype}, {width})")

    def __reduce__(self) -> tuple[type, tuple[types.Type, int]]:
        # Numba hashes this into its cache key, so leave out the type's per-process number.
        return Lanes, (self.dtype, self.width)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: Lanes) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.width))


def width_of(kind: types.Type) -> int:
    return kind.width if isinstance(kind, Lanes) else 1


def element_of(kind: types.Type) -> types.Type:
    return kind.dtype if isinstance(kind, Lanes) else kind


def shuffle(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, picks: Iterable[int]
) -> ir.Value:
    picks = list(picks)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(picks))(picks))


def convert(
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value,
    source: types.Type,
    kind: types.Type,
) -> ir.Value:
    """`value` as `kind`; a number goes to every lane."""
    if source == kind:
        return value
    value = context.cast(builder, value, source, element_of(kind))
    if not isinstance(kind, Lanes):
        return value
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT32(0))
    return shuffle(builder, single, single, [0] * kind.width)


def _lowering(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        kind, pairs = signature.return_type, zip(values, signature.args, strict=True)
        return emit(builder, *(convert(context, builder, *pair, kind) for pair in pairs))

    return generate


def _elementwise(emit: Callable[..., ir.Value]) -> Callable[..., Value]:
    """An operation on two values, one of which may be a plain number."""

    @intrinsic
    def operation(typing: object, first: types.Type, second: types.Type) -> Intrinsic:
        kind = second if isinstance(second, Lanes) else first
        return kind(first, second), _lowering(emit)

    return operation


def _emit_times_unless_zero(builder: ir.IRBuilder, weight: ir.Value, value: ir.Value) -> ir.Value:
    is_zero = builder.fcmp_ordered("==", weight, weight.type(None))
    return builder.select(is_zero, weight, builder.fmul(weight, value))


def _emit_times_unless_either_is_zero(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value
) -> ir.Value:
    is_zero = builder.fcmp_ordered("==", second, second.type(None))
    return builder.select(is_zero, second, _emit_times_unless_zero(builder, first, second))


def _emit_lesser(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", second, first), second, first)


def _emit_infinite_at_zero(builder: ir.IRBuilder, flag: ir.Value, value: ir.Value) -> ir.Value:
    is_zero = builder.fcmp_ordered("==", flag, flag.type(None))
    return builder.select(is_zero, value.type(float("inf")), value)


def _emit_larger_size(builder: ir.IRBuilder, size: ir.Value, value: ir.Value) -> ir.Value:
    for candidate in (value, builder.fneg(value)):
        size = builder.select(builder.fcmp_ordered(">", candidate, size), candidate, size)
    return size


def _emit_exceeds(builder: ir.IRBuilder, value: ir.Value, size: ir.Value) -> ir.Value:
    above, below = (builder.fcmp_ordered(">", each, size) for each in (value, builder.fneg(value)))
    return builder.uitofp(builder.or_(above, below), value.type)


# weight * value, where a zero weight also silences NaN and infinity.
times_unless_zero = _elementwise(_emit_times_unless_zero)
times_unless_either_is_zero = _elementwise(_emit_times_unless_either_is_zero)
# max(size, abs(value))
larger_size = _elementwise(_emit_larger_size)
lesser = _elementwise(_emit_lesser)
# value, or infinity where flag is 0
infinite_at_zero = _elementwise(_emit_infinite_at_zero)
# 1 where abs(value) > size, and 0 elsewhere and for NaN.
exceeds = _elementwise(_emit_exceeds)
# The only relaxed arithmetic: `plus(total, times(a, b))` may fuse, and sum in any fixed order.
times = _elementwise(lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
plus = _elementwise(lambda builder, a, b: builder.fadd(a, b, flags=["contract", "reassoc"]))


@intrinsic
def fused(typing: object, a: types.Type, b: types.Type, c: types.Type) -> Intrinsic:
    """a * b + c with a single rounding, where `a` is `Lanes`."""

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        kind = ir.FunctionType(values[0].type, [values[0].type] * 3)
        name = f"llvm.fma.v{a.width}f{a.dtype.bitwidth}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    return a(a, b, c), _lowering(emit)


def _register_operator(symbol: Callable[..., object], instruction: str) -> None:
    @type_callable(symbol)
    def _typing(context: BaseContext) -> Callable[..., types.Type | None]:
        return lambda first, second: first if isinstance(first, Lanes) else None

    generate = _lowering(lambda builder, a, b: getattr(builder, instruction)(a, b))
    lower_builtin(symbol, Lanes, Lanes)(generate)
    lower_builtin(symbol, Lanes, types.Float)(generate)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


def _across_lanes(emit: Callable[..., ir.Value]) -> Callable[..., Value]:
    """An operation that reduces a value to one number, by combining its halves again and again."""

    @intrinsic
    def operation(typing: object, value: types.Type) -> Intrinsic:
        def generate(_: object, builder: ir.IRBuilder, __: object, values: list[ir.Value]) -> Value:
            total, size = values[0], width_of(value)
            while size := size // 2:
                halves = (shuffle(builder, total, total, range(at, at + size)) for at in (0, size))
                total = emit(builder, *halves)
            return builder.extract_element(total, _INT32(0)) if isinstance(value, Lanes) else total

        return element_of(value)(value), generate

    return operation


lane_sum = _across_lanes(ir.IRBuilder.fadd)
largest_size = _across_lanes(_emit_larger_size)  # of a value with no negative lane
