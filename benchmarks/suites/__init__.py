"""The suites. `bench_NAME.py` has a `TITLE`, and `TABLES` of the kinds in `benchmarks.tables`."""

from pathlib import Path
from typing import NamedTuple


class Page(NamedTuple):
    title: str
    suites: list[str]


PAGES = {
    "cpu": Page(
        "On the CPU",
        [
            "numpy",
            "polynomial",
            "torch",
            "derivatives",
            "keras",
            "keras_jax",
            "jax",
            "sklearn",
            "fitting",
            "real_tables",
            "surrogates",
            "selection",
            "equations",
            "sensitivity",
            "dask",
            "conditions",
            "sweep",
        ],
    ),
    "gpu": Page("On a GPU", ["gpu"]),
}
# Only contributors need these. They are measured and saved too, and `--show` prints them.
UNLISTED = sorted(
    {path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")}
    - {suite for page in PAGES.values() for suite in page.suites}
)
