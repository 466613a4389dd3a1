"""The best subset of nearly dependent columns, found by local search from several starts.

A subset's cost is the logarithm of its residual sum of squares plus a price for each column, so
no scaling of a column or of the target changes the choice. Adding terms alone would be misled
here: a high power often resembles the target more than any true term does.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_INDEPENDENT = 1e-13  # the least distance of a unit column from the span of the others
_ROUNDING = 3e-14  # of the coefficients' total size: residuals below it count as zero
_LIKE_ROUNDING = 100  # between the sums of squares that rounding leaves in like fits
_MOST_ELIMINATED = 512  # columns in a start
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


class Subsets:
    def __init__(
        self, columns: np.ndarray, target: np.ndarray, prices: np.ndarray, n_rows: float
    ) -> None:
        """Unit or zero `columns`, (m, P), and a unit `target`, which stand for `n_rows` rows.

        `prices` rise with the degree. Each is the squared t statistic that a column must reach.
        """
        self._columns, self._target, self._prices = columns, target, prices
        self._least_floor = 0.0
        self._most = min(int(n_rows) - 1, *columns.shape)
        # By size: what turns a price into a fall of the logarithm, for Student's t and few rows.
        sizes = np.arange(1, self._most + 1)
        self._rates = np.append(0, np.cumsum(1 / (n_rows - sizes - 0.5)) / sizes)
        # By size: the lowest sum of squares that any elimination has met, and its subset.
        self._lowest: dict[int, tuple[float, np.ndarray]] = {}

    def best(self, starts: list[np.ndarray]) -> Fit:
        """The cheapest subset found from none, and from each of these independent sets."""
        usable = [s for s in starts if len(s) <= min(self._most, _MOST_ELIMINATED)]
        fits = [self.improve(self._eliminate(self.fit(start))) for start in usable]
        best = min([self.improve(self.fit(np.empty(0, np.int64))), *fits], key=lambda f: f.cost)
        while (other := self.improve(self._eliminate(self._overshoot(best)))).cost < best.cost:
            best = other
        return self._plainest(best) if best.total <= best.floor else best

    def _plainest(self, exact: Fit) -> Fit:
        """Among exact fits of one size, only the prices may decide, and not their rounding."""
        alike = copy.copy(self)
        alike._least_floor = _LIKE_ROUNDING * exact.floor
        subset = alike.improve(alike.fit(exact.subset), may_add=False).subset
        return self.fit(subset) if len(subset) == len(exact.subset) else exact

    def shortened(self, best: Fit, unexplained: Callable[[Fit], float]) -> Fit:
        """A smaller subset met by `best`, if a rival explanation makes up for what it lacks.

        `unexplained` is a fit's sum of squares after that explanation. It costs more than any one
        column, so that it never stands in for a single true one.
        """
        winner, lowest = best, best.cost
        for size in sorted(self._lowest.keys() & range(1, len(best.subset))):
            fit = self.fit(self._lowest[size][1])
            price = self._prices[fit.subset].sum() + 1.5 * self._prices[-1]
            cost = float(self._cost(unexplained(fit), fit.floor, price, size + 1))
            if cost < lowest:
                winner, lowest = fit, cost
        return winner

    def fit(self, subset: np.ndarray) -> Fit:
        subset = np.sort(subset)
        q, r = np.linalg.qr(self._columns[:, subset])
        inverse, projections = np.linalg.inv(r), self._target @ q
        residuals = self._target - q @ projections
        residuals -= q @ (residuals @ q)
        total = residuals @ residuals
        floor = max((_ROUNDING * max(abs(inverse @ projections).sum(), 1)) ** 2, self._least_floor)
        cost = self._cost(total, floor, self._prices[subset].sum(), len(subset))
        return Fit(subset, q, inverse, projections, residuals, total, floor, float(cost))

    def _cost(
        self, total: np.ndarray | float, floor: float, price: np.ndarray | float, size: int
    ) -> np.ndarray:
        return np.log(np.maximum(total, floor)) + price * self._rates[size]

    def improve(self, fit: Fit, may_add: bool = True) -> Fit:
        """Adds, drops or swaps one column at a time, while that lowers the cost."""
        while True:
            moved = min(map(self.fit, self._moves(fit, may_add)), key=lambda f: f.cost, default=fit)
            if not moved.cost < fit.cost:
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
        totals /= np.maximum(room, _INDEPENDENT**2)
        costs = self._cost(totals, fit.floor, others + self._prices, size)
        costs[room <= _INDEPENDENT**2], costs[:, subset] = np.inf, np.inf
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
        size, free = len(fit.subset), np.flatnonzero(squares > _INDEPENDENT**2)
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

    def _eliminate(self, fit: Fit) -> Fit:
        """Drops the least useful column again and again, and returns the cheapest stage."""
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
            if total < self._lowest.get(len(subset), (np.inf,))[0]:
                self._lowest[len(subset)] = total, subset
            if costs[place] < lowest:
                best, lowest = subset, costs[place]
        return self.fit(best)


def independent(columns: np.ndarray) -> np.ndarray:
    """Of the first unit or zero columns, the places of those that earlier ones do not span."""
    distances = np.diag(np.linalg.qr(columns[:, :_MOST_ELIMINATED], mode="r"))
    return np.flatnonzero(abs(distances) > _INDEPENDENT)
