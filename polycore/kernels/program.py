"""A plan as the tables that the CPU kernels read."""

from typing import NamedTuple

import numpy as np

from polycore.plan import Plan, join_runs, starts

TILE_ROWS = 64

# Columns in a panel, which must fit the first-level cache with room to spare.
_TILE_PANEL_BYTES = 16 * 1024
_ROW_PANEL = 1024
# For a column-major output: the columns written side by side, and the memory for tiles of slots.
_COLUMN_PANEL, _COLUMN_BYTES = 8, 256 * 1024


class Program(NamedTuple):
    steps: np.ndarray  # see `polycore.kernels.sweeps`
    recurrence: np.ndarray
    mapping: np.ndarray
    no_scaling: np.ndarray
    n_slots: int  # of all the tiles held at once
    panel: int


def make_program(plan: Plan, dtype: np.dtype, tiled: bool, by_column: bool = False) -> Program:
    panel = _TILE_PANEL_BYTES // (TILE_ROWS * dtype.itemsize) if tiled else _ROW_PANEL
    tiles = 1
    if by_column:
        panel, tiles = (
            _COLUMN_PANEL,
            max(_COLUMN_BYTES // (plan.n_slots * TILE_ROWS * dtype.itemsize), 1),
        )
    recurrence = _single_runs(plan.recurrence_steps())
    # Degree 2 has the one slot of f0 behind it, where higher degrees have a slot for each input.
    is_second = recurrence[:, 3] == 2
    sections = [
        join_runs(_single_runs(plan.inputs[:, None]), 1),
        np.concatenate(
            [
                join_runs(recurrence[is_second], (1, 1, 0, 0)),
                join_runs(recurrence[~is_second], (1, 1, 1, 0)),
            ]
        ),
        plan.helpers,
        _split(plan.outputs, panel),
    ]
    ends = 1 + np.cumsum([len(section) for section in sections])
    steps = np.zeros((ends[-1], 6), np.int64)
    steps[0] = *ends[:3], plan.n_slots, panel, tiles
    for section, end in zip(sections, ends, strict=True):
        rows = steps[end - len(section) : end]
        rows[:, : section.shape[1] - 1], rows[:, -1] = section[:, :-1], section[:, -1]
    no_scaling = np.empty((2, 0), dtype)
    return Program(
        steps, plan.recurrence(dtype), plan.mapping(dtype), no_scaling, tiles * plan.n_slots, panel
    )


def _single_runs(table: np.ndarray) -> np.ndarray:
    return np.column_stack([table, np.ones(len(table), np.int64)])


def _split(runs: np.ndarray, panel: int) -> np.ndarray:
    """The same runs, cut at every multiple of `panel` columns."""
    firsts, total = starts(runs[:, 2]), runs[:, 2].sum()
    cuts = np.sort(np.concatenate([firsts, np.arange(0, total, panel)]))
    owner = np.searchsorted(firsts, cuts, side="right") - 1
    right = runs[owner, 1] + cuts - firsts[owner]
    pieces = np.column_stack([runs[owner, 0], right, np.diff(cuts, append=total)])
    return pieces[pieces[:, 2] > 0]
