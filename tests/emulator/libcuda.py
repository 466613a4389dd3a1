"""A stand-in for NVIDIA's driver, beneath the real `cuda.bindings` and numba-cuda.

Importing this installs it. It keeps the driver's rules for contexts, graph capture, parameters,
registers, shared memory and grids. Its functions take their C arguments as plain integers.
"""

import contextlib
import ctypes
import inspect
import itertools
import os
import re
import threading
import traceback
from ctypes import c_int, c_uint64
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from polycore.kernels.cuda import assembler
from tests.emulator import memory, native
from tests.emulator.cards import CARDS
from tests.emulator.ptx import Entry

# Values of `CUresult`.
INVALID_VALUE, INVALID_CONTEXT, NO_BINARY_FOR_GPU, INVALID_HANDLE = 1, 201, 209, 400
NOT_FOUND, ILLEGAL_ADDRESS, OUT_OF_RESOURCES, NOT_SUPPORTED = 500, 700, 701, 801
CAPTURE_UNSUPPORTED = 900

_FIRST_CONTEXT = 0x100  # each card has one, numbered from here
_RELAXED_CAPTURE = 2
_MAX_THREADS_PER_BLOCK, _MAX_DYNAMIC_SHARED_SIZE = 0, 8  # of `CUfunction_attribute`
# These limits are the same on every supported card.
_MOST_BLOCKS, _MOST_THREADS = (2**31 - 1, 65535), 1024
_REGISTERS_OF_A_BLOCK, _MOST_PARAMETER_BYTES = 65536, 4096


class Refusal(Exception):
    """Holds the `CUresult` that a driver function returns."""


@dataclass
class Module:
    ptx: str
    entry: Entry
    registers: int  # of a thread
    context: int
    most_shared_bytes: int = 48 * 1024  # until it opts in to more

    @property
    def threads_with_registers(self):
        """A card hands out registers eight to a thread, and to four warps at a time."""
        threads = _REGISTERS_OF_A_BLOCK // (self.registers + -self.registers % 8)
        return threads - threads % 128


class RecordedLaunch(NamedTuple):
    module: Module
    grid: tuple[int, int]
    threads: int
    shared_bytes: int
    parameters: bytes

    def run(self):
        native.run(self.module.ptx, *self[1:], memory.reachable_from(self.parameters))


class _ThreadState(threading.local):
    def __init__(self):
        self.contexts, self.capture_mode = [], 0


modules, faults = {}, []
_thread, _handles, _graphs, _held = _ThreadState(), itertools.count(0x10000, 16), {}, []


@contextlib.contextmanager
def capturing(stream):
    """Yields the list that the stream's launches go to, as to a CUDA graph."""
    _graphs[stream] = []
    try:
        yield _graphs[stream]
    finally:
        del _graphs[stream]


@contextlib.contextmanager
def holding():
    """Yields the list that all launches go to once they are accepted, in place of being run."""
    _held.append([])
    try:
        yield _held[-1]
    finally:
        _held.pop()


def _require(condition, result):
    if not condition:
        raise Refusal(result)


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def _int(word):
    """The upper half of a 32-bit argument's register holds anything."""
    return c_int(word).value


def _context():
    _require(_thread.contexts, INVALID_CONTEXT)
    return _thread.contexts[-1]


def _card(context):
    return list(CARDS.values())[context - _FIRST_CONTEXT]


def _check_unsafe_call():
    """Some calls are forbidden during a capture, unless the thread has relaxed that rule."""
    _context()
    _require(not _graphs or _thread.capture_mode == _RELAXED_CAPTURE, CAPTURE_UNSUPPORTED)


def cuInit():
    pass


def cuDriverGetVersion(out):
    _put(out, 13000, c_int)


def cuDeviceGetCount(out):
    _put(out, len(CARDS), c_int)


def cuDeviceGet(out, index):
    _put(out, _int(index), c_int)


def cuDeviceGetName(out):
    ctypes.memmove(out, b"emulated\0", 9)


def cuDeviceGetUuid(out):
    ctypes.memset(out, 1, 16)


def cuDeviceGetAttribute(out, attribute, index):
    (major, minor), processors, shared_bytes = _card(_FIRST_CONTEXT + _int(index))
    values = {16: processors, 75: major, 76: minor, 97: shared_bytes}  # by `CUdevice_attribute`
    _put(out, values[_int(attribute)], c_int)


def cuDevicePrimaryCtxRetain(out, index):
    _put(out, _FIRST_CONTEXT + _int(index))


def cuDevicePrimaryCtxRelease():
    pass


def cuCtxGetCurrent(out):
    _put(out, _thread.contexts[-1] if _thread.contexts else 0)


def cuCtxGetDevice(out):
    _put(out, _context() - _FIRST_CONTEXT, c_int)


def cuCtxSetCurrent(context):
    _thread.contexts[-1:] = [context] if context else []


def cuCtxPushCurrent(context):
    _thread.contexts.append(context)


def cuCtxPopCurrent(out):
    _put(out, _context())
    _thread.contexts.pop()


def cuStreamCreate(out):
    _context()
    _put(out, next(_handles))


def cuStreamSynchronize(stream):
    _require(stream not in _graphs, CAPTURE_UNSUPPORTED)


def cuStreamIsCapturing(stream, out):
    _put(out, stream in _graphs, c_int)


def cuThreadExchangeStreamCaptureMode(mode):
    former, _thread.capture_mode = _thread.capture_mode, c_int.from_address(mode).value
    _put(mode, former, c_int)


def cuMemGetInfo(free, total):
    _put(free, 2**33)
    _put(total, 2**33)


def cuMemAlloc(out, size):
    _check_unsafe_call()
    _require(size, INVALID_VALUE)
    _put(out, memory.allocate(size))


def cuMemFree(address):
    _check_unsafe_call()
    memory.free(address)


def cuMemcpyHtoDAsync(target, source, size):
    ctypes.memmove(target, source, size)


def cuModuleLoadData(out, image):
    registers, _, ptx = ctypes.string_at(image).decode().partition("\n")
    module = Module(ptx, Entry(ptx), int(registers), _context())
    target = "sm_{}{}".format(*_card(module.context).capability)
    _require(module.entry.target == target, NO_BINARY_FOR_GPU)
    modules[handle := next(_handles)] = module
    _put(out, handle)


def cuModuleGetFunction(out, handle, name):
    _require(ctypes.string_at(name).decode() == modules[handle].entry.name, NOT_FOUND)
    _put(out, handle)


def cuFuncGetAttribute(out, attribute, handle):
    _require(_int(attribute) == _MAX_THREADS_PER_BLOCK, NOT_SUPPORTED)
    _put(out, min(modules[handle].threads_with_registers, _MOST_THREADS), c_int)


def cuFuncSetAttribute(handle, attribute, value):
    _require(_int(attribute) == _MAX_DYNAMIC_SHARED_SIZE, NOT_SUPPORTED)
    _require(_int(value) <= _card(modules[handle].context).shared_bytes, INVALID_VALUE)
    modules[handle].most_shared_bytes = _int(value)


def cuLaunchKernel(handle, x, y, z, threads, high, deep, shared_bytes, stream, pointers, extra):
    first_key, data, second_key, size, end = (c_uint64 * 5).from_address(extra)
    _require((pointers, first_key, second_key, end) == (0, 1, 2, 0), NOT_SUPPORTED)
    _require(_int(z) == _int(high) == _int(deep) == 1, NOT_SUPPORTED)
    parameters = ctypes.string_at(data, c_uint64.from_address(size).value)
    launch = RecordedLaunch(
        modules[handle], (_int(x), _int(y)), _int(threads), _int(shared_bytes), parameters
    )
    _check_launch(*launch)
    if stream in _graphs:
        _graphs[stream].append(launch)
    elif _held:
        _held[-1].append(launch)
    else:
        launch.run()


def _check_launch(module, grid, threads, shared_bytes, parameters):
    _require(module.context == _context(), INVALID_HANDLE)
    for blocks, most in zip(grid, _MOST_BLOCKS, strict=True):
        _require(1 <= blocks <= most, INVALID_VALUE)
    _require(1 <= threads <= _MOST_THREADS, INVALID_VALUE)
    _require(0 <= shared_bytes <= module.most_shared_bytes, INVALID_VALUE)
    is_whole = len(parameters) == 8 * len(module.entry.parameters)
    _require(is_whole and len(parameters) <= _MOST_PARAMETER_BYTES, INVALID_VALUE)
    _require(threads <= module.threads_with_registers, OUT_OF_RESOURCES)


def cuGetProcAddress(name, out, version, flags, status):
    function = _c_function(re.sub(r"_v\d$", "", ctypes.string_at(name).decode()))
    _put(out, ctypes.cast(function, ctypes.c_void_p).value)
    if status:
        _put(status, 0, c_int)


def _call(function, n_arguments, *words):
    try:
        _require(function, NOT_SUPPORTED)
        function(*words[:n_arguments])
    except Refusal as refusal:
        return refusal.args[0]
    except BaseException as fault:  # no exception can pass through the caller's C
        faults.append(fault)
        traceback.print_exc()
        return ILLEGAL_ADDRESS
    return 0


@cache
def _c_function(name):
    function = globals().get(name)
    n_arguments = len(inspect.signature(function).parameters) if function else 0
    prototype = ctypes.CFUNCTYPE(c_int, *[c_uint64] * n_arguments)
    return prototype(partial(_call, function, n_arguments))


def _install_library():
    """`cuda.bindings` finds a loaded library by its name, and asks it for every other function."""
    source = """
        int (*find)(long, long, long, long, long);
        int cuInit(void) { return 0; }
        int cuGetProcAddress_v2(long name, long out, long version, long flags, long status) {
            return find(name, out, version, flags, status);
        }
    """
    path = native.compile_library(source, "-Wl,-soname,libcuda.so.1")
    find = ctypes.c_void_p.in_dll(ctypes.CDLL(path, ctypes.RTLD_GLOBAL), "find")
    find.value = ctypes.cast(_c_function("cuGetProcAddress"), ctypes.c_void_p).value
    os.environ["NUMBA_CUDA_DRIVER"] = path


def _assemble(ptx, *options, assemble=assembler.assemble):
    """What this driver loads: the real machine code's number of registers, then the PTX."""
    # Each function has an attribute EIATTR_REGCOUNT: a format, a tag, a size, its index, a number.
    counts = re.findall(rb"\x04\x2f\x08\x00....(.)\0\0\0", assemble(ptx, *options), re.DOTALL)
    return f"{ord(max(counts))}\n{ptx}\0".encode()


_install_library()
assembler.assemble = _assemble
# The disk cache must keep these builds apart from those for a real card.
assembler.toolkit_versions = partial(lambda real: (*real(), "emulated"), assembler.toolkit_versions)
