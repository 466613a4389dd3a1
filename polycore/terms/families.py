"""The polynomial families, each as a three-term recurrence.

Every family starts with f[0] = 1 and f[1] = slope (t - root), where t is the mapped input. Mapping
an input goes straight to f[1], so the recurrence is written in f[1] and never needs t:

    f[e] = (growth[e] f[1] + shift[e]) f[e-1] - decay[e] f[e-2]

The coefficients follow from the NIST Digital Library of Mathematical Functions, section 18.9.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

_Column: TypeAlias = np.ndarray | float


@dataclass(frozen=True)
class Jacobi:
    """Jacobi polynomials, as `scipy.special.eval_jacobi` gives them.

    They are orthogonal on [-1, 1] under the weight (1 - t)^alpha (1 + t)^beta. Both parameters
    must be above -1. Equal ones give Gegenbauer's polynomials, up to a factor for each degree.

    >>> polycore.Basis(1, 2, family=polycore.Jacobi(1, 1)).expand([1.0])
    array([2., 3.])
    """

    alpha: float
    beta: float

    def __post_init__(self) -> None:
        _check_parameters(self)


@dataclass(frozen=True)
class Laguerre:
    """Generalized Laguerre polynomials, as `scipy.special.eval_genlaguerre` gives them.

    They are orthogonal on t > 0 under the weight t^alpha exp(-t), where alpha must be above -1.

    >>> polycore.Basis(1, 2, family=polycore.Laguerre()).expand([3.0])
    array([-2. , -0.5])
    """

    alpha: float = 0.0

    def __post_init__(self) -> None:
        _check_parameters(self)


Family: TypeAlias = str | Jacobi | Laguerre


def _check_parameters(family: Jacobi | Laguerre) -> None:
    for name, value in vars(family).items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not -1 < float(value) < math.inf:
            raise ValueError(f"{name} must be finite and above -1, got {value}")
        vars(family)[name] = float(value) + 0.0  # so that 0, 0.0 and -0.0 are stored alike


class Recurrence(NamedTuple):
    symbol: str  # P in P2(x); empty where a factor is written x^2
    coefficients: Callable[[np.ndarray], tuple[_Column, _Column, _Column]]  # growth, decay, shift
    slope: float = 1.0
    root: float = 0.0


def _legendre(degree: np.ndarray) -> tuple[_Column, _Column, _Column]:
    growth = (2 * degree - 1) / degree
    # Taking decay from the rounded growth keeps every polynomial exactly ±1 at ±1.
    return growth, growth - 1, 0.0


def _jacobi(alpha: float, beta: float) -> Recurrence:
    total = (alpha + 1) + (beta + 1)  # in this order, it keeps its digits when both are near -1
    slope, root = total / 2, (beta - alpha) / total

    def coefficients(degree: np.ndarray) -> tuple[_Column, _Column, _Column]:
        e = degree.astype(np.float64)
        s, divisor = 2 * (e - 2) + total, 2 * e * (e - 2 + total)
        of_t = (s + 1) * (s + 2) / divisor
        constant = (s + 1) * (alpha - beta) * (alpha + beta) / (divisor * s)
        decay = 2 * (e - 1 + alpha) * (e - 1 + beta) * (s + 2) / (divisor * s)
        return of_t / slope, decay, constant + of_t * root

    return Recurrence("J", coefficients, slope, root)


def _laguerre(alpha: float) -> Recurrence:
    def coefficients(degree: np.ndarray) -> tuple[_Column, _Column, _Column]:
        e = degree.astype(np.float64)
        return 1 / e, (e - 1 + alpha) / e, 2 - 2 / e

    return Recurrence("L", coefficients, -1.0, 1 + alpha)


FAMILIES = {
    "power": Recurrence("", lambda degree: (1.0, 0.0, 0.0)),
    "legendre": Recurrence("P", _legendre),
    "chebyshev": Recurrence("T", lambda degree: (2.0, 1.0, 0.0)),
    "hermite": Recurrence("He", lambda degree: (1.0, degree - 1, 0.0)),
}


def recurrence_of(family: Family) -> Recurrence:
    if isinstance(family, Jacobi):
        return _jacobi(family.alpha, family.beta)
    return _laguerre(family.alpha) if isinstance(family, Laguerre) else FAMILIES[family]


def recurrence_table(family: Family, highest: int, dtype: DTypeLike) -> np.ndarray:
    """Rows of (growth, decay, shift), indexed by degree; rows 0 and 1 are unused."""
    table = np.zeros((highest + 1, 3), dtype)
    degrees = np.arange(2, highest + 1).astype(dtype)
    table[2:, 0], table[2:, 1], table[2:, 2] = recurrence_of(family).coefficients(degrees)
    return table


def check_family(family: object) -> Family:
    """The family that a user named, or that `as_json` wrote."""
    if isinstance(family, Jacobi | Laguerre):
        return family
    if isinstance(family, str) and family in FAMILIES:
        return str(family)
    if isinstance(family, Mapping) and len(family) == 1:
        for kind in (Jacobi, Laguerre):
            if kind.__name__ in family:
                return kind(*family[kind.__name__])
    raise ValueError(
        f"family must be one of {', '.join(map(repr, FAMILIES))}, polycore.Jacobi(alpha, beta) or "
        f"polycore.Laguerre(alpha), got {family!r}"
    )


def as_json(family: Family) -> Any:
    """The family as plain data, for files that cannot hold an object."""
    if isinstance(family, str):
        return family
    return {type(family).__name__: list(dataclasses.astuple(family))}
