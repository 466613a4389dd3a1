"""Which host memory counts as a card's. A kernel may touch only what its parameters point into."""

import bisect
import mmap
from array import array

import numpy as np

_ALIGNMENT = 256  # as of `cuMemAlloc`
# The driver never hands out an address twice, so that any use after freeing is found.
_pool = np.frombuffer(mmap.mmap(-1, 2**30), np.uint8)
_starts, _allocated = [_pool.ctypes.data], {}
_lent = {}


def allocate(size):
    address = _starts[-1]
    if address + size > _pool.ctypes.data + _pool.size:
        raise MemoryError("the emulated driver has no memory left")
    _allocated[address] = address, address + size
    _starts.append(address + size + -size % _ALIGNMENT)
    return address


def free(address):
    del _allocated[address]


def lend(address, low, high):
    """Lets a kernel that is given `address` touch an array library's memory from low to high."""
    _lent[address] = low, high
    return address


def take_back(address):
    _lent.pop(address, None)


def reachable_from(parameters):
    """The (low, high) addresses of everything that a kernel's parameters point into."""
    spans = set()
    for word in array("Q", parameters):
        if _starts[0] <= word < _starts[-1]:
            spans.add(_allocated.get(_starts[bisect.bisect(_starts, word) - 1]))
        else:
            spans.add(_lent.get(word))
    return spans - {None}
