"""A plan as the tables that the CPU kernels read."""

from typing import NamedTuple

import numpy as np

from polycore.kernels.cpu.simd.pointers import Pointer
from polycore.terms.plan import Plan, join_runs, starts


class Step(NamedTuple):
    """A run of the plan, or of inputs from column `left` on, or of the recurrence.

    The recurrence multiplies t in `left` by f[e-1] in `right`; `before` holds f[e-2].
    """

    left: int
    right: int
    before: int
    degree: int
    length: int


class Tables(NamedTuple):
    """The plan as a kernel gets it. The steps are in four sections, the inputs' first."""

    steps: Pointer
    recurrence_start: int
    helpers_start: int
    outputs_start: int
    end: int
    n_slots: int
    recurrence: np.ndarray
    mapping: np.ndarray
    scaling: np.ndarray  # see `polycore.kernels.cpu.scaling`


def make_steps(plan: Plan, panel: int) -> np.ndarray:
    """Returns a table with the five integers of `Tables` in row 0, and a `Step` in each other.

    No run of outputs crosses a multiple of `panel` columns.
    """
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
    steps = np.zeros((ends[-1], len(Step._fields)), np.int64)
    steps[0] = *ends, plan.n_slots
    for section, end in zip(sections, ends, strict=True):
        rows = steps[end - len(section) : end]
        rows[:, : section.shape[1] - 1], rows[:, -1] = section[:, :-1], section[:, -1]
    return steps


def _single_runs(table: np.ndarray) -> np.ndarray:
    return np.column_stack([table, np.ones(len(table), np.int64)])


def _split(runs: np.ndarray, panel: int) -> np.ndarray:
    """Returns the same runs, cut at every multiple of `panel` columns."""
    firsts, total = starts(runs[:, 2]), runs[:, 2].sum()
    cuts = np.sort(np.concatenate([firsts, np.arange(0, total, panel)]))
    owner = np.searchsorted(firsts, cuts, side="right") - 1
    right = runs[owner, 1] + cuts - firsts[owner]
    pieces = np.column_stack([runs[owner, 0], right, np.diff(cuts, append=total)])
    return pieces[pieces[:, 2] > 0]
