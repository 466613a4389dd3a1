"""What a selection finds for each target, and the one model that holds them all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting.model import Model
from polycore.fitting.passes import Summary
from polycore.terms.domains import Domain
from polycore.terms.options import Term


class Polynomial(NamedTuple):
    """One target's choice, in the user's units."""

    terms: list[Term]
    coef: np.ndarray
    error: float  # the estimate of the mean squared error on new rows


class Selection(NamedTuple):
    model: Model
    errors: np.ndarray  # (k,)


def unite(
    polynomials: Sequence[Polynomial], family: str, domain: Domain | None, summary: Summary
) -> Selection:
    """A model on the constant and every target's terms, in the order of a full basis."""
    found = {term for polynomial in polynomials for term in polynomial.terms}
    terms = sorted(found | {()}, key=lambda term: (len(term), term))
    places = {term: place for place, term in enumerate(terms)}
    coef = np.zeros((2 * len(polynomials), len(terms)))
    for row, polynomial in zip(coef, polynomials, strict=False):
        row[[places[term] for term in polynomial.terms]] = polynomial.coef
    if not np.isfinite(coef).all():
        raise ValueError("the coefficients overflow float64; rescale X or y")
    basis = Basis(
        summary.x_range.shape[1],
        None if terms[1:] else 0,
        terms=terms[1:] or None,
        include_bias=True,
        family=family,
        domain=domain,
    )
    model = Model(basis, coef, len(terms), summary.x_range, summary.y_range)
    return Selection(model, np.array([polynomial.error for polynomial in polynomials]))
