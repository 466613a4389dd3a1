"""The least-squares fit: the cheapest route that is accurate enough, and then refinement.

Refinement computes residuals to 32 digits, because converting to the user's units cancels many.
"""

from functools import cache, partial

import numpy as np

from polycore.basis import Basis
from polycore.fitting import passes, products, rounding
from polycore.fitting.frame import Frame, choose_frame
from polycore.fitting.model import Model
from polycore.fitting.passes import Runner, Summary
from polycore.fitting.routes import Solution, by_gram, by_rows, by_svd, factor_by_second_gram
from polycore.kernels.cpu import precise

_EPSILON = np.finfo(np.float64).eps
_SURELY_INDEPENDENT = 0.1 / rounding.LARGEST_NOISE**2  # a Gram matrix's condition number
_GOAL = 1e-21  # the relative error of fitted values at which refinement stops
_MOST_REFINEMENTS = 12
_MANY_ROWS = 5000


def fit(terms: Basis, alpha: float, run: Runner) -> Model:
    """`terms` are plain powers, whose bias column, if any, is the unpenalized intercept."""
    terms.options.check_limits()
    if terms.n_terms == 0:
        raise ValueError(f"{terms} has no terms to fit")
    summary = run(passes.summarize(terms.n_features, with_moments=alpha > 0))
    if summary is None:
        raise ValueError("there is nothing to fit: no rows, or every sample weight is zero")
    frame = choose_frame(terms, summary)
    penalty = np.full(terms.n_terms, float(alpha))
    penalty[: terms.options.include_bias] = 0

    solution = _solve(frame, penalty, summary, run)
    coef = _refine(frame, penalty, summary, run, solution)
    if not np.isfinite(coef).all():
        raise ValueError(
            "the fit overflowed float64; rescale y or sample_weight, or lower the degree"
        )
    basis = Basis(**frame.basis.arguments(), domain=frame.domain)
    return Model(
        basis, np.concatenate(coef), solution.start.shape[1], summary.x_range, summary.y_range
    )


def _solve(frame: Frame, penalty: np.ndarray, summary: Summary, run: Runner) -> Solution:
    noise_levels = cache(partial(rounding.noise_levels, frame, run))
    is_tall = summary.n_rows >= frame.is_free.sum() > 0
    if is_tall:
        with np.errstate(all="ignore"):  # whatever overflows here is left to QR
            if products.pays(frame, summary.n_rows):
                gram = products.gram(frame, run)
            else:
                gram = run(passes.gram(frame.design, frame.width))[: frame.basis.n_terms]
            solution = by_gram(frame, penalty, gram)
        if solution is not None and (
            solution.condition < _SURELY_INDEPENDENT
            or solution.condition * max(noise_levels(), default=0) ** 2 < 0.1
        ):
            return solution
    if is_tall and not penalty.any() and summary.n_rows > _MANY_ROWS and np.isfinite(gram).all():
        factor = factor_by_second_gram(frame, gram, run)
    else:
        factor = run(passes.triangle(frame.design, frame.width))
    if not is_tall and not penalty.any():
        with np.errstate(all="ignore"):
            solution = by_rows(frame, factor)
        if solution.condition < _SURELY_INDEPENDENT and np.isfinite(solution.start).all():
            return solution
    return by_svd(frame, penalty, factor, noise_levels, run)


def _refine(
    frame: Frame, penalty: np.ndarray, summary: Summary, run: Runner, solution: Solution
) -> precise.Pair:
    intercept = np.zeros((len(frame.y_center), len(penalty)))
    intercept[:, 0] = frame.y_center
    coef = precise.exact_sum(*precise.add(solution.coefficients(solution.start), (intercept, 0)))
    # About how much of the error a step leaves.
    contraction = solution.condition * _EPSILON / max(solution.start.shape[1], 1)
    # Steps are measured by how far they move the fitted values, beside the targets' spread.
    spread = (summary.y_range[1] / 2 - summary.y_range[0] / 2) * np.sqrt(summary.weight)
    unit = np.where(spread > 0, spread, abs(summary.y_range[0]) + np.finfo(np.float64).tiny)
    last_size = np.inf
    for _ in range(_MOST_REFINEMENTS):
        measure = partial(frame.gradient, np.concatenate(coef))
        gradient = run(passes.gradient(measure, frame.basis.n_features))
        step = solution.project(precise.exact_sum(*precise.add(gradient, (-penalty * coef[0], 0))))
        size = (abs(step).max(axis=1, initial=0) / unit).max()
        if not size < last_size:
            break
        coef = precise.exact_sum(*precise.add(coef, solution.coefficients(step)))
        if size * max(contraction, size / min(last_size, 1)) < _GOAL or size > last_size / 2:
            break
        last_size = size
    return coef
