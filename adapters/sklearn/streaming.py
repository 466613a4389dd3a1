"""The base of the regressors: it reads the data, and they see only passes over it."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from tqdm.auto import tqdm

from polycore.adapters.sklearn import inputs
from polycore.fitting.passes import Pass, Rows, Runner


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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """X is (n, d); y is (n,) or (n, k); `sample_weight` is (n,) or one number."""
        with inputs.unchanged_on_failure(self):
            X = inputs.training_rows(self, X)
            rows, is_single = training_data(X, y, sample_weight)
            return self.fit_passes(partial(self._run, rows), is_single)

    def _run(self, rows: Rows, step: Pass) -> Any:
        if not self.verbose:
            return step.run(rows)
        with tqdm(total=len(rows.x), desc=step.name, unit="row", unit_scale=True) as bar:
            return step.run(rows, bar.update)

    def _map_rows(self, X: Any, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Reads new rows, and applies a function from dense (n, d) to (n, ...), maybe in blocks."""
        return function(inputs.rows(self, X))


def training_data(X: np.ndarray, y: Any, sample_weight: Any) -> tuple[Rows, bool]:
    """Checked rows, and whether y is a single vector."""
    if y is None:
        raise ValueError("PolynomialRegressor requires y to be passed, but the target y is None")
    y = inputs.numbers("y", y, ensure_2d=False, ensure_min_samples=0)
    if y.ndim == 0 or len(y) != len(X):
        raise ValueError(f"y has shape {y.shape}, expected {len(X)} rows like X")
    w = None
    if isinstance(sample_weight, numbers.Real):
        w = np.broadcast_to(float(sample_weight), (len(X), 1))
    elif sample_weight is not None:
        w = inputs.numbers("sample_weight", sample_weight, ensure_2d=False, ensure_min_samples=0)
        if w.shape != (len(X),):
            raise ValueError(f"sample_weight has shape {w.shape}, expected ({len(X)},)")
        w = w[:, None]
    return Rows(X, y[:, None] if y.ndim == 1 else y, w), y.ndim == 1
