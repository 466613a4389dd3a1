"""The real CUDA kernels and launch code on host memory, under Numba's CUDA simulator.

Importing this replaces the driver and CuPy. Blocks are tiny and odd, shared memory is small, and
every access is checked for `tests.hazards`.
"""

import contextlib
import ctypes
import functools
import operator
import sys
import weakref
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
from numba import cuda
from numba.cuda.simulator import kernel as simulated
from numba.cuda.simulator import kernelapi

from tests.hazards import Monitor, Watched

# The simulator's own device functions swap module globals in every thread, which is a race.
with mock.patch.object(cuda, "jit", lambda **_: lambda function: function):
    from polycore.kernels.cuda import driver, jobs, launch, toolkit  # noqa: F401

_DEVICE_MODULES = [
    module
    for name, module in sys.modules.items()
    if name.startswith("polycore.kernels.cuda.") and getattr(module, "cuda", None) is cuda
    if module is not toolkit
]
# Low enough for the tests to run both the general and the specialized kernels.
jobs.SPECIALIZED_WORK, jobs.MOST_UNTABULATED_TERMS = 150, 24
kernelapi.FakeCUDAModule.ldcs = staticmethod(operator.getitem)
_bounds, _graphs = {}, {}


def _register(array):
    _bounds[array.ctypes.data] = np.lib.array_utils.byte_bounds(array)
    return array.ctypes.data


def _pointer(monitor, address, dtype):
    low, high = _bounds[address] if address else (0, 0)
    memory = (ctypes.c_char * (high - low)).from_address(low) if high > low else b""
    values = np.frombuffer(memory, dtype, len(memory) // np.dtype(dtype).itemsize)
    return Watched(monitor, values, (address - low) // values.itemsize)


def _argument(monitor, description, words):
    if isinstance(description, int):
        return np.int64(next(words))
    if isinstance(description, str):
        return _pointer(monitor, next(words), description)
    members = [_argument(monitor, member, words) for member in description]
    return getattr(description, "_make", tuple)(members)


class _Upload:
    def __init__(self, arrays):
        self._copies = {name: _empty(each.shape, each.dtype) for name, each in arrays.items()}
        self.addresses = {name: _register(copy) for name, copy in self._copies.items()}
        for name, each in arrays.items():
            self._copies[name][...] = each


class SimulatedGpu:
    processors = 1
    keep_if_captured = driver.Gpu.keep_if_captured

    def __init__(self, threads, shared_bytes):
        self.threads, self.shared_bytes, self._captured = threads, shared_bytes, {}

    def upload(self, arrays):
        return _Upload(arrays)

    def load(self, kernel, parameters):
        return kernel, parameters

    def launch(self, function, grid, threads, shared, stream, words):
        if stream in _graphs:
            _graphs[stream].append((function, grid, threads, shared, 0, words))
            return
        kernel, parameters = function
        assert shared <= self.shared_bytes
        remaining, monitor = iter(words), Monitor()
        arguments = _argument(monitor, parameters, remaining)
        assert not list(remaining)
        shared_array = kernelapi.FakeCUDAShared.array

        def run_thread():
            for module in _DEVICE_MODULES:
                module.cuda = simulated._get_kernel_context()
            with np.errstate(all="ignore"):
                kernel(*arguments)

        def watched_array(self, shape, dtype, alignment):
            return Watched(monitor, shared_array(self, shape, np.dtype(dtype)), is_shared=True)

        with (
            mock.patch.object(kernelapi.FakeCUDAShared, "array", watched_array),
            mock.patch.object(kernelapi.FakeCUDAModule, "syncthreads", monitor.barrier),
            mock.patch.object(kernelapi.FakeCUDAModule, "syncthreads_or", monitor.barrier_or),
        ):
            simulated.FakeCUDAKernel(run_thread, device=False)[grid, threads, 0, shared]()
        monitor.check_barriers(threads)


# A device's index is its (threads in a block, bytes of shared memory).
driver.open_gpu = functools.cache(lambda device: SimulatedGpu(*device))
_current = SimpleNamespace(device=None, stream=0)


@contextlib.contextmanager
def using(device):
    """Makes that device the current one, and yields its `SimulatedGpu`."""
    with mock.patch.object(_current, "device", device):
        yield driver.open_gpu(device)


@contextlib.contextmanager
def capturing():
    """Records the launches within in place of running them, and yields what replays them."""
    launches, statuses = [], driver.driver.CUstreamCaptureStatus
    gpu = driver.open_gpu(_current.device)

    def replay():
        for arguments in launches:
            gpu.launch(*arguments)

    with (
        mock.patch.object(_current, "stream", 7),
        mock.patch.dict(_graphs, {7: launches}),
        mock.patch.object(
            driver.driver, "cuStreamIsCapturing", lambda stream: (0, statuses(stream in _graphs))
        ),
    ):
        yield replay


def _empty(shape, dtype):
    """Full of what would spoil a result, and out of bounds once it is freed."""
    array = np.full(shape, -1 if np.dtype(dtype).kind in "iu" else np.nan).astype(dtype)
    address = array.ctypes.data
    weakref.finalize(array, _bounds.__setitem__, address, (address, address))
    return array


class _DeviceArray(np.ndarray):
    __cuda_array_interface__ = None
    data = property(lambda self: SimpleNamespace(ptr=_register(self)))
    device = property(lambda self: SimpleNamespace(id=_current.device))

    def get(self):
        return np.array(self)


cupy = sys.modules["cupy"] = ModuleType("cupy")
vars(cupy).update(
    ndarray=_DeviceArray,
    asarray=lambda values: np.asarray(values).view(_DeviceArray),
    empty=lambda shape, dtype: _empty(shape, dtype).view(_DeviceArray),
    broadcast_to=functools.partial(np.broadcast_to, subok=True),
    matmul=np.matmul,
    may_share_memory=np.may_share_memory,
    shares_memory=np.shares_memory,
    cuda=SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: _current.device),
        get_current_stream=lambda: SimpleNamespace(ptr=_current.stream),
    ),
)


@contextlib.contextmanager
def tensors_on(device):
    """The torch adapter takes every tensor for one on that device, whose GPU this yields."""
    import torch

    from polycore.adapters.torch import interop
    from polycore.adapters.torch.cuda import CudaSpace

    class SimulatedSpace(CudaSpace):
        def empty(self, shape, like):
            return super().empty(shape, like).fill_(np.nan)

        def allocate(self, shape, dtype):
            return super().allocate(shape, dtype).copy_(torch.from_numpy(_empty(shape, dtype)))

        def address(self, array):
            storage, address = array.untyped_storage(), super().address(array)
            _bounds[address] = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
            return address

    with (
        using(device) as gpu,
        mock.patch.object(
            interop, "space_of", lambda x: SimulatedSpace(x.device, gpu, _current.stream)
        ),
    ):
        yield gpu
