"""Columns whose values float64 cannot tell apart: huge integers, or times, that lie close."""

import math
from typing import NamedTuple

import numpy as np

from polycore.arrays import tables
from polycore.arrays.refusals import BadValue
from polycore.arrays.tables import Table

_LARGEST_EXACT = 2**53  # of the integers in float64
_COARSEST = 1e-6  # the most that rounding may move a value, over its column's range


class RoundedSpan(NamedTuple):
    """Those values of a column that float64 may have rounded."""

    low: float
    high: float
    stored: set[object]  # as they were before rounding; more than one only if they vary
    first: str  # describes the first of them


Spans = dict[int, RoundedSpan]


def spans_of(table: Table) -> Spans:
    """Finds the span of each column that has one, in a dense or sparse table of one or two axes."""
    values, source = table.values, table.origin.source
    if (isinstance(source, np.ndarray) and source.dtype.kind == "f") or 0 in values.shape:
        return {}
    time_columns = {column for column, kind in table.kinds.items() if kind != tables.UNKNOWN}
    if isinstance(values, np.ndarray):
        values = values.reshape(len(values), -1)
        wanted = sorted(time_columns.union(_huge_columns(values)))
        read = (values[:, column] for column in wanted)
        stored = tables.raw_columns(table.origin, wanted) if wanted else iter(())
    else:
        entries = values.tocoo()
        wanted = np.unique(entries.col[_is_huge(entries.data)]).tolist()
        read, stored = ((values[:, [at]].toarray()[:, 0] for at in wanted) for _ in range(2))
    spans = {}
    for column, numbers, cells in zip(wanted, read, stored, strict=True):
        rows = np.flatnonzero(~np.isnan(numbers) if column in time_columns else _is_huge(numbers))
        if cells.dtype == object:
            rows = rows[[not isinstance(cell, float | np.floating) for cell in cells[rows]]]
        if len(rows) and cells.dtype.kind != "f":
            found, first = numbers[rows], table.origin.cell(rows[0], column, cells[rows[0]])
            others = cells[rows][cells[rows] != cells[rows[0]]]
            examples = {cells[rows[0]], *others[:1]}
            spans[column] = RoundedSpan(float(found.min()), float(found.max()), examples, first)
    return spans


def _huge_columns(values: np.ndarray) -> list[int]:
    if values.itemsize < 8 or (values.min() > -_LARGEST_EXACT and values.max() < _LARGEST_EXACT):
        return []
    return [at for at, column in enumerate(values.T) if _is_huge(column).any()]


def _is_huge(values: np.ndarray) -> np.ndarray:
    return ((values >= _LARGEST_EXACT) | (values <= -_LARGEST_EXACT)) & np.isfinite(values)


def merge(first: Spans, second: Spans) -> Spans:
    """The spans of two blocks of rows together."""
    both = {
        column: RoundedSpan(min(a.low, b.low), max(a.high, b.high), a.stored | b.stored, a.first)
        for column, a in first.items()
        if (b := second.get(column))
    }
    return first | second | both


def check(spans: Spans) -> None:
    """Refuses the first column that varies, but too little for float64."""
    for _, (low, high, stored, first) in sorted(spans.items()):
        rounding = math.ulp(max(-low, high)) / 2
        if len(stored) > 1 and high - low < rounding / _COARSEST:
            raise BadValue(
                f"{first}. The column varies too little for float64, which would round it by "
                f"{rounding:.3g}. Subtract a starting value from it first"
            )
