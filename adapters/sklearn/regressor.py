"""`PolynomialRegressor`: least squares on polynomial terms, without holding them."""

import numbers
from typing import Any, Self

import numpy as np

from polycore.adapters.sklearn import inputs
from polycore.adapters.sklearn.inference import LeastSquaresPolynomial
from polycore.fitting.passes import Runner
from polycore.fitting.solve import solver


class PolynomialRegressor(LeastSquaresPolynomial):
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
        coef_stderr_: the standard errors of `coef_`. They, `intercept_stderr_`, `covariance_`,
            `residual_std_`, the intervals and `summary` take weights as inverse variances.

    >>> model = PolynomialRegressor(2).fit([[2000], [2010], [2020]], [100, 0, 100])
    >>> model.equation()
    'y = 4040100 - 4020 x0 + x0^2'
    """

    q_norm: float | None = None  # for pickles that lack it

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
        # A penalty settles every term, so the solver never learns how many the data would.
        self.rank_ = None if self.alpha else self._model.rank - self._first_term
        return self
