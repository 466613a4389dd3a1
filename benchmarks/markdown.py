"""Records as Markdown: a line for each race in the manual, and a line for each case on request."""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks import records
from benchmarks.records import Record
from benchmarks.suites import PAGES

FOLDER = Path(__file__).parent.parent / "docs" / "benchmarks"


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
    yield from ("", f"### {record['title']}")
    if record["kind"] != "figures":
        yield from _cases(record["rows"])
        return
    formats = record["columns"].values()
    yield from _table(record["columns"], (map(_cell, row, formats) for row in record["rows"]))
    yield from ("", record["note"]) * bool(record["note"])


def _section(tables: list[Record]) -> Iterator[str]:
    if races := [table for table in tables if table["kind"] == "race"]:
        headings = "Work", "polycore", "Fastest rival", "Speed-up", "Target"
        yield from _table(headings, (row for race in races for row in _summary(race)))
        for note in dict.fromkeys(race["note"] for race in races if race["note"]):
            yield from ("", note)
    for table in tables:
        if table["kind"] == "figures":
            yield from in_full(table)
        elif table["kind"] == "sweep":
            rows = sorted(table["rows"], key=speed_up)
            losses, median = [row for row in rows if speed_up(row) < 1], rows[len(rows) // 2]
            yield (
                f"\nWith seed {table['seed']}, the median speed-up on {len(rows)} random cases is "
                f"{_times(speed_up(median))}, and a rival wins {len(losses)}."
            )
            yield from _cases(losses) if losses else ()


def _summary(race: Record) -> Iterator[Sequence[str]]:
    rows, ratio, seconds = race["rows"], race["ratio"], race["seconds"]
    ratios = [speed_up(row) for row in rows]
    spread = f" ({_span(ratios, _times)})" * (len(rows) > 1)
    if seconds:
        target = _score(_duration(seconds), [row["ours"] < seconds for row in rows])
    else:
        target = _score(_times(ratio), [each >= ratio for each in ratios]) if ratio else ""
        if len(rows) > 1 and min(ratios) < ratio:
            target += f", most at {min(rows, key=speed_up)['case']}"
    yield (
        race["title"],
        _span([row["ours"] for row in rows], _duration),
        ", ".join(libraries(map(_fastest, rows))),
        _times(statistics.median(ratios)) + spread,
        target,
    )
    if firsts := [row for row in rows if "first_call" in row]:
        over = [row["first_call"] / row["floor"] for row in firsts]
        yield (
            "the same, on fresh memory",
            _span([row["first_call"] for row in firsts], _duration),
            "the floor",
            f"{_span(over, _times)} its time",
            _score(_times(race["first_call"]), [each <= race["first_call"] for each in over]),
        )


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
