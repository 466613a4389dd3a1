"""A form: one way to multiply the factors out, as a short program over arrays, with its cost."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from polycore.kernels.interface import Array
from polycore.terms.plan import ONE, unroll

# The time for one value of an operation and its gradient, in nanoseconds on a CPU. The gradient of
# a slice fills an array as wide as its source.
_MULTIPLY, _TAKE, _COPY, _SLICE = 1.2, 1.6, 0.4, 0.35
_OPERATION, _ROW = 6000.0, 2.0  # what any operation costs besides, once and for each row
_ONES = -1  # stands for a column of ones among the parts of a concatenation


class Columns(Protocol):
    """The primitives that move columns."""

    def take(self, values: Array, index: np.ndarray) -> Array: ...
    def columns(self, values: Array, start: int, stop: int) -> Array: ...
    def concatenate(self, parts: Sequence[Array]) -> Array: ...
    def with_ones(self, parts: Sequence[Array]) -> Array: ...


class _Step(NamedTuple):
    operation: Callable[..., Array]  # of the `Columns`, and then the sources' arrays
    sources: tuple[int, ...]


def _with_ones(on: Columns, *parts: Array) -> Array:
    return on.with_ones(parts)


def _concatenate(on: Columns, *parts: Array) -> Array:
    return on.concatenate(parts)


class Form:
    """Arrays go by number: first the factors of each degree, and then each step's result.

    The slots of a plan stay in the arrays that they were made in, until a gather needs them joined.
    """

    def __init__(self, level_widths: Sequence[int], reuses_slices: bool = True) -> None:
        self._reuses_slices = reuses_slices
        self.n_levels = len(level_widths)
        self.has_gathers = False
        self._steps: list[_Step] = []
        self._row_cost = sum(_ROW + _MULTIPLY * width for width in level_widths[1:])
        self._widths: list[int] = []
        self._known: dict[Hashable, int] = {}
        self._products: set[int] = set()
        self._last_uses: dict[int, int] = {}
        self._blocks, self._starts = [_ONES], [ONE, 1]  # the arrays that hold the slots, and where
        for number, width in enumerate(level_widths):
            self._widths.append(width)
            self.fill_slots(number)

    def cost(self, rows: int) -> float:
        return _OPERATION * len(self._widths) + rows * self._row_cost

    def run(self, columns: Columns, levels: Sequence[Array]) -> Array:
        """The last step's result. Every other array is let go after its last use."""
        arrays, last_uses = list(levels), self._last_uses
        for number, (operation, sources) in enumerate(self._steps, self.n_levels):
            arrays.append(operation(columns, *map(arrays.__getitem__, sources)))
            for source in sources:
                if last_uses[source] == number:
                    arrays[source] = None
        return arrays[-1]

    def _add(self, operation: Callable[..., Array], sources: Sequence[int], width: int) -> int:
        number = len(self._widths)
        self._steps.append(_Step(operation, tuple(sources)))
        self._widths.append(width)
        self._last_uses.update(dict.fromkeys(sources, number))
        self._row_cost += _ROW
        return number

    def fill_slots(self, number: int) -> None:
        """Makes an array's columns the next slots."""
        self._blocks.append(number)
        self._starts.append(self._starts[-1] + self._widths[number])

    def multiply(self, left: int, right: int) -> int:
        width = max(self._widths[left], self._widths[right])
        self._row_cost += _MULTIPLY * width
        self._products.add(number := self._add(lambda _, a, b: a * b, (left, right), width))
        return number

    def _slice(self, source: int, start: int, stop: int) -> int:
        if source == _ONES or stop - start == self._widths[source]:
            return source
        if (key := ("slice", source, start, stop)) not in self._known or not self._reuses_slices:
            self._row_cost += _SLICE * self._widths[source]
            self._known[key] = self._add(
                lambda on, array: on.columns(array, start, stop), (source,), stop - start
            )
        return self._known[key]

    def join(self, parts: Sequence[int]) -> int:
        """The parts side by side: a new array, unless the only part is one already."""
        if len(parts) == 1 and parts[0] in self._products:
            return parts[0]
        if (key := ("join", *parts)) in self._known:
            return self._known[key]
        has_ones = parts[0] == _ONES and len(parts) > 1
        sources = [
            self._slice(self.join([_ONES, 0]), 0, 1) if part == _ONES else part
            for part in parts[has_ones:]
        ]
        width = has_ones + sum(self._widths[source] for source in sources)
        self._row_cost += _COPY * width
        self._known[key] = self._add(_with_ones if has_ones else _concatenate, sources, width)
        return self._known[key]

    def _block_of(self, slot: int) -> int:
        return bisect_right(self._starts, slot) - 1

    def slices(self, start: int, length: int) -> list[int]:
        """Consecutive slots, as a slice of each array that holds some of them."""
        found, stop = [], start + length
        for at in range(self._block_of(start), self._block_of(stop - 1) + 1):
            low, high = self._starts[at : at + 2]
            found.append(
                self._slice(self._blocks[at], max(start, low) - low, min(stop, high) - low)
            )
        return found

    def gather(self, slots: Callable[[], np.ndarray], lowest: int, highest: int, width: int) -> int:
        """Any slots from `lowest` to `highest`. They are listed only if this form is ever run."""
        at = self._block_of(lowest)
        if at and at == self._block_of(highest):
            source, first = self._blocks[at], self._starts[at]
        else:
            source, first = self.join(self._blocks), ONE
        self.has_gathers = True
        index = cache(lambda: slots() - first)
        self._row_cost += _TAKE * width
        return self._add(lambda on, array: on.take(array, index()), (source,), width)

    def sliced_products(self, runs: np.ndarray) -> list[int]:
        """For each run, a column times a slice; or the slice alone."""
        parts = []
        for left, right, length in runs.tolist():
            for rest in self.slices(right, length):
                parts.append(rest if left == ONE else self.multiply(self.slices(left, 1)[0], rest))
        return parts

    def gathered_products(self, runs: np.ndarray) -> int:
        """All runs at once, as the product of two gathers."""
        left, right, length = runs.T
        width, last = int(length.sum()), (right + length).max() - 1
        rests = self.gather(lambda: unroll(runs)[1], right.min(), last, width)
        if left.max() == ONE:
            return rests
        return self.multiply(
            self.gather(lambda: unroll(runs)[0], left.min(), left.max(), width), rests
        )
