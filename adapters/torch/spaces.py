"""Tensors as operands of the kernels."""

import math
import warnings
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from polycore.adapters.torch import context
from polycore.arrays.gpu_space import GpuSpace
from polycore.arrays.spaces import HOST, Space
from polycore.kernels.cpu.threads import thread_limit
from polycore.terms.plan import Plan

_DTYPE_NAMES = {
    getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")
}
_HUGE_PAGE_VALUES = 2**20
_SMALL_WORK = 2**16


class _Exported:
    """`Tensor.numpy()` would forbid resizing the tensor ever after; `__dlpack__` is slow."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self.tensor)


def _as_array(operand: Any) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    if operand.dtype is torch.bfloat16:  # which NumPy lacks
        operand = operand.view(torch.int16)
    return np.from_dlpack(_Exported(operand))


class _CpuSpace:
    most_fused_outputs, block_size = HOST.most_fused_outputs, HOST.block_size
    xp: Any = torch

    def empty(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if math.prod(shape) < _HUGE_PAGE_VALUES:
            return like.new_empty(*shape)
        # NumPy asks the system for huge pages, which are several times faster to fill.
        return torch.from_numpy(np.empty(shape, f"i{like.itemsize}")).view(like.dtype)

    def launch(self, kernel: str, plan: Plan, scaling: Any, *operands: Any) -> Any:
        arrays = [*map(_as_array, operands)]
        if len(arrays[0]) * plan.n_terms < _SMALL_WORK:
            return HOST.launch(kernel, plan, scaling, *arrays)
        with thread_limit(torch.get_num_threads()):
            return HOST.launch(kernel, plan, scaling, *arrays)


class _CudaSpace(GpuSpace):
    xp: Any = torch

    def __init__(self, device: int, stream: int) -> None:
        super().__init__(device, stream)
        self._device = device

    def empty(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        return like.new_empty(*shape)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)

    def address(self, array: Tensor) -> int:
        return array.data_ptr()

    def describe(self, matrix: Tensor) -> tuple[int, int, int]:
        return matrix.data_ptr(), *matrix.stride()  # type: ignore[return-value]

    def dtype_name(self, array: Tensor) -> str:
        return _DTYPE_NAMES[array.dtype]

    def to_host(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()


_CPU = _CpuSpace()
_cuda_space = lru_cache(maxsize=128)(_CudaSpace)


def space_of(x: Tensor) -> Space:
    if x.is_cpu:
        return _CPU
    device = x.get_device()
    return _cuda_space(device, context.current_stream(device))


@cache
def has_cuda_kernels() -> bool:
    if torch.version.cuda is None:  # AMD's cards are called "cuda" too
        return False
    if find_spec("numba_cuda") is not None:
        return True
    extra = f"cu{torch.version.cuda.partition('.')[0]}"
    warnings.warn(
        f"polycore is using torch's own operations on this GPU. Install "
        f"polycore-features[{extra}] for its CUDA kernels, which are several times faster.",
        stacklevel=2,
    )
    return False
