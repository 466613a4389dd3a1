"""The measurements, kept as one JSON file for each suite."""

import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "results"
Record = dict[str, Any]  # what a table's `measure` gives, and its "origin"

_PACKAGES = {name: name for name in ("numpy", "numba", "torch", "jax", "tensorflow", "dask")}
_PACKAGES["sklearn"] = "scikit-learn"


def load(suite: str) -> dict[str, Any]:
    """The suite's "title" and "tables". It has no tables until it has been measured."""
    path = FOLDER / f"{suite}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"tables": []}


def save(suite: str, title: str, table_titles: list[str], record: Record) -> None:
    """Replaces one table's record, and drops those of tables that the suite no longer has."""
    known = {each["title"]: each for each in [*load(suite)["tables"], record]}
    tables = [known[each] for each in table_titles if each in known]
    text = json.dumps({"title": title, "tables": tables}, indent=1, ensure_ascii=False)
    (FOLDER / f"{suite}.json").write_text(text + "\n", encoding="utf-8")


def origin(hardware: str = "") -> dict[str, Any]:
    """The commit, the hardware, and the versions of the libraries that this process has used."""
    commit, edits = (
        _git("rev-parse", "--short", "HEAD"),
        _git("status", "-s", "polycore", "adapters"),
    )
    used = (package for module, package in _PACKAGES.items() if module in sys.modules)
    return {
        "commit": (commit or "unknown") + " with edits" * bool(edits),
        "hardware": hardware or _processor(),
        "versions": {"Python": platform.python_version()} | {p: metadata.version(p) for p in used},
    }


def _git(*arguments: str) -> str:
    done = subprocess.run(
        ["git", *arguments], cwd=FOLDER.parents[1], capture_output=True, text=True
    )
    return done.stdout.strip()


def _processor() -> str:
    name = platform.processor()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0]
    target = os.environ.get("NUMBA_CPU_NAME")
    return f"{os.cpu_count()} cores of {name.strip().lstrip(': ')}" + (
        f", compiled for {target}" if target else ""
    )
