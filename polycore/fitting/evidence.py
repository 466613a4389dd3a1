"""What a least-squares fit keeps of its data, from which its uncertainty follows."""

from typing import Any, NamedTuple

import numpy as np

from polycore.fitting.decimals import Wide

MOST_TERMS = 4096  # beyond which the directions, 4 P² bytes when stored, are not kept


class Directions(NamedTuple):
    """W, (P, rank): combinations of the terms that are orthonormal over the weighted rows.

    They come by degree, and each holds no term above its own. W @ W.T inverts the normal equations.
    """

    high: np.ndarray
    low: np.ndarray | None = None  # given if float64 would lose too much to their cancellation
    wide: Wide | None = None  # of the transpose, given if double-double would

    @property
    def pairs(self) -> np.ndarray:
        """As the double-double coefficients of polynomials: (2 rank, P)."""
        low = np.zeros_like(self.high) if self.low is None else self.low
        return np.concatenate([self.high.T, low.T])


class Evidence(NamedTuple):
    """Weights here are the user's over `weight_unit`, and norms are weighted."""

    n_rows: int
    weight_unit: float
    residual_norm: np.ndarray  # (k,)
    degrees: np.ndarray  # (rank,): of each direction
    components: np.ndarray  # (k, rank): of the targets along each, but for the constant's
    is_settled: np.ndarray  # (P,)
    error: float  # about how far the directions are from orthonormal
    directions: Directions | None

    def stored(self) -> dict[str, Any]:
        """Plain values, without the zeros that fill half of the directions."""
        state = self._asdict()
        if self.directions is not None:
            high, low, wide = self.directions
            held = high != 0
            parts = [None if part is None else part[held] for part in (high, low)]
            state["directions"] = high.shape, np.packbits(held), *parts, wide and tuple(wide)
        return state

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Evidence":
        if state["directions"] is None:
            return cls(**state)
        shape, bits, high, low, wide = state["directions"]
        held = np.unpackbits(bits, count=shape[0] * shape[1]).view(bool).reshape(shape)

        def unpacked(values: np.ndarray) -> np.ndarray:
            matrix = np.zeros(shape)
            matrix[held] = values
            return matrix

        low = None if low is None else unpacked(low)
        return cls(**state | {"directions": Directions(unpacked(high), low, wide and Wide(*wide))})
