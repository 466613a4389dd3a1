"""Half-precision numbers, held as their 16 bits.

Numba's own half types link a C++ header through NVRTC, which takes seconds. Both encoders round
to the nearest, ties to even.
"""

from typing import Any

import numpy as np

from polycore.kernels.cuda.toolkit import device_function

u32, f32 = np.uint32, np.float32


@device_function
def _unchanged(number: Any) -> Any:
    return number


@device_function
def _decode_bfloat16(bits: Any) -> Any:
    return u32(u32(bits) << 16).view(f32)


@device_function
def _encode_bfloat16(number: Any) -> Any:
    bits = f32(number).view(u32)
    if number != number:
        bits = u32(0x7FC00000)
    return np.uint16(u32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@device_function
def _decode_float16(bits: Any) -> Any:
    shifted = u32(u32(bits & 0x7FFF) << 13)
    if bits & 0x7C00 == 0x7C00:
        size = u32(shifted | 0x7F800000).view(f32)
    else:
        size = shifted.view(f32) * f32(2.0**112)  # moves the exponent, of subnormals too
    return -size if bits & 0x8000 else size


@device_function
def _encode_float16(number: Any) -> Any:
    bits = f32(number).view(u32)
    size = u32(bits & 0x7FFFFFFF)
    if size >= 0x47800000:  # 65536
        half = u32(0x7E00 if size > 0x7F800000 else 0x7C00)
    elif size < 0x38800000:  # subnormal: adding 0.5 rounds it to steps of 2**-24
        half = u32(f32(size.view(f32) + f32(0.5)).view(u32) - 0x3F000000)
    else:
        half = u32(u32(size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13)
    return np.uint16(half | bits >> 16 & 0x8000)


def codec(stored: str) -> tuple[str, Any, Any]:
    """The type that a kernel sees an array of `stored` as, and how to read and write it."""
    return {
        "bfloat16": ("uint16", _decode_bfloat16, _encode_bfloat16),
        "float16": ("uint16", _decode_float16, _encode_float16),
    }.get(stored, (stored, _unchanged, _unchanged))
