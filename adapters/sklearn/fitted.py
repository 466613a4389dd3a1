"""The base of the regressors that end in one polynomial: all that they do once it is fitted."""

import warnings
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from polycore.adapters.sklearn import inputs
from polycore.adapters.sklearn.base import StreamingRegressor
from polycore.adapters.sklearn.features import term_names
from polycore.fitting.model.fitted import Model
from polycore.fitting.sobol import indices as sobol
from polycore.fitting.sobol.indices import SobolIndices
from polycore.terms.options import whole_number


class CoefficientWarning(UserWarning):
    """Raw coefficients cannot reproduce the predictions in float64, or some are not settled."""


class FittedPolynomial(StreamingRegressor):
    """A regressor whose `fit_passes` sets `_model` and `_is_single`."""

    _model: Model
    _is_single: bool  # y was a vector

    def predict(self, X: Any) -> np.ndarray:
        """(n, d) -> (n,) or (n, k), in float64."""
        return self._per_target(self._map_rows(X, lambda x: self._model.predict(x)))

    def gradient(self, X: Any) -> np.ndarray:
        """The model's first derivatives: (n, d) -> (n, d), or (n, k, d) for several targets."""
        return self._per_target(self._map_rows(X, lambda x: self._model.derivatives(x, 1)))

    def hessian(self, X: Any) -> np.ndarray:
        """The model's second derivatives: (n, d) -> (n, d, d), or (n, k, d, d)."""
        return self._per_target(self._map_rows(X, lambda x: self._model.derivatives(x, 2)))

    def sobol_indices(self, dists: object = None) -> SobolIndices:
        """The model's mean and variance for independent inputs, and each input's share of it.

        They come exactly from the coefficients. A constant model's shares are NaN, with a warning.

        Args:
            dists: a frozen `scipy.stats` distribution for all inputs, a list of one for each, or a
                dict by column name or number. A number holds its input fixed. An input with None,
                or left out, is uniform over its training range.

        >>> from polycore.adapters.sklearn import PolynomialRegressor
        >>> X = np.array([[a, b] for a in (-1, 0, 1) for b in (-1, 0, 1)])
        >>> indices = PolynomialRegressor(2).fit(X, X[:, 0] + X[:, 0] * X[:, 1]).sobol_indices()
        >>> indices.first_order.round(9), indices.total_order.round(9)
        (array([0.75, 0.  ]), array([1.  , 0.25]))
        """
        check_is_fitted(self)
        given = {} if dists is None else inputs.by_column(self, "dists", dists)
        found = sobol.indices(self._model, given, getattr(self, "feature_names_in_", None))
        return SobolIndices(*(np.asarray(part)[0] for part in found)) if self._is_single else found

    def _per_target(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0] if self._is_single else values

    @property
    def _first_term(self) -> int:
        return int(self._model.basis.options.include_bias)

    def _raw_coefficients(self) -> np.ndarray:
        check_is_fitted(self)
        if not self._model.raw.is_faithful:
            warnings.warn(
                "these coefficients cannot reproduce the predictions in float64, because their "
                "terms cancel. predict, gradient and hessian do not use them. For usable ones, "
                "center the inputs or lower the degree.",
                CoefficientWarning,
                stacklevel=3,
            )
        return self._model.raw.coef.copy()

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
