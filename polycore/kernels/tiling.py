"""How many rows a CPU kernel takes at a time. Each answer is a build of its own."""

from typing import NamedTuple

from polycore.kernels.threads import PARALLEL_WORK
from polycore.plan import Plan

# Bytes in a value. Short ones keep many slots in the cache; long ones spread a tile's fixed cost.
_SHORT, _USUAL, _LONG = 128, 256, 512
_NARROW_ROW, _WIDE_ROW = 48, 768  # bytes of terms
_FEWEST_ROWS, _FEWEST_ROWS_WITH_STATE = 16, 1024
_MOST_TILE_BYTES = 2**20
# A few rows in runs this long vectorize well alone, and share out better among threads.
_FEW_ROWS, _LONG_RUN = 256, 48


class Demand(NamedTuple):
    """What a kernel needs for a row."""

    passes: int  # the cost of a term, where writing it is 1
    values: int  # in scratch memory, beside the panel
    by_column: bool = False  # its output is column-major
    has_state: bool = False  # each row of a tile leaves running values, which are merged after


def tile_rows(plan: Plan, demand: Demand, itemsize: int, n_rows: int) -> int:
    work, row_bytes = n_rows * plan.n_terms, plan.n_terms * itemsize
    if n_rows < (_FEWEST_ROWS_WITH_STATE if demand.has_state else _FEWEST_ROWS):
        return 1
    size = _LONG if row_bytes < _NARROW_ROW else _USUAL if row_bytes < _WIDE_ROW else _SHORT
    most_bytes = _MOST_TILE_BYTES
    if work < PARALLEL_WORK:
        # Lenient, so that raising the degree on small data does not call for another build.
        size, most_bytes = _USUAL, 8 * _MOST_TILE_BYTES
    elif demand.by_column:  # a row at a time would touch a cache line for every value
        size, most_bytes = max(size, _USUAL), max(8 * _MOST_TILE_BYTES, work // 8)
    elif n_rows < _FEW_ROWS and plan.n_terms >= _LONG_RUN * len(plan.outputs):
        return 1
    return size // itemsize if demand.values * size <= most_bytes else 1
