"""The values and derivatives of polynomials, each accurate beside its own size.

A value is first computed in float64. One that comes out far smaller than the terms that it sums is
computed again in double-double, and then in decimals if the coefficients have that many digits.
"""

from decimal import Decimal
from functools import cached_property, reduce

import numpy as np
from scipy import sparse

from polycore import operations
from polycore.arrays.spaces import HOST
from polycore.basis import Basis
from polycore.fitting.model import decimals, rewriting
from polycore.fitting.model.decimals import Wide
from polycore.kernels.cpu import precise
from polycore.kernels.interface import Direction, Terms

# Beside the sum of its terms' sizes, the smallest value that keeps ten digits.
_FLOAT_REACH, _PAIR_REACH = 1e-6, 1e-21
_UNDERFLOW = 1e-290  # below this, a pair loses digits
_DECIMAL_VALUES = 2**16  # in a block
_FEW_INPUTS, _MOST_WEIGHTS = 12, 2**18  # for derivatives as polynomials of their own


class Polynomials:
    """k polynomials over one basis."""

    def __init__(
        self, basis: Basis, coef: np.ndarray, x_range: np.ndarray, wide: Wide | None = None
    ) -> None:
        """`coef` is double-double, (2k, P), and `wide` has any further digits of it.

        `x_range`, (2, d), is where most points are expected. Only plain powers can be wide.
        """
        self.plan, self.coef, self.x_range, self.wide = basis.plan, coef, x_range, wide
        self._high = np.ascontiguousarray(coef[: len(coef) // 2])
        self._is_power = basis.options.family == "power"
        self._mapping = rewriting.mapping_of(self.plan)
        self._derivatives: dict[tuple[int, ...], tuple[list[int], Polynomials]] = {}
        self._all_derivatives: dict[int, Polynomials | None] = {}
        self._derivative_floors: dict[int, np.ndarray] = {}
        with np.errstate(all="ignore"):
            low, high = x_range[:, self.plan.inputs]
            corner = x_range[0].copy()
            corner[self.plan.inputs] = np.where(low / 2 + high / 2 < self._mapping[0], low, high)
            sizes = abs(basis.expand(corner))
            # About the most that each term adds on the ranges.
            self.shares = abs(self._high) * (sizes if self._is_power else np.maximum(sizes, 1))
            self._floors = _FLOAT_REACH * self.shares.sum(axis=1)

    def values(self, x: np.ndarray, cancels: bool = False) -> np.ndarray:
        """(n, d) float64 -> (n, k). With `cancels`, float64 is not tried."""
        if cancels and len(x):
            return self._precise_values(x)
        out = operations.evaluate(HOST, Terms(self.plan, x), self._high)
        rows = precise.rows_below(out, self._floors)
        if self._is_power and len(rows):
            rows = rows[_any(~_reaches(out[rows], _FLOAT_REACH * self._sizes(x[rows])))]
        if len(rows):
            out[rows] = self._precise_values(x[rows])
        return out

    def _sizes(self, x: np.ndarray) -> np.ndarray:
        """For plain powers: each value's sum of the sizes of its terms."""
        t, inputs = np.zeros(x.shape), self.plan.inputs
        with np.errstate(all="ignore"):
            t[:, inputs] = abs((x[:, inputs] - self._mapping[0]) * self._mapping[2])
            t[:, inputs] += abs(self._mapping[1] * self._mapping[2])
            weights = abs(self._high) + (self.wide is not None) * _UNDERFLOW
            sizes = operations.evaluate(HOST, Terms(self._unmapped.plan, t), weights)
            return sizes + _UNDERFLOW * weights.sum(axis=1)

    @cached_property
    def _unmapped(self) -> Basis:
        options = self.plan.options
        return rewriting.basis_of(options.n_features, rewriting.terms_of(self.plan))

    def _precise_values(self, x: np.ndarray) -> np.ndarray:
        check_finite(x)
        out = precise.precise_values(self.plan, self._mapping, x, self.coef)[:, : len(self._high)]
        if self.wide is None:
            # Where a pair overflows it is NaN, and float64 has the sign.
            if len(rows := np.flatnonzero(_any(np.isnan(out)))):
                out[rows] = operations.evaluate(HOST, Terms(self.plan, x[rows]), self._high)
        elif len(rows := np.flatnonzero(_any(~_reaches(out, _PAIR_REACH * self._sizes(x))))):
            out[rows] = self._wide_values(x[rows], self.wide)
        return out

    def residuals(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """y less the values, (n, k), subtracted before they are rounded."""
        if self.wide is not None:
            return -self._wide_values(x, self.wide, y)
        high, low = np.hsplit(precise.precise_values(self.plan, self._mapping, x, self.coef), 2)
        return y - high - low

    def _wide_values(self, x: np.ndarray, wide: Wide, less: np.ndarray | None = None) -> np.ndarray:
        out, step = np.empty((len(x), len(wide.values))), _DECIMAL_VALUES // self.plan.n_terms + 1
        with decimals.precision(wide.digits), np.errstate(all="ignore"):
            for start in range(0, len(x), step):
                span = slice(start, start + step)
                t = x[span].astype(object)
                t[:, self.plan.inputs] = decimals.mapped(self._mapping, x[span, self.plan.inputs])
                values = decimals.expand(self.plan, t) @ wide.values.T
                out[span] = values if less is None else values - decimals.from_floats(less[span])
        return out

    def derivatives(self, x: np.ndarray, order: int, cancels: bool = False) -> np.ndarray:
        """(n, d) float64 -> (n, k, d) for order 1, or (n, k, d, d) for order 2."""
        (n, d), k = x.shape, len(self._high)
        if order not in self._all_derivatives:
            self._all_derivatives[order] = self._as_polynomials(order)
        if polynomials := self._all_derivatives[order]:
            # A bad value in any input that a term holds shows in the output.
            if len(polynomials.plan.inputs) < d:
                check_finite(x)
            return polynomials.values(x, cancels).reshape(n, k, *[d] * order)
        check_finite(x)
        if order not in self._derivative_floors:
            self._derivative_floors[order] = self._floors_of_derivatives(order)
        floors = self._derivative_floors[order]
        if cancels:
            out, suspects = np.zeros((n, *floors.shape)), np.arange(n)
            doubtful = np.broadcast_to(floors != 0, out.shape)
        else:
            out = self._float_derivatives(x, order)
            suspects = precise.rows_below(out.reshape(n, floors.size), floors.ravel())
            if not len(suspects):
                return out
            doubtful = ~_reaches(out[suspects], floors)
        for by in np.argwhere(doubtful.any(axis=0).any(axis=0)).tolist():
            if by[0] <= by[-1]:
                rows = suspects[_any(_entry(doubtful, by))]
                inputs, derivative = self._derivative(tuple(by))
                values = derivative.values(x[rows[:, None], inputs], cancels)
                _entry(out, by)[rows] = _entry(out, by[::-1])[rows] = values
        return out

    def _float_derivatives(self, x: np.ndarray, order: int) -> np.ndarray:
        """By the core's reverse sweep, along each axis in turn for order 2."""
        (n, d), ones = x.shape, np.broadcast_to(1.0, (len(x), 1))

        def gradient(target: int, *directions: Direction) -> np.ndarray:
            terms, weights = Terms(self.plan, x, None, directions), self._high[target, None]
            return operations.evaluate_gradients(HOST, terms, weights, ones, for_weights=False)[0]

        if order == len(self._high) == 1:
            return gradient(0)[:, None]
        out = np.zeros((n, len(self._high), *[d] * order))
        for target in range(len(self._high)):
            if order == 1:
                out[:, target] = gradient(target)
                continue
            for column in self.plan.inputs.tolist():
                along = Direction(np.broadcast_to(np.eye(1, d, column), x.shape))
                row = gradient(target, along)[:, column:]
                out[:, target, column, column:] = out[:, target, column:, column] = row
        return out

    def _floors_of_derivatives(self, order: int) -> np.ndarray:
        """As `_floors`. A derivative that is 0 everywhere gets 0, and no other does."""
        plan, (terms, rows) = self.plan, self.plan.term_factors()
        inputs, exponents = plan.factors[rows].T
        reach = np.ones(plan.n_features)
        with np.errstate(all="ignore"):
            reach[plan.inputs] = abs(self.x_range[:, plan.inputs] - self._mapping[0]).max(axis=0)
            if not self._is_power:
                reach[plan.inputs] = np.maximum(reach[plan.inputs], 1 / self._mapping[2])
            # Markov's inequality bounds the slope of a factor by its size.
            growth = (
                exponents ** (1.0 if self._is_power else 2.0) / np.where(reach, reach, 1)[inputs]
            )
            shape = plan.n_features, plan.n_terms
            slopes = sparse.csr_array((growth, (inputs, terms)), shape)
            is_held = self._high != 0 if self.wide is None else self.wide.values != 0
            shares = np.where(is_held, _FLOAT_REACH * self.shares + _UNDERFLOW, 0)
            if order == 1:
                return (slopes @ shares.T).T
            floors = np.array([((slopes * share) @ slopes.T).toarray() for share in shares])
            curved = sparse.csr_array((growth**2 * (exponents > 1), (inputs, terms)), shape)
            every = np.arange(plan.n_features)
            floors[:, every, every] = (curved @ shares.T).T
            return floors

    @cached_property
    def decimal_coef(self) -> Wide:
        return decimals.from_pairs(self.coef) if self.wide is None else self.wide

    @cached_property
    def as_sum(self) -> rewriting.Sum:
        return dict(zip(rewriting.terms_of(self.plan), self.decimal_coef.values.T, strict=True))

    @cached_property
    def _by_input(self) -> dict[int, rewriting.Sum]:
        return rewriting.by_input(self.as_sum)

    def _as_polynomials(self, order: int) -> "Polynomials | None":
        """All derivatives as polynomials on one basis, the fastest way while that is small."""
        if (d := self.plan.n_features) > _FEW_INPUTS**order:
            return None
        sums = [self.as_sum]
        for _ in range(order):
            parts = map(rewriting.by_input, sums)
            sums = [self._slope(part.get(j, {}), j) for part in parts for j in range(d)]
        if len(sums) * len(self._high) * len(set().union(*sums)) > _MOST_WEIGHTS:
            return None
        return self._polynomials(sums, list(range(d)))

    def _derivative(self, by: tuple[int, ...]) -> tuple[list[int], "Polynomials"]:
        """The inputs that a derivative holds, and the derivative as a polynomial of only those."""
        if by not in self._derivatives:
            derivative = reduce(self._slope, by, self._by_input.get(by[0], {}))
            inputs = sorted({column for term in derivative for column, _ in term}) or [by[0]]
            self._derivatives[by] = inputs, self._polynomials([derivative], inputs)
        return self._derivatives[by]

    def _slope(self, polynomial: rewriting.Sum, column: int) -> rewriting.Sum:
        if not (highest := max((dict(term).get(column, 0) for term in polynomial), default=0)):
            return {}
        gain = self._mapping[2, np.searchsorted(self.plan.inputs, column)]
        with decimals.precision(self.decimal_coef.digits):
            rule = rewriting.slope_rule(self.plan.options.family, highest, Decimal(gain))
            return rewriting.apply_rule(polynomial, column, rule)

    def _polynomials(self, sums: list[rewriting.Sum], inputs: list[int]) -> "Polynomials":
        """For each target, each of these sums, as a polynomial of these inputs in this family."""
        options, places = self.plan.options, {column: at for at, column in enumerate(inputs)}
        terms = sorted(set().union(*sums), key=rewriting.graded_order) or [()]
        basis = rewriting.basis_of(
            len(inputs),
            (tuple((places[column], e) for column, e in term) for term in terms),
            family=options.family,
            domain=options.domain and [[ends[j] for j in inputs] for ends in options.domain],
        )
        zeros = np.full(len(self._high), Decimal(0))
        coef = np.array([[each.get(term, zeros) for each in sums] for term in terms])
        wide = Wide(coef.T.reshape(-1, len(terms)), self.decimal_coef.digits)
        return Polynomials(
            basis, decimals.to_pairs(wide), self.x_range[:, inputs], self.wide and wide
        )


def check_finite(x: np.ndarray) -> None:
    if not np.isfinite(x).all():
        raise ValueError("X contains NaN or infinity, expected finite values")


def _entry(derivatives: np.ndarray, by: list[int]) -> np.ndarray:
    """An (n, k) view of one derivative."""
    return derivatives[..., by[0]] if len(by) == 1 else derivatives[..., by[0], by[1]]


def _reaches(values: np.ndarray, floors: np.ndarray) -> np.ndarray:
    sizes = abs(values)
    return (sizes >= floors) & (sizes < np.inf)


def _any(flags: np.ndarray) -> np.ndarray:
    """Along the rows. NumPy takes several times as long to reduce a single column."""
    return flags[:, 0] if flags.shape[1] == 1 else np.logical_or.reduce(flags, axis=1)
