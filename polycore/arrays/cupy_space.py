"""CuPy arrays, and through CuPy any other array with `__cuda_array_interface__`."""

from typing import Any

import numpy as np

from polycore.arrays.gpu_space import GpuSpace
from polycore.arrays.spaces import Array, HostSpace, float_dtype, is_on_gpu
from polycore.extras import requires

with requires("cu13 or cu12"):
    import cupy


class CupySpace(GpuSpace, HostSpace):
    """CuPy's current device and stream. CuPy mirrors NumPy, so the host's checks apply."""

    xp = cupy

    def __init__(self) -> None:
        self._device = cupy.cuda.runtime.getDevice()
        super().__init__(self._device, cupy.cuda.get_current_stream().ptr)

    def floats(self, name: str, value: Any) -> Array:
        if not is_on_gpu(value):
            raise ValueError(f"{name} is on the CPU, but x is on a GPU; expected one device")
        if not isinstance(value, cupy.ndarray):
            if value.__cuda_array_interface__.get("mask") is not None:
                raise ValueError(f"{name} has a mask, expected none")
            value = cupy.asarray(value)
        self._check_device(name, value)
        return value.astype(float_dtype(name, value.dtype), copy=False)

    def check_out(self, out: Any, x: Array) -> None:
        super().check_out(out, x)
        self._check_device("out", out)

    def _check_device(self, name: str, array: Array) -> None:
        if array.size and array.device.id != self._device:
            raise ValueError(
                f"{name} is on GPU {array.device.id}, expected CuPy's current device, "
                f"GPU {self._device}; make the call inside `with x.device:`"
            )

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        return cupy.empty(shape, dtype)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def describe(self, matrix: Array) -> tuple[int, int, int]:
        row_stride, column_stride = matrix.strides
        return matrix.data.ptr, row_stride // matrix.itemsize, column_stride // matrix.itemsize

    def dtype_name(self, array: Array) -> str:
        return array.dtype.name

    def to_host(self, array: Array) -> np.ndarray:
        return array.get()
