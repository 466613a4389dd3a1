"""Statistics as the table that the CPU kernels read, in the arithmetic that their values need.

The table's rows are the means and the scales, with `term = (raw - mean) * scale * gain`. Its last
column holds the gain, which is 1 unless a deviation is too small to have a reciprocal.
"""

from functools import cache

import numpy as np
from numba import types
from numba.extending import register_jitable

from polycore.kernels.cpu.compiled import Kernel
from polycore.kernels.interface import Statistics
from polycore.statistics.precision import GAIN, exceeds_float32, forbids_gain, needs_gain

for _rule in (exceeds_float32, needs_gain, forbids_gain):
    register_jitable(_rule)
_UNCHANGED, _NARROW, _WIDE = range(3)


def table_of(statistics: Statistics, is_double: bool) -> np.ndarray | None:
    """None if they change nothing. It is float64 if `is_double`, or if float32 is not enough."""
    means, stds, memo = statistics
    key = "CPU table, float64" if is_double else "CPU table"
    if memo is not None and key in memo:
        return memo[key]
    shape = 2, len(means) + 1
    wide, narrow = np.empty(shape), np.empty((2, 0) if is_double else shape, np.float32)
    _compiled()((means, stds, wide, narrow), 1, 0)
    table = (None, narrow, wide)[int(wide.item(-1))]
    if memo is not None:
        memo[key] = table
    return table


@register_jitable(error_model="numpy")
def _fill(means: np.ndarray, stds: np.ndarray, gain: float, table: np.ndarray) -> None:
    for i in range(len(means)):
        table[0, i], table[1, i] = means[i], 1 / (stds[i] * gain)
    table[0, len(means)] = gain


def _tabulate(operands: tuple[np.ndarray, ...], worker: int, workers: int) -> None:
    """Fills one of the tables, and says which in the last entry of the wide one."""
    means, stds, wide, narrow = operands
    changes, is_wide, is_tiny, is_huge = False, narrow.size == 0, False, False
    for i in range(len(means)):
        changes |= (means[i] != 0) | (stds[i] != 1)
        is_wide |= exceeds_float32(means[i], stds[i])
        is_tiny |= needs_gain(stds[i])
        is_huge |= forbids_gain(stds[i])
    if changes and is_wide:
        _fill(means, stds, GAIN if is_tiny and not is_huge else 1.0, wide)
    elif changes:
        _fill(means, stds, 1.0, narrow)
    wide[1, len(means)] = (_WIDE if is_wide else _NARROW) if changes else _UNCHANGED


@cache
def _compiled() -> Kernel:
    vector = types.Array(types.float64, 1, "C", readonly=True)
    operands = vector, vector, types.float64[:, ::1], types.float32[:, ::1]
    return Kernel(_tabulate, "tabulate", operands, _nrt=False)
