"""The basis that a fit works in: the same polynomials as those asked for, better conditioned."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting.passes import Rows, Summary
from polycore.kernels.cpu import precise
from polycore.terms import domains
from polycore.terms.options import Options


class Frame(NamedTuple):
    basis: Basis  # of the mapped inputs; it has no domain, so one plan serves every fit
    domain: domains.Domain
    mapping: np.ndarray
    y_center: np.ndarray
    is_free: np.ndarray  # by term; the others repeat lower terms on this data, and stay 0

    @property
    def width(self) -> int:
        """The columns of the design."""
        return self.basis.n_terms + len(self.y_center)

    def design(self, rows: Rows) -> np.ndarray:
        """Weighted rows of the terms and the centered targets."""
        tile = self._tile(rows, self.basis.n_terms)
        t = np.subtract(rows.x, self.mapping[0], order="F")
        t -= self.mapping[1]
        t *= self.mapping[2]
        self.basis.expand(t, out=tile[:, : self.basis.n_terms])
        return _weigh(tile, rows)

    def rotated_design(self, directions: np.ndarray, rows: Rows) -> np.ndarray:
        """As `design`, with the terms @ directions, a square matrix."""
        tile, count = self.design(rows), len(directions)
        tile[:, :count] = (directions.T @ tile[:, :count].T).T
        return tile

    def combined_design(self, directions: np.ndarray, rows: Rows) -> np.ndarray:
        """As `design`, with the terms @ directions, computed to 32 digits before rounding."""
        count = directions.shape[1]
        tile, coef = self._tile(rows, count), np.concatenate([directions.T, 0 * directions.T])
        values = precise.precise_values(self.basis.plan, self._used_mapping(), rows.x, coef)
        tile[:, :count] = values[:, :count]
        return _weigh(tile, rows)

    def gradient(self, coef: np.ndarray, rows: Rows) -> precise.Pair:
        """(w * residuals).T @ terms in double-double."""
        w = rows.x[:0] if rows.w is None else rows.w
        shares = precise.precise_gradient(
            self.basis.plan, self._used_mapping(), rows.x, coef, rows.y, w
        )
        high, low = shares[:, : len(coef) // 2], shares[:, len(coef) // 2 :]
        while half := len(high) // 2:
            ends = high[-half:], low[-half:]
            high, low = high[:-half], low[:-half]
            high[:half], low[:half] = precise.add((high[:half], low[:half]), ends)
        return high[0], low[0]

    def _used_mapping(self) -> np.ndarray:
        return self.mapping[:, self.basis.plan.inputs]

    def _tile(self, rows: Rows, count: int) -> np.ndarray:
        tile = np.empty((len(rows.x), count + len(self.y_center)), order="F")
        np.subtract(rows.y, self.y_center, out=tile[:, count:])
        return tile


def _weigh(tile: np.ndarray, rows: Rows) -> np.ndarray:
    if rows.w is not None:
        tile *= np.sqrt(rows.w)
    return tile


def choose_frame(terms: Basis, summary: Summary) -> Frame:
    """Chebyshev's polynomials over the ranges, or for a ridge the powers of standardized inputs."""
    (low, high), can_shift = summary.x_range, _can_shift(terms.options)
    # An input with m values makes its powers from m on redundant.
    redundant_from = np.where(can_shift & (low == high), 1, np.inf)
    if summary.x_moments is None:
        size, family = np.maximum(-low, high), "chebyshev" if can_shift.all() else "power"
        redundant_from[can_shift & summary.is_binary & (low < high)] = 2
    else:
        _, mean, deviation = summary.x_moments
        low, high = mean - deviation, mean + deviation
        size, family = np.hypot(mean, deviation), "power"
    domain = domains.widened(np.where(can_shift, low, -size), np.where(can_shift, high, size))
    basis = Basis(**terms.arguments(), family=family)
    is_free = np.ones(terms.n_terms, bool)
    if np.isfinite(redundant_from).any():
        columns, factors = basis.plan.term_factors()
        inputs, exponents = basis.plan.factors[factors].T
        is_free[columns[exponents >= redundant_from[inputs]]] = False
    y_center = (summary.y_range / 2).sum(axis=0) * terms.options.include_bias
    return Frame(basis, domain, domains.mapping(*domain, np.float64), y_center, is_free)


def _can_shift(options: Options) -> np.ndarray:
    """By input: whether every term that holds it is also there with one less of it.

    Only then do the terms span the same polynomials once that input is shifted.
    """
    if options.degree is not None:
        return np.full(options.n_features, options.include_bias and options.degree[0] <= 1)
    present = {*(options.terms or ()), *[()] * options.include_bias}
    can_shift = np.ones(options.n_features, bool)
    for term in present:
        for column in set(term):
            can_shift[column] &= tuple((Counter(term) - Counter([column])).elements()) in present
    return can_shift
