"""Running the kernels on tensors."""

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

_SMALL_WORK = 2**14  # inputs times terms, below which no kernel would start a thread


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

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: object) -> object:
        return to_dlpack(self.tensor)


def as_array(space: Space, tensor: Tensor) -> Array:
    """An array of the space, with the values that the tensor stands for in real memory."""
    if tensor.layout is not torch.strided:  # a sparse gradient
        tensor = tensor.to_dense()
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor.data_ptr() <= 8 * tensor.storage_offset() and tensor.numel():
        if not context.is_zero_tensor(tensor):
            raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no memory to read")
        tensor = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    if space is not CPU:
        return tensor.detach()
    if tensor.dtype is torch.bfloat16:  # which NumPy lacks
        tensor = tensor.view(torch.int16)
    return np.from_dlpack(_Exported(tensor))  # type: ignore[arg-type]


def _as_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    if isinstance(array, Tensor):
        return array
    tensor = torch.from_numpy(array)
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor


@context.hidden_from_dynamo
def run(
    plan: Plan, statistics: Statistics | None, call: Call, with_weights: bool = False
) -> list[Tensor]:
    """The call's result. A gradient by x can bring that by the weights, from the same pass."""
    by, x, weights, cotangent, directions = call
    if (space := space_of(x)) is None:
        raise ValueError(f"x is on {x.device}, where polycore's kernels cannot run")
    if not x.is_floating_point():  # a 16-bit integer would pass for bfloat16
        raise TypeError(f"x has dtype {x.dtype}, expected floats")
    if statistics is not None:
        statistics = Statistics(as_array(space, statistics[0]), as_array(space, statistics[1]))
    arrays = Call(
        by,
        as_array(space, x),
        None if weights is None else as_array(space, weights),
        None if cotangent is None else as_array(space, cotangent),
        directions and tuple([Direction(as_array(space, v), order) for v, order in directions]),
    )
    if x.numel() * plan.n_terms < _SMALL_WORK:
        results = _results(space, plan, statistics, arrays, with_weights)
    else:
        with thread_limit(torch.get_num_threads()):
            results = _results(space, plan, statistics, arrays, with_weights)
    return [_as_tensor(each, x.dtype) for each in results]


def _results(
    space: Space, plan: Plan, statistics: Statistics | None, call: Call, with_weights: bool
) -> tuple[Array, ...]:
    if not with_weights:
        return (derivatives.run(space, plan, statistics, call),)
    terms = Terms(plan, call.x, statistics, call.directions)
    return operations.evaluate_gradients(space, terms, call.weights, call.cotangent)
