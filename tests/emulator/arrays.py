"""CuPy arrays and CUDA tensors in host memory, on one of the emulator's cards.

Importing this replaces CuPy. New arrays are full of NaN, which spoils a result that reads them.
"""

import contextlib
import functools
import sys
import weakref
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np

from polycore.kernels.cuda import driver
from tests.emulator import libcuda, memory
from tests.emulator.cards import CARDS

_CAPTURED_STREAM = 7
_current = SimpleNamespace(device=0, stream=0, graph_memory=None)


@contextlib.contextmanager
def using(card):
    """Makes the card of that name CuPy's current device, and yields its `Gpu`."""
    # A card reports no floating-point errors.
    with mock.patch.object(_current, "device", list(CARDS).index(card)), np.errstate(all="ignore"):
        yield driver.open_gpu(_current.device)


@contextlib.contextmanager
def capturing():
    """Records the launches within as a CUDA graph does, and yields a function that replays them."""
    tensors = []  # torch keeps the memory of a graph's tensors for it, and CuPy does not

    def replay(kept=tensors):
        for launch in graph:
            launch.run()

    with (
        mock.patch.multiple(_current, stream=_CAPTURED_STREAM, graph_memory=tensors),
        libcuda.capturing(_CAPTURED_STREAM) as graph,
    ):
        yield replay


class DeviceArray(np.ndarray):
    __cuda_array_interface__ = None

    @property
    def data(self):
        return SimpleNamespace(
            ptr=memory.lend(self.ctypes.data, *np.lib.array_utils.byte_bounds(self))
        )

    @property
    def device(self):
        return SimpleNamespace(id=_current.device)

    def get(self):
        return np.array(self)


def _empty(shape, dtype):
    array = np.full(shape, np.nan if np.dtype(dtype).kind not in "iu" else -1, dtype)
    weakref.finalize(array, memory.take_back, array.ctypes.data)
    return array.view(DeviceArray)


cupy = sys.modules["cupy"] = ModuleType("cupy")
vars(cupy).update(
    ndarray=DeviceArray,
    asarray=lambda values: np.asarray(values).view(DeviceArray),
    empty=_empty,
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
def tensors_on(card):
    """Like `using`, and the torch adapter takes every tensor for one on that card."""
    from polycore.adapters.torch import interop
    from polycore.adapters.torch.cuda import CudaSpace
    from polycore.adapters.torch.expansions import TensorExpansion

    class EmulatedSpace(CudaSpace):
        def empty(self, shape, like):
            return super().empty(shape, like).fill_(np.nan)

        def allocate(self, shape, dtype):
            return super().allocate(shape, dtype).fill_(np.nan if "float" in dtype else -1)

        def address(self, array):
            if _current.graph_memory is not None:
                _current.graph_memory.append(array)
            storage = array.untyped_storage()
            low = storage.data_ptr()
            return memory.lend(super().address(array), low, low + storage.nbytes())

    with (
        using(card) as gpu,
        mock.patch.object(
            interop, "space_of", lambda x: EmulatedSpace(x.device, gpu, _current.stream)
        ),
        # The host cannot read a card's domain and statistics ahead of a call, as it does its own.
        mock.patch.object(TensorExpansion, "read", lambda self: self),
    ):
        yield gpu
