"""What a CUDA kernel is compiled for, and what it is given.

A kernel takes `(PlanTables, Sizes, Buffers, Matrices)`, flattened to 8 bytes for each member.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

# An address on the host, an indexable pointer in a kernel, and a dtype's name in a signature.
Pointer: TypeAlias = Any

SweepName: TypeAlias = Literal[
    "expand",
    "pull_back",
    "pull_back_weighted",
    "evaluate_one",
    "evaluate_many",
    "weight_gradient",
    "moments",
]

MOST_OUTPUTS = 8  # of a fused evaluation, whose weight gradient keeps a register for each
OUTPUTS_AT_ONCE = {"evaluate_one": 1, "evaluate_many": 4}  # in one pass over the terms


class TileFormat(NamedTuple):
    """All that a tile's device functions are compiled for."""

    stored: str  # the dtype of the arrays
    dtype: str  # the dtype of the arithmetic
    uses_workspace: bool  # a tile is too large for shared memory, and lives in global memory
    directions: int  # their number; their orders are data


def word_of(uses_workspace: bool) -> np.dtype:
    """The type that packs two indices into a tile. In shared memory each needs 16 bits."""
    return np.dtype(np.uint64 if uses_workspace else np.uint32)


class Transpose(NamedTuple):
    """The tables of the backward sweep. See `polycore.kernels.cuda.program`."""

    phases: Pointer = 0  # (first segment, segments); the first ones each follow a panel's loading
    targets: Pointer = 0  # by segment: where its sum goes
    # Packed (source, other), to be multiplied, or 0. Each warp's worth of segments has SEGMENT
    # rows of them, so that no load has to wait for another.
    entries: Pointer = 0


class PlanTables(NamedTuple):
    inputs: Pointer  # the column of x behind each of slots 1, 2, ...
    following: Pointer  # by slot: that of the same input's next degree, or 0
    stages: Pointer  # the first slot of each stage of helpers, then the end of the last
    helpers: Pointer  # packed (left, right), by slot
    outputs: Pointer  # packed (left, right), by column
    recurrence: Pointer  # (growth, decay, shift) by degree
    transpose: Transpose


class Sizes(NamedTuple):
    rows: int = 0
    is_whole: int = 0  # every row of the tile exists
    threads: int = 0  # in a block
    terms: int = 0
    features: int = 0  # the columns of x
    inputs: int = 0  # those of them that some term holds
    factors: int = 0  # their number if all inputs reach the same degree, else 0
    slots: int = 0
    stages: int = 0
    is_power: int = 0
    is_mapped: int = 0
    is_scaled: int = 0
    is_conditional: int = 0  # the kernel ends at once unless the statistics ask for its arithmetic
    preparers: int = 0  # the blocks of `scaling.prepare` that have run beforehand, if any
    is_tabulated: int = 0  # those have also left the statistics and the domain as tables
    groups: int = 0  # of four rows, in a tile
    stride: int = 0  # a multiple of groups; so many tiles interleave
    pitch: int = 0  # quads of memory for a group
    plane: int = 0  # of those, for each subset of the directions
    period: int = 0  # a thread that keeps to one column takes every period-th group
    span: int = 0  # of the period * terms places in a period, one block takes this many
    alignment: int = 0  # of the places that a block starts at
    panel: int = 0  # columns of the cotangent that the backward sweep holds at once
    outputs: int = 0  # of an evaluation
    phases: int = 0
    orders: tuple[int, ...] = ()  # of the directions


class Buffers(NamedTuple):
    """The domain, the statistics, and scratch memory. See `polycore.kernels.cuda.scaling`."""

    linear: Pointer = 0  # the slope and the root of the family's polynomial of degree 1
    domain: Pointer = 0
    means: Pointer = 0
    stds: Pointer = 0
    findings: Pointer = 0
    single_table: Pointer = 0
    double_table: Pointer = 0
    workspace: Pointer = 0


class Matrix(NamedTuple):
    data: Pointer = 0
    row_step: int = 0  # in elements
    column_step: int = 0


class Matrices(NamedTuple):
    x: Matrix
    cotangent: Matrix
    weights: Matrix
    out: Matrix
    directions: tuple[Matrix, ...]


class Widths(NamedTuple):
    """The widths of the contiguous matrices of a specialized kernel. Any other is 0."""

    x: int = 0
    cotangent: int = 0
    weights: int = 0
    out: int = 0


class KernelKey(NamedTuple):
    """All that a sweep's kernel is compiled for. The disk cache finds its machine code by this."""

    sweep: SweepName
    tile: TileFormat
    # A *specialized* kernel has all sizes but the rows as constants, which removes most of its
    # index arithmetic. A *general* kernel has None, and serves every basis.
    constants: Sizes | None = None
    widths: Widths = Widths()


def flatten(arguments: tuple[Any, ...]) -> list[int]:
    """Nested arguments in the order that the driver takes them."""
    nested = (flatten(each) if isinstance(each, tuple) else [int(each)] for each in arguments)
    return [member for part in nested for member in part]
