"""Memory for outputs on the CPU. A large one takes the pages of an earlier one that was freed.

Half of a large call is the system clearing fresh pages, and calls come in loops. So the buffer of
a freed output is kept, but only briefly, within a bound, and marked so that the system may take
it back at any time.
"""

import ctypes
import math
import mmap
import os
import threading
import time
from contextlib import suppress
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from polycore.kernels.cpu import forks

LARGE_BYTES = 2**22
MOST_KEPT_BYTES = 2**28
FEW_ITEMS = LARGE_BYTES // 16  # too few to be large in any dtype
ALIGNMENT = 64  # a cache line; TensorFlow copies an array that starts anywhere else
_HUGE_PAGE = 2**21
# Seconds. A buffer that lies unused for a whole tick is offered to the system. To do that at once
# would add a fifth to every call of a loop.
_TICK = 0.1
_KEPT_TICKS = 15


def empty(shape: tuple[int, ...], dtype: DTypeLike, order: Literal["C", "F"] = "C") -> np.ndarray:
    """`np.empty` for numbers. A result of `LARGE_BYTES` or more starts on a cache line."""
    count = math.prod(shape)
    if count < FEW_ITEMS or (size := count * np.dtype(dtype).itemsize) < LARGE_BYTES:
        return np.empty(shape, dtype, order)
    return np.ndarray(shape, dtype, _bytes(size), order=order)


def release() -> None:
    """Gives every kept buffer back to the system."""
    _pool.idle.clear()


def prefer_huge_pages(array: np.ndarray) -> None:
    """For a contiguous output that another library allocated. Small pages clear far more slowly."""
    if array.nbytes >= LARGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -array.ctypes.data % mmap.PAGESIZE
        start, size = ctypes.c_void_p(array.ctypes.data + skipped), array.nbytes - skipped
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _bytes(size: int) -> np.ndarray:
    if hasattr(mmap, "MADV_FREE") and size <= _pool.most_bytes:
        with suppress(OSError):  # no more mappings, or a system that cannot take pages back
            return np.asarray(_Lease(_pool, _pool.take(size), size))
    release()  # memory may be short
    padded = np.empty(size + ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % ALIGNMENT :]


class _Buffer:
    """A private mapping, so that a forked child has a copy of its own."""

    def __init__(self, size: int) -> None:
        # A last huge page is faster to fill than small ones, but must not waste much.
        padding = -size % _HUGE_PAGE
        self.size = size + padding if padding <= size // 8 else size
        self._mapping = mmap.mmap(-1, self.size + _HUGE_PAGE, mmap.MAP_PRIVATE)
        self.offer_to_system()  # raises if that cannot be done
        start = np.frombuffer(self._mapping, np.uint8).ctypes.data
        offset = -start % _HUGE_PAGE
        self.address, self.freed_at = start + offset, 0
        with suppress(AttributeError, OSError):  # the system has no huge pages
            self._mapping.madvise(mmap.MADV_HUGEPAGE, offset, self.size)

    def offer_to_system(self) -> None:
        """Lets the system take any page that is not written again first."""
        self._mapping.madvise(mmap.MADV_FREE)


class _Pool:
    """It takes no lock that waits, since a garbage collection may free an output at any moment."""

    def __init__(self) -> None:
        self.most_bytes = MOST_KEPT_BYTES
        # This limits the freed memory that malloc keeps. Dask sets it for workers that it watches.
        if (limit := os.environ.get("MALLOC_TRIM_THRESHOLD_", "")).isdecimal():
            self.most_bytes = min(self.most_bytes, int(limit))
        self.reset()

    def reset(self) -> None:
        self.idle: dict[_Buffer, bool] = {}  # oldest first; whoever pops a buffer has it
        self._ticking = threading.Lock()  # held while a thread runs `_expire`
        self._ticks = self._taken_at = 0

    def take(self, size: int) -> _Buffer:
        self._taken_at = self._ticks
        if self._ticking.acquire(blocking=False):
            try:
                threading.Thread(target=self._expire, name="polycore memory", daemon=True).start()
            except RuntimeError:  # Python is shutting down, or may have no more threads
                self._ticking.release()
        for buffer in reversed(self.idle.copy()):
            if size <= buffer.size <= size + size // 4 and self.idle.pop(buffer, False):
                return buffer
        return _Buffer(size)

    def give_back(self, buffer: _Buffer) -> None:
        buffer.freed_at = self._ticks
        self._keep(buffer)

    def _keep(self, buffer: _Buffer) -> None:
        self.idle[buffer] = True
        room = self.most_bytes if self._ticking.locked() else 0
        for kept in reversed(self.idle.copy()):
            if (room := room - kept.size) < 0:
                self.idle.pop(kept, False)

    def _expire(self) -> None:
        """Runs for as long as calls keep coming. Without it, nothing is kept."""
        while self._ticks < self._taken_at + _KEPT_TICKS:
            time.sleep(_TICK)
            self._tick()
        self._ticking.release()
        self.idle.clear()

    def _tick(self) -> None:
        self._ticks += 1
        for buffer in self.idle.copy():
            age = self._ticks - buffer.freed_at
            if age >= _KEPT_TICKS:
                self.idle.pop(buffer, False)
            # It is out of the pool meanwhile, or the system might take a new output's values.
            elif age == 2 and self.idle.pop(buffer, False):
                with suppress(OSError):
                    buffer.offer_to_system()
                    self._keep(buffer)


class _Lease:
    """The base of one output. Every view, tensor and capsule of it keeps this alive."""

    def __init__(self, pool: _Pool, buffer: _Buffer, size: int) -> None:
        self._pool, self._buffer = pool, buffer
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (buffer.address, False),
        }

    def __del__(self) -> None:
        self._pool.give_back(self._buffer)


_pool = _Pool()
forks.in_child(_pool.reset)
