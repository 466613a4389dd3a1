"""The README's chart, drawn from the tables."""

import statistics

import matplotlib.pyplot as plt

from benchmarks.tables import FOLDER

BARS = {
    "NumPy expand": ("numpy", "`Basis.expand`, large"),
    "NumPy VJP": ("numpy", "`Basis.vjp`"),
    "PyTorch forward + backward": ("torch", "Forward and backward, large"),
    "PyTorch forward + backward, GPU": ("gpu", "Forward and backward"),
    "Keras forward + gradient": ("keras", "Forward and gradient, large"),
    "scikit-learn transform": ("sklearn", "`transform`, order C"),
    "scikit-learn fit": ("sklearn", "`fit`, beside LinearRegression"),
}


def _speed_ups(page: str, title: str) -> list[float]:
    section = (
        (FOLDER / f"{page}.md")
        .read_text(encoding="utf-8")
        .split(f"## {title}\n")[1]
        .split("\n## ")[0]
    )
    rows = (line.split(" | ") for line in section.splitlines() if line.startswith("| ("))
    return [float(cells[3].rstrip("×")) for cells in rows]


def draw() -> None:
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for label, source in BARS.items():
        ratios = _speed_ups(*source)
        axes.barh(label, statistics.median(ratios), color="#9ecae1")
        axes.plot(ratios, [label] * len(ratios), ".", color="#08519c")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("times the fastest rival's speed on large inputs (bar: median; dots: shapes)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(FOLDER / "chart.png", dpi=110)
