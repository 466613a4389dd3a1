"""Standardization as data for the kernels and the lowered form."""

from functools import cached_property
from typing import Any

import numpy as np

# A mean of this many deviations costs float32 four of its 24 bits.
_LARGEST_OFFSET = 16
# Beyond this, terms could leave float32's range although their standardized values do not.
_LARGEST_SIZE = 1e25


class Scaling:
    """`(term - mean) / std` for every column. Its float64 arrays never change."""

    def __init__(self, means: np.ndarray, stds: np.ndarray) -> None:
        self.means, self.stds = np.array(means, np.float64), np.array(stds, np.float64)
        self.means.flags.writeable = self.stds.flags.writeable = False
        self._tables: dict[np.dtype, np.ndarray] = {}
        self._uploads: dict[Any, Any] = {}

    @cached_property
    def is_identity(self) -> bool:
        return not self.means.any() and bool((self.stds == 1).all())

    @cached_property
    def worst_offset(self) -> float:
        """How many times standardizing magnifies float32's rounding of a term, at most."""
        in_range = (self.stds < _LARGEST_SIZE) & (self.stds > 1 / _LARGEST_SIZE)
        return float((abs(self.means) / self.stds).max(initial=0)) if in_range.all() else np.inf

    @cached_property
    def needs_float64(self) -> bool:
        """Whether float32 terms would lose the digits or the range that standardizing keeps."""
        return self.worst_offset > _LARGEST_OFFSET

    def table(self, dtype: np.dtype) -> np.ndarray:
        """The rows mean and 1 / std."""
        if dtype not in self._tables:
            self._tables[dtype] = np.array([self.means, 1 / self.stds], dtype)
        return self._tables[dtype]

    def addresses(self, gpu: Any) -> tuple[int, int]:
        """Where that GPU holds copies of the means and the stds."""
        if gpu not in self._uploads:
            self._uploads.setdefault(gpu, gpu.upload([self.means, self.stds]))
        return self._uploads[gpu].addresses


class Watch:
    """Float64 statistics that a framework holds, and that anyone may have written to."""

    _last: tuple[bytes, bytes, Scaling | None] = b"", b"", None

    def current(self, means: Any, stds: Any) -> Scaling | None:
        """For two contiguous buffers, of one size in every call. None if they change nothing."""
        last_means, last_stds, scaling = self._last
        # Of the ways to compare memory, this alone neither copies nor looks at single bytes.
        if not (last_means.startswith(means) and last_stds.startswith(stds)):
            last_means, last_stds = bytes(means), bytes(stds)
            scaling = Scaling(np.frombuffer(last_means), np.frombuffer(last_stds))
            scaling = None if scaling.is_identity else scaling
            self._last = last_means, last_stds, scaling
        return scaling
