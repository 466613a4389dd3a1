"""`PolynomialRegressor`: least squares on polynomial terms, without holding them."""

import numbers
import warnings
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from polycore.adapters.sklearn import inputs
from polycore.adapters.sklearn.features import term_names
from polycore.adapters.sklearn.streaming import StreamingRegressor
from polycore.fitting import solver
from polycore.fitting.model import Model
from polycore.fitting.passes import Runner
from polycore.terms.options import whole_number


class CoefficientWarning(UserWarning):
    """Raw coefficients cannot reproduce the model's predictions in float64."""


class PolynomialRegressor(StreamingRegressor):
    """The least-squares polynomial, in any units and at any degree: (n, d) -> (n,) or (n, k).

    It streams the rows, so memory does not grow with them, and needs no scaling of the inputs.

    Args:
        degree: the highest degree, or an inclusive `(lowest, highest)` pair.
        alpha: a ridge penalty. The fit minimizes `sum(w * (y - f(x))**2) + alpha * sum(c**2)`,
            where c are the coefficients of f, less the intercept, in the standardized inputs
            `(x - mean) / std`. Where shifting an input would change the terms, it is divided by
            its root mean square instead. All these statistics are weighted by w.
        fit_intercept: include a constant term.
        interaction_only: no input appears twice in a term.
        max_interaction: at most this many distinct inputs in a term.
        q_norm: in (0, 1]. It keeps the terms with `sum(exponent**q) <= degree**q`.
        terms: in place of `degree`, the terms wanted, each a tuple of column numbers or names.
        verbose: show a progress bar for each pass over the rows.

    Attributes:
        coef_: (P,) or (k, P), in your units and in the order of `get_feature_names_out`.
        intercept_: a number, or (k,).
        rank_: how many independent terms the data hold, not counting the intercept. It is None
            with a penalty.

    >>> model = PolynomialRegressor(2).fit([[2000], [2010], [2020]], [100, 0, 100])
    >>> model.equation()
    'y = 4040100 - 4020 x0 + x0^2'
    """

    q_norm: float | None = None  # for pickles that lack it
    _model: Model
    _is_single: bool  # y was a vector

    def __init__(
        self,
        degree: Any = 2,
        *,
        alpha: float = 0.0,
        fit_intercept: bool = True,
        interaction_only: bool = False,
        max_interaction: int | None = None,
        q_norm: float | None = None,
        terms: Any = None,
        verbose: bool = False,
    ) -> None:
        self.degree = degree
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.interaction_only = interaction_only
        self.max_interaction = max_interaction
        self.q_norm = q_norm
        self.terms = terms
        self.verbose = verbose

    def fit_passes(self, run: Runner, is_single: bool) -> Self:
        if not (isinstance(self.alpha, numbers.Real) and 0 <= float(self.alpha) < np.inf):
            raise ValueError(f"alpha must be a finite number, at least 0, got {self.alpha!r}")
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise ValueError(f"fit_intercept must be True or False, got {self.fit_intercept!r}")
        terms = inputs.basis_of(self, include_bias=self.fit_intercept)
        self._model, self._is_single = solver.fit(terms, float(self.alpha), run), is_single
        # A penalty settles every term, so the solver never learns how many the data would.
        self.rank_ = None if self.alpha else self._model.rank - self._first_term
        return self

    def predict(self, X: Any) -> np.ndarray:
        """(n, d) -> (n,) or (n, k), in float64."""
        return self._per_target(self._map_rows(X, lambda x: self._model.predict(x)))

    def gradient(self, X: Any) -> np.ndarray:
        """The model's first derivatives: (n, d) -> (n, d), or (n, k, d) for several targets."""
        return self._per_target(self._map_rows(X, lambda x: self._model.derivatives(x, 1)))

    def hessian(self, X: Any) -> np.ndarray:
        """The model's second derivatives: (n, d) -> (n, d, d), or (n, k, d, d)."""
        return self._per_target(self._map_rows(X, lambda x: self._model.derivatives(x, 2)))

    def _per_target(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0] if self._is_single else values

    @property
    def _first_term(self) -> int:
        return int(self._model.basis.options.include_bias)

    def _raw_coefficients(self) -> np.ndarray:
        check_is_fitted(self)
        if not self._model.raw_coef_is_faithful:
            warnings.warn(
                "these coefficients cannot reproduce the predictions in float64, because their "
                "terms cancel. predict, gradient and hessian do not use them. For usable ones, "
                "center the inputs or lower the degree.",
                CoefficientWarning,
                stacklevel=3,
            )
        return self._model.raw_coef.copy()

    @property
    def coef_(self) -> np.ndarray:
        coef = self._raw_coefficients()[:, self._first_term :]
        return coef[0] if self._is_single else coef

    @property
    def intercept_(self) -> Any:
        coef = self._raw_coefficients()
        return (coef[0, 0] if self._is_single else coef[:, 0]) if self._first_term else 0.0

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the terms of `coef_`."""
        check_is_fitted(self)
        return term_names(self, self._model.raw_basis, input_features)[self._first_term :]

    def equation(self, digits: int | None = None) -> str:
        """The model as text, a line for each target, without terms that are zero to rounding.

        Args:
            digits: significant digits. By default six, and more where terms cancel.
        """
        self._raw_coefficients()
        digits = None if digits is None else whole_number("digits", digits, 1)
        sides = self._model.equations(getattr(self, "feature_names_in_", None), digits)
        targets = ["y"] if self._is_single else [f"y{target}" for target in range(len(sides))]
        return "\n".join(f"{target} = {side}" for target, side in zip(targets, sides, strict=True))
