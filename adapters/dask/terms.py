"""Expanding and standardizing, block by block."""

import math
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.utils import parse_bytes
from numpy.typing import ArrayLike, DTypeLike

import polycore
from polycore import Basis, Standardizer, thread_limit
from polycore.adapters.dask.graphs import Frame, Lazy, reduce_blocks
from polycore.arrays import tables
from polycore.arrays.checks import check_points
from polycore.arrays.dtypes import float_dtype
from polycore.arrays.refusals import Origin
from polycore.standardizer import basis_of


def expand(
    x: Lazy | ArrayLike, basis: Basis | Standardizer, *, dtype: DTypeLike | None = None
) -> da.Array:
    """The terms of a Dask array or DataFrame, as a lazy array: (..., d) -> (..., P).

    `dtype` is the result's type for integer input, and float64 if None. Floats keep theirs.

    Row chunks are split until their terms fit Dask's `array.chunk-size`. Chunks of unknown length
    are split so that no piece's terms are larger than the chunk was.

    >>> expand(dask.array.ones((1000, 2), chunks=100), polycore.Basis(2, 2)).shape
    (1000, 5)
    """
    if isinstance(basis, Standardizer):  # a copy, so that a later update cannot reach this graph
        basis = Standardizer(basis.basis).merge(basis)
    n_features, n_terms = basis_of(basis).n_features, basis.n_terms
    blocks, given = _blocks_of_rows(x, n_features)
    points = _read_blocks(blocks, float_dtype("x", given))
    dtype = polycore.expand(np.empty((0, n_features), given), basis, dtype=dtype).dtype
    last, row_bytes = points.ndim - 1, max(n_terms, 1) * dtype.itemsize
    room = max(parse_bytes(dask.config.get("array.chunk-size")) // row_bytes, 1)
    chunks = {}
    for axis in reversed(range(last)):
        if not math.isnan(points.shape[axis]):
            chunks[axis] = tuple(part for size in points.chunks[axis] for part in _cut(size, room))
            room = max(room // max(*chunks[axis], 1), 1)
    points = points.rechunk(chunks)
    if unknown := [axis for axis in range(last) if axis not in chunks]:
        points = _split_unknown(points, unknown[0], max(-(-n_terms // n_features), 1))
    return points.map_blocks(
        partial(_expand_block, basis, dtype),
        chunks=(*points.chunks[:-1], (n_terms,)),
        meta=np.empty((0,) * points.ndim, dtype),
        name=f"polycore-expand-{dask.base.tokenize(basis, points, dtype)}",
    )


def standardizer(x: Lazy | ArrayLike, basis: Basis | Standardizer) -> Standardizer:
    """An ordinary `Standardizer` of all the rows of x, (..., d). It computes at once.

    Of a `Standardizer` that is given, only the basis is used.

    >>> standardizer(dask.array.ones((1000, 2), chunks=100), polycore.Basis(2, 2)).count
    1000
    """
    basis = basis_of(basis)
    blocks, _ = _blocks_of_rows(x, basis.n_features)
    keys, origins = list(dask.core.flatten(blocks.__dask_keys__())), _origins(blocks)
    optimized = blocks.__dask_optimize__(blocks.dask, keys)
    return reduce_blocks(
        "moments",
        HighLevelGraph.from_collections(blocks.name, dict(optimized)),
        partial(_standardize, basis),
        partial(_merge_standardizers, basis),
        ((TaskRef(key), origins[key[1:]]) for key in keys),
    )


def _blocks_of_rows(x: Lazy | ArrayLike, n_features: int) -> tuple[da.Array, np.dtype]:
    """Returns an array whose blocks are x's own, even if they are frames, and their dtype."""
    if isinstance(x, Frame):
        frame = x.optimize()
        sample = tables.read(Origin("x", frame._meta)).values
        check_points((None, *sample.shape[1:]), n_features)
        name = f"polycore-partition-{frame._name}"
        keys = frame.__dask_keys__()
        layer = dict(frame.__dask_graph__()) | {(name, at, 0): key for at, key in enumerate(keys)}
        chunks = (math.nan,) * len(keys), (n_features,)
        array = da.Array(HighLevelGraph.from_collections(name, layer), name, chunks, meta=sample)
    else:
        array = x if isinstance(x, da.Array) else da.from_array(tables.read(Origin("x", x)).values)
        check_points(array.shape, n_features)
        sample = tables.read(Origin("x", np.empty((0, 1), array.dtype))).values
    return array.rechunk({array.ndim - 1: -1}), sample.dtype


def _origins(blocks: da.Array) -> dict[tuple[int, ...], Origin]:
    """How a refusal names the rows of each block."""
    places = list(np.ndindex(blocks.numblocks))
    if blocks.ndim == 2 and not math.isnan(blocks.shape[0]):
        starts = accumulate(blocks.chunks[0], initial=0)
        return {place: Origin("x", first_row=next(starts)) for place in places}
    names = (place[0] if blocks.ndim == 2 else place[:-1] for place in places)
    return {place: Origin("x", block=f" of block {next(names)}") for place in places}


def _read_blocks(blocks: da.Array, dtype: np.dtype) -> da.Array:
    name = f"polycore-read-{blocks.name}"
    layer = {
        (name, *place): Task(
            (name, *place), _read_block, dtype, TaskRef((blocks.name, *place)), origin
        )
        for place, origin in _origins(blocks).items()
    }
    return da.Array(
        _extended(blocks, name, layer),
        name,
        blocks.chunks,
        meta=np.empty((0,) * blocks.ndim, dtype),
    )


def _extended(array: Any, name: str, layer: dict[Any, Task]) -> HighLevelGraph:
    return HighLevelGraph.from_collections(name, layer, [array])


def _read_block(dtype: np.dtype, block: object, origin: Origin) -> np.ndarray:
    values = tables.read(origin._replace(source=block), is_row=True).values
    return values.astype(dtype, copy=False)


def _cut(size: int, most: int) -> list[int]:
    count = max(-(-size // most), 1)
    return [size // count + (part < size % count) for part in range(count)]


def _split_unknown(x: da.Array, axis: int, count: int) -> da.Array:
    """Each chunk in `count` pieces, in order, without computing any length.

    The tasks are written out: a blockwise layer would be fused with the steps before it, and make
    the chunk again for every piece, perhaps with its rows in another order.
    """
    name, layer = f"polycore-split-{count}-{x.name}", {}
    for place in np.ndindex(x.numblocks):
        for piece in range(count):
            key = (name, *place[:axis], place[axis] * count + piece, *place[axis + 1 :])
            layer[key] = Task(key, _piece, TaskRef((x.name, *place)), axis, piece, count)
    chunks = (*x.chunks[:axis], x.chunks[axis] * count, *x.chunks[axis + 1 :])
    return da.Array(_extended(x, name, layer), name, chunks, meta=x)


def _piece(block: np.ndarray, axis: int, piece: int, count: int) -> np.ndarray:
    start, stop = (block.shape[axis] * (piece + end) // count for end in (0, 1))
    return block[(*[slice(None)] * axis, slice(start, stop))].copy()


def _expand_block(basis: Basis | Standardizer, dtype: np.dtype, block: np.ndarray) -> np.ndarray:
    with thread_limit(1):  # Dask's own threads already fill the cores
        return basis.expand(block).astype(dtype, copy=False)


def _standardize(basis: Basis, block: object, origin: Origin) -> Standardizer:
    values, _, origin = tables.read(origin._replace(source=block), is_row=True)
    try:
        return Standardizer(basis).update(values)
    except ValueError:
        tables.check_finite(values.reshape(-1, basis.n_features), origin)
        raise


def _merge_standardizers(basis: Basis, parts: list[Standardizer]) -> Standardizer:
    return reduce(Standardizer.merge, parts, Standardizer(basis))
