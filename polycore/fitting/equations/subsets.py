"""Stepwise regression: the best subset of nearly dependent columns, by local search.

A subset's cost is the logarithm of its residual sum of squares plus a price for each column, as in
the extended Bayesian information criterion (Chen and Chen, 2008). So no scaling of a column or of
the target changes the choice. Forward selection alone would be misled here, because a high power
often resembles the target more than any true term does. The search therefore also starts with
backward elimination from whole polynomials.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# A unit column that is closer than this to the span of others differs from it only by rounding.
INDEPENDENT = 1e-13
# Residuals below this share of the coefficients' total size are rounding, with a margin of 100.
_ROUNDING = 3e-14
# Each move costs a QR decomposition, so beyond this size backward elimination alone decides.
_MOST_IMPROVED = 128
_OVERSHOOT = 8  # columns added beyond a local optimum, to see past it


class Fit(NamedTuple):
    """Least squares on a subset, whose columns are Q R."""

    subset: np.ndarray
    q: np.ndarray
    inverse: np.ndarray  # of R
    projections: np.ndarray  # of the target on Q
    residuals: np.ndarray
    total: float  # their sum of squares
    floor: float  # the total that rounding explains
    cost: float

    @property
    def coef(self) -> np.ndarray:
        return self.inverse @ self.projections

    @property
    def gains(self) -> np.ndarray:
        """How much the sum of squares would rise without each column."""
        return self.coef**2 / np.einsum("ij,ij->i", self.inverse, self.inverse)


class Subsets:
    """The search for one target."""

    def __init__(
        self,
        columns: np.ndarray,
        target: np.ndarray,
        prices: np.ndarray,
        n_rows: float,
        least_gain: float = 0,
    ) -> None:
        """Unit or zero `columns`, (m, P), and a unit `target`, which stand for `n_rows` rows.

        `prices` rise with the degree. Each is the squared t statistic that a column must reach.
        However small the noise, a column must also lower the sum of squares by about `least_gain`.
        """
        self._columns, self._target, self._prices = columns, target, prices
        # This is the sum of squares of a noise in which that gain would be just significant.
        self._padding = least_gain * n_rows / prices[-1]
        self._most = min(int(n_rows) - 1, *columns.shape)
        # By size: what turns a price into a fall of the logarithm, for Student's t and few rows.
        sizes = np.arange(1, self._most + 1)
        self._rates = np.append(0, np.cumsum(1 / (n_rows - sizes - 0.5)) / sizes)

    def best(self, starts: list[np.ndarray]) -> Fit:
        """The cheapest subset found from none, and from each of these independent sets."""
        fits = [self.eliminate(self.fit(start)) for start in starts if len(start) <= self._most]
        fits.append(self.fit(np.empty(0, np.int64)))
        if len((best := _cheapest(fits)).subset) > _MOST_IMPROVED:
            return best
        best = _cheapest(map(self.improve, fits))
        while (other := self.improve(self.eliminate(self._overshoot(best)))).cost < best.cost:
            best = other
        return best

    def fit(self, subset: np.ndarray) -> Fit:
        subset = np.sort(subset)
        q, r = np.linalg.qr(self._columns[:, subset])
        inverse, projections = np.linalg.inv(r), self._target @ q
        residuals = self._target - q @ projections
        residuals -= q @ (residuals @ q)
        total = residuals @ residuals
        floor = (_ROUNDING * max(abs(inverse @ projections).sum(), 1)) ** 2
        cost = self._cost(total, floor, self._prices[subset].sum(), len(subset))
        return Fit(subset, q, inverse, projections, residuals, total, floor, float(cost))

    def _cost(
        self, total: np.ndarray | float, floor: float, price: np.ndarray | float, size: int
    ) -> np.ndarray:
        return np.log(np.maximum(total, floor) + self._padding) + price * self._rates[size]

    def improve(self, fit: Fit, may_add: bool = True) -> Fit:
        """Adds, drops or swaps one column at a time, while that lowers the cost."""
        while True:
            moved = _cheapest([fit, *map(self.fit, self._moves(fit, may_add))])
            if moved is fit:
                return fit
            fit = moved

    def _moves(self, fit: Fit, may_add: bool) -> list[np.ndarray]:
        """The subsets after the most promising addition, drop and swap."""
        subset, total, size = fit.subset, fit.total, len(fit.subset)
        overlaps, squares, dots = self._projected(fit)
        moves = self._addition(fit, squares, dots) if may_add else []
        if not size:
            return moves
        # Row i is the direction that leaves the span with column i.
        leaving = fit.inverse / np.linalg.norm(fit.inverse, axis=1, keepdims=True)
        lost, shared = (leaving @ fit.projections)[:, None], leaving @ overlaps
        others = (self._prices[subset].sum() - self._prices[subset])[:, None]
        dropped = self._cost(total + lost**2, fit.floor, others, size - 1).argmin()
        moves.append(np.delete(subset, dropped))
        # Written so that nothing cancels when a column merely replaces its twin.
        room = squares + shared**2
        totals = total * room - dots**2 + lost**2 * squares - 2 * dots * shared * lost
        totals /= np.maximum(room, INDEPENDENT**2)
        costs = self._cost(totals, fit.floor, others + self._prices, size)
        costs[room <= INDEPENDENT**2], costs[:, subset] = np.inf, np.inf
        place, column = np.unravel_index(costs.argmin(), costs.shape)
        if costs[place, column] < np.inf:
            moves.append(np.append(np.delete(subset, place), column))
        return moves

    def _projected(self, fit: Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each column's products with Q, square outside Q, and product with the residuals."""
        overlaps = fit.q.T @ self._columns
        squares = 1 - np.einsum("ij,ij->j", overlaps, overlaps)
        close = np.flatnonzero((squares < 1e-6) | (squares == 1))  # nearly inside, or maybe zero
        outside = self._columns[:, close] - fit.q @ overlaps[:, close]
        squares[close] = np.einsum("ij,ij->j", outside, outside)
        return overlaps, squares, fit.residuals @ self._columns

    def _addition(self, fit: Fit, squares: np.ndarray, dots: np.ndarray) -> list[np.ndarray]:
        """The subset with the most promising column more, if there is one."""
        size, free = len(fit.subset), np.flatnonzero(squares > INDEPENDENT**2)
        if size == self._most or not len(free):
            return []
        totals = fit.total - dots[free] ** 2 / squares[free]
        costs = self._cost(totals, max(fit.floor, 1e-14 * fit.total), self._prices[free], size + 1)
        return [np.append(fit.subset, free[costs.argmin()])]

    def _overshoot(self, fit: Fit) -> Fit:
        for _ in range(_OVERSHOOT + len(fit.subset)):
            for subset in self._addition(fit, *self._projected(fit)[1:]):
                fit = self.fit(subset)
        return fit

    def eliminate(self, fit: Fit) -> Fit:
        """Backward elimination: drops the least useful column again and again.

        It returns the cheapest stage. A large subset is left as soon as its cost rises.
        """
        subset, inverse, total = fit.subset, fit.inverse, fit.total
        best, lowest = subset, fit.cost
        while len(subset):
            lengths = np.sqrt(np.einsum("ij,ij->i", inverse, inverse))
            totals = total + (inverse @ fit.projections / lengths) ** 2
            others = self._prices[subset].sum() - self._prices[subset]
            costs = self._cost(totals, fit.floor, others, len(subset) - 1)
            place = costs.argmin()
            leaving, stays = inverse[place] / lengths[place], np.arange(len(subset)) != place
            subset, inverse, total = subset[stays], inverse[stays], totals[place]
            inverse -= np.outer(inverse @ leaving, leaving)
            if costs[place] < lowest:
                best, lowest = subset, costs[place]
            elif len(subset) > 4 * _MOST_IMPROVED:
                break
        return self.fit(best)


def _cheapest(fits: Iterable[Fit]) -> Fit:
    return min(fits, key=lambda fit: fit.cost)
