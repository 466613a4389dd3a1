"""A plan as the tables that the CUDA kernels read.

A block of threads works on a tile of rows, in *groups* of four. Each group has `pitch` quads of
memory, which start with the plan's slots. Two indices into that memory are packed in one word.

The backward sweep has no atomics, so that every run gives the same bits. It is the plan
transposed on the host into *phases*: in a phase, each *segment* sums a few products into a place
that no other segment of that phase writes to.
"""

from typing import Any, NamedTuple

import numpy as np

from polycore.terms.plan import ONE, Plan, starts, unroll

SEGMENT = 16  # the most products that one thread sums in a phase
WARP = 32


class Tables(NamedTuple):
    """Host arrays, their addresses on a device, or their dtypes."""

    inputs: Any  # the column of x behind each of slots 1, 2, ...
    following: Any  # by slot: that of the same input's next degree, or 0
    stages: Any  # the first slot of each stage of helpers, then the end of the last
    helpers: Any  # packed (left, right), by slot
    outputs: Any  # packed (left, right), by column
    recurrence: Any  # (growth, decay) by degree
    mapping: Any  # (center, residue, gain) by input


class Transpose(NamedTuple):
    phases: Any  # (first segment, segments); the first ones each follow the loading of a panel
    targets: Any  # by segment: where its sum goes
    # Packed (source, other), to be multiplied, or 0. Each warp's worth of segments has SEGMENT
    # rows of them, so that no load has to wait for another.
    entries: Any


def word_dtype(is_wide: bool) -> str:
    """Shared memory needs only 16 bits for an index."""
    return "uint64" if is_wide else "uint32"


def _pack(low: np.ndarray, high: np.ndarray, is_wide: bool) -> np.ndarray:
    return (low | high << (32 if is_wide else 16)).astype(word_dtype(is_wide))


def _stage_bounds(plan: Plan) -> np.ndarray:
    return np.cumsum([1 + len(plan.factors), *(runs[:, 2].sum() for runs in plan.stages)])


def make_tables(plan: Plan, dtype: str, is_wide: bool) -> Tables:
    n_factors, n_inputs = 1 + len(plan.factors), len(plan.inputs)
    following = np.zeros(n_factors, np.uint32)
    following[plan.recurrence_steps()[:, 1]] = np.arange(1 + n_inputs, n_factors)
    return Tables(
        plan.inputs.astype(np.uint32),
        following,
        _stage_bounds(plan).astype(np.uint32),
        np.pad(_pack(*unroll(plan.helpers), is_wide), (n_factors, 0)),
        _pack(*unroll(plan.outputs), is_wide),
        plan.recurrence(dtype).ravel(),
        plan.mapping(dtype).T.ravel(),
    )


def transposed_size(plan: Plan, panel: int) -> int:
    """A bound on the quads of a group in the backward sweep, known before its tables are."""
    # A phase has about two products for each source, and a partial sum takes over half a segment
    # of them. Placing one phase's partial sums beside the last one's can take three times that.
    return 2 * plan.n_slots + panel + 3 * (6 * max(panel, plan.n_slots) // SEGMENT + 1)


def make_transpose(plan: Plan, panel: int, is_wide: bool) -> tuple[Transpose, int]:
    """The phases, and the quads of a group: slots, their adjoints, the panel, partial sums."""
    adjoints, first_partial = plan.n_slots, 2 * plan.n_slots + panel
    phases: list[tuple[int, int]] = []
    targets, entries = [np.empty(0, np.uint32)], [np.empty(0, word_dtype(is_wide))]
    size, n_segments = first_partial, 0
    # Partial sums wait here, as (target, source, other), and join whichever phase comes next.
    pending = np.empty((3, 0), np.int64)

    def add_phase(sums: np.ndarray) -> None:
        nonlocal size, n_segments, pending
        own_targets, own_entries, count, pending = _phase(sums, pending, first_partial, is_wide)
        phases.append((n_segments, count))
        targets.append(own_targets)
        entries.append(own_entries)
        n_segments, size = n_segments + len(own_targets), pending[1].max(initial=size - 1) + 1

    def owed(left: np.ndarray, right: np.ndarray, source: int) -> np.ndarray:
        slot, other = np.concatenate([left, right]), np.concatenate([right, left])
        sources = source + np.tile(np.arange(len(left)), 2)
        return np.stack([adjoints + slot, sources, other])[:, slot != ONE]

    left, right = unroll(plan.outputs)
    for first in range(0, plan.n_terms, panel):
        span = slice(first, first + panel)
        add_phase(owed(left[span], right[span], 2 * plan.n_slots))
    for runs, first in zip(plan.stages[::-1], _stage_bounds(plan)[-2::-1], strict=True):
        while (pending[0] >= adjoints + first).any():
            add_phase(pending[:, :0])
        add_phase(owed(*unroll(runs), adjoints + first))
    while pending.size:
        add_phase(pending[:, :0])
    tables = np.array(phases, np.uint32).ravel(), np.concatenate(targets), np.concatenate(entries)
    return Transpose(*tables), int(size)


def _phase(
    sums: np.ndarray, pending: np.ndarray, first_partial: int, is_wide: bool
) -> tuple[np.ndarray, np.ndarray, int, np.ndarray]:
    """Cuts the columns (target, source, other) of `sums` and `pending` into segments.

    Returns their targets and entries, padded to whole warps, their number, and the partial sums
    that targets with several segments now wait for.
    """
    sums = np.concatenate([sums, pending], axis=1)
    target, source, other = sums[:, np.argsort(sums[0], kind="stable")]
    places, owner, counts = np.unique(target, return_inverse=True, return_counts=True)
    cuts = -(-counts // SEGMENT)
    # Dealt out in turn, so that neighbouring threads read neighbouring memory.
    position, turn = np.divmod(np.arange(len(target)) - starts(counts)[owner], cuts[owner])
    segment = starts(cuts)[owner] + turn

    targets, is_partial = np.repeat(places, cuts), np.repeat(cuts > 1, cuts)
    partials = first_partial + np.arange(is_partial.sum())
    if np.isin(partials, pending[1]).any():
        partials += pending[1].max() + 1 - first_partial
    waiting = np.stack([targets[is_partial], partials, np.full_like(partials, ONE)])
    targets[is_partial] = partials

    # Longest first, so that the threads of a warp finish together.
    order = np.argsort(-np.bincount(segment), kind="stable")
    warp, lane = np.divmod(np.argsort(order)[segment], WARP)
    entries = np.zeros((-(-len(order) // WARP), SEGMENT, WARP), word_dtype(is_wide))
    entries[warp, position, lane] = _pack(source, other, is_wide)
    padded = np.pad(targets[order], (0, -len(order) % WARP)).astype(np.uint32)
    return padded, entries.ravel(), len(order), waiting
