"""Passes over the data. Each measures a tile of rows into a small state, and states merge.

So the solver never sees the rows, and runs alike on an array, a file or a cluster.
"""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from polycore.kernels.cpu import precise
from polycore.statistics import moments
from polycore.statistics.moments import Moments

_TILE_VALUES = 2**19


class Rows(NamedTuple):
    x: np.ndarray  # (n, d)
    y: np.ndarray  # (n, k)
    w: np.ndarray | None  # (n, 1)


class Pass(NamedTuple):
    name: str
    measure: Callable[[Rows], Any]
    merge: Callable[[Any, Any], Any]
    tile_rows: int

    def run(self, rows: Rows, advance: Callable[[int], object] = int) -> Any:
        """The state of real arrays of any dtype, or None if no row has weight."""
        return self.merge_all(self._tile_states(rows, advance))

    def merge_all(self, states: Iterable[Any]) -> Any:
        present = (state for state in states if state is not None)
        return reduce(self.merge, present, next(present, None))

    def _tile_states(self, rows: Rows, advance: Callable[[int], object]) -> Iterable[Any]:
        for start in range(0, len(rows.x), self.tile_rows):
            span = slice(start, start + self.tile_rows)
            x, y = (np.require(part[span], np.float64, ["A", "E"]) for part in rows[:2])
            w, count = (
                None if rows.w is None else np.require(rows.w[span], np.float64, ["A", "E"]),
                len(x),
            )
            if w is not None and not (w.min() > 0 and w.max() < np.inf):
                if not (w.min() >= 0 and w.max() < np.inf):
                    raise ValueError("sample_weight has a negative, NaN or infinite value")
                _check_finite(x, y)
                x, y, w = (part[w[:, 0] > 0] for part in (x, y, w))
            if len(x):
                yield self.measure(Rows(x, y, w))
            advance(count)


Runner = Callable[[Pass], Any]  # runs a pass over all the data


def _check_finite(x: np.ndarray, y: np.ndarray) -> None:
    for name, values in (("X", x), ("y", y)):
        if not np.isfinite(values).all():
            raise ValueError(f"{name} contains NaN or infinity, expected finite values to fit")


class Summary(NamedTuple):
    n_rows: int
    weight: float
    x_range: np.ndarray  # (2, d)
    y_range: np.ndarray  # (2, k)
    is_binary: np.ndarray  # by input: it only takes the two ends of its range
    x_moments: Moments | None


def summarize(n_features: int, with_moments: bool) -> Pass:
    measure = partial(_summarize, with_moments)
    return Pass("ranges", measure, _merge_summaries, max(_TILE_VALUES // 4 // n_features, 64))


def _summarize(with_moments: bool, rows: Rows) -> Summary:
    # NumPy reduces along a short contiguous axis several times slower than it transposes.
    x, y = np.asfortranarray(rows.x), np.asfortranarray(rows.y)
    x_range, y_range = (np.array([part.min(axis=0), part.max(axis=0)]) for part in (x, y))
    _check_finite(x_range, y_range)
    is_binary = ((x[:16] == x_range[0]) | (x[:16] == x_range[1])).all(axis=0)
    for column in np.flatnonzero(is_binary):
        is_binary[column] = (x[:, column] == x_range[:, column, None]).any(axis=0).all()
    w = np.ones((len(x), 1)) if rows.w is None and with_moments else rows.w
    x_moments = moments.pool(w, x, np.zeros(1)) if with_moments and w is not None else None
    return Summary(len(x), len(x) if w is None else w.sum(), x_range, y_range, is_binary, x_moments)


def _merge_summaries(a: Summary, b: Summary) -> Summary:
    x_range, y_range = (
        np.array([np.minimum(first[0], second[0]), np.maximum(first[1], second[1])])
        for first, second in ((a.x_range, b.x_range), (a.y_range, b.y_range))
    )
    ends = np.concatenate([a.x_range, b.x_range])
    is_binary = a.is_binary & b.is_binary & (ends == x_range[:, None]).any(axis=0).all(axis=0)
    x_moments = a.x_moments and b.x_moments and moments.merge(a.x_moments, b.x_moments)
    return Summary(a.n_rows + b.n_rows, a.weight + b.weight, x_range, y_range, is_binary, x_moments)


Design = Callable[[Rows], np.ndarray]  # weighted rows of [terms, targets]


def gram(design: Design, width: int) -> Pass:
    """Its state is design.T @ design: fast, but it squares the condition number."""
    return Pass("gram", partial(_gram, design), np.add, max(_TILE_VALUES // 2 // width, 2048))


def _gram(design: Design, rows: Rows) -> np.ndarray:
    tile = design(rows)
    return tile.T @ tile


def triangle(design: Design, width: int) -> Pass:
    """Its state is the R of the design's QR decomposition, or the design while that is wide."""
    tile_rows = max(_TILE_VALUES // 4 // width, 12 * width)
    return Pass("qr", partial(_triangle, design), _merge_triangles, tile_rows)


def _triangle(design: Design, rows: Rows) -> Any:
    return _reduce(design(rows))


def _merge_triangles(a: np.ndarray, b: np.ndarray) -> Any:
    return _reduce(np.concatenate([a, b]))


def _reduce(matrix: np.ndarray) -> Any:
    return np.linalg.qr(matrix, mode="r") if len(matrix) > matrix.shape[1] else matrix


def gradient(measure: Callable[[Rows], precise.Pair], n_features: int) -> Pass:
    """Its state is a double-double sum."""
    return Pass("refine", measure, precise.add, max(2 * _TILE_VALUES // (n_features + 2), 64))
