"""The degree with the lowest leave-one-out error, from one fit of the highest.

That fit's directions come by degree, so the leading ones are those of each lower fit. Left out, a
row misses by r / (1 - h), for its residual r and its leverage h. Where h is near 1, both cancel.
The hat matrix's entries H for the other rows then give h (1 - h) = Σ H², and h r = -Σ H r.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting import limits, passes
from polycore.fitting.model.directions import Directions
from polycore.fitting.model.evidence import Evidence
from polycore.fitting.model.fitted import Model
from polycore.fitting.passes import Pass, Rows, Runner, Summary
from polycore.fitting.solve import factor, solver
from polycore.kernels.cpu import leverages
from polycore.terms.options import MAX_DEGREE

_EPSILON = np.finfo(np.float64).eps
_LEAST_ERROR = 1e-14  # of any entry of the hat matrix
_NEAR, _LOST = 1e9, 1e3  # errors of the hat matrix, for 1 - h and for its root
_FARTHEST = 0.01  # of 1 - h, for a row that gets the second formula
_OWN_ENTRY = 0.7  # a row's entry for any other row is 0.5 at most
_FLOAT_REACH = 1e-4  # of the targets, for residuals that float64 gives closely enough
_TIE = 1e-9
_MOST_SPARE_TERMS = 2500  # in a fit with more terms than rows, which then takes a few seconds
_RARE_ROWS = 0.25  # the share of the rows that may lie in levels too small for a degree


class Choice(NamedTuple):
    model: Model
    degree: int
    errors: np.ndarray  # weighted mean squares over rows and targets, for degrees 1, 2, ...


class _Search(NamedTuple):
    """From the fit of one highest degree. The errors and their rounding are as `_errors` gives."""

    top: int
    model: Model
    errors: np.ndarray
    rounding: float


def choose(terms_of: Callable[[int], Basis], max_degree: int, run: Runner) -> Choice:
    """`terms_of(degree)` gives plain powers: those of the degree below, and then its own."""
    summary = solver.survey(terms_of(1).n_features, run)
    # Midway between small and large targets, so that the squares of both are in range.
    largest = abs(summary.y_range).max()
    unit = float(np.sqrt(largest) * np.sqrt(min(summary.y_typical.min(), largest))) or 1.0
    top, model, errors, rounding = _widest_search(terms_of, max_degree, summary, unit, run)
    is_best = errors <= errors.min(initial=np.inf) * (1 + _TIE) + rounding
    degree = int(is_best.argmax()) + 1 if len(errors) else 1
    if degree < top:
        del model
        model = solver.solve(terms_of(degree), 0, run, summary)
    with np.errstate(all="ignore"):
        return Choice(solver.trimmed(model), degree, errors * unit * unit)


def _widest_search(
    terms_of: Callable[[int], Basis], max_degree: int, summary: Summary, unit: float, run: Runner
) -> _Search:
    def search(top: int) -> _Search:
        found, is_careful = None, False
        while found is None:
            model = solver.solve(terms_of(top), 0, run, summary, is_careful)
            with np.errstate(all="ignore"):
                found, is_careful = _errors(model, summary, unit, run, is_careful), True
        return _Search(top, model, *found)

    top = _highest_degree(terms_of, max_degree, summary.n_rows)
    while True:
        try:
            best = search(top)
            break
        except limits.OutOfReach:
            if top == 1:
                raise
            max_degree = top = top * 3 // 4
    # Most products of dummies are 0 or repeat, and the rows need settle only the other terms.
    with suppress(limits.OutOfReach):
        while len(best.errors) == best.top:
            top = _highest_degree(terms_of, max_degree, _room(best, terms_of, summary.n_rows))
            if top <= best.top or len((wider := search(top)).errors) <= best.top:
                break
            best = wider
    return best


def _room(search: _Search, terms_of: Callable[[int], Basis], n_rows: int) -> int:
    """How many terms the rows could settle, if as few were independent as in the last degree."""
    top, evidence = search.top, search.model.evidence
    assert evidence is not None
    count = terms_of(top).n_terms
    added = count - (terms_of(top - 1).n_terms if top > 1 else terms_of(1).options.include_bias)
    spare = (n_rows - search.model.rank) * added // int((evidence.degrees == top).sum())
    return min(count + spare, _MOST_SPARE_TERMS)


def _highest_degree(terms_of: Callable[[int], Basis], max_degree: int, room: int) -> int:
    """The last that adds terms, and has fewer of them than `room`."""
    count = terms_of(1).n_terms
    for degree in range(2, min(max_degree, MAX_DEGREE + 1) + 1):
        lower, count = count, terms_of(degree).n_terms
        if not lower < count < room:
            return degree - 1
    return max_degree


class _Fits(NamedTuple):
    """The fits of degrees 1 to D. Rows are times the roots of their weights, and y over `unit`."""

    highest: Model
    directions: Directions
    weight_unit: float
    unit: float
    is_close: bool  # the residuals need more digits than float64 has
    ends: np.ndarray  # (D,): how many directions each has
    tails: np.ndarray  # (D, k, rank): the components that each lacks
    nest: leverages.Nest | None  # if the kernel can take them

    def roots(self, rows: Rows) -> np.ndarray:
        """Of the weights: (n,)."""
        if rows.w is None:
            return np.ones(len(rows.x))
        return np.sqrt(rows.w[:, 0]) / np.sqrt(self.weight_unit)

    def values(self, rows: Rows) -> np.ndarray:
        """Of the directions: (rank, n)."""
        values = self.directions.values(self.highest.basis, self.highest.x_range, rows.x)
        if rows.w is not None:
            values *= self.roots(rows)
        return values

    def last_residuals(self, rows: Rows, is_close: bool) -> np.ndarray:
        """Of the highest degree, not weighted: (n, k)."""
        if is_close:
            return self.highest.polynomials.residuals(rows.x, rows.y) / self.unit
        return (rows.y - self.highest.predict(rows.x)) / self.unit

    def residuals(self, rows: Rows, values: np.ndarray) -> np.ndarray:
        """(D, k, n)"""
        return self.tails @ values + self.last_residuals(rows, True).T * self.roots(rows)

    def blocks(self, values: np.ndarray) -> list[np.ndarray]:
        """The directions that each degree adds."""
        return np.split(values, self.ends[:-1])


class _Misses(NamedTuple):
    """Sums over the ordinary rows, and the S rows whose leverage nears 1, each on its own."""

    weight: float
    target_squares: float
    squares: np.ndarray  # (D,)
    weights: np.ndarray  # (S,)
    values: np.ndarray  # (rank, S)
    residuals: np.ndarray  # (D, k, S)
    slack: np.ndarray  # (D, S): 1 - h

    def merge(self, other: "_Misses") -> "_Misses":
        rows = (np.concatenate(both, axis=-1) for both in zip(self[3:], other[3:], strict=True))
        return _Misses._make([*map(operator.add, self[:3], other[:3]), *rows])


def _errors(
    model: Model, summary: Summary, unit: float, run: Runner, is_careful: bool
) -> tuple[np.ndarray, float] | None:
    """The errors, and what rounding the targets can add to them, both over `unit` squared.

    They end with the last degree at which the other rows settle each row, but for rare levels. None
    if the fit was not careful, and these rows need one that is.
    """
    evidence = model.evidence
    if evidence is None or evidence.directions is None or not evidence.degrees.any():
        return np.empty(0), 0
    fits = _fits(model, evidence, evidence.directions, summary, unit)
    error = max(evidence.error, _LEAST_ERROR)
    near = min(_NEAR * error, _FARTHEST)
    tile_rows = max(passes.rows_in_tile(model.basis.n_terms + fits.tails[..., 0].size), 1024)
    first_rows = tile_rows if fits.nest is None else passes.rows_in_tile(len(model.y_range.T) + 1)
    misses = run(Pass("leave one out", partial(_misses, fits, near), _Misses.merge, first_rows))
    residuals, slack = misses.residuals, misses.slack
    is_rough = not is_careful and error > factor.CAREFUL_ERROR
    if is_rough and slack.min(initial=_FARTHEST) < (10 * _LOST * error) ** 2:
        return None
    if len(misses.weights):
        step = Pass("leverages", partial(_over_others, fits, misses.values), np.add, tile_rows)
        sums, is_near = run(step) / (1 - slack[:, None]), slack < near
        # A row's own residual errs beside the components that its fit lacks, the sum beside all r.
        lacking = np.linalg.norm(fits.tails, axis=2)
        is_better = evidence.error * lacking > _EPSILON * evidence.residual_norm / unit
        residuals = np.where(is_near[:, None] & is_better[..., None], sums[:, 1:], residuals)
        slack = np.where(is_near, sums[:, 0], slack)
    is_settled = slack > (_LOST * error) ** 2
    # A row that even degree 1 must pass through says nothing about the degree.
    counts = is_settled[0]
    if not (weight := (misses.weight + misses.weights[counts].sum()) * len(model.y_range.T)):
        return np.empty(0), 0
    is_known = np.logical_and.accumulate(is_settled[:, counts])
    # A rare level of a dummy must not end the search. Its rows keep their last miss.
    has_levels = model.basis.n_features > 1 and model.rank < model.basis.n_terms
    last = ((~is_known).sum(axis=1) <= has_levels * _RARE_ROWS * summary.n_rows).sum()
    apart = ((residuals[..., counts] / slack[:, None, counts]) ** 2).sum(axis=1)
    kept = np.take_along_axis(apart, is_known.cumsum(axis=0) - 1, axis=0)
    squares = (misses.squares + kept.sum(axis=1))[:last]
    return squares / weight, (2 * _EPSILON) ** 2 * misses.target_squares / weight


def _fits(
    model: Model, evidence: Evidence, directions: Directions, summary: Summary, unit: float
) -> _Fits:
    degrees = evidence.degrees
    ends = np.searchsorted(degrees, np.unique(degrees[degrees > 0]), "right")
    tails = evidence.components / unit * (np.arange(len(degrees)) >= ends[:, None, None])
    root_weight = np.sqrt(summary.w_range[1] / evidence.weight_unit * summary.n_rows)
    is_close = evidence.residual_norm / root_weight < _FLOAT_REACH * abs(model.y_range).max(axis=0)
    nest = None
    if directions.low is None and model.basis.n_terms <= leverages.MOST_TERMS:
        nest = leverages.nest(directions.high, ends, tails[0])
    return _Fits(model, directions, evidence.weight_unit, unit, is_close.any(), ends, tails, nest)


def _misses(fits: _Fits, near: float, rows: Rows) -> _Misses:
    with np.errstate(all="ignore"):
        w = np.broadcast_to(1.0, (len(rows.x), 1)) if rows.w is None else rows.w / fits.weight_unit
        if fits.nest is None:
            values, residuals, slack = _each_row(fits, rows)
            is_summed = slack[-1] > near
            squares = ((residuals / slack[:, None])[..., is_summed] ** 2).sum(axis=(1, 2))
            apart = [part[..., ~is_summed] for part in (values, residuals, slack)]
        else:
            plan, last = fits.highest.basis.plan, fits.last_residuals(rows, fits.is_close)
            squares, is_summed = leverages.squared_misses(plan, fits.nest, rows.x, last, w, near)
            at = np.flatnonzero(~is_summed)
            others = Rows(rows.x[at], rows.y[at], None if rows.w is None else rows.w[at])
            apart = _each_row(fits, others)
        weights = w[:, 0] * is_summed
        target_squares = np.einsum("i,i->", weights, _squares(rows.y.T / fits.unit))
        return _Misses(weights.sum(), target_squares, squares, w[~is_summed, 0], *apart)


def _each_row(fits: _Fits, rows: Rows) -> list[np.ndarray]:
    """The directions' values, the residuals and 1 - h, as in `_Misses`."""
    n_degrees, k, rank = fits.tails.shape
    if not len(rows.x):
        return [np.empty((*shape, 0)) for shape in ((rank,), (n_degrees, k), (n_degrees,))]
    values = fits.values(rows)
    slack = 1 - np.cumsum([_squares(block) for block in fits.blocks(values)], axis=0)
    return [values, fits.residuals(rows, values), slack]


def _over_others(fits: _Fits, apart: np.ndarray, rows: Rows) -> np.ndarray:
    """Σ H² and then -Σ H r over these rows, for each degree and each row apart: (D, 1 + k, S)."""
    with np.errstate(all="ignore"):
        values = fits.values(rows)
        is_other = values.T @ apart < _OWN_ENTRY
        blocks = zip(fits.blocks(values), fits.blocks(apart), strict=True)
        hats = accumulate(own.T @ theirs * is_other for own, theirs in blocks)
        both = zip(hats, fits.residuals(rows, values), strict=True)
        return np.array([[_squares(hat), *-(residuals @ hat)] for hat, residuals in both])


def _squares(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", matrix, matrix)
