"""Converting between the type that an array stores and the type that a kernel computes in.

Numba has no half types on the CPU, so they travel as their bits: float16 as uint16, and bfloat16
as int16. The conversions are integer arithmetic, which every processor has. They take LLVM numbers
or vectors alike.
"""

from llvmlite import ir
from numba import types

STORED_TYPES = {
    "float16": types.uint16,
    "bfloat16": types.int16,
    "int16": types.int16,  # how a bfloat16 tensor reaches NumPy
    "float32": types.float32,
    "float64": types.float64,
}

_SIZE, _INFINITY = 0x7FFF_FFFF, 0x7F80_0000  # of float32
_HALF_SIGN, _HALF_INFINITY, _HALF_NAN, _HALF_NORMAL = 0x8000, 0x7C00, 0x7E00, 0x0400
_BFLOAT_NAN = 0x7FC0
_DROPPED_BITS, _EXPONENT_GAP = 13, (127 - 15) << 23  # from float32 to float16


def _like(value: ir.Value, element: ir.Type) -> ir.Type:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def resize(builder: ir.IRBuilder, value: ir.Value, dtype: types.Type) -> ir.Value:
    """A float of either width as `dtype`."""
    kind = _like(value, ir.DoubleType() if dtype.bitwidth == 64 else ir.FloatType())
    if kind == value.type:
        return value
    return (builder.fpext if dtype.bitwidth == 64 else builder.fptrunc)(value, kind)


def decode(builder: ir.IRBuilder, value: ir.Value, stored: types.Type) -> ir.Value:
    """What was loaded from an array, as a float."""
    if isinstance(stored, types.Float):
        return value
    word, single = _like(value, ir.IntType(32)), _like(value, ir.FloatType())
    bits = builder.zext(value, word)
    if stored.signed:
        return builder.bitcast(builder.shl(bits, word(16)), single)
    size = builder.and_(bits, word(_HALF_SIGN - 1))
    shifted = builder.shl(size, word(_DROPPED_BITS))
    tiny = builder.fmul(builder.sitofp(size, single), single(2.0**-24))
    finite = builder.select(
        builder.icmp_signed("<", size, word(_HALF_NORMAL)),
        builder.bitcast(tiny, word),
        builder.add(shifted, word(_EXPONENT_GAP)),
    )
    is_finite = builder.icmp_signed("<", size, word(_HALF_INFINITY))
    unsigned = builder.select(is_finite, finite, builder.or_(shifted, word(_INFINITY)))
    sign = builder.shl(builder.xor(bits, size), word(16))
    return builder.bitcast(builder.or_(unsigned, sign), single)


def encode(builder: ir.IRBuilder, value: ir.Value, stored: types.Type) -> ir.Value:
    """The reverse, from float32 for a half. It rounds to nearest, and ties to even."""
    if isinstance(stored, types.Float):
        return value
    word = _like(value, ir.IntType(32))
    bits = builder.bitcast(value, word)
    if stored.signed:
        half, nan = _round_off(builder, bits, 16), _BFLOAT_NAN
    else:
        size = builder.and_(bits, word(_SIZE))
        normal = _round_off(builder, builder.sub(size, word(_EXPONENT_GAP)), _DROPPED_BITS)
        overflows = builder.icmp_signed(">", normal, word(_HALF_INFINITY))
        # Beside 0.5, float32's last bit is float16's smallest number, so the adder rounds for us.
        tiny = builder.fadd(builder.bitcast(size, value.type), value.type(0.5))
        half = builder.select(
            builder.icmp_signed("<", size, word(_EXPONENT_GAP + (1 << 23))),
            builder.bitcast(tiny, word),
            builder.select(overflows, word(_HALF_INFINITY), normal),
        )
        sign = builder.and_(builder.lshr(bits, word(16)), word(_HALF_SIGN))
        half, nan = builder.or_(half, sign), _HALF_NAN
    half = builder.select(builder.fcmp_unordered("uno", value, value), word(nan), half)
    return builder.trunc(half, _like(value, ir.IntType(16)))


def to_stored(builder: ir.IRBuilder, value: ir.Value, stored: types.Type) -> ir.Value:
    """A float of either width as an array stores it."""
    moved = stored if isinstance(stored, types.Float) else types.float32
    return encode(builder, resize(builder, value, moved), stored)


def _round_off(builder: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    word = bits.type
    is_odd = builder.and_(builder.lshr(bits, word(count)), word(1))
    raised = builder.add(builder.add(bits, word((1 << count - 1) - 1)), is_odd)
    return builder.lshr(raised, word(count))
