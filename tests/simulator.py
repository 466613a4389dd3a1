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
    from polycore.kernels.cuda import driver, launch, toolkit

_DEVICE_MODULES = [
    module
    for name, module in sys.modules.items()
    if name.startswith("polycore.kernels.cuda.") and getattr(module, "cuda", None) is cuda
    if module is not toolkit
]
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
    values = np.frombuffer(memory, dtype, len(memory) // np.dtype(dtype).itemsize)
    return Watched(monitor, values, (address - low) // values.itemsize)


def _argument(monitor, description, words):
    if description is int:
        return np.int64(next(words))
    if isinstance(description, str):
        return _pointer(monitor, next(words), description)
    members = [_argument(monitor, member, words) for member in description]
    return getattr(description, "_make", tuple)(members)


class _Upload:
    def __init__(self, arrays):
        self._copies = [array.copy() for array in arrays]
        self.addresses = tuple(map(_register, self._copies))
        for address in self.addresses:
            weakref.finalize(self, _bounds.__setitem__, address, (address, address))


class SimulatedGpu:
    processors = 1

    def __init__(self, threads, shared_bytes):
        self.threads, self.shared_bytes = threads, shared_bytes

    def upload(self, arrays):
        return _Upload(arrays)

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
            for module in _DEVICE_MODULES:
                module.cuda = simulated._get_kernel_context()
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


# A device's index is its (threads in a block, bytes of shared memory).
driver.open_gpu = functools.cache(lambda device: SimulatedGpu(*device))
_current = SimpleNamespace(device=None)


@contextlib.contextmanager
def using(device):
    """Makes that device the current one, and yields its `SimulatedGpu`."""
    with mock.patch.object(_current, "device", device):
        yield driver.open_gpu(device)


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
    empty=lambda shape, dtype: np.full(shape, np.nan, dtype).view(_DeviceArray),
    broadcast_to=functools.partial(np.broadcast_to, subok=True),
    matmul=np.matmul,
    may_share_memory=np.may_share_memory,
    shares_memory=np.shares_memory,
    cuda=SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: _current.device),
        get_current_stream=lambda: SimpleNamespace(ptr=0),
    ),
)
