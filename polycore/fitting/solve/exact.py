"""The last resort: exact normal equations, solved in as many digits as they take.

It serves weights and outliers that span more than double-double does. Floats are whole numbers
times powers of two, so FLINT's integer matrices form the equations with no error. Their Cholesky
factor is computed in fixed point, whose precision doubles until it is ample.
"""

import math
from decimal import Decimal
from fractions import Fraction
from functools import partial

import numpy as np

from polycore.fitting import limits, passes
from polycore.fitting.model import decimals
from polycore.fitting.model.decimals import Wide
from polycore.fitting.model.inverse_factor import InverseFactor
from polycore.fitting.passes import Pass, Rows, Runner, Summary
from polycore.fitting.solve.frame import Frame
from polycore.fitting.solve.refinement import Solution

# Work is counted in products of long integers. These take about 50 ms, 0.6 s and 100 s.
_INSTANT_WORK, _QUICK_WORK, _MOST_WORK = 5e5, 6e6, 1e9
_SPARE_BITS, _FIRST_BITS, _MOST_BITS = 200, 512, 2**15  # the last covers all of float64's range
_TILE_VALUES = 2**16


def _work(frame: Frame, summary: Summary, bits: int = _FIRST_BITS) -> float:
    count = frame.basis.n_terms
    # Making an integer in Python takes as long as FLINT takes for some twenty products.
    return summary.n_rows * frame.width * (count + 20) + 10 * count**3 * bits / _FIRST_BITS


def is_instant(frame: Frame, summary: Summary) -> bool:
    return _work(frame, summary) < _INSTANT_WORK


def is_quick(frame: Frame, summary: Summary) -> bool:
    return _work(frame, summary) < _QUICK_WORK


def solve(
    frame: Frame, span: np.ndarray, summary: Summary, run: Runner, weight_unit: float
) -> Solution:
    """The fit among the combinations `span`, (P, rank), of the frame's terms.

    `run` gives the user's own rows, since rescaling them could underflow. The result is that for
    the weights over `weight_unit`, as are the frame's penalty and the summary.
    """
    sums, bits = None, _FIRST_BITS
    is_power = frame.basis.options.family == "power"
    while is_power and bits <= _MOST_BITS and _work(frame, summary, bits) < _MOST_WORK:
        if sums is None:
            measure, tile_rows = partial(_measure, frame, weight_unit), _TILE_VALUES // frame.width
            merge = partial(passes.each, (np.add, np.add, np.minimum))
            sums = run(Pass("exact sums", measure, merge, max(tile_rows, 1024)))
        if solution := _solve_in(bits, frame, span, *sums):
            return solution
        bits *= 2
    raise limits.OutOfReach(
        f"the least-squares fit of these {frame.basis.n_terms:,} terms needs more than 32 digits, "
        f"and there are too many terms or rows for that. {limits.WAY_OUT}"
    )


def _product(left: np.ndarray, right: np.ndarray, shift: int = 0) -> np.ndarray:
    """Of two matrices of Python's integers, over 2 ** shift."""
    from flint import fmpz_mat  # which few fits need

    product = fmpz_mat(left.tolist()) * fmpz_mat(right.tolist())
    entries = [int(entry) >> shift for entry in product.entries()]
    return np.array(entries, object).reshape(len(left), -1)


def _whole_numbers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Python's integers, and for each column the Fraction that is their unit."""
    fractions, exponents = np.frexp(values)
    mantissas = (fractions * 2.0**53).astype(np.int64)
    trailing = np.maximum(np.frexp(mantissas & -mantissas)[1] - 1, 0)
    exponents = np.where(mantissas, exponents - 53 + trailing, 1024)
    lowest = exponents.min(axis=0)
    whole = (mantissas >> trailing).astype(object) << (exponents - lowest).astype(object)
    return whole, np.array([Fraction(2) ** exponent for exponent in lowest.tolist()])


def _measure(frame: Frame, weight_unit: float, rows: Rows) -> tuple[np.ndarray, ...]:
    """terms.T @ [terms, y] and the sums of y², weighted and as Fractions; and the smallest y."""
    plan, gains = frame.basis.plan, [Fraction(gain) for gain in frame.mapping[2]]
    x, x_units = _whole_numbers(np.concatenate([frame.mapping[:2], rows.x]))
    y, y_units = _whole_numbers(rows.y)
    w, w_unit = _whole_numbers(rows.weights[:, None])
    w_unit /= Fraction(weight_unit)
    terms = decimals.expand(plan, x[2:] - (x[0] + x[1]))
    units = decimals.expand(plan, (x_units * gains)[None])[0]
    products = _product((terms * w).T, np.hstack([terms, y]))
    return (
        products * np.outer(units * w_unit, np.append(units, y_units)),
        (w * y * y).sum(axis=0) * y_units**2 * w_unit,
        np.where(rows.y == 0, np.inf, abs(rows.y)).min(axis=0),
    )


def _solve_in(
    bits: int,
    frame: Frame,
    span: np.ndarray,
    products: np.ndarray,
    squares: np.ndarray,
    smallest: np.ndarray,
) -> Solution | None:
    """In integers that count units of 2 ** -bits. None if that is too coarse."""
    fixed = np.frompyfunc(lambda value: int(Fraction(value) * 2**bits), 1, 1)
    times = partial(_product, shift=bits)
    gram, with_targets = np.hsplit(fixed(products), [len(products)])
    gram[np.diag_indices_from(gram)] += fixed(frame.penalty)
    span, squares = fixed(span), fixed(squares)
    if (inverse := _inverse_root(times(span.T, times(gram, span)), bits)) is None:
        return None
    inverse = times(span, inverse)

    def log2(values: np.ndarray) -> int:
        return max(abs(values).max().bit_length() - bits, 0)

    # Errors grow with the condition number of the equations, and must be small beside every target.
    lost = 2 * (log2(gram) + 2 * log2(inverse) + log2(span)) + log2(squares)
    if lost - 2 * math.log2(min(smallest.min(), 1)) + _SPARE_BITS > bits:
        return None
    components = times(with_targets.T, inverse)
    rest = np.maximum((squares << bits) - (components**2).sum(axis=1), 0)
    digits = bits * 3 // 10
    with decimals.precision(digits):
        unit = Decimal(2) ** -bits
        coef, wide = (
            Wide(each * unit, digits) for each in (times(components, inverse.T), inverse.T)
        )
        root = np.frompyfunc(math.isqrt, 1, 1)
        figures = components, root(rest), root(squares << bits)
        components, residual_norm, target_norm = ((each * unit).astype(float) for each in figures)
    high, low = np.hsplit(decimals.to_pairs(wide).T, 2)
    factor = InverseFactor(high, low, np.ones(high.shape[1], bool), wide)
    pairs = decimals.to_pairs(coef)
    return Solution(
        frame, pairs, coef, factor, 0.0, components, residual_norm, target_norm, smallest
    )


def _inverse_root(gram: np.ndarray, bits: int) -> np.ndarray | None:
    """Upper triangular W with W.T @ gram @ W = I, by halves. None if the matrix seems singular."""
    if len(gram) == 1:
        pivot = gram[0, 0]
        return np.array([[4**bits // math.isqrt(pivot << bits)]], object) if pivot > 0 else None
    half, times = len(gram) // 2, partial(_product, shift=bits)
    if (first := _inverse_root(gram[:half, :half], bits)) is None:
        return None
    across = times(first.T, gram[:half, half:])
    if (second := _inverse_root(gram[half:, half:] - times(across.T, across), bits)) is None:
        return None
    corner = -times(first, times(across, second))
    return np.block([[first, corner], [0 * corner.T, second]])
