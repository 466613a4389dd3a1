"""Statistics as the CUDA kernels read them, and the arithmetic that their values need.

Every block looks through the statistics as it starts, so the host never has to. Where that would
cost too much, `tabulate` runs first and leaves its *findings*, and the statistics as tables.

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
f32, i32 = np.float32, np.int32


class Scaling(NamedTuple):
    means: Pointer
    stds: Pointer
    table: Pointer  # rows of means and factors; in float64 also of the factors that go with GAIN
    gain: float


@device_function
def _examine(mean: float, std: float) -> np.int32:
    return i32(
        _exceeds_float32(mean, std, USUAL_LOSS) * _EXCEEDS_FLOAT32
        | _needs_gain(std) * _NEEDS_GAIN
        | _forbids_gain(std) * _FORBIDS_GAIN
    )


@device_function
def _in_block(findings: np.int32, bit: int) -> bool:
    """Whether any thread has found that. It is a barrier."""
    return cuda.syncthreads_or(i32(findings & bit)) != 0


def tabulate(terms: int, buffers: Buffers) -> None:
    """The kernel that saves a large job from examining and converting the statistics per tile."""
    findings, single, double = i32(0), buffers.single_table, buffers.double_table
    column = u32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x)
    while column < u32(terms):
        mean, std = buffers.means[column], buffers.stds[column]
        single[column], single[terms + column] = f32(mean), f32(1) / f32(std)
        double[column], double[terms + column] = mean, 1 / std
        double[2 * terms + column] = 1 / (std * GAIN)
        findings = i32(findings | _examine(mean, std))
        column = u32(column + cuda.gridDim.x * cuda.blockDim.x)
    merged = 0
    for bit in (_EXCEEDS_FLOAT32, _NEEDS_GAIN, _FORBIDS_GAIN):
        merged |= bit * _in_block(findings, bit)
    if cuda.threadIdx.x == 0:
        buffers.findings[cuda.blockIdx.x] = merged


@device_function
def _findings(buffers: Buffers, sizes: Sizes) -> np.int32:
    """This thread's share of them."""
    findings, at = i32(0), u32(cuda.threadIdx.x)
    if sizes.tabulators:
        return buffers.findings[at] if at < sizes.tabulators else findings
    while at < u32(sizes.terms):
        findings = i32(findings | _examine(buffers.means[at], buffers.stds[at]))
        at = u32(at + sizes.threads)
    return findings


@device_function
def needs_float64(buffers: Buffers, sizes: Sizes) -> bool:
    return _in_block(_findings(buffers, sizes), _EXCEEDS_FLOAT32)


@device_function
def single_scaling(buffers: Buffers, sizes: Sizes) -> Scaling:
    return Scaling(buffers.means, buffers.stds, buffers.single_table, f32(1))  # type: ignore[arg-type]


@device_function
def double_scaling(buffers: Buffers, sizes: Sizes) -> Scaling:
    gain = 1.0
    if sizes.is_scaled:
        findings = _findings(buffers, sizes)
        if _in_block(findings, _NEEDS_GAIN) and not _in_block(findings, _FORBIDS_GAIN):
            gain = GAIN
    return Scaling(buffers.means, buffers.stds, buffers.double_table, gain)


@cache
def statistics_reader(dtype: str) -> Callable[[Scaling, Sizes, int], tuple[float, float, float]]:
    real = number_type(dtype)

    @device_function
    def statistics_of(scaling: Scaling, sizes: Sizes, column: int) -> tuple[float, float, float]:
        """A column's mean, factor and gain."""
        gain = scaling.gain
        if sizes.tabulators:
            factors = sizes.terms if gain == 1 else 2 * sizes.terms
            return scaling.table[column], scaling.table[factors + column], gain
        if sizes.is_scaled:
            return real(scaling.means[column]), real(1) / (real(scaling.stds[column]) * gain), gain
        return real(0), real(1), gain

    return statistics_of
