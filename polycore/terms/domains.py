"""Domains: the interval of each input that is mapped to [-1, 1]."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from polycore.terms.families import Family, recurrence_of

Domain = tuple[np.ndarray, np.ndarray]

# For each 16-bit type, the relative spacing of its values and the largest of them.
_HALVES = {"float16": (2.0**-10, 65504.0), "bfloat16": (2.0**-7, 3.39e38)}
# With fewer steps across a domain, rounding alone moves an input by over 1.5% of its range.
_FEWEST_STEPS = 32


class Bounds(NamedTuple):
    """A checked domain, as plain numbers that can be hashed."""

    low: tuple[float, ...]
    high: tuple[float, ...]


def check_domain(domain: Any, n_features: int) -> Bounds:
    """The domain that a user gave as `(low, high)`."""
    try:
        ends = list(domain) if isinstance(domain, Iterable) and not isinstance(domain, str) else []
        low, high = (np.broadcast_to(np.asarray(end, float), n_features) for end in ends)
    except (TypeError, ValueError):
        raise ValueError(
            f"domain must be (low, high), each a number or {n_features} numbers, got {domain!r}"
        ) from None
    bad = np.flatnonzero(~(np.isfinite(low) & np.isfinite(high) & (low < high)))
    if bad.size:
        raise ValueError(
            f"domain is empty or not finite for input {bad[0]}: got ({low[bad[0]]}, "
            f"{high[bad[0]]}), expected finite low < high. It is (all lows, all highs), not a "
            "pair for each input"
        )
    bounds = Bounds(tuple(low.tolist()), tuple(high.tolist()))
    if n_features == 2 and not isinstance(domain, Bounds) and all(type(e) is tuple for e in ends):
        _check_not_pairs(bounds)
    return bounds


def _check_not_pairs(bounds: Bounds) -> None:
    """SciPy writes bounds as a tuple for each input, which for two inputs has our shape too."""
    (a, b), (c, d) = bounds
    if a < b and c < d and b != c:
        raise ValueError(
            f"domain is ambiguous, since each tuple could be one input's interval. Write (lows, "
            f"highs) with lists: ({[a, c]}, {[b, d]}) if the first input spans {a} to {b}, or "
            f"({[a, b]}, {[c, d]}) if it spans {a} to {c}"
        )


def mapping(
    low: np.ndarray, high: np.ndarray, dtype: DTypeLike, family: Family = "power"
) -> np.ndarray:
    """The rows center, residue and gain, with f[1] = (x - center - residue) * gain.

    The residue is what rounding the center to `dtype` lost, plus the distance to the root of f[1].
    """
    _, _, slope, root = recurrence_of(family)
    low, high = low / 2, high / 2  # so that their sum cannot overflow
    center, radius = (low + high).astype(dtype), high - low
    half = center.astype(np.float64) / 2
    return np.array([center, (low - half) + (high - half) + radius * root, slope / radius], dtype)


def unit(n_features: int) -> np.ndarray:
    """The (2, d) lows and highs that leave every input as it is."""
    return np.repeat([[-1.0], [1.0]], n_features, axis=1)


def widened(low: np.ndarray, high: np.ndarray) -> Domain:
    """The same intervals, except that a single point gets one with itself exactly in the middle."""
    margin = np.where(low < high, 0, np.where(low == 0, 1, abs(low)))
    return low - margin, high + margin


def is_unresolved(dtype: str, low: Any, high: Any) -> Any:
    """Whether a 16-bit type cannot tell each interval's values apart, for any library's arrays."""
    spacing, largest = _HALVES[dtype]
    size = abs(low / 2 + high / 2) + (high / 2 - low / 2)
    return (size * (spacing * _FEWEST_STEPS) > high - low) | (size > largest)


def check_resolved(dtype: str, ends: np.ndarray, inputs: np.ndarray, cause: str = "") -> None:
    """Refuses 16-bit x that has already lost the digits that the domain of these inputs needs."""
    if dtype not in _HALVES:
        return
    for column in inputs[is_unresolved(dtype, *ends[:, inputs])][:1].tolist():
        raise ValueError(
            f"x has dtype {dtype}, which cannot tell apart the values of input {column} in its "
            f"domain, {ends[0, column]} to {ends[1, column]}. Keep x in float32 or float64 until "
            f"it is expanded. {cause}".rstrip()
        )


def survives_rounding(ends: np.ndarray, itemsize: int) -> bool:
    """Whether a stored domain in floats of so many bytes can stand for its float64 original."""
    # Rounding an end to float32 then moves a mapped input by under 1e-4.
    return itemsize >= 4 and bool((abs(ends) < 1024 * (ends[1] - ends[0])).all())
