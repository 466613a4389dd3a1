"""Noise in the inputs, as a rival explanation for terms.

If X is measured with noise, the best predictor is no longer the true equation f, and enough rows
make many false terms significant. The bias has a known shape. To first order, noise of variance v
in input j shifts the product of any term t with the residuals by -v (t' f' + t f'' / 2), summed
over the rows, with derivatives by that input. So a shorter equation wins if a few such variances
explain what the longer one's extra terms do.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from polycore.fitting.equations.subsets import Fit
from polycore.terms.options import Term

_MOST_CLAIMED = 2  # of the residuals' sum of squares: what the variances may imply, being estimates


class _Derivative(NamedTuple):
    """By one input: each of the columns `held` becomes `slopes` times the column `lowered`."""

    held: np.ndarray
    lowered: np.ndarray
    slopes: np.ndarray

    def of(self, coef: np.ndarray) -> np.ndarray:
        return np.bincount(self.lowered, self.slopes * coef[self.held], len(coef))

    def transposed(self, products: np.ndarray) -> np.ndarray:
        return np.bincount(self.held, self.slopes * products[self.lowered], len(products))


class InputNoise:
    def __init__(
        self, terms: list[Term], columns: np.ndarray, lengths: np.ndarray, free: np.ndarray
    ) -> None:
        """`columns` are the terms over their `lengths`, and those at `free` are independent."""
        self._terms, self._columns, self._free = terms, columns, free
        q, r = np.linalg.qr(columns[:, free])
        self._duals = q @ np.linalg.inv(r).T  # from products with those columns to a vector
        places, entries = {term: place for place, term in enumerate(terms)}, defaultdict(list)
        for place, term in enumerate(terms):
            for column in set(term):
                at = term.index(column)
                lowered = places[term[:at] + term[at + 1 :]]
                slope = term.count(column) * lengths[lowered] / lengths[place]
                entries[column].append((place, lowered, slope))
        self._derivatives = {
            column: _Derivative(*map(np.array, zip(*rows, strict=True)))
            for column, rows in entries.items()
        }

    def unexplained(self, fit: Fit) -> float:
        """The fit's residual sum of squares, less what noise in its inputs can account for."""
        coef = np.zeros(len(self._terms))
        coef[fit.subset] = fit.coef
        inputs = sorted({column for place in fit.subset for column in self._terms[place]})
        biases, claims = np.empty((len(fit.residuals), len(inputs))), np.empty(len(inputs))
        for at, column in enumerate(inputs):
            derivative = self._derivatives[column]
            first = derivative.of(coef)
            slope, curvature = self._columns @ first, self._columns @ derivative.of(first)
            products = derivative.transposed(slope @ self._columns)[self._free]
            biases[:, at], claims[at] = -self._duals @ products - curvature / 2, slope @ slope
        biases -= fit.q @ (fit.q.T @ biases)
        # In these units, a coefficient is the part of the residual sum that its input's noise adds.
        biases = biases[:, claims > 0] / claims[claims > 0]
        while ((parts := np.linalg.lstsq(biases, fit.residuals)[0]) < 0).any():
            biases = np.delete(biases, parts.argmin(), axis=1)
        if parts.sum() > _MOST_CLAIMED * fit.total:
            parts *= _MOST_CLAIMED * fit.total / parts.sum()
        return float(np.sum((fit.residuals - biases @ parts) ** 2))
