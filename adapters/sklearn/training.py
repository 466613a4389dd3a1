"""The rows that a regressor is fitted to: a whole data set, or one block of Dask's."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from polycore.adapters.sklearn import inputs
from polycore.arrays import resolution, tables
from polycore.arrays.refusals import BadType, BadValue, Origin
from polycore.arrays.resolution import Spans
from polycore.arrays.tables import Table
from polycore.fitting.passes import Pass, Rows


class TrainingData(NamedTuple):
    x: Table  # (n, d), dense or CSR
    y: Table  # (n, k)
    w: Table | None  # (n, 1)
    is_single: bool  # y was a vector

    def run(self, step: Pass, advance: Callable[[int], object] = int) -> Any:
        """The state of one pass."""
        try:
            if not issparse(self.x.values):
                return step.run(self._rows(self.x.values, 0), advance)
            return step.merge_all(step.run(rows, advance) for rows in self.blocks(step.tile_rows))
        except ValueError:
            self._name_bad_value()
            raise

    def blocks(self, most_rows: int | None = None) -> Iterator[Rows]:
        """The rows in dense blocks."""
        return (self._rows(x, start) for start, x in inputs.dense_blocks(self.x.values, most_rows))

    def _rows(self, x: np.ndarray, start: int) -> Rows:
        span = slice(start, start + len(x))
        return Rows(x, self.y.values[span], None if self.w is None else self.w.values[span])

    def spans(self) -> tuple[Spans, Spans]:
        """Those of X and of y, for `resolution.check`."""
        return resolution.spans_of(self.x), resolution.spans_of(self.y)

    def _name_bad_value(self) -> None:
        """A pass only notices that there is one."""
        inputs.check_finite(self.x)
        inputs.check_finite(self.y)
        if self.w is not None:
            check_weights(self.w)


def check_weights(weights: Table) -> None:
    w = weights.values[:, 0]
    for row in np.flatnonzero(~(np.isfinite(w) & (w >= 0)))[:1].tolist():
        message = (
            f"{weights.origin.cell(row, 0, w[row])}, expected no negative, NaN or infinite weight. "
            "A weight of 0 leaves a row out"
        )
        raise BadValue(message) from None


def check_in_memory(**given: object) -> None:
    """Dask would compute each input apart, and after a shuffle their rows would not pair."""
    for name in (name for name, value in given.items() if tables.is_on_dask(value)):
        raise BadType(
            f"{name} is a Dask collection, expected data in memory. Fit with "
            "polycore.adapters.dask.fit; or compute one frame, and pass its columns"
        )


def read(x: Table, y: object, sample_weight: object) -> TrainingData:
    """Reads y and the weights that go with X's rows."""
    if y is None:
        raise ValueError("the regressor requires y to be passed, but the target y is None")
    if issparse(x.values):
        x = x._replace(values=x.values.tocsr())
    n_rows = x.values.shape[0]
    targets = read_beside(x.origin._replace(name="y", source=y), n_rows, 2)
    origin = x.origin._replace(name="sample_weight", source=sample_weight)
    weights = None if sample_weight is None else read_weights(origin, n_rows)
    return TrainingData(x, _as_columns(targets), weights, targets.values.ndim == 1)


def read_weights(origin: Origin, n_rows: int) -> Table:
    """A number, or one for each row, as (n, 1)."""
    if isinstance(origin.source, numbers.Real):
        return Table(np.broadcast_to(float(origin.source), (n_rows, 1)), {}, origin)
    return _as_columns(read_beside(origin, n_rows, 1))


def read_beside(origin: Origin, n_rows: int, most_axes: int) -> Table:
    """y or the weights, which have a row for each of X's."""
    if issparse(origin.source):
        raise BadType(f"{origin.name} is sparse, expected dense data; pass {origin.name}.toarray()")
    table = tables.read(origin)
    check_shape(origin.name, table.values.shape, n_rows, most_axes)
    return table


def check_shape(name: str, shape: tuple[int, ...], n_rows: int, most_axes: int) -> None:
    if not 1 <= len(shape) <= most_axes or shape[0] != n_rows or 0 in shape[1:]:
        expected = f"({n_rows},)" + f" or ({n_rows}, k)" * (most_axes > 1)
        raise ValueError(f"{name} has shape {shape}, expected {expected}: {n_rows} rows like X")


def _as_columns(table: Table) -> Table:
    return table._replace(values=table.values[:, None]) if table.values.ndim == 1 else table
