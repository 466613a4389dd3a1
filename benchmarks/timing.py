"""Contestants take turns, every result is checked, and allocation is inside the timing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tests import oracle

Call = Callable[[], Any]
CHECKED_ROWS = 3
AFTER_BLAS = 0.13  # OpenBLAS spins for this long
_ATTEMPTS, _ROUNDS, _SHORTEST_TURN = 3, 9, 2e-3


class Case(NamedTuple):
    rows: int
    inputs: int
    degree: int
    dtype: str = "float32"
    order: str = "C"
    extra: tuple[tuple[str, Any], ...] = ()  # options of the basis

    @property
    def options(self) -> dict[str, Any]:
        extra = dict(self.extra)
        return extra if "terms" in extra else {"degree": self.degree, **extra}

    @property
    def terms(self) -> list[tuple[int, ...]]:
        return _list_terms(self._replace(rows=0))

    @property
    def suits_scikit_learn(self) -> bool:
        return self.options.keys() <= {"degree", "include_bias", "interaction_only"}

    def points(self) -> np.ndarray:
        return np.asarray(self.random(self.inputs), order=self.order)  # type: ignore[call-overload]

    def random(self, width: int, seed: int = 0) -> np.ndarray:
        """Far enough from zero that no power is subnormal."""
        values = np.random.default_rng(seed).random((self.rows, width), np.float32)
        return (0.5 + values / 2).astype(self.dtype, copy=False)

    def __str__(self) -> str:
        options = (f"{len(v)} terms" if k == "terms" else f"{k}={v}" for k, v in self.extra)
        notes = [self.dtype, *["x in order F"] * (self.order == "F"), *options]
        return f"({self.rows}, {self.inputs}, {self.degree}) {', '.join(notes)}"


@lru_cache(maxsize=4)
def _list_terms(case: Case) -> list[tuple[int, ...]]:
    return oracle.list_terms(case.inputs, **case.options)


def wall_clock(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    elapsed = time.perf_counter() - start
    del result  # freeing is not part of a call
    return elapsed / repeats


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
    ours: float
    rival: str
    theirs: float
    floor: float | None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def _check(name: str, result: Any, expected: np.ndarray) -> None:
    head = result[: len(expected)]
    if hasattr(head, "toarray"):
        head = head.toarray()
    if hasattr(head, "detach"):
        head = head.detach().cpu().double()
    error = np.linalg.norm(np.asarray(head, float) - expected) / np.linalg.norm(expected)
    rounds_every_product = name != "polycore" and "float16" in str(result.dtype)
    if not error < (0.1 if rounds_every_product else 1e-3):
        raise AssertionError(f"{name} is wrong by {error:.1e}")


def race(contest: Contest) -> Result:
    """Checks the contestants and times them; again, if the floor shows that the machine stalled."""
    calls = {"polycore": contest.ours, **contest.rivals}
    for name, call in calls.items():
        result = call()
        if contest.expected is not None and name not in contest.unchecked:
            _check(name, result, contest.expected)
        del result
    if contest.floor:
        calls["floor"] = contest.floor
        contest.floor()
    for _ in range(_ATTEMPTS):
        times = _times(contest, calls)
        floor = times.pop("floor", None)
        if floor is None or floor <= min(times.values()):
            break
        floor = None
    ours = times.pop("polycore")
    rival = min(times, key=times.__getitem__)
    return Result(ours, rival, times[rival], floor)


def _times(contest: Contest, calls: dict[str, Call]) -> dict[str, float]:
    """Rivals three times slower than the best one drop out after a round."""
    first = {name: min(contest.clock(call, 1) for _ in range(2)) for name, call in calls.items()}
    best = min(first[name] for name in contest.rivals)
    times: dict[str, list[float]] = {
        name: [] for name in calls if name not in contest.rivals or first[name] <= 3 * best
    }
    for _ in range(_ROUNDS if best < 0.3 else 3):
        for name, turns in times.items():
            time.sleep(contest.pause)
            if first[name] < 0.02:
                calls[name]()
            turns.append(contest.clock(calls[name], max(int(_SHORTEST_TURN / first[name]), 1)))
    # The lower quartile, because a shared machine only ever adds time.
    return {name: sorted(turns)[len(turns) // 4] for name, turns in times.items()}
