"""A pool of Python threads for kernels, which release the GIL.

The caller takes every share that no thread has begun, so it never waits for a thread to wake.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

C_LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
FLOAT_SETTINGS_WORDS = 8  # room for C's `fenv_t` on any system, in 64-bit words


class _Shares:
    """The shares of one call."""

    def __init__(self, run_share: Callable[[int], None], shares: int) -> None:
        # Claiming a share takes it away, so a thread that comes late keeps no operand alive.
        self.unclaimed = [(run_share, share) for share in reversed(range(shares))]
        self.outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        # A thread inherits these from whoever started it, and XLA's flush subnormals to zero.
        self.float_settings = (ctypes.c_int64 * FLOAT_SETTINGS_WORDS)()
        C_LIBRARY.fegetenv(self.float_settings)

    def work(self) -> None:
        with suppress(IndexError):  # no share is left
            while True:
                self.outcomes.put(_attempt(*self.unclaimed.pop()))


def _attempt(run_share: Callable[[int], None], share: int) -> Exception | None:
    try:
        run_share(share)
    except Exception as error:
        return error
    return None


_jobs: SimpleQueue[_Shares] = SimpleQueue()
_threads: list[threading.Thread] = []


def run(run_share: Callable[[int], None], shares: int) -> None:
    """Calls `run_share(0)`, `run_share(1)` and so on, with the caller's floating-point settings."""
    with suppress(RuntimeError):  # Python is shutting down, or may have no more threads
        while len(_threads) < shares - 1:
            thread = threading.Thread(target=_serve, name="polycore", daemon=True)
            thread.start()
            _threads.append(thread)
    job = _Shares(run_share, shares)
    for _ in _threads[: shares - 1]:
        _jobs.put(job)
    job.work()
    for _ in range(shares):
        if error := job.outcomes.get():
            raise error


def _serve() -> None:
    while True:
        job = _jobs.get()
        C_LIBRARY.fesetenv(job.float_settings)
        job.work()
