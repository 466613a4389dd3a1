"""The kinds of table that a suite can hold. Each measures itself into a record of plain data."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from benchmarks.records import Record
from benchmarks.timing import Contest, check, race


class Settings(NamedTuple):
    seed: int
    cases: int
    is_timed: bool


class Race(NamedTuple):
    """polycore beside its rivals, on each of a few cases."""

    title: str
    contest: Callable[[Any], Contest]
    cases: Sequence[Any]  # anything whose `str` describes it, usually a `Case`
    ratio: float = 0  # the target: so many times the fastest rival's speed
    seconds: float = 0  # or a target in time
    first_call: float = 0  # the target for a call on fresh memory: so many times the floor
    bar: str = ""  # its label in the chart, if it belongs there
    note: str = ""

    def measure(self, settings: Settings) -> Record:
        rows = (_row(case, self.contest(case), settings, self.first_call) for case in self.cases)
        fields = {name: getattr(self, name) for name in self._field_defaults}
        return {"kind": "race", "title": self.title, **fields, "rows": list(rows)}


class Sweep(NamedTuple):
    """Races on random cases. `draw(seed, count)` gives each one's description and contest."""

    title: str
    draw: Callable[[int, int], Iterable[tuple[str, Contest]]]

    def measure(self, settings: Settings) -> Record:
        rows = [_row(*each, settings) for each in self.draw(settings.seed, settings.cases)]
        return {"kind": "sweep", "title": self.title, "seed": settings.seed, "rows": rows}


class Figures(NamedTuple):
    """Any other measurements: `rows()` gives numbers, text, and booleans for targets met.

    `columns` has each heading with a format such as "{:.2f}×", or "seconds", or "" for no format.
    """

    title: str
    columns: dict[str, str]
    rows: Callable[[], Iterable[Sequence[float | str | bool | None]]]
    note: str = ""

    def measure(self, settings: Settings) -> Record:
        # NumPy's scalars are no JSON.
        rows = [[c.item() if hasattr(c, "item") else c for c in row] for row in self.rows()]
        return {"kind": "figures", **self._asdict(), "rows": rows}


def _row(case: object, contest: Contest, settings: Settings, first_call: float = 0) -> Record:
    check(contest)
    times = race(contest, bool(first_call))._asdict() if settings.is_timed else {}
    return {"case": str(case), **{name: value for name, value in times.items() if value}}
