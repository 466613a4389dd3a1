"""The limits past which a fit is refused, and the errors that say so."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

WAY_OUT = (
    "The usual causes are a fill value or an outlier, and weights or targets that span dozens of "
    "decades. Remove those rows, take logarithms of skewed columns, lower the degree, or fit a "
    "sample of the rows."
)
_SURELY_FITS = 2**27  # bytes, below which asking the system would only cost time
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class OutOfReach(ValueError):
    """The least-squares fit exists, but cannot be computed accurately within the limits."""


def check_memory(values: int, n_terms: int) -> None:
    """Refuses a step that would hold more float64 values than there is room for."""
    if 8 * values > _SURELY_FITS and 8 * values > (free := _free_bytes()):
        raise MemoryError(
            f"fitting {n_terms:,} terms to these rows needs about {8 * values / 1e9:,.1f} GB, and "
            f"{free / 1e9:,.1f} GB are free. Ask for fewer terms: a lower degree, max_interaction, "
            "interaction_only, q_norm or terms."
        )


def _free_bytes() -> int:
    """psutil reports the host's memory, but a container is killed at its own limit."""
    used = psutil.Process().memory_info().rss
    rooms = (max(limit - used, 0) for limit in _group_limits())
    return min([psutil.virtual_memory().available, *rooms])


def _group_limits() -> Iterator[int]:
    """The limits of this process's Linux control groups, versions 2 and 1, and of those above."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        name, group = "memory.limit_in_bytes" if controller else "memory.max", Path(path[1:])
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                yield int((_GROUPS / controller / folder / name).read_text())
