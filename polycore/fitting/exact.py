"""A fitted polynomial in rational arithmetic: changing its basis and differentiating it."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from polycore.terms.plan import Plan

Factors = tuple[tuple[int, int], ...]  # (input, exponent) pairs
Polynomial = dict[Factors, np.ndarray]  # for each term, a Fraction for every target
Rewrite = Sequence[Sequence[Fraction]]  # row e: factor e as a sum of factors 0, 1, ...

_as_fractions = np.frompyfunc(Fraction, 1, 1)


def from_coefficients(plan: Plan, coef: np.ndarray) -> Polynomial:
    """`coef` is double-double, (2k, P)."""
    high, low = np.split(_as_fractions(coef), 2)
    return dict(zip(map(tuple, plan.factor_lists()), (high + low).T, strict=True))


def to_floats(values: np.ndarray) -> np.ndarray:
    """Correctly rounded, with infinity for what float64 cannot hold."""
    fits = abs(values) <= np.array(int(np.finfo(np.float64).max), object)
    return np.where(
        fits, np.where(fits, values, 0).astype(float), np.where(values > 0, np.inf, -np.inf)
    )


def to_coefficients(values: np.ndarray) -> np.ndarray:
    """(k, P) Fractions as double-double."""
    high = values.astype(float)
    return np.concatenate([high, (values - _as_fractions(high)).astype(float)])


def _rewrite(polynomial: Polynomial, column: int, rewrite: Rewrite) -> Polynomial:
    result: Polynomial = defaultdict(int)  # type: ignore[arg-type]
    for term, coef in polynomial.items():
        exponents = dict(term)
        if column not in exponents and rewrite[0][0] == 1:
            result[term] = result[term] + coef if term in result else coef
            continue
        for exponent, weight in enumerate(rewrite[exponents.get(column, 0)]):
            if weight:
                factors = (exponents | {column: exponent}).items()
                new = tuple(sorted(factor for factor in factors if factor[1]))
                result[new] = result[new] + coef * weight
    return dict(result)


def _inputs(plan: Plan) -> dict[int, tuple[int, Fraction, Fraction]]:
    """For each used input: its highest exponent, and (offset, gain) with t = offset + gain x."""
    highest = dict(plan.factors.tolist())
    centers, residues, gains = _as_fractions(plan.mapping(np.float64))
    offsets = -(centers + residues) * gains
    return {j: (highest[j], offsets[at], gains[at]) for at, j in enumerate(plan.inputs.tolist())}


def in_powers_of_x(plan: Plan, polynomial: Polynomial) -> Polynomial:
    recurrence = _as_fractions(plan.recurrence(np.float64))
    for column, (highest, offset, gain) in _inputs(plan).items():
        rows = np.zeros((highest + 1, highest + 1), object)
        rows[0, 0], rows[1, :2] = 1, (offset, gain)
        for degree in range(2, highest + 1):
            (growth, decay), last = recurrence[degree], rows[degree - 1]
            rows[degree] = (
                growth * (offset * last + gain * np.roll(last, 1)) - decay * rows[degree - 2]
            )
        polynomial = _rewrite(polynomial, column, rows.tolist())
    return polynomial


def gradients(plan: Plan, polynomials: list[Polynomial]) -> list[Polynomial]:
    """The derivative of each by each input, in the plan's own family and domain."""
    slopes = {}
    for column, (highest, _, gain) in _inputs(plan).items():
        rows = np.zeros((highest + 1, highest), object)
        for degree in range(1, highest + 1):
            if plan.options.family == "power":
                rows[degree, degree - 1] = degree * gain
            else:  # Chebyshev: T'(n) = 2n (T(n-1) + T(n-3) + ...), with half of any T(0)
                rows[degree, degree - 1 :: -2] = 2 * degree * gain
                rows[degree, 0] *= Fraction(1, 2)
        slopes[column] = rows.tolist()
    derivatives = []
    for polynomial in polynomials:
        holding: dict[int, Polynomial] = defaultdict(dict)
        for term, coef in polynomial.items():
            for column, _ in term:
                holding[column][term] = coef
        derivatives += [
            _rewrite(holding[column], column, slopes[column]) if column in holding else {}
            for column in range(plan.n_features)
        ]
    return derivatives
