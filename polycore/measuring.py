"""The moments of a batch's raw terms, which are computed in float64 and never held."""

import numpy as np

from polycore import operations
from polycore.arrays.checks import check_points
from polycore.arrays.spaces import Space
from polycore.kernels.interface import Array, Intervals, Statistics, Terms
from polycore.statistics.moments import Moments, merge, pool
from polycore.terms.plan import Plan

# Terms whose binary exponent passes this have squares outside float64's range.
_LARGEST_SAFE_EXPONENT = 400
_BLOCKS_IN_A_PART = 2**8  # a tenth of a second, after which Python can see an interrupt
_FEWEST_ROWS_IN_A_PART = 2**7  # merging a part costs about as much as so many rows


def measure(space: Space, plan: Plan, x: Array, domain: Intervals | None = None) -> Moments:
    """x is (..., d). NaN or infinity raises `ValueError`."""
    check_points(x.shape, plan.n_features)
    x, total = operations.rows(x), Moments.empty(plan.n_terms)
    if plan.n_terms == 0:
        return total._replace(n_rows=len(x))
    row_work = max(plan.n_terms + plan.n_slots, plan.n_features)
    step = max(_BLOCKS_IN_A_PART * space.kernels.block_size // row_work, _FEWEST_ROWS_IN_A_PART)
    for start in range(0, len(x), step):
        total = merge(
            total, _measure_part(space, Terms(plan, x[start : start + step], domain=domain))
        )
    return total


def _measure_part(space: Space, terms: Terms) -> Moments:
    plan, x = terms.plan, terms.x
    counts, means, squares, sizes = operations.measure_groups(space, terms)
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
        in_units = terms._replace(statistics=Statistics(0 * units, units, {}))
        counts, means, squares, _ = operations.measure_groups(space, in_units)
    used = counts[:, 0] > 0
    pooled = pool(counts[used], means[used], np.sqrt(squares[used] / counts[used]))
    pooled.means[plan.constant_columns] = 0  # so that the bias column stays 1
    return Moments(len(x), pooled.means * units, pooled.spreads * units)
