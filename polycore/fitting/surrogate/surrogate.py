"""A sparse surrogate: for each target, the orthogonal terms that predict best."""

from collections.abc import Callable
from functools import partial

import numpy as np

from polycore.basis import Basis
from polycore.fitting import passes
from polycore.fitting.passes import Design, Rows, Runner, Summary
from polycore.fitting.selection.factors import Factors, as_tuples, norms, tabulate
from polycore.fitting.selection.reduction import triangle
from polycore.fitting.selection.result import Polynomial, Selection, unite
from polycore.fitting.selection.sample import draw
from polycore.fitting.solve.rounding import is_constant
from polycore.fitting.surrogate import extrapolation, shrinkage
from polycore.fitting.surrogate.candidates import Candidates, candidates_within
from polycore.fitting.surrogate.path import find_path
from polycore.fitting.surrogate.validation import Track, cross_validate
from polycore.terms import domains

MAX_DEGREE = 100

_MOST_ROWS, _FEWEST_ROWS, _SAMPLE_VALUES = 10_000, 2000, 10**6
_FACTOR_VALUES, _LOWEST_TOP = 4 * 10**6, 8
_NEGLIGIBLE = 0.01  # of the error: what all the terms dropped after shrinking may add
_ROUNDING = 8 * np.finfo(np.float64).eps


def fit(bounds: Basis, is_asked_for: bool, run: Runner, track: Track = iter) -> Selection:
    """Chooses among the terms of `bounds` for each target, in its family and on any domain it has.

    Args:
        bounds: the candidates, which are never listed unless they are few.
        is_asked_for: the user chose their degree, so the search looks harder at all of them.
        run: runs a pass over all the rows.
        track: wraps each target's list of searches, to show progress.
    """
    options, d = bounds.options, bounds.n_features
    if options.highest > MAX_DEGREE:
        raise ValueError(f"degree must be at most {MAX_DEGREE}, got {options.highest}")
    summary = run(passes.summarize(d, options.family == "hermite"))
    if summary is None:
        raise ValueError("there is nothing to fit: no rows, or every sample weight is zero")
    most_rows = min(max(_SAMPLE_VALUES // d, _FEWEST_ROWS), _MOST_ROWS)
    sample = draw(run, d, summary.y_range.shape[1], most_rows)
    is_whole = sample.n_copies == summary.n_rows
    domain = _domain(bounds, summary)

    # The folds are slices of the rows, in an order that is random but always the same.
    order = np.argsort(np.random.PCG64(0).random_raw(len(sample.x)))
    x = sample.x[order]
    highest = min(options.highest, max(_FACTOR_VALUES // x.size, _LOWEST_TOP))
    is_bounded = options.domain is not None and options.family != "hermite"
    hazards = extrapolation.hazards(x, highest, domain if is_bounded else None)
    factors = tabulate(x, sample.w[order], options.family, domain, hazards)
    top_exponents = factors.top_exponents(x) * ~is_constant(summary.x_range)
    candidates = candidates_within(bounds, is_asked_for, top_exponents, len(x))
    sizes = norms(options.family, highest)
    polynomials = []
    for y in sample.y[order].T:
        terms, coef, error = _fit_target(factors, y, candidates, is_whole, track)
        polynomial = Polynomial(as_tuples(terms, d), coef / sizes[terms // d].prod(axis=1), error)
        polynomials.append(polynomial)
    if not is_whole:
        factor_of = partial(triangle, sample=sample, n_rows=summary.n_rows, run=run)
        refit = partial(_refit_on_all_rows, d, options.family, domain, factor_of)
        polynomials = [refit(target, each) for target, each in enumerate(polynomials)]
    return unite(polynomials, options.family, domain, sample, summary)


def _domain(bounds: Basis, summary: Summary) -> domains.Domain:
    if bounds.options.domain is not None:
        low, high = np.array(bounds.options.domain)
    elif summary.x_moments is None:
        low, high = summary.x_range
    else:
        _, mean, deviation = summary.x_moments
        low, high = mean - deviation, mean + deviation
    return domains.widened(low, high)


def _fit_target(
    factors: Factors, y: np.ndarray, candidates: Candidates, may_shrink: bool, track: Track
) -> tuple[np.ndarray, np.ndarray, float]:
    """Rows of factors, the constant first; their coefficients; and the cross-validated error."""
    unit = abs(y).max() or 1.0
    rounding = max(np.mean((_ROUNDING * factors.scales * (y / unit)) ** 2), 1e-200)
    center = np.average(y / unit, weights=factors.scales**2) * unit
    y = (y - center) / unit * factors.scales
    search = partial(find_path, rounding=rounding, candidates=candidates)
    verdict = cross_validate(factors, y, search, may_shrink, track)

    path = search(factors, y, most_terms=verdict.most_terms)
    size = path.size_at(verdict.strictness)
    terms, coef = path.pool.terms[path.chosen[:size]], path.pruned(size, verdict.strictness / 2)
    if verdict.shrunk_share:
        terms, wider, _ = shrinkage.refit(factors, y, path, size)
        coef = np.pad(coef, (0, len(wider) - size))
        coef += verdict.shrunk_share * (wider - coef)
        coef[_negligible(factors.columns(terms) * coef[:, None], _NEGLIGIBLE * verdict.error)] = 0
    is_kept = np.append(True, coef[1:] != 0)
    error = verdict.error + path.variance(size) * (path.inflations[size - 1] - 1)
    with np.errstate(over="ignore"):
        coef, error = coef * unit, max(error, rounding) * unit * unit
    coef[0] += center
    return terms[is_kept], coef[is_kept], float(error)


def _negligible(parts: np.ndarray, allowance: float) -> np.ndarray:
    """The places of the smallest parts, (terms, n), whose sum has at most this mean square."""
    order = np.argsort(np.einsum("ij,ij->i", parts, parts), kind="stable")
    sums = parts[order].cumsum(axis=0)
    is_within = np.einsum("ij,ij->i", sums, sums) <= allowance * parts.shape[1]
    return order[np.logical_and.accumulate(is_within)]


def _refit_on_all_rows(
    d: int,
    family: str,
    domain: domains.Domain,
    factor_of: Callable[[Design, int], np.ndarray],
    target: int,
    chosen: Polynomial,
) -> Polynomial:
    basis, count = Basis(d, terms=chosen.terms, family=family, domain=domain), len(chosen.terms)
    factor = factor_of(partial(_design, basis, target), count + 1)
    return chosen._replace(coef=np.linalg.solve(factor[:count, :count], factor[:count, count]))


def _design(basis: Basis, target: int, rows: Rows) -> np.ndarray:
    tile = np.empty((len(rows.x), basis.n_terms + 1), order="F")
    basis.expand(rows.x, out=tile[:, :-1])
    tile[:, -1] = rows.y[:, target]
    return tile if rows.w is None else tile * np.sqrt(rows.w)
