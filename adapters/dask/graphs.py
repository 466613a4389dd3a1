"""Running a function on blocks of rows, and merging the results in a tree."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import dask.array as da
import dask.dataframe as dd
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from polycore import thread_limit
from polycore.arrays.refusals import BadData

Frame = dd.DataFrame | dd.Series | dd.Index
Lazy = da.Array | Frame
State = TypeVar("State")

_FAN_IN = 4  # states that one task merges


def reduce_blocks(
    name: str,
    graph: HighLevelGraph,
    measure: Callable[..., State],
    merge: Callable[[list[State]], State],
    blocks: Iterable[Sequence[object]],
) -> State:
    """Computes `measure(*block)` for each block, whose items may refer to tasks of `graph`.

    Of the blocks that are refused, the first one's error is raised, whichever ran first.
    """
    name = f"polycore-{name}-{uuid.uuid4().hex}"
    level = [Task((name, 0, at), _attempt, measure, *block) for at, block in enumerate(blocks)]
    tasks, depth = list(level), 0
    while len(level) > 1:
        groups = [level[start : start + _FAN_IN] for start in range(0, len(level), _FAN_IN)]
        depth += 1
        level = [
            Task((name, depth, at), _merge, merge, List(*(TaskRef(task.key) for task in group)))
            for at, group in enumerate(groups)
        ]
        tasks += level
    whole = HighLevelGraph(
        {**graph.layers, name: {task.key: task for task in tasks}},
        {**graph.dependencies, name: set(graph.layers)},
    )
    result = Delayed(level[0].key, whole, layer=name).compute()
    if isinstance(result, BadData):
        raise result
    return result


def _attempt(function: Callable[..., State], *arguments: object) -> State | BadData:
    try:
        with thread_limit(1):  # Dask's own threads already fill the cores
            return function(*arguments)
    except BadData as refusal:
        return refusal.with_traceback(None)


def _merge(merge: Callable[[list[State]], State], states: list[State]) -> State | BadData:
    if refusals := [state for state in states if isinstance(state, BadData)]:
        return min(refusals, key=lambda refusal: refusal.is_minor)
    return _attempt(merge, states)
