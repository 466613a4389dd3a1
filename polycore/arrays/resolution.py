"""Columns whose values float64 cannot tell apart: huge integers, or times, that lie close."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from polycore.arrays import tables, times
from polycore.arrays.refusals import BadValue
from polycore.arrays.tables import Table

_LARGEST_EXACT = 2**53
_COARSEST = 1e-6  # the most that rounding may move a value, over its column's range


class Span(NamedTuple):
    """The exact range of those values in a column that float64 may round."""

    low: Fraction
    high: Fraction
    first: str  # describes the first of them


Spans = dict[int, Span]


def spans_of(table: Table) -> Spans:
    """For a table of one or two axes, dense or CSR."""
    values, source = table.values, table.origin.source
    if not isinstance(values, np.ndarray):
        entries = values.tocoo()
        huge = np.unique(entries.col[_may_round(entries.data)]).tolist()
        return _spans(table, huge, (values[:, [column]].toarray()[:, 0] for column in huge))
    wanted = {column for column, kind in table.kinds.items() if kind != tables.UNKNOWN}
    was_float = isinstance(source, np.ndarray) and source.dtype.kind == "f"
    if values.size and values.itemsize == 8 and not was_float and not _all_small(values):
        columns = values.reshape(len(values), -1).T
        wanted |= {at for at, column in enumerate(columns) if not _all_small(column)}
    return _spans(table, wanted, tables.raw_columns(table.origin, list(wanted))) if wanted else {}


def _spans(table: Table, columns: Iterable[int], stored: Iterable[np.ndarray]) -> Spans:
    spans = {}
    for column, cells in zip(columns, stored, strict=True):
        if len(rows := np.flatnonzero(_may_round(cells))):
            found = cells[rows]
            exact = map(_exact, found if found.dtype == object else (found.min(), found.max()))
            ends = sorted(exact)
            spans[column] = Span(ends[0], ends[-1], table.origin.cell(rows[0], column, found[0]))
    return spans


def _all_small(values: np.ndarray) -> bool:
    return bool(values.min() > -_LARGEST_EXACT and values.max() < _LARGEST_EXACT)


def _may_round(cells: np.ndarray) -> np.ndarray:
    if cells.dtype.kind in "mM":
        return ~np.isnat(cells)
    if cells.dtype.kind in "iu":
        return (cells >= _LARGEST_EXACT) | (cells <= -_LARGEST_EXACT)
    if cells.dtype != object:
        return np.zeros(len(cells), bool)
    return np.array([_is_rounded_object(cell) for cell in cells], bool)


def _is_rounded_object(cell: object) -> bool:
    if tables.is_gap(cell) or isinstance(cell, float | np.floating):
        return False
    kind, value = tables.exact_value(cell)
    return kind != tables.NUMBER or _LARGEST_EXACT <= abs(float(value)) < math.inf


def _exact(cell: object) -> Fraction:
    value = tables.exact_value(cell)[1]
    return Fraction(value.item() if isinstance(value, np.generic) else value)


def merge(first: Spans, second: Spans) -> Spans:
    both = {
        column: Span(min(span.low, other.low), max(span.high, other.high), span.first)
        for column, span in first.items()
        if (other := second.get(column))
    }
    return first | second | both


def check(spans: Spans) -> None:
    for _, (low, high, first) in sorted(spans.items()):
        rounding = math.ulp(times.rounded(max(-low, high))) / 2
        if 0 < high - low < rounding / _COARSEST:
            raise BadValue(
                f"{first}. The column varies by only {float(high - low):.3g}, and float64 would "
                f"round it by {rounding:.3g}. Subtract a starting value from it first"
            )
