"""The base of the regressors whose fit is a least-squares one, and so has an uncertainty."""

import numbers
import warnings
from typing import Literal, overload

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from polycore.adapters.sklearn import training
from polycore.adapters.sklearn.fitted import CoefficientWarning, FittedPolynomial
from polycore.arrays.refusals import Origin
from polycore.fitting.inference import report
from polycore.fitting.inference.report import Report
from polycore.fitting.inference.uncertainty import Uncertainty, Undefined


class LeastSquaresPolynomial(FittedPolynomial):
    """A regressor whose `fit_passes` also sets `rank_`, to None if there was a penalty."""

    rank_: int | None

    def _uncertainty(self) -> Uncertainty:
        check_is_fitted(self)
        if self.rank_ is None:
            raise Undefined(
                "a penalty biases the fit, so its standard errors and intervals are undefined. "
                "Fit with alpha=0."
            )
        if self._model.evidence is None:
            raise Undefined(
                "this model was stored in format 1, which lacks the data for its uncertainty. "
                "Refit it."
            )
        return Uncertainty(self._model, self._model.evidence)

    @overload
    def predict(self, X: ArrayLike, return_std: Literal[False] = False) -> np.ndarray: ...
    @overload
    def predict(self, X: ArrayLike, return_std: Literal[True]) -> tuple[np.ndarray, np.ndarray]: ...
    def predict(
        self, X: ArrayLike, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """(n, d) -> (n,) or (n, k), in float64.

        Args:
            return_std: also return the standard error of the fitted mean, in the same shape.
        """
        if not return_std:
            return self._per_target(self._map_rows(X, lambda x: self._model.predict(x)))
        mean, stderr = self._mean_and_stderr(X, self._uncertainty())
        return self._per_target(mean), self._per_target(stderr)

    def _mean_and_stderr(self, X: ArrayLike, uncertainty: Uncertainty) -> list[np.ndarray]:
        both = self._map_rows(
            X, lambda x: np.hstack([self._model.predict(x), uncertainty.mean_stderr(x)])
        )
        return [part.copy() for part in np.hsplit(both, 2)]

    def predict_interval(
        self,
        X: ArrayLike,
        level: float = 0.95,
        of: Literal["observation", "mean"] = "observation",
        *,
        sample_weight: ArrayLike = 1.0,
    ) -> np.ndarray:
        """Both ends of Student's interval at each row: (n, d) -> (n, 2) or (n, k, 2).

        Args:
            level: the chance that an interval holds the value, between 0 and 1.
            of: "observation" for a new target at that row, or "mean" for the true curve.
            sample_weight: of the new observations, (n,) or a number, on the scale used in `fit`.

        >>> from polycore.adapters.sklearn import PolynomialRegressor
        >>> model = PolynomialRegressor(1).fit([[0], [1], [2], [3], [4]], [1, 3, 4, 7, 10])
        >>> model.predict_interval([[2]], of="mean").round(2)
        array([[3.96, 6.04]])
        """
        if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
            raise ValueError(f"level must be a number between 0 and 1, such as 0.95, got {level!r}")
        if of not in ("observation", "mean"):
            raise ValueError(f"of must be 'observation' or 'mean', got {of!r}")
        uncertainty = self._uncertainty()
        mean, stderr = self._mean_and_stderr(X, uncertainty)
        weights = training.read_weights(Origin("sample_weight", sample_weight), len(mean))
        training.check_weights(weights)
        margins = uncertainty.margins(
            stderr, float(level), np.inf if of == "mean" else weights.values
        )
        return self._per_target(np.stack([mean - margins, mean + margins], axis=-1))

    @property
    def residual_std_(self) -> float | np.ndarray:
        """The estimated deviation of the noise in a row of weight 1: a number, or (k,)."""
        return self._by_target(self._uncertainty().residual_std)

    @property
    def coef_stderr_(self) -> np.ndarray:
        """The standard errors of `coef_`, with NaN for terms that the data do not settle."""
        stderr = self._uncertainty().stderr[:, self._first_term :]
        return self._by_target(_noting_gaps(stderr))

    @property
    def intercept_stderr_(self) -> float | np.ndarray:
        """The standard error of `intercept_`."""
        stderr = self._uncertainty().stderr
        return self._by_target(_noting_gaps(stderr[:, 0])) if self._first_term else 0.0

    @property
    def covariance_(self) -> np.ndarray:
        """Of the intercept, if there is one, and then `coef_`: (P, P) or (k, P, P)."""
        return self._by_target(_noting_gaps(self._uncertainty().covariance()))

    def _by_target(self, values: np.ndarray) -> np.ndarray:
        return values[0] if self._is_single else values

    def summary(self) -> Report:
        """Each term's estimate, standard error, t and p; R²; and an F test for each added degree.

        It prints as text, and shows as tables in a notebook. A figure that is undefined is a dash,
        and a note says why.
        """
        names = self.get_feature_names_out().tolist()
        names = ["intercept"] * self._first_term + names
        targets = [""] if self._is_single else [f"y{at}" for at in range(len(self._model.raw.coef))]
        try:
            source: Uncertainty | Undefined = self._uncertainty()
        except Undefined as reason:
            source = reason
        return report.summarize(self._model.raw, names, targets, source)


def _noting_gaps(figures: np.ndarray) -> np.ndarray:
    if np.isnan(figures).any():
        warnings.warn(report.UNSETTLED, CoefficientWarning, stacklevel=3)
    return figures
