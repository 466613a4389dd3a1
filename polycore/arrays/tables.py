"""Reading what users bring as real numbers: arrays, lists, and pandas, polars and Arrow tables.

Gaps become NaN, times become days, and text is refused.
"""

import decimal
import numbers
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from polycore.arrays import refusals, times
from polycore.arrays.refusals import BadType, BadValue, Origin

NUMBER = "number"
UNKNOWN = "unknown"  # the kind of a column that has only gaps, and no type

_NUMPY_DTYPES = {"Boolean": np.dtype(bool)} | {
    f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}")
    for kind in ("Int", "UInt", "Float")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("Float", 8)
}
# polars promotes any mix of these as NumPy does.
_PLAIN_IN_POLARS = frozenset(_NUMPY_DTYPES) - {"UInt64", "Float16"}


class Table(NamedTuple):
    # A real array, or a SciPy matrix. A numeric dtype is kept, so that a memory map is not copied.
    values: Any
    kinds: dict[int, str]  # of the columns that are not numbers
    origin: Origin


def read(origin: Origin, is_row: bool = False) -> Table:
    """The values of `origin.source`, in its shape. 1-D input is one column, unless `is_row`."""
    source = origin.source
    if isinstance(source, list | tuple):
        return _read_array(_list_as_array(origin), origin, is_row)
    if isinstance(source, np.ndarray):
        return _read_array(source, origin, is_row)
    if (values := plain_values(source)) is not None:
        return Table(values, {}, origin)
    origin = origin._replace(source=as_eager(origin.name, source))
    wrapped = _wrap(origin.source)
    if isinstance(wrapped, nw.DataFrame):
        return _read_frame(wrapped, origin)
    if isinstance(wrapped, nw.Series):
        return _read_array(_series_as_array(wrapped), origin, is_row, _declared_dtype(wrapped))
    return _read_array(np.asanyarray(source), origin, is_row)


def plain_values(frame: Any, few_rows: int = 16) -> np.ndarray | None:
    """A frame of numbers alone, converted by its own library; None for anything else.

    Wrapping a frame in narwhals takes many times longer than expanding a row of it. Even reading
    pandas' dtypes does, so a frame of `few_rows` is converted on trial.
    """
    library = _library_of_frame(frame.__class__)
    if library == "polars":
        names = {type(dtype).__name__ for dtype in frame.dtypes}
        if not names <= _PLAIN_IN_POLARS:
            return None
        values = frame.to_numpy()
        # polars gives float32 for short integers with gaps.
        return None if values.dtype.char == "f" and "Float32" not in names else values
    if library != "pandas":
        return None
    if len(frame.index) <= few_rows:
        # Only floats can be trusted: beside integers, pandas casts a missing category to one.
        with np.errstate(invalid="ignore"), suppress(NotImplementedError):
            if (values := frame.to_numpy()).dtype.kind == "f":
                return values
    declared = set(frame.dtypes.to_numpy())
    dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in declared]  # of nullable types
    if not dtypes or not all(isinstance(each, np.dtype) and each.kind in "fiub" for each in dtypes):
        return None
    dtype = np.result_type(*dtypes)
    if all(isinstance(each, np.dtype) for each in declared):
        return frame.to_numpy(dtype)
    return frame.to_numpy(dtype if dtype.kind == "f" else np.float64, na_value=np.nan)


@cache
def _library_of_frame(kind: type) -> str:
    return kind.__module__.partition(".")[0] if kind.__name__ == "DataFrame" else ""


def as_eager(name: str, source: Any) -> object:
    """`source`, or an equal table that narwhals can read."""
    pyarrow = nw.dependencies.get_pyarrow()
    if pyarrow and isinstance(source, pyarrow.RecordBatch):
        return pyarrow.table(source)
    if nw.dependencies.is_polars_lazyframe(source):
        raise BadType(f"{name} is a LazyFrame, expected its values; pass {name}.collect()")
    return source.compute() if is_on_dask(source) else source


def is_on_dask(source: object) -> bool:
    return type(source).__module__.startswith("dask.")


def _wrap(source: Any) -> object:
    if nw.dependencies.is_pandas_dataframe(source):  # whose names may repeat
        source = source.set_axis(range(source.shape[1]), axis=1)
    return nw.from_native(source, pass_through=True, eager_only=True, allow_series=True)


def raw_columns(origin: Origin, wanted: list[int]) -> Iterator[np.ndarray]:
    """Returns some columns as they are stored, before any rounding."""
    wrapped = _wrap(origin.source)
    if isinstance(wrapped, nw.DataFrame):
        return (_series_as_array(wrapped[:, column]) for column in wanted)
    if isinstance(wrapped, nw.Series):
        array = _series_as_array(wrapped)
    elif isinstance(origin.source, list | tuple):
        array = np.array(_nested_cells(origin.source), object)
    else:
        array = np.asarray(origin.source)
    return (array.reshape(len(array), -1)[:, column] for column in wanted)


def _series_as_array(series: nw.Series[Any]) -> np.ndarray:
    dtype = series.dtype
    if dtype == nw.Date:
        return series.cast(nw.Datetime("ms")).to_numpy()
    # Arrow's to_numpy fills the gaps of a dictionary with its first value, under pandas too.
    if dtype == nw.Categorical and _is_held_by_arrow(series):
        return np.fromiter(series.to_arrow().to_pylist(), object, len(series))
    if dtype.is_nested() or dtype in (nw.Int128, nw.UInt128):
        return np.fromiter(series.to_list(), object, len(series))
    return series.to_numpy()


def _is_held_by_arrow(series: nw.Series[Any]) -> bool:
    native = getattr(series.to_native(), "dtype", None)
    return series.implementation.is_pyarrow() or hasattr(native, "pyarrow_dtype")


def _declared_dtype(series: nw.Series[Any]) -> np.dtype | None:
    return _NUMPY_DTYPES.get(type(series.dtype).__name__)


def _read_frame(frame: nw.DataFrame[Any], origin: Origin) -> Table:
    """Reads each column. The dtype follows the declared types, whatever a library does to gaps."""
    columns, dtypes, kinds = [], [], {}
    for column, name in enumerate(frame.columns):
        series = frame.get_column(name)
        declared = _declared_dtype(series)
        if not len(series) and series.dtype == nw.String:
            raise BadType(
                f"{origin.column(column)} holds text, expected real numbers. "
                "Convert it to numbers or dates, encode it, or drop it"
            )
        values, kind = _read_column(_series_as_array(series), origin, column)
        columns.append(values)
        dtypes.append(values.dtype if declared is None else declared)
        if kind != NUMBER and declared is None:
            kinds[column] = kind
    dtype = np.result_type(*set(dtypes)) if dtypes else np.dtype(np.float64)
    if dtype.kind != "f" and any(values.dtype.kind == "f" for values in columns):
        dtype = np.dtype(np.float64)
    table = np.empty(frame.shape, dtype, "F")
    for column, values in enumerate(columns):
        table[:, column] = values
    return Table(table, kinds, origin)


def _list_as_array(origin: Origin) -> np.ndarray:
    try:
        # np.ma also finds the masks of the rows.
        array: np.ndarray = np.ma.asarray(origin.source)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{origin.name} is not a rectangular array: {error}") from error
    if array.dtype.kind in "fiubc" or np.ma.is_masked(array):
        return array
    # Beside text NumPy makes text of numbers, and beside a duration it makes ticks of them.
    return np.array(_nested_cells(origin.source), object)


def _nested_cells(value: Any) -> object:
    is_nested = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return [_nested_cells(part) for part in value] if is_nested else value


def _read_array(
    array: np.ndarray, origin: Origin, is_row: bool, declared: np.dtype | None = None
) -> Table:
    if not np.ma.is_masked(array) and _is_real(array.dtype):
        if declared is not None and declared.kind != "f" and array.dtype.kind == "f":
            array = array.astype(np.float64, copy=False)  # integers with gaps
        return Table(np.asarray(array), {}, origin)
    width = array.shape[-1] if array.ndim > 1 or (is_row and array.ndim) else 1
    cells = array.reshape(array.size // max(width, 1), width)
    if is_row and array.ndim == 1:
        origin = Origin(origin.name)
    if np.ma.is_masked(cells):
        row, column = np.argwhere(np.ma.getmaskarray(cells))[0].tolist()
        message = f"{origin.cell(row, column, 'masked')}, expected no masked entries"
        raise BadValue(f"{message}. Fill them, or drop their rows")
    values, kinds = np.empty(cells.shape), {}
    for column in range(width):
        values[:, column], kind = _read_column(np.asarray(cells[:, column]), origin, column)
        if kind != NUMBER:
            kinds[column] = kind
    return Table(values.reshape(array.shape), kinds, origin)


def _is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "fiub" or dtype.name == "bfloat16"


def _read_column(cells: np.ndarray, origin: Origin, column: int) -> tuple[np.ndarray, str]:
    if _is_real(cells.dtype):
        return cells, NUMBER
    if cells.dtype.kind in "mM" and times.has_length_in_days(cells.dtype):
        return times.days(cells), times.kind_of(cells.dtype)
    if not len(cells) and cells.dtype != object:
        cause = "Complex data not supported: " * (cells.dtype.kind == "c")
        raise BadType(
            f"{cause}{origin.column(column)} has dtype {cells.dtype}, expected real numbers"
        )
    types = set(map(type, cells))
    if types and all(map(_is_number_type, types)):
        return cells.astype(np.float64), NUMBER
    return _read_objects(cells, origin, column)


def _is_number_type(kind: type) -> bool:
    is_number = issubclass(kind, numbers.Real | decimal.Decimal | np.bool_)
    return is_number and kind is not np.timedelta64  # which NumPy counts as an integer


def _read_objects(cells: np.ndarray, origin: Origin, column: int) -> tuple[np.ndarray, str]:
    """Reads a column cell by cell. `spelled` is the first row whose text is a number or a date."""
    values, kind, spelled = np.full(len(cells), np.nan), UNKNOWN, None
    for row, cell in enumerate(cells):
        if _is_gap(cell):
            continue
        # One odd cell makes text of a CSV's whole column, so that is the one to name.
        if refusals.spells_a_number(cell) or (
            refusals.spells_a_date(cell)
            and refusals.spells_a_date(cells[row if spelled is None else spelled])
        ):
            spelled = row if spelled is None else spelled
            continue
        cell_kind, value = _read_cell(cell)
        if cell_kind == UNKNOWN:
            raise refusals.not_a_number(origin, row, column, cell)
        if kind not in (UNKNOWN, cell_kind):
            message = f"{origin.cell(row, column, cell)}, expected a {kind} like the rows before"
            raise BadType(f"{message}. Give the column one type")
        kind, values[row] = cell_kind, value
    if spelled is not None:
        raise refusals.not_a_number(origin, spelled, column, cells[spelled])
    return values, kind


def _is_gap(cell: Any) -> bool:
    pandas = nw.dependencies.get_pandas()
    if cell is None or (pandas and cell is pandas.NA):
        return True
    return isinstance(cell, (float, np.floating, *times.TIME_TYPES)) and bool(cell != cell)


def _read_cell(cell: Any) -> tuple[str, Any]:
    """Returns a cell's kind, and the number or the days that it holds."""
    if isinstance(cell, times.TIME_TYPES):
        if not times.has_length_in_days((time := times.as_numpy(cell)).dtype):
            return UNKNOWN, None
        return times.kind_of(time.dtype), times.days(time)
    if _is_number_type(type(cell)):
        return NUMBER, cell
    # Such as a tensor or a quantity with no axes.
    if hasattr(cell, "__float__") and not isinstance(cell, np.generic) and not np.ndim(cell):
        return NUMBER, float(cell)
    return UNKNOWN, None


def check_finite(values: np.ndarray, origin: Origin, first_row: int = 0) -> None:
    """Refuses the first NaN or infinity in (n, d) rows that start at `first_row` of the source."""
    is_bad = ~np.isfinite(values)
    if is_bad.any():
        row = int(is_bad.any(axis=1).argmax())
        column = int(is_bad[row].argmax())
        raise refusals.not_finite(origin, first_row + row, column, values[row, column]) from None
