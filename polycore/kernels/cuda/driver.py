"""One GPU through the CUDA driver: loading kernels, holding tables, and launching.

Numba's own dispatcher would cost 60 µs more for each call, and synchronize foreign streams.
"""

import weakref
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from polycore.extras import requires

with requires("cu13", "cu12"):
    from cuda.bindings import driver

Function: TypeAlias = driver.CUfunction
_Attribute = driver.CUdevice_attribute
_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # CU_LAUNCH_PARAM_*


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        error = (
            MemoryError if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        )
        raise error(f"the CUDA driver reported {result[0].name}")
    return result[-1]


class Upload:
    """Copies of host arrays on a GPU, freed at the first upload after this object is gone."""

    def __init__(self, gpu: "Gpu", arrays: Mapping[str, np.ndarray]) -> None:
        parts = [part.tobytes() + bytes(-part.nbytes % 16) for part in arrays.values()]
        blob = b"".join(parts)
        with gpu.setting_up():
            memory = _checked(driver.cuMemAlloc(max(len(blob), 1)))
            gpu.free_after(self, memory)
            # On a stream of our own, so that the caller's is neither waited for nor captured.
            _checked(driver.cuMemcpyHtoDAsync(memory, blob, len(blob), gpu.upload_stream))
            _checked(driver.cuStreamSynchronize(gpu.upload_stream))
        starts = accumulate(map(len, parts), initial=int(memory))
        self.addresses = dict(zip(arrays, starts, strict=False))


class Gpu:
    """A card and its primary context, which torch and CuPy use too."""

    def __init__(self, index: int) -> None:
        _checked(driver.cuInit(0))
        device = _checked(driver.cuDeviceGet(index))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        self._context_address = int(self._context)
        major, minor, self.processors, self.shared_bytes = (
            _checked(driver.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                _Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                _Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        self.capability = major, minor
        self._captured: dict[int, object] = {}
        self._allocations: dict[weakref.ref[object], driver.CUdeviceptr] = {}
        self._gone: list[weakref.ref[object]] = []
        with self.setting_up():
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.upload_stream = _checked(driver.cuStreamCreate(flags))

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Driver calls within go to this GPU, and are allowed while a CUDA graph is captured."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _checked(driver.cuCtxPushCurrent(self._context))
        mode = _checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()

    def keep_if_captured(self, stream: int, *owners: object) -> None:
        """Keeps them for good if a graph is being captured, since it may be replayed any time."""
        if stream and driver.cuStreamIsCapturing(stream)[1] == _CAPTURING:
            self._captured.update({id(each): each for each in owners})

    def free_after(self, owner: object, memory: driver.CUdeviceptr) -> None:
        """Notes that the memory lasts as long as its owner, and frees that of owners now gone.

        Python code in a finalizer would swallow Ctrl-C, so the callback only appends to a list.
        """
        self._allocations[weakref.ref(owner, self._gone.append)] = memory
        with suppress(IndexError):
            while True:  # the driver first waits for any kernels that may still read the memory
                driver.cuMemFree(self._allocations.pop(self._gone.pop()))

    def load(self, name: str, cubin: bytes) -> Function:
        """The kernel of that name, with leave to use all of the card's shared memory."""
        most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self.setting_up():
            module = _checked(driver.cuModuleLoadData(cubin))
            function = _checked(driver.cuModuleGetFunction(module, name.encode()))
            _checked(driver.cuFuncSetAttribute(function, most_shared, self.shared_bytes))
        return function

    def most_threads(self, function: Function) -> int:
        """The largest block whose threads' registers fit on this card."""
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        with self.setting_up():
            return _checked(driver.cuFuncGetAttribute(attribute, function))

    def launch(
        self,
        function: Function,
        grid: tuple[int, int],
        threads: int,
        shared: int,
        stream: int,
        words: array,
    ) -> None:
        """`words` are the kernel's flattened parameters, 8 bytes each."""
        size = 8 * len(words)
        buffer = words + array("q", (size, _BUFFER_POINTER, 0, _BUFFER_SIZE, 0, _END))
        address = buffer.buffer_info()[0]
        buffer[-4], buffer[-2] = address, address + size
        is_foreign = int(driver.cuCtxGetCurrent()[1]) != self._context_address
        if is_foreign:
            _checked(driver.cuCtxPushCurrent(self._context))
        result = driver.cuLaunchKernel(
            function, *grid, 1, threads, 1, 1, shared, stream, 0, address + size + 8
        )
        if is_foreign:
            driver.cuCtxPopCurrent()
        _checked(result)


open_gpu = cache(Gpu)
