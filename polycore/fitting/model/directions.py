"""Combinations of a fit's terms that are orthonormal over its weighted rows."""

from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting.model.decimals import Wide
from polycore.fitting.model.evaluation import Polynomials
from polycore.kernels.cpu.threads import thread_limit

_BLOCK_COLUMNS = 48


class Directions(NamedTuple):
    """W, (P, rank). W @ W.T inverts the normal equations.

    The columns come by degree, and each holds no term above its own.
    """

    high: np.ndarray
    low: np.ndarray | None = None  # given if float64 would lose too much to their cancellation
    wide: Wide | None = None  # of the transpose, given if double-double would

    @property
    def pairs(self) -> np.ndarray:
        """As the double-double coefficients of polynomials: (2 rank, P)."""
        low = np.zeros_like(self.high) if self.low is None else self.low
        return np.concatenate([self.high.T, low.T])

    def values(self, basis: Basis, x_range: np.ndarray, x: np.ndarray) -> np.ndarray:
        """(n, d) float64 -> (rank, n), for a fit in this basis on these ranges."""
        if self.low is not None:
            return Polynomials(basis, self.pairs, x_range, self.wide).values(x, cancels=True).T
        n_terms, rank = self.high.shape
        terms, out = np.empty((n_terms, len(x))), np.empty((rank, len(x)))
        with thread_limit(1):  # BLAS's threads have the cores
            basis.expand(x, out=terms.T)
        step = max(_BLOCK_COLUMNS, rank // 8)
        for start in range(0, rank, step):
            block = self.high[:, start : start + step]
            end = n_terms - (block[::-1] != 0).any(axis=1).argmax()  # the rest is 0
            np.matmul(block[:end].T, terms[:end], out=out[start : start + step])
        return out

    def stored(self) -> tuple:
        """Plain values, without the zeros that fill half of the matrix."""
        held = self.high != 0
        high, low = (None if part is None else part[held] for part in (self.high, self.low))
        return self.high.shape, np.packbits(held), high, low, self.wide and tuple(self.wide)

    @classmethod
    def restored(cls, stored: tuple) -> "Directions":
        shape, bits, high, low, wide = stored
        held = np.unpackbits(bits, count=shape[0] * shape[1]).view(bool).reshape(shape)

        def unpacked(values: np.ndarray) -> np.ndarray:
            matrix = np.zeros(shape)
            matrix[held] = values
            return matrix

        return cls(unpacked(high), None if low is None else unpacked(low), wide and Wide(*wide))
