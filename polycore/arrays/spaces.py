"""Where arrays live. A space allocates one library's arrays on one device, and has its kernels."""

import math
from typing import Protocol

import numpy as np

from polycore.arrays import memory
from polycore.arrays.dtypes import USUAL_DTYPES
from polycore.kernels.cpu.launch import CpuKernels
from polycore.kernels.cpu.simd.storage import STORED_TYPES
from polycore.kernels.interface import Array, Kernels

CPU_KERNELS = CpuKernels()
_FLOAT64 = np.dtype(np.float64)


class Space(Protocol):
    kernels: Kernels

    def empty(self, shape: tuple[int, ...], like: Array) -> Array:
        """A contiguous array with the dtype of `like`."""

    def broadcast(self, array: Array, shape: tuple[int, ...]) -> Array: ...

    def matmul(self, left: Array, right: Array, out: Array) -> Array: ...

    def check_memory(self, name: str, array: Array) -> None:
        """Raises unless the kernels can read this array where it lies: dtype, device, strides."""

    def is_float64_vector(self, array: Array) -> bool:
        """Whether it is float64 and contiguous."""


class HostSpace:
    """NumPy arrays."""

    kernels: Kernels = CPU_KERNELS

    def empty(self, shape: tuple[int, ...], like: np.ndarray) -> np.ndarray:
        if math.prod(shape) < memory.FEW_ITEMS:  # as below, with one call less for a single row
            return np.empty(shape, like.dtype)
        return memory.empty(shape, like.dtype)

    def broadcast(self, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(array, shape)

    def matmul(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> np.ndarray:
        return np.matmul(left, right, out=out)

    def check_memory(self, name: str, array: np.ndarray) -> None:
        dtype = array.dtype
        if dtype not in USUAL_DTYPES and not (dtype.name in STORED_TYPES and dtype.isnative):
            raise TypeError(f"{name} has dtype {dtype}, expected floats in native byte order")
        if not array.flags.aligned:
            raise ValueError(f"{name} is not aligned to the size of its items; pass a copy")

    def is_float64_vector(self, array: np.ndarray) -> bool:
        return array.dtype == _FLOAT64 and array.flags.c_contiguous


HOST = HostSpace()
