"""The basis that a fit works in: the same polynomials as those asked for, better conditioned."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting import limits
from polycore.fitting.model import rewriting
from polycore.fitting.passes import Summary
from polycore.fitting.solve import rounding
from polycore.kernels.cpu.threads import thread_limit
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
    def mapped_basis(self) -> Basis:
        """The same terms, of the user's own inputs."""
        return self.basis.with_domain(self.domain)

    def terms(self, x: np.ndarray, order: Literal["C", "F"] = "C") -> np.ndarray:
        """(n, d) -> (n, P), in new memory."""
        t = np.subtract(x, self.mapping[0], order="F")
        t -= self.mapping[1]
        t *= self.mapping[2]
        with thread_limit(1):  # BLAS's threads have the cores
            return self.basis.expand(t, out=np.empty((len(x), self.basis.n_terms), order=order))

    def in_powers(self, center: np.ndarray, scale: np.ndarray) -> "Frame":
        """The frame of plain powers of (x - center) / scale."""
        domain = domains.widened(center - scale, center + scale)
        mapping = domains.mapping(*domain, np.float64)
        return self._replace(basis=self.plain_powers(), domain=domain, mapping=mapping)

    def plain_powers(self) -> Basis:
        return rewriting.changed(self.basis, family="power")

    def inputs_in(self, is_chosen: np.ndarray) -> np.ndarray:
        """By input: whether any of the chosen terms holds it."""
        terms, factors = self.basis.plan.term_factors()
        held = self.basis.plan.factors[factors[is_chosen[terms]], 0]
        return np.isin(np.arange(self.basis.n_features), held)

    def without(self, is_left_out: np.ndarray) -> "Frame":
        """The frame in which the terms that hold these inputs stay 0."""
        terms, factors = self.basis.plan.term_factors()
        holders = terms[is_left_out[self.basis.plan.factors[factors, 0]]]
        return self._replace(free=self.free[~np.isin(self.free, holders)])

    def leading_parts(self, fewest: int) -> Iterator["Frame"]:
        """Frames that stop at a lower degree but have at least so many terms; and then this one.

        Each has over twice the terms of the last, so all of them cost less than twice this one.
        """
        options = self.basis.options
        if options.degree is not None and options.q_norm is None:
            for degree in range(max(options.degree[0], 1), options.highest):
                free = self.free[self.degrees[self.free] <= degree]
                if fewest <= len(free) < len(self.free):
                    basis = rewriting.changed(self.basis, degree=(options.degree[0], degree))
                    yield self._replace(basis=basis, free=free, penalty=np.zeros(basis.n_terms))
                    fewest = 2 * len(free)
        yield self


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
    if not (np.isfinite(mapping).all() and np.isfinite(penalty).all()):
        raise limits.OutOfReach(
            "the inputs' ranges, or alpha beside the weights, are beyond float64; rescale them"
        )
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
