"""What a simulated launch would get wrong on a card, where threads run in any order."""

import threading
from collections import Counter, defaultdict


class Hazard(Exception):
    pass


class Monitor:
    """Watches one launch. Only a barrier orders two threads, and only within a block."""

    def __init__(self):
        self._lock = threading.Lock()
        self._barriers = Counter()  # by (block, thread): how many it has passed
        self._writes, self._reads = {}, defaultdict(dict)

    @staticmethod
    def _running():
        thread = threading.current_thread()
        return tuple(thread.blockIdx), thread.thread_id

    def barrier(self):
        self._barriers[self._running()] += 1
        threading.current_thread().syncthreads()

    def barrier_or(self, value):
        self._barriers[self._running()] += 1
        return threading.current_thread().syncthreads_or(value)

    def access(self, place, is_write, is_shared=False):
        block, _ = running = self._running()
        now, place = self._barriers[running], (block, place) if is_shared else place
        with self._lock:
            earlier = dict(self._reads[place]) if is_write else {}
            if place in self._writes:
                writer, then = self._writes[place]
                earlier[writer] = max(then, earlier.get(writer, 0))
            elif is_shared and not is_write:
                raise Hazard(f"shared memory {place} is read before it is written")
            for other, then in earlier.items():
                if other != running and (other[0] != block or then == now):
                    raise Hazard(f"threads {other} and {running} race for {place}")
            if is_write:
                self._writes[place] = running, now
            else:
                self._reads[place][running] = now

    def check_barriers(self, threads):
        for block in {block for block, _ in self._barriers}:
            if len({self._barriers[block, thread] for thread in range(threads)}) > 1:
                raise Hazard(f"the threads of block {block} meet different barriers")


class Watched:
    """An array that a kernel indexes from `start` on, with every access checked."""

    def __init__(self, monitor, values, start=0, is_shared=False):
        self._monitor, self._values, self._start = monitor, values, start
        self._address, self._is_shared = 0 if is_shared else values.ctypes.data, is_shared

    def _checked(self, index, is_write):
        at = int(index) + self._start
        if not 0 <= at < len(self._values):
            raise Hazard(f"index {at} is outside an array of {len(self._values)}")
        self._monitor.access(self._address + at * self._values.itemsize, is_write, self._is_shared)
        return at

    def __getitem__(self, index):
        return self._values[self._checked(index, False)]

    def __setitem__(self, index, value):
        self._values[self._checked(index, True)] = value
