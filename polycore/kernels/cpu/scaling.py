"""Statistics and domains as the tables that the CPU kernels read.

Anyone may write to either between calls, so a table is found by the values that it was made from.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from polycore.kernels.interface import Intervals, Statistics
from polycore.statistics.precision import GAIN, exceeds_float32, forbids_gain, needs_gain
from polycore.terms.plan import Plan

# Making a table takes as long as several small calls. So many serve the layers that share a plan.
_KEPT_TABLES = 16


def scaling_of(plan: Plan, statistics: Statistics, is_double: bool) -> np.ndarray | None:
    """Returns the rows `mean` and `scale` of `term = (raw - mean) * scale * gain`.

    A last column holds the gain, which is 1 unless a deviation is too small to have a reciprocal.
    The table is float64 if `is_double`, or if float32 is not enough. It is None if the statistics
    change nothing.
    """
    means, stds, memo = statistics
    key = _scaling, is_double
    if memo is None:
        return _by_value(plan, key, (means.tobytes(), stds.tobytes()))
    if key not in memo:
        memo[key] = _scaling(plan, is_double, means.data, stds.data)
    return memo[key]


def mapping_of(plan: Plan, domain: Intervals, dtype: np.dtype) -> np.ndarray:
    """Returns `Plan.mapping` for a domain."""
    return _by_value(plan, (_mapping, dtype), (domain.ends.tobytes(),))


def _by_value(plan: Plan, key: tuple[Callable[..., Any], object], values: tuple[bytes, ...]) -> Any:
    """Calls `make(plan, option, *values)` unless a recent call had the same values."""
    if (recent := plan.memo.get(key)) is None:
        recent = plan.memo[key] = deque(maxlen=_KEPT_TABLES)
    for known, table in tuple(recent):  # a copy, since another thread may add one
        if known == values:
            return table
    make, option = key
    recent.appendleft((values, table := make(plan, option, *values)))
    return table


def _mapping(plan: Plan, dtype: np.dtype, ends: bytes) -> np.ndarray:
    with np.errstate(all="ignore"):  # as quiet as the kernels are
        return plan.mapping(dtype, np.frombuffer(ends).reshape(2, -1))


def _scaling(plan: Plan, is_double: bool, *values: bytes | memoryview) -> np.ndarray | None:
    means, stds = map(np.frombuffer, values)
    if not means.any() and (stds == 1).all():
        return None
    with np.errstate(all="ignore"):
        is_double = is_double or exceeds_float32(means, stds).any()
        gain = GAIN if needs_gain(stds.min()) and not forbids_gain(stds.max()) else 1.0
        table = np.full((2, len(means) + 1), gain, np.float64 if is_double else np.float32)
        table[0, :-1], table[1, :-1] = means, 1 / (stds * gain)
    return table
