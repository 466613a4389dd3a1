"""Polynomials whose coefficients have more digits than float64, for values whose terms cancel."""

from decimal import Decimal
from functools import cached_property, reduce

import numpy as np

from polycore.basis import Basis
from polycore.fitting.model import decimals, rewriting
from polycore.fitting.model.decimals import Wide
from polycore.kernels.cpu import precise

# Beside the sum of its terms' sizes, the smallest value of which double-double keeps ten digits.
_PAIR_REACH = 1e-21
UNDERFLOW = 1e-290  # below this, the low part of a pair loses digits
_DECIMAL_VALUES = 2**16  # in a block of rows


class ExtendedPolynomial:
    """k polynomials over one basis."""

    def __init__(self, basis: Basis, coef: np.ndarray, wide: Wide | None = None) -> None:
        """`coef` is double-double, (2k, P). For plain powers, `wide` may give further digits."""
        self.basis, self.coef, self.wide = basis, coef, wide
        self.high, self.mapping = coef[: len(coef) // 2], rewriting.mapping_of(basis)
        self._derivatives: dict[tuple[int, ...], tuple[list[int], ExtendedPolynomial]] = {}

    def precise_values(self, x: np.ndarray, less: np.ndarray | float = 0.0) -> np.ndarray:
        """(n, d) float64 -> (n, k). `less` is subtracted before the values are rounded."""
        high, low = precise.values(self.basis.plan, self.mapping, x, self.coef)
        with np.errstate(all="ignore"):
            out = high - less + low
            if self.wide is not None:
                is_lost = ~(abs(out) >= _PAIR_REACH * self._sizes(x)) | np.isinf(out)
                rows = np.flatnonzero(is_lost.any(axis=1))
                out[rows] = self._wide_values(x[rows], np.broadcast_to(less, out.shape)[rows])
        return out

    def _sizes(self, x: np.ndarray) -> np.ndarray:
        """For plain powers: each value's sum of the sizes of its terms."""
        t, inputs, (center, residue, gain) = np.zeros(x.shape), self.basis.plan.inputs, self.mapping
        with np.errstate(all="ignore"):
            t[:, inputs] = (abs(x[:, inputs] - center) + abs(residue)) * gain
            weights = abs(self.high) + (self.wide is not None) * UNDERFLOW
            sizes = self.basis.with_domain(None).evaluate(t, weights.T)
            return sizes + UNDERFLOW * weights.sum(axis=1)

    def _wide_values(self, x: np.ndarray, less: np.ndarray) -> np.ndarray:
        plan, (coef, digits) = self.basis.plan, self.decimal_coef
        out, step = np.empty(less.shape), _DECIMAL_VALUES // plan.n_terms + 1
        with decimals.precision(digits):
            center, residue, gain = decimals.from_floats(self.mapping)
            for span in (slice(start, start + step) for start in range(0, len(x), step)):
                t = decimals.from_floats(x[span])
                t[:, plan.inputs] = (t[:, plan.inputs] - center - residue) * gain
                out[span] = decimals.expand(plan, t) @ coef.T - decimals.from_floats(less[span])
        return out

    @property
    def has_derivatives(self) -> bool:
        """Least squares works in these families. Fits in the others have no digits past float64."""
        return self.basis.options.family in ("power", "chebyshev")

    def derivative(self, by: tuple[int, ...]) -> tuple[list[int] | slice, "ExtendedPolynomial"]:
        """The inputs that a derivative holds, and the derivative as a polynomial of only those."""
        if not by:
            return slice(None), self
        if by not in self._derivatives:
            polynomial = reduce(self._slope, by, self._by_input.get(by[0], {}))
            polynomial = polynomial or {(): np.full(len(self.high), Decimal(0))}
            inputs = sorted({column for term in polynomial for column, _ in term}) or [by[0]]
            places, domain = {column: at for at, column in enumerate(inputs)}, self.basis.domain
            terms = sorted(polynomial, key=rewriting.graded_order)
            basis = rewriting.basis_of(
                len(inputs),
                (tuple((places[column], e) for column, e in term) for term in terms),
                family=self.basis.options.family,
                domain=domain and np.array(domain)[:, inputs],
            )
            wide = Wide(np.array([polynomial[term] for term in terms]).T, self.decimal_coef.digits)
            found = ExtendedPolynomial(basis, decimals.to_pairs(wide), self.wide and wide)
            self._derivatives[by] = inputs, found
        return self._derivatives[by]

    def _slope(self, polynomial: rewriting.Sum, column: int) -> rewriting.Sum:
        if not (highest := max((dict(term).get(column, 0) for term in polynomial), default=0)):
            return {}
        gain = Decimal(self.mapping[2, np.searchsorted(self.basis.plan.inputs, column)])
        with decimals.precision(self.decimal_coef.digits):
            rule = rewriting.slope_rule(self.basis.options.family == "chebyshev", highest) * gain
            return rewriting.apply_rule(polynomial, column, rule)

    @cached_property
    def _by_input(self) -> dict[int, rewriting.Sum]:
        return rewriting.by_input(self.as_sum)

    @cached_property
    def decimal_coef(self) -> Wide:
        return decimals.from_pairs(self.coef) if self.wide is None else self.wide

    @cached_property
    def as_sum(self) -> rewriting.Sum:
        terms = rewriting.terms_of(self.basis.plan)
        return dict(zip(terms, self.decimal_coef.values.T, strict=True))
