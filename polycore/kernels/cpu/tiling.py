"""How many rows a CPU kernel takes at a time. Each answer is a build of its own."""

from typing import NamedTuple

from polycore.terms.plan import Plan

# Bytes in a value. Short ones keep many slots in the cache; long ones spread a tile's fixed cost.
_SHORT, _USUAL, _LONG = 128, 256, 512
_NARROW_ROW, _WIDE_ROW = 48, 768  # bytes of terms
_FEWEST_ROWS, _SOME_ROWS, _FEWEST_ROWS_WITH_STATE = 16, 64, 1024
_MOST_TILE_BYTES, _MOST_NEAR_BYTES = 2**20, 24 * 2**10
_SMALL_WORK, _SMALL_WORK_ON_FEW_ROWS = 2**18, 2**21  # output values
# A few rows in runs this long vectorize well alone, and share out better among threads.
_FEW_ROWS, _LONG_RUN = 256, 48
# With so many inputs and so few terms for each, a tile's two transposes would be most of the work.
_MANY_INPUTS, _FEW_TERMS_PER_INPUT = 96, 6


class RowCost(NamedTuple):
    """What a kernel needs for a row."""

    passes: int  # the cost of a term, where writing it is 1
    values: int  # in scratch memory, beside the panel
    # "F" if the output is column-major, or "C" if the inputs are row-major. A kernel that sums
    # gives none, since the order of its sums, and so its last bits, would follow the layout.
    order: str = ""
    has_state: bool = False  # each row of a tile leaves running values, which are merged after
    staged: int = 0  # of the values, those that `simd.streaming` needs in the first-level cache
    moves_terms: bool = True  # to or from an array


def tile_rows(plan: Plan, cost: RowCost, itemsize: int, n_rows: int) -> int:
    work, row_bytes = n_rows * plan.n_terms, plan.n_terms * itemsize
    if n_rows < (_FEWEST_ROWS_WITH_STATE if cost.has_state else _FEWEST_ROWS):
        return 1
    size = _LONG if row_bytes < _NARROW_ROW else _USUAL if row_bytes < _WIDE_ROW else _SHORT
    if cost.staged * size > _MOST_NEAR_BYTES:
        size = _SHORT
    elif not cost.moves_terms and cost.values * _LONG <= _MOST_NEAR_BYTES:
        size = _LONG  # which hides the wait for each step of a recurrence
    most_bytes = _MOST_TILE_BYTES
    if work < (_SMALL_WORK if n_rows >= _SOME_ROWS else _SMALL_WORK_ON_FEW_ROWS):
        if _is_flat(plan, cost):
            return 1
        # Lenient, so that raising the degree on small data does not call for another build.
        size, most_bytes = _USUAL, 8 * _MOST_TILE_BYTES
    elif cost.order == "F":  # a row at a time would touch a cache line for every value
        size = _LONG if row_bytes < _WIDE_ROW else _USUAL
        most_bytes = max(8 * _MOST_TILE_BYTES, work // 8)
    elif _is_flat(plan, cost) or (n_rows < _FEW_ROWS and _has_long_runs(plan)):
        return 1
    return size // itemsize if cost.values * size <= most_bytes else 1


def _has_long_runs(plan: Plan) -> bool:
    return plan.n_terms >= _LONG_RUN * len(plan.outputs)


def _is_flat(plan: Plan, cost: RowCost) -> bool:
    fewest = max(_MANY_INPUTS, plan.n_terms / _FEW_TERMS_PER_INPUT)
    has_many_inputs = len(plan.inputs) == plan.n_features >= fewest
    return cost.order == "C" and has_many_inputs and _has_long_runs(plan)
