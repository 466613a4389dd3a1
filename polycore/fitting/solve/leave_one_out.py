"""The leave-one-out errors of a fit, and of the fits of each lower degree, without refitting.

Left out, a row misses by r / (1 - h), for its residual r and its leverage h: Allen's PRESS (1974).
The columns of Q come by degree, so the leading ones are those of each lower fit. Where h is near 1,
r and 1 - h both cancel. The hat matrix's entries H for the other rows then give h (1 - h) = Σ H²
and h r = -Σ H r, which do not.
"""

from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from polycore.fitting import passes
from polycore.fitting.model.fit_statistics import FitStatistics
from polycore.fitting.model.fitted import Model
from polycore.fitting.model.inverse_factor import InverseFactor
from polycore.fitting.passes import Pass, Rows, Runner, Summary
from polycore.kernels.cpu import leverages

_EPSILON = np.finfo(np.float64).eps
_LEAST_ERROR = 1e-14  # of any entry of the hat matrix
# In such errors: the least 1 - h of which the first formula keeps nine digits, and the least root
# of it of which the second keeps three, even if the error is as large as its bound.
_NEAR, _LOST = 1e9, 1e3
_FARTHEST = 0.01  # of 1 - h for the second formula, so that at most P rows take it
_OWN_ENTRY = 0.7  # such a row's entry for any other row is 0.5 at most
_FLOAT_REACH = 1e-4  # of the targets, for residuals that float64 gives closely enough


class Misses(NamedTuple):
    """For D degrees: the weighted squares of the misses, summed over the targets.

    The S rows whose leverage nears 1 are listed, and the others are summed.
    """

    weight: float  # of the summed rows
    squares: np.ndarray  # (D,)
    rounding: float  # what the rounding of the targets can add to that
    rows: Rows  # with the user's own weights
    row_squares: np.ndarray  # (D, S): NaN where the leverage is 1 to working precision


class NestedFits(NamedTuple):
    """The fits of degrees 1 to D. Weights are over their unit, and targets over `unit`."""

    highest: Model
    statistics: FitStatistics
    inverse: InverseFactor
    unit: float
    ends: np.ndarray  # (D,): how many columns of Q each has
    tails: np.ndarray  # (D, k, rank): the components that each lacks

    @classmethod
    def of(cls, model: Model, unit: float) -> "NestedFits | None":
        """None for a fit that is constant, or that passes through every row."""
        statistics = model.statistics
        if statistics is None or statistics.inverse is None or not statistics.degrees.any():
            return None
        degrees = statistics.degrees
        ends = np.searchsorted(degrees, np.unique(degrees[degrees > 0]), "right")
        tails = statistics.components / unit * (np.arange(len(degrees)) >= ends[:, None, None])
        return cls(model, statistics, statistics.inverse, unit, ends, tails)

    @property
    def residual_squares(self) -> np.ndarray:
        """(D,): summed over the rows and the targets."""
        last = ((self.statistics.residual_norm / self.unit) ** 2).sum()
        return last + (self.tails**2).sum(axis=(1, 2))

    def roots(self, rows: Rows) -> np.ndarray:
        """Of the weights: (n,)."""
        return np.sqrt(rows.weights) / np.sqrt(self.statistics.weight_unit)

    def q(self, rows: Rows) -> np.ndarray:
        """These rows of Q, transposed: (rank, n)."""
        return self.inverse.at(self.highest.basis, rows.x) * self.roots(rows)

    def leverages(self, q: np.ndarray) -> np.ndarray:
        """(D, n)"""
        return np.cumsum([_squares(block) for block in self.blocks(q)], axis=0)

    def last_residuals(self, rows: Rows, is_precise: bool) -> np.ndarray:
        """Of the highest degree, not weighted: (n, k)."""
        if is_precise:
            return self.highest.polynomials.precise_values(rows.x, rows.y) / -self.unit
        return (rows.y - self.highest.predict(rows.x)) / self.unit

    def residuals(self, rows: Rows, q: np.ndarray) -> np.ndarray:
        """Weighted: (D, k, n)."""
        return self.tails @ q + self.last_residuals(rows, True).T * self.roots(rows)

    def blocks(self, q: np.ndarray) -> list[np.ndarray]:
        """The columns that each degree adds."""
        return np.split(q, self.ends[:-1])


def misses(fits: NestedFits, summary: Summary, run: Runner) -> Misses:
    statistics, n_terms = fits.statistics, fits.highest.basis.n_terms
    error = max(statistics.error, _LEAST_ERROR)
    near = min(_NEAR * error, _FARTHEST)
    tile_rows = max(passes.rows_in_tile(n_terms + fits.tails[..., 0].size), 1024)
    measure, first_rows = partial(_by_matrices, fits, near), tile_rows
    if not fits.inverse.cancels.any() and n_terms <= leverages.MOST_TERMS:
        heaviest = np.sqrt(summary.w_range[1] / statistics.weight_unit * summary.n_rows)
        sizes = abs(summary.y_range).max(axis=0) * heaviest
        is_precise = (statistics.residual_norm < _FLOAT_REACH * sizes).any()
        nest = leverages.nest(fits.inverse.high, fits.ends, fits.tails[0])
        measure = partial(_by_kernel, fits, near, nest, is_precise)
        first_rows = passes.rows_in_tile(len(sizes) + 1)
    merge = partial(passes.each, (np.add,) * 3 + (np.append,) * 3)
    weight, squares, targets, x, y, w = run(
        Pass("leave one out", partial(_measure, fits, measure), merge, first_rows)
    )
    d, k = fits.highest.basis.n_features, len(statistics.components)
    rows = Rows(x.reshape(-1, d), y.reshape(-1, k), w.reshape(-1, 1))
    row_squares = np.empty((len(fits.ends), 0))
    if len(rows.x):
        row_squares = _near_one(fits, rows, error, near, tile_rows, run)
    return Misses(weight, squares, (2 * _EPSILON) ** 2 * targets, rows, row_squares)


def _measure(fits: NestedFits, sum_misses: partial, rows: Rows) -> tuple:
    """The weight, misses and squared targets of the summed rows; then x, y and w of the others."""
    with np.errstate(all="ignore"):
        squares, is_summed = sum_misses(rows)
        weights = rows.weights / fits.statistics.weight_unit * is_summed
        targets = np.einsum("i,i->", weights, _squares(rows.y.T / fits.unit))
    at = np.flatnonzero(~is_summed)
    return weights.sum(), squares, targets, rows.x[at], rows.y[at], rows.weights[at]


def _by_kernel(
    fits: NestedFits, near: float, nest: leverages.Nest, is_precise: bool, rows: Rows
) -> tuple[np.ndarray, np.ndarray]:
    highest, residuals = fits.highest.polynomials, fits.last_residuals(rows, is_precise)
    w = rows.weights[:, None] / fits.statistics.weight_unit
    return leverages.squared_misses(
        highest.basis.plan, highest.mapping, nest, rows.x, residuals, w, near
    )


def _by_matrices(fits: NestedFits, near: float, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    q = fits.q(rows)
    slack = 1 - fits.leverages(q)
    is_summed = slack[-1] > near
    squares = (fits.residuals(rows, q) / slack[:, None])[..., is_summed] ** 2
    return squares.sum(axis=(1, 2)), is_summed


def _near_one(
    fits: NestedFits, rows: Rows, error: float, near: float, tile_rows: int, run: Runner
) -> np.ndarray:
    """`Misses.row_squares`, by the second formula at the degrees that need it."""
    q = fits.q(rows)
    residuals, leverage = fits.residuals(rows, q), fits.leverages(q)
    sums = run(Pass("leverages", partial(_over_others, fits, q), np.add, tile_rows))
    sums, is_near = sums / leverage[:, None], 1 - leverage < near
    # A row's own residual errs beside the components that its fit lacks, the sum beside all r.
    own_error = fits.statistics.error * np.linalg.norm(fits.tails, axis=2)
    is_better = own_error > _EPSILON * fits.statistics.residual_norm / fits.unit
    residuals = np.where(is_near[:, None] & is_better[..., None], sums[:, 1:], residuals)
    slack = np.where(is_near, sums[:, 0], 1 - leverage)
    is_known = np.logical_and.accumulate(slack > (_LOST * error) ** 2)
    return np.where(is_known, ((residuals / slack[:, None]) ** 2).sum(axis=1), np.nan)


def _over_others(fits: NestedFits, listed: np.ndarray, rows: Rows) -> np.ndarray:
    """Σ H² and then -Σ H r over these rows, for each degree and each listed row: (D, 1 + k, S)."""
    with np.errstate(all="ignore"):
        q = fits.q(rows)
        is_other = q.T @ listed < _OWN_ENTRY
        blocks = zip(fits.blocks(q), fits.blocks(listed), strict=True)
        hats = accumulate(own.T @ theirs * is_other for own, theirs in blocks)
        both = zip(hats, fits.residuals(rows, q), strict=True)
        return np.array([[_squares(hat), *-(residuals @ hat)] for hat, residuals in both])


def _squares(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", matrix, matrix)
