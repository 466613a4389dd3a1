"""A fitted polynomial. It predicts from its stable basis, never from raw coefficients."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from polycore.arrays.numpy_input import floats
from polycore.basis import Basis
from polycore.fitting.model import decimals, migration, rewriting
from polycore.fitting.model.decimals import Wide
from polycore.fitting.model.evaluation import Evaluation
from polycore.fitting.model.extended import ExtendedPolynomial
from polycore.fitting.model.fit_statistics import FitStatistics
from polycore.fitting.model.raw import FAITHFUL, RawPolynomial, RowSizes
from polycore.formats import FORMAT, check_format

_CONVERTED_VALUES = 2**21  # in a block of input that is not float64
# Terms this much larger than the largest target, or than a row's, cancel too far for float64.
_MOST_CANCELLATION, _MOST_CANCELLATION_IN_A_ROW = 1e3, 1e9
_STORED = "basis", "coef", "rank", "x_range", "y_range", "terms", "residual_rms"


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
        terms: Basis | None = None,
        residual_rms: np.ndarray | None = None,
        statistics: FitStatistics | None = None,
    ) -> None:
        """`coef` is double-double, (2k, P), and `wide` has any further digits of it.

        The ranges are those of the training data. `terms` are the plain powers that were asked for,
        if they are known, and may go on to degrees that `basis` did not need.
        """
        self.basis, self.coef, self.rank = basis, coef, rank
        self.x_range, self.y_range = x_range, y_range
        self.wide, self.row_sizes, self.terms = wide, row_sizes, terms
        self.residual_rms, self.statistics = residual_rms, statistics

    @cached_property
    def polynomials(self) -> ExtendedPolynomial:
        return ExtendedPolynomial(self.basis, self.coef, self.wide)

    @cached_property
    def _evaluation(self) -> Evaluation:
        return Evaluation(self.polynomials, self.x_range)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """(n, d) -> (n, k)"""
        return self.derivatives(x, 0)

    def derivatives(self, x: np.ndarray, order: int) -> np.ndarray:
        """(n, d) -> (n, k, d) for order 1, (n, k, d, d) for order 2."""
        return in_float64(lambda rows: self._evaluation.at(rows, order, self.cancels), x)

    @property
    def holds_in_float64(self) -> bool:
        """Whether the rounded coefficients of the stable basis reproduce the predictions."""
        rounding = np.finfo(np.float64).eps * self._evaluation.largest_sums
        return bool((rounding <= FAITHFUL * abs(self.y_range).max(axis=0)).all())

    @cached_property
    def cancels(self) -> bool:
        """Whether plain float64 would lose too many digits of the predictions."""
        with np.errstate(all="ignore"):
            total = self._evaluation.largest_sums
            limit = _MOST_CANCELLATION * abs(self.y_range).max(axis=0)
            # Powers are small together with the rows that need it. Other families are not.
            if self.row_sizes is not None and self.basis.options.family != "power":
                limit = np.minimum(limit, _MOST_CANCELLATION_IN_A_ROW * self.row_sizes.floor)
        return self.wide is not None or not (total <= limit).all()

    @cached_property
    def raw(self) -> RawPolynomial:
        """The model in plain powers: converted with digits to spare, and rounded once."""
        with decimals.precision(self.polynomials.decimal_coef.digits):
            raw = rewriting.substitute(self.polynomials.as_sum, rewriting.into_powers(self.basis))
        terms = rewriting.terms_of(self.raw_basis.plan)
        zeros = np.zeros(len(self.coef) // 2)
        with np.errstate(all="ignore"):
            coef = np.array([raw.get(term, zeros) for term in terms], float).T
        return RawPolynomial(self.raw_basis, coef, self.x_range, self.y_range, self.row_sizes)

    @cached_property
    def raw_basis(self) -> Basis:
        """The model's terms as plain powers, with any lower ones that this conversion brings."""
        if self.terms is not None:
            return self.terms
        plan = self.basis.plan
        terms = dict.fromkeys(rewriting.terms_of(plan), np.ones(1, object))
        with decimals.precision(decimals.PAIR_DIGITS):
            closure = rewriting.substitute(terms, rewriting.into_powers(self.basis))
        if len(closure) == len(terms):
            return rewriting.changed(self.basis, family="power", domain=None)
        has_bias = plan.options.include_bias
        lower_first = sorted(closure.keys() - [()] * has_bias, key=rewriting.graded_order)
        return rewriting.basis_of(plan.n_features, lower_first, include_bias=has_bias)

    def equations(self, inputs: Iterable[object] | None, digits: int | None) -> list[str]:
        """The right-hand side for each target."""
        return self.raw.equations(self.raw_basis.names(inputs), digits)

    def stored(self) -> dict[str, Any]:
        """The model as plain arrays, numbers and bases."""
        return {name: getattr(self, name) for name in _STORED} | {
            "format": FORMAT,
            "wide": self.wide and self.wide.stored(),
            "row_sizes": self.row_sizes and tuple(self.row_sizes),
            "statistics": self.statistics and self.statistics.stored(),
        }

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Model":
        check_format(state["format"], "fitted model")
        state = migration.upgraded(state)
        wide, row_sizes, statistics = state["wide"], state["row_sizes"], state["statistics"]
        return cls(
            **{name: state[name] for name in _STORED},
            wide=wide and Wide.restored(*wide),
            row_sizes=row_sizes and RowSizes(*row_sizes),
            statistics=statistics and FitStatistics.restored(statistics),
        )

    def __getstate__(self) -> dict[str, Any]:
        """For Dask's workers, who need none of what is cached."""
        return self.stored()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Formats 1 and 2 pickled this class itself."""
        vars(self).update(vars(self.restored(state)))


def in_float64(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """A function of float64 rows, on real rows of any dtype, which are converted in blocks."""
    step = max(_CONVERTED_VALUES // x.shape[1], 1)
    if x.dtype != np.float64 and len(x) > step:
        return np.concatenate(
            [in_float64(function, x[at : at + step]) for at in range(0, len(x), step)]
        )
    return function(floats("X", x.astype(np.float64, copy=False)))
