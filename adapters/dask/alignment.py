"""Pairing the rows of X, y and the weights, or refusing to.

Rows pair in three ways: as parts of one frame or array, by equal index labels, or by position in
plain arrays. Dask optimizes each collection by itself, so `df[columns]` and `df.y` would each run
their own shuffle, and come out in different orders. Here all inputs share one graph, in which
whatever they have in common runs once in a pass.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import dask
import dask.array as da
import numpy as np
import pandas as pd
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key
from scipy.sparse import issparse

from polycore.adapters.dask import history
from polycore.adapters.dask.graphs import Frame, Lazy, reduce_blocks
from polycore.adapters.sklearn import training

CHANGED = (
    "the rows changed from one pass over the data to the next, so no one fit belongs to them. "
    "Keep X, y and the weights in one DataFrame or array, persist it, and pass its columns"
)
_Pandas: TypeAlias = pd.DataFrame | pd.Series


class Aligned(NamedTuple):
    graph: HighLevelGraph
    blocks: Sequence[tuple[object, ...]]  # the first row, and a task for each input's part


class _Partition(NamedTuple):
    """A block's length, and a summary of its index if it has one."""

    length: int
    total: int = 0  # of the labels' hashes
    moment: int = 0  # of the hashes times their positions
    is_unique: bool = True


class _Input(NamedTuple):
    """X, y or the weights. One that is in memory has no keys and no steps."""

    value: Any
    keys: Sequence[Key] = ()
    steps: history.Steps = frozenset()
    partitions: Sequence[_Partition] = ()


def align(given: Mapping[str, Any]) -> Aligned:
    """Cuts all inputs into the same blocks of rows. X comes first, and at least one is lazy."""
    if len(shape := shape_of(given["X"])) != 2 or 0 in shape:
        raise ValueError(f"X has shape {shape}, expected (n, d) with at least one row and column")
    for name, value in given.items():
        if not shape_of(value):
            raise ValueError(f"{name} has shape (), expected as many rows as X")
    graph, inputs = _shared_graph(given)
    inputs = _with_partitions(graph, inputs)
    ends = {
        name: list(accumulate((part.length for part in each.partitions), initial=0))
        for name, each in inputs.items()
    }
    if not (n_rows := ends["X"][-1]):
        raise ValueError("X has no rows, expected at least one")
    for name, value in list(given.items())[1:]:
        shape = ends[name][-1], *shape_of(value)[1:]
        training.check_shape(name, shape, n_rows, 1 if name == "sample_weight" else 2)
    leader = next(name for name, value in given.items() if isinstance(value, Lazy))
    for name in (name for name in inputs if name != leader):
        if cause := _why_unpaired(graph, inputs[leader], inputs[name]):
            raise ValueError(
                f"the rows of {leader} and {name} cannot be lined up: {cause}. Put them in one "
                "DataFrame or array first, persist that if you wish, and pass its columns as they "
                "are: fit(model, df[columns], df[target])"
            )
    blocks = [
        (start, *(_rows(each, ends[name], start, stop) for name, each in inputs.items()))
        for start, stop in pairwise(sorted(set(ends[leader])))
    ]
    return Aligned(graph, blocks)


def shape_of(value: Any) -> tuple[Any, ...]:
    """An unknown length is NaN."""
    if isinstance(value, Frame):
        return (math.nan, *value._meta.shape[1:])
    return value.shape if isinstance(value, da.Array) else np.shape(value)


def sample_of(value: Lazy) -> Any:
    """An empty table or array with the columns of `value`."""
    if isinstance(value, Frame):
        return value._meta
    return np.empty((0, *value.shape[1:]))


def _shared_graph(given: Mapping[str, Any]) -> tuple[HighLevelGraph, dict[str, _Input]]:
    inputs = {
        name: _Input(each.tocsr() if issparse(each) else each) for name, each in given.items()
    }
    tasks: dict[Key, object] = {}
    if frames := {name: value for name, value in given.items() if isinstance(value, Frame)}:
        tasks, keys, steps = history.frame_graph(list(frames.values()))
        inputs |= zip(frames, map(_Input, frames.values(), keys, steps), strict=True)
    if arrays := [name for name, value in given.items() if isinstance(value, da.Array)]:
        for name in arrays:
            whole_rows = given[name].rechunk(dict.fromkeys(range(1, given[name].ndim), -1))
            own_keys = list(dask.core.flatten(whole_rows.__dask_keys__()))
            inputs[name] = _Input(whole_rows, own_keys, history.array_steps(whole_rows))
        merged = HighLevelGraph.merge(*(inputs[name].value.dask for name in arrays))
        tasks |= da.optimize(merged, [inputs[name].keys for name in arrays])
    return HighLevelGraph.from_collections("polycore-inputs", tasks), inputs


def _with_partitions(graph: HighLevelGraph, inputs: dict[str, _Input]) -> dict[str, _Input]:
    """Describes every block. That takes a pass over the lazy inputs whose lengths are unknown."""
    unknown = [name for name, each in inputs.items() if math.isnan(shape_of(each.value)[0])]
    blocks = [(TaskRef(key),) for name in unknown for key in inputs[name].keys]
    found = iter(reduce_blocks("lengths", graph, _describe, _joined, blocks) if blocks else ())
    described = {}
    for name, each in inputs.items():
        if name in unknown:
            partitions = [next(found) for _ in each.keys]
        elif isinstance(each.value, da.Array):
            partitions = [_Partition(int(length)) for length in each.value.chunks[0]]
        else:
            partitions = _describe(each.value)
        described[name] = each._replace(partitions=partitions)
    return described


def _describe(block: Any) -> list[_Partition]:
    if not isinstance(block, _Pandas):
        return [_Partition(np.shape(block)[0])]
    hashes = pd.util.hash_pandas_object(block.index).to_numpy()
    moment = hashes @ np.arange(len(block), dtype=np.uint64)
    return [_Partition(len(block), int(hashes.sum()), int(moment), block.index.is_unique)]


def _joined(parts: list[list[_Partition]]) -> list[_Partition]:
    return list(chain.from_iterable(parts))


def _why_unpaired(graph: HighLevelGraph, lazy: _Input, other: _Input) -> str | None:
    """Returns None if the two inputs are known to have their rows in the same order."""
    if not isinstance(lazy.value, Frame) and not isinstance(other.value, Frame):
        if lazy.steps == other.steps:
            return None
        return (
            "an array that may have been made from a Dask frame has lost its index, so it pairs "
            "only with slices of itself"
        )
    if not all(isinstance(each.value, Frame | _Pandas) for each in (lazy, other)):
        return (
            "only one has an index, and a Dask frame may not keep the order that its rows came in "
            "(from_pandas sorts them)"
        )
    if _index_hash(lazy.partitions) != _index_hash(other.partitions):
        return "their indexes differ, or are in different orders (from_pandas sorts its rows)"
    if lazy.steps == other.steps or (_labels_name_rows(lazy) and _labels_name_rows(other)):
        return None
    if len(lazy.keys) == len(other.keys):
        pairs = [tuple(map(TaskRef, pair)) for pair in zip(lazy.keys, other.keys, strict=True)]
        if reduce_blocks("index", graph, _share_index, all, pairs):
            return None
    return (
        "they were persisted apart, or did not go through the same shuffle (merge, set_index, "
        "sort_values or groupby), and they have no sorted, unique index to show their order"
    )


def _index_hash(partitions: Sequence[_Partition]) -> tuple[int, int]:
    """Hashes a whole index and its order, in a way that does not depend on where it is cut."""
    starts = accumulate((part.length for part in partitions), initial=0)
    order = sum(part.moment + next(starts) * part.total for part in partitions)
    return sum(part.total for part in partitions) % 2**64, order % 2**64


def _labels_name_rows(given: _Input) -> bool:
    """After a merge or `reset_index` they only count a partition's rows, and have no divisions."""
    has_divisions = not isinstance(given.value, Frame) or given.value.known_divisions
    return has_divisions and all(part.is_unique for part in given.partitions)


def _share_index(first: _Pandas, second: _Pandas) -> bool:
    """Columns that were persisted in one call are still views of one partition."""
    return first.index.is_(second.index)


def _rows(given: _Input, ends: list[int], start: int, stop: int) -> Task | DataNode:
    """A task that gives rows `start` to `stop`, out of the blocks that `ends` delimits."""
    if not given.keys:
        return DataNode(None, _cut(given.value, start, stop))
    pieces = []
    for at in range(bisect_right(ends, start) - 1, bisect_right(ends, stop - 1)):
        first, length = ends[at], ends[at + 1] - ends[at]
        span = max(start - first, 0), min(stop - first, length)
        if length:
            pieces.append(Task(None, _checked_cut, TaskRef(given.keys[at]), length, *span))
    return Task(None, _concatenate, List(*pieces))


def _checked_cut(block: Any, length: int, start: int, stop: int) -> Any:
    if block.shape[0] != length:
        raise ValueError(f"a block has {block.shape[0]} rows, expected {length}: {CHANGED}")
    return block if stop - start == length else _cut(block, start, stop)


def _cut(rows: Any, start: int, stop: int) -> Any:
    if isinstance(rows, _Pandas):
        return rows.iloc[start:stop]
    return (rows.tocsr() if issparse(rows) else rows)[start:stop]


def _concatenate(pieces: list[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], _Pandas):
        return pd.concat(pieces)
    return np.ma.concatenate(pieces)
