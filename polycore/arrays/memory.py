"""Memory for outputs on the CPU. A large one takes the pages of an earlier one that was freed.

Half of a large call is the system clearing fresh pages, and calls come in loops. So a pool holds on
to the buffers of recent outputs, briefly and within a bound, and hands out those that are unused.

Nothing runs when an output is freed, because Python drops an exception that is raised in a
finalizer, Ctrl-C included. The pool looks at a weak reference instead. It takes no lock either:
a buffer belongs to whichever thread pops it.
"""

import _thread
import ctypes
import math
import mmap
import os
import time
import weakref
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from polycore.kernels.cpu import forks

LARGE_BYTES = 2**22  # malloc reuses smaller blocks by itself
FEW_ITEMS = LARGE_BYTES // 16  # too few to be large in any dtype
ALIGNMENT = 64  # a cache line; TensorFlow copies an array that starts anywhere else
_HUGE_PAGE = 2**21
# Clearing this much takes a few hundredths of this long, so a slower loop would gain nothing.
_MOST_KEPT_BYTES, _KEPT_SECONDS = 2**28, 1.0
# This limits the freed memory that malloc keeps. Dask sets it for the workers that it watches.
if (_limit := os.environ.get("MALLOC_TRIM_THRESHOLD_", "")).isdecimal():
    _MOST_KEPT_BYTES = min(_MOST_KEPT_BYTES, int(_limit))


class _Lease:
    """The base of one output. Every view, tensor and capsule of that output keeps it alive."""

    def __init__(self, buffer: np.ndarray) -> None:
        self._buffer, self.__array_interface__ = buffer, buffer.__array_interface__


class _PoolEntry(NamedTuple):
    buffer: np.ndarray
    until: float


_pool: dict[
    weakref.ref[_Lease], _PoolEntry
] = {}  # oldest first; a dead reference means a free buffer
_watching = _thread.allocate_lock()  # held by the thread that runs `_expire`


def empty(shape: tuple[int, ...], dtype: DTypeLike, order: Literal["C", "F"] = "C") -> np.ndarray:
    """Like `np.empty`, for numbers. A result of `LARGE_BYTES` or more starts on a cache line."""
    count = math.prod(shape)
    if count < FEW_ITEMS or (size := count * np.dtype(dtype).itemsize) < LARGE_BYTES:
        return np.empty(shape, dtype, order)
    lease = _lend(_free_buffer(size))
    return np.ndarray(shape, dtype, np.asarray(lease), order=order)


def release() -> None:
    """Gives every kept buffer back to the system."""
    _pool.clear()


def prefer_huge_pages(array: np.ndarray) -> None:
    """Speeds up first writes to a contiguous output that another library allocated."""
    if array.nbytes >= LARGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -array.ctypes.data % mmap.PAGESIZE
        start, size = ctypes.c_void_p(array.ctypes.data + skipped), array.nbytes - skipped
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _free_buffer(size: int) -> np.ndarray:
    """Returns a free buffer from the pool that wastes at most a quarter, or else a new one."""
    free = [(lease, len(kept.buffer)) for lease, kept in _pool.copy().items() if lease() is None]
    for lease, room in reversed(free):
        if size <= room <= size + size // 4 and (kept := _pool.pop(lease, None)):
            return kept.buffer
    for lease, _ in free:
        if not _has_room(size):
            _pool.pop(lease, None)
    # NumPy asks the system for huge pages, which clear far faster where they are whole.
    padded = np.empty(size + _HUGE_PAGE, np.uint8)
    return padded[-padded.ctypes.data % _HUGE_PAGE :][:size]


def _has_room(size: int) -> bool:
    """Buffers that are in use count too, since they may all be freed at any moment."""
    return size + sum(len(kept.buffer) for kept in _pool.copy().values()) <= _MOST_KEPT_BYTES


def _lend(buffer: np.ndarray) -> _Lease:
    lease = _Lease(buffer)
    if _has_room(len(buffer)):
        _pool[weakref.ref(lease)] = _PoolEntry(buffer, time.monotonic() + _KEPT_SECONDS)
        if not _watching.locked():
            # A `threading.Thread` has a finalizer. Only a Python that is ending refuses a thread.
            with suppress(RuntimeError):
                _thread.start_new_thread(_expire, ())
    return lease


def _expire() -> None:
    """Drops old buffers until the pool is empty. One that is in use then goes with its output."""
    while _pool and _watching.acquire(blocking=False):
        while _pool:
            time.sleep(_KEPT_SECONDS / 4)
            now = time.monotonic()
            for lease in [lease for lease, kept in _pool.copy().items() if kept.until < now]:
                _pool.pop(lease, None)
        _watching.release()


def _forget_parent() -> None:
    global _watching
    _watching = _thread.allocate_lock()
    release()


forks.in_child(_forget_parent)
