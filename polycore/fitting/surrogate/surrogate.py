"""A sparse surrogate: for each target, the orthogonal terms that predict best."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from polycore.basis import Basis
from polycore.fitting import passes
from polycore.fitting.passes import Rows, Runner, Summary
from polycore.fitting.selection.reduction import triangle
from polycore.fitting.selection.result import Selection, TargetFit, unite
from polycore.fitting.selection.sample import Sample, draw
from polycore.fitting.solve.rounding import is_constant
from polycore.fitting.surrogate import probes, shrinkage
from polycore.fitting.surrogate.candidates import Candidates, candidates_within
from polycore.fitting.surrogate.factors import Factors, as_tuples, norms, tabulate
from polycore.fitting.surrogate.path import find_path
from polycore.fitting.surrogate.validation import Track, cross_validate
from polycore.terms import domains
from polycore.terms.families import Laguerre

MAX_DEGREE = 100

# The search holds its rows and their factors in memory. These bound both to some tens of MB.
_MOST_ROWS, _FEWEST_ROWS, _SAMPLE_VALUES = 10_000, 2000, 10**6
_FACTOR_VALUES, _LOWEST_TOP = 4 * 10**6, 8
_NEGLIGIBLE = 0.01  # of the error: what all the terms dropped after shrinking may add
_ROUNDING = 8 * np.finfo(np.float64).eps  # of a target that took a few operations to compute
_EXACT = 1e6  # times the square of that: an error that may still be the fit's own rounding
# The linear fit keeps every input, so it must beat the sparse one by more than a tie: on held-out
# rows by the first ratio, or on the training rows by the second.
_LINE_HELD_OUT, _LINE_TRAINING = 1.02, 1.1
_LONGEST_LINE = 1000  # terms: beyond this, the linear fit would cost far more than the search
_COPIES = 1e-10  # columns of length 1 that differ by less are copies, but for rounding
_MISFIT = 10  # leverage tells how noise grows, but the degrees that a fit leaves out grow more


class _Chosen(NamedTuple):
    terms: np.ndarray  # rows of factors, the constant first
    coef: np.ndarray
    error: float  # the estimate of the mean squared error on new rows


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
    family = options.family
    is_bounded = family != "hermite" and not isinstance(family, Laguerre)
    summary = run(passes.summarize(d, not is_bounded))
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
    limits = domain if is_bounded and options.domain is not None else None
    beyond = probes.beyond(x, summary.x_range, limits)
    values, at_probes = (tabulate(rows, family, domain, highest) for rows in (x, beyond))
    factors = Factors(d, values, at_probes, np.sqrt(sample.w[order]), len(x))
    top_exponents = factors.top_exponents(x) * ~is_constant(summary.x_range)
    if options.interaction_only:
        top_exponents = top_exponents.clip(max=1)
    candidates = candidates_within(bounds, is_asked_for, top_exponents, len(x))
    listed = candidates.first.terms
    line = listed[(listed // d).sum(axis=1) <= 1]
    line = line if len(line) <= _LONGEST_LINE else line[:1]
    sizes, fits = norms(family, highest), []
    for target, y in enumerate(sample.y[order].T):
        terms, coef, error = _fit_target(factors, y, candidates, line, is_whole, track)
        chosen = TargetFit(as_tuples(terms, d), coef / sizes[terms // d].prod(axis=1), error)
        if not is_whole:
            union = list(dict.fromkeys(chosen.terms + as_tuples(line, d)))
            basis = Basis(d, terms=union, family=family, domain=domain)
            chosen = _refit_on_all_rows(basis, target, chosen, sample, summary, run)
        fits.append(chosen)
    return unite(fits, family, domain, sample, summary)


def _domain(bounds: Basis, summary: Summary) -> domains.Domain:
    """The given domain, or one on which the family's own distribution suits the data."""
    family, (low, high) = bounds.options.family, summary.x_range
    if bounds.options.domain is not None:
        low, high = np.array(bounds.options.domain)
    elif summary.x_moments is not None:
        _, center, radius = summary.x_moments
        if isinstance(family, Laguerre):  # its gamma starts at 0, and has a mean of 1 + alpha
            center, radius = low, (center - low) / (1 + family.alpha)
        low, high = center - radius, center + radius
    return domains.widened(low, high)


def _fit_target(
    factors: Factors,
    y: np.ndarray,
    candidates: Candidates,
    line: np.ndarray,
    may_shrink: bool,
    track: Track,
) -> _Chosen:
    """The search's model, or the linear fit on the terms `line` if that is better."""
    unit = abs(y).max() or 1.0
    rounding = max(np.mean((_ROUNDING * factors.scales * (y / unit)) ** 2), 1e-200)
    center = np.average(y / unit, weights=factors.scales**2) * unit
    y = (y - center) / unit * factors.scales
    chosen, allowance = _search(factors, y, candidates, rounding, may_shrink, track)
    training = np.mean((y - chosen.coef @ factors.columns(chosen.terms)) ** 2)
    # An exact fit has no rival: between two, only their rounding would decide.
    if max(chosen.error, training) > _EXACT * rounding and len(line) < len(y):
        linear, variance = _linear_fit(factors, y, line)
        if _LINE_HELD_OUT * linear.error < chosen.error or _LINE_TRAINING * variance < training:
            chosen, training, allowance = linear, variance, 0
    # By Mallows's Cp, each term flatters the training error by about 2 / n.
    error = max(chosen.error + allowance, training * (1 + 2 * len(chosen.terms) / len(y)), rounding)
    with np.errstate(over="ignore"):
        coef, error = chosen.coef * unit, error * unit * unit
    coef[0] += center
    return _Chosen(chosen.terms, coef, float(error))


def _search(
    factors: Factors,
    y: np.ndarray,
    candidates: Candidates,
    rounding: float,
    may_shrink: bool,
    track: Track,
) -> tuple[_Chosen, float]:
    """Cross-validates the search, and then runs it on the whole sample. y is weighted.

    It also returns what rows beyond the sample are likely to add to the error.
    """
    search = partial(find_path, rounding=rounding, candidates=candidates)
    tuning = cross_validate(factors, y, search, may_shrink, track)
    path = search(factors, y, most_terms=tuning.most_terms)
    size, error = path.size_at(tuning.strictness), tuning.error
    terms, coef = path.pool.terms[path.chosen[:size]], path.pruned(size, tuning.strictness / 2)
    if tuning.shrunk_share:
        terms, shrunk, _ = shrinkage.refit(factors, y, path, size)
        coef = np.pad(coef, (0, len(shrunk) - size))
        coef += tuning.shrunk_share * (shrunk - coef)
        coef[_negligible(factors.columns(terms) * coef[:, None], _NEGLIGIBLE * error)] = 0
    is_kept = np.append(True, coef[1:] != 0)
    allowance = _MISFIT * path.variance(size) * path.leverages[0, size - 1] / len(y)
    return _Chosen(terms[is_kept], coef[is_kept], error), allowance


def _linear_fit(factors: Factors, y: np.ndarray, line: np.ndarray) -> tuple[_Chosen, float]:
    """Least squares with its leave-one-out error, and its residual variance."""
    columns = factors.columns(line)
    solver = np.linalg.pinv(columns, rcond=_COPIES)
    coef, leverages = y @ solver, np.einsum("ij,ji->j", columns, solver)
    residuals = y - coef @ columns
    error = np.mean((residuals / np.maximum(1 - leverages, 1e-6)) ** 2)
    return _Chosen(line, coef, error), residuals @ residuals / (len(y) - len(line))


def _negligible(parts: np.ndarray, allowance: float) -> np.ndarray:
    """The places of the smallest parts, (terms, n), whose sum has at most this mean square."""
    order = np.argsort(np.einsum("ij,ij->i", parts, parts), kind="stable")
    sums = parts[order].cumsum(axis=0)
    is_within = np.einsum("ij,ij->i", sums, sums) <= allowance * parts.shape[1]
    return order[np.logical_and.accumulate(is_within)]


def _refit_on_all_rows(
    basis: Basis, target: int, chosen: TargetFit, sample: Sample, summary: Summary, run: Runner
) -> TargetFit:
    """Least squares on the chosen terms, which start `basis`, or on its linear ones if better."""
    terms, unit = list(basis.options.terms or ()), abs(summary.y_range[:, target]).max() or 1.0
    design = partial(_design, basis, target, unit)
    factor = triangle(design, len(terms) + 1, sample, summary.n_rows, run)
    # The constant comes first, and its length is the root of the total weight.
    factor = factor / linalg.norm(factor[:, 0])

    def least_squares(kept: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        columns, y = factor[:, kept], factor[:, -1]
        lengths = np.linalg.norm(columns, axis=0).clip(1e-300)
        coef = np.linalg.lstsq(columns / lengths, y, rcond=_COPIES)[0] / lengths
        return kept, coef, np.sum((y - columns @ coef) ** 2)

    sparse = least_squares(np.arange(len(chosen.terms)))
    line = least_squares(np.flatnonzero([len(term) <= 1 for term in terms]))
    kept, coef, training = (
        line if _LINE_TRAINING * line[2] + _EXACT * _ROUNDING**2 < sparse[2] else sparse
    )
    with np.errstate(over="ignore"):
        # The sample may lack the outliers that rule the error. Each term also flatters it a little.
        error = max(chosen.error, training * (1 + 2 * len(kept) / summary.n_rows) * unit * unit)
        return TargetFit([terms[place] for place in kept], coef * unit, float(error))


def _design(basis: Basis, target: int, unit: float, rows: Rows) -> np.ndarray:
    tile = np.empty((len(rows.x), basis.n_terms + 1), order="F")
    basis.expand(rows.x, out=tile[:, :-1])
    tile[:, -1] = rows.y[:, target] / unit
    return tile if rows.w is None else tile * np.sqrt(rows.w)
