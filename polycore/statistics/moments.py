"""The running mean and deviation of every term: plain float64 data that merges in any order."""

from typing import NamedTuple

import numpy as np

from polycore.arrays.spaces import Array, Space
from polycore.operations import rows
from polycore.statistics.scaling import Scaling
from polycore.terms.plan import Plan

# A deviation this small beside the mean is the rounding of a constant.
_ROUNDING = 4 * np.finfo(np.float64).eps
# Terms whose binary exponent passes this have squares outside float64's range.
_LARGEST_SAFE_EXPONENT = 400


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

    def scaling(self) -> Scaling:
        return Scaling(self.means, self.stds)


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
    size = np.maximum(abs(offsets), spreads).max(axis=0, initial=np.finfo(np.float64).tiny)
    variance = (shares * ((offsets / size) ** 2 + (spreads / size) ** 2)).sum(axis=0)
    return Moments(counts.sum().item(), means[0] + shift, size * np.sqrt(variance))


def measure(space: Space, plan: Plan, x: Array) -> Moments:
    """The moments of a batch (..., d), whose terms are computed in float64 and never held."""
    x = rows(x)
    if len(x) == 0 or plan.n_terms == 0:
        return Moments.empty(plan.n_terms)._replace(n_rows=len(x))
    counts, means, squares, sizes = space.launch("moments", plan, None, x)
    # NaN or infinity shows in the means of the terms that hold it, if any term does.
    skips_inputs = len(plan.inputs) < plan.n_features
    if skips_inputs or not np.isfinite(means).all():
        if not np.isfinite([float(x.min()), float(x.max())]).all():
            raise ValueError("x holds NaN or infinity, expected finite values to standardize by")
        if not np.isfinite(means).all():
            raise ValueError("x gives terms beyond float64's range; scale x or lower the degree")
    exponents = np.frexp(sizes.max(axis=0))[1]
    units = np.ones(plan.n_terms)
    if (abs(exponents) > _LARGEST_SAFE_EXPONENT).any():
        units = np.ldexp(units, exponents.clip(-1000, 1000))
        counts, means, squares, _ = space.launch("moments", plan, Scaling(0 * units, units), x)
    used = counts[:, 0] > 0
    pooled = pool(counts[used], means[used], np.sqrt(squares[used] / counts[used]))
    pooled.means[plan.constant_columns] = 0  # so that the bias column stays 1
    return Moments(len(x), pooled.means * units, pooled.spreads * units)
