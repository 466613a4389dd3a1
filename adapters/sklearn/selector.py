"""`SparsePolynomialRegressor`: a polynomial whose terms the data choose."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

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
from polycore.terms.domains import Bounds
from polycore.terms.families import Family
from polycore.terms.options import Term, whole_number

_LIMITS = "interaction_only", "max_interaction", "q_norm"


class SparsePolynomialRegressor(FittedPolynomial):
    """A polynomial with only the terms that the data support: (n, d) -> (n,) or (n, k).

    With an orthogonal family it is a surrogate, whose terms are chosen by cross-validation to
    predict well. With `family="power"` it finds equations: the plain powers that matter and
    that noise cannot explain, whatever the units. Each target gets its own terms.

    Args:
        degree: the candidates' highest degree, or an inclusive `(lowest, highest)` pair. With None,
            a surrogate grows its own candidates, and equations search up to 256 of them.
        family: "legendre" or "chebyshev" for inputs in ranges, "hermite" for normal inputs,
            `polycore.Jacobi` for beta and `polycore.Laguerre` for gamma inputs, or "power" for
            equations.
        interaction_only: no input appears twice in a term.
        max_interaction: at most this many distinct inputs in a term.
        q_norm: in (0, 1]. Candidates have `sum(exponent**q) <= degree**q`.
        terms: in place of `degree`, the candidates, each a tuple of column numbers or names. The
            constant is always one.
        domain: a surrogate's `(low, high)`, mapped to [-1, 1]. By default it is each input's
            range. For Hermite and Laguerre it is placed so that their distribution suits the data.
        tolerance: for equations, the share of a target's standard deviation that a term must
            explain. By default it is 0.01, except that exact data keep their small terms, and so
            does an equation whose small terms matter together. With 0, only noise sets a limit.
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

    # Files of format 2 lack these.
    interaction_only, terms, tolerance = False, None, None

    def __init__(
        self,
        degree: int | tuple[int, int] | None = None,
        *,
        family: Family = "legendre",
        interaction_only: bool = False,
        max_interaction: int | None = None,
        q_norm: float | None = None,
        terms: Any = None,
        domain: tuple[ArrayLike, ArrayLike] | None = None,
        tolerance: float | None = None,
        verbose: bool = False,
    ) -> None:
        self.degree = degree
        self.family = family
        self.interaction_only = interaction_only
        self.max_interaction = max_interaction
        self.q_norm = q_norm
        self.terms = terms
        self.domain = domain
        self.tolerance = tolerance
        self.verbose = verbose

    def fit_passes(self, run: Runner, is_single: bool) -> Self:
        is_open = self.degree is None and self.terms is None
        bounds = self._bounds(surrogate.MAX_DEGREE if is_open else self.degree)
        if bounds.options.family == "power":
            if self.domain is not None:
                raise ValueError("family='power' chooses among your own variables; give no domain")
            bounds = self._bounds(discovery.own_degree(bounds)) if is_open else bounds
            selection = discovery.fit(bounds, self.tolerance, run)
        elif self.tolerance is not None:
            raise ValueError("tolerance is for equations; give family='power', or no tolerance")
        else:
            track = partial(tqdm, desc="search", unit="fold") if self.verbose else iter
            selection = surrogate.fit(bounds, not is_open, run, track)
        self._model, self._is_single = selection.model, is_single
        self.loo_error_ = float(selection.errors[0]) if is_single else selection.errors
        return self

    def _bounds(self, degree: int | tuple[int, int] | None) -> Basis:
        """The candidates: the constant first, and then by degree."""
        options: dict[str, Any] = {"family": self.family, "domain": self.domain}
        if self.terms is None:
            options |= {name: getattr(self, name) for name in _LIMITS}
        else:
            listed = inputs.basis_of(self).options.terms or ()
            degree, options["terms"] = None, sorted(filter(None, listed), key=len)
        with inputs.both_error_types():
            basis = Basis(self.n_features_in_, degree, include_bias=True, **options)
            whole_number("degree", basis.options.highest, 1)
        return basis

    def _sobol_options(self) -> dict[str, Any]:
        errors = np.sqrt(np.atleast_1d(self.loo_error_))
        return {"errors": errors, "is_surrogate": self.domain_ is not None}

    @property
    def terms_(self) -> list[Term]:
        check_is_fitted(self)
        return list(self._model.basis.options.terms or ())

    @property
    def domain_(self) -> Bounds | None:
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
