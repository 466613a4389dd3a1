"""When a kernel may use Numba's thread pool, and with how many threads.

Running on the calling thread is always safe, and is what happens when:

- the work is small: with a core busy elsewhere, a parallel region can stall for milliseconds;
- the process was forked: GNU OpenMP hangs or kills a child that uses the parent's pool;
- such jobs have just stalled, as they also do while BLAS's threads are still spinning;
- another Python thread is in a parallel kernel, and so has the cores.
"""

import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import import_module

import numba

from polycore.kernels.cpu import forks

PARALLEL_WORK = 2**21  # in output values: a third of a millisecond
_STALL = 3.5e-3, 30e-3  # seconds: one to a few of the scheduler's time slices
_REST = 0.25  # seconds without the pool after one
_CALM = 4  # jobs in the pool without a stall, after which a single one is put down to chance

_pool_lock = threading.Lock()
_start_lock = forks.wait_for(threading.RLock())
_limit: ContextVar[int] = ContextVar("polycore_threads", default=sys.maxsize)


@contextmanager
def thread_limit(count: int) -> Iterator[None]:
    """Use at most `count` threads in the calls that this thread makes inside the block.

    >>> with polycore.thread_limit(1):
    ...     polycore.expand([2.0, 3.0], 2)
    array([2., 3., 4., 6., 9.])
    """
    token = _limit.set(max(1, min(count, _limit.get())))
    try:
        yield
    finally:
        _limit.reset(token)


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
    """Chooses between the pool and the calling thread for jobs of one kind and about one size."""

    def __init__(self) -> None:
        # Seconds for a unit of work, as last seen. One unlucky turn must not discredit a way.
        self._pool_rate, self._own_rates = 0.0, (0.0, 0.0)
        self._avoid_pool_until, self._calm_jobs = 0.0, 0

    def run(self, work: int, in_pool: Callable[[], None], on_own: Callable[[], None]) -> None:
        start = time.perf_counter()
        if start < self._avoid_pool_until or not _pool_lock.acquire(blocking=False):
            on_own()
            self._own_rates = self._own_rates[1], (time.perf_counter() - start) / work
            if not self._pool_is_worse():
                self._avoid_pool_until = 0.0
            return
        try:
            in_pool()
        finally:
            _pool_lock.release()
        elapsed = time.perf_counter() - start
        self._pool_rate = elapsed / work
        has_stalled = _STALL[0] < elapsed < _STALL[1] and self._pool_is_worse()
        if has_stalled and self._calm_jobs < _CALM:
            self._avoid_pool_until = start + _REST
        self._calm_jobs = 0 if has_stalled else self._calm_jobs + 1

    def _pool_is_worse(self) -> bool:
        """By a margin, since jobs differ. It holds too until the calling thread has run two."""
        return self._pool_rate > 1.5 * min(self._own_rates)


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
