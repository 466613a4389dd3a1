"""The running mean and deviation of every term: plain float64 data that merges in any order."""

from typing import NamedTuple

import numpy as np

# A deviation this small beside the mean is the rounding of a constant.
_ROUNDING = 4 * np.finfo(np.float64).eps


class Moments(NamedTuple):
    n_rows: int
    means: np.ndarray
    spreads: np.ndarray  # population deviations: 0 for a constant term

    @classmethod
    def empty(cls, n_terms: int) -> "Moments":
        return cls(0, np.zeros(n_terms), np.zeros(n_terms))

    @property
    def stds(self) -> np.ndarray:
        """What standardization divides by: 1 for a constant term."""
        return np.where(self.spreads > _ROUNDING * abs(self.means), self.spreads, 1.0)


def merge(*parts: Moments) -> Moments:
    """The moments of all the parts' rows together."""
    filled = [part for part in parts if part.n_rows]
    if len(filled) < 2:
        return (filled or parts)[0]
    counts, means, spreads = map(np.array, zip(*filled, strict=True))
    return pool(counts[:, None], means, spreads)


def pool(counts: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> Moments:
    """Groups along the first axis, with counts or weights."""
    shares = counts / counts.sum()
    offsets = means - means[0]  # which keeps a constant term exact
    shift = (shares * offsets).sum(axis=0)
    offsets -= shift
    size = np.maximum(abs(offsets), spreads).max(
        axis=0, initial=np.finfo(np.float64).smallest_subnormal
    )
    variance = (shares * ((offsets / size) ** 2 + (spreads / size) ** 2)).sum(axis=0)
    return Moments(counts.sum().item(), means[0] + shift, size * np.sqrt(variance))
