"""Which terms make a target's equation, judged from the triangular factor of all the candidates."""

from typing import Any

import numpy as np
from scipy import linalg, special

from polycore.fitting.equations.subsets import INDEPENDENT, Fit, Subsets

# Finite differences and smoothing leave smooth errors, whose traces are each under about 1% of the
# target's deviation. The weakest true terms of the usual test systems have 2% to 5%.
TOLERANCE = 0.01
# Those traces also tail off into the residuals. If even the weakest term is 300 times larger than
# these, the data are exact but for rounded digits, and all their terms are true.
_AS_GOOD_AS_EXACT = 300**2
_ODDS = 100  # against any term of a degree being true, beside the usual price of log(n)
_MOST_ELIMINATED = 512  # elimination takes cubic time, so larger starts are screened first
_LEVEL = 1e-3  # of the test for lack of fit: how often it may wrongly reject a sparse equation
_TOGETHER = 5  # times the tolerance: more than all the traces of a smooth error add up to


class Library:
    """The candidates of all targets, and the complete polynomial of each degree among them."""

    def __init__(self, factor: np.ndarray, degrees: list[int], n_rows: float) -> None:
        """`factor` has a unit or zero column for each term, by degree, and then for each target."""
        count, self._n_rows = len(degrees), n_rows
        self._columns, self._targets = factor[:, :count], factor[:, count:].T
        self.n_targets = len(self._targets)
        up_to_degree = np.searchsorted(degrees, degrees, side="right")
        self.prices = np.log(n_rows) + 2 * np.log(_ODDS * up_to_degree)
        r: Any = np.linalg.qr(factor, mode="r") if np.tril(factor, -1).any() else factor
        self._free = np.flatnonzero(abs(r.diagonal()[:count]) > INDEPENDENT)
        if len(self._free) < min(count, len(r)):
            r = np.linalg.qr(np.hstack([self._columns[:, self._free], self._targets.T]), mode="r")
        projections = r[:, -len(self._targets) :]
        # Row s has the targets' residual sums of squares on the first s independent columns.
        self._totals = np.pad(np.cumsum(projections[::-1] ** 2, axis=0)[::-1], [(0, 1), (0, 0)])
        sizes = np.unique(np.searchsorted(self._free, up_to_degree))[1:]
        self._sizes = sizes[sizes < n_rows]
        self._starts = [self._screened(r[:size, :size], projections[:size]) for size in self._sizes]

    def _screened(self, r: np.ndarray, projections: np.ndarray) -> np.ndarray:
        """By target: the columns of a complete polynomial from which elimination starts."""
        if len(r) <= _MOST_ELIMINATED:
            return np.ones(projections.T.shape, bool)
        inverse = linalg.lapack.dtrtri(r)[0]
        gains = (projections.T @ inverse.T) ** 2 / np.einsum("ij,ij->i", inverse, inverse)
        variances = self._totals[len(r), :, None] / (self._n_rows - len(r))
        return gains > np.maximum(np.log(self._n_rows) * variances, INDEPENDENT**2)

    def search(self, target: int, least_gain: float = 0) -> Subsets:
        return Subsets(self._columns, self._targets[target], self.prices, self._n_rows, least_gain)

    def sparse(self, target: int, tolerance: float | None) -> tuple[Subsets, Fit]:
        """The significant terms that also pass the tolerance, and the search that found them."""
        starts = [self._free[np.flatnonzero(each[target])] for each in self._starts]
        least_gain = self._least_gain(target, tolerance)
        search, tolerant = self.search(target), self.search(target, least_gain)
        if tolerance is not None:
            return tolerant, tolerant.best(starts)
        full = search.best(starts)
        if full.total <= full.floor:
            # Among exact fits of one size, only the prices may decide, and not their rounding.
            alike = self.search(target, 100 * full.floor)
            plainest = alike.improve(alike.fit(full.subset), may_add=False).subset
            return search, search.fit(plainest) if len(plainest) == len(full.subset) else full
        if (full.gains > min(2 * least_gain, _AS_GOOD_AS_EXACT * full.total)).all():
            return search, full
        short = tolerant.best([*starts, full.subset])
        # In a dense equation every term is a small share. So terms are dropped only if all of them
        # together matter clearly less than any one that stays.
        is_apart = (short.gains > 2 * (short.total - full.total)).all()
        return (tolerant, short) if is_apart else (search, full)

    def dense(self, target: int, sparse: Fit, tolerance: float | None) -> Fit | None:
        """A rival to a sparse fit, if an F test shows that a complete polynomial is much better.

        The prices assume that few terms are true. With few rows, or with many weak terms, they
        refuse terms that are plainly significant together. The rival is the complete polynomial,
        pruned by the ordinary Bayesian information criterion.
        """
        n, size = self._n_rows, len(sparse.subset)
        sizes = self._sizes[self._sizes > size]
        totals = np.maximum(self._totals[sizes, target], sparse.floor)
        gains, variances = np.maximum(sparse.total - totals, 0), totals / (n - sizes)
        chances = special.fdtrc(sizes - size, n - sizes, gains / (sizes - size) / variances)
        least_gain = _TOGETHER**2 * self._least_gain(target, tolerance)
        is_better = (chances < _LEVEL) & (gains - (sizes - size) * variances > least_gain)
        if not is_better.any():
            return None
        plain = Subsets(self._columns, self._targets[target], self.prices * 0 + np.log(n), n)
        complete = (plain.fit(self._free[:each]) for each in sizes[is_better])
        return plain.eliminate(min(complete, key=lambda fit: fit.cost))

    def _least_gain(self, target: int, tolerance: float | None) -> float:
        """The tolerance as a sum of squares. The first column is the constant."""
        return (TOLERANCE if tolerance is None else tolerance) ** 2 * self._totals[1, target]
