"""Equations: for each target, the plain powers that noise cannot explain and that matter.

One pass reduces the rows to a triangular factor, on which the search runs. Another tests the chosen
terms again without assuming that the noise has one size everywhere, and drops those that fail.
"""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting import passes
from polycore.fitting.equations import visibility
from polycore.fitting.equations.choice import Library
from polycore.fitting.equations.subsets import Fit
from polycore.fitting.passes import Pass, Rows, Runner
from polycore.fitting.selection.reduction import triangle
from polycore.fitting.selection.result import Selection, TargetFit, unite
from polycore.fitting.selection.sample import draw
from polycore.terms.options import Term

MAX_CANDIDATES = 4000  # their triangular factor takes 128 MB

# With no degree given, the candidates are as many as the search handles in about a second.
_OWN_DEGREES, _OWN_CANDIDATES = range(2, 9), 256
_SAMPLE_ROWS = 1000  # enough to tell how often rows repeat, and to check the result
_TILE_VALUES = 2**16  # a tile then stays in the processor's cache


class _Units(NamedTuple):
    """The powers of two that bring the data within ±1, so that no term overflows."""

    x: np.ndarray
    y: np.ndarray


class _Tested(NamedTuple):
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


def fit(basis: Basis, tolerance: float | None, run: Runner) -> Selection:
    """Chooses among the terms of `basis`: plain powers by degree, with the constant.

    `tolerance` is the share of a target's deviation that a term must explain, or None for the
    default.
    """
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < 1):
        raise ValueError(f"tolerance must be at least 0 and below 1, got {tolerance!r}")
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
    inputs = np.arange(basis.n_features)
    terms = [tuple(inputs.repeat(row).tolist()) for row in basis.powers]
    library = Library(factor / lengths, list(map(len, terms)), n_distinct)
    test = partial(_test, terms=terms, lengths=lengths, units=units, run=run)
    fits, errors = _choose(library, tolerance, copies, test)

    polynomials = []
    for target, chosen in enumerate(fits):
        coef = chosen.coef * lengths[count + target] / lengths[chosen.subset]
        own = TargetFit([terms[place] for place in chosen.subset], coef, errors[target])
        polynomials.append(_in_user_units(own, units.x, units.y[target]))
    selection = unite(polynomials, "power", None, sample, summary)
    residuals = sample.y - selection.model.predict(sample.x)
    visibility.check_offsets(terms, residuals, sample, summary)
    for target in (target for target in range(k) if fits[target].total <= fits[target].floor):
        visibility.check_exact(residuals[:, target], sample.y[:, target], summary.y_typical[target])
    return selection


def _choose(
    library: Library,
    tolerance: float | None,
    copies: float,
    test: Callable[[dict[int, Fit]], dict[int, tuple[np.ndarray, float]]],
) -> tuple[list[Fit], np.ndarray]:
    """Each target's fit and its leave-one-out error. The targets share each pass of `test`."""
    found = (library.sparse(target, tolerance) for target in range(library.n_targets))
    searches, fits = map(list, zip(*found, strict=True))
    errors, untested = np.empty(len(fits)), dict(enumerate(fits))
    while untested:
        for target, (squared_t, error) in test(untested).items():
            fits[target], errors[target] = untested.pop(target), error
            search, subset = searches[target], fits[target].subset
            if ((margins := squared_t / copies / library.prices[subset]) < 1).any():
                rest = search.fit(np.delete(subset, margins.argmin()))
                untested[target] = search.improve(rest, may_add=False)
    dense = (library.dense(target, fit, tolerance) for target, fit in enumerate(fits))
    if rivals := {target: rival for target, rival in enumerate(dense) if rival is not None}:
        # A few outliers can fool the F test, but not the leave-one-out error.
        for target, (_, error) in test(rivals).items():
            if error < errors[target]:
                fits[target], errors[target] = rivals[target], error
    return fits, errors


def _in_user_units(scaled: TargetFit, x_units: np.ndarray, y_unit: int) -> TargetFit:
    terms, coef, error = scaled
    term_units = np.array([x_units[list(term)].sum() for term in terms], int)
    with np.errstate(over="ignore", under="ignore"):
        coef, error = np.ldexp(coef, y_unit - term_units), float(np.ldexp(error, 2 * y_unit))
    if (abs(coef) < np.finfo(np.float64).tiny).any() or (abs(term_units) > 1000).any():
        raise ValueError("the terms or their coefficients leave float64's range; rescale X or y")
    return TargetFit(terms, coef, error)


def _design(basis: Basis, units: _Units, rows: Rows) -> np.ndarray:
    tile = np.empty((len(rows.x), basis.n_terms + len(units.y)), order="F")
    basis.expand(np.ldexp(rows.x, -units.x), out=tile[:, : basis.n_terms])
    np.ldexp(rows.y, -units.y, out=tile[:, basis.n_terms :])
    if rows.w is not None:
        tile *= np.sqrt(rows.w)
    return tile


def _test(
    fits: dict[int, Fit], terms: list[Term], lengths: np.ndarray, units: _Units, run: Runner
) -> dict[int, tuple[np.ndarray, float]]:
    """For each fit: its terms' squared t statistics, and its mean squared leave-one-out error.

    The variances are sandwich estimates from the leave-one-out residuals: the HC3 of MacKinnon and
    White (1985).
    """
    used = np.unique(np.concatenate([[0], *(fit.subset for fit in fits.values())]))
    basis = Basis(len(units.x), terms=[terms[place] for place in used])
    tested = []
    for target, fit in fits.items():
        inverse = fit.inverse / lengths[fit.subset, None]
        coef = inverse @ fit.projections * lengths[len(terms) + target]
        tested.append(_Tested(target, np.searchsorted(used, fit.subset), coef, inverse))
    measure = partial(_measure, basis, units, tested, lengths[0])
    tile_rows = max(_TILE_VALUES // (len(used) + len(units.y)), 4096)
    results = {}
    for each, sums in zip(tested, run(Pass("test", measure, _add, tile_rows)), strict=True):
        inverse = each.inverse * lengths[0]
        variances = np.einsum("ij,ij->i", inverse @ sums[1:, 1:], inverse)
        results[each.target] = each.coef**2 / np.maximum(variances, 1e-200), sums[0, 0]
    return results


def _measure(
    basis: Basis, units: _Units, tested: list[_Tested], root_weight: float, rows: Rows
) -> list[np.ndarray]:
    """For each fit, the Gram matrix of [1, orthonormal terms] times leave-one-out residuals."""
    design, sums = _design(basis, units, rows).T, []
    for fit in tested:
        values = design[fit.places]
        parts = np.empty((len(values) + 1, values.shape[1]))
        parts[0], orthonormal = 1, np.matmul(fit.inverse.T, values, out=parts[1:])
        leverages = np.einsum("ij,ij->j", orthonormal, orthonormal)
        residuals = design[basis.n_terms + fit.target] - fit.coef @ values
        parts *= residuals / (np.maximum(1 - leverages, 1e-8) * root_weight)
        sums.append(parts @ parts.T)
    return sums


def _add(a: list[np.ndarray], b: list[np.ndarray]) -> list[np.ndarray]:
    return list(map(np.add, a, b))
