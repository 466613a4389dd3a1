"""Standard errors, intervals and tests of a least-squares fit.

Errors are taken as independent and normal, with a variance of σ² / weight. Every standard error is
σ times the norm of a linear function of the directions, so nothing is inverted or subtracted.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from polycore.fitting.model import decimals, rewriting
from polycore.fitting.model.decimals import Wide
from polycore.fitting.model.directions import Directions
from polycore.fitting.model.evaluation import check_finite
from polycore.fitting.model.evidence import MOST_TERMS, Evidence
from polycore.fitting.model.fitted import Model, in_float64

_BLOCK_VALUES = 2**19
_SAFE_NORMS = 1e-140, 1e140  # whose squares lose nothing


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

    def __init__(self, model: Model, evidence: Evidence) -> None:
        self._model, self.evidence = model, evidence

    @cached_property
    def _deviation(self) -> np.ndarray:
        """σ, for the evidence's own weights."""
        if not self.evidence.freedom:
            raise Undefined(
                f"the fit has as many independent terms as rows ({self.evidence.n_rows}), which "
                "leaves no residual freedom to estimate the noise from. Lower the degree, or "
                "add rows."
            )
        return self.evidence.residual_norm / np.sqrt(self.evidence.freedom)

    @property
    def _directions(self) -> Directions:
        if self.evidence.directions is None:
            raise Undefined(
                f"a fit of over {MOST_TERMS:,} terms does not keep their covariance, and this one "
                f"has {self._model.basis.n_terms:,}. Ask for fewer terms."
            )
        return self.evidence.directions

    @property
    def residual_std(self) -> np.ndarray:
        """σ: the deviation of a row of weight 1."""
        return self._deviation * np.sqrt(self.evidence.weight_unit)

    @property
    def r_squared(self) -> np.ndarray:
        """About the mean, or about 0 if there is no constant. NaN with nothing to explain."""
        explained, (low, high) = _norms(self.evidence.components.T), self._model.y_range
        is_flat = (low == high) & (0 in self.evidence.degrees)
        with np.errstate(all="ignore"):
            shares = (explained / np.hypot(explained, self.evidence.residual_norm)) ** 2
        return np.where(is_flat, np.nan, shares)

    def mean_stderr(self, x: np.ndarray) -> np.ndarray:
        """The standard error of the fitted mean: (n, d) -> (n, k)."""
        return self._deviation * in_float64(self._root_leverages, x)[:, None]

    def _root_leverages(self, x: np.ndarray) -> np.ndarray:
        check_finite(x)
        directions, basis, out = self._directions, self._model.basis, np.empty(len(x))
        step = max(_BLOCK_VALUES // basis.n_terms, 512)
        with np.errstate(all="ignore"):
            for at in range(0, len(x), step):
                values = directions.values(basis, self._model.x_range, x[at : at + step])
                out[at : at + step] = _norms(values)
        return np.where(np.isnan(out), np.inf, out)  # where the terms overflow

    def margins(
        self, mean_stderr: np.ndarray, level: float, weights: np.ndarray | float
    ) -> np.ndarray:
        """Half of each interval, for new rows of these weights. The mean's weight is infinite."""
        with np.errstate(divide="ignore"):
            noise = self.residual_std / np.sqrt(weights)
        quantile = -special.stdtrit(self.evidence.freedom, (1 - level) / 2)
        return quantile * np.hypot(mean_stderr, noise)

    @cached_property
    def stderr(self) -> np.ndarray:
        """Of the coefficients in the user's units: (k, P), with NaN for unsettled terms."""
        deviation, (rows, units) = self._deviation, self._raw_directions()
        with decimals.precision(decimals.PAIR_DIGITS), np.errstate(all="ignore"):
            sizes = units * decimals.from_floats(_norms(rows.T))
            stderr = (decimals.from_floats(deviation)[:, None] * sizes).astype(float)
        return np.where(self.evidence.is_settled, stderr, np.nan)

    def covariance(self) -> np.ndarray:
        """(k, P, P), with NaN for unsettled terms."""
        stderr, (rows, _) = self.stderr, self._raw_directions()
        with np.errstate(all="ignore"):
            rows /= _norms(rows.T)[:, None]
            return (rows @ rows.T) * (stderr[:, :, None] * stderr[:, None])

    def _raw_directions(self) -> tuple[np.ndarray, np.ndarray]:
        """The directions in plain powers, (P, rank), and the Decimal unit of each row.

        The units take up what could overflow.
        """
        plan, (high, low, wide) = self._model.basis.plan, self._directions
        terms, rows = rewriting.terms_of(plan), np.empty(high.shape)
        with decimals.precision(wide.digits if wide else decimals.PAIR_DIGITS):
            rules = rewriting.into_powers(plan)
            sizes = {j: np.array([1, *abs(rule[:, 1:]).max(axis=0)]) for j, rule in rules.items()}
            rules = {column: rule / sizes[column] for column, rule in rules.items()}
            units = [math.prod(sizes[j][e] for j, e in term) for term in terms]
            if low is None:
                rules = {column: rule.astype(float) for column, rule in rules.items()}
            for span, block in _blocks(high, low, wide):
                raw = rewriting.substitute(dict(zip(terms, block, strict=True)), rules)
                rows[:, span] = [raw[term] for term in terms]
        return rows, np.array(units, object)

    def term_tests(self) -> tuple[np.ndarray, np.ndarray]:
        """Each coefficient's t and two-sided p. NaN if it is unsettled, or the fit is exact."""
        with np.errstate(all="ignore"):
            t = self._unless_exact(self._model.raw.coef / self.stderr)
        return t, 2 * special.stdtr(self.evidence.freedom, -abs(t))

    def degree_tests(self) -> DegreeTests:
        """Against the whole fit's residuals. NaN if the fit is exact."""
        each, components = self.evidence.degrees, self.evidence.components
        degrees, counts = np.unique(each[each > 0], return_counts=True)
        with np.errstate(all="ignore"):
            squares = (components / self._deviation[:, None]) ** 2
            f = self._unless_exact(squares @ (each[:, None] == degrees) / counts)
        return DegreeTests(degrees, counts, f, special.fdtrc(counts, self.evidence.freedom, f))

    def _unless_exact(self, statistics: np.ndarray) -> np.ndarray:
        return np.where(self.evidence.is_exact[:, None], np.nan, statistics)


def _blocks(
    high: np.ndarray, low: np.ndarray | None, wide: Wide | None
) -> Iterator[tuple[slice, np.ndarray]]:
    """Some columns at a time: as floats if those will do, or else as Decimals."""
    step = max(_BLOCK_VALUES // len(high), 1) * (1 if low is not None else 8)
    for start in range(0, high.shape[1], step):
        span = slice(start, start + step)
        if wide is not None:
            yield span, wide.values[span].T
        elif low is not None:
            yield span, decimals.from_floats(high[:, span]) + decimals.from_floats(low[:, span])
        else:
            yield span, np.ascontiguousarray(high[:, span])


def _norms(matrix: np.ndarray) -> np.ndarray:
    """Of the columns, however large or small."""
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
        is_extreme = (norms < _SAFE_NORMS[0]) | (norms > _SAFE_NORMS[1])
        norms[is_extreme] = np.hypot.reduce(matrix[:, is_extreme], axis=0, initial=0)
    return norms
