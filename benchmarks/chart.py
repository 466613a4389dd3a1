"""The README's chart: a bar for each race that asks for one, labelled with the rivals in it."""

import statistics
import textwrap
from collections.abc import Iterator

from benchmarks import records
from benchmarks.markdown import FOLDER, libraries, speed_up
from benchmarks.suites import PAGES


def bars() -> Iterator[tuple[str, str, list[float]]]:
    """Each bar's work, whom it raced, and its speed-ups."""
    suites = (suite for page in PAGES.values() for suite in page.suites)
    for table in (table for suite in suites for table in records.load(suite)["tables"]):
        if table.get("bar"):
            raced = libraries(name for row in table["rows"] for name in row["rivals"])
            rivals = "the fastest of " * (len(raced) > 1) + ", ".join(raced)
            yield table["bar"], f"over {rivals}", [speed_up(row) for row in table["rows"]]


def draw() -> None:
    from matplotlib.figure import Figure

    found = list(bars())
    figure = Figure((9, 0.7 + 0.55 * len(found)), layout="constrained")
    axes = figure.subplots()
    for at, (work, rivals, ratios) in enumerate(found):
        axes.barh(at, statistics.median(ratios), 0.7, color="#9ecae1")
        axes.plot(ratios, [at] * len(ratios), ".", color="#08519c")
        place = {"transform": axes.get_yaxis_transform(), "ha": "right"}
        axes.text(-0.01, at - 0.08, work, va="bottom", **place)
        axes.text(-0.01, at - 0.02, textwrap.fill(rivals, 60), va="top", size=8, c="0.35", **place)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(yticks=[], xlabel="speed-up on large inputs (bar: median; dots: shapes)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(FOLDER / "chart.png", dpi=110)
