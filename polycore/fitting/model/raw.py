"""Coefficients in the user's units: which of them matter, how far they cancel, and their text."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting.passes import Pass, Rows, rows_in_tile
from polycore.polynomial.text import signed_sum

_EPSILON = np.finfo(np.float64).eps
# Coefficients count as faithful if rounding moves a prediction by less than this much of its scale.
FAITHFUL = 1e-6
# A term is left out if it adds less than these shares of y's spread and of every row's own size.
_NEGLIGIBLE, _NEGLIGIBLE_IN_A_ROW = 1e-11, 1e-8
_SPREAD_IN_SMALL_ROWS = 20  # as in normal data


class RowSizes(NamedTuple):
    """What a fit keeps in order to judge its terms row by row."""

    floor: np.ndarray  # (k,): no row's size counts as smaller
    typical: np.ndarray  # (k,): the size of a small row
    # (k, P): the largest ratio of each term to its row's size. Only skewed fits measure it.
    ratios: np.ndarray | None


def largest_ratios(terms: Basis, floor: np.ndarray) -> Pass:
    """Its state is `RowSizes.ratios`."""
    measure = partial(_largest_ratios, terms, floor)
    return Pass("sizes", measure, np.maximum, rows_in_tile(terms.n_terms))


def _largest_ratios(terms: Basis, floor: np.ndarray, rows: Rows) -> np.ndarray:
    sizes = terms.expand(abs(rows.x), out=np.empty((len(rows.x), terms.n_terms), order="F"))
    with np.errstate(all="ignore"):
        scales = np.maximum(abs(rows.y), floor).T
        return np.array([(sizes / scale[:, None]).max(axis=0) for scale in scales])


class RawPolynomial:
    """Polynomials in plain powers of the inputs, with `coef` shaped (k, P)."""

    def __init__(
        self,
        basis: Basis,
        coef: np.ndarray,
        x_range: np.ndarray,
        y_range: np.ndarray,
        row_sizes: RowSizes | None,
    ) -> None:
        self.basis, self.coef = basis, coef
        low, high = y_range
        with np.errstate(all="ignore"):
            spread = np.maximum(high - low, FAITHFUL * np.maximum(-low, high))
            spread = np.where(spread > 0, spread, 1)
            floor, typical, ratios = row_sizes or (spread, spread, None)
            largest = basis.expand(abs(x_range).max(axis=0))
            shares = _shares(coef, largest / spread[:, None])
            row_shares = _shares(coef, largest / floor[:, None] if ratios is None else ratios)
            self._matters = (shares > _NEGLIGIBLE) | (row_shares > _NEGLIGIBLE_IN_A_ROW)
            if ratios is None:
                scale = np.minimum(spread, _SPREAD_IN_SMALL_ROWS * typical)
                row_shares = _shares(coef, largest / scale[:, None])
            self._cancellation = np.maximum(shares, row_shares).sum(axis=1)

    @property
    def is_faithful(self) -> bool:
        """Whether the coefficients reproduce the predictions in float64."""
        return bool((self._cancellation * _EPSILON < FAITHFUL).all())

    def equations(self, names: list[str], digits: int | None) -> list[str]:
        """The right-hand side for each target, from the names of the terms."""
        sides = []
        constants = self.basis.plan.constant_columns
        names = ["" if at in constants else name for at, name in enumerate(names)]
        for coef, matters, cancellation in zip(
            self.coef, self._matters, self._cancellation, strict=True
        ):
            # Six digits of the predictions survive the cancellation.
            needed = digits or 6 + math.floor(math.log10(np.clip(cancellation, 1, 1e11)))
            sides.append(signed_sum(np.where(matters, coef, 0), names, needed))
        return sides


def _shares(coef: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    shares = abs(coef) * sizes
    # NaN is a coefficient and a term that left float64's range at opposite ends.
    return np.where(np.isnan(shares), np.inf, shares)
