"""Running the kernels on tensors."""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from polycore import derivatives, operations
from polycore.adapters.torch import context
from polycore.arrays.spaces import HostSpace, Space
from polycore.derivatives import Call
from polycore.kernels.cpu.threads import thread_limit
from polycore.kernels.interface import Array, Direction, Statistics, Terms
from polycore.terms.plan import Plan

_STRIDED, _BFLOAT16, _FLOAT64 = torch.strided, torch.bfloat16, torch.float64
_FEW_TERMS = 1024


class _CpuSpace(HostSpace):
    """CPU tensors, seen as NumPy arrays."""

    def matmul(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> np.ndarray:
        # NumPy's BLAS would spin threads of its own beside torch's.
        torch.matmul(torch.from_dlpack(left), torch.from_dlpack(right), out=torch.from_numpy(out))
        return out


CPU = _CpuSpace()


def space_of(x: Tensor) -> Space | None:
    """None on a device without kernels."""
    if x.is_cpu:
        return CPU
    if not x.is_cuda:
        return None
    from polycore.adapters.torch.cuda import cuda_space

    return cuda_space(x)


class _Exported:
    """`Tensor.numpy()` would forbid resizing the tensor ever after; `__dlpack__` is slow."""

    __slots__ = ("tensor",)
    tensor: Tensor

    def __dlpack__(self, **_: object) -> object:
        return to_dlpack(self.tensor)


def as_array(space: Space, tensor: Tensor) -> Array:
    """An array of the space, with the values that the tensor stands for in real memory."""
    if tensor.layout is not _STRIDED:  # a sparse gradient
        tensor = tensor.to_dense()
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor.data_ptr() <= 8 * tensor.storage_offset() and tensor.numel():
        if not context.is_zero_tensor(tensor):
            raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no memory to read")
        tensor = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    if space is not CPU:
        return tensor.detach()
    exported = _Exported()
    exported.tensor = tensor.view(torch.int16) if tensor.dtype is _BFLOAT16 else tensor
    return np.from_dlpack(exported)  # type: ignore[arg-type]


def _as_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    if type(array) is not np.ndarray:
        return array
    tensor = torch.from_numpy(array)
    return tensor.view(dtype) if dtype is _BFLOAT16 else tensor


def snapshot(statistics: Statistics) -> Statistics:
    """Copies for a backward pass, since the statistics may be updated before it runs."""
    means, stds, memo = statistics
    return Statistics(means.clone(), stds.clone(), {}) if memo is None else statistics


def recall(statistics: Statistics, n_terms: int) -> Statistics | None:
    """A snapshot, found by its values if they are few and on the CPU. None if they change nothing.

    Copying and converting them anew would be a third of a small call.
    """
    means, stds, _ = statistics
    if n_terms > _FEW_TERMS or space_of(means) is not CPU:
        return statistics
    first, second, size = means.data_ptr(), stds.data_ptr(), 8 * n_terms
    is_whole = means.dtype is stds.dtype is _FLOAT64 and means.shape == stds.shape == (n_terms,)
    is_offset = means.storage_offset() or stds.storage_offset()
    if is_offset or not (is_whole and stds.is_cpu and first and second):
        return statistics
    return _snapshot_of(ctypes.string_at(first, size), ctypes.string_at(second, size))


@lru_cache(maxsize=64)
def _snapshot_of(means: bytes, stds: bytes) -> Statistics | None:
    arrays = Statistics(np.frombuffer(means), np.frombuffer(stds), {})
    if not arrays.means.any() and (arrays.stds == 1).all():
        return None
    first, second = (lasting_tensor(each.copy()) for each in arrays[:2])
    return Statistics(first, second, {CPU: arrays})


def lasting_tensor(array: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """A constant that can outlive the mode or the transform that it was made in."""
    with torch.inference_mode(False):
        return torch.func.debug_unwrap(torch.from_numpy(array).to(device))


def run(plan: Plan, statistics: Statistics | None, call: Call, with_weights: bool = False) -> Any:
    """The call's result. A gradient by x can bring that by the weights too, as a pair."""
    if context.is_watched_by_dynamo():
        return torch.compiler.disable(run)(plan, statistics, call, with_weights)
    by, x, weights, cotangent, directions = call
    if (space := space_of(x)) is None:
        raise ValueError(f"x is on {x.device}, where polycore's kernels cannot run")
    if not (dtype := x.dtype).is_floating_point:  # a 16-bit integer would pass for bfloat16
        raise TypeError(f"x has dtype {dtype}, expected floats")
    if statistics is not None:
        means, stds, memo = statistics
        held = memo and memo.get(space)
        statistics = held or Statistics(as_array(space, means), as_array(space, stds))
    arrays = Call(
        by,
        as_array(space, x),
        None if weights is None else as_array(space, weights),
        None if cotangent is None else as_array(space, cotangent),
        directions and tuple([Direction(as_array(space, v), order) for v, order in directions]),
    )
    with thread_limit(torch.get_num_threads()):
        if not with_weights:
            return _as_tensor(derivatives.run(space, plan, statistics, arrays), dtype)
        terms = Terms(plan, arrays.x, statistics, arrays.directions)
        pair = operations.evaluate_gradients(space, terms, arrays.weights, arrays.cotangent)
    return _as_tensor(pair[0], dtype), _as_tensor(pair[1], dtype)
