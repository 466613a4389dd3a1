"""The basis that a fit works in: the same polynomials as those asked for, better conditioned."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting.model.directions import Directions
from polycore.fitting.passes import Rows, Summary
from polycore.fitting.solve import rounding
from polycore.kernels.cpu import precise
from polycore.terms import domains
from polycore.terms.options import Options
from polycore.terms.plan import Plan


class Frame(NamedTuple):
    basis: Basis  # of the mapped inputs; it has no domain, so one plan serves every fit
    domain: domains.Domain
    mapping: np.ndarray
    y_center: np.ndarray
    free: np.ndarray  # the terms to fit, by degree; the others repeat lower terms, and stay 0
    penalty: np.ndarray  # by term
    varies: np.ndarray  # by input: it is in some term, and not constant
    can_shift: np.ndarray  # by input

    @property
    def width(self) -> int:
        """The columns of the design."""
        return self.basis.n_terms + len(self.y_center)

    @property
    def degrees(self) -> np.ndarray:
        """By term."""
        return self.basis.plan.derived(_degrees)

    @property
    def is_free(self) -> np.ndarray:
        """By term."""
        flags = np.zeros(self.basis.n_terms, bool)
        flags[self.free] = True
        return flags

    @property
    def used_mapping(self) -> np.ndarray:
        return self.mapping[:, self.basis.plan.inputs]

    def terms(self, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        t = np.subtract(x, self.mapping[0], order="F")
        t -= self.mapping[1]
        t *= self.mapping[2]
        return self.basis.expand(t, out=out)

    def design(self, rows: Rows) -> np.ndarray:
        """Weighted rows of the terms and the centered targets."""
        tile = self._tile(rows, self.basis.n_terms)
        self.terms(rows.x, tile[:, : self.basis.n_terms])
        return _weigh(tile, rows)

    def combined_design(self, directions: Directions, rows: Rows) -> np.ndarray:
        """As `design`, with these combinations in place of the terms."""
        count = directions.high.shape[1]
        tile = self._tile(rows, count)
        if directions.low is None:
            terms = self.terms(rows.x, np.empty((len(rows.x), self.basis.n_terms), order="F"))
            np.matmul(directions.high.T, terms.T, out=tile[:, :count].T)
        else:
            plan, mapping = self.basis.plan, self.used_mapping
            tile[:, :count] = precise.precise_values(plan, mapping, rows.x, directions.pairs)[
                :, :count
            ]
        return _weigh(tile, rows)

    def in_powers(self, center: np.ndarray, scale: np.ndarray) -> "Frame":
        """The frame of plain powers of (x - center) / scale, for inputs that can be shifted."""
        center = center * self.can_shift
        domain = domains.widened(center - scale, center + scale)
        mapping = domains.mapping(*domain, np.float64)
        return self._replace(basis=self.plain_powers(), domain=domain, mapping=mapping)

    def plain_powers(self) -> Basis:
        arguments = self.basis.arguments()
        arguments["family"] = "power"
        return Basis(**arguments)

    def without(self, inputs: list[int]) -> "Frame":
        """The frame in which the terms that hold these inputs stay 0."""
        plan, varies = self.basis.plan, self.varies.copy()
        columns, factors = plan.term_factors()
        is_held = np.isin(self.free, columns[np.isin(plan.factors[factors, 0], inputs)])
        varies[inputs] = False
        return self._replace(free=self.free[~is_held], varies=varies)

    def _tile(self, rows: Rows, count: int) -> np.ndarray:
        tile = np.empty((len(rows.x), count + len(self.y_center)), order="F")
        np.subtract(rows.y, self.y_center, out=tile[:, count:])
        return tile


def _weigh(tile: np.ndarray, rows: Rows) -> np.ndarray:
    if rows.w is not None:
        tile *= np.sqrt(rows.w)
    return tile


def _degrees(plan: Plan) -> np.ndarray:
    columns, factors = plan.term_factors()
    return np.bincount(columns, plan.factors[factors, 1], plan.n_terms).astype(int)


def choose_frame(terms: Basis, summary: Summary, alpha: float) -> Frame:
    """Chebyshev's polynomials over the ranges, or for a ridge the powers of standardized inputs."""
    (low, high), can_shift = summary.x_range, _can_shift(terms.options)
    varies = np.zeros(terms.n_features, bool)
    varies[terms.plan.inputs] = True
    varies &= ~rounding.is_constant(summary.x_range * varies)
    # An input with m values makes its powers from m on redundant.
    redundant_from = np.where(can_shift & ~varies, 1, np.inf)
    if summary.x_moments is None:
        size, family = np.maximum(-low, high), "chebyshev" if can_shift.all() else "power"
        redundant_from[can_shift & varies & summary.is_binary] = 2
    else:
        _, mean, deviation = summary.x_moments
        low, high = mean - deviation, mean + deviation
        size, family = np.hypot(mean, deviation), "power"
    high = np.where(varies, high, low)
    domain = domains.widened(np.where(can_shift, low, -size), np.where(can_shift, high, size))
    basis, mapping = Basis(**terms.arguments(), family=family), domains.mapping(*domain, np.float64)
    free = np.argsort(basis.plan.derived(_degrees), kind="stable")
    if np.isfinite(redundant_from).any():
        columns, factors = basis.plan.term_factors()
        inputs, exponents = basis.plan.factors[factors].T
        free = free[~np.isin(free, columns[exponents >= redundant_from[inputs]])]
    penalty = np.zeros(terms.n_terms)
    if alpha:
        # The domain's ends are rounded, which changes a deviation that is small beside its mean.
        units = np.where(can_shift & varies, deviation * mapping[2], 1)
        penalty[:] = alpha * basis.expand(units**2)
        penalty[: terms.options.include_bias] = 0
    y_center = (
        np.minimum(np.maximum(summary.y_range[0], 0), summary.y_range[1])
        * terms.options.include_bias
    )
    return Frame(basis, domain, mapping, y_center, free, penalty, varies, can_shift)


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
