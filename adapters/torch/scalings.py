"""Two tensors of statistics as the kernels take them, and the arithmetic that their values need.

Anyone may write to the tensors: averaged and distributed models do. On the CPU every call compares
the values. Reading a GPU waits for it, so there they are read only after torch has counted a write.
"""

import ctypes
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from polycore.statistics.scaling import Scaling, Watch
from torch import Tensor

from polycore.adapters.torch import context
from polycore.arrays.gpu_space import GpuScaling

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class _Reading(NamedTuple):
    writes: tuple[Any, Any]
    scaling: GpuScaling
    storages: list[Any]  # weak references, which end the reading before an address is reused


_readings: dict[tuple[int, int], _Reading] = {}


def on_host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()


def is_readable(statistic: Tensor) -> bool:
    """False if a user or a tracer has put something else in place of a layer's own buffer."""
    return (
        type(statistic) in PLAIN_TYPES
        and statistic.dtype is torch.float64
        and statistic.is_contiguous()
    )


def scaling_of(means: Tensor, stds: Tensor) -> Scaling | GpuScaling | None:
    """From readable tensors of one size. None if they are known to change nothing."""
    addresses = means.data_ptr(), stds.data_ptr()
    if means.is_cpu:
        return _watch(*addresses, means.nbytes)()
    reading = _readings.get(addresses)
    if reading and reading.writes == (context.count_writes(means), context.count_writes(stds)):
        return reading.scaling
    cannot_read = (
        torch.cuda.is_current_stream_capturing()
        or context.count_dispatch_modes()
        or context.is_transforming()
    )
    if cannot_read:
        return GpuScaling(*addresses, True)
    is_needed = read_precision(means, stds)
    remember_precision(means, stds, is_needed)
    return GpuScaling(*addresses, is_needed)


@lru_cache(maxsize=32)
def _watch(means: int, stds: int, size: int) -> Callable[[], Scaling | None]:
    """It reads these addresses only when called, so only while tensors are there."""
    return partial(Watch().current, *map((ctypes.c_char * size).from_address, (means, stds)))


def read_precision(means: Tensor, stds: Tensor) -> bool:
    """Whether they need float64. It waits for a GPU."""
    return Scaling(on_host(means), on_host(stds)).needs_float64


def remember_precision(means: Tensor, stds: Tensor, is_needed: bool) -> None:
    """Spares later calls a reading, until the next write."""
    means, stds = map(torch.func.debug_unwrap, (means, stds))
    if means.is_cuda and is_readable(means) and is_readable(stds):
        addresses = means.data_ptr(), stds.data_ptr()
        forget = partial(_readings.pop, addresses)
        _readings[addresses] = _Reading(
            (context.count_writes(means), context.count_writes(stds)),
            GpuScaling(*addresses, is_needed),
            [weakref.ref(each.untyped_storage(), forget) for each in (means, stds)],
        )


def present_precision(means: Tensor, stds: Tensor, noted: bool) -> bool:
    """Whether any two tensors need float64; `noted` if they have no values to go by."""
    means, stds = map(torch.func.debug_unwrap, (means, stds))
    if not (
        is_readable(means)
        and is_readable(stds)
        and (means.is_cpu or means.is_cuda)
        and (means.device, means.nbytes) == (stds.device, stds.nbytes)
    ):
        return noted
    scaling = scaling_of(means, stds)
    return bool(scaling and scaling.needs_float64)
