"""The base of the regressors: it reads the data, and answers from the polynomial that they fit."""

import numbers
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from polycore.adapters.sklearn import inputs, training
from polycore.adapters.sklearn.features import term_names
from polycore.adapters.sklearn.training import TrainingData
from polycore.arrays import resolution
from polycore.arrays.refusals import Origin
from polycore.arrays.tables import Table
from polycore.fitting.model.fitted import Model
from polycore.fitting.passes import Pass, Runner
from polycore.fitting.sobol import indices as sobol
from polycore.fitting.sobol.indices import SobolIndices
from polycore.polynomial import Polynomial
from polycore.terms.options import whole_number


class CoefficientWarning(UserWarning):
    """Coefficients cannot reproduce the predictions in float64, or some are not identifiable."""


class FittedPolynomial(MultiOutputMixin, RegressorMixin, BaseEstimator, ABC):
    """A regressor that is fitted by passes over the rows, in one process or on Dask."""

    _model: Model
    _is_single: bool  # y was a vector
    verbose = False

    @abstractmethod
    def fit_passes(self, run: Runner, is_single: bool) -> Self:
        """Sets `_model` and `_is_single` from the rows that `run` measures.

        Args:
            run: runs a pass over all the rows, in any order, and returns its merged state.
            is_single: y was a vector.
        """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """X is (n, d), dense or sparse; y is (n,) or (n, k); the weights are (n,) or a number."""
        training.check_in_memory(X=X, y=y, sample_weight=sample_weight)
        with inputs.unchanged_on_failure(self):
            x = inputs.read_matrix(Origin("X", X), least_rows=1)
            inputs.record_columns(self, x)
            data = training.read(x, y, sample_weight)
            for spans in data.spans():
                resolution.check(spans)
            return self.fit_passes(partial(self._run, data), data.is_single)

    def _run(self, data: TrainingData, step: Pass) -> Any:
        if not self.verbose:
            return data.run(step)
        with tqdm(total=len(data.y.values), desc=step.name, unit="row", unit_scale=True) as bar:
            return data.run(step, bar.update)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R² of the predictions. y and the weights are read as in `fit`."""
        training.check_in_memory(X=X, y=y, sample_weight=sample_weight)
        predicted = self.predict(X)
        targets = training.read_beside(Origin("y", y), len(predicted), 2)
        inputs.check_finite(targets._replace(values=targets.values.reshape(len(predicted), -1)))
        weights = None
        if sample_weight is not None and not isinstance(sample_weight, numbers.Real):
            origin = Origin("sample_weight", sample_weight)
            weights = training.read_beside(origin, len(predicted), 1).values
        return r2_score(targets.values, predicted, sample_weight=weights)

    def _map_rows(self, X: ArrayLike, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Reads new rows, and applies a function from dense (n, d) to (n, ...), maybe in blocks."""
        x = inputs.new_rows(self, X)
        try:
            if isinstance(x, np.ndarray):
                return function(x)
            blocks = inputs.dense_blocks(x.tocsr())
            return np.concatenate([function(block) for _, block in blocks])
        except ValueError:
            inputs.check_finite(Table(x, {}, Origin("X", X)))
            raise

    def predict(self, X: ArrayLike) -> np.ndarray:
        """(n, d) -> (n,) or (n, k), in float64."""
        return self._per_target(self._map_rows(X, lambda x: self._model.predict(x)))

    def gradient(self, X: ArrayLike) -> np.ndarray:
        """The model's first derivatives: (n, d) -> (n, d), or (n, k, d) for several targets."""
        return self._per_target(self._map_rows(X, lambda x: self._model.derivatives(x, 1)))

    def hessian(self, X: ArrayLike) -> np.ndarray:
        """The model's second derivatives: (n, d) -> (n, d, d), or (n, k, d, d)."""
        return self._per_target(self._map_rows(X, lambda x: self._model.derivatives(x, 2)))

    @property
    def polynomial_(self) -> Polynomial:
        """The model as a `polycore.Polynomial` in its stable basis, for use anywhere.

        >>> from polycore.adapters.sklearn import PolynomialRegressor
        >>> model = PolynomialRegressor(2).fit([[2000], [2010], [2020]], [100, 0, 100])
        >>> model.polynomial_([[2015.0]]), model.polynomial_.jacobian([2015.0])
        (array([25.]), array([10.]))
        """
        check_is_fitted(self)
        model, targets = self._model, 0 if self._is_single else slice(None)
        if not model.holds_in_float64:
            warnings.warn(
                "this polynomial cannot reproduce the predictions in float64, because its terms "
                "cancel towards the ends of the inputs' ranges. predict, gradient and hessian use "
                "more digits. Take logarithms of skewed columns, or lower the degree.",
                CoefficientWarning,
                stacklevel=2,
            )
        coef, y_range = model.polynomials.high.T[:, targets], model.y_range[:, targets]
        return Polynomial(model.basis, coef, x_range=model.x_range, y_range=y_range)

    def sobol_indices(self, dists: object = None) -> SobolIndices:
        """The model's mean and variance for independent inputs, and each input's share of it.

        They come exactly from the coefficients. A constant model's shares are NaN, with a warning.
        It raises `ValueError` if much of the variance comes from places far from the sample.

        Args:
            dists: a frozen `scipy.stats` distribution for all inputs, a list of one for each, or a
                dict by column name or number. A number holds its input fixed. An input with None,
                or left out, is uniform over its training range, or follows a surrogate's family
                on its domain.

        >>> from polycore.adapters.sklearn import PolynomialRegressor
        >>> X = np.array([[a, b] for a in (-1, 0, 1) for b in (-1, 0, 1)])
        >>> indices = PolynomialRegressor(2).fit(X, X[:, 0] + X[:, 0] * X[:, 1]).sobol_indices()
        >>> indices.first_order.round(9), indices.total_order.round(9)
        (array([0.75, 0.  ]), array([1.  , 0.25]))
        """
        check_is_fitted(self)
        given = {} if dists is None else inputs.by_column(self, "dists", dists)
        names = getattr(self, "feature_names_in_", None)
        found = sobol.indices(self._model, given, names, **self._sobol_options())
        return SobolIndices(*(np.asarray(part)[0] for part in found)) if self._is_single else found

    def onnx_shape_calculator(self) -> Callable[..., None]:
        """For skl2onnx, which is imported only once it asks."""
        from polycore.adapters.sklearn.onnx_export import shape_predictions

        return shape_predictions

    def onnx_converter(self) -> Callable[..., None]:
        """For skl2onnx."""
        from polycore.adapters.sklearn.onnx_export import convert_predictions

        return convert_predictions

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_model" in state:
            state["_model"] = self._model.stored()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(stored := state.get("_model"), dict):  # formats 1 and 2 held the object
            state = state | {"_model": Model.restored(stored)}
        super().__setstate__(state)

    def _sobol_options(self) -> dict[str, Any]:
        """What `sobol.indices` needs to know beyond the model."""
        return {}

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
