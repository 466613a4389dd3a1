"""`PolynomialRegressorCV`: least squares at a degree that the data choose."""

from functools import cache
from typing import Self

from polycore.adapters.sklearn import inputs
from polycore.adapters.sklearn.regressor import PolynomialRegressor
from polycore.basis import Basis
from polycore.fitting.passes import Runner
from polycore.fitting.solve import degree as degree_search
from polycore.terms.options import whole_number


class PolynomialRegressorCV(PolynomialRegressor):
    """`PolynomialRegressor` at the degree that best predicts each row from the others.

    It goes up while degrees still lower the leave-one-out error. A degree whose predictions vary
    wildly just outside the sample loses, even if its error is a little lower. Once fitted, it has
    all that a `PolynomialRegressor` has.

    Args:
        max_degree: the highest degree to try.
        fit_intercept: include a constant term.
        interaction_only: no input appears twice in a term.
        max_interaction: at most this many distinct inputs in a term.
        q_norm: in (0, 1]. Each degree keeps the terms with `sum(exponent**q) <= degree**q`.
        verbose: show a progress bar for each pass over the rows.

    Attributes:
        degree_: the degree chosen, which may be below that of the lowest error.
        loo_errors_: the exact mean squared leave-one-out errors of degrees 1, 2, ..., weighted like
            the fit and averaged over the targets. One that would take too many refits is NaN. It
            is empty if degree 1 passes through every row.

    >>> X = np.arange(8.0)[:, None]
    >>> model = PolynomialRegressorCV().fit(X, [9.1, 3.8, 1.1, 0.1, 0.9, 4.2, 8.9, 16.0])
    >>> model.degree_, len(model.loo_errors_)
    (2, 6)
    """

    def __init__(
        self,
        max_degree: int = 10,
        *,
        fit_intercept: bool = True,
        interaction_only: bool = False,
        max_interaction: int | None = None,
        q_norm: float | None = None,
        verbose: bool = False,
    ) -> None:
        self.max_degree = max_degree
        self.fit_intercept = fit_intercept
        self.interaction_only = interaction_only
        self.max_interaction = max_interaction
        self.q_norm = q_norm
        self.verbose = verbose

    def fit_passes(self, run: Runner, is_single: bool) -> Self:
        with inputs.both_error_types():
            max_degree = whole_number("max_degree", self.max_degree, 1)
        choice = degree_search.choose(cache(self._terms), max_degree, run)
        self._model, self.degree_, self.loo_errors_ = choice
        self._is_single, self.rank_ = is_single, self._model.rank - self._first_term
        return self

    def _terms(self, degree: int) -> Basis:
        with inputs.both_error_types():
            return Basis(
                self.n_features_in_,
                degree,
                include_bias=inputs.has_intercept(self),
                interaction_only=self.interaction_only,
                max_interaction=self.max_interaction,
                q_norm=self.q_norm,
            )
