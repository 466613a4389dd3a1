"""Records as Markdown: a line for each race in the manual, and a line for each case on request."""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks import records
from benchmarks.records import Record
from benchmarks.suites import PAGES

FOLDER = Path(__file__).parent.parent / "docs" / "benchmarks"
# A note may end by stating its targets, which the pages leave out.
_ON_TARGETS = re.compile("The (target is|targets are) .*")


def speed_up(row: Record) -> float:
    return min(row["rivals"].values()) / row["ours"]


def libraries(rivals: Iterable[str]) -> list[str]:
    """The rivals' names, without the plain form that each library ran."""
    return list(
        dict.fromkeys(re.sub(r" (gather|levels|factors|recurrence)$", "", name) for name in rivals)
    )


def write_pages() -> None:
    for name in PAGES:
        (FOLDER / f"{name}.md").write_text(page(name), encoding="utf-8")


def page(name: str) -> str:
    title, suites = PAGES[name]
    lines = [f"# {title}", "", "Written by `python -m benchmarks`; see [the method](index.md)."]
    for suite in suites:
        if tables := (saved := records.load(suite))["tables"]:
            lines += ["", f"## {saved['title']}", *_section(tables), "", _origins(suite, tables)]
    return "\n".join(lines) + "\n"


def in_full(record: Record) -> Iterator[str]:
    """Every case, and whether each target is met: what the command prints."""
    if record["kind"] == "figures":
        yield from _figures(record, range(len(record["columns"])))
        return
    yield from ("", f"### {record['title']}")
    yield from _cases(record["rows"])
    if record["kind"] == "race":
        yield from (f"\nTarget: {verdict}" for verdict in _verdicts(record))


def _figures(record: Record, shown: Sequence[int]) -> Iterator[str]:
    headings, formats = zip(*record["columns"].items(), strict=True)
    cells = ([_cell(row[at], formats[at]) for at in shown] for row in record["rows"])
    yield from ("", f"### {record['title']}")
    yield from _table([headings[at] for at in shown], cells)
    yield from ("", record["note"]) * bool(record["note"])


def _result_columns(record: Record) -> list[int]:
    """The columns that are not about the project's own targets."""
    return [
        at
        for at, heading in enumerate(record["columns"])
        if "target" not in heading.lower().split()
        and not any(isinstance(row[at], bool) for row in record["rows"])
    ]


def _section(tables: list[Record]) -> Iterator[str]:
    if races := [table for table in tables if table["kind"] == "race"]:
        headings = "Work", "polycore", "Fastest rival", "Speed-up", "Least at"
        yield from _table(headings, (row for race in races for row in _summary(race)))
        for note in dict.fromkeys(race["note"] for race in races if race["note"]):
            yield from ("", note)
    for table in tables:
        if table["kind"] == "figures":
            note = _ON_TARGETS.sub("", table["note"]).strip()
            yield from _figures(table | {"note": note}, _result_columns(table))
        elif table["kind"] == "sweep":
            rows = sorted(table["rows"], key=speed_up)
            losses, median = [row for row in rows if speed_up(row) < 1], rows[len(rows) // 2]
            yield (
                f"\nWith seed {table['seed']}, the median speed-up on {len(rows)} random cases is "
                f"{_times(speed_up(median))}, and a rival wins {len(losses)}."
            )
            yield from _cases(losses) if losses else ()


def _summary(race: Record) -> Iterator[Sequence[str]]:
    rows = race["rows"]
    ratios, has_several = [speed_up(row) for row in rows], len(rows) > 1
    yield (
        race["title"],
        _span([row["ours"] for row in rows], _duration),
        ", ".join(libraries(map(_fastest, rows))),
        _times(statistics.median(ratios)) + f" ({_span(ratios, _times)})" * has_several,
        min(rows, key=speed_up)["case"] * has_several,
    )
    if firsts := [row for row in rows if "first_call" in row]:
        yield (
            "the same, on fresh memory",
            _span([row["first_call"] for row in firsts], _duration),
            "the floor",
            f"{_span([row['first_call'] / row['floor'] for row in firsts], _times)} its time",
            "",
        )


def _verdicts(race: Record) -> Iterator[str]:
    rows, ratio, seconds, limit = (race[key] for key in ("rows", "ratio", "seconds", "first_call"))
    if seconds:
        yield _score(_duration(seconds), [row["ours"] < seconds for row in rows])
    elif ratio:
        yield _score(_times(ratio), [speed_up(row) >= ratio for row in rows])
    if firsts := [row["first_call"] <= limit * row["floor"] for row in rows if "first_call" in row]:
        yield _score(f"{_times(limit)} the floor on fresh memory", firsts)


def _cases(rows: list[Record]) -> Iterator[str]:
    has_firsts = any("first_call" in row for row in rows)
    extra = {"first_call": "First call", "floor": "Floor"} if has_firsts else {}
    cells = (
        (
            row["case"],
            _duration(row["ours"]),
            f"{_duration(min(row['rivals'].values()))} ({_fastest(row)})",
            _times(speed_up(row)),
            *(_cell(row.get(key), "seconds") for key in extra),
        )
        for row in rows
    )
    return _table(("Case", "polycore", "Fastest rival", "Speed-up", *extra.values()), cells)


def _origins(suite: str, tables: list[Record]) -> str:
    origins = [table["origin"] for table in tables]
    hardware, commits = (dict.fromkeys(o[key] for o in origins) for key in ("hardware", "commit"))
    versions = dict.fromkeys(" ".join(each) for o in origins for each in o["versions"].items())
    return (
        f"`python -m benchmarks {suite}` at commit {' and '.join(commits)}, on "
        f"{' and '.join(hardware)}; {', '.join(versions)}."
    )


def _table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> Iterator[str]:
    headings = list(headings)
    yield ""
    for cells in (headings, ["---"] * len(headings), *rows):
        yield f"| {' | '.join(cells)} |"


def _fastest(row: Record) -> str:
    return min(row["rivals"], key=row["rivals"].get)


def _cell(value: float | str | None, form: str) -> str:
    if isinstance(value, bool):
        return "met" if value else "**missed**"
    if value is None or isinstance(value, str):
        return value or ""
    return _duration(value) if form == "seconds" else (form or "{}").format(value)


def _score(target: str, are_met: list[bool]) -> str:
    share = f" in {are_met.count(False)} of {len(are_met)}" * (len(set(are_met)) > 1)
    return f"{target}: {_cell(all(are_met), '')}{share}"


def _span(values: list[float], form: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(map(form, (min(values), max(values)))))


def _times(ratio: float) -> str:
    return f"{ratio:.3g}×" if ratio < 1000 else f"{ratio:,.0f}×"


def _duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.3g} µs"
