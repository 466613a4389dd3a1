"""What a selection finds for each target, and the one model that holds them all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting.model.fitted import Model
from polycore.fitting.model.raw import RowSizes, largest_ratios
from polycore.fitting.passes import Summary, quantile_of_sizes
from polycore.fitting.selection.sample import Sample
from polycore.terms.domains import Domain
from polycore.terms.families import Family
from polycore.terms.options import Term


class TargetFit(NamedTuple):
    """One target's choice, in the user's units."""

    terms: list[Term]
    coef: np.ndarray
    error: float  # the estimate of the mean squared error on new rows


class Selection(NamedTuple):
    model: Model
    errors: np.ndarray  # (k,)


def unite(
    polynomials: Sequence[TargetFit],
    family: Family,
    domain: Domain | None,
    sample: Sample,
    summary: Summary,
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
    errors = np.array([polynomial.error for polynomial in polynomials])
    sizes = _row_sizes(basis, errors, sample, summary)
    model = Model(basis, coef, len(terms), summary.x_range, summary.y_range, row_sizes=sizes)
    return Selection(model, errors)


def _row_sizes(basis: Basis, errors: np.ndarray, sample: Sample, summary: Summary) -> RowSizes:
    """So that `equation` keeps the terms that only small rows need."""
    typical = summary.y_typical
    if basis.options.family != "power" or not summary.is_skewed:
        return RowSizes(typical, typical, None)
    floor = np.maximum(quantile_of_sizes(sample.y, 0), np.minimum(np.sqrt(errors), typical))
    return RowSizes(floor, typical, largest_ratios(basis, floor).run(sample.rows))
