"""The polynomial families, each as a three-term recurrence.

Every family starts with f0 = 1 and f1 = t, then f[e] = growth[e] t f[e-1] - decay[e] f[e-2].
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike


class Family(NamedTuple):
    symbol: str  # P in P2(x); empty where a factor is written x^2
    coefficients: Callable[[np.ndarray], tuple[np.ndarray | float, np.ndarray | float]]


def _legendre(degree: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    growth = (2 * degree - 1) / degree
    # Taking decay from the rounded growth keeps every polynomial exactly ±1 at ±1.
    return growth, growth - 1


FAMILIES = {
    "power": Family("", lambda degree: (1.0, 0.0)),
    "legendre": Family("P", _legendre),
    "chebyshev": Family("T", lambda degree: (2.0, 1.0)),
    "hermite": Family("He", lambda degree: (1.0, degree - 1)),
}


def check_family(family: object) -> None:
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(map(repr, FAMILIES))}, got {family!r}")


def recurrence(family: str, highest: int, dtype: DTypeLike) -> np.ndarray:
    """Rows of (growth, decay), indexed by degree; rows 0 and 1 are unused."""
    table = np.zeros((highest + 1, 2), dtype)
    degrees = np.arange(2, highest + 1).astype(dtype)
    table[2:, 0], table[2:, 1] = FAMILIES[family].coefficients(degrees)
    return table
