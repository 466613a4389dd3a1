"""A float64 domain in a form that survives frameworks and devices that have only float32."""

import numpy as np

_FLOAT32_BITS = 24


def in_pieces(values: np.ndarray) -> np.ndarray:
    """Three float64 arrays, stacked, whose sum is exactly `values`.

    Each holds the next 24 bits, so a cast to float32 loses nothing within that type's range.
    """
    pieces = []
    for _ in range(3):
        fraction, exponent = np.frexp(values)
        bits = np.trunc(np.ldexp(fraction, _FLOAT32_BITS))
        pieces.append(np.ldexp(bits, exponent - _FLOAT32_BITS))
        values = values - pieces[-1]
    return np.stack(pieces)


def joined(pieces: np.ndarray) -> np.ndarray:
    """The float64 values that `in_pieces` was given."""
    return pieces.sum(axis=0, dtype=np.float64)
