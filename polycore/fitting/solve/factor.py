"""Combinations of the terms that are orthonormal over the weighted rows, by repeated Cholesky QR.

A Gram matrix resolves about seven digits of the design. The design times what is known so far has a
Gram matrix of its own, which resolves seven more. Far enough down, that product takes 32 digits.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from polycore.basis import Basis
from polycore.fitting import limits, passes
from polycore.fitting.model.directions import Directions
from polycore.fitting.passes import Pass, Rows, Runner, Summary
from polycore.fitting.solve import products
from polycore.fitting.solve.frame import Frame
from polycore.kernels.cpu import precise
from polycore.terms import domains

_EPSILON = np.finfo(np.float64).eps
_MOST_ROUNDS = 6
_SHIFT = 1e-13  # of a unit diagonal, where rounding has left a Gram matrix indefinite
_MOST_GROWTH = 1e22  # beyond which double-double keeps under ten digits
_CHEAP_PASS = 3e7  # products; such a pass is spent on the digits of the standard errors too
_CAREFUL, _ROUGH = (1e7, 1e8), (1e10, 1e13)  # the worst condition, and the most growth in float64
CAREFUL_ERROR = _EPSILON * sum(_CAREFUL)
_COPIES = 7  # arrays the size of the directions, in later rounds


class Factor(NamedTuple):
    directions: Directions
    components: np.ndarray  # (k, rank): of the centered targets along each direction
    sizes: np.ndarray  # (P,): the norms of the terms, or bounds on them
    condition: float  # about that of the last Gram matrix; infinite if it had to be shifted
    growth: float  # how far the directions' terms cancel: the design's condition number
    error: float  # about how far the directions are from orthonormal

    def project(self, gradient: precise.Pair) -> np.ndarray:
        """gradient @ W"""
        high, low, _ = self.directions
        if low is None:
            return gradient[0] @ high
        return np.add(*_precise_product(gradient[0], Directions(high, low))) + gradient[1] @ high

    def combine(self, step: np.ndarray) -> precise.Pair:
        """step @ W.T"""
        high, low, _ = self.directions
        if low is None:
            return step @ high.T, np.zeros((len(step), len(high)))
        return _precise_product(step, Directions(high.T, low.T))


def _precise_product(rows: np.ndarray, matrix: Directions) -> precise.Pair:
    """rows @ matrix to 32 digits, as polynomials of degree 1."""
    size, width = matrix.high.shape
    identity = domains.mapping(-np.ones(size), np.ones(size), np.float64)
    both = precise.precise_values(Basis(size, 1).plan, identity, rows, matrix.pairs)
    return both[:, :width], both[:, width:]


def of_terms(frame: Frame, summary: Summary, run: Runner) -> Factor | None:
    """The first round, for the free terms themselves. None if they overflow."""
    n_terms, free = frame.basis.n_terms, frame.free
    limits.check_memory(3 * frame.width**2, n_terms)
    if products.pays(frame, summary.n_rows):
        gram = products.gram(frame, run)
    else:
        gram = run(passes.gram(frame.design, frame.width))[:n_terms]
    gram[np.diag_indices(n_terms)] += frame.penalty
    # Chebyshev's polynomials are rounded beside 1, however small they are on the heavy rows.
    is_power = frame.basis.options.family == "power"
    sizes = np.sqrt(gram.diagonal() if is_power else np.full(n_terms, summary.weight))
    is_all = len(free) == n_terms and (free[1:] > free[:-1]).all()
    with_targets = gram[free, n_terms:]
    gram = gram[:, :n_terms] if is_all else gram[np.ix_(free, free)]
    root = _inverse_root(gram, sizes[free])
    del gram
    if root is None:
        return None
    inverse, condition, growth = root
    components, directions = with_targets.T @ inverse, inverse
    if not is_all:
        directions = np.zeros((n_terms, len(free)))
        directions[free] = inverse
    return Factor(
        Directions(directions), components, sizes, condition, growth, condition * _EPSILON
    )


def of_span(frame: Frame, span: np.ndarray, run: Runner) -> Factor:
    """Where the rounds start for these combinations of plain powers."""
    squares = run(Pass("sizes", partial(_squares, frame), np.add, passes.rows_in_tile(frame.width)))
    sizes = np.sqrt(squares + frame.penalty)
    return Factor(Directions(span), span[:0], sizes, np.inf, 1.0, np.inf)


def _squares(frame: Frame, rows: Rows) -> np.ndarray:
    with np.errstate(all="ignore"):
        terms = frame.design(rows)[:, : frame.basis.n_terms]
        return np.einsum("ij,ij->j", terms, terms)


def finish(
    frame: Frame, factor: Factor | None, n_rows: int, run: Runner, is_careful: bool
) -> Factor | None:
    """Further rounds, until refinement can work from the directions. None if it never could."""
    for _ in range(_MOST_ROUNDS):
        if factor is None or not factor.growth < _MOST_GROWTH:
            return None
        high, low, _ = factor.directions
        is_cheap = n_rows * high.size < _CHEAP_PASS
        worst_condition, most_growth = _CAREFUL if is_cheap or is_careful else _ROUGH
        if low is None and factor.growth > most_growth:
            low = np.zeros_like(high)
        elif factor.condition < worst_condition:
            return factor
        limits.check_memory(_COPIES * high.size, len(high))
        factor = _next_round(frame, Directions(high, low), factor.sizes, run)
    return None


def _next_round(frame: Frame, given: Directions, sizes: np.ndarray, run: Runner) -> Factor | None:
    count = given.high.shape[1]
    design = partial(frame.combined_design, given)
    gram = run(passes.gram(design, frame.width))[:count]
    if frame.penalty.any():
        gram[:, :count] += (given.high.T * frame.penalty) @ given.high
    unit = _EPSILON if given.low is None else _EPSILON**2
    own_sizes = np.maximum(np.sqrt(gram.diagonal()), unit * (sizes @ abs(given.high)))
    if (root := _inverse_root(gram[:, :count], own_sizes)) is None:
        return None
    inverse, condition, _ = root
    if given.low is None:
        directions = Directions(given.high @ inverse)
    else:
        high, low = _precise_product(given.high, Directions(inverse))
        directions = Directions(*precise.exact_sum(high, low + given.low @ inverse))
    growth = float(np.linalg.norm(directions.high * sizes[:, None]))
    error = condition * _EPSILON + growth * unit
    return Factor(directions, gram[:, count:].T @ inverse, sizes, condition, growth, error)


def _inverse_root(gram: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, float, float] | None:
    """Upper triangular W with W @ W.T inverting it, its condition, and the norm of W * sizes."""
    matrix = np.empty(gram.shape)
    for shift in (0, _SHIFT, 1e3 * _SHIFT):
        np.divide(gram, sizes, out=matrix)
        matrix /= sizes[:, None]
        if not np.isfinite(size := _norm(matrix)):
            return None
        if shift:
            matrix[np.diag_indices_from(matrix)] += shift * max(size, 1)
        root, has_failed = lapack.dpotrf(matrix.T, overwrite_a=True)
        if not has_failed:
            inverse = lapack.dtrtri(root, overwrite_c=True)[0]
            growth = _norm(inverse)
            inverse /= sizes[:, None]
            # Frobenius norms overstate it, by this root at least where all directions are alike.
            condition = max(size, 1) * growth**2 / np.sqrt(len(matrix))
            return inverse, np.inf if shift else condition, growth
    return None


def _norm(matrix: np.ndarray) -> float:
    # Without BLAS, whose threads would go on spinning beside those of LAPACK's own copy.
    return float(np.sqrt(np.einsum("ij,ij->", matrix, matrix)))
