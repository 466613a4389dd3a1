"""A look at every term of a degree, for those that no chosen term leads to.

Every term is the product of two of half its degree, so all the correlations with the residuals are
a matrix product of two small tables. Halves that share an input give only nearly the term, which
is enough to put it forward.
"""

from functools import lru_cache
from math import comb

import numpy as np

from polycore.basis import Basis
from polycore.fitting.surrogate.factors import Factors, terms_of

_FEWEST_ROWS = 1000  # a scan gives up a degree before it looks at fewer of a larger sample
_BLOCK = 256  # terms of the first half in one matrix product, which bounds its memory
_FINDS = 2000  # enough that a true term survives the chance correlations of millions


class Scan:
    """Screening by marginal correlation, as in Fan and Lv (2008)."""

    def __init__(self, d: int, n: int, highest: int, budget: float) -> None:
        """A scan of n rows up to the highest degree that takes at most `budget` multiplications."""
        costs = {p: comb(d + p, p) * min(n, _FEWEST_ROWS) for p in range(1, highest + 1)}
        self.degree = max((p for p, cost in costs.items() if cost <= budget), default=1)
        self.n_terms = comb(d + self.degree, d)
        self._n_rows = max(int(budget / self.n_terms), _FEWEST_ROWS)

    def best_products(self, factors: Factors, residuals: np.ndarray) -> np.ndarray:
        """The rows of factors that correlate most with the weighted residuals of training rows."""
        d, residuals = factors.n_features, residuals[: self._n_rows]
        heads, last_inputs = _half(d, self.degree // 2, is_head=True)
        tails, first_inputs = _half(d, self.degree - self.degree // 2, is_head=False)
        head_values = _unit_columns(factors, heads, len(residuals))
        head_values *= residuals * factors.scales[: len(residuals)] / abs(residuals).max()
        tail_values = _unit_columns(factors, tails, len(residuals))
        sizes, pairs, least = np.empty(0, np.float32), np.empty((0, 2), np.int64), np.float32(0)
        for start in range(0, len(heads), _BLOCK):
            skipped = np.searchsorted(first_inputs, last_inputs[start])
            block = head_values[start : start + _BLOCK] @ tail_values[skipped:].T
            found = np.flatnonzero(np.abs(block, out=block) > least)
            found = found[_largest(block.ravel()[found])]
            head, tail = np.divmod(found, block.shape[1])
            sizes = np.concatenate([sizes, block.ravel()[found]])
            pairs = np.concatenate([pairs, np.column_stack([start + head, skipped + tail])])
            kept = _largest(sizes)
            sizes, pairs = sizes[kept], pairs[kept]
            least = sizes.min() if len(sizes) == _FINDS else least
        return np.hstack([heads[pairs[:, 0]], tails[pairs[:, 1]]])


def _largest(values: np.ndarray) -> np.ndarray:
    count = min(len(values), _FINDS)
    return np.argpartition(values, -count)[-count:] if count else np.empty(0, np.int64)


@lru_cache(maxsize=4)
def _half(d: int, degree: int, is_head: bool) -> tuple[np.ndarray, np.ndarray]:
    """The terms up to a degree, sorted by the input that meets the other half, and that input."""
    terms = terms_of(Basis(d, degree, include_bias=True))
    inputs = np.where(terms > 0, terms % d, 0 if is_head else d)
    ends = inputs.max(axis=1) if is_head else inputs.min(axis=1)
    order = np.argsort(ends, kind="stable")
    return terms[order], ends[order]


def _unit_columns(factors: Factors, terms: np.ndarray, n: int) -> np.ndarray:
    """The unweighted values on the first n rows, each with a norm of 1, in float32."""
    unweighted, out = factors._replace(scales=np.ones(n)), np.empty((len(terms), n), np.float32)
    for start in range(0, len(terms), _BLOCK):
        block = unweighted.columns(terms[start : start + _BLOCK])
        sizes = np.sqrt(np.einsum("ij,ij->i", block, block))
        np.divide(block, np.where(sizes > 0, sizes, 1)[:, None], out=out[start : start + _BLOCK])
    return out
