"""`SparsePolynomialRegressor`: a polynomial whose terms the data choose."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from polycore.adapters.sklearn import inputs
from polycore.adapters.sklearn.features import term_names
from polycore.adapters.sklearn.fitted import FittedPolynomial
from polycore.basis import Basis
from polycore.fitting.equations import discovery
from polycore.fitting.passes import Runner
from polycore.fitting.surrogate import surrogate
from polycore.terms.options import Bounds, Term, whole_number


class SparsePolynomialRegressor(FittedPolynomial):
    """A polynomial with only the terms that the data support: (n, d) -> (n,) or (n, k).

    With an orthogonal family it is a surrogate, whose terms are chosen by cross-validation to
    predict well. With `family="power"` it finds equations: the plain powers that noise cannot
    explain, whatever the units. Each target gets its own terms.

    Args:
        degree: the candidates' highest degree. With None, a surrogate grows its own candidates,
            and equations search up to 256 of them.
        family: "legendre" or "chebyshev" for inputs in ranges, "hermite" for normal inputs, or
            "power" for equations.
        q_norm: in (0, 1]. Candidates have `sum(exponent**q) <= degree**q`.
        max_interaction: at most this many distinct inputs in a term.
        domain: a surrogate's `(low, high)`, mapped to [-1, 1]. By default it is each input's
            range, or its mean ± deviation for Hermite.
        verbose: show progress bars.

    Attributes:
        terms_: the P terms chosen for any target, less the constant, as `terms` takes them.
        coef_: (P,) or (k, P), for `terms_` in `family` on `domain_`; 0 where a target lacks a term.
        intercept_: a number, or (k,).
        domain_: `(low, high)`, each with d numbers. It is None for equations.
        loo_error_: the estimated mean squared error on new rows: a number, or (k,).

    >>> X = np.random.default_rng(0).uniform(0, 10, (50, 3))
    >>> SparsePolynomialRegressor(family="power").fit(X, X[:, 0] * X[:, 2] ** 2 - 4).equation()
    'y = -4 + x0 x2^2'
    """

    def __init__(
        self,
        degree: int | None = None,
        *,
        family: str = "legendre",
        q_norm: float | None = None,
        max_interaction: int | None = None,
        domain: tuple[ArrayLike, ArrayLike] | None = None,
        verbose: bool = False,
    ) -> None:
        self.degree = degree
        self.family = family
        self.q_norm = q_norm
        self.max_interaction = max_interaction
        self.domain = domain
        self.verbose = verbose

    def fit_passes(self, run: Runner, is_single: bool) -> Self:
        if self.family == "power":
            if self.domain is not None:
                raise ValueError("family='power' chooses among your own variables; give no domain")
            degree = discovery.own_degree(self._bounds(2)) if self.degree is None else self.degree
            selection = discovery.fit(self._bounds(degree), run)
        else:
            bounds = self._bounds(surrogate.MAX_DEGREE if self.degree is None else self.degree)
            track = partial(tqdm, desc="search", unit="fold") if self.verbose else iter
            selection = surrogate.fit(bounds, self.degree is not None, run, track)
        self._model, self._is_single = selection.model, is_single
        self.loo_error_ = float(selection.errors[0]) if is_single else selection.errors
        return self

    def _bounds(self, degree: int) -> Basis:
        with inputs.both_error_types():
            return Basis(
                self.n_features_in_,
                whole_number("degree", degree, 1),
                include_bias=True,
                max_interaction=self.max_interaction,
                q_norm=self.q_norm,
                family=self.family,
                domain=self.domain,
            )

    @property
    def terms_(self) -> list[Term]:
        check_is_fitted(self)
        return list(self._model.basis.options.terms or ())

    @property
    def domain_(self) -> tuple[Bounds, Bounds] | None:
        check_is_fitted(self)
        return self._model.basis.options.domain

    def _own_coefficients(self) -> np.ndarray:
        check_is_fitted(self)
        high, _ = np.split(self._model.coef, 2)
        return (high[0] if self._is_single else high).copy()

    @property
    def coef_(self) -> np.ndarray:
        return self._own_coefficients()[..., 1:]

    @property
    def intercept_(self) -> np.ndarray | float:
        return self._own_coefficients().T[0]

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        """The names of `terms_`."""
        check_is_fitted(self)
        return term_names(self, self._model.basis, input_features)[1:]
