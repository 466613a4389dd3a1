"""The steps in a collection's past that may have put its rows in an order of their own.

Two collections with the same such steps have their rows in the same order. Only steps that are
known to keep the order are passed over, so whatever Dask adds or renames leads to a refusal.
All that polycore assumes about Dask's expressions and layers is in this file.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import dask.array as da
from dask.base import collections_to_expr
from dask.blockwise import Blockwise
from dask.task_spec import Alias, Task
from dask.typing import Key

from polycore.adapters.dask.graphs import Frame

Steps = frozenset[str]

# Classes of expressions that work on each partition by itself, or that only cut and join them.
_KEEP_ORDER = {
    "Blockwise",
    "CreateOverlappingPartitions",
    "CumulativeFinalize",
    "Partitions",
    "Repartition",
    "StackPartition",
}


class FrameGraph(NamedTuple):
    """One graph for several frames, with each frame's keys and steps."""

    tasks: dict[Key, object]
    keys: list[list[Key]]
    steps: list[Steps]


def frame_graph(frames: Sequence[Frame]) -> FrameGraph:
    """Builds a graph in which the steps that the frames share run once."""
    together = collections_to_expr(list(frames))
    # Optimizing reads only the columns in use, but may give each frame a shuffle of its own.
    chosen = together.optimize()
    if not _share_steps(chosen) and _share_steps(plain := together.lower_completely()):
        chosen = plain
    steps = [_frame_steps(expression) for expression in chosen.operands]
    return FrameGraph(dict(chosen.__dask_graph__()), chosen.__dask_keys__(), steps)


def _share_steps(together: Any) -> bool:
    return len(set(map(_frame_steps, together.operands))) == 1


def _frame_steps(expression: Any) -> Steps:
    """An expression's name is a hash of its whole past, so the search stops at each step found."""
    steps, seen, waiting = set(), set(), [expression]
    while waiting:
        if (step := waiting.pop())._name in seen:
            continue
        seen.add(step._name)
        classes = {each.__name__ for each in type(step).__mro__}
        if classes & _KEEP_ORDER:
            waiting += step.dependencies()
        elif (
            "TreeReduce" not in classes or step.ndim
        ):  # a single number, such as a mean, has no rows
            steps.add(step._name)
    return frozenset(steps)


def array_steps(array: da.Array) -> Steps:
    """A plain array has none. One that was made from a frame has the frame's graph as a source."""
    layers, dependencies = array.dask.layers, array.dask.dependencies
    sources = (name for name in layers if not dependencies[name])
    return frozenset(name for name in sources if not _is_plain(str(name), layers[name], array))


def _is_plain(name: str, layer: Mapping[Any, Any], array: da.Array) -> bool:
    """Whether a source of `array` reads, creates or holds an array, rather than a frame's rows."""
    if isinstance(layer, Blockwise) or list(layer) == [name]:  # such as a file, or a delayed call
        return True
    if any(key[0] != name for key in layer):  # another collection's whole graph
        return False
    block = next(iter(layer.values()))
    if isinstance(block, Task | Alias | tuple):
        function = block[0] if isinstance(block, tuple) else getattr(block, "func", None)
        module = getattr(getattr(function, "func", function), "__module__", None)
        return str(module).startswith(("dask.array.", "numpy"))
    return name.startswith("array-") or not _looks_persisted_from_a_frame(name, array.chunks[0])


def _looks_persisted_from_a_frame(name: str, lengths: tuple[float, ...]) -> bool:
    """Persisting keeps only the last step's name, and the uneven chunks that a shuffle leaves."""
    # Even chunks may end with a shorter one, but two lengths alone would show no pattern.
    is_even = len(set(lengths[:-1] if len(lengths) > 2 else lengths)) == 1
    return "values" in name or "rechunk" in name or math.isnan(sum(lengths)) or not is_even
