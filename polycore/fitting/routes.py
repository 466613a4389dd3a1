"""Three ways to a first solution, from the cheapest to the most accurate.

| Condition number | Route |
|---|---|
| below about 1e6 | Cholesky of the Gram matrix: that of the terms, or of the rows if fewer |
| below 1e13, or dependent terms | the SVD of the design's QR factor |
| below about 1e27 | QR again, of the design times the first one's inverse, formed to 32 digits |
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting import passes, rounding
from polycore.fitting.frame import Frame
from polycore.fitting.passes import Runner
from polycore.kernels.cpu import precise
from polycore.terms import domains

_EPSILON = np.finfo(np.float64).eps
_WORST_GRAM = 1e13  # for a bound on its condition number
_RESOLVED = 1e-13  # the smallest relative singular value that one QR can refine from


class Solution(NamedTuple):
    start: np.ndarray  # (k, rank): the step from zero to the fit of the centered targets
    inverse: np.ndarray  # W, with W @ W.T inverting the normal equations
    condition: float  # of the matrix that was inverted
    first_inverse: np.ndarray | None = None  # if given, W is first_inverse @ inverse

    def project(self, gradient: precise.Pair) -> np.ndarray:
        """gradient @ W"""
        if self.first_inverse is None:
            return (gradient[0] + gradient[1]) @ self.inverse
        high, low = _precise_product(gradient[0], self.first_inverse)
        return (high + (low + gradient[1] @ self.first_inverse)) @ self.inverse

    def coefficients(self, step: np.ndarray) -> precise.Pair:
        """step @ W.T"""
        combination = step @ self.inverse.T
        if self.first_inverse is None:
            return combination, 0 * combination
        return _precise_product(combination, self.first_inverse.T)


def _precise_product(rows: np.ndarray, matrix: np.ndarray) -> precise.Pair:
    """rows @ matrix to 32 digits, as polynomials of degree 1."""
    size, width = matrix.shape
    identity = domains.mapping(-np.ones(size), np.ones(size), np.float64)
    coef = np.concatenate([matrix.T, 0 * matrix.T])
    both = precise.precise_values(Basis(size, 1).plan, identity, rows, coef)
    return both[:, :width], both[:, width:]


def _scatter(frame: Frame, free_rows: np.ndarray) -> np.ndarray:
    """A row for every term, from those of the free terms."""
    every = np.zeros((frame.basis.n_terms, free_rows.shape[1]))
    every[frame.is_free] = free_rows
    return every


def _inverse_root(gram: np.ndarray) -> tuple[np.ndarray, float]:
    """W with W @ W.T inverting it, and a bound on its condition number: infinite if singular."""
    try:
        inverse = np.linalg.inv(np.linalg.cholesky(gram).T)
    except np.linalg.LinAlgError:
        return gram, np.inf
    return inverse, float(np.linalg.norm(gram) * np.linalg.norm(inverse) ** 2)


def by_rows(frame: Frame, design: np.ndarray) -> Solution:
    """The smallest coefficients that pass through fewer rows than there are terms."""
    terms = design[:, : frame.basis.n_terms][:, frame.is_free]
    root, condition = _inverse_root(terms @ terms.T)
    inverse = _scatter(frame, terms.T @ (root @ root.T))
    return Solution(design[:, frame.basis.n_terms :].T, inverse, condition)


def by_gram(frame: Frame, penalty: np.ndarray, gram: np.ndarray) -> Solution | None:
    n_terms, free = frame.basis.n_terms, frame.is_free
    products = gram[free]
    matrix = products[:, :n_terms][:, free]
    matrix[np.diag_indices_from(matrix)] += penalty[free]
    # Only a ridge's terms differ in size, and only its penalty keeps noise from being scaled up.
    sizes = np.sqrt(matrix.diagonal()) if penalty.any() else np.ones(len(matrix))
    matrix /= sizes * sizes[:, None]
    inverse, condition = _inverse_root(matrix)
    if not (condition < _WORST_GRAM and np.isfinite(products).all()):
        return None
    inverse /= sizes[:, None]
    return Solution(products[:, n_terms:].T @ inverse, _scatter(frame, inverse), condition)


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


def factor_by_second_gram(frame: Frame, gram: np.ndarray, run: Runner) -> np.ndarray:
    """As accurate as the design's QR factor, at a third of the cost on many rows.

    The first Gram matrix resolves half the digits. That of the design times its inverse root
    resolves the other half.
    """
    n_terms = len(gram)
    first_roots, first = _square_root(gram[:, :n_terms])
    design = partial(frame.rotated_design, first / first_roots)
    with np.errstate(over="ignore"):  # in the targets' own squares, which are not used
        second_gram = run(passes.gram(design, frame.width))[:n_terms]
    roots, second = _square_root(second_gram[:, :n_terms])
    terms = (second * roots).T @ (first * first_roots).T
    return np.concatenate([terms, (second / roots).T @ second_gram[:, n_terms:]], axis=1)


def _square_root(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The roots of its eigenvalues, raised to the level of rounding, and its eigenvectors."""
    values, vectors = np.linalg.eigh(gram)
    return np.sqrt(np.maximum(values, _EPSILON * (values[-1] or 1))), vectors


def by_svd(
    frame: Frame,
    penalty: np.ndarray,
    whole: np.ndarray,
    noise_levels: Callable[[], list[float]],
    run: Runner,
) -> Solution:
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

    smallest = values.min(initial=1)
    kept = (
        rounding.above_a_clear_gap(values, noise_levels())
        if smallest < rounding.LARGEST_NOISE
        else None
    )
    if kept is None and smallest < _RESOLVED and values.any():
        return _by_second_qr(frame, penalty, run, directions / np.maximum(values, _RESOLVED / 10))
    if kept is None:
        kept = values > 0
    inverse = directions[:, kept] / values[kept]
    return Solution(components[kept].T, inverse, 1 / values[kept].min(initial=1))


def _row_span(terms: np.ndarray, is_intercept: np.ndarray) -> np.ndarray:
    """Orthonormal columns: the intercept, if any, and then the span of the rest of the rows."""
    first = int(is_intercept[0])
    others = np.linalg.qr(terms[:, first:].T)[0]
    span = np.zeros((terms.shape[1], first + others.shape[1]))
    span[:first, :first], span[first:, first:] = 1, others
    return span


def _by_second_qr(frame: Frame, penalty: np.ndarray, run: Runner, inverse: np.ndarray) -> Solution:
    count = inverse.shape[1]
    design = partial(frame.combined_design, inverse)
    triangle = run(passes.triangle(design, frame.width))
    values, directions, components = _decompose(
        triangle, (np.sqrt(penalty)[:, None] * inverse)[penalty > 0]
    )
    kept = values > _RESOLVED
    # Values that have already fallen this far would fall out of reach with one more such step, so
    # what is dropped cannot be trusted to be an exact dependence.
    if not kept.all() and values[kept].min() < 0.1:
        warnings.warn(
            f"these terms are too nearly dependent on this data to tell apart in 32 digits; the "
            f"fit uses {kept.sum()} of {count} directions. Lower the degree, transform skewed "
            "inputs, or set alpha.",
            RuntimeWarning,
            stacklevel=2,
        )
    second_inverse = directions[:, kept] / values[kept]
    return Solution(components[kept].T, second_inverse, 1 / values[kept].min(), inverse)
