"""Dask arrays and DataFrames. Tasks send each other small mergeable states, never features."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from polycore.arrays.checks import check_points
from polycore.arrays.dtypes import float_dtype, not_real
from polycore.arrays.numpy_input import floats
from polycore.basis import Basis
from polycore.expansion import Expansion
from polycore.extras import requires
from polycore.fitting.passes import Pass
from polycore.kernels.cpu.threads import thread_limit
from polycore.standardizer import Standardizer

with requires("dask"):
    import dask
    import dask.array as da
    from dask.utils import parse_bytes

    from polycore.adapters.sklearn import inputs
    from polycore.adapters.sklearn.streaming import StreamingRegressor, training_data

__all__ = ["expand", "fit", "standardizer"]

_FAN_IN = 4  # states that one task merges


def expand(x: Any, basis: Basis | Standardizer) -> da.Array:
    """The terms of a Dask array or DataFrame, as a lazy array: (..., d) -> (..., P).

    Row chunks are split until their terms fit Dask's `array.chunk-size`. Chunks of unknown length
    are split so that no piece's terms are larger than the chunk was.

    >>> expand(dask.array.ones((1000, 2), chunks=100), polycore.Basis(2, 2)).shape
    (1000, 5)
    """
    if isinstance(basis, Standardizer):  # a copy, so that a later update cannot reach this graph
        basis = Standardizer(basis.basis).merge(basis)
    elif not isinstance(basis, Basis):
        raise TypeError(f"basis is a {type(basis).__name__}, expected a Basis or a Standardizer")
    x, plan = _as_array("x", x), basis.plan
    check_points(x.shape, plan.n_features)
    dtype = np.dtype(np.float64) if x.dtype == object else float_dtype("x", x.dtype)
    last, row_bytes = x.ndim - 1, max(plan.n_terms, 1) * dtype.itemsize
    room = max(parse_bytes(dask.config.get("array.chunk-size")) // row_bytes, 1)
    chunks: dict[int, Any] = {last: -1}
    for axis in reversed(range(last)):
        if not math.isnan(x.shape[axis]):
            chunks[axis] = tuple(part for size in x.chunks[axis] for part in _cut(size, room))
            room = max(room // max(*chunks[axis], 1), 1)
    x = x.rechunk(chunks)
    if unknown := [axis for axis in range(last) if axis not in chunks]:
        x = _split_unknown(x, unknown[0], -(-row_bytes // (plan.n_features * x.dtype.itemsize)))
    return x.map_blocks(
        partial(_expand_block, basis, dtype),
        chunks=(*x.chunks[:-1], (plan.n_terms,)),
        meta=np.empty((0,) * x.ndim, dtype),
        token="polycore-expand",
    )


def _cut(size: int, most: int) -> list[int]:
    count = max(-(-size // most), 1)
    return [size // count + (part < size % count) for part in range(count)]


def _split_unknown(x: da.Array, axis: int, count: int) -> da.Array:
    """Each chunk in `count` pieces, in order, without computing any length."""
    pieces = da.arange(count, chunks=1)
    index = list(range(x.ndim))
    # One block for each (chunk, piece), which then become consecutive chunks of one axis.
    parts = da.blockwise(
        partial(_piece, axis, count), [*index, x.ndim], x, index, pieces, [x.ndim],
        dtype=x.dtype, meta=np.empty((0,) * (x.ndim + 1), x.dtype),
    )  # fmt: skip
    name = f"split-{parts.name}"
    graph: dict[Any, Any] = {}
    for block in np.ndindex(parts.numblocks):
        place = (*block[:axis], block[axis] * count + block[-1], *block[axis + 1 : -1])
        graph[name, *place] = (parts.name, *block)
    chunks = (*x.chunks[:axis], x.chunks[axis] * count, *x.chunks[axis + 1 :])
    layers = dask.highlevelgraph.HighLevelGraph.from_collections(name, graph, [parts])
    return da.Array(layers, name, chunks, meta=x)


def _piece(axis: int, count: int, block: np.ndarray, piece: np.ndarray) -> np.ndarray:
    start, stop = (block.shape[axis] * (piece[0] + end) // count for end in (0, 1))
    return block[(*[slice(None)] * axis, slice(start, stop))].copy()


def _expand_block(basis: Expansion, dtype: np.dtype, block: np.ndarray) -> np.ndarray:
    with thread_limit(1):  # Dask's own threads already fill the cores
        return basis.expand(floats("x", block).astype(dtype, copy=False))


def standardizer(x: Any, basis: Basis) -> Standardizer:
    """An ordinary `Standardizer` of all the rows of x, (..., d). It computes at once.

    >>> standardizer(dask.array.ones((1000, 2), chunks=100), polycore.Basis(2, 2)).count
    1000
    """
    x = _as_array("x", x)
    check_points(x.shape, Standardizer(basis).basis.n_features)
    merge = partial(_merge_standardizers, basis)
    return _reduce("moments", partial(_standardize, basis), merge, x.rechunk({x.ndim - 1: -1}))


def _standardize(basis: Basis, block: np.ndarray) -> Standardizer:
    return Standardizer(basis).update(block)


def _merge_standardizers(basis: Basis, parts: Any) -> Standardizer:
    return reduce(Standardizer.merge, parts, Standardizer(basis))


def fit(
    regressor: StreamingRegressor, X: Any, y: Any, sample_weight: Any = None
) -> StreamingRegressor:
    """Fits `regressor` to X, (n, d), and y, (n,) or (n, k), and returns it.

    The data are read three times or more, so persist them if they are costly to make.

    >>> from polycore.adapters.sklearn import PolynomialRegressor
    >>> X = dask.array.arange(100.0, chunks=30)[:, None]
    >>> fit(PolynomialRegressor(2), X, X[:, 0] ** 2 + 1).equation()
    'y = 1 + x0^2'
    """
    if not isinstance(regressor, StreamingRegressor):
        raise TypeError(
            f"regressor is a {type(regressor).__name__}, expected a PolynomialRegressor"
        )
    given = {"X": X, "y": y} | ({} if sample_weight is None else {"sample_weight": sample_weight})
    arrays = {name: _with_known_rows(_as_array(name, value)) for name, value in given.items()}
    x, is_single = arrays["X"], arrays["y"].ndim == 1
    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(f"X has shape {x.shape}, expected (n, d) with at least one row and column")
    columns = []
    for name, array in arrays.items():
        if not 1 <= array.ndim <= 2 - (name == "sample_weight") or len(array) != len(x):
            raise ValueError(f"{name} has shape {array.shape}, expected {len(x)} rows like X")
        columns.append((array if array.ndim == 2 else array[:, None]).rechunk((x.chunks[0], -1)))

    def run(step: Pass) -> Any:
        return _reduce(step.name, partial(_measure, step), step.merge_all, *columns)

    with inputs.unchanged_on_failure(regressor):
        inputs.record_columns(
            regressor,
            getattr(X, "_meta", X) if hasattr(X, "columns") else np.empty((1, x.shape[1])),
        )
        return regressor.fit_passes(run, is_single)


def _measure(step: Pass, x: np.ndarray, y: np.ndarray, w: np.ndarray | None = None) -> Any:
    if not len(x):
        return None
    return step.run(training_data(inputs.numbers("X", x), y, None if w is None else w[:, 0])[0])


def _as_array(name: str, value: Any) -> da.Array:
    if hasattr(value, "to_dask_array"):
        dtypes = list(value.dtypes) if value.ndim == 2 else [value.dtype]
        if not all(isinstance(dtype, np.dtype) for dtype in dtypes):  # pandas' own, or Arrow's
            for dtype in dtypes:
                if dtype.kind not in "fiub":
                    raise not_real(name, dtype)
            value = value.astype(np.float64)
        return value.to_dask_array()
    return value if isinstance(value, da.Array) else da.from_array(floats(name, value))


def _with_known_rows(array: da.Array) -> da.Array:
    """Lengths line X up with y, however each is chunked."""
    return array.copy().compute_chunk_sizes() if math.isnan(array.size) else array


def _reduce(
    name: str, measure: Callable[..., Any], merge: Callable[[Any], Any], *arrays: da.Array
) -> Any:
    """Measures each block of the aligned arrays, and merges the states in a tree."""
    rank = arrays[0].ndim
    states = da.map_blocks(
        partial(_boxed, measure, rank),
        *arrays,
        chunks=tuple((1,) * count for count in arrays[0].numblocks),
        meta=np.empty((0,) * rank, object),
        token=f"polycore-{name}",
    )
    combine = partial(_merge_boxes, merge)
    fan_in = dict.fromkeys(range(rank), _FAN_IN)
    tree = da.reduction(
        states, combine, combine, keepdims=True, dtype=object, split_every=fan_in, meta=states._meta
    )
    return tree.compute().item()


def _boxed(function: Callable[..., Any], rank: int, *arguments: Any) -> np.ndarray:
    """The result as the one element of an array."""
    box = np.empty((1,) * rank, object)
    with thread_limit(1):
        box[(0,) * rank] = function(*arguments)
    return box


def _merge_boxes(
    merge: Callable[[Any], Any], boxes: np.ndarray, computing_meta: bool = False, **_: Any
) -> Any:
    return boxes if computing_meta else _boxed(merge, boxes.ndim, boxes.flat)
