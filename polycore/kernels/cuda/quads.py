"""A *quad* is one value for each of four rows, as a tuple.

It is 16 adjacent bytes of float32 in shared memory, so one load fetches it and one table entry
serves four rows.
"""

from typing import Any

import numpy as np

from polycore.kernels.cuda.toolkit import device_function

Quad = Any
u64 = np.uint64


@device_function
def _places(index: int) -> tuple[Any, ...]:
    """Unsigned, or Numba would test each for counting from the end."""
    at = u64(index) * u64(4)
    return at, at + u64(1), at + u64(2), at + u64(3)


@device_function
def get(memory: Any, index: int) -> Quad:
    a, b, c, d = _places(index)
    return memory[a], memory[b], memory[c], memory[d]


@device_function
def put(memory: Any, index: int, quad: Quad) -> None:
    a, b, c, d = _places(index)
    memory[a], memory[b], memory[c], memory[d] = quad


@device_function
def same(number: Any) -> Quad:
    return number, number, number, number


@device_function
def add(a: Quad, b: Quad) -> Quad:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@device_function
def multiply(a: Quad, b: Quad) -> Quad:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]


@device_function
def scale(a: Quad, factor: Any) -> Quad:
    return a[0] * factor, a[1] * factor, a[2] * factor, a[3] * factor


@device_function
def shift(a: Quad, offset: Any) -> Quad:
    return a[0] - offset, a[1] - offset, a[2] - offset, a[3] - offset


@device_function
def weigh(weights: Quad, b: Quad) -> Quad:
    """The product, where a zero weight also silences NaN and infinity."""
    return (
        weights[0] * b[0] if weights[0] != 0 else weights[0],
        weights[1] * b[1] if weights[1] != 0 else weights[1],
        weights[2] * b[2] if weights[2] != 0 else weights[2],
        weights[3] * b[3] if weights[3] != 0 else weights[3],
    )


@device_function
def product_rule(a: Quad, a_tangent: Quad, b: Quad, b_tangent: Quad) -> Quad:
    return add(weigh(a_tangent, b), weigh(b_tangent, a))
