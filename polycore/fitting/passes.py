"""Passes over the data. Each measures a tile of rows into a small state, and states merge.

So the solver never sees the rows, and runs alike on an array, a file or a cluster.
"""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polycore.statistics import moments
from polycore.statistics.moments import Moments

_TILE_VALUES = 2**17  # a megabyte, which stays in a core's cache
_LONG_AXIS = 256
_SAFE_NORMS = 1e-140, 1e140  # whose squares lose nothing
_ODD_WORD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


class Rows(NamedTuple):
    x: np.ndarray  # (n, d)
    y: np.ndarray  # (n, k)
    w: np.ndarray | None  # (n, 1)

    @property
    def weights(self) -> np.ndarray:
        """(n,), which are ones if none were given."""
        return np.broadcast_to(1.0, len(self.x)) if self.w is None else self.w[:, 0]


class Pass(NamedTuple):
    name: str
    measure: Callable[[Rows], Any]
    merge: Callable[[Any, Any], Any]
    tile_rows: int
    absorb: Callable[[Any, Any], Any] | None = None  # as `merge`, but it may overwrite the first

    def run(self, rows: Rows, advance: Callable[[int], object] = int) -> Any:
        """The state of real arrays of any dtype, or None if no row has weight."""
        states = map(self.measure, self._tiles(rows, advance))
        return _reduce_present(self.absorb or self.merge, states)

    def merge_all(self, states: Iterable[Any]) -> Any:
        return _reduce_present(self.merge, states)

    def _tiles(self, rows: Rows, advance: Callable[[int], object]) -> Iterable[Rows]:
        for start in range(0, len(rows.x), self.tile_rows):
            span = slice(start, start + self.tile_rows)
            x, y = _aligned_floats(rows.x[span]), _aligned_floats(rows.y[span])
            w, count = None if rows.w is None else _aligned_floats(rows.w[span]), len(x)
            if w is not None and not (w.min() > 0 and w.max() < np.inf):
                if not (w.min() >= 0 and w.max() < np.inf):
                    raise ValueError("sample_weight has a negative, NaN or infinite value")
                _check_finite(x, y)
                x, y, w = (part[w[:, 0] > 0] for part in (x, y, w))
            if len(x):
                yield Rows(x, y, w)
            advance(count)


Runner = Callable[[Pass], Any]  # runs a pass over all the data


def _reduce_present(merge: Callable[[Any, Any], Any], states: Iterable[Any]) -> Any:
    total = None
    for state in states:
        if state is not None:
            total = state if total is None else merge(total, state)
        del state  # it may be large, and the next is about to be made
    return total


def through(change: Callable[[Rows], Rows], run: Runner) -> Runner:
    """A runner whose passes see each tile as `change` leaves it."""
    return lambda step: run(step._replace(measure=partial(_measure_changed, change, step.measure)))


def _measure_changed(
    change: Callable[[Rows], Rows], measure: Callable[[Rows], Any], rows: Rows
) -> Any:
    rows = change(rows)
    return measure(rows) if len(rows.x) else None


def each(merges: Any, first: tuple, second: tuple) -> tuple:
    """Merges states that are tuples, by one function for all their parts or by one for each."""
    merges = merges if isinstance(merges, tuple) else (merges,) * len(first)
    return tuple(merge(a, b) for merge, a, b in zip(merges, first, second, strict=True))


def _aligned_floats(values: np.ndarray) -> np.ndarray:
    values = np.asarray(values, np.float64)
    return values if values.flags.aligned else values.copy()


def _check_finite(x: np.ndarray, y: np.ndarray) -> None:
    for name, values in (("X", x), ("y", y)):
        if not np.isfinite(values).all():
            raise ValueError(f"{name} contains NaN or infinity, expected finite values to fit")


def rows_in_tile(width: int) -> int:
    """For a pass that holds so many values for each row."""
    return max(_TILE_VALUES // width, 64)


class Summary(NamedTuple):
    n_rows: int
    weight: float
    x_range: np.ndarray  # (2, d)
    y_range: np.ndarray  # (2, k)
    w_range: np.ndarray  # (2,)
    y_typical: np.ndarray  # (k,): about the lower quartile of the sizes that are not 0
    is_binary: np.ndarray  # by input: it only takes the two ends of its range
    x_moments: Moments | None

    @property
    def rounding(self) -> np.ndarray:
        """(k,): the weighted norm of the targets' rounding, were all rows small and light."""
        return self.y_typical * (2.0**-52 * (self.w_range[0] * self.n_rows) ** 0.5)

    @property
    def is_skewed(self) -> bool:
        """Whether many rows count for next to nothing beside others, by targets or by weights."""
        (low, high), (lightest, heaviest) = self.y_range / 2, self.w_range
        # In normal data, the lower quartile of the sizes is about a tenth of half the range.
        return bool((self.y_typical < 2e-3 * (high - low)).any() or lightest < 1e-12 * heaviest)


def summarize(n_features: int, with_moments: bool) -> Pass:
    measure = partial(_summarize, with_moments)
    return Pass("ranges", measure, _merge_summaries, rows_in_tile(n_features))


def _summarize(with_moments: bool, rows: Rows) -> Summary:
    # NumPy reduces along a short contiguous axis several times slower than it transposes.
    x, y = np.asfortranarray(rows.x), rows.y
    if y.shape[1] < _LONG_AXIS:
        y = np.asfortranarray(y)
    x_range, y_range = (np.array([part.min(axis=0), part.max(axis=0)]) for part in (x, y))
    _check_finite(x_range, y_range)
    is_binary = ((x[:16] == x_range[0]) | (x[:16] == x_range[1])).all(axis=0)
    for column in np.flatnonzero(is_binary):
        is_binary[column] = (x[:, column] == x_range[:, column, None]).any(axis=0).all()
    count = 64 if y.shape[1] < _LONG_AXIS else 8  # rows, since sorting all would take longest
    y_typical = quantile_of_sizes(y[:: len(y) // count + 1], 0.25)
    if rows.w is None and not with_moments:
        return Summary(len(x), len(x), x_range, y_range, np.ones(2), y_typical, is_binary, None)
    w = np.ones((len(x), 1)) if rows.w is None else rows.w
    with np.errstate(all="ignore"):  # weights whose sum overflows are rescaled, and read again
        x_moments = moments.pool(w, x, np.zeros(1)) if with_moments else None
        weight, w_range = float(w.sum()), np.array([w.min(), w.max()])
    return Summary(len(x), weight, x_range, y_range, w_range, y_typical, is_binary, x_moments)


def quantile_of_sizes(values: np.ndarray, share: float) -> np.ndarray:
    """For each column: a quantile of the sizes that are not 0, or infinity if all are."""
    sizes = np.sort(np.where(values == 0, np.inf, abs(values)), axis=0)
    places = (share * (values != 0).sum(axis=0)).astype(int)
    return sizes[places, np.arange(len(places))]


def column_norms(matrix: np.ndarray) -> np.ndarray:
    """The Euclidean norms of the columns, however large or small."""
    norms = np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
    if not _SAFE_NORMS[0] < norms.min(initial=1) <= norms.max(initial=1) < _SAFE_NORMS[1]:
        is_extreme = (norms <= _SAFE_NORMS[0]) | (norms >= _SAFE_NORMS[1])
        with np.errstate(all="ignore"):
            norms[is_extreme] = np.hypot.reduce(matrix[:, is_extreme], axis=0, initial=0)
    return norms


def _merge_summaries(a: Summary, b: Summary) -> Summary:
    x_range, y_range, w_range = (
        np.array([np.minimum(first[0], second[0]), np.maximum(first[1], second[1])])
        for first, second in zip(a[2:5], b[2:5], strict=True)
    )
    ends = np.concatenate([a.x_range, b.x_range])
    is_binary = a.is_binary & b.is_binary & (ends == x_range[:, None]).any(axis=0).all(axis=0)
    with np.errstate(all="ignore"):
        x_moments = a.x_moments and b.x_moments and moments.merge(a.x_moments, b.x_moments)
    totals, y_typical = (
        (a.n_rows + b.n_rows, a.weight + b.weight),
        np.minimum(a.y_typical, b.y_typical),
    )
    return Summary(*totals, x_range, y_range, w_range, y_typical, is_binary, x_moments)


Design = Callable[[Rows], np.ndarray]  # weighted rows of [terms, targets]


def gram(design: Design, width: int) -> Pass:
    """Its state is design.T @ design."""
    # A large state is beside one more like it and a smaller tile.
    tile_rows = max(2 * _TILE_VALUES // width, 2048 if width < 512 else min(2048, width * 3 // 4))
    return Pass("gram", partial(_gram, design), np.add, tile_rows, operator.iadd)


def _gram(design: Design, rows: Rows) -> np.ndarray:
    with np.errstate(all="ignore"):  # the solver sees an overflow in the state
        tile = design(rows)
        return tile.T @ tile


def triangle(design: Design, width: int) -> Pass:
    """Its state is the R of the design's QR decomposition, or the design while that is wide."""
    tile_rows = max(_TILE_VALUES // width, 12 * width)
    return Pass("qr", partial(_triangle, design), _merge_triangles, tile_rows)


def _triangle(design: Design, rows: Rows) -> Any:
    return _reduce(design(rows))


def _merge_triangles(a: np.ndarray, b: np.ndarray) -> Any:
    return _reduce(np.concatenate([a, b]))


def _reduce(matrix: np.ndarray) -> Any:
    return np.linalg.qr(matrix, mode="r") if len(matrix) > matrix.shape[1] else matrix


def sample(count: int, width: int) -> Pass:
    """Its state is `count` distinct rows of x, or all.

    Rows are chosen and ordered by a hash, so their order and their repeats change nothing.
    """
    measure, merge = partial(_sample, count), partial(_merge_samples, count)
    return Pass("sample", measure, merge, max(rows_in_tile(width), count))


def _sample(count: int, rows: Rows) -> np.ndarray:
    return distinct_rows(rows.x, count)


def _merge_samples(count: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return distinct_rows(np.concatenate([a, b]), count)


def distinct_rows(x: np.ndarray, count: int) -> np.ndarray:
    """The `count` distinct rows with the lowest hashes."""
    bits = (x + 0.0).view(np.uint64)  # the sum is a copy, with one kind of zero
    bits += np.arange(1, x.shape[1] + 1, dtype=np.uint64) * _ODD_WORD
    for _ in range(2):
        bits ^= bits >> np.uint64(32)
        bits *= _ODD_WORD
    bits ^= bits >> np.uint64(32)
    hashes = np.einsum("ij->i", bits)
    if len(x) > 4 * count:  # sorting the lowest few is enough unless rows repeat
        lowest = np.argpartition(hashes, 2 * count)[: 2 * count]
        if len(firsts := np.unique(hashes[lowest], return_index=True)[1]) >= count:
            return x[lowest[firsts[:count]]]
    return x[np.unique(hashes, return_index=True)[1][:count]]
