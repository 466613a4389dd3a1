"""What a CUDA kernel is given: `(Tables, Sizes, Buffers, Operands)`, 8 bytes for each leaf."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polycore.kernels.cuda.halves import codec

# An address on the host, an indexable pointer in a kernel, and a dtype's name in `parameters`.
Pointer: TypeAlias = Any


class Build(NamedTuple):
    """All that a tile's device functions are compiled for."""

    stored: str  # the arrays' dtype
    dtype: str  # that of the arithmetic
    uses_workspace: bool  # a tile is too large for shared memory, and lives in global memory
    directions: int  # their number; their orders are data


def word_of(uses_workspace: bool) -> np.dtype:
    """The type that packs two indices into a tile. In shared memory each needs 16 bits."""
    return np.dtype(np.uint64 if uses_workspace else np.uint32)


class Coefficients(NamedTuple):
    recurrence: Pointer = 0  # (growth, decay) by degree
    mapping: Pointer = 0  # (center, residue, gain) by input


class Transpose(NamedTuple):
    """See `polycore.kernels.cuda.program`."""

    phases: Pointer = 0  # (first segment, segments); the first ones each follow a panel's loading
    targets: Pointer = 0  # by segment: where its sum goes
    # Packed (source, other), to be multiplied, or 0. Each warp's worth of segments has SEGMENT
    # rows of them, so that no load has to wait for another.
    entries: Pointer = 0


class Tables(NamedTuple):
    inputs: Pointer  # the column of x behind each of slots 1, 2, ...
    following: Pointer  # by slot: that of the same input's next degree, or 0
    stages: Pointer  # the first slot of each stage of helpers, then the end of the last
    helpers: Pointer  # packed (left, right), by slot
    outputs: Pointer  # packed (left, right), by column
    single: Coefficients  # in float32
    double: Coefficients
    transpose: Transpose


class Sizes(NamedTuple):
    rows: int = 0
    is_whole: int = 0  # no tile is ragged
    threads: int = 0  # in a block
    terms: int = 0
    inputs: int = 0
    factors: int = 0  # their number if all inputs reach the same degree, else 0
    slots: int = 0
    stages: int = 0
    is_gathered: int = 0  # some inputs are unused
    is_power: int = 0
    is_mapped: int = 0
    is_scaled: int = 0
    tabulators: int = 0  # the blocks that have tabulated the statistics beforehand, if any
    groups: int = 0  # in a tile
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
    """The statistics, and memory that lasts for one call. See `polycore.kernels.cuda.scaling`."""

    means: Pointer = 0
    stds: Pointer = 0
    findings: Pointer = 0
    single_table: Pointer = 0
    double_table: Pointer = 0
    single_workspace: Pointer = 0
    double_workspace: Pointer = 0


class Matrix(NamedTuple):
    data: Pointer = 0
    row_step: int = 0  # in elements
    column_step: int = 0


class Operands(NamedTuple):
    x: Matrix
    cotangent: Matrix
    weights: Matrix
    out: Matrix
    directions: tuple[Matrix, ...]


BUFFER_TYPES = Buffers(
    means="float64",
    stds="float64",
    findings="int32",
    single_table="float32",
    double_table="float64",
    single_workspace="float32",
    double_workspace="float64",
)


def parameters(build: Build, written: str) -> tuple[Tables, Sizes, Buffers, Operands]:
    """A kernel's parameter types, with `out` of dtype `written`. Any int stands for int64."""
    word = word_of(build.uses_workspace).name
    tables = Tables(
        inputs="uint32",
        following="uint32",
        stages="uint32",
        helpers=word,
        outputs=word,
        single=Coefficients("float32", "float32"),
        double=Coefficients("float64", "float64"),
        transpose=Transpose(phases="uint32", targets="uint32", entries=word),
    )
    given, out = (Matrix(codec(each)[0]) for each in (build.stored, written))
    operands = Operands(given, given, given, out, (given,) * build.directions)
    return tables, Sizes(orders=(0,) * build.directions), BUFFER_TYPES, operands


def leaves(arguments: tuple[Any, ...]) -> list[int]:
    """Nested arguments in the order that the driver takes them."""
    nested = (leaves(each) if isinstance(each, tuple) else [int(each)] for each in arguments)
    return [leaf for part in nested for leaf in part]
