"""The inputs that are timed."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tests import oracle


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


def large(inputs: int, degree: int, dtype: str = "float32", **options: Any) -> Case:
    """A case with about 55 MB of output."""
    return sized(55, Case(1, inputs, degree, dtype, extra=tuple(options.items())))


def sized(megabytes: float, case: Case) -> Case:
    """The case, with the rows that make so much output."""
    row_bytes = np.dtype(case.dtype).itemsize * len(case.terms)
    return case._replace(rows=int(megabytes * 1e6 / row_bytes))


def doubles(*shapes: tuple[int, int, int]) -> list[Case]:
    return [Case(*shape, "float64") for shape in shapes]


USUAL = [large(4, 3), large(10, 3), large(32, 2)]
UNUSUAL = [large(16, 4), large(1, 25), large(3, 7, "float64")]
MEDIUM = [sized(1.5, Case(1, 10, 3)), Case(1200, 47, 2), Case(30_000, 5, 3)]
CHOSEN = tuple((j % 10, j * 3 % 10, j // 10) for j in range(10)) + tuple((j, j) for j in range(10))
VARIED = [
    large(10, 3, family="legendre", domain=(0, 1)),
    large(2, 12, family="hermite"),
    large(10, 3, terms=CHOSEN),
    large(20, 5, max_interaction=1),
]
