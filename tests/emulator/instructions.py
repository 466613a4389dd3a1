"""PTX's arithmetic as C expressions, after NVIDIA's "Parallel Thread Execution ISA".

In a formula, a to d are the operands. T is the instruction's type, U is that type unsigned, W is
twice as wide, and N is its number of bits.
"""

_ORDERED = {
    "eq": "a == b",
    "ne": "(a < b || a > b)",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
}
COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": f"({formula} || a != a || b != b)" for name, formula in _ORDERED.items()},
    "lo": "a < b",
    "ls": "a <= b",
    "hi": "a > b",
    "hs": "a >= b",
    "nan": "(a != a || b != b)",
    "num": "(a == a && b == b)",
}

ON_INTEGERS = {
    "mov": "a",
    "selp": "c ? a : b",
    "add": "(U)a + b",
    "sub": "(U)a - b",
    "mul.lo": "(u64)a * b",
    "mul.hi": "(W)a * b >> N",
    "mul.wide": "(W)a * b",
    "mad.lo": "(u64)a * b + c",
    "mad.wide": "(W)a * b + c",
    # A card does not trap on a division by zero, and the compiler may divide before it tests.
    "div": "b ? a / b : -1",
    "rem": "b ? a % b : -1",
    "neg": "-(U)a",
    "abs": "a < 0 ? -a : a",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "not": "~a",
    "shl": "b < N ? (U)a << b : 0",
    "shr": "(W)a >> (b < N ? b : N)",
    "shf.l.wrap": "((W)b << N | a) << c % N >> N",
    "shf.r.wrap": "((W)b << N | a) >> c % N",
    # These extract and insert a field of bits.
    "bfe": "c ? (T)((U)(a >> b) << (N - c)) >> (N - c) : 0",
    "bfi": "(b & ~((((W)1 << d) - 1) << c)) | (a & (((W)1 << d) - 1)) << c",
    # Each nibble of c picks a byte of a or b, or with its top bit set, the sign of that byte.
    "prmt": """({
        u32 picked = 0;
        for (int k = 0; k < 4; k++) {
            s8 byte = ((W)b << N | a) >> 8 * (c >> 4 * k & 7);
            picked |= (u32)(u8)(c >> 4 * k & 8 ? byte >> 7 : byte) << 8 * k;
        }
        picked;
    })""",
}

ON_FLOATS = {
    "mov": "a",
    "selp": "c ? a : b",
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "rcp": "1 / a",
    "neg": "-a",
    "fma": "N == 32 ? __builtin_fmaf(a, b, c) : __builtin_fma(a, b, c)",
    "abs": "__builtin_fabs(a)",
    "min": "__builtin_fmin(a, b)",
    "max": "__builtin_fmax(a, b)",
}

ON_PREDICATES = {"mov": "!!a", "and": "a && b", "or": "a || b", "xor": "!a != !b", "not": "!a"}

# The operands whose type is not the instruction's.
OTHER_TYPES = {
    "selp": {"c": "u8"},
    "mad.wide": {"c": "W"},
    "shl": {"b": "u32"},
    "shr": {"b": "u32"},
    "bfe": {"b": "u32", "c": "u32"},
    "bfi": {"c": "u32", "d": "u32"},
}
