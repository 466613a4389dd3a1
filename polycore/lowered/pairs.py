"""The lowered form in double-double arithmetic, for polynomials whose terms cancel in float64.

The framework must round every operation as it is written: no fusing, and no reordering.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from polycore.kernels.interface import Array, Intervals
from polycore.lowered.calls import expand
from polycore.lowered.primitives import Primitives
from polycore.terms.plan import Plan

_SPLITTER = 2.0**27 + 1


class _Pair(NamedTuple):
    """The unevaluated sum of two float64 arrays, or of two floats."""

    high: Array
    low: Array

    def __add__(self, other: "_Pair") -> "_Pair":  # type: ignore[override]
        total, error = _exact_sum(self.high, other.high)
        return _exact_sum(total, error + (self.low + other.low))

    def __sub__(self, other: "_Pair | float") -> "_Pair":
        high, low = _as_pair(other)
        return self + _Pair(high * -1.0, low * -1.0)

    def __mul__(self, other: "_Pair | float") -> "_Pair":  # type: ignore[override]
        high, low = _as_pair(other)
        (a, b), (c, d), product = _halves(self.high), _halves(high), self.high * high
        error = a * c - product + a * d + b * c + b * d
        return _exact_sum(product, error + (self.high * low + self.low * high))


def _as_pair(value: _Pair | float) -> _Pair:
    return value if isinstance(value, _Pair) else _Pair(value, 0.0)


def _exact_sum(a: Array, b: Array) -> _Pair:
    total = a + b
    share = total - a
    return _Pair(total, a - (total - share) - (share - b))


def _halves(values: Array) -> tuple[Array, Array]:
    """Two parts of 26 bits, whose products are exact."""
    scaled = values * _SPLITTER
    high = scaled - (scaled - values)
    return high, values - high


@dataclass
class _PairPrimitives(Primitives):
    single: Primitives = field(kw_only=True)

    @property
    def epsilon(self) -> float:
        return 2.0**-104

    def constant(self, table: np.ndarray) -> _Pair:
        return _Pair(self.single.constant(table), 0.0)

    def take(self, values: _Pair, index: np.ndarray) -> _Pair:
        return _Pair(*(self.single.take(part, index) for part in values))

    def concatenate(self, parts: Sequence[_Pair]) -> _Pair:
        return _Pair(*map(self.single.concatenate, zip(*parts, strict=True)))

    def ones_like(self, values: _Pair) -> _Pair:
        ones = self.single.ones_like(values.high)
        return _Pair(ones, ones * 0.0)

    def columns(self, values: _Pair, start: int, stop: int) -> _Pair:
        return _Pair(*(self.single.columns(part, start, stop) for part in values))


def evaluate(
    primitives: Primitives, plan: Plan, x: Array, coef: np.ndarray, domain: Intervals | None = None
) -> Array:
    """x (..., d) and coef (2k, P), high parts first -> (..., k), rounded once to float64."""
    pairs, t = _PairPrimitives("float64", single=primitives), _Pair(x, x * 0.0)
    terms = expand(pairs, plan, t, domain=domain)
    # Each term once for each output, with zeros up to a power of two, so that halves can be added.
    k, count = len(coef) // 2, 2 ** (plan.n_terms - 1).bit_length()
    padded = np.pad(coef, ((0, 0), (0, count - plan.n_terms))).reshape(2, k, count)
    weights = _Pair(*(primitives.constant(part.T.ravel()) for part in padded))
    sums = pairs.take(terms, np.repeat(np.arange(count) % plan.n_terms, k)) * weights
    while count := count // 2:
        sums = pairs.columns(sums, 0, count * k) + pairs.columns(sums, count * k, 2 * count * k)
    return sums.high
