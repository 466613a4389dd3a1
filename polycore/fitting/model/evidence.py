"""What a least-squares fit keeps of its data, from which its uncertainty follows."""

from typing import Any, NamedTuple

import numpy as np

from polycore.fitting.model.directions import Directions

MOST_TERMS = 4096  # beyond which the directions, 4 P² bytes when stored, are not kept


class Evidence(NamedTuple):
    """Weights here are the user's over `weight_unit`, and norms are weighted."""

    n_rows: int  # that have weight
    weight_unit: float
    residual_norm: np.ndarray  # (k,)
    is_exact: np.ndarray  # (k,): the residuals are no more than the targets' rounding
    degrees: np.ndarray  # (rank,): of each direction
    components: np.ndarray  # (k, rank): of the targets along each, but for the constant's
    is_settled: np.ndarray  # (P,): for the coefficients in the user's units
    error: float  # about how far the directions are from orthonormal
    directions: Directions | None

    @property
    def freedom(self) -> int:
        """The residual degrees of freedom."""
        return self.n_rows - len(self.degrees)

    def stored(self) -> dict[str, Any]:
        return self._asdict() | {"directions": self.directions and self.directions.stored()}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Evidence":
        directions = state["directions"] and Directions.restored(state["directions"])
        return cls(**state)._replace(directions=directions)
