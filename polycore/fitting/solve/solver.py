"""The least-squares fit, by the cheapest route whose answer can be vouched for in every row.

1. One Gram matrix in Chebyshev's polynomials serves well-conditioned terms.
2. Otherwise `dependence` finds what the rows settle, and `factor` takes more rounds.
3. `refinement` bounds the error of either. If that is too large, `exact` takes over.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting import limits, passes
from polycore.fitting.model import decimals
from polycore.fitting.model import raw as equations
from polycore.fitting.model.directions import Directions
from polycore.fitting.model.evidence import MOST_TERMS, Evidence
from polycore.fitting.model.fitted import Model
from polycore.fitting.model.raw import RowSizes
from polycore.fitting.passes import Pass, Rows, Runner, Summary
from polycore.fitting.solve import dependence, exact, factor, rounding
from polycore.fitting.solve.factor import Factor
from polycore.fitting.solve.frame import Frame, choose_frame
from polycore.fitting.solve.refinement import Solution, refine

_USUAL_SIZES = 2.0**-100, 2.0**100  # targets and weights beyond these are rescaled
_TRUSTED_CONDITION = 1e13  # of a Gram matrix, for its smallest eigenvalue to be real
_MOST_BLUR = 1e-2  # of the faintest direction, from the rounding of copies
_ROUNDINGS = 16  # that computed targets may have been through
_WIDE_RIDGE = 100  # terms, from which a ridge with fewer rows works in their span


class _Problem(NamedTuple):
    """The rows with their targets and weights divided by powers of two, so that squares fit."""

    run: Runner
    summary: Summary
    y_unit: np.ndarray
    weight_unit: float
    unscaled: Runner


def fit(terms: Basis, alpha: float, run: Runner) -> Model:
    """`terms` are plain powers, whose bias column, if any, is the unpenalized intercept."""
    terms.options.check_limits()
    if terms.n_terms == 0:
        raise ValueError(f"{terms} has no terms to fit")
    return trimmed(solve(terms, alpha, run, survey(terms.n_features, run, alpha > 0)))


def survey(n_features: int, run: Runner, with_moments: bool = False) -> Summary:
    """The first pass, which serves any terms. A ridge needs the moments."""
    if (summary := run(passes.summarize(n_features, with_moments))) is None:
        raise ValueError("there is nothing to fit: no rows, or every sample weight is zero")
    return summary


def trimmed(model: Model) -> Model:
    """The same model, without directions that are too large to keep."""
    if model.evidence is not None and model.basis.n_terms > MOST_TERMS:
        model.evidence = model.evidence._replace(directions=None)
    return model


def solve(
    terms: Basis, alpha: float, run: Runner, summary: Summary, is_careful: bool = False
) -> Model:
    """`fit` after the survey. With `is_careful`, the directions are accurate whatever it costs."""
    limits.check_memory(3 * min(terms.n_terms, summary.n_rows) * terms.n_terms, terms.n_terms)
    problem = _rescaled(summary, run)
    with np.errstate(all="ignore"):  # whatever overflows fails a check, and takes the next route
        frame = choose_frame(terms, problem.summary, alpha / problem.weight_unit)
        if not (np.isfinite(frame.mapping).all() and np.isfinite(frame.penalty).all()):
            raise limits.OutOfReach(
                "the inputs' ranges, or alpha beside the weights, are beyond float64; rescale them"
            )
        solution, attempt = _solve(frame, problem, alpha > 0, is_careful)
        return Model(
            Basis(**solution.frame.basis.arguments(), domain=solution.frame.domain),
            solution.coef,
            len(attempt.degrees),
            summary.x_range,
            summary.y_range,
            wide=solution.wide,
            row_sizes=_row_sizes(terms, solution, summary, problem),
            evidence=None if alpha else _evidence(solution, attempt, problem),
        )


def _rescaled(summary: Summary, run: Runner) -> _Problem:
    sizes = np.append(abs(summary.y_range).max(axis=0), summary.w_range[1])
    is_usual = (sizes == 0) | (_USUAL_SIZES[0] < sizes) & (sizes < _USUAL_SIZES[1])
    if is_usual.all():
        return _Problem(run, summary, np.ones(len(sizes) - 1), 1.0, run)
    units = np.where(is_usual, 1, np.ldexp(0.5, np.frexp(sizes)[1]))

    def scaled(step: Pass) -> Any:
        return run(step._replace(measure=partial(_measure_scaled, step, units)))

    summary = survey(summary.x_range.shape[1], scaled, summary.x_moments is not None)
    return _Problem(scaled, summary, units[:-1], units[-1], run)


def _measure_scaled(step: Pass, units: np.ndarray, rows: Rows) -> Any:
    with np.errstate(under="ignore"):
        y, w = rows.y / units[:-1], None if rows.w is None else rows.w / units[-1]
    # A target that underflows must still count as a very small one.
    y[(y == 0) & (rows.y != 0)] = np.finfo(np.float64).tiny
    return step.measure(Rows(rows.x, y, w))


class _Attempt(NamedTuple):
    frame: Frame
    start: Factor | None
    span: np.ndarray | None  # see `dependence.Structure`
    degrees: np.ndarray
    is_settled: np.ndarray  # by term
    blur: float = 0.0  # of the copies that share in the span


def _solve(
    frame: Frame, problem: _Problem, is_ridge: bool, is_careful: bool
) -> tuple[Solution, _Attempt]:
    """The solution for the user's targets, and the attempt that led to it."""
    run, summary = problem.run, problem.summary
    is_strict = exact.cost(frame, summary) < limits.FEW_WIDE_PRODUCTS
    for attempt in (_ridge_attempts if is_ridge else _attempts)(frame, summary, run):
        if not len(attempt.degrees):
            return _zero(attempt.frame, summary, run, problem.y_unit), attempt
        finished = factor.finish(attempt.frame, attempt.start, summary.n_rows, run, is_careful)
        if finished is None or finished.growth * attempt.blur > _MOST_BLUR:
            continue
        solution = refine(attempt.frame, finished, summary, run, is_strict)
        if solution and (solution := _unscaled(solution, problem.y_unit)):
            return solution, attempt
    # The last attempt is one in plain powers.
    frame, span = attempt.frame, attempt.span
    return exact.solve(frame, span, summary, problem.unscaled, problem.weight_unit), attempt


def _attempts(frame: Frame, summary: Summary, run: Runner) -> Iterator[_Attempt]:
    start = factor.of_terms(frame, summary, run) if summary.n_rows >= len(frame.free) else None
    first = _of_every_term(frame, start)
    if _is_surely_independent(frame, start, summary):
        yield first
        structure = dependence.of_independent_terms(frame, run)
    else:
        structure = dependence.find(frame, summary.n_rows, run)
        if structure.span is None and not structure.is_skewed:
            yield first
    del first, start
    powers, span, degrees = structure.powers, structure.span, structure.degrees
    if span is None:
        yield _of_every_term(powers, factor.of_terms(powers, summary, run))
        return
    is_settled = structure.is_settled

    def shared(span: np.ndarray, blur: float) -> _Attempt:
        return _Attempt(powers, factor.of_span(powers, span, run), span, degrees, is_settled, blur)

    if structure.copies:
        # A copy with a share of the coefficients brings its rounding, which skew would magnify.
        if not (structure.is_skewed or is_skewed(summary)):
            yield shared(span, structure.blur)
        fewer = dependence.find(frame.without(structure.copies), summary.n_rows, run)
        if np.array_equal(fewer.degrees, degrees):
            powers, span = fewer.powers, fewer.span
    if span is None:
        start = factor.of_terms(powers, summary, run)
        yield _Attempt(powers, start, None, degrees, is_settled)
    else:
        yield shared(span, 0.0)


def _of_every_term(frame: Frame, start: Factor | None) -> _Attempt:
    return _Attempt(frame, start, None, frame.degrees[frame.free], frame.is_free)


def is_skewed(summary: Summary) -> bool:
    """Whether many rows count for next to nothing beside others, by their targets or weights."""
    low, high = summary.y_range / 2
    lightest, heaviest = summary.w_range
    return (summary.y_typical < 2e-3 * (high - low)).any() or lightest < 1e-12 * heaviest


def _is_surely_independent(frame: Frame, start: Factor | None, summary: Summary) -> bool:
    """Whether the faintest direction is far above what rounding the inputs could make."""
    if start is None or not start.condition < _TRUSTED_CONDITION:
        return False
    sizes = start.sizes[frame.free]
    faintest = sizes.min() / np.sqrt(summary.weight) / start.growth
    return rounding.exceeds_radii(
        faintest / max(frame.basis.options.highest, 1), summary.x_range, frame.varies
    )


def _ridge_attempts(frame: Frame, summary: Summary, run: Runner) -> Iterator[_Attempt]:
    n_terms = frame.basis.n_terms
    if len(frame.free) < max(2 * summary.n_rows, _WIDE_RIDGE):
        yield _of_every_term(frame, factor.of_terms(frame, summary, run))
        return
    # The penalized coefficients are a combination of the rows, each over its penalty.
    limits.check_memory(8 * summary.n_rows * n_terms, n_terms)
    penalized, others = (frame.free[(frame.penalty[frame.free] > 0) == is_so] for is_so in (1, 0))
    rows = frame.terms(run(passes.sample(summary.n_rows, frame.basis.n_features)))[:, penalized]
    block = np.linalg.qr((rows * (frame.penalty.max() / frame.penalty[penalized])).T)[0]
    span = np.zeros((n_terms, len(others) + block.shape[1]))
    span[others, : len(others)], span[penalized, len(others) :] = np.eye(len(others)), block
    yield _of_every_term(frame, factor.of_span(frame, span, run))


def _zero(frame: Frame, summary: Summary, run: Runner, y_unit: np.ndarray) -> Solution:
    """For terms that are 0 in every row."""
    k, n_terms = len(y_unit), frame.basis.n_terms
    norms = np.sqrt(run(passes.gram(frame.design, frame.width)).diagonal()[n_terms:]) * y_unit
    directions, coef = Directions(np.empty((n_terms, 0))), np.zeros((2 * k, n_terms))
    return Solution(
        frame, coef, None, directions, 0.0, coef[:k, :0], norms, norms, summary.y_typical * y_unit
    )


def _unscaled(solution: Solution, unit: np.ndarray) -> Solution | None:
    """In the targets' own units; None if double-double cannot hold that."""
    if (unit == 1).all():
        return solution
    coef = solution.coef * np.tile(unit, 2)[:, None]
    wide = None
    if not (coef / np.tile(unit, 2)[:, None] == solution.coef).all():
        if solution.frame.basis.options.family != "power":
            return None
        values, digits = decimals.from_pairs(solution.coef)
        with decimals.precision(digits):
            wide = decimals.Wide(values * decimals.from_floats(unit)[:, None], digits)
    return solution._replace(
        coef=coef,
        wide=wide,
        components=solution.components * unit[:, None],
        residual_norm=solution.residual_norm * unit,
        target_norm=solution.target_norm * unit,
        smallest=solution.smallest * unit,
    )


def _row_sizes(terms: Basis, solution: Solution, summary: Summary, problem: _Problem) -> RowSizes:
    # Rows below the residuals are judged beside those, or where these are only rounding, beside the
    # targets that were rounded.
    is_exact = solution.residual_norm < 1e-13 * solution.target_norm
    floor = solution.residual_norm / np.sqrt(problem.summary.weight) * np.where(is_exact, 1e11, 1)
    floor = np.maximum(solution.smallest, np.minimum(floor, summary.y_typical))
    ratios = None
    if is_skewed(summary):
        ratios = problem.unscaled(equations.largest_ratios(terms, floor))
    return RowSizes(floor, summary.y_typical, ratios)


def _evidence(solution: Solution, attempt: _Attempt, problem: _Problem) -> Evidence:
    n_rows, degrees = problem.summary.n_rows, attempt.degrees
    is_exact = solution.residual_norm <= _ROUNDINGS * problem.summary.rounding * problem.y_unit
    return Evidence(
        n_rows,
        problem.weight_unit,
        solution.residual_norm,
        is_exact,
        degrees,
        solution.components * (degrees > 0),
        attempt.is_settled,
        solution.error,
        solution.directions if n_rows > len(degrees) else None,
    )
