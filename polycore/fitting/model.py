"""A fitted polynomial. It predicts from its stable basis, never from raw coefficients."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from polycore import operations
from polycore.arrays.numpy_input import floats
from polycore.arrays.spaces import HOST
from polycore.basis import Basis
from polycore.fitting import exact
from polycore.formats import FORMAT, check_format
from polycore.kernels.cpu import precise
from polycore.kernels.interface import Terms

_EPSILON = np.finfo(np.float64).eps
_CONVERTED_VALUES = 2**21  # in a block of input that is not float64
# Coefficients this much larger than the targets cancel too many digits for plain float64.
_MOST_CANCELLATION = 1e3
# Raw coefficients count as faithful if rounding moves a prediction by less than this much of the
# targets' spread.
_FAITHFUL = 1e-6
_NEGLIGIBLE = 1e-11  # of the targets' spread, for a term to be left out of an equation
_STORED = ("basis", "coef", "rank", "x_range", "y_range")


class Model:
    def __init__(
        self, basis: Basis, coef: np.ndarray, rank: int, x_range: np.ndarray, y_range: np.ndarray
    ) -> None:
        """`coef` is double-double, (2k, P). The ranges are those of the training data."""
        self.basis, self.coef, self.rank = basis, coef, rank
        self.x_range, self.y_range = x_range, y_range
        self._derivatives: dict[int, tuple[Basis, np.ndarray]] = {}

    def predict(self, x: np.ndarray) -> np.ndarray:
        """(n, d) -> (n, k)"""
        return self._evaluate(self.basis, self.coef, x)

    def derivatives(self, x: np.ndarray, order: int) -> np.ndarray:
        """(n, d) -> (n, k, d) for order 1, (n, k, d, d) for order 2."""
        if order not in self._derivatives:
            self._derivatives[order] = self._differentiate(order)
        values = self._evaluate(*self._derivatives[order], x)
        return values.reshape(len(x), len(self.coef) // 2, *[self.basis.n_features] * order)

    def _differentiate(self, order: int) -> tuple[Basis, np.ndarray]:
        polynomials = [exact.from_coefficients(self.basis.plan, self.coef)]
        for _ in range(order):
            polynomials = exact.gradients(self.basis.plan, polynomials)
        terms = sorted({(), *(term for polynomial in polynomials for term in polynomial)})
        places = {term: place for place, term in enumerate(terms)}
        coef = np.zeros((len(self.coef) // 2, len(polynomials), len(terms)), object)
        for output, polynomial in enumerate(polynomials):
            for term, values in polynomial.items():
                coef[:, output, places[term]] = values
        options = self.basis.options
        columns = [[column for column, e in term for _ in range(e)] for term in terms]
        basis = Basis(
            options.n_features, terms=columns, family=options.family, domain=options.domain
        )
        return basis, exact.to_coefficients(coef.reshape(-1, len(terms)))

    def _evaluate(self, basis: Basis, coef: np.ndarray, x: np.ndarray) -> np.ndarray:
        step = max(_CONVERTED_VALUES // x.shape[1], 1)
        if x.dtype != np.float64 and len(x) > step:
            blocks = (x[start : start + step] for start in range(0, len(x), step))
            return np.concatenate([self._evaluate(basis, coef, block) for block in blocks])
        x, plan, k = floats("X", x.astype(np.float64, copy=False)), basis.plan, len(coef) // 2
        if self._cancels and len(x):
            out = precise.precise_values(plan, plan.mapping(np.float64), x, coef)[:, :k]
        else:
            out = operations.evaluate(HOST, Terms(plan, x), coef[:k])
        # A bad value in any input that a term holds shows in the output, which is far smaller.
        is_suspect = len(plan.inputs) < plan.n_features or not np.isfinite(out).all()
        if is_suspect and not np.isfinite(x).all():
            raise ValueError("X contains NaN or infinity, expected finite values")
        return out

    @cached_property
    def _cancels(self) -> bool:
        sizes = abs(self.basis.expand(self.x_range)).max(axis=0)
        # Mixed corners of the ranges can be larger than these two, but not by orders of magnitude.
        total = abs(self.coef[: len(self.coef) // 2]) @ np.maximum(sizes, 1)
        return bool((total > _MOST_CANCELLATION * abs(self.y_range).max(axis=0)).any())

    @cached_property
    def raw_basis(self) -> Basis:
        """The terms that were asked for."""
        plain: dict[str, Any] = {"family": "power", "domain": None}
        return Basis(**self.basis.arguments() | plain)

    @cached_property
    def raw_coef(self) -> np.ndarray:
        """(k, P), for `raw_basis`: the exact conversion, rounded once."""
        plan = self.basis.plan
        stable = exact.from_coefficients(plan, self.coef)
        raw, zeros = exact.in_powers_of_x(plan, stable), np.zeros(len(self.coef) // 2, object)
        return exact.to_floats(np.array([raw.get(term, zeros) for term in stable]).T)

    @cached_property
    def _raw_shares(self) -> np.ndarray:
        """(k, P): the most that a raw term adds on the training ranges, over y's spread."""
        low, high = self.y_range
        spread = np.maximum(high - low, _FAITHFUL * np.maximum(-low, high))
        with np.errstate(all="ignore"):
            shares = abs(self.raw_coef) * self.raw_basis.expand(abs(self.x_range).max(axis=0))
            # NaN is a coefficient and a term that left float64's range at opposite ends.
            shares = np.where(np.isnan(shares), np.inf, shares)
            return shares / np.where(spread > 0, spread, 1)[:, None]

    @property
    def raw_coef_is_faithful(self) -> bool:
        """Whether `raw_coef` reproduces the predictions in float64."""
        return bool((self._raw_shares.sum(axis=1) * _EPSILON < _FAITHFUL).all())

    def equations(self, inputs: Iterable[object] | None, digits: int | None) -> list[str]:
        """The right-hand side for each target."""
        names, sides = self.raw_basis.names(inputs), []
        is_constant = np.isin(np.arange(len(names)), self.raw_basis.plan.constant_columns)
        for coef, shares in zip(self.raw_coef, self._raw_shares, strict=True):
            # Six digits of the predictions survive the cancellation.
            needed = digits or min(6 + math.floor(math.log10(np.clip(shares.sum(), 1, 1e11))), 17)
            text = ""
            for at in np.flatnonzero(shares > _NEGLIGIBLE):
                size = f"{abs(coef[at]):.{needed}g}"
                term = (
                    size if is_constant[at] else names[at] if size == "1" else f"{size} {names[at]}"
                )
                sign = "-" if coef[at] < 0 else "+"
                text += f" {sign} {term}" if text else f"{sign.strip('+')}{term}"
            sides.append(text or "0")
        return sides

    def __getstate__(self) -> dict[str, Any]:
        return {"format": FORMAT} | {name: getattr(self, name) for name in _STORED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state["format"], "fitted model")
        Model.__init__(self, *(state[name] for name in _STORED))
