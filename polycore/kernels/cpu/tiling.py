"""How many rows a CPU kernel takes at a time. Each answer is a build of its own.

So the answer follows the plan, and never the number of rows: a short batch fills part of a tile.
"""

from typing import NamedTuple

from polycore.terms.plan import Plan

# The bytes in a value. Long values spread a tile's fixed cost, as long as the slots and a few
# planes of them stay in the first-level cache.
_SHORT, _USUAL, _LONG = 128, 256, 512
_FEW_SLOTS, _MANY_SLOTS = 24, 128
# A tile that is far larger than the second-level cache loses to taking one row at a time.
_MOST_TILE_BYTES = 2**22
# With so many inputs and so few terms for each, a tile's two transposes would be most of the work.
_MANY_INPUTS, _FEW_TERMS_PER_INPUT = 96, 6
_LONG_RUN = 48  # terms; a run this long vectorizes well within a single row


class RowCost(NamedTuple):
    """What a kernel needs for a row."""

    passes: int  # the cost of a term, where writing it is 1
    values: int  # in scratch memory, beside the panel


def tile_rows(plan: Plan, values: int, itemsize: int, is_column_major: bool) -> int:
    """`values` is as in `RowCost`, and `is_column_major` describes the output."""
    size = _LONG if plan.n_slots <= _FEW_SLOTS else _USUAL
    if is_column_major:  # one row at a time would touch a cache line for every value
        return size // itemsize if values * size <= 8 * _MOST_TILE_BYTES else 1
    if plan.n_slots > _MANY_SLOTS:
        size = _SHORT
    return 1 if values * size > _MOST_TILE_BYTES or _is_flat(plan) else size // itemsize


def _is_flat(plan: Plan) -> bool:
    fewest = max(_MANY_INPUTS, plan.n_terms / _FEW_TERMS_PER_INPUT)
    has_long_runs = plan.n_terms >= _LONG_RUN * len(plan.outputs)
    return has_long_runs and len(plan.inputs) == plan.n_features >= fewest
