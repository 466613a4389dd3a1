"""CuPy arrays, and through CuPy any other array with `__cuda_array_interface__`."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from polycore.arrays.dtypes import HALVES, float_dtype
from polycore.arrays.numpy_input import is_on_gpu
from polycore.extras import requires
from polycore.kernels.cuda import driver
from polycore.kernels.cuda.launch import CudaKernels
from polycore.kernels.interface import Kernels

with requires("cu13", "cu12"):
    import cupy


@cache
def _name(dtype: np.dtype) -> str:
    """The name of a dtype, which NumPy would work out anew on every call."""
    return dtype.name


def _check_place(name: str, array: cupy.ndarray) -> None:
    """Refuses another device, and misalignment, which would end this process's use of the GPU."""
    if not array.size:
        return
    if array.device.id != (current := cupy.cuda.runtime.getDevice()):
        raise ValueError(
            f"{name} is on GPU {array.device.id}, expected CuPy's current device, "
            f"GPU {current}; make the call inside `with x.device:`"
        )
    offsets = array.data.ptr
    for length, stride in zip(array.shape, array.strides, strict=True):
        offsets |= stride if length > 1 else 0
    if offsets % array.itemsize:
        raise ValueError(
            f"{name} starts at {array.data.ptr:#x} with strides {array.strides}, "
            f"expected multiples of its item size, {array.itemsize}"
        )


def floats(name: str, value: Any) -> cupy.ndarray:
    """`value` as a CuPy array of floats, copied only if it must be."""
    if not is_on_gpu(value):
        raise ValueError(f"{name} is on the CPU, but x is on a GPU; expected one device")
    if not isinstance(value, cupy.ndarray):
        if value.__cuda_array_interface__.get("mask") is not None:
            raise ValueError(f"{name} has a mask, expected none")
        value = cupy.asarray(value)
    _check_place(name, value)
    return value.astype(float_dtype(name, value.dtype), copy=False)


class _CupyOwner(NamedTuple):
    gpu: driver.Gpu
    stream: int

    def allocate(self, shape: tuple[int, ...], dtype: str) -> cupy.ndarray:
        array = cupy.empty(shape, dtype)
        self.gpu.keep_if_captured(self.stream, array)  # CuPy's pool, unlike torch's, would reuse it
        return array

    def address(self, array: cupy.ndarray) -> int:
        return array.data.ptr

    def steps(self, matrix: cupy.ndarray) -> tuple[int, int]:
        row_stride, column_stride = matrix.strides
        return row_stride // matrix.itemsize, column_stride // matrix.itemsize

    def dtype_name(self, array: cupy.ndarray) -> str:
        return _name(array.dtype)

    def column_maxima(self, matrix: cupy.ndarray) -> cupy.ndarray:
        return matrix.max(0)

    def to_host(self, array: cupy.ndarray) -> np.ndarray:
        return array.get()


class CupySpace:
    """CuPy's current device and stream."""

    def __init__(self) -> None:
        gpu, stream = driver.open_gpu(cupy.cuda.runtime.getDevice()), cupy.cuda.get_current_stream()
        self.kernels: Kernels = CudaKernels(gpu, stream.ptr, _CupyOwner(gpu, stream.ptr))

    def empty(self, shape: tuple[int, ...], like: cupy.ndarray) -> cupy.ndarray:
        return cupy.empty(shape, like.dtype)

    def broadcast(self, array: cupy.ndarray, shape: tuple[int, ...]) -> cupy.ndarray:
        return cupy.broadcast_to(array, shape)

    def matmul(self, left: cupy.ndarray, right: cupy.ndarray, out: cupy.ndarray) -> cupy.ndarray:
        return cupy.matmul(left, right, out=out)

    def check_memory(self, name: str, array: cupy.ndarray) -> None:
        if _name(array.dtype) not in (*HALVES, "float32", "float64"):
            raise TypeError(f"{name} has dtype {array.dtype}, expected floats")
        _check_place(name, array)

    def is_float64_vector(self, array: cupy.ndarray) -> bool:
        return array.dtype.char == "d" and array.flags.c_contiguous
