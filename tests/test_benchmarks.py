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


def test_from_times_to_the_page_the_output_and_the_chart(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "FOLDER", tmp_path)

    def save(record, titles):
        records.save("numpy", "Suite", titles, record | {"origin": records.origin()})

    save(Figures("Gone", {"Size": ""}, lambda: [[1]]).measure(TIMED), ["Gone"])
    figures = Figures("Other", {"Size": "{:.1f} MB", "": ""}, lambda: [(np.float32(2), np.True_)])
    save(figures.measure(TIMED), ["Gone", "Other"])
    rivals = {"torch gather": 0.04, "torch levels": 0.03, "slow": 1}
    rows = [{"case": f"case {t}", "ours": t, "rivals": rivals} for t in (0.01, 0.02, 0.005)]
    race = Race("Work", None, [], 2, bar="Bar").measure(TIMED) | {"rows": rows}
    save(race, ["Work", "Other"])

    page = markdown.page("cpu")
    assert "| 5 ms to 20 ms | torch | 3× (1.5× to 6×) | case 0.02 |" in page
    assert "| 2.0 MB |\n" in page
    assert "Gone" not in page
    assert "\nTarget: 2×: **missed** in 1 of 3" in markdown.in_full(race)
    assert "| 2.0 MB | met |" in markdown.in_full(figures.measure(TIMED))
    assert list(chart.bars()) == [("Bar", "over the fastest of torch, slow", [3, 1.5, 6])]


def test_a_race_times_every_contestant():
    contest = Contest(lambda: None, {"sleeper": lambda: time.sleep(0.002)}, None, pause=0)
    [row] = Race("Work", lambda _: contest, ["a case"]).measure(TIMED)["rows"]
    assert row["rivals"]["sleeper"] >= 0.002
    assert row["ours"] > 0
