"""The real CUDA kernels and launch code on NumPy arrays, under Numba's CUDA simulator.

Blocks are tiny and odd, shared memory is small, and every access is checked for `tests.hazards`.
"""

import contextlib
import ctypes
import operator
from types import SimpleNamespace
from unittest import mock

import numpy as np
from numba import cuda
from numba.cuda.simulator import kernel as simulated
from numba.cuda.simulator import kernelapi

from polycore.arrays.gpu_space import GpuSpace
from polycore.arrays.spaces import HostSpace
from tests.hazards import Monitor, Watched

# The simulator's own device functions swap module globals in every thread, which is a race.
with mock.patch.object(cuda, "jit", lambda **_: lambda function: function):
    from polycore.kernels.cuda import launch, sweeps, tiles

# Low enough for the tests to run both the general and the specialized kernels.
launch.SPECIALIZED_WORK = 150
kernelapi.FakeCUDAModule.ldcs = staticmethod(operator.getitem)
_bounds = {}


def _register(array):
    _bounds[array.ctypes.data] = np.lib.array_utils.byte_bounds(array)
    return array.ctypes.data


def _pointer(monitor, address, dtype):
    low, high = _bounds[address] if address else (0, 0)
    memory = (ctypes.c_char * (high - low)).from_address(low) if high > low else b""
    values = np.frombuffer(memory, dtype)
    return Watched(monitor, values, (address - low) // values.itemsize)


def _argument(monitor, description, words):
    if description is int:
        return np.int64(next(words))
    if isinstance(description, str):
        return _pointer(monitor, next(words), description)
    members = [_argument(monitor, member, words) for member in description]
    return getattr(description, "_make", tuple)(members)


class SimulatedGpu:
    processors = 1

    def __init__(self, threads, shared_bytes):
        self.threads, self.shared_bytes = threads, shared_bytes

    def upload(self, arrays):
        copies = [array.copy() for array in arrays]
        return SimpleNamespace(copies=copies, addresses=tuple(map(_register, copies)))

    def load(self, kernel, parameters):
        return kernel, parameters

    def launch(self, function, grid, threads, shared, stream, words):
        kernel, parameters = function
        assert shared <= self.shared_bytes
        remaining, monitor = iter(words), Monitor()
        arguments = _argument(monitor, parameters, remaining)
        assert not list(remaining)
        shared_array = kernelapi.FakeCUDAShared.array

        def run_thread():
            tiles.cuda = sweeps.cuda = simulated._get_kernel_context()
            with np.errstate(all="ignore"):
                kernel(*arguments)

        def watched_array(self, shape, dtype, alignment):
            return Watched(monitor, shared_array(self, shape, np.dtype(dtype)), is_shared=True)

        with (
            mock.patch.object(kernelapi.FakeCUDAShared, "array", watched_array),
            mock.patch.object(kernelapi.FakeCUDAModule, "syncthreads", monitor.barrier),
        ):
            simulated.FakeCUDAKernel(run_thread, device=False)[grid, threads, 0, shared]()
        monitor.check_barriers(threads)


class SimulatedSpace(GpuSpace, HostSpace):
    def __init__(self, threads=3, shared_bytes=8192):
        self._kernels, self.gpu, self.stream = launch, SimulatedGpu(threads, shared_bytes), 0

    def empty(self, shape, like):
        return np.full(shape, np.nan, like.dtype)

    def allocate(self, shape, dtype):
        return np.full(shape, np.nan, dtype)

    def address(self, array):
        return _register(array)

    def describe(self, matrix):
        return _register(matrix), *(stride // matrix.itemsize for stride in matrix.strides)

    def dtype_name(self, array):
        return array.dtype.name

    def to_host(self, array):
        return array


@contextlib.contextmanager
def tensors_on(gpu):
    """The torch adapter takes every tensor for one on `gpu`, and goes its CUDA route."""
    import torch

    from polycore.adapters.torch import context, routing, spaces
    from polycore.arrays import gpu_space

    def data_ptr(tensor):
        storage, address = tensor.untyped_storage(), super(torch.Tensor, tensor).data_ptr()
        _bounds[address] = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        return address

    with (
        mock.patch.multiple(
            torch.Tensor, is_cpu=False, is_cuda=True, data_ptr=data_ptr, get_device=lambda _: "cpu"
        ),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
        mock.patch.object(context, "current_stream", lambda device: 0),
        mock.patch.object(routing, "has_cuda_kernels", lambda: True),
        mock.patch.object(gpu_space, "_back_end", lambda: (launch, lambda device: gpu)),
        mock.patch.object(spaces, "_cuda_space", spaces._CudaSpace),
    ):
        yield
