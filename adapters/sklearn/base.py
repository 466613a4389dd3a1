"""The base of the regressors: it reads the data, and they see only passes over it."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from tqdm.auto import tqdm

from polycore.adapters.sklearn import inputs, training
from polycore.adapters.sklearn.training import TrainingData
from polycore.arrays import resolution
from polycore.arrays.refusals import Origin
from polycore.arrays.tables import Table
from polycore.fitting.passes import Pass, Runner


class StreamingRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator, ABC):
    """A regressor that is fitted by passes over the rows, in one process or on Dask."""

    verbose = False

    @abstractmethod
    def fit_passes(self, run: Runner, is_single: bool) -> Self:
        """Fits to whatever rows `run` measures. The columns have been recorded already.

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
