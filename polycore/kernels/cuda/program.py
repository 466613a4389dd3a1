"""A plan as the tables that the CUDA kernels read.

A block of threads works on a tile of rows, in *groups* of four. Each group has `pitch` quads of
memory, which start with the plan's slots. Two indices into that memory are packed in one word.
The tables go by their names in `polycore.kernels.cuda.arguments`.

The backward sweep has no atomics, so that every run gives the same bits. It is the plan
transposed on the host into *phases*: in a phase, each *segment* sums a few products into a place
that no other segment of that phase writes to.
"""

import numpy as np

from polycore.terms.families import recurrence_of
from polycore.terms.plan import ONE, Plan, starts, unroll

SEGMENT = 16  # the most products that one thread sums in a phase; their entries fit its registers
WARP = 32


def _pack(low: np.ndarray, high: np.ndarray, word: np.dtype) -> np.ndarray:
    return (low | high << 4 * word.itemsize).astype(word)


def _stage_bounds(plan: Plan) -> np.ndarray:
    return np.cumsum([1 + len(plan.factors), *(runs[:, 2].sum() for runs in plan.stages)])


def make_tables(plan: Plan, word: np.dtype, dtype: str) -> dict[str, np.ndarray]:
    n_factors, n_inputs = 1 + len(plan.factors), len(plan.inputs)
    following = np.zeros(n_factors, np.uint32)
    following[plan.recurrence_steps()[:, 1]] = np.arange(1 + n_inputs, n_factors)
    helper_left, helper_right = unroll(plan.helpers)
    left, right = unroll(plan.outputs)
    return {
        "inputs": plan.inputs.astype(np.uint32),
        "following": following,
        "stages": _stage_bounds(plan).astype(np.uint32),
        "helpers": np.pad(_pack(helper_left, helper_right, word), (n_factors, 0)),
        "outputs": _pack(left, right, word),
        "recurrence": plan.recurrence_table(dtype),
    }


def make_linear(plan: Plan) -> dict[str, np.ndarray]:
    recurrence = recurrence_of(plan.options.family)
    return {"linear": np.array([recurrence.slope, recurrence.root])}


def bound_plane(plan: Plan, panel: int) -> int:
    """A bound on the quads of a plane in the backward sweep, known before its tables are."""
    # A phase has about two products for each source, and a partial sum takes over half a segment
    # of them. Placing one phase's partial sums beside the last one's can take three times that.
    return 2 * plan.n_slots + 3 * (6 * max(panel, plan.n_slots) // SEGMENT + 1)


def make_transpose(plan: Plan, panel: int, word: np.dtype) -> tuple[dict[str, np.ndarray], int]:
    """The tables, and the quads of a plane: slots, their adjoints, and partial sums.

    The panel of the cotangent is indexed as if it followed the first plane.
    """
    adjoints, first_partial = plan.n_slots, 2 * plan.n_slots
    in_panel = 1 << (4 * word.itemsize - 1)  # marks such a source until a plane's size is known
    phases: list[tuple[int, int]] = []
    targets, entries = [np.empty(0, np.uint32)], [np.empty(0, word)]
    size, n_segments = first_partial, 0
    # Partial sums wait here, as (target, source, other), and join whichever phase comes next.
    pending = np.empty((3, 0), np.int64)

    def add_phase(sums: np.ndarray) -> None:
        nonlocal size, n_segments, pending
        own_targets, own_entries, count, pending = _phase(sums, pending, first_partial, word)
        phases.append((n_segments, count))
        targets.append(own_targets)
        entries.append(own_entries)
        n_segments, size = n_segments + len(own_targets), pending[1].max(initial=size - 1) + 1

    def shares(left: np.ndarray, right: np.ndarray, source: int) -> np.ndarray:
        slot, other = np.concatenate([left, right]), np.concatenate([right, left])
        sources = source + np.tile(np.arange(len(left)), 2)
        return np.stack([adjoints + slot, sources, other])[:, slot != ONE]

    left, right = unroll(plan.outputs)
    for first in range(0, plan.n_terms, panel):
        span = slice(first, first + panel)
        add_phase(shares(left[span], right[span], in_panel))
    for runs, first in zip(plan.stages[::-1], _stage_bounds(plan)[-2::-1], strict=True):
        while (pending[0] >= adjoints + first).any():
            add_phase(pending[:, :0])
        left, right = unroll(runs)
        add_phase(shares(left, right, adjoints + first))
    while pending.size:
        add_phase(pending[:, :0])
    packed = np.concatenate(entries)
    packed[packed & in_panel != 0] -= in_panel - int(size)
    tables = {"phases": np.array(phases, np.uint32), "targets": np.concatenate(targets)}
    return tables | {"entries": packed}, int(size)


def _phase(
    sums: np.ndarray, pending: np.ndarray, first_partial: int, word: np.dtype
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
    entries = np.zeros((-(-len(order) // WARP), SEGMENT, WARP), word)
    entries[warp, position, lane] = _pack(source, other, word)
    padded = np.pad(targets[order], (0, -len(order) % WARP)).astype(np.uint32)
    return padded, entries.ravel(), len(order), waiting
