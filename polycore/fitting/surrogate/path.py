"""Forward selection: a path of nested least-squares models, a few terms longer in each round.

It is orthogonal least squares (Chen, Billings and Luo, 1989) on a shortlist of the candidates.
"""

from typing import NamedTuple

import numpy as np

from polycore.fitting.surrogate import loops
from polycore.fitting.surrogate.candidates import Candidates
from polycore.fitting.surrogate.factors import Factors
from polycore.fitting.surrogate.pool import Pool

_MOST_TERMS = 1000  # a path's time grows with the square of its length
# The factor comes from Gram matrices, so its error is float64's rounding times the square of the
# condition number. Near 1e8 it has no digits left, and each refinement makes the fit worse.
_WORST_CONDITION = 1e6
# A model's error counts (1 + 3 leverage) ** 0.3 times, with its largest leverage at a near probe.
# So a term that wins by a hair and explodes there loses, but one that wins by far may stay. On real
# tables, less caution let some fits explode, and more cost accuracy.
_LEVERAGE_WEIGHT, _CAUTION = 3, 0.3
# Without noise, every further degree wins by far. So a far probe's leverage counts squared once it
# passes this, where errors are over a hundred times those in the sample.
_WILD = 2e4


class Path(NamedTuple):
    """Nested models: the one of size s has the first s terms."""

    pool: Pool
    chosen: np.ndarray  # places in the pool; the constant comes first
    inverse: np.ndarray  # of R, in the QR decomposition of the terms' weighted values
    projections: np.ndarray  # of the targets on Q
    totals: np.ndarray  # by size less 1: the residual sum of squares
    held_out: np.ndarray  # the residuals of the held-out rows, shaped (size less 1, row)
    leverages: np.ndarray  # (2, size less 1): the largest at a near probe, and at a far one
    n_training: int

    def sizes(self, strictness: np.ndarray) -> np.ndarray:
        """For each strictness, the best size if a term costs that much of a squared t statistic."""
        freedom = np.log(np.maximum(self.n_training - 1.0 - np.arange(len(self.totals)), 0.5))
        near, far = self.leverages
        risks = _CAUTION * np.log1p(_LEVERAGE_WEIGHT * near) + 2 * np.log1p(far / _WILD)
        costs = np.log(self.totals) + risks - strictness[:, None] * freedom
        return 1 + costs.argmin(axis=1)

    def size_at(self, strictness: float) -> int:
        return int(self.sizes(np.array([strictness]))[0])

    def coefficients(self, size: int) -> np.ndarray:
        return self.inverse[:size, :size] @ self.projections[:size]

    def variance(self, size: int) -> float:
        """The residual variance of the model of this size."""
        return self.totals[size - 1] / max(self.n_training - size, 1)

    def pruned(self, size: int, least: float) -> np.ndarray:
        """The coefficients after dropping, weakest first, terms with a squared t below `least`."""
        inverse, coef = self.inverse[:size, :size].copy(), self.coefficients(size)
        kept = np.arange(1, size)
        while len(kept):
            squares = np.einsum("ij,ij->i", inverse, inverse)
            weakest = kept[(coef[kept] ** 2 / squares[kept]).argmin()]
            if coef[weakest] ** 2 > least * self.variance(size) * squares[weakest]:
                break
            slopes = inverse @ inverse[weakest] / squares[weakest]
            coef -= slopes * coef[weakest]
            inverse -= np.outer(slopes, inverse[weakest])
            coef[weakest], inverse[weakest], kept = 0, 0, kept[kept != weakest]
        return coef


def find_path(
    factors: Factors,
    y: np.ndarray,
    rounding: float,
    candidates: Candidates,
    most_terms: int = _MOST_TERMS,
) -> Path:
    """Fits the weighted targets y on the training rows, until the held-out rows only get worse.

    `rounding` is the mean square of a residual that counts as zero.
    """
    n, pool, scan = factors.n_training, candidates.first, candidates.scan
    pool = pool if candidates.is_complete else pool.copy()
    fit = _GrowingFit(y, n, min(max(n * 4 // 5, min(n, 2)), most_terms, _MOST_TERMS))
    constant = factors.columns(pool.terms[:1])
    fit.extend(constant, np.zeros(1), 1, 0)
    chosen, floor = np.zeros(1, np.int64), rounding * n
    best_size, best_total, scanned_at = 1, np.inf, np.inf
    # The held-out error is ragged, so the path goes well past its best point.
    while fit.size < min(fit.room, best_size * 4 // 3 + 24) and fit.total > floor:
        variance = fit.total / (n - fit.size)
        gains = _gains(factors, pool, fit.residuals) / variance
        # A scan is worth its cost once no candidate stands out from the best of so many by chance.
        if scan and fit.total < scanned_at / 2 and gains.max() < 2 * np.log(scan.n_terms) + 10:
            pool.add(scan.best_products(factors, fit.residuals))
            gains, scanned_at = _gains(factors, pool, fit.residuals) / variance, fit.total
        penalties = pool.penalties(chosen, fit.coef**2 * (n / variance))
        scores = gains * (n / (n - fit.size)) - penalties
        scores[chosen] = -np.inf
        # Rounds grow with the model, so that there are few, and each has some spare candidates.
        n_picks = min(6 + fit.size // 3, fit.room - fit.size)
        length = min(n_picks * 3 // 2 + 12, len(scores))
        shortlist = np.sort(np.argpartition(scores, -length)[-length:])
        columns = factors.columns(pool.terms[shortlist])
        picks = fit.extend(columns, penalties[shortlist], n_picks, floor)
        if not len(picks):
            break
        chosen = np.concatenate([chosen, shortlist[picks]])
        if not candidates.is_complete:
            pool.grow(chosen, len(picks))
        if fit.held_out_total <= best_total:
            best_size, best_total = fit.size, fit.held_out_total
    inverse, projections = fit.inverse.copy(), fit.projections
    later = np.cumsum(projections[:0:-1] ** 2)[::-1]
    totals = np.maximum(fit.total + np.append(later, 0), floor)
    steps = projections[:, None] * (inverse.T @ fit.columns[:, n:])
    leverages = ((inverse.T @ factors.probed(pool.terms[chosen])) ** 2).cumsum(axis=1).max(axis=2)
    held_out = y[n:] - steps.cumsum(axis=0)
    return Path(pool, chosen, inverse, projections, totals, held_out, leverages, n)


def _gains(factors: Factors, pool: Pool, residuals: np.ndarray) -> np.ndarray:
    gains = np.empty(len(pool.terms))
    loops.run(loops.correlate, factors.values, pool.terms, factors.scales, residuals, gains)
    return gains


class _GrowingFit:
    """Least squares on the first n rows, to which columns are appended.

    The residuals are recomputed from the data in every round, so that rounding in the triangular
    factor never limits how small they get.
    """

    def __init__(self, y: np.ndarray, n: int, room: int) -> None:
        self._y, self._n, self.room, self.size = y, n, room, 0
        self._columns, self._inverse = np.empty((room, len(y))), np.zeros((room, room))
        self._coef, self._projections, self._lengths = np.zeros((3, room))
        self.residuals = y[:n]
        self._resize(0)

    def extend(
        self, columns: np.ndarray, penalties: np.ndarray, most: int, floor: float
    ) -> np.ndarray:
        """Appends the best of these columns, one after another, and returns their places."""
        training = columns[:, : self._n]
        overlaps = training @ self.columns[:, : self._n].T @ self.inverse
        gram = training @ training.T
        squares = gram.diagonal().copy()
        gram -= overlaps @ overlaps.T
        # Below this, the running sum of squares has lost its digits.
        floor = max(floor, 1e-10 * self.total)
        state = np.array([self.total or 1, self._n - self.size, floor])
        picks, inverse = np.full(most, -1), np.zeros((most, most))
        dots = training @ self.residuals
        loops.run(loops.pick, gram, dots, squares, penalties, state, picks, inverse)
        picks = picks[picks >= 0]
        old, new = self.size, self.size + len(picks)
        self._columns[old:new], self._lengths[old:new] = columns[picks], np.sqrt(squares[picks])
        corner = self._inverse[old:new, old:new] = inverse[: len(picks), : len(picks)]
        self._inverse[:old, old:new] = self.inverse @ (overlaps[picks].T @ -corner)
        # For columns of length 1, the size of R's inverse is about the condition number.
        conditions = abs(self._inverse[:new, old:new]).T @ self._lengths[:new]
        picks = picks[np.logical_and.accumulate(conditions < _WORST_CONDITION)]
        self._resize(old + len(picks))
        return picks

    def _resize(self, size: int) -> None:
        """Fits the first columns, by one step of iterative refinement from the last fit."""
        self.size, self.columns = size, self._columns[:size]
        self.inverse = self._inverse[:size, :size]
        self.coef, self.projections = self._coef[:size], self._projections[:size]
        step = self.columns[:, : self._n] @ self.residuals @ self.inverse
        self.projections += step
        self.coef += self.inverse @ step
        residuals = self._y - self.coef @ self.columns
        self.residuals, held_out = residuals[: self._n], residuals[self._n :]
        self.total, self.held_out_total = self.residuals @ self.residuals, held_out @ held_out
