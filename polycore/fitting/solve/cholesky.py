"""The inverse of R in the weighted design's QR decomposition, by repeated Cholesky QR.

A Gram matrix resolves about seven digits of the design. The design times the inverse so far has a
Gram matrix of its own, which resolves seven more. See Fukaya and others, "Shifted Cholesky QR for
computing the QR factorization of ill-conditioned matrices" (2020).
"""

import operator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from polycore.fitting import limits, passes
from polycore.fitting.model.inverse_factor import InverseFactor
from polycore.fitting.passes import Pass, Rows, Runner, Summary, column_norms
from polycore.fitting.solve import products
from polycore.fitting.solve.frame import Frame
from polycore.kernels.cpu import precise

EPSILON = float(np.finfo(np.float64).eps)
# How far Q may be from orthonormal. Standard errors inherit this as their relative error.
# A small fit can afford another round, and then also resolves leverages that are nearer to 1.
_TOLERANCE, _SMALL_FIT_TOLERANCE = 1e-6, 1e-11
_SMALL_WORK = 5e5  # rows times terms squared, for which a round takes under a millisecond
_SHIFTS = 0, 1e-13, 1e-10  # of the matrix's norm, where rounding has left it indefinite
_MOST_GROWTH = _TOLERANCE / EPSILON**2  # beyond which double-double cannot meet the tolerance
_MOST_ROUNDS = 6  # which is enough to reach that growth
_TARGETS = 256  # that are centered at once, so that they stay in the cache
_ARRAYS = 7  # the size of the inverse, that a later round holds at once


class Factorization(NamedTuple):
    inverse: InverseFactor
    components: np.ndarray  # (k, rank): Q.T @ the centered targets
    sizes: np.ndarray  # (P,): the norms of the terms, or bounds on them
    growth: float  # how far the terms cancel in Q: about the design's condition number
    error: float  # about how far Q is from orthonormal


def tolerance_for(n_rows: int, n_terms: int) -> float:
    return _SMALL_FIT_TOLERANCE if n_rows * n_terms**2 < _SMALL_WORK else _TOLERANCE


def first_round(frame: Frame, summary: Summary, run: Runner) -> Factorization | None:
    """From the Gram matrix of the free terms themselves. None if they overflow."""
    n_terms, free = frame.basis.n_terms, frame.free
    limits.check_memory(3 * n_terms * frame.width, n_terms)
    if products.pays(frame, summary.n_rows):
        gram, with_targets = products.gram(frame, run)
    else:
        gram, with_targets, _ = run(_gram(frame, None))
    gram[np.diag_indices(n_terms)] += frame.penalty
    # Chebyshev's polynomials are rounded beside 1, however small they are on the heavy rows.
    is_power = frame.basis.options.family == "power"
    sizes = np.sqrt(gram.diagonal() if is_power else np.full(n_terms, summary.weight))
    is_all = np.array_equal(free, np.arange(n_terms))
    root = _inverse_root(gram if is_all else gram[np.ix_(free, free)], sizes[free])
    del gram
    if root is None:
        return None
    inverse, error, growth = root
    components, whole = with_targets[free].T @ inverse, inverse
    if not is_all:
        whole = np.zeros((n_terms, len(free)))
        whole[free] = inverse
    return Factorization(InverseFactor.of(whole), components, sizes, growth, error)


def further_rounds(
    frame: Frame, start: InverseFactor, run: Runner, tolerance: float
) -> Factorization | None:
    """Rounds until Q is orthonormal to the tolerance. None if double-double cannot get there."""
    limits.check_memory(_ARRAYS * start.high.size, len(start.high))
    for _ in range(_MOST_ROUNDS):
        found = _next_round(frame, start, run, tolerance)
        if found is None or not found.growth < _MOST_GROWTH:
            return None
        if found.error < max(tolerance, 4 * found.growth * EPSILON**2):
            return found
        start = found.inverse
    return None


def cancels(growth: np.ndarray, tolerance: float) -> np.ndarray:
    """Whether a column of Q needs double-double. The rounding of many columns adds up."""
    return growth * EPSILON > tolerance / 4


def _next_round(
    frame: Frame, given: InverseFactor, run: Runner, tolerance: float
) -> Factorization | None:
    gram, with_targets, squares = run(_gram(frame, given))
    if frame.penalty.any():
        gram += (given.high.T * frame.penalty) @ given.high
    sizes = np.sqrt(squares + frame.penalty)[:, None]
    if frame.basis.options.family != "power":
        sizes[:] = sizes.max()
    # A column is never taken for smaller than the rounding of its terms.
    growth = column_norms(given.high * sizes)
    noise = growth * np.where(given.cancels, EPSILON**2, EPSILON)
    if (root := _inverse_root(gram, np.maximum(np.sqrt(gram.diagonal()), noise))) is None:
        return None
    inverse, error, _ = root
    is_precise = cancels(column_norms(growth[:, None] * inverse), tolerance)
    high, low = given.high @ inverse, None
    if is_precise.any():
        low = np.zeros_like(high)
        product = precise.matmul(given.high, inverse[:, is_precise])
        rest = 0 if given.low is None else given.low @ inverse[:, is_precise]
        high[:, is_precise], low[:, is_precise] = precise.exact_sum(product[0], product[1] + rest)
    error += column_norms(noise[:, None] * inverse).max(initial=0)
    growth = column_norms(high * sizes).max(initial=1)
    found = InverseFactor(high, low, is_precise)
    return Factorization(found, with_targets.T @ inverse, sizes[:, 0], growth, error)


def _gram(frame: Frame, inverse: InverseFactor | None) -> Pass:
    """Its state is Q.T @ Q, Q.T @ targets and the terms' sums of squares, all weighted.

    Without an inverse, Q is the terms themselves.
    """
    n_terms = frame.basis.n_terms
    # BLAS needs tall tiles. A large state is beside one more like it, so its tile is smaller.
    tile_rows = max(2 * passes.rows_in_tile(frame.width), min(2048, n_terms * 3 // 4))
    if n_terms < 512 and frame.width < 2048:
        tile_rows = max(tile_rows, 2048)
    merge, absorb = (partial(passes.each, add) for add in (np.add, operator.iadd))
    return Pass("gram", partial(_measure, frame, inverse), merge, tile_rows, absorb)


def _measure(frame: Frame, inverse: InverseFactor | None, rows: Rows) -> tuple[np.ndarray, ...]:
    with np.errstate(all="ignore"):  # the solver sees an overflow in the state
        q = terms = frame.terms(rows.x, "F")
        squares = np.empty(0)
        if inverse is not None:
            q = inverse.values(terms, frame.mapped_basis, rows.x).T
            squares = rows.weights @ np.square(terms, out=terms)
        roots = 1 if rows.w is None else np.sqrt(rows.w)
        if rows.w is not None:
            q *= roots
        spans = (slice(at, at + _TARGETS) for at in range(0, rows.y.shape[1], _TARGETS))
        with_targets = [q.T @ ((rows.y[:, at] - frame.y_center[at]) * roots) for at in spans]
        return q.T @ q, np.hstack(with_targets), squares


def _inverse_root(gram: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, float, float] | None:
    """Upper triangular W with W.T @ gram @ W = I, its error, and the norm of W * sizes."""
    if not len(gram):
        return gram, 0.0, 1.0
    matrix = np.empty(gram.shape)
    for shift in _SHIFTS:
        np.divide(gram, sizes, out=matrix)
        matrix /= sizes[:, None]
        if not np.isfinite(size := max(_norm(matrix), 1)):
            return None
        if shift:
            matrix[np.diag_indices_from(matrix)] += shift * size
        root, has_failed = lapack.dpotrf(matrix.T, overwrite_a=True)
        if not has_failed:
            inverse = lapack.dtrtri(root, overwrite_c=True)[0]
            growth = _norm(inverse)
            inverse /= sizes[:, None]
            # Frobenius norms overstate the condition number, by this root at the least.
            condition = size * growth**2 / np.sqrt(len(matrix))
            return inverse, np.inf if shift else condition * EPSILON, growth
    return None


def _norm(matrix: np.ndarray) -> float:
    # Without BLAS, whose threads would go on spinning beside those of LAPACK's own copy.
    return float(np.sqrt(np.einsum("ij,ij->", matrix, matrix)))
