"""The fit from exact sums, in as many digits as it takes. It is slow, and the last resort.

Floats are whole numbers times powers of two, so the normal equations can be formed with no error.
"""

import math
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting import limits
from polycore.fitting.model import decimals, rewriting
from polycore.fitting.model.decimals import Wide
from polycore.fitting.model.directions import Directions
from polycore.fitting.passes import Pass, Rows, Runner, Summary
from polycore.fitting.solve.frame import Frame
from polycore.fitting.solve.refinement import Solution

_SPARE_DIGITS = 70
_TILE_VALUES = 2**18


class _Sums(NamedTuple):
    """Weighted sums over the rows, as Fractions, of powers of the shifted inputs."""

    products: np.ndarray  # of the terms with each other
    with_targets: np.ndarray  # (k, P)
    target_squares: np.ndarray
    smallest: np.ndarray  # (k,) floats: of the targets that are not 0

    def merge(self, other: "_Sums") -> "_Sums":
        sums = map(np.add, self[:3], other[:3])
        return _Sums._make([*sums, np.minimum(self.smallest, other.smallest)])


def cost(frame: Frame, summary: Summary) -> float:
    """In the units of `limits.MOST_WIDE_PRODUCTS`, for data of ordinary ranges."""
    count, degree, d = len(frame.free), frame.basis.options.highest, int(frame.varies.sum())
    sums = min(count * (count + 1) // 2, math.comb(d + 2 * degree, d)) + count * len(frame.y_center)
    digits = 30 * degree + _SPARE_DIGITS
    return limits.wide_cost(summary.n_rows * sums / 2 + count**3, digits)


def solve(
    frame: Frame, span: np.ndarray | None, summary: Summary, run: Runner, weight_unit: float
) -> Solution:
    """`frame` is one of plain powers.

    `run` gives the user's own rows, since rescaling them could underflow. The result is that for
    the weights over `weight_unit`, as are the frame's penalty and the summary.
    """
    n_terms, free = frame.basis.n_terms, frame.free
    limits.check_wide_cost(cost(frame, summary), n_terms)
    every = rewriting.terms_of(frame.basis.plan)
    terms = [tuple(column for column, e in every[at] for _ in range(e)) for at in free]
    places: dict[tuple[int, ...], int] = {}
    table = np.empty((len(free), len(free)), int)
    for i, j in combinations_with_replacement(range(len(free)), 2):
        table[i, j] = table[j, i] = places.setdefault(
            tuple(sorted(terms[i] + terms[j])), len(places)
        )
    own, products = (Basis(frame.basis.n_features, terms=each) for each in (terms, list(places)))
    measure = partial(_measure, own, products, frame.mapping[:2], weight_unit)
    sums = run(Pass("exact sums", measure, _Sums.merge, max(_TILE_VALUES // len(places), 128)))

    digits = 2 * _SPARE_DIGITS
    while True:
        limits.check_wide_cost(limits.wide_cost(len(free) ** 3 + 1e3, digits), n_terms)
        with decimals.precision(digits):
            result = _solve_in(digits, frame, span, summary, sums, table)
        if isinstance(result, Solution):
            return result
        digits = result


def _whole_numbers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Python integers, and for each column the Fraction that is their unit."""
    fractions, exponents = np.frexp(values)
    mantissas = (fractions * 2.0**53).astype(np.int64)
    trailing = np.maximum(np.frexp(mantissas & -mantissas)[1] - 1, 0)
    exponents = np.where(mantissas, exponents - 53 + trailing, 1024)
    lowest = exponents.min(axis=0)
    whole = (mantissas >> trailing).astype(object) << (exponents - lowest).astype(object)
    return whole, np.array([Fraction(2) ** exponent for exponent in lowest.tolist()])


def _measure(
    terms: Basis, products: Basis, center: np.ndarray, weight_unit: float, rows: Rows
) -> _Sums:
    x, x_units = _whole_numbers(np.concatenate([center, rows.x]))
    x = x[2:] - (x[0] + x[1])
    y, y_units = _whole_numbers(rows.y)
    w, w_unit = _whole_numbers(np.ones((len(x), 1)) if rows.w is None else rows.w)
    w_unit /= Fraction(weight_unit)

    def total(basis: Basis, factors: np.ndarray) -> np.ndarray:
        units = decimals.expand(basis.plan, x_units[None]) * w_unit
        return factors.T @ decimals.expand(basis.plan, x) * units

    weighted = w * y
    return _Sums(
        total(products, w)[0],
        total(terms, weighted) * y_units[:, None],
        (weighted * y).sum(axis=0) * y_units**2 * w_unit,
        np.where(rows.y == 0, np.inf, abs(rows.y)).min(axis=0),
    )


def _solve_in(
    digits: int,
    frame: Frame,
    span: np.ndarray | None,
    summary: Summary,
    sums: _Sums,
    table: np.ndarray,
) -> Solution | int:
    """The solution, or how many digits to try next."""
    rounded = np.frompyfunc(lambda value: Decimal(value.numerator) / value.denominator, 1, 1)
    root, free = np.frompyfunc(lambda value: max(value, Decimal(0)).sqrt(), 1, 1), frame.free
    gains = decimals.expand(frame.basis.plan, decimals.from_floats(frame.mapping[2:]))[0, free]
    gram = rounded(sums.products)[table] * gains * gains[:, None]
    gram[np.diag_indices_from(gram)] += decimals.from_floats(frame.penalty[free])
    with_targets, squares = rounded(sums.with_targets) * gains, rounded(sums.target_squares)
    if span is None:
        directions = _inverse_root(gram)
    else:
        combinations = decimals.from_floats(span[free])
        directions = _inverse_root(combinations.T @ gram @ combinations)
        directions = None if directions is None else combinations @ directions
    if directions is None:
        return 2 * digits

    growth = (abs(directions).T @ root(gram.diagonal())).max()
    lightest = Decimal(summary.w_range[0] or "1e-650").sqrt() * decimals.from_floats(sums.smallest)
    spread = max((root(squares) / lightest).max(), Decimal(1))
    if (needed := 3 * growth.adjusted() + 2 * spread.adjusted() + _SPARE_DIGITS) > digits:
        return needed + 10
    components = with_targets @ directions
    every = np.full((frame.basis.n_terms, directions.shape[1]), Decimal(0))
    every[free] = directions
    coef, wide_directions = Wide(components @ every.T, digits), Wide(every.T, digits)
    high, low = np.split(decimals.to_pairs(wide_directions).T, 2, axis=1)
    residual_norm, target_norm = (
        root(each).astype(float) for each in (squares - (components**2).sum(axis=1), squares)
    )
    return Solution(
        frame, decimals.to_pairs(coef), coef, Directions(high, low, wide_directions), 0.0,
        components.astype(float), residual_norm, target_norm, sums.smallest,
    )  # fmt: skip


def _inverse_root(gram: np.ndarray) -> np.ndarray | None:
    """Upper triangular W with W @ W.T inverting it; None if it seems singular."""
    inverse = np.full(gram.shape, Decimal(0))
    for at in range(len(gram)):
        parts = np.array([inverse[: j + 1, j] @ gram[: j + 1, at] for j in range(at)], object)
        if not (pivot := gram[at, at] - parts @ parts) > 0:
            return None
        column = [-(inverse[j, j:at] @ parts[j:]) for j in range(at)]
        inverse[: at + 1, at] = np.array([*column, Decimal(1)]) / pivot.sqrt()
    return inverse
