"""Pairing the rows of X, y and the weights, or refusing to.

Dask optimizes each collection by itself, so `df[columns]` and `df.y` would each run their own
shuffle, and come out in different orders. Here all inputs share one graph, in which whatever they
have in common runs once in a pass.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import pandas as pd
from dask.base import collections_to_expr
from dask.dataframe.dask_expr.io import FromGraph
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key
from scipy.sparse import issparse

from polycore.adapters.dask.graphs import Frame, Lazy, reduce_blocks
from polycore.adapters.sklearn import training

# How Dask names the tasks of a frame that move rows among partitions.
_REORDERING = re.compile(r"(disk|task|simple|p2p)shuffle|hashjoinp2p|broadcastjoin")
_ONE_FRAME = (
    "Put them in one DataFrame first, persist that if you wish, and pass its columns as they are: "
    "fit(model, df[columns], df[target])"
)
CHANGED = (
    "the rows changed from one pass over the data to the next, so no one fit belongs to them. "
    "Keep X, y and the weights in one DataFrame or array, persist it, and pass its columns"
)


class Aligned(NamedTuple):
    graph: HighLevelGraph
    blocks: Sequence[tuple[object, ...]]  # the first row, and a task for each input's part


class _Labels(NamedTuple):
    """The index of one partition, in brief."""

    length: int
    total: int = 0  # of the labels' hashes
    moment: int = 0  # of the hashes times their positions
    is_unique: bool = True
    is_position: bool = False  # they are 0, 1, ..., as after a merge or `reset_index`


def align(given: Mapping[str, Any]) -> Aligned:
    """`given` holds X first. At least one input is lazy; the others are cut to match."""
    if len(shape := shape_of(given["X"])) != 2 or 0 in shape:
        raise ValueError(f"X has shape {shape}, expected (n, d) with at least one row and column")
    lazy = {name: _by_rows(value) for name, value in given.items() if isinstance(value, Lazy)}
    for name in (name for name, value in given.items() if not shape_of(value)):
        raise ValueError(f"{name} has shape (), expected as many rows as X")
    graph, keys = _shared_graph(lazy, list(given))
    labels = _survey(lazy, graph, keys)
    lengths = {name: [part.length for part in parts] for name, parts in labels.items()}
    n_rows = sum(lengths["X"]) if "X" in lazy else shape[0]
    if not n_rows:
        raise ValueError("X has no rows, expected at least one")
    for name, value in list(given.items())[1:]:
        shape = (sum(lengths[name]), *shape_of(value)[1:]) if name in lazy else shape_of(value)
        training.check_shape(name, shape, n_rows, 1 if name == "sample_weight" else 2)
    frames = {name: value for name, value in lazy.items() if isinstance(value, Frame)}
    _check_labels(frames, labels, graph, keys)

    ends = {name: list(accumulate(each, initial=0)) for name, each in lengths.items()}
    cuts = sorted(set(next(iter(ends.values()))))
    held = {name: value.tocsr() if issparse(value) else value for name, value in given.items()}
    blocks = [
        (
            start,
            *(
                _part(keys[name], ends[name], start, stop)
                if name in lazy
                else DataNode(None, _cut(value, start, stop))
                for name, value in held.items()
            ),
        )
        for start, stop in pairwise(cuts)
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


def _by_rows(value: Lazy) -> Lazy:
    if isinstance(value, Frame) or value.ndim < 2:
        return value
    return value.rechunk(dict.fromkeys(range(1, value.ndim), -1))


def _shared_graph(
    lazy: Mapping[str, Lazy], names: list[str]
) -> tuple[HighLevelGraph, dict[str, list[Key]]]:
    """One graph, and each input's keys in it. Every input must go through the same shuffles."""
    frames = {name: value for name, value in lazy.items() if isinstance(value, Frame)}
    arrays = {name: value for name, value in lazy.items() if name not in frames}
    array_graph = HighLevelGraph.merge(*(array.dask for array in arrays.values()))
    keys = {name: list(dask.core.flatten(array.__dask_keys__())) for name, array in arrays.items()}
    shuffles = dict.fromkeys(names, frozenset[str]())
    shuffles |= {name: _shuffles(array.dask, keys[name]) for name, array in arrays.items()}
    tasks: dict[Key, object] = {}
    # Optimizing reads only the columns in use, but may give one input a shuffle of its own.
    for stage in ("optimize", "lower_completely") if frames else ():
        together = getattr(collections_to_expr(list(frames.values())), stage)()
        tasks = dict(together.__dask_graph__())
        keys |= zip(frames, together.__dask_keys__(), strict=True)
        shuffles |= {name: _shuffles(tasks, keys[name]) for name in frames}
        if len(set(shuffles.values())) == 1:
            break
    for name in names:
        if shuffles[name] != shuffles["X"]:
            raise ValueError(
                f"the rows of X and {name} cannot be lined up: they did not go through the same "
                "shuffle (merge, join, set_index, sort_values, shuffle or groupby), and Dask does "
                f"not keep the order of rows through one. {_ONE_FRAME}"
            )
    if arrays and not shuffles["X"]:  # fusing could copy a shuffle that a frame shares
        tasks |= da.optimize(array_graph, [keys[name] for name in arrays])
    else:
        tasks |= array_graph
    return HighLevelGraph.from_collections("polycore-inputs", tasks), keys


def _shuffles(graph: Mapping[Key, object], keys: list[Key]) -> frozenset[str]:
    names = {key[0] if isinstance(key, tuple) else key for key in cull(dict(graph), keys)[0]}
    return frozenset(name for name in map(str, names) if _REORDERING.search(name))


def _survey(
    lazy: Mapping[str, Lazy], graph: HighLevelGraph, keys: Mapping[str, list[Key]]
) -> dict[str, list[_Labels]]:
    """Each block's length and labels. It takes a pass, unless all are arrays of known chunks."""
    labels = {
        name: [_Labels(int(length)) for length in value.chunks[0]]
        for name, value in lazy.items()
        if isinstance(value, da.Array) and not math.isnan(value.shape[0])
    }
    if unknown := [name for name in lazy if name not in labels]:
        blocks = [(TaskRef(key),) for name in unknown for key in keys[name]]
        found = iter(reduce_blocks("lengths", graph, _describe, _joined, blocks))
        labels |= {name: [next(found) for _ in keys[name]] for name in unknown}
    return {name: labels[name] for name in lazy}


def _describe(block: Any) -> list[_Labels]:
    if not isinstance(block, pd.DataFrame | pd.Series):
        return [_Labels(block.shape[0])]
    index, positions = block.index, np.arange(len(block), dtype=np.uint64)
    hashes = pd.util.hash_pandas_object(index).to_numpy()
    is_position = len(index) > 0 and index.equals(pd.RangeIndex(len(index)))
    sums = int(hashes.sum()), int(hashes @ positions)
    return [_Labels(len(index), *sums, index.is_unique, is_position)]


def _joined(parts: list[list[_Labels]]) -> list[_Labels]:
    return list(chain.from_iterable(parts))


def _check_labels(
    frames: Mapping[str, Frame],
    labels: Mapping[str, list[_Labels]],
    graph: HighLevelGraph,
    keys: Mapping[str, list[Key]],
) -> None:
    """Rows pair by position, so the indexes must not speak against that."""
    first = next(iter(frames), "")
    for name in list(frames)[1:]:
        (total, order), (other_total, other_order) = (_digest(labels[at]) for at in (first, name))
        if total == other_total and order != other_order:
            raise ValueError(
                f"the rows of {first} and {name} cannot be lined up: they have the same index in "
                f"different orders. {_ONE_FRAME}"
            )
        if _persisted_parts(frames[first]) == _persisted_parts(frames[name]):
            continue
        # Persisting hides what shuffles there were, so only the indexes can vouch for the order.
        if order == other_order and _identify_rows(labels[first], frames[first].known_divisions):
            continue
        pairs = [tuple(map(TaskRef, pair)) for pair in zip(keys[first], keys[name], strict=False)]
        if order != other_order or not reduce_blocks("index", graph, _share_index, all, pairs):
            raise ValueError(
                f"the rows of {first} and {name} cannot be lined up: they were persisted apart, "
                f"and their indexes do not show that they are in the same order. {_ONE_FRAME}"
            )


def _digest(parts: Sequence[_Labels]) -> tuple[int, int]:
    """Hashes of a whole index, however it is partitioned: of its labels, and of their order."""
    starts = accumulate((part.length for part in parts), initial=0)
    order = sum(part.moment + next(starts) * part.total for part in parts)
    return sum(part.total for part in parts) % 2**64, order % 2**64


def _persisted_parts(frame: Frame) -> set[str]:
    return {source._name for source in frame.expr.find_operations(FromGraph)}


def _identify_rows(parts: Sequence[_Labels], is_sorted: bool) -> bool:
    """Whether the labels stay with their rows, instead of counting from 0 in each partition."""
    counting = [part.is_position for part in parts if part.length]
    return all(part.is_unique for part in parts) and (
        is_sorted or sum(counting) < min(len(counting), 2)
    )


def _share_index(first: pd.Series, second: pd.Series) -> bool:
    """Columns that were persisted in one call are still views of one partition."""
    return first.index.is_(second.index)


def _part(keys: list[Key], ends: list[int], start: int, stop: int) -> Task:
    """Rows start to stop of the blocks that `ends` delimits."""
    pieces = []
    for at in range(bisect_right(ends, start) - 1, bisect_right(ends, stop - 1)):
        first, length = ends[at], ends[at + 1] - ends[at]
        span = max(start - first, 0), min(stop - first, length)
        if length:
            pieces.append(Task(None, _checked_cut, TaskRef(keys[at]), length, *span))
    return Task(None, _concatenate, List(*pieces))


def _checked_cut(block: Any, length: int, start: int, stop: int) -> Any:
    if block.shape[0] != length:
        raise ValueError(f"a block has {block.shape[0]} rows, expected {length}: {CHANGED}")
    return block if stop - start == length else _cut(block, start, stop)


def _cut(rows: Any, start: int, stop: int) -> Any:
    if isinstance(rows, pd.DataFrame | pd.Series):
        return rows.iloc[start:stop]
    return (rows.tocsr() if issparse(rows) else rows)[start:stop]


def _concatenate(pieces: list[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], pd.DataFrame | pd.Series):
        return pd.concat(pieces)
    return np.ma.concatenate(pieces)
