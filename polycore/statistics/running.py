"""Running statistics as layers and files hold them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polycore.statistics.moments import Moments, merge


class Running(NamedTuple):
    """The names and the order are those of state dicts and Keras weights."""

    count: np.ndarray  # type: ignore[assignment]
    means: np.ndarray
    stds: np.ndarray
    spreads: np.ndarray  # as stds, but 0 for a constant term, so that updates can go on

    @classmethod
    def of(cls, moments: Moments) -> "Running":
        return cls(np.array(moments.n_rows, np.int64), moments.means, moments.stds, moments.spreads)

    @classmethod
    def checked(cls, n_terms: int, *stored: ArrayLike) -> "Running":
        """Copies of the four stored arrays, unless they could not standardize so many terms."""
        count, means, stds, spreads = arrays = [np.array(each, np.float64) for each in stored]
        for name, array, is_valid, expected in zip(
            cls._fields,
            arrays,
            (count >= 0, True, stds > 0, spreads >= 0),
            (", at least 0", "", " above 0", ", at least 0"),
            strict=True,
        ):
            shape = () if name == "count" else (n_terms,)
            if array.shape != shape:
                raise ValueError(
                    f"the stored {name} has shape {array.shape}, expected {shape} for a basis of "
                    f"{n_terms} terms"
                )
            if (bad := array[~(np.isfinite(array) & is_valid)]).size:
                raise ValueError(
                    f"the stored {name} holds {bad[0]}, expected finite values{expected}"
                )
        return cls(count.astype(np.int64), means, stds, spreads)

    @property
    def moments(self) -> Moments:
        return Moments(int(self.count), self.means, self.spreads)

    def updated(self, batch: Moments) -> "Running":
        return Running.of(merge(self.moments, batch))
