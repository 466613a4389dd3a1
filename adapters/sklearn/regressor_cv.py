"""`PolynomialRegressorCV`: least squares at the degree with the lowest leave-one-out error."""

from typing import Self

from polycore.adapters.sklearn import inputs
from polycore.adapters.sklearn.inference import LeastSquaresPolynomial
from polycore.basis import Basis
from polycore.fitting.passes import Runner
from polycore.fitting.solve import leave_one_out
from polycore.terms.options import whole_number


class PolynomialRegressorCV(LeastSquaresPolynomial):
    """`PolynomialRegressor` at the degree that best predicts each row from the others.

    The errors are exact, and all come from one fit of the highest degree. It stops before a degree
    that the rows cannot settle, or that adds nothing. Once fitted, it has all that a
    `PolynomialRegressor` has.

    Args:
        max_degree: the highest degree to try.
        fit_intercept: include a constant term.
        interaction_only: no input appears twice in a term.
        max_interaction: at most this many distinct inputs in a term.
        verbose: show a progress bar for each pass over the rows.

    Attributes:
        degree_: the degree chosen. Of degrees whose errors differ only by rounding, the lowest.
        loo_errors_: the mean squared leave-one-out errors of degrees 1, 2, ..., weighted like the
            fit and averaged over the targets. It is empty if degree 1 passes through every row.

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
        verbose: bool = False,
    ) -> None:
        self.max_degree = max_degree
        self.fit_intercept = fit_intercept
        self.interaction_only = interaction_only
        self.max_interaction = max_interaction
        self.verbose = verbose

    def fit_passes(self, run: Runner, is_single: bool) -> Self:
        with inputs.both_error_types():
            max_degree = whole_number("max_degree", self.max_degree, 1)
        choice = leave_one_out.choose(self._terms, max_degree, run)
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
            )
