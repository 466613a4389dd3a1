"""A pool of Python threads for kernels, which release the GIL.

It stands in for Numba's pool where that is not OpenMP's. Under TBB, Numba complains at every fork
once a second thread has been involved, and its workqueue aborts if two threads use it at once.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue


class _Job:
    def __init__(self, run_share: Callable[[int], None], shares: int) -> None:
        # Claiming a share takes it away, so a thread that comes late keeps no operand alive.
        self.unclaimed = [(run_share, share) for share in reversed(range(shares))]
        self.outcomes: SimpleQueue[Exception | None] = SimpleQueue()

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


_jobs: SimpleQueue[_Job] = SimpleQueue()
_threads: list[threading.Thread] = []


def run(run_share: Callable[[int], None], shares: int) -> None:
    """Calls `run_share(0)`, `run_share(1)`, ... The caller takes those that no thread has."""
    with suppress(RuntimeError):  # Python is shutting down, or may have no more threads
        while len(_threads) < shares - 1:
            thread = threading.Thread(target=_serve, name="polycore", daemon=True)
            thread.start()
            _threads.append(thread)
    job = _Job(run_share, shares)
    for _ in _threads[: shares - 1]:
        _jobs.put(job)
    job.work()
    for _ in range(shares):
        if error := job.outcomes.get():
            raise error


def _serve() -> None:
    while True:
        _jobs.get().work()
