"""A fitted polynomial. It predicts from its stable basis, never from raw coefficients."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np

from polycore.arrays.numpy_input import floats
from polycore.basis import Basis
from polycore.fitting.model import decimals, rewriting
from polycore.fitting.model.decimals import Wide
from polycore.fitting.model.evaluation import Polynomials, check_finite
from polycore.fitting.model.evidence import Evidence
from polycore.fitting.model.raw import RawPolynomial, RowSizes
from polycore.formats import FORMAT, check_format

_CONVERTED_VALUES = 2**21  # in a block of input that is not float64
# Terms this much larger than the largest target, or than a row's, cancel too far for float64.
_MOST_CANCELLATION, _MOST_CANCELLATION_IN_A_ROW = 1e3, 1e9
_STORED = ("basis", "coef", "rank", "x_range", "y_range")


class Model:
    """Polynomials of any basis, one for each target."""

    def __init__(
        self,
        basis: Basis,
        coef: np.ndarray,
        rank: int,
        x_range: np.ndarray,
        y_range: np.ndarray,
        *,
        wide: Wide | None = None,
        row_sizes: RowSizes | None = None,
        evidence: Evidence | None = None,
    ) -> None:
        """`coef` is double-double, (2k, P), and `wide` has any further digits of it.

        The ranges are those of the training data.
        """
        self.basis, self.coef, self.rank = basis, coef, rank
        self.x_range, self.y_range = x_range, y_range
        self.wide, self.row_sizes, self.evidence = wide, row_sizes, evidence

    @cached_property
    def polynomials(self) -> Polynomials:
        return Polynomials(self.basis, self.coef, self.x_range, self.wide)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """(n, d) -> (n, k)"""
        return in_float64(self._predict, x)

    def _predict(self, x: np.ndarray) -> np.ndarray:
        # A bad value in any input that a term holds shows in the output, which is far smaller.
        if self._skips_inputs:
            check_finite(x)
        return self.polynomials.values(x, self.cancels)

    def derivatives(self, x: np.ndarray, order: int) -> np.ndarray:
        """(n, d) -> (n, k, d) for order 1, (n, k, d, d) for order 2."""
        return in_float64(
            partial(self.polynomials.derivatives, order=order, cancels=self.cancels), x
        )

    @cached_property
    def _skips_inputs(self) -> bool:
        return len(self.basis.plan.inputs) < self.basis.n_features

    @cached_property
    def cancels(self) -> bool:
        """Whether plain float64 would lose too many digits of the predictions."""
        with np.errstate(all="ignore"):
            total = self.polynomials.shares.sum(axis=1)
            limit = _MOST_CANCELLATION * abs(self.y_range).max(axis=0)
            # Powers are small together with the rows that need it. Other families are not.
            if self.row_sizes is not None and self.basis.options.family != "power":
                limit = np.minimum(limit, _MOST_CANCELLATION_IN_A_ROW * self.row_sizes.floor)
        return self.wide is not None or not (total <= limit).all()

    @cached_property
    def raw(self) -> RawPolynomial:
        """The model in plain powers: converted with digits to spare, and rounded once."""
        with decimals.precision(self.polynomials.decimal_coef.digits):
            raw = rewriting.substitute(
                self.polynomials.as_sum, rewriting.into_powers(self.basis.plan)
            )
        terms = rewriting.terms_of(self.raw_basis.plan)
        zeros = np.zeros(len(self.coef) // 2)
        with np.errstate(all="ignore"):
            coef = np.array([raw.get(term, zeros) for term in terms], float).T
        return RawPolynomial(self.raw_basis, coef, self.x_range, self.y_range, self.row_sizes)

    @cached_property
    def raw_basis(self) -> Basis:
        """The model's terms as plain powers, with any lower ones that this conversion brings."""
        plan = self.basis.plan
        plain: dict[str, Any] = {"family": "power", "domain": None}
        if plan.options.terms is None and plan.options.include_bias and plan.options.degree[0] <= 1:  # type: ignore[index]
            return Basis(**self.basis.arguments() | plain)
        terms = rewriting.terms_of(plan)
        with decimals.precision(decimals.PAIR_DIGITS):
            unit = np.ones(1, object)
            closure = rewriting.substitute(dict.fromkeys(terms, unit), rewriting.into_powers(plan))
        if len(closure) == len(terms):
            return Basis(**self.basis.arguments() | plain)
        has_bias = plan.options.include_bias
        lower_first = sorted(closure.keys() - [()] * has_bias, key=rewriting.graded_order)
        return rewriting.basis_of(plan.n_features, lower_first, include_bias=has_bias)

    def equations(self, inputs: Iterable[object] | None, digits: int | None) -> list[str]:
        """The right-hand side for each target."""
        return self.raw.equations(self.raw_basis.names(inputs), digits)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED} | {
            "format": FORMAT,
            "wide": self.wide and tuple(self.wide),
            "row_sizes": self.row_sizes and tuple(self.row_sizes),
            "evidence": self.evidence and self.evidence.stored(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state["format"], "fitted model")
        wide, row_sizes, evidence = map(state.get, ("wide", "row_sizes", "evidence"))
        Model.__init__(
            self,
            *(state[name] for name in _STORED),
            wide=wide and Wide(*wide),
            row_sizes=row_sizes and RowSizes(*row_sizes),
            evidence=evidence and Evidence.restored(evidence),
        )


def in_float64(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """A function of float64 rows, on real rows of any dtype, which are converted in blocks."""
    step = max(_CONVERTED_VALUES // x.shape[1], 1)
    if x.dtype != np.float64 and len(x) > step:
        return np.concatenate(
            [in_float64(function, x[at : at + step]) for at in range(0, len(x), step)]
        )
    return function(floats("X", x.astype(np.float64, copy=False)))
