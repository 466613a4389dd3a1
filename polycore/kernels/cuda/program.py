"""A plan as the tables that the CUDA kernels read.

A block of threads works on a tile of rows, in *groups* of four. Each group has `pitch` quads of
memory, which start with the plan's slots. Two indices into that memory are packed in one word.

The backward sweep has no atomics, so that every run gives the same bits. It is the plan
transposed on the host into *phases*: in a phase, each *segment* sums a few products into a place
that no other segment of that phase writes to.
"""

from typing import Any, NamedTuple

import numpy as np

from polycore.plan import ONE, Plan, starts, unroll

SEGMENT = 8  # the most products that one thread sums in a phase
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
    phases: Any  # (first segment, segments, first column, columns): those to load before it
    targets: Any  # by segment: where its sum goes
    spans: Any  # by segment: its first entry * 16 + its length; entries lie a warp apart
    entries: Any  # packed (source, other), to be multiplied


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
    # Only sums longer than a segment are cut up: at worst in two, at every level.
    return 2 * plan.n_slots + panel + 2 * max(panel, plan.n_slots) * 4 // SEGMENT + 1


def make_transpose(plan: Plan, panel: int, is_wide: bool) -> tuple[Transpose, int]:
    """The phases, and the quads of a group: slots, their adjoints, the panel, partial sums."""
    adjoints, first_partial = plan.n_slots, 2 * plan.n_slots + panel
    phases: list[tuple[int, int, int, int]] = []
    parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    size, n_segments, n_entries = first_partial, 0, 0

    def pull(left: np.ndarray, right: np.ndarray, source: int, load: tuple[int, int]) -> None:
        nonlocal size, n_segments, n_entries
        slot, other = np.concatenate([left, right]), np.concatenate([right, left])
        sources = source + np.tile(np.arange(len(left)), 2)
        sums = np.stack([adjoints + slot, sources, other])[:, slot != ONE]
        free = first_partial
        while sums.size:
            targets, spans, entries, sums = _phase(sums, free, is_wide)
            phases.append((n_segments, len(targets), *load))
            parts.append((targets, spans + 16 * n_entries, entries))
            n_segments, n_entries = n_segments + len(targets), n_entries + len(entries)
            free, load = free + sums.shape[1], (0, 0)
        size = max(size, free)

    left, right = unroll(plan.outputs)
    for first in range(0, plan.n_terms, panel):
        span = slice(first, first + panel)
        pull(left[span], right[span], 2 * plan.n_slots, (first, len(left[span])))
    for runs, first in zip(plan.stages[::-1], _stage_bounds(plan)[-2::-1], strict=True):
        pull(*unroll(runs), adjoints + first, (0, 0))

    dtypes = ("uint32", word_dtype(is_wide), word_dtype(is_wide))
    columns = (
        np.concatenate([np.empty(0, dtype), *(part[at].astype(dtype) for part in parts)])
        for at, dtype in enumerate(dtypes)
    )
    return Transpose(np.array(phases, np.uint32).ravel(), *columns), size


def _phase(sums: np.ndarray, free: int, is_wide: bool) -> tuple[np.ndarray, ...]:
    """Cuts the columns (target, source, other) of `sums` into segments.

    A target with several segments gets partial sums, from `free` on. Returns the phase's targets,
    spans and entries, and the sums that gather those partial ones.
    """
    target, source, other = sums[:, np.argsort(sums[0], kind="stable")]
    places, owner, counts = np.unique(target, return_inverse=True, return_counts=True)
    cuts = -(-counts // SEGMENT)
    # Dealt out in turn, so that neighbouring threads read neighbouring memory.
    position, turn = np.divmod(np.arange(len(target)) - starts(counts)[owner], cuts[owner])
    segment = starts(cuts)[owner] + turn

    targets, is_partial = np.repeat(places, cuts), np.repeat(cuts > 1, cuts)
    partials = free + np.arange(is_partial.sum())
    rest = np.stack([targets[is_partial], partials, np.full_like(partials, ONE)])
    targets[is_partial] = partials

    # Longest first, so that the threads of a warp finish together.
    lengths = np.bincount(segment)
    order = np.argsort(-lengths, kind="stable")
    warp_sizes = WARP * lengths[order][::WARP]
    firsts = np.empty_like(order)
    firsts[order] = (starts(warp_sizes)[:, None] + np.arange(WARP)).ravel()[: len(order)]
    entries = np.zeros(warp_sizes.sum(), word_dtype(is_wide))
    entries[firsts[segment] + WARP * position] = _pack(source, other, is_wide)
    return targets[order], (16 * firsts + lengths)[order], entries, rest
