"""What the lowered form asks of a framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polycore.kernels.interface import Array


@dataclass
class Primitives(ABC):
    """A framework's operations for one call. They act on the last axis.

    Its arrays also need `+`, `-`, `*` and `/`, which broadcast, with an array or a Python float on
    the right. A NumPy table that is passed in never changes. It lives as long as its plan or its
    domain, so a cache of such tables must hold them weakly.

    The fields after `dtype` choose among forms that differ only in cost and in rounding.
    """

    dtype: str  # of every float array: "float32" or "float64"
    rows: int | None = None  # None where a graph leaves it open
    is_compiled: bool = False  # whether a compiler will fuse the operations
    is_brief: bool = False  # whether the work is so little that only their number counts

    @property
    def epsilon(self) -> float:
        """The relative spacing of the values that the arithmetic gives."""
        return float(np.finfo(self.dtype).eps)

    @abstractmethod
    def constant(self, table: np.ndarray) -> Array:
        """A vector of `dtype`, as an array."""

    @abstractmethod
    def take(self, values: Array, index: np.ndarray) -> Array:
        """The columns that an int64 vector names."""

    @abstractmethod
    def concatenate(self, parts: Sequence[Array]) -> Array:
        """A new array, even of one part."""

    @abstractmethod
    def ones_like(self, values: Array) -> Array: ...

    def columns(self, values: Array, start: int, stop: int) -> Array:
        return values[..., start:stop]

    def with_ones(self, parts: Sequence[Array]) -> Array:
        """A column of ones, and then the parts."""
        return self.concatenate([self.ones_like(self.columns(parts[0], 0, 1)), *parts])

    def split(self, ends: Array) -> tuple[Array, Array]:
        """A float64 array as two of `dtype`: its rounded values, and what the rounding lost.

        Only a domain that is not a constant needs it.
        """
        raise NotImplementedError

    def alias(self, values: Array) -> Array:
        """The second operand of an array's product with itself."""
        return values

    def divisor(self, stds: Array) -> Array:
        """Where subnormal numbers count as 0, this raises them to the smallest normal one."""
        return stds

    def linear(self, values: Array, weights: Array) -> Array:
        """(..., P), (k, P) -> (..., k), in full precision."""
        return values @ weights.T

    def transposed(self, values: Array) -> Array:
        """(..., k) -> (k, n). Only gradients need it."""
        return values.reshape(math.prod(values.shape[:-1]), values.shape[-1]).T

    def add_at(self, values: Array, index: np.ndarray, width: int) -> Array:
        """Adds each column into that of `width` zeros which `index` names.

        Only the gradient by x needs it.
        """
        raise NotImplementedError
