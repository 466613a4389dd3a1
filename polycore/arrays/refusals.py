"""Refusals of data. Each names the column, the first bad row, its value and the way out."""

import re
import reprlib
from typing import NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

_DATE = re.compile(r"(?i)\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([t ].*)?|(\d+ )?[a-z]{3,9}\.? (\d+, )?\d{4}")
_NAME_THE_DELIMITER = "If a whole line became one column, name the delimiter (sep=...)"
# What text looks like, and what to do about it. The first match counts.
_ADVICE_ON_TEXT = (
    (r"[\s\-–—?.]*|n/?a|n\.a\.|null|none|missing|#.*", "Mark gaps when reading (na_values=...)"),
    (
        r"[-+]?[\d.]*\d,\d+(e[-+]?\d+)?|[-+]?\d{1,3}([,.'’\s]\d{3})+([.,]\d+)?",
        "Name the separators when reading (decimal=',' or thousands=...)",
    ),
    (_DATE.pattern, "If these are dates, parse them (parse_dates=..., with their date_format)"),
    (r".*[;\t|].*", _NAME_THE_DELIMITER),
    (r"\W{0,4}\d[\d.,\s]*\D{0,8}", "Write plain numbers, with no unit, symbol or brackets"),
)
_ADVICE_ON_LABELS = (
    "Correct the cell, skip its row if that is a title, a header or a total, "
    "or encode a column of categories (OneHotEncoder)"
)


class BadData(Exception):
    """A refusal of one cell. Dask's tasks pass it on as a result."""

    # True for text that spells a number or a date. Another cell, maybe in another block, made the
    # column text, and is the one to report.
    is_minor = False


class BadValue(BadData, ValueError):
    pass


class BadType(BadData, TypeError, ValueError):
    """A `TypeError` by polycore's rules, where scikit-learn's users catch `ValueError`."""


class Origin(NamedTuple):
    """Where values came from."""

    name: str  # of the argument
    source: object = None  # what was passed
    first_row: int = 0  # of a block, in the whole
    block: str = ""  # names a block whose first row is not known

    def column(self, column: int) -> str:
        """Names a column, as in "X's column 'b'"."""
        if nw.dependencies.is_pandas_dataframe(self.source):
            label = self.source.columns[column]
        elif nw.dependencies.is_into_dataframe(self.source):
            label = nw.from_native(self.source).columns[column]
        elif nw.dependencies.get_pyarrow() and hasattr(self.source, "column_names"):
            label = self.source.column_names[column]  # a RecordBatch, which narwhals lacks
        else:
            label = getattr(self.source, "name", None)
            if not (label and isinstance(label, str)):
                if getattr(self.source, "ndim", None) == 1 and not column:
                    return self.name
                label = column
        return f"{self.name}'s column {shown(label)}"

    def cell(self, row: int, column: int, value: object) -> str:
        """Describes a cell, as in "X's column 'b' has nan in row 3"."""
        place = f"row {self.first_row + row}{self.block} (counted from 0"
        is_pandas = nw.dependencies.is_pandas_dataframe, nw.dependencies.is_pandas_series
        if any(test(self.source) for test in is_pandas):
            label = shown(self.source.index[row])  # type: ignore[attr-defined]
            place += f"; its index is {label}" * (label != str(self.first_row + row))
        return f"{self.column(column)} has {shown(value)} in {place})"


def shown(value: object) -> str:
    if isinstance(value, np.generic):
        if value.dtype.kind not in "US":
            return str(value)
        value = value.item()
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 60
    return brief.repr(value)


def spells_a_number(cell: object) -> bool:
    try:
        return isinstance(cell, str | bytes) and float(cell) is not None
    except ValueError:
        return False


def spells_a_date(cell: object) -> bool:
    return isinstance(cell, str) and _DATE.fullmatch(cell) is not None


def not_a_number(origin: Origin, row: int, column: int, cell: object) -> BadData:
    """Makes the refusal of a cell that is neither a real number, a time nor a gap."""
    cause = ""
    if isinstance(cell, str) and re.search(r";|\\t", origin.column(column)):
        advice = _NAME_THE_DELIMITER
    elif spells_a_number(cell):
        advice = "It is text: convert the column to numbers"
    elif isinstance(cell, str | bytes):
        text = (cell if isinstance(cell, str) else cell.decode("latin-1")).strip().lower()[:200]
        matches = (advice for form, advice in _ADVICE_ON_TEXT if re.fullmatch(form, text))
        advice = next(matches, _ADVICE_ON_LABELS)
    elif isinstance(cell, complex | np.complexfloating):
        cause, advice = "Complex data not supported: ", "Pass the real and imaginary parts apart"
    elif isinstance(cell, np.timedelta64):
        advice = "Give the duration a unit of fixed length, such as days"
    elif type(cell).__name__ == "Period":
        advice = "Turn the periods into dates, with .dt.to_timestamp()"
    else:
        # scikit-learn's checks look for float's own words.
        advice = (
            f"A float() argument must be a string or a real number, not {type(cell).__name__}: "
            "convert the column to numbers, dates or durations, or drop it"
        )
    message = f"{cause}{origin.cell(row, column, cell)}, expected real numbers. {advice}"
    refusal = BadType(message)
    refusal.is_minor = spells_a_number(cell) or spells_a_date(cell)
    return refusal


def not_finite(origin: Origin, row: int, column: int, value: float) -> BadData:
    advice = "Drop such rows, or give them finite values"
    if np.isnan(value):
        advice = "Fill the gaps (SimpleImputer), drop their rows, or drop the column if it is empty"
    message = (
        f"{origin.name} contains NaN or infinity: {origin.cell(row, column, value)}, "
        f"expected finite values. {advice}"
    )
    return BadValue(message)
