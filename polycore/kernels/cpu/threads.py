"""How many threads a kernel may use, and which pool they come from.

Numba's pool wakes fastest, and shares its threads with PyTorch. It is used if it is OpenMP's: its
workqueue aborts when two threads use it at once, and under TBB it complains at every fork.
Otherwise `python_pool` stands in. The shares, and so the bits, are the same either way.
"""

import multiprocessing
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from importlib import import_module

import numba

from polycore.kernels.cpu import forks, python_pool

# Work is counted in output values. Less than this takes no longer than waking a thread.
PARALLEL_WORK = 2**18
# OpenMP's threads all wait for each other. If another thread wants a core, as BLAS's do for a while
# after each product, that wait lasts a time slice of the scheduler: 4 or 8 ms for any job.
_STALL_SECONDS, _SECONDS_PER_VALUE = 2e-3, 2e-10
_REST_SECONDS = 0.5  # after a stall, so that stalls can cost only 2% of the time

_resting_until = 0.0
_pool_lock = threading.Lock()
_start_lock = forks.wait_for(threading.RLock())
_limit: ContextVar[int] = ContextVar("polycore_threads", default=sys.maxsize)


class thread_limit:  # a generator's context manager would be a tenth of a small torch call
    """Use at most `count` threads in the calls that this thread makes inside the block.

    >>> with polycore.thread_limit(1):
    ...     polycore.expand([2.0, 3.0], 2)
    array([2., 3., 4., 6., 9.])
    """

    __slots__ = ("_count", "_token")

    def __init__(self, count: int) -> None:
        self._count = count

    def __enter__(self) -> None:
        self._token = _limit.set(max(1, min(self._count, _limit.get())))

    def __exit__(self, *_: object) -> None:
        _limit.reset(self._token)


def count_workers(work: int, most: int = sys.maxsize) -> int:
    """Returns the number of shares to cut `work` into.

    The answer never depends on what other threads are doing, so sums keep their order. A forked
    process gets one, because GNU OpenMP hangs or kills a child that uses its parent's pool.
    """
    if work < PARALLEL_WORK or _limit.get() == 1 or forks.is_forked():
        return 1
    # Asking Numba would start its pool. Until something has, nobody can have lowered the count.
    is_started = _has_openmp() or _started_layer()
    allowed = numba.get_num_threads() if is_started else numba.config.NUMBA_NUM_THREADS
    return min(allowed, _limit.get(), 2 * work // PARALLEL_WORK, most)


def run(
    share: Callable[[int], None], parallel_loop: Callable[[], None], workers: int, work: int
) -> None:
    """Calls either `parallel_loop()`, or `share(worker)` for each worker."""
    global _resting_until
    if _pool_lock.locked():  # another thread is in a parallel kernel, and so has the cores
        for worker in range(workers):
            share(worker)
        return
    with _pool_lock:
        if not _has_openmp() or (start := time.monotonic()) < _resting_until:
            python_pool.run(share, workers)
            return
        _run_within_limit(parallel_loop)
        if (end := time.monotonic()) - start > _STALL_SECONDS + work * _SECONDS_PER_VALUE:
            _resting_until = end + _REST_SECONDS


def _run_within_limit(loop: Callable[[], None]) -> None:
    """Runs a `prange` loop on no more threads than `thread_limit` allows.

    Numba would wake them all, however few shares there are. And where torch has the same OpenMP
    with fewer threads, that ends and starts the others at every turn.
    """
    if _limit.get() >= numba.config.NUMBA_NUM_THREADS:
        loop()
        return
    usual = numba.get_num_threads()  # each thread has its own setting
    try:
        numba.set_num_threads(min(usual, _limit.get()))
        loop()
    finally:
        numba.set_num_threads(usual)


@cache
def _has_openmp() -> bool:
    """Whether Numba's pool is OpenMP's. It starts the pool, unless that would be TBB's."""
    if sys.platform == "darwin":  # there PyTorch has its own OpenMP, and a second one can crash
        return False
    with _start_lock:
        if not _started_layer() and not _would_start_tbb():
            _start_pool()
        return _started_layer() == "omp"


def _started_layer() -> str | None:
    try:
        return numba.threading_layer()
    except ValueError:
        return None


def _would_start_tbb() -> bool:
    layer = str(numba.config.THREADING_LAYER).lower()
    if layer == "default":
        layer = numba.config.THREADING_LAYER_PRIORITY[0]
    try:
        return layer not in ("omp", "workqueue") and bool(import_module("numba.np.ufunc.tbbpool"))
    except ImportError:
        return False


def _start_pool() -> None:
    # Numba's start-up sets OpenMP's thread count, which torch reads too, for the thread that it
    # runs in; and it fixes multiprocessing's start method as a side effect.
    was_unset = multiprocessing.get_start_method(allow_none=True) is None
    throwaway = threading.Thread(target=numba.get_num_threads)
    with suppress(RuntimeError):  # Python is shutting down, or may have no more threads
        throwaway.start()
        throwaway.join()
    if was_unset:
        multiprocessing.set_start_method(None, force=True)
