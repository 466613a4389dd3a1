"""The least-squares fit, by the first of three routes whose error bound is met.

1. Well-conditioned terms take one Gram matrix in Chebyshev's polynomials (`cholesky`).
2. For others, a rank-revealing QR of a sketch drops the dependent combinations (`rank`), and its R
   starts further rounds of Cholesky QR. This pairing is known as CQRRPT (Melnichenko and others).
3. Both end in `refinement`, which states the bound. If that is too large, `exact` takes over.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting import limits, passes
from polycore.fitting.model import raw
from polycore.fitting.model.fit_statistics import MOST_TERMS, FitStatistics
from polycore.fitting.model.fitted import Model
from polycore.fitting.model.inverse_factor import InverseFactor
from polycore.fitting.passes import Rows, Runner, Summary, column_norms
from polycore.fitting.solve import cholesky, exact, rank, rounding
from polycore.fitting.solve.cholesky import Factorization
from polycore.fitting.solve.frame import Frame, choose_frame
from polycore.fitting.solve.rank import Span
from polycore.fitting.solve.refinement import Solution, refine

_USUAL_SIZES = 2.0**-100, 2.0**100  # targets and weights beyond these could overflow when squared
_TRUSTED_ERROR = 1e-3  # of a Gram matrix's factor, for its smallest eigenvalue to be real
_ROUNDINGS = 16  # that computed targets may have been through
_SPANS_A_CONSTANT = 1e-6  # the most that terms may miss 1 by, which float32 proportions meet
_WIDE_RIDGE = 100  # terms, from which a ridge with fewer rows is faster in their span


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
    """The same model, without an inverse factor that is too large to keep."""
    if model.statistics is not None and model.basis.n_terms > MOST_TERMS:
        model.statistics = model.statistics._replace(inverse=None)
    return model


def solve(terms: Basis, alpha: float, run: Runner, summary: Summary) -> Model:
    """`fit` after the survey."""
    k, fitted, fitted_run = summary.y_range.shape[1], summary, run
    if not (alpha or terms.options.include_bias or () in (terms.options.terms or ())):
        # A further target of ones shows whether the terms span a constant, as R² must know.
        y_range, y_typical = (
            np.insert(a, k, 1, axis=-1) for a in (summary.y_range, summary.y_typical)
        )
        fitted = summary._replace(y_range=y_range, y_typical=y_typical)
        fitted_run = passes.through(_with_ones, run)
    problem = _rescaled(fitted, fitted_run)
    with np.errstate(all="ignore"):  # whatever overflows fails a check, and takes the next route
        frame = choose_frame(terms, problem.summary, alpha / problem.weight_unit)
        solution, span = _solve(frame, problem, alpha > 0)
        frame, wide = solution.frame, solution.wide
        rms = solution.residual_norm[:k] / np.sqrt(problem.summary.weight)
        return Model(
            frame.mapped_basis,
            solution.coef.reshape(2, -1, frame.basis.n_terms)[:, :k].reshape(2 * k, -1),
            len(span.degrees),
            summary.x_range,
            summary.y_range,
            wide=wide and wide._replace(values=wide.values[:k]),
            terms=terms,
            residual_rms=rms,
            row_sizes=_row_sizes(terms, solution, rms, summary, run),
            statistics=None if alpha else _statistics(solution, span, problem, k),
        )


def _with_ones(rows: Rows) -> Rows:
    return rows._replace(y=np.column_stack([rows.y, np.ones(len(rows.y))]))


def _rescaled(summary: Summary, run: Runner) -> _Problem:
    sizes = np.append(abs(summary.y_range).max(axis=0), summary.w_range[1])
    is_usual = (sizes == 0) | (_USUAL_SIZES[0] < sizes) & (sizes < _USUAL_SIZES[1])
    if is_usual.all():
        return _Problem(run, summary, np.ones(len(sizes) - 1), 1.0, run)
    units = np.where(is_usual, 1, np.ldexp(0.5, np.frexp(sizes)[1]))
    scaled = passes.through(partial(_in_units, units), run)
    summary = survey(summary.x_range.shape[1], scaled, summary.x_moments is not None)
    return _Problem(scaled, summary, units[:-1], units[-1], run)


def _in_units(units: np.ndarray, rows: Rows) -> Rows:
    # What underflows must still count as very small, so that the error bound sees it.
    tiny = np.finfo(np.float64).tiny
    with np.errstate(under="ignore"):
        y, w = rows.y / units[:-1], None if rows.w is None else np.maximum(rows.w / units[-1], tiny)
    y[(y == 0) & (rows.y != 0)] = tiny
    return Rows(rows.x, y, w)


def _solve(frame: Frame, problem: _Problem, is_ridge: bool) -> tuple[Solution, Span]:
    """The solution in the targets' own units, and the span that it lies in."""
    run, summary = problem.run, problem.summary
    is_strict = exact.is_instant(frame, summary)
    tolerance = cholesky.tolerance_for(summary.n_rows, frame.basis.n_terms)
    for span, qr in (_ridge_starts if is_ridge else _starts)(frame, summary, run):
        if qr is None or not qr.error < tolerance:
            start = InverseFactor(span.start, None, cholesky.cancels(span.growth, tolerance))
            qr = cholesky.further_rounds(span.frame, start, run, tolerance)
        solution = qr and refine(span.frame, qr, summary, run, is_strict)
        if solution and (solution := _unscaled(solution, problem.y_unit)):
            return solution, span
    return exact.solve(span.frame, span.start, summary, problem.unscaled, problem.weight_unit), span


def _starts(
    frame: Frame, summary: Summary, run: Runner
) -> Iterator[tuple[Span, Factorization | None]]:
    """Each route's span, with its factorization if it has one already."""
    if summary.n_rows >= len(frame.free):
        qr = cholesky.first_round(frame, summary, run)
        if qr is not None and _is_independent(frame, qr, summary):
            yield _whole_span(frame, qr.inverse.high), qr
        del qr
    yield rank.reveal(frame, summary, run), None


def _is_independent(frame: Frame, qr: Factorization, summary: Summary) -> bool:
    """Whether the smallest singular value is above what rounding the inputs could make."""
    if not qr.error < _TRUSTED_ERROR:
        return False
    smallest = qr.sizes[frame.free].min() / np.sqrt(summary.weight) / qr.growth
    return smallest > frame.basis.options.highest * rounding.worst_error(
        summary.x_range[:, frame.varies]
    )


def _whole_span(frame: Frame, start: np.ndarray) -> Span:
    """For terms that are all identifiable."""
    is_free = np.zeros(frame.basis.n_terms, bool)
    is_free[frame.free] = True
    return Span(frame, start, np.ones(start.shape[1]), frame.degrees[frame.free], is_free, None)


def _ridge_starts(
    frame: Frame, summary: Summary, run: Runner
) -> Iterator[tuple[Span, Factorization | None]]:
    """A penalty determines every term, so there is no rank to reveal."""
    n_terms = frame.basis.n_terms
    if len(frame.free) < max(2 * summary.n_rows, _WIDE_RIDGE):
        if (qr := cholesky.first_round(frame, summary, run)) is None:
            raise limits.OutOfReach(f"these terms overflow float64. {limits.WAY_OUT}")
        yield _whole_span(frame, qr.inverse.high), qr
        return
    # The penalized coefficients are a combination of the rows, each over its penalty.
    limits.check_memory(8 * summary.n_rows * n_terms, n_terms)
    penalized, others = (frame.free[(frame.penalty[frame.free] > 0) == is_so] for is_so in (1, 0))
    rows = frame.terms(run(passes.sample(summary.n_rows, frame.basis.n_features)))[:, penalized]
    block = np.linalg.qr((rows * (frame.penalty.max() / frame.penalty[penalized])).T)[0]
    start = np.zeros((n_terms, len(others) + block.shape[1]))
    start[others, : len(others)], start[penalized, len(others) :] = np.eye(len(others)), block
    yield _whole_span(frame, start), None


def _unscaled(solution: Solution, unit: np.ndarray) -> Solution | None:
    """In the targets' own units; None if that overflows, or underflows even in float64."""
    if (unit == 1).all():
        return solution
    coef = solution.coef * np.tile(unit, 2)[:, None]
    changes = abs(coef / np.tile(unit, 2)[:, None] - solution.coef).max(axis=1)
    if not (changes <= cholesky.EPSILON * np.tile(solution.smallest, 2)).all():
        return None
    return solution._replace(
        coef=coef,
        components=solution.components * unit[:, None],
        residual_norm=solution.residual_norm * unit,
        target_norm=solution.target_norm * unit,
        smallest=solution.smallest * unit,
    )


def _row_sizes(
    terms: Basis, solution: Solution, rms: np.ndarray, summary: Summary, run: Runner
) -> raw.RowSizes:
    """A row that is smaller than the residuals counts as that large when terms are judged."""
    k = len(rms)
    # Residuals that are only rounding say how large the rounded targets were.
    is_rounding = (solution.residual_norm < 1e-13 * solution.target_norm)[:k]
    floor = np.minimum(rms * np.where(is_rounding, 1e11, 1), summary.y_typical)
    floor = np.maximum(solution.smallest[:k], floor)
    ratios = run(raw.largest_ratios(terms, floor)) if summary.is_skewed else None
    return raw.RowSizes(floor, summary.y_typical, ratios)


def _statistics(solution: Solution, span: Span, problem: _Problem, k: int) -> FitStatistics:
    """For the first k targets. A further one is the ones."""
    n_rows, residual_norm = problem.summary.n_rows, solution.residual_norm
    is_exact = residual_norm <= _ROUNDINGS * problem.summary.rounding * problem.y_unit
    constant = None
    if len(residual_norm) > k and residual_norm[k] < _SPANS_A_CONSTANT * solution.target_norm[k]:
        constant = solution.components[k] / column_norms(solution.components[k:].T)
    return FitStatistics(
        n_rows,
        problem.weight_unit,
        residual_norm[:k],
        is_exact[:k],
        span.degrees,
        solution.components[:k] * (span.degrees > 0),
        constant,
        span.is_fitted,
        span.null_vector,
        solution.error,
        solution.inverse if n_rows > len(span.degrees) else None,
    )
