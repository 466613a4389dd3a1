"""The terms, as products of the factors."""

from functools import reduce
from operator import mul

import numpy as np

from polycore.kernels.interface import Array
from polycore.lowered.planes import PlaneColumns
from polycore.lowered.primitives import Primitives
from polycore.terms.plan import Plan


def factor_slots(plan: Plan) -> tuple[np.ndarray, ...]:
    """The slot of every term's first factor, of its second, and so on; that of 1 past its last."""
    columns, rows = plan.term_factors()
    order = np.argsort(columns, kind="stable")
    columns, rows = columns[order], rows[order]
    places = np.arange(len(columns)) - np.searchsorted(columns, columns)
    slots = np.zeros((places.max(initial=0) + 1, plan.n_terms), np.int64)
    slots[places, columns] = 1 + rows
    return tuple(slots)


def multiply_out(columns: Primitives | PlaneColumns, plan: Plan, levels: list[Array]) -> Array:
    slots = columns.with_ones(levels)
    return reduce(mul, (columns.take(slots, index) for index in plan.derived(factor_slots)))
