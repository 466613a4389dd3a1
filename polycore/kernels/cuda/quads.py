"""A *quad* is one value for each of four rows, as a tuple.

It is 16 adjacent bytes of float32 in shared memory, so one load fetches it and one table entry
serves four rows.
"""

import numpy as np

from polycore.kernels.cuda.arguments import Pointer
from polycore.kernels.cuda.toolkit import device_function

Quad = tuple[float, float, float, float]
u64 = np.uint64


@device_function
def _places(index: int) -> tuple[np.uint64, ...]:
    """The indices of a quad. They are unsigned, or Numba would test each for being negative."""
    at = u64(index) * u64(4)
    return at, at + u64(1), at + u64(2), at + u64(3)


@device_function
def get(memory: Pointer, index: int) -> Quad:
    a, b, c, d = _places(index)
    return memory[a], memory[b], memory[c], memory[d]


@device_function
def put(memory: Pointer, index: int, quad: Quad) -> None:
    a, b, c, d = _places(index)
    memory[a], memory[b], memory[c], memory[d] = quad


@device_function
def same(number: float) -> Quad:
    return number, number, number, number


@device_function
def add(a: Quad, b: Quad) -> Quad:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@device_function
def multiply(a: Quad, b: Quad) -> Quad:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]


@device_function
def scale(a: Quad, factor: float) -> Quad:
    return a[0] * factor, a[1] * factor, a[2] * factor, a[3] * factor


@device_function
def shift(a: Quad, offset: float) -> Quad:
    return a[0] - offset, a[1] - offset, a[2] - offset, a[3] - offset


@device_function
def times_unless_zero(a: Quad, b: Quad) -> Quad:
    """The product, which is zero wherever `a` is, even if `b` is NaN or infinite."""
    return (
        a[0] * b[0] if a[0] != 0 else a[0],
        a[1] * b[1] if a[1] != 0 else a[1],
        a[2] * b[2] if a[2] != 0 else a[2],
        a[3] * b[3] if a[3] != 0 else a[3],
    )


@device_function
def times_unless_either_is_zero(a: Quad, b: Quad) -> Quad:
    product = times_unless_zero(a, b)
    return (
        product[0] if b[0] != 0 else b[0],
        product[1] if b[1] != 0 else b[1],
        product[2] if b[2] != 0 else b[2],
        product[3] if b[3] != 0 else b[3],
    )
