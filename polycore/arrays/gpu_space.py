"""What the CUDA kernels need from the library that owns the arrays."""

from abc import ABC, abstractmethod
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from polycore.arrays.spaces import Array
from polycore.terms.plan import Plan


class GpuScaling(NamedTuple):
    """Standardization that a framework already holds on the GPU, as two float64 vectors."""

    means_address: int
    stds_address: int
    needs_float64: bool

    def addresses(self, gpu: Any) -> tuple[int, int]:
        return self.means_address, self.stds_address


class GpuSpace(ABC):
    """One device and one stream. Arrays come from the owner's allocator."""

    most_fused_outputs = 8
    block_size = 2**24

    def __init__(self, device: int, stream: int) -> None:
        self._kernels, open_gpu = _back_end()
        self.gpu, self.stream = open_gpu(device), stream

    def launch(self, kernel: str, plan: Plan, scaling: Any, *operands: Array) -> Any:
        return getattr(self._kernels, kernel)(self, plan, scaling, *operands)

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def describe(self, matrix: Array) -> tuple[int, int, int]:
        """The address, and both strides in elements."""

    @abstractmethod
    def dtype_name(self, array: Array) -> str: ...

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray: ...


@cache
def _back_end() -> tuple[Any, Any]:
    from polycore.kernels.cuda import launch  # isort: skip  # first: it names the missing extra
    from polycore.kernels.cuda import driver

    return launch, driver.open_gpu
