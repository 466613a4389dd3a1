"""The least-squares coefficients, by the cheapest of three routes that is accurate enough.

| Condition number | Route |
|---|---|
| below about 1e6 | Cholesky of the Gram matrix, then refinement |
| below 1e13, or dependent terms | the SVD of the design's QR factor, then refinement |
| below about 1e27 | QR again, of the design times the first one's inverse, formed to 32 digits |

Refinement computes residuals to 32 digits, because converting to the user's units cancels many.
"""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np

from polycore import domains
from polycore.basis import Basis
from polycore.fitting import passes
from polycore.fitting.frame import Frame, choose_frame
from polycore.fitting.model import Model
from polycore.fitting.passes import Runner, Summary
from polycore.kernels import cpu, precise

_EPSILON = np.finfo(np.float64).eps
_WORST_GRAM = 1e13  # for a bound on its condition number
_RESOLVED = 1e-13  # the smallest relative singular value that one QR can refine from
_GOAL = 1e-21  # the relative error of fitted values at which refinement stops
_MOST_REFINEMENTS = 12
_MANY_ROWS = 5000


class _Solution(NamedTuple):
    coef: precise.Pair  # (k, P), for the centered targets
    rank: int
    inverse: np.ndarray | None  # W, with W @ W.T inverting the normal equations
    contraction: float  # about how much of the error a refinement leaves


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

    solution = gram = None
    if summary.n_rows >= frame.is_free.sum() > 0:
        with np.errstate(all="ignore"):  # whatever overflows here is left to QR
            gram = run(passes.gram(frame.design, _width(frame)))[: terms.n_terms]
            solution = _by_gram(frame, penalty, gram)
    if solution is None:
        if (
            gram is not None
            and alpha == 0
            and summary.n_rows > _MANY_ROWS
            and np.isfinite(gram).all()
        ):
            factor = _factor_by_second_gram(frame, gram, run)
        else:
            factor = run(passes.triangle(frame.design, _width(frame)))
        solution = _by_svd(frame, penalty, factor, run)
    intercept = np.zeros_like(solution.coef[0])
    intercept[:, 0] = frame.y_center
    coef = precise.exact_sum(*precise.add(solution.coef, (intercept, 0)))
    if solution.inverse is not None:
        coef = _refine(frame, penalty, summary, run, solution._replace(coef=coef))
    if not np.isfinite(coef).all():
        raise ValueError(
            "the fit overflowed float64; rescale y or sample_weight, or lower the degree"
        )
    basis = Basis(**frame.basis.arguments(), domain=frame.domain)
    return Model(basis, np.concatenate(coef), solution.rank, summary.x_range, summary.y_range)


def _width(frame: Frame) -> int:
    return frame.basis.n_terms + len(frame.y_center)


def _scatter(frame: Frame, free_rows: np.ndarray) -> np.ndarray:
    """A row for every term, from those of the free terms."""
    every = np.zeros((frame.basis.n_terms, free_rows.shape[1]))
    every[frame.is_free] = free_rows
    return every


def _by_gram(frame: Frame, penalty: np.ndarray, gram: np.ndarray) -> _Solution | None:
    n_terms, free = frame.basis.n_terms, frame.is_free
    products = gram[free]
    matrix = products[:, :n_terms][:, free]
    matrix[np.diag_indices_from(matrix)] += penalty[free]
    # Only a ridge's terms differ in size, and only its penalty keeps noise from being scaled up.
    sizes = np.sqrt(matrix.diagonal()) if penalty.any() else np.ones(len(matrix))
    matrix /= sizes * sizes[:, None]
    try:
        inverse = np.linalg.inv(np.linalg.cholesky(matrix).T)
    except np.linalg.LinAlgError:
        return None
    condition = np.linalg.norm(matrix) * np.linalg.norm(inverse) ** 2
    if not (condition < _WORST_GRAM and np.isfinite(products).all()):
        return None
    inverse /= sizes[:, None]
    coef = _scatter(frame, inverse @ (inverse.T @ products[:, n_terms:])).T
    contraction = condition * _EPSILON / len(matrix)
    return _Solution((coef, 0 * coef), len(matrix), _scatter(frame, inverse), contraction)


def _decompose(
    triangle: np.ndarray, penalty_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The SVD of [terms; penalty], from the R of [terms, targets].

    Returns the singular values over the largest, the directions over the largest, and the
    targets' components.
    """
    count = penalty_rows.shape[1]
    matrix = np.concatenate([triangle[:, :count], penalty_rows])
    sizes = abs(matrix).max(axis=0) if len(penalty_rows) else np.ones(count)
    left, values, right = np.linalg.svd(matrix / sizes, full_matrices=False)
    largest = values.max(initial=0) or 1.0
    return (
        values / largest,
        right.T / sizes[:, None] / largest,
        left[: len(triangle)].T @ triangle[:, count:],
    )


def _factor_by_second_gram(frame: Frame, gram: np.ndarray, run: Runner) -> np.ndarray:
    """As accurate as the design's QR factor, at a third of the cost on many rows.

    The first Gram matrix resolves half the digits. That of the design times its inverse root
    resolves the other half.
    """
    n_terms = len(gram)
    first_roots, first = _square_root(gram[:, :n_terms])
    design = partial(frame.rotated_design, first / first_roots)
    with np.errstate(over="ignore"):  # in the targets' own squares, which are not used
        second_gram = run(passes.gram(design, _width(frame)))[:n_terms]
    roots, second = _square_root(second_gram[:, :n_terms])
    terms = (second * roots).T @ (first * first_roots).T
    return np.concatenate([terms, (second / roots).T @ second_gram[:, n_terms:]], axis=1)


def _square_root(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The roots of its eigenvalues, raised to the level of rounding, and its eigenvectors."""
    values, vectors = np.linalg.eigh(gram)
    return np.sqrt(np.maximum(values, _EPSILON * (values[-1] or 1))), vectors


def _by_svd(frame: Frame, penalty: np.ndarray, whole: np.ndarray, run: Runner) -> _Solution:
    """`whole` is [terms, targets], rotated into a few rows."""
    n_terms, free = frame.basis.n_terms, frame.is_free
    if not np.isfinite(whole).all():
        raise ValueError("the terms or the weighted targets overflow float64; lower the degree")
    terms, targets = whole[:, :n_terms][:, free], whole[:, n_terms:]
    roots = np.sqrt(penalty[free])
    if roots.any() and len(terms) < len(roots):
        # A ridge's answer lies in the rows' span, with the intercept apart.
        span = _row_span(terms, roots == 0)
        triangle = np.concatenate([terms @ span, targets], axis=1)
        values, directions, components = _decompose(triangle, np.diag(roots[: span.shape[1]]))
        directions = span @ directions
    else:
        penalty_rows = np.diag(roots) if roots.any() else np.empty((0, len(roots)))
        values, directions, components = _decompose(
            np.concatenate([terms, targets], axis=1), penalty_rows
        )
    directions = _scatter(frame, directions)

    # Below a clear gap lies what rounding the inputs left of a dependence. Without such a gap,
    # small values are real, however small.
    noise = _input_noise(frame)
    kept = values > noise
    if values[kept].min(initial=1) < 3 * np.sqrt(noise):
        if values.min() < _RESOLVED:
            return _by_second_qr(
                frame, penalty, run, directions / np.maximum(values, _RESOLVED / 10)
            )
        kept[:] = True
    inverse = directions[:, kept] / values[kept]
    coef = (inverse @ components[kept]).T
    return _Solution(
        (coef, 0 * coef), int(kept.sum()), inverse, _EPSILON / values[kept].min(initial=1)
    )


def _row_span(terms: np.ndarray, is_intercept: np.ndarray) -> np.ndarray:
    """Orthonormal columns: the intercept, if any, and then the span of the rest of the rows."""
    first = int(is_intercept[0])
    others = np.linalg.qr(terms[:, first:].T)[0]
    span = np.zeros((terms.shape[1], first + others.shape[1]))
    span[:first, :first], span[first:, first:] = 1, others
    return span


def _input_noise(frame: Frame) -> float:
    """About how far rounding the inputs moves the terms. An offset makes it larger."""
    offset = abs(frame.mapping[0] * frame.mapping[2]).max()
    return min(64 * _EPSILON * (1 + offset), 1e-9)


def _by_second_qr(frame: Frame, penalty: np.ndarray, run: Runner, inverse: np.ndarray) -> _Solution:
    count = inverse.shape[1]
    design = partial(frame.combined_design, inverse)
    triangle = run(passes.triangle(design, _width(frame)))
    values, directions, components = _decompose(
        triangle, (np.sqrt(penalty)[:, None] * inverse)[penalty > 0]
    )
    kept = values > _RESOLVED
    if not kept.all() and values[kept].min() < 1e3 * _RESOLVED:
        warnings.warn(
            f"these terms are too nearly dependent on this data to tell apart in 32 digits; the "
            f"fit uses {kept.sum()} of {count} directions. Lower the degree, transform skewed "
            "inputs, or set alpha.",
            RuntimeWarning,
            stacklevel=2,
        )
    combination = (directions[:, kept] / values[kept] @ components[kept]).T
    # combination @ inverse.T, to 32 digits: a polynomial of degree 1.
    identity = domains.mapping(-np.ones(count), np.ones(count), np.float64)
    rows = np.concatenate([inverse, 0 * inverse])
    both = cpu.precise_values(Basis(count, 1).plan, identity, combination, rows)
    return _Solution((both[:, : len(inverse)], both[:, len(inverse) :]), int(kept.sum()), None, 0)


def _refine(
    frame: Frame, penalty: np.ndarray, summary: Summary, run: Runner, solution: _Solution
) -> precise.Pair:
    coef, _, inverse, contraction = solution
    assert inverse is not None
    # Steps are measured by how far they move the fitted values, beside the targets' spread.
    spread = (summary.y_range[1] / 2 - summary.y_range[0] / 2) * np.sqrt(summary.weight)
    unit = np.where(spread > 0, spread, abs(summary.y_range[0]) + np.finfo(np.float64).tiny)
    last_size = np.inf
    for _ in range(_MOST_REFINEMENTS):
        measure = partial(frame.gradient, np.concatenate(coef))
        high, low = run(passes.gradient(measure, frame.basis.n_features))
        step = (high - penalty * coef[0] + low) @ inverse
        size = (abs(step).max(axis=1, initial=0) / unit).max()
        if not size < last_size:
            break
        coef = precise.exact_sum(*precise.add(coef, (step @ inverse.T, 0)))
        if size * max(contraction, size / min(last_size, 1)) < _GOAL or size > last_size / 2:
            break
        last_size = size
    return coef
