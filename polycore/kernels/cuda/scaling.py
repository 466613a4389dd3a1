"""The domain and the statistics as the CUDA kernels read them, and the arithmetic that they need.

Anyone may write to either between calls, or between replays of a graph, so only the GPU looks at
their values. In a small job each block does that for itself. Where that would cost too much, the
kernel `prepare` runs first. It leaves its *findings* about the statistics, and can leave tables.

A term is `(raw - mean) * factor * gain`. The gain is 1 unless some deviation is too small to have
a reciprocal.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from polycore.kernels.cuda.arguments import Buffers, Pointer, Sizes
from polycore.kernels.cuda.tiles import number_type, u32
from polycore.kernels.cuda.toolkit import cuda, device_function
from polycore.statistics import precision
from polycore.statistics.precision import GAIN, USUAL_LOSS

_exceeds_float32 = device_function(precision.exceeds_float32)
_needs_gain, _forbids_gain = map(device_function, (precision.needs_gain, precision.forbids_gain))
_EXCEEDS_FLOAT32, _NEEDS_GAIN, _FORBIDS_GAIN = 1, 2, 4
i32 = np.int32

Triple = tuple[float, float, float]


class Scaling(NamedTuple):
    linear: Pointer
    domain: Pointer
    means: Pointer
    stds: Pointer
    # A row of means and one of factors, if there are statistics; then the mapping of each column.
    table: Pointer
    gain: float


@device_function
def _examine(mean: float, std: float) -> np.int32:
    return i32(
        _exceeds_float32(mean, std, USUAL_LOSS) * _EXCEEDS_FLOAT32
        | _needs_gain(std) * _NEEDS_GAIN
        | _forbids_gain(std) * _FORBIDS_GAIN
    )


@device_function
def _any_in_block(bits: int) -> bool:
    """Whether any thread of the block has a bit set. It is a barrier."""
    return cuda.syncthreads_or(i32(bits)) != 0


@device_function
def _own_findings(buffers: Buffers, sizes: Sizes) -> np.int32:
    """This thread's share of the findings."""
    findings, at = i32(0), u32(cuda.threadIdx.x)
    if sizes.preparers:
        return buffers.findings[at] if at < sizes.preparers else findings
    while at < u32(sizes.terms):
        findings = i32(findings | _examine(buffers.means[at], buffers.stds[at]))
        at = u32(at + sizes.threads)
    return findings


class ScalingFunctions(NamedTuple):
    read_scaling: Callable[[Buffers, Sizes], tuple[bool, Scaling]]
    statistics_of: Callable[[Scaling, Sizes, int], Triple]
    mapping_of: Callable[[Scaling, Sizes, int], Triple]
    fill_table: Callable[[Buffers, int, int, int], None]


@cache
def scaling_functions(dtype: str) -> ScalingFunctions:
    real, is_double = number_type(dtype), dtype == "float64"

    @device_function
    def with_gain(buffers: Buffers, gain: float) -> Scaling:
        linear, domain, means, stds = buffers[:4]
        if is_double:
            return Scaling(linear, domain, means, stds, buffers.double_table, real(gain))
        return Scaling(linear, domain, means, stds, buffers.single_table, real(gain))

    @device_function
    def read_scaling(buffers: Buffers, sizes: Sizes) -> tuple[bool, Scaling]:
        """Also says whether this arithmetic is to do the job. Every thread must call it."""
        is_needed, gain = True, 1.0
        if sizes.is_conditional or (is_double and sizes.is_scaled):
            findings = _own_findings(buffers, sizes)
            if sizes.is_conditional:
                is_needed = _any_in_block(findings & _EXCEEDS_FLOAT32) == is_double
            if is_double and is_needed and _any_in_block(findings & _NEEDS_GAIN):
                gain = 1.0 if _any_in_block(findings & _FORBIDS_GAIN) else GAIN
        return is_needed, with_gain(buffers, gain)

    @device_function
    def convert_statistics(scaling: Scaling, column: int) -> Triple:
        factor = real(1) / (real(scaling.stds[column]) * scaling.gain)
        return real(scaling.means[column]), factor, scaling.gain

    @device_function
    def convert_interval(scaling: Scaling, features: int, column: int) -> Triple:
        """`polycore.terms.domains.mapping` for one column of x."""
        low, high = scaling.domain[column] / 2, scaling.domain[features + column] / 2
        center, radius = real(low + high), high - low
        half, slope, root = np.float64(center) / 2, scaling.linear[0], scaling.linear[1]
        return center, real((low - half) + (high - half) + radius * root), real(slope / radius)

    @device_function
    def statistics_of(scaling: Scaling, sizes: Sizes, column: int) -> Triple:
        """A term's mean, factor and gain."""
        if not sizes.is_scaled:
            return real(0), real(1), real(1)
        if sizes.is_tabulated and scaling.gain == 1:
            return scaling.table[column], scaling.table[sizes.terms + column], scaling.gain
        return convert_statistics(scaling, column)

    @device_function
    def mapping_of(scaling: Scaling, sizes: Sizes, column: int) -> Triple:
        """A column's center, residue and gain, with f[1] = (x - center - residue) * gain."""
        if not sizes.is_mapped:
            return real(0), real(0), real(1)
        if sizes.is_tabulated:
            table, at = scaling.table, 2 * sizes.terms * sizes.is_scaled + 3 * column
            return table[at], table[at + 1], table[at + 2]
        return convert_interval(scaling, sizes.features, column)

    @device_function
    def fill_table(buffers: Buffers, terms: int, features: int, column: int) -> None:
        scaling = with_gain(buffers, 1.0)
        table, at = scaling.table, 2 * terms + 3 * column
        if column < terms:
            table[column], table[terms + column], _ = convert_statistics(scaling, column)
        if column < features:
            table[at], table[at + 1], table[at + 2] = convert_interval(scaling, features, column)

    return ScalingFunctions(read_scaling, statistics_of, mapping_of, fill_table)


_fill_single, _fill_double = (scaling_functions(each).fill_table for each in ("float32", "float64"))


def prepare(terms: int, features: int, is_tabulated: int, buffers: Buffers) -> None:
    """The kernel. `terms` is 0 without statistics, and `features` is 0 without a domain."""
    findings, column = i32(0), u32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x)
    while column < max(terms, features):
        if column < terms:
            findings = i32(findings | _examine(buffers.means[column], buffers.stds[column]))
        if is_tabulated:
            _fill_single(buffers, terms, features, column)
            _fill_double(buffers, terms, features, column)
        column = u32(column + cuda.gridDim.x * cuda.blockDim.x)
    merged = 0
    for bit in (_EXCEEDS_FLOAT32, _NEEDS_GAIN, _FORBIDS_GAIN):
        merged |= bit * _any_in_block(findings & bit)
    if cuda.threadIdx.x == 0:
        buffers.findings[cuda.blockIdx.x] = merged
