"""Standard errors, intervals and tests of a least-squares fit.

Errors are taken as independent and normal, with a variance of σ² / weight. Every standard error is
σ times the norm of a linear function of the inverse factor, so nothing is inverted or subtracted.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from polycore.fitting.model import decimals, rewriting
from polycore.fitting.model.evaluation import check_finite
from polycore.fitting.model.fit_statistics import MOST_TERMS, FitStatistics
from polycore.fitting.model.fitted import Model, in_float64
from polycore.fitting.model.inverse_factor import InverseFactor
from polycore.fitting.passes import column_norms

_BLOCK_VALUES = 2**19
_CANCELLED = 1e-5  # of its parts, for a sum that is 0 but for the rounding of float32 inputs


class Undefined(ValueError, AttributeError):
    """This fit has no such figure. As an `AttributeError`, it lets `hasattr` tell."""


class DegreeTests(NamedTuple):
    """Sequential F tests: of each degree's terms, given all lower ones."""

    degrees: np.ndarray
    counts: np.ndarray  # of the independent terms that each adds
    f: np.ndarray  # (k, degrees)
    p: np.ndarray


class Uncertainty:
    """Figures have an axis for the k targets. One that the whole fit lacks raises `Undefined`."""

    def __init__(self, model: Model, statistics: FitStatistics) -> None:
        self._model, self.statistics = model, statistics

    @cached_property
    def _deviation(self) -> np.ndarray:
        """σ, for the weights over their unit."""
        if not self.statistics.freedom:
            raise Undefined(
                f"the fit has as many independent terms as rows ({self.statistics.n_rows}), which "
                "leaves no residual freedom to estimate the noise from. Lower the degree, or "
                "add rows."
            )
        return self.statistics.residual_norm / np.sqrt(self.statistics.freedom)

    @property
    def _inverse(self) -> InverseFactor:
        if self.statistics.inverse is None:
            raise Undefined(
                f"a fit of over {MOST_TERMS:,} terms does not keep their covariance, and this one "
                f"has {self._model.basis.n_terms:,}. Ask for fewer terms."
            )
        return self.statistics.inverse

    @property
    def residual_std(self) -> np.ndarray:
        """σ: the deviation of a row of weight 1."""
        return self._deviation * np.sqrt(self.statistics.weight_unit)

    @cached_property
    def _about_the_mean(self) -> tuple[np.ndarray, np.ndarray]:
        """The components' degrees, and the components less that of a constant which terms span.

        The degrees that it takes to span the constant count as one.
        """
        degrees, components = self.statistics.degrees, self.statistics.components
        if (constant := self.statistics.constant) is None:
            return degrees, components
        needed = degrees[abs(constant) > _CANCELLED].max()
        return np.maximum(degrees, needed), components - np.outer(components @ constant, constant)

    @property
    def r_squared(self) -> np.ndarray:
        """About the mean, or about 0 if the terms span no constant. NaN with nothing to explain."""
        explained, (low, high) = column_norms(self._about_the_mean[1].T), self._model.y_range
        has_constant = 0 in self.statistics.degrees or self.statistics.constant is not None
        is_flat = (low == high) & has_constant
        with np.errstate(all="ignore"):
            shares = (explained / np.hypot(explained, self.statistics.residual_norm)) ** 2
        return np.where(is_flat, np.nan, shares)

    def mean_stderr(self, x: np.ndarray) -> np.ndarray:
        """The standard error of the fitted mean: (n, d) -> (n, k)."""
        return self._deviation * in_float64(self._root_leverages, x)[:, None]

    def _root_leverages(self, x: np.ndarray) -> np.ndarray:
        check_finite(x)
        inverse, basis, out = self._inverse, self._model.basis, np.empty(len(x))
        step = max(_BLOCK_VALUES // basis.n_terms, 512)
        with np.errstate(all="ignore"):
            for at in range(0, len(x), step):
                out[at : at + step] = column_norms(inverse.at(basis, x[at : at + step]))
        return np.where(np.isnan(out), np.inf, out)  # where the terms overflow

    def margins(
        self, mean_stderr: np.ndarray, level: float, weights: np.ndarray | float
    ) -> np.ndarray:
        """Half of each interval, for new rows of these weights. The mean's weight is infinite."""
        with np.errstate(divide="ignore"):
            noise = self.residual_std / np.sqrt(weights)
        quantile = -special.stdtrit(self.statistics.freedom, (1 - level) / 2)
        return quantile * np.hypot(mean_stderr, noise)

    @cached_property
    def stderr(self) -> np.ndarray:
        """Of the coefficients in the user's units: (k, P), with NaN where not identifiable."""
        deviation, (rows, units) = self._deviation, self._raw_inverse()
        with decimals.precision(decimals.PAIR_DIGITS), np.errstate(all="ignore"):
            sizes = units * decimals.from_floats(column_norms(rows.T))
            stderr = (decimals.from_floats(deviation)[:, None] * sizes).astype(float)
        return np.where(self.is_identifiable, stderr, np.nan)

    def covariance(self) -> np.ndarray:
        """(k, P, P), with NaN for terms that are not identifiable."""
        stderr, (rows, _) = self.stderr, self._raw_inverse()
        with np.errstate(all="ignore"):
            rows /= column_norms(rows.T)[:, None]
            return (rows @ rows.T) * (stderr[:, :, None] * stderr[:, None])

    def _raw_inverse(self) -> tuple[np.ndarray, np.ndarray]:
        """The inverse factor in plain powers, (P, rank), and the Decimal unit of each row.

        The units take up what could overflow.
        """
        inverse, terms = self._inverse, rewriting.terms_of(self._model.basis.plan)
        rows = np.empty(inverse.high.shape)
        with decimals.precision(inverse.wide.digits if inverse.wide else decimals.PAIR_DIGITS):
            rules = rewriting.into_powers(self._model.basis)
            sizes = {j: np.array([1, *abs(rule[:, 1:]).max(axis=0)]) for j, rule in rules.items()}
            units = [math.prod(sizes[j][e] for j, e in term) for term in terms]
            for kind in (float, object):
                scaled = {j: (rule / sizes[j]).astype(kind) for j, rule in rules.items()}
                for at, block in _blocks(inverse, kind is object):
                    raw = rewriting.substitute(dict(zip(terms, block, strict=True)), scaled)
                    rows[:, at] = [raw[term] for term in terms]
        # Terms of degrees that the fit did not need follow the others.
        missing = self._model.raw_basis.n_terms - len(terms)
        return np.pad(rows, ((0, missing), (0, 0))), np.array(units + [1] * missing, object)

    @cached_property
    def is_identifiable(self) -> np.ndarray:
        """(P,): whether a coefficient in the user's units is the same in every best fit.

        Terms that only repeat lower degrees are not, and count as absent.
        """
        flags, null_vector = self.statistics.is_fitted, self.statistics.null_vector
        if null_vector is not None:
            terms = rewriting.terms_of(self._model.basis.plan)
            with decimals.precision(decimals.PAIR_DIGITS):
                rules = rewriting.into_powers(self._model.basis)
                coef = decimals.from_floats(null_vector)
                raw = rewriting.substitute(dict(zip(terms, coef, strict=True)), rules)
                rules = {column: abs(rule) for column, rule in rules.items()}
                parts = rewriting.substitute(dict(zip(terms, abs(coef), strict=True)), rules)
                flags = flags & [not parts[t] or abs(raw[t] / parts[t]) < _CANCELLED for t in terms]
        return np.pad(flags, (0, self._model.raw_basis.n_terms - len(flags)))

    def term_tests(self) -> tuple[np.ndarray, np.ndarray]:
        """Each coefficient's t and two-sided p. NaN if not identifiable, or if the fit is exact."""
        with np.errstate(all="ignore"):
            t = self._unless_exact(self._model.raw.coef / self.stderr)
        return t, 2 * special.stdtr(self.statistics.freedom, -abs(t))

    def degree_tests(self) -> DegreeTests:
        """Against the whole fit's residuals. NaN if the fit is exact."""
        each, components = self._about_the_mean
        degrees, counts = np.unique(each[each > 0], return_counts=True)
        if self.statistics.constant is not None:
            counts[0] -= 1
            degrees, counts = degrees[counts > 0], counts[counts > 0]
        with np.errstate(all="ignore"):
            squares = (components / self._deviation[:, None]) ** 2
            f = self._unless_exact(squares @ (each[:, None] == degrees) / counts)
        return DegreeTests(degrees, counts, f, special.fdtrc(counts, self.statistics.freedom, f))

    def _unless_exact(self, figures: np.ndarray) -> np.ndarray:
        return np.where(self.statistics.is_exact[:, None], np.nan, figures)


def _blocks(inverse: InverseFactor, is_decimal: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places and values of the columns that need Decimals, or of the others, some at a time."""
    high, low, cancels, wide = inverse
    columns = np.flatnonzero(cancels == is_decimal)
    step = max(_BLOCK_VALUES // len(high), 1) * (1 if is_decimal else 8)
    for at in (columns[start : start + step] for start in range(0, len(columns), step)):
        if wide is not None:
            yield at, wide.values[at].T
        elif is_decimal and low is not None:
            yield at, decimals.from_floats(high[:, at]) + decimals.from_floats(low[:, at])
        else:
            yield at, high.take(at, axis=1)
