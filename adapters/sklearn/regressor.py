"""`PolynomialRegressor`: least squares on polynomial terms, without holding them."""

import numbers
import warnings
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from polycore.adapters.sklearn import inputs, training
from polycore.adapters.sklearn.fitted import CoefficientWarning, FittedPolynomial
from polycore.arrays.refusals import Origin
from polycore.fitting.inference import report
from polycore.fitting.inference.report import Report
from polycore.fitting.inference.uncertainty import Uncertainty, Undefined
from polycore.fitting.passes import Runner
from polycore.fitting.solve import solver


class PolynomialRegressor(FittedPolynomial):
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
        polynomial_: the model as a `polycore.Polynomial`, in its stable basis.
        rank_: how many independent terms the data hold, not counting the intercept. It is None
            with a penalty.
        coef_stderr_: the standard errors of `coef_`. They, `intercept_stderr_`, `covariance_`,
            `residual_std_`, the intervals and `summary` take weights as inverse variances.

    >>> model = PolynomialRegressor(2).fit([[2000], [2010], [2020]], [100, 0, 100])
    >>> model.equation()
    'y = 4040100 - 4020 x0 + x0^2'
    """

    rank_: int | None
    q_norm: float | None = None  # format 1 lacks it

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
        terms = inputs.basis_of(self, include_bias=inputs.has_intercept(self))
        self._model, self._is_single = solver.fit(terms, float(self.alpha), run), is_single
        # A penalty determines every term, so the solver never learns how many the data would.
        self.rank_ = None if self.alpha else self._model.rank - self._first_term
        return self

    def _uncertainty(self) -> Uncertainty:
        check_is_fitted(self)
        if self.rank_ is None:
            raise Undefined(
                "a penalty biases the fit, so its standard errors and intervals are undefined. "
                "Fit with alpha=0."
            )
        if self._model.statistics is None:
            raise Undefined(
                "this model was stored in format 1, which lacks the data for its uncertainty. "
                "Refit it."
            )
        return Uncertainty(self._model, self._model.statistics)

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
            return super().predict(X)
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
        """The standard errors of `coef_`, with NaN for terms that are not identifiable."""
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
        warnings.warn(report.UNIDENTIFIABLE, CoefficientWarning, stacklevel=3)
    return figures
