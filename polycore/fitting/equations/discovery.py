"""Equations: for each target, the plain powers that noise cannot explain.

One pass reduces the rows to a triangular factor, on which the search runs. Another tests the chosen
terms again without assuming that the noise has one size everywhere, and drops those that fail.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting import passes
from polycore.fitting.equations import visibility
from polycore.fitting.equations.input_noise import InputNoise
from polycore.fitting.equations.subsets import Fit, Subsets, independent
from polycore.fitting.passes import Pass, Rows, Runner
from polycore.fitting.selection.factors import as_tuples, terms_of
from polycore.fitting.selection.reduction import triangle
from polycore.fitting.selection.result import Polynomial, Selection, unite
from polycore.fitting.selection.sample import draw
from polycore.terms.options import Term

MAX_CANDIDATES = 4000

_OWN_DEGREES, _OWN_CANDIDATES = range(2, 9), 256
_SAMPLE_ROWS = 1000
_ODDS = 100  # against any term of a degree being true, beside the usual price of log(n)
_TILE_VALUES = 2**16


class _Units(NamedTuple):
    """The powers of two that bring the data within ±1, so that no term overflows."""

    x: np.ndarray
    y: np.ndarray


class _Claim(NamedTuple):
    """A target's chosen terms, in the form that the test reads."""

    target: int
    places: np.ndarray  # among the terms that the pass expands
    coef: np.ndarray
    inverse: np.ndarray  # of R: the terms times it are orthonormal


def own_degree(bounds: Basis) -> int:
    """The degree to search when none is given. `bounds` has the user's other options."""
    arguments = bounds.arguments()
    del arguments["degree"]
    counts = {p: Basis(degree=p, **arguments).n_terms for p in _OWN_DEGREES}
    lowest = 2 if counts[2] <= MAX_CANDIDATES else 1
    return max((p for p, count in counts.items() if count <= _OWN_CANDIDATES), default=lowest)


def fit(basis: Basis, run: Runner) -> Selection:
    """Chooses among the terms of `basis`: plain powers by degree, with the constant."""
    if basis.n_terms > MAX_CANDIDATES:
        raise ValueError(
            f"{basis.n_features:,} inputs at degree {basis.options.highest} give more than the "
            f"{MAX_CANDIDATES:,} candidates that family='power' can search. Lower the degree, set "
            "max_interaction or q_norm, or use family='legendre'."
        )
    basis.options.check_limits()
    summary = run(passes.summarize(basis.n_features, False))
    if summary is None:
        raise ValueError("there is nothing to fit: no rows, or every sample weight is zero")
    count, k = basis.n_terms, summary.y_range.shape[1]
    sample = draw(run, basis.n_features, k, _SAMPLE_ROWS)
    copies = 1 if sample.is_discrete else sample.n_copies / len(sample.x)
    n_distinct = summary.n_rows / copies
    if sample.n_copies == summary.n_rows and not sample.is_discrete:
        run, copies = (lambda step: step.run(sample.rows)), 1

    units = _Units(*(np.frexp(abs(r).max(axis=0))[1] for r in (summary.x_range, summary.y_range)))
    factor = triangle(partial(_design, basis, units), count + k, sample, summary.n_rows, run)
    weight_unit = abs(factor[:, 0]).max()
    lengths = np.linalg.norm(factor / weight_unit, axis=0) * weight_unit
    lengths[lengths == 0] = 1
    columns, targets = np.split(factor / lengths, [count], axis=1)
    terms = as_tuples(terms_of(basis), basis.n_features)
    degrees = list(map(len, terms))
    up_to_degree = np.searchsorted(degrees, degrees, side="right")
    prices = np.log(n_distinct) + 2 * np.log(_ODDS * up_to_degree)
    free = independent(columns)
    starts = [free[free < end] for end in np.unique(up_to_degree[free])[1:]]
    searches = [Subsets(columns, target, prices, n_distinct) for target in targets.T]
    noise = InputNoise(terms, columns, lengths, free)
    fits = {
        target: search.shortened(search.best(starts), noise.unexplained)
        for target, search in enumerate(searches)
    }

    polynomials, exact = {}, []
    while fits:
        tests = _test(fits, terms, lengths, units, run)
        for (target, chosen), (squared_t, error) in zip(list(fits.items()), tests, strict=True):
            margins = squared_t / copies / prices[chosen.subset]
            if (margins < 1).any():
                rest = searches[target].fit(np.delete(chosen.subset, margins.argmin()))
                fits[target] = searches[target].improve(rest, may_add=False)
                continue
            subset, y_unit = fits.pop(target).subset, units.y[target]
            coef = chosen.coef * lengths[count + target] / lengths[subset]
            own_terms = [terms[place] for place in subset]
            polynomials[target] = _in_user_units(own_terms, coef, error, units.x, y_unit)
            exact += [target] * bool(chosen.total <= chosen.floor)
    selection = unite([polynomials[target] for target in range(k)], "power", None, sample, summary)
    residuals = sample.y - selection.model.predict(sample.x)
    visibility.check_offsets(terms, residuals, sample, summary)
    for target in exact:
        visibility.check_exact(residuals[:, target], sample.y[:, target], summary.y_typical[target])
    return selection


def _in_user_units(
    terms: list[Term], coef: np.ndarray, error: float, x_units: np.ndarray, y_unit: int
) -> Polynomial:
    term_units = np.array([x_units[list(term)].sum() for term in terms], int)
    with np.errstate(over="ignore", under="ignore"):
        coef, error = np.ldexp(coef, y_unit - term_units), float(np.ldexp(error, 2 * y_unit))
    if (abs(coef) < np.finfo(np.float64).tiny).any() or (abs(term_units) > 1000).any():
        raise ValueError("the terms or their coefficients leave float64's range; rescale X or y")
    return Polynomial(terms, coef, error)


def _design(basis: Basis, units: _Units, rows: Rows) -> np.ndarray:
    tile = np.empty((len(rows.x), basis.n_terms + len(units.y)), order="F")
    basis.expand(np.ldexp(rows.x, -units.x), out=tile[:, : basis.n_terms])
    np.ldexp(rows.y, -units.y, out=tile[:, basis.n_terms :])
    if rows.w is not None:
        tile *= np.sqrt(rows.w)
    return tile


def _test(
    fits: dict[int, Fit], terms: list[Term], lengths: np.ndarray, units: _Units, run: Runner
) -> list[tuple[np.ndarray, float]]:
    """For each fit: its terms' squared t statistics, and its mean squared leave-one-out error.

    The variances are sandwich estimates from the leave-one-out residuals (HC3).
    """
    used = np.unique(np.concatenate([[0], *(fit.subset for fit in fits.values())]))
    basis = Basis(len(units.x), terms=[terms[place] for place in used])
    claims = []
    for target, fit in fits.items():
        inverse = fit.inverse / lengths[fit.subset, None]
        coef = inverse @ fit.projections * lengths[len(terms) + target]
        claims.append(_Claim(target, np.searchsorted(used, fit.subset), coef, inverse))
    measure = partial(_measure, basis, units, claims, lengths[0])
    tile_rows = max(_TILE_VALUES // (len(used) + len(units.y)), 4096)
    results = []
    for claim, sums in zip(claims, run(Pass("test", measure, _add, tile_rows)), strict=True):
        inverse = claim.inverse * lengths[0]
        variances = np.einsum("ij,ij->i", inverse @ sums[1:, 1:], inverse)
        results.append((claim.coef**2 / np.maximum(variances, 1e-200), sums[0, 0]))
    return results


def _measure(
    basis: Basis, units: _Units, claims: list[_Claim], root_weight: float, rows: Rows
) -> list[np.ndarray]:
    """For each claim, the Gram matrix of [1, orthonormal terms] times leave-one-out residuals."""
    design, sums = _design(basis, units, rows).T, []
    for claim in claims:
        values = design[claim.places]
        parts = np.empty((len(values) + 1, values.shape[1]))
        parts[0], orthonormal = 1, np.matmul(claim.inverse.T, values, out=parts[1:])
        leverages = np.einsum("ij,ij->j", orthonormal, orthonormal)
        residuals = design[basis.n_terms + claim.target] - claim.coef @ values
        parts *= residuals / (np.maximum(1 - leverages, 1e-8) * root_weight)
        sums.append(parts @ parts.T)
    return sums


def _add(a: list[np.ndarray], b: list[np.ndarray]) -> list[np.ndarray]:
    return list(map(np.add, a, b))
