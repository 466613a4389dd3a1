"""A sample of the rows that does not depend on the rows' order, or on how they are split.

It keeps the rows with the smallest hashes, which is a bottom-k sketch. A repeated row is one row
with the sum of the weights: its copies are no further evidence, and must not stand on both sides of
a cross-validation. Only in discrete data, where rows repeat by chance, does each copy count.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from polycore.fitting.passes import Pass, Rows, Runner

_TILE_VALUES = 2**18  # large tiles, because each merge sorts the whole sample again
_FEW_ROWS = 16  # too few distinct ones to show whether the targets are discrete


class Sample(NamedTuple):
    x: np.ndarray  # (n, d), sorted by row
    y: np.ndarray  # (n, k)
    w: np.ndarray  # (n,), with a mean of 1
    n_copies: int  # the rows of the data that these stand for
    is_discrete: bool  # each copy counts, and the sample repeats its rows in proportion

    @property
    def rows(self) -> Rows:
        return Rows(self.x, self.y, self.w[:, None])


class _Kept(NamedTuple):
    hashes: np.ndarray
    values: np.ndarray  # x and y, side by side
    weights: np.ndarray
    copies: np.ndarray


def draw(run: Runner, d: int, k: int, most_rows: int) -> Sample:
    """All the rows of d inputs and k targets, or about `most_rows` of them."""
    tile_rows = max(_TILE_VALUES // (d + k), 64)
    measure, merge = partial(_measure, most_rows), partial(_merge, most_rows)
    kept = run(Pass("sample", measure, merge, tile_rows))
    if len(kept.hashes) < 2:
        raise ValueError("choosing terms needs at least 2 distinct rows with weight, got 1 sample")
    # Unlike the order of the hashes, this one stays when the units change.
    order = np.lexsort(kept.values.T[::-1])
    weights, n_copies = kept.weights / kept.weights.max(), int(kept.copies.sum())
    is_discrete = _is_discrete(kept.values[:, : d if len(order) <= _FEW_ROWS else None])
    if is_discrete:
        counts = np.ceil(kept.copies * min(most_rows / n_copies, 1)).astype(int)
        weights, order = weights / counts, order.repeat(counts[order])
    x, y = np.split(kept.values[order], [d], axis=1)
    return Sample(x, y, weights[order] / weights[order].mean(), n_copies, is_discrete)


def _is_discrete(distinct_rows: np.ndarray) -> bool:
    """Whether a third or more of every column's values are repeats, even among distinct rows."""
    return all(3 * len(np.unique(column)) <= 2 * len(column) for column in distinct_rows.T)


def _measure(most_rows: int, rows: Rows) -> _Kept:
    hashes = _hash(rows.x, seed=0) + _hash(rows.y, seed=1)
    at = _smallest(hashes, most_rows)
    weights = np.ones(len(at)) if rows.w is None else rows.w[at, 0]
    values = np.hstack([rows.x[at], rows.y[at]]) + 0.0
    return _without_repeats(_Kept(hashes[at], values, weights, np.ones(len(at))))


def _merge(most_rows: int, a: _Kept, b: _Kept) -> _Kept:
    both = _Kept(*map(np.concatenate, zip(a, b, strict=True)))
    at = _smallest(both.hashes, most_rows)
    return _without_repeats(_Kept(*(part[at] for part in both)))


def _hash(values: np.ndarray, seed: int) -> np.ndarray:
    odd_codes = np.random.PCG64(seed).random_raw(values.shape[1]) | np.uint64(1)
    bits = (values + 0.0).view(np.uint64)  # the sum turns -0.0 into 0.0
    bits ^= bits >> 32
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> 29
    return bits @ odd_codes


def _smallest(hashes: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` smallest distinct hashes and of their repeats."""
    ordered = np.sort(hashes)
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    return np.flatnonzero(hashes <= distinct[:count][-1])


def _without_repeats(kept: _Kept) -> _Kept:
    hashes, first, groups = np.unique(kept.hashes, return_index=True, return_inverse=True)
    weights, copies = (np.bincount(groups, part) for part in (kept.weights, kept.copies))
    return _Kept(hashes, kept.values[first], weights, copies)
