"""The values and derivatives of a fit, each accurate beside its own size.

They are computed in float64, by `Polynomial`'s code. One that comes out far smaller than the terms
that it sums has lost digits, and is computed again from the coefficients' further digits.
"""

from functools import cached_property

import numpy as np

from polycore import operations
from polycore.arrays.spaces import HOST
from polycore.fitting.model.extended import UNDERFLOW, ExtendedPolynomial
from polycore.kernels.cpu import precise
from polycore.polynomial import Polynomial

_FLOAT_REACH = 1e-6  # beside the sum of its terms' sizes, the smallest value that keeps ten digits


class Evaluation:
    """The orders 0, 1 and 2 give the shapes (n, k), (n, k, d) and (n, k, d, d)."""

    def __init__(self, exact: ExtendedPolynomial, x_range: np.ndarray) -> None:
        """`x_range`, (2, d), is where most points are expected."""
        self._exact, self._basis, self._x_range = exact, exact.basis, x_range
        self._is_power = exact.basis.options.family == "power"
        self._skips_inputs = len(exact.basis.plan.inputs) < exact.basis.n_features
        self._floors: dict[int, np.ndarray] = {}

    def at(self, x: np.ndarray, order: int, cancels: bool) -> np.ndarray:
        """For (n, d) float64. With `cancels`, float64 is not tried."""
        # Otherwise a bad input shows in the values, which are far fewer to check.
        if order or self._skips_inputs:
            check_finite(x)
        if order and not self._exact.has_derivatives:
            return self._in_float64(x, order)
        floors = self._floors_of(order)
        if cancels:
            out, rows = np.zeros((len(x), *floors.shape)), np.arange(len(x))
            is_lost = np.broadcast_to(floors != 0, out.shape)
        else:
            out = self._in_float64(x, order)
            rows = precise.rows_below(out.reshape(len(x), floors.size), floors.ravel())
            if not len(rows):
                return out
            # Powers are small together with their inputs, so a small value may be right after all.
            if self._is_power:
                floors = _FLOAT_REACH * self._sizes(x[rows], order)
            is_lost = ~((abs(out[rows]) >= floors) & np.isfinite(out[rows]))
        check_finite(x[rows])
        # Each derivative is computed again for all targets at once.
        is_redone, by_entry = np.asarray(is_lost.any(axis=1)), np.moveaxis(out, (0, 1), (-2, -1))
        for by in map(tuple, np.argwhere(is_redone.any(axis=0)).tolist()):
            if by == tuple(sorted(by)):
                at = rows[np.moveaxis(is_redone, 0, -1)[by]]
                by_entry[by][at] = by_entry[by[::-1]][at] = self._precise_values(x[at], by)
        return out

    def _in_float64(self, x: np.ndarray, order: int, of_sizes: bool = False) -> np.ndarray:
        if not order:
            # This compiles only for many rows, so a search over bases builds nothing.
            weights = abs(self._exact.high) if of_sizes else self._exact.high
            return operations.evaluate(HOST, self._basis.terms_at(x), weights)
        polynomial = self._of_sizes if of_sizes else self._polynomial
        return polynomial.jacobian(x) if order == 1 else polynomial.hessian(x)

    def _precise_values(self, x: np.ndarray, by: tuple[int, ...]) -> np.ndarray:
        inputs, derivative = self._exact.derivative(by)
        out = derivative.precise_values(x := x[:, inputs])
        # Where a pair overflows it is NaN, and float64 has the sign.
        if (is_nan := np.isnan(out)).any():
            at = derivative.basis.terms_at(x)
            out[is_nan] = operations.evaluate(HOST, at, derivative.high)[is_nan]
        return out

    @cached_property
    def _polynomial(self) -> Polynomial:
        return Polynomial(self._basis, self._exact.high.T)

    @cached_property
    def _of_sizes(self) -> Polynomial:
        """The sizes of the coefficients. One that underflowed is small, and not absent."""
        exact = self._exact
        is_held = exact.high != 0 if exact.wide is None else exact.wide.values != 0
        return Polynomial(self._basis, (abs(exact.high) + is_held * UNDERFLOW).T)

    def _sizes(self, x: np.ndarray, order: int) -> np.ndarray:
        """The sum of the sizes of the terms in each result, for powers or at a domain's corner."""
        inputs, center = self._basis.plan.inputs, self._exact.mapping[0]
        mirrored = x.copy()
        with np.errstate(all="ignore"):
            mirrored[:, inputs] = center + abs(x[:, inputs] - center)
        return self._in_float64(mirrored, order, of_sizes=True)

    @cached_property
    def _corner(self) -> np.ndarray:
        """(1, d): the ends of the ranges where the terms, and their derivatives, are largest."""
        inputs, (center, _, gain) = self._basis.plan.inputs, self._exact.mapping
        corner = self._x_range[:1].copy()
        with np.errstate(all="ignore"):
            reach = abs(self._x_range[:, inputs] - center).max(axis=0)
            corner[:, inputs] = center + np.maximum(reach, (not self._is_power) / abs(gain))
        return corner

    @cached_property
    def largest_sums(self) -> np.ndarray:
        """(k,): about the most that the sizes of the terms add up to on the ranges."""
        with np.errstate(all="ignore"):
            sizes = abs(self._basis.expand(self._corner[0]))
            return abs(self._exact.high) @ np.maximum(sizes, not self._is_power)

    def _floors_of(self, order: int) -> np.ndarray:
        """The least results that need no check. A derivative that is 0 everywhere gets 0."""
        if order not in self._floors:
            sums = self._sizes(self._corner, order)[0] if order else self.largest_sums + UNDERFLOW
            self._floors[order] = _FLOAT_REACH * sums
        return self._floors[order]


def check_finite(x: np.ndarray) -> None:
    if not np.isfinite(x).all():
        raise ValueError("X contains NaN or infinity, expected finite values")
