"""What a least-squares fit keeps of its data, from which its uncertainty follows."""

from typing import Any, NamedTuple

import numpy as np

from polycore.fitting.model.inverse_factor import InverseFactor

MOST_TERMS = 4096  # beyond which the inverse factor, 4 P² bytes when stored, is not kept


class FitStatistics(NamedTuple):
    """The weighted design is Q R. Weights here are the user's over `weight_unit`."""

    n_rows: int  # that have weight
    weight_unit: float
    residual_norm: np.ndarray  # (k,), weighted
    is_exact: np.ndarray  # (k,): the residuals are no more than the targets' rounding
    degrees: np.ndarray  # (rank,): of each column of Q
    components: np.ndarray  # (k, rank): Q.T @ targets, with 0 for a constant term
    constant: np.ndarray | None  # (rank,): a unit vector along Q.T @ 1, if other terms span 1
    is_fitted: np.ndarray  # (P,): the terms of a largest independent set
    null_vector: np.ndarray | None  # (P,): a polynomial that could be added to the fit, if any
    error: float  # about how far Q is from orthonormal
    inverse: InverseFactor | None

    @property
    def freedom(self) -> int:
        """The residual degrees of freedom."""
        return self.n_rows - len(self.degrees)

    def stored(self) -> dict[str, Any]:
        return self._asdict() | {"inverse": self.inverse and self.inverse.stored()}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "FitStatistics":
        inverse = state["inverse"] and InverseFactor.restored(state["inverse"])
        return cls(**state)._replace(inverse=inverse)
