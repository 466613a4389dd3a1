"""Contestants take turns, every result is checked, and allocating and freeing are both timed."""

import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polycore.arrays import memory

Call = Callable[[], Any]
CHECKED_ROWS = 3
AFTER_BLAS = 0.13  # OpenBLAS spins for this long
_ROUNDS, _SHORTEST_TURN, _SLOW = 5, 0.025, 0.15  # times are in seconds


def wall_clock(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def cpu_seconds(call: Call) -> tuple[Any, float]:
    """The call's result, and the time that it took on all threads together."""
    start = time.process_time()
    return call(), time.process_time() - start


def peak_bytes(call: Call) -> int:
    """The most that a call allocates, after a first one that compiles."""
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@dataclass
class Contest:
    ours: Call
    rivals: dict[str, Call]
    expected: np.ndarray | None  # the first rows of every contestant's result
    floor: Call | None = None
    unchecked: tuple[str, ...] = ()  # rivals that compute something else
    pause: float = 0.02  # seconds for the last contestant's threads to stop spinning
    clock: Callable[[Call, int], float] = wall_clock


class Result(NamedTuple):
    """Seconds for a call."""

    ours: float
    rivals: dict[str, float]
    first_call: float | None = None
    floor: float | None = None


def check(contest: Contest) -> None:
    """Calls every contestant once, which also compiles it, and compares the results."""
    for name, call in {"polycore": contest.ours, **contest.rivals}.items():
        result = call()
        if contest.expected is not None and name not in contest.unchecked:
            _compare(name, result, contest.expected)


def _compare(name: str, result: Any, expected: np.ndarray) -> None:
    head = result[: len(expected)]
    if hasattr(head, "toarray"):
        head = head.toarray()
    if hasattr(head, "detach"):
        head = head.detach().cpu().double()
    error = np.linalg.norm(np.asarray(head, float) - expected) / np.linalg.norm(expected)
    rounds_every_product = name != "polycore" and "float16" in str(result.dtype)
    if not error < (0.1 if rounds_every_product else 1e-3):
        raise AssertionError(f"{name} is wrong by {error:.1e}")


def race(contest: Contest, with_first_call: bool = False) -> Result:
    """Times a checked contest. Rivals three times slower than the best drop out after a trial."""
    calls = {"polycore": contest.ours, **contest.rivals}
    trials = {name: _trial(contest, call) for name, call in calls.items()}
    best = min(trials[name] for name in contest.rivals)
    turns: dict[str, list[float]] = {
        name: [] for name in calls if name == "polycore" or trials[name] <= 3 * best
    }
    for _ in range(_ROUNDS if best < _SLOW else 2):
        for name, seconds in turns.items():
            time.sleep(contest.pause)
            if trials[name] < 0.02:
                calls[name]()
            seconds.append(contest.clock(calls[name], 1 + int(_SHORTEST_TURN / trials[name])))
    times = {name: _typical(turns.get(name, [trial])) for name, trial in trials.items()}
    fresh = _on_fresh_memory(contest.ours, contest.floor) if with_first_call else ()
    return Result(times.pop("polycore"), times, *fresh)


def _trial(contest: Contest, call: Call) -> float:
    seconds = contest.clock(call, 1)
    return seconds if seconds > _SLOW else min(seconds, *(contest.clock(call, 1) for _ in "12"))


def _on_fresh_memory(ours: Call, floor: Call | None) -> tuple[float, ...]:
    """Single calls, without the freeing, with no earlier output's memory left to reuse."""
    if floor is None:
        return ()
    turns: dict[Call, list[float]] = {ours: [], floor: []}
    for call in [ours, floor] * (2 * _ROUNDS):
        memory.release()
        start = time.perf_counter()
        result = call()
        turns[call].append(time.perf_counter() - start)
        del result
    return tuple(map(_typical, turns.values()))


def _typical(seconds: list[float]) -> float:
    """The lower quartile, because a shared machine only ever adds time. Four digits are plenty."""
    return float(f"{sorted(seconds)[len(seconds) // 4]:.4g}")
