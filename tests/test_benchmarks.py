"""The published figures are the saved measurements, and a wrong contestant gets no figure."""

import time

import numpy as np
import pytest

from benchmarks import chart, markdown, records
from benchmarks.suites import PAGES
from benchmarks.tables import Figures, Race, Settings
from benchmarks.timing import Contest

TIMED = Settings(seed=0, cases=0, is_timed=True)


@pytest.mark.parametrize("name", PAGES)
def test_pages_are_written_from_the_data(name):
    assert (markdown.FOLDER / f"{name}.md").read_text(encoding="utf-8") == markdown.page(name)


def test_a_wrong_rival_stops_the_race():
    contest = Contest(lambda: np.ones(2), {"sloppy": lambda: np.array([1, 1.01])}, np.ones(2))
    with pytest.raises(AssertionError, match="sloppy is wrong"):
        Race("Work", lambda _: contest, ["a case"]).measure(TIMED)


def test_from_times_to_the_page_and_the_chart(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "FOLDER", tmp_path)
    monkeypatch.setattr(time, "sleep", lambda _: None)

    def contest(ours):
        """On a made-up clock, where a call returns its time."""
        rivals = {"torch gather": lambda: 0.04, "torch levels": lambda: 0.03, "slow": lambda: 1}
        return Contest(lambda: ours, rivals, None, clock=lambda call, _: call())

    def save(table, titles):
        records.save("numpy", "Suite", titles, table.measure(TIMED) | {"origin": records.origin()})

    save(Figures("Gone", {"Size": ""}, lambda: [[1]]), ["Gone"])
    figures = Figures("Other", {"Size": "{:.1f} MB", "": ""}, lambda: [(np.float32(2), np.True_)])
    save(figures, ["Gone", "Other"])
    save(Race("Work", contest, [0.01, 0.02, 0.005], 2, bar="Bar"), ["Work", "Other"])

    page = markdown.page("cpu")
    row = "| 5 ms to 20 ms | torch | 3× (1.5× to 6×) | 2×: **missed** in 1 of 3, most at 0.02 |"
    assert row in page
    assert "| 2.0 MB | met |" in page
    assert "Gone" not in page
    assert list(chart.bars()) == [("Bar", "over the fastest of torch, slow", [3, 1.5, 6])]
