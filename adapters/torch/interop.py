"""Running the kernels on tensors."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from polycore import derivatives, operations
from polycore.adapters.torch import context
from polycore.adapters.torch.expansions import TensorExpansion, plan_of
from polycore.arrays.spaces import HostSpace, Space
from polycore.derivatives import Call
from polycore.kernels.cpu.threads import thread_limit
from polycore.kernels.interface import Array, Direction, Intervals, Statistics, Terms

_STRIDED, _BFLOAT16 = torch.strided, torch.bfloat16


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


@context.constant_to_the_compiler
def has_kernels(device: torch.device) -> bool:
    return _has_kernels(device)


@cache
def _has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and space_of(torch.empty(0, device=device)) is not None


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
    if context.is_wrapped(tensor):  # by a transform that has ended, as in the result of `vjp`
        tensor = tensor.detach()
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


def run(expansion: TensorExpansion, call: Call, with_weights: bool = False) -> Any:
    """The call's result. A gradient by x can bring that by the weights too, as a pair."""
    if context.is_watched_by_dynamo():
        return torch.compiler.disable(run)(expansion, call, with_weights)
    by, x, weights, cotangent, directions = call
    if (space := space_of(x)) is None:
        raise ValueError(f"x is on {x.device}, where polycore's kernels cannot run")
    if not (dtype := x.dtype).is_floating_point:  # a 16-bit integer would pass for bfloat16
        raise TypeError(f"x has dtype {dtype}, expected floats")
    key, domain, statistics, _ = expansion
    if domain and domain.memo is None:
        domain = Intervals(as_array(space, domain.ends))
    if statistics and statistics.memo is None:
        statistics = Statistics(as_array(space, statistics.means), as_array(space, statistics.stds))
    plan = plan_of(key)
    arrays = Call(
        by,
        as_array(space, x),
        None if weights is None else as_array(space, weights),
        None if cotangent is None else as_array(space, cotangent),
        directions and tuple([Direction(as_array(space, v), order) for v, order in directions]),
    )
    with thread_limit(torch.get_num_threads()):
        if not with_weights:
            return _as_tensor(derivatives.run(space, plan, statistics, arrays, domain), dtype)
        terms = Terms(plan, arrays.x, statistics, arrays.directions, domain)
        pair = operations.evaluate_gradients(space, terms, arrays.weights, arrays.cotangent)
    return _as_tensor(pair[0], dtype), _as_tensor(pair[1], dtype)
