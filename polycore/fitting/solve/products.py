"""The Gram matrix of many rows, from the sums of the terms of twice the degree.

A product of two terms is a term again, or for Chebyshev's the mean of a few. At 10 inputs and
degree 3, 8,008 sums give all 41,041 entries, and the kernels make them with no design matrix.
"""

from functools import partial

import numpy as np

from polycore.basis import Basis
from polycore.fitting.passes import Pass, Rows, Runner
from polycore.fitting.solve.frame import Frame
from polycore.kernels.cpu import precise
from polycore.terms.families import Family
from polycore.terms.options import MAX_DEGREE

_FEWEST_ROWS = 60_000  # to pay for the tables, even while the last fit leaves BLAS spinning
_FEW_SUMS, _MOST_SUMS = 1500, 40_000  # beyond the second, their slots leave the cache
_ENTRIES_PER_SUM = 6  # that BLAS computes in the time of one
_BLOCK_ENTRIES = 2**14


def _doubled(frame: Frame) -> Basis:
    options = frame.basis.options
    return Basis(options.n_features, 2 * options.highest, include_bias=True, family=options.family)


def pays(frame: Frame, n_rows: int) -> bool:
    """Whether this is faster than multiplying the design by itself."""
    if n_rows < _FEWEST_ROWS or 2 * frame.basis.options.highest > MAX_DEGREE:
        return False
    worth = max(frame.basis.n_terms**2 // _ENTRIES_PER_SUM, min(_FEW_SUMS, frame.width**2))
    return _doubled(frame).n_terms <= min(worth, _MOST_SUMS)


def gram(frame: Frame, run: Runner) -> tuple[np.ndarray, np.ndarray]:
    """terms.T @ terms and terms.T @ the centered targets, weighted."""
    terms, doubled = frame.basis, _doubled(frame)
    # Few enough rows that a running sum rounds no more often than one of BLAS's.
    tile_rows = min(max(2**23 // doubled.n_terms, 2**13), 2**16)
    sums = run(Pass("gram", partial(_measure, frame, doubled), np.add, tile_rows))
    own, with_targets = np.split(sums, [doubled.n_terms])
    return _spread(terms, doubled, own), with_targets.reshape(-1, terms.n_terms).T


def _measure(frame: Frame, doubled: Basis, rows: Rows) -> np.ndarray:
    w, plan = rows.weights[:, None], frame.basis.plan
    own = precise.term_sums(doubled.plan, frame.mapping, rows.x, w)
    targets = (rows.y - frame.y_center) * w
    return np.append(own, precise.term_sums(plan, frame.mapping[:, plan.inputs], rows.x, targets))


def _spread(terms: Basis, doubled: Basis, sums: np.ndarray) -> np.ndarray:
    """terms.T @ terms. Terms are looked up by keys that add up as their exponents do."""
    # Sums of random 64-bit words: 40,000 of them collide for one choice of words in 10**10.
    words = np.random.default_rng(0).integers(-(2**63), 2**63, terms.n_features)
    known, powers = doubled.powers @ words, terms.powers
    order = np.argsort(known)
    known, sums, count = known[order], sums[order], len(powers)
    gram, step = np.empty((count, count)), _BLOCK_ENTRIES // count + 1
    for start in range(0, count, step):
        block = powers[start : start + step]
        entries, keys, shares = _products(block, powers[start:], words, terms.options.family)
        upper = np.bincount(entries, shares * sums[np.searchsorted(known, keys)])
        gram[start : start + step, start:] = upper = upper.reshape(len(block), -1)
        gram[start:, start : start + step] = upper.T
    return gram


def _products(
    left: np.ndarray, right: np.ndarray, words: np.ndarray, family: Family
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The terms in each product of two rows of exponents: its flat place, their keys and shares."""
    keys = ((left @ words)[:, None] + right @ words).ravel()
    entries, shares = np.arange(len(keys)), np.ones(len(keys))
    # T(a) T(b) = (T(a + b) + T(|a - b|)) / 2, for each input that both hold.
    for column in np.flatnonzero(left.any(axis=0)) if family == "chebyshev" else ():
        common = np.minimum(left[:, column, None], right[:, column]).ravel()[entries]
        split = np.flatnonzero(common)
        shares[split] /= 2
        entries, shares = np.append(entries, entries[split]), np.append(shares, shares[split])
        keys = np.append(keys, keys[split] - 2 * common[split] * words[column])
    return entries, keys, shares
