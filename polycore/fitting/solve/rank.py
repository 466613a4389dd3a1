"""Which combinations of terms the rows determine, by a rank-revealing QR of a sketch.

QR with column pivoting (Businger and Golub, 1965) takes the terms a degree at a time, so that low
degrees come first. A combination is dependent if it is smaller on the rows than its noise. That is
`TOLERANCE` of the terms that it sums, plus what the inputs' own rounding can change it by.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from polycore.fitting import limits, passes
from polycore.fitting.passes import Runner, Summary, column_norms
from polycore.fitting.solve import exact, sketch
from polycore.fitting.solve.frame import Frame
from polycore.fitting.solve.sketch import Scales, Sketch, product

TOLERANCE = 1e-14  # some twenty times what QR's own rounding leaves of a dependent term
# A term this close to its noise would add that noise to every later one, so it is taken last.
_MARGIN = 1e3
# Scaling rows reveals combinations that cancel this much further, which double-double can hold.
_ROW_SCALING = 1e8
_CLEAR_GROWTH = 1e10  # if no kept term cancels this far, the dropped ones are plainly dependent
_SKEWED = 8  # times as far out as ordinary rows, which normal data never are
_FILL_VALUE = 1e8  # times as far out as ordinary rows, which no measurement in a real table reaches
_ARRAYS = 6  # the size of the sketch, that making and factoring it hold at once
_HIGH_DEGREE = 10  # above it, plain powers may lose terms that Chebyshev's polynomials keep


class Span(NamedTuple):
    """The polynomials to fit among. They have the lowest degree, then the least norm in each."""

    frame: Frame  # it may stop at a degree that already fits every row
    start: np.ndarray  # (P, rank), by degree: combinations that are orthonormal on the sketch
    growth: np.ndarray  # (rank,): how far the terms of each cancel
    degrees: np.ndarray  # (rank,)
    is_fitted: np.ndarray  # (P,): the terms of a largest independent set
    null_vector: np.ndarray | None  # (P,): a polynomial that could be added to the fit, if any


def reveal(frame: Frame, summary: Summary, run: Runner) -> Span:
    sample = run(passes.sample(sketch.height(len(frame.free)) + 1, frame.basis.n_features))
    scales = sketch.scales_of(sample, frame)
    span = _largest_span(frame, scales, sample, summary, run)
    # An input that repeats others up to its rounding brings that rounding into every term that it
    # shares in. Skewed rows would magnify it, so there the input is left out.
    is_copy = span.frame.inputs_in((span.frame.degrees == 1) & ~span.is_fitted) & frame.varies
    is_copy &= scales.errors.any(axis=0)
    if is_copy.any() and (summary.is_skewed or scales.distances(summary.x_range).max() > _SKEWED):
        fewer = _largest_span(span.frame.without(is_copy), scales, sample, summary, run)
        if np.array_equal(fewer.degrees, span.degrees) and fewer.frame.basis == span.frame.basis:
            return fewer._replace(is_fitted=span.is_fitted, null_vector=span.null_vector)
    return span


def _largest_span(
    frame: Frame, scales: Scales, sample: np.ndarray, summary: Summary, run: Runner
) -> Span:
    """Of those that the ways to sketch the terms show."""
    count, best = sketch.height(len(frame.free)), None
    for way, is_second_opinion in _ways(frame, scales, summary, len(sample)):
        if is_second_opinion and best and best.growth.max(initial=0) < _CLEAR_GROWTH:
            continue
        limits.check_memory(_ARRAYS * len(sample) * way.frame.basis.n_terms, frame.basis.n_terms)
        noise, tolerance = way.noise(sample), TOLERANCE
        if len(sample) <= count:
            terms = way.of_rows(sample)
        else:
            terms, ratio = way.of_all_rows(run), summary.n_rows / count
            noise *= np.sqrt(ratio)
            # Rounding grows as the root of the additions into each entry, and shows past a hundred.
            tolerance *= max(np.sqrt(ratio / 100), 1)
        if not (np.isfinite(terms).all() and np.isfinite(noise).all()):
            raise limits.OutOfReach(f"these terms overflow float64. {limits.WAY_OUT}")
        free = way.frame.free
        found = _span(way, _Columns.of(terms[:, free], noise[:, free], tolerance))
        if best is None or len(found.degrees) > len(best.degrees):
            best = found
        if len(best.degrees) == min(len(frame.free), len(sample)):
            break
    assert best is not None
    return best


def _ways(
    frame: Frame, scales: Scales, summary: Summary, n_distinct: int
) -> Iterator[tuple[Sketch, bool]]:
    """Each way, and whether it can only help where some term was close to its noise."""
    distance = scales.distances(summary.x_range).max()
    for part in frame.leading_parts(n_distinct):
        powers, degree = part.in_powers(scales.center, scales.spread), part.basis.options.highest
        largest = distance**degree
        # Powers about the center come first, because skewed and discrete inputs suit them.
        yield Sketch(powers, scales, max(largest / _ROW_SCALING, 1)), False
        if largest > 1:
            yield Sketch(powers, scales, np.inf), True
        # What only unlimited scaling shows needs exact sums. A fill value gets them or is refused.
        if largest > _ROW_SCALING and (distance > _FILL_VALUE or exact.is_quick(part, summary)):
            yield Sketch(powers, scales, 1), False
        if degree > _HIGH_DEGREE and part.basis.options.family == "chebyshev":
            yield Sketch(part, scales, np.inf), True


class _Columns(NamedTuple):
    """A sketch whose columns are scaled to a norm of 1."""

    terms: np.ndarray
    noise: np.ndarray
    sizes: np.ndarray
    tolerance: float

    @classmethod
    def of(cls, terms: np.ndarray, noise: np.ndarray, tolerance: float) -> "_Columns":
        sizes = column_norms(terms)
        sizes[sizes == 0] = 1
        terms = _triangle(terms / sizes) if len(terms) >= len(sizes) else terms / sizes
        return cls(terms, noise / sizes, sizes, tolerance)

    def noise_of(self, columns: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """For each combination `terms[:, columns] @ coef`."""
        inherited = column_norms(product(self.noise[:, columns], coef))
        return np.hypot(inherited, self.tolerance * column_norms(coef))

    def noise_of_rests(self, others: np.ndarray, kept: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """For each of `terms[:, others] - terms[:, kept] @ coef`."""
        inherited = column_norms(self.noise[:, others] - product(self.noise[:, kept], coef))
        return np.hypot(inherited, self.tolerance * np.hypot(1, column_norms(coef)))


def _span(way: Sketch, columns: _Columns) -> Span:
    frame, every = way.frame, np.arange(len(way.frame.free))
    degrees, kept, null = frame.degrees[frame.free], every, None
    start = _inverse(columns.terms) if len(columns.terms) == len(every) else None
    if start is None or not (columns.noise_of(every, start) < 1).all():
        kept = _independent_terms(columns, degrees)
        start, null = _least_norm_start(way, columns, degrees, kept)

    def in_frame(coef: np.ndarray) -> np.ndarray:
        whole = np.zeros((frame.basis.n_terms, *coef.shape[1:]))
        whole[frame.free] = (coef.T / columns.sizes).T
        return whole

    is_fitted = np.isin(np.arange(frame.basis.n_terms), frame.free[kept])
    null_vector = None if null is None else in_frame(null)
    return Span(frame, in_frame(start), column_norms(start), degrees[kept], is_fitted, null_vector)


def _independent_terms(columns: _Columns, degrees: np.ndarray) -> np.ndarray:
    """The places of the terms to keep, in rising order."""
    # Householder's reflections turn the kept columns of this into R.
    work, kept = np.array(columns.terms, order="F"), np.empty(0, int)
    is_left = np.ones(len(degrees), bool)
    turns = [(degrees == degree, _MARGIN) for degree in np.unique(degrees)] + [(True, 1.0)]
    for is_due, margin in turns:
        rank, due = len(kept), np.flatnonzero(is_due & is_left)
        if rank == len(work) or not len(due):
            continue
        coef = _solve(work[:rank, kept], work[:rank, due])
        noise = margin * columns.noise_of_rests(due, kept, coef)
        is_live = column_norms(work[rank:, due]) > noise
        if not is_live.any():
            continue
        due, coef, noise = due[is_live], coef[:, is_live], noise[is_live]
        # In units of its own noise, a pivot must exceed 1.
        (reflectors, factors), root, order = linalg.qr(
            work[rank:, due] / noise, mode="raw", pivoting=True, check_finite=False
        )
        count = _leading(abs(root.diagonal()) > 1)
        chosen = order[:count]
        inverse = _inverse(root[:count, :count]) / noise[chosen, None]
        both = (
            np.append(kept, due[chosen]),
            np.concatenate([-product(coef[:, chosen], inverse), inverse]),
        )
        if count := _leading(margin * columns.noise_of(*both) < 1):
            work[rank:, is_left] = lapack.dormqr(
                "L", "T", reflectors[:, :count], factors[:count], work[rank:, is_left],
                lwork=64 * (len(degrees) + 65),
            )[0]  # fmt: skip
            kept = both[0][: rank + count]
            is_left[kept] = False
    return np.sort(kept)


def _least_norm_start(
    way: Sketch, columns: _Columns, degrees: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Orthonormal combinations in which dependent terms share, and a null vector among these."""
    frame, rank, every = way.frame, len(kept), np.arange(len(degrees))
    dropped = np.setdiff1d(every, kept)
    root = _triangle(columns.terms[:, np.append(kept, dropped)])[:rank]
    inverse = _inverse(root[:, :rank])
    # The norm is that of the coefficients with each input in its unit.
    in_units = frame.plain_powers().expand(way.scales.unit * frame.mapping[2])[frame.free]
    span, null = np.zeros((len(every), rank)), np.zeros(len(every))
    span[kept, np.arange(rank)], random = 1, np.random.default_rng(0)
    for degree in np.intersect1d(degrees[kept], degrees[dropped]):
        first, end = np.searchsorted(degrees[kept], [degree, degree + 1])
        at = np.flatnonzero(degrees[dropped] == degree)
        coef = product(inverse[:end, :end], root[:end, rank + at])
        # A coefficient that the noise could have made is 0.
        noise = columns.noise_of_rests(dropped[at], kept[:end], coef)
        coef[abs(coef) < np.outer(column_norms(inverse[:end, :end].T), noise)] = 0
        # A term that only repeats lower degrees gets no share.
        shares = coef[first:].any(axis=0)
        if not shares.any():
            continue
        coef, others = coef[:, shares], dropped[at[shares]]
        mixture = random.uniform(1, 2, len(others)) / np.hypot(1, column_norms(coef))
        null[others] += mixture
        null[kept[:end]] -= (coef * mixture).sum(axis=1)
        own = first + np.flatnonzero(coef[first:].any(axis=1))
        terms = np.append(kept[own], others)
        span[np.ix_(terms, own)] = _row_space(coef[own], columns.sizes[terms] / in_units[terms])
    if null.any():
        start = product(span, _inverse(_triangle(product(columns.terms, span))))
        # Where sharing would bring in too much of the rounding, the kept terms serve alone.
        if (columns.noise_of(every, start) < 1).all():
            return start, null
    start = np.zeros_like(span)
    start[kept] = inverse
    return start, null if null.any() else None


def _row_space(coef: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the least-norm solutions of [I, coef] @ u = anything.

    The norm is that of u / sizes.
    """
    matrix = np.concatenate([np.eye(len(coef)), coef.T]) * (sizes[:, None] / sizes.max()) ** 2
    # With its largest rows first, QR keeps the digits of the small ones.
    order = np.argsort(-sizes, kind="stable")
    matrix[order] = linalg.qr(matrix[order], mode="economic", check_finite=False)[0]
    return matrix


def _triangle(matrix: np.ndarray) -> np.ndarray:
    """The R of a QR decomposition."""
    return linalg.qr(matrix, mode="raw", check_finite=False)[1] if matrix.size else matrix[:0]


def _solve(triangle: np.ndarray, right: np.ndarray) -> np.ndarray:
    return linalg.solve_triangular(triangle, right, check_finite=False)


def _inverse(triangle: np.ndarray) -> np.ndarray:
    """Of an upper triangle; NaN if it is singular."""
    inverse, is_singular = lapack.dtrtri(triangle) if triangle.size else (triangle, False)
    return inverse * np.nan if is_singular else inverse


def _leading(flags: np.ndarray) -> int:
    """How many are true before the first that is not."""
    return int(np.logical_and.accumulate(flags).sum())
