"""CUDA tensors as operands of the kernels."""

import warnings
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from polycore.arrays.spaces import Space
from polycore.kernels.interface import Kernels

if TYPE_CHECKING:
    from polycore.kernels.cuda.driver import Gpu

_FLOAT_NAMES = {
    getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")
}
# The public way builds an object, which takes a fifth of a small call's time.
_current_stream = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)


class CudaSpace:
    """One device and one stream. It is also the `ArrayOwner` of its kernels' arrays."""

    def __init__(self, device: torch.device, gpu: "Gpu", stream: int) -> None:
        from polycore.kernels.cuda.launch import CudaKernels

        self._device = device
        self.kernels: Kernels = CudaKernels(gpu, stream, self)

    def empty(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        return like.new_empty(shape)

    def broadcast(self, array: Tensor, shape: tuple[int, ...]) -> Tensor:
        return array.expand(shape)

    def matmul(self, left: Tensor, right: Tensor, out: Tensor) -> Tensor:
        return torch.matmul(left, right, out=out)

    def check_memory(self, name: str, array: Tensor) -> None:
        if array.dtype not in _FLOAT_NAMES:
            raise TypeError(f"{name} has dtype {array.dtype}, expected floats of 16 to 64 bits")
        if array.device != self._device:
            raise ValueError(f"{name} is on {array.device}, expected that of x, {self._device}")

    def is_float64_vector(self, array: Tensor) -> bool:
        return array.dtype is torch.float64 and array.is_contiguous()

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)

    def address(self, array: Tensor) -> int:
        return array.data_ptr()

    def steps(self, matrix: Tensor) -> tuple[int, ...]:
        return matrix.stride()

    def dtype_name(self, array: Tensor) -> str:
        return _FLOAT_NAMES[array.dtype]

    def column_maxima(self, matrix: Tensor) -> Tensor:
        return matrix.amax(0)

    def to_host(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()


_space = lru_cache(maxsize=128)(CudaSpace)


def cuda_space(x: Tensor) -> Space | None:
    """The space of x's device and its current stream, or None if the kernels cannot run there."""
    device = x.device
    gpu = _working_gpu(device.index)
    return None if gpu is None else _space(device, gpu, _current_stream(device.index))


@cache
def _working_gpu(index: int) -> "Gpu | None":
    if torch.version.cuda is None:  # AMD's cards are called "cuda" too
        return None
    try:
        from polycore.kernels.cuda import driver, loading

        gpu = driver.open_gpu(index)
        loading.load_prepare(gpu)
    except Exception as error:  # each of NVIDIA's libraries raises types of its own
        cause = error.__cause__ if isinstance(error, ModuleNotFoundError) else None
        warnings.warn(
            f"polycore is using torch's own operations on GPU {index}, which are several times "
            f"slower than its CUDA kernels. Those failed with: {cause or error}\n"
            "For this build of torch they come with: "
            f'pip install "polycore-features[cu{torch.version.cuda.partition(".")[0]}]"',
            stacklevel=2,
        )
        return None
    return gpu
