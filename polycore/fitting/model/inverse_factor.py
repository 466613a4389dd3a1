"""The inverse of R, where the weighted design is Q R. It gives standard errors and leverages."""

from typing import NamedTuple

import numpy as np

from polycore.basis import Basis
from polycore.fitting.model.decimals import Wide
from polycore.fitting.model.extended import ExtendedPolynomial
from polycore.kernels.cpu import precise
from polycore.kernels.cpu.threads import thread_limit

_BLOCK_COLUMNS = 48  # the fewest that BLAS multiplies at full speed


class InverseFactor(NamedTuple):
    """W, (P, rank), with Q = design @ W. So W @ W.T inverts the normal equations.

    Each column is a polynomial. They come by degree, and none holds a term above its own.
    """

    high: np.ndarray
    low: np.ndarray | None  # the low parts of a double-double W, if any column has them
    cancels: np.ndarray  # (rank,): float64 would lose too many digits of this column's values
    wide: Wide | None = None  # the transpose in more digits still

    @classmethod
    def of(cls, matrix: np.ndarray) -> "InverseFactor":
        return cls(matrix, None, np.zeros(matrix.shape[1], bool))

    def at(self, basis: Basis, x: np.ndarray) -> np.ndarray:
        """(n, d) float64 -> (rank, n): the columns' values, for a fit in this basis."""
        terms = np.empty((len(x), basis.n_terms), order="F")
        with thread_limit(1):  # BLAS's threads have the cores
            basis.expand(x, out=terms)
        return self.values(terms, basis, x)

    def values(self, terms: np.ndarray, basis: Basis, x: np.ndarray) -> np.ndarray:
        """As `at`, given the basis's terms at x."""
        n_terms, rank = self.high.shape
        out, step = np.empty((rank, len(x))), max(_BLOCK_COLUMNS, rank // 8)
        for start in range(0, rank, step):
            if not self.cancels[start : start + step].all():
                block = self.high[:, start : start + step]
                end = n_terms - block[::-1].any(axis=1).argmax()  # the rest is 0
                np.matmul(block[:end].T, terms.T[:end], out=out[start : start + step])
        if self.cancels.any():
            high = self.high.T[self.cancels]
            low = np.zeros_like(high) if self.low is None else self.low.T[self.cancels]
            columns = ExtendedPolynomial(basis, np.concatenate([high, low]), self.wide)
            with thread_limit(1):
                out[self.cancels] = columns.precise_values(x).T
        return out

    def times(self, rows: precise.Pair, is_transposed: bool = False) -> precise.Pair:
        """rows @ W, or rows @ W.T, in double-double if any column needs that."""
        matrix = self.high.T if is_transposed else self.high
        if self.low is None:
            return rows[0] @ matrix, rows[1] @ matrix
        high, low = precise.matmul(rows[0], matrix)
        return high, low + rows[1] @ matrix + rows[0] @ (self.low.T if is_transposed else self.low)

    def stored(self) -> tuple:
        """Plain arrays, without the zeros that fill half of the matrix."""
        held = self.high != 0
        high, low = (None if part is None else part[held] for part in (self.high, self.low))
        wide = self.wide and self.wide.stored()
        return self.high.shape, np.packbits(held), high, low, wide, self.cancels

    @classmethod
    def restored(cls, stored: tuple) -> "InverseFactor":
        shape, bits, high, low, wide, cancels = stored
        held = np.unpackbits(bits, count=shape[0] * shape[1]).view(bool).reshape(shape)

        def unpacked(values: np.ndarray) -> np.ndarray:
            matrix = np.zeros(shape)
            matrix[held] = values
            return matrix

        low = None if low is None else unpacked(low)
        return cls(unpacked(high), low, cancels, wide and Wide.restored(*wide))
