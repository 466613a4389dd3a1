"""When a kernel may use a pool of threads, and how many.

Running on the calling thread is always safe, and is what happens when:

- the work is small;
- the process was forked: GNU OpenMP hangs or kills a child that uses the parent's pool;
- another Python thread is in a parallel kernel, and so has the cores;
- the pool has been losing time. OpenMP's threads spin while they wait for each other. If another
  thread wants a core, as BLAS's do for a tenth of a second after each product, two of them come to
  share one, and each wait lasts a time slice of the scheduler: 4 or 8 ms for a job of any size.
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

from polycore.kernels.cpu import forks

# Work is counted in output values, of which a core writes at best ten in a nanosecond.
PARALLEL_WORK = 2**18
_BEST_RATE = 1e-10
# The pool needs a build of its own, which is worth it for one such job, or for such a total.
_LARGE_WORK, _LARGE_TOTAL = 2**21, 2**25

# In seconds.
_LONG_JOB = 0.03  # beyond which a stall does not matter
_CREDIT = 3e-4, 0.012  # to begin with, enough to wake the pool; at most, enough for one stall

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


def count_workers(work: int) -> int:
    """How many shares to cut `work` into.

    The answer never depends on what other threads are doing, so sums keep their order.
    """
    if work < PARALLEL_WORK or _limit.get() == 1 or forks.is_forked():
        return 1
    return min(_numba_threads(), _limit.get(), 2 * work // PARALLEL_WORK)


def _numba_threads() -> int:
    """Asking Numba starts its pool. Until something has, nobody can have lowered the count."""
    if has_openmp() or _started_layer():
        return numba.get_num_threads()
    return numba.config.NUMBA_NUM_THREADS


class Pacer:
    """Chooses between the pool and the calling thread for jobs of one kind and about one size.

    The time that the pool saves is its credit. When it has lost more, it rests for a multiple of
    the loss, which grows if that keeps happening, so that it can cost only a few percent.
    """

    def __init__(self) -> None:
        # Seconds for a unit of work, as last seen. One unlucky turn must not discredit a way.
        self._pool_rate, self._own_rates = 0.0, (_BEST_RATE, _BEST_RATE)
        self._credit, self._rest_factor, self._rest_until = _CREDIT[0], 2, 0.0
        self._total_work = 0

    def run(self, work: int, in_pool: Callable[[], None], on_own: Callable[[], None]) -> None:
        start = time.perf_counter()
        self._total_work += work
        is_worth_it = work >= _LARGE_WORK or self._total_work >= _LARGE_TOTAL
        if is_worth_it and start >= self._rest_until and _pool_lock.acquire(blocking=False):
            try:
                in_pool()
            finally:
                _pool_lock.release()
            self._note_pool(work, start, time.perf_counter())
        else:
            on_own()
            self._note_own(work, time.perf_counter() - start)

    def _note_own(self, work: int, seconds: float) -> None:
        self._own_rates = self._own_rates[1], seconds / work
        if self._pool_rate < min(self._own_rates):  # the loss was reckoned against too good a time
            self._rest_until = 0.0

    def _note_pool(self, work: int, start: float, end: float) -> None:
        if end - start > _LONG_JOB:
            return
        self._pool_rate = (end - start) / work
        self._credit += work * (min(self._own_rates) - self._pool_rate)
        if self._credit >= _CREDIT[1]:
            self._credit, self._rest_factor = _CREDIT[1], 2
        elif self._credit < 0:
            self._rest_until = end + self._rest_factor * (_CREDIT[0] - self._credit)
            self._credit, self._rest_factor = _CREDIT[0], min(4 * self._rest_factor, 32)


def run_in_openmp(loop: Callable[[], None]) -> None:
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
def has_openmp() -> bool:
    """Whether Numba's pool is OpenMP's. It starts the pool, unless that would be TBB's."""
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
