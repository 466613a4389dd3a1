"""The two ways to multiply the factors out to the terms, and the choice between them.

Gathers take few operations, however wide the basis. Slices take a few for each of the plan's runs,
but move far fewer values, and a compiler fuses them away.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple, Protocol

import numpy as np

from polycore.kernels.interface import Array
from polycore.lowered.primitives import Primitives
from polycore.terms.plan import ONE, Plan, join_runs

# Compile time grows faster than the number of runs, and beyond some hundreds so does a gradient's.
_MOST_COMPILED_RUNS, _MOST_RUNS = 96, 512
# Starting an eager run, with its gradient, takes as long as gathering this many values.
_VALUES_PER_RUN = 2**14


class Columns(Protocol):
    """The primitives that move columns."""

    def take(self, values: Array, index: np.ndarray) -> Array: ...
    def columns(self, values: Array, start: int, stop: int) -> Array: ...
    def concatenate(self, parts: Sequence[Array]) -> Array: ...
    def with_ones(self, parts: Sequence[Array]) -> Array: ...


class Gathers(NamedTuple):
    """The terms as a product of gathers from 1 and the factors."""

    n_levels: int  # how many degrees of factors it starts from
    places: tuple[np.ndarray, ...]  # for each place in a product, every term's slot

    def run(self, on: Columns, levels: Sequence[Array]) -> Array:
        slots = on.with_ones(levels)
        # From the last place to the first, which is the order of the kernels.
        taken = (on.take(slots, index) for index in reversed(self.places))
        return reduce(lambda product, factor: factor * product, taken)


class Slices(NamedTuple):
    """The terms as runs, as in a plan: each is one slot times a slice of consecutive slots."""

    level_widths: list[int]  # the number of factors of each degree that it starts from
    stages: tuple[np.ndarray, ...]
    outputs: np.ndarray
    is_compiled: bool

    @property
    def n_levels(self) -> int:
        return len(self.level_widths)

    def run(self, on: Columns, levels: Sequence[Array]) -> Array:
        # The slots stay in the arrays that they were made in, since joining them would be a copy.
        blocks, starts = list(levels), np.cumsum([1, *self.level_widths]).tolist()

        def piece(at: int, start: int, stop: int) -> Array:
            low, high = starts[at : at + 2]
            if start <= low and high <= stop:
                return blocks[at]
            return on.columns(blocks[at], max(start, low) - low, min(stop, high) - low)

        # An eager slice is worth reusing. XLA fuses the gradient better if each has one use.
        cut: Callable[[int, int, int], Array] = piece if self.is_compiled else cache(piece)

        def slots(start: int, stop: int) -> list[Array]:
            ones = [on.columns(on.with_ones(levels[:1]), 0, 1)] if start == ONE else []
            spanned = range(bisect_right(starts, max(start, 1)) - 1, bisect_right(starts, stop - 1))
            return ones + [cut(at, start, stop) for at in spanned]

        def products(runs: np.ndarray) -> Array:
            parts = [
                rest if left == ONE else slots(left, left + 1)[0] * rest
                for left, right, length in runs.tolist()
                for rest in slots(right, right + length)
            ]
            return on.concatenate(parts)

        for stage in self.stages:
            blocks.append(products(stage))
            starts.append(starts[-1] + int(stage[:, 2].sum()))
        return products(self.outputs)


def choose(primitives: Primitives, plan: Plan, keeps_inputs_apart: bool) -> Gathers | Slices:
    """With `keeps_inputs_apart`, the two sides of a product share no input, as in the kernels."""
    slices, n_runs = plan.derived(_slices, primitives.is_compiled, keeps_inputs_apart)
    if primitives.is_brief:
        is_sliced = False
    elif primitives.is_compiled:
        is_sliced = n_runs <= _MOST_COMPILED_RUNS
    else:
        gathered = (primitives.rows or 0) * plan.n_terms * (len(plan.stages) + 2)
        is_sliced = n_runs <= min(_MOST_RUNS, gathered // _VALUES_PER_RUN)
    # A single run of factors is only a concatenation.
    return slices if is_sliced or n_runs == 1 else plan.derived(gathers, keeps_inputs_apart)


def gathers(plan: Plan, keeps_inputs_apart: bool) -> Gathers:
    options, (columns, rows) = plan.options, plan.term_factors()
    n_levels, slots = int(plan.factors[:, 1].max()), 1 + rows
    # Low powers take fewer operations as products of the inputs themselves.
    is_low = options.highest <= len(plan.stages) + 3
    if options.family == "power" and is_low and not keeps_inputs_apart:
        inputs, exponents = plan.factors[rows].T
        columns, n_levels = np.repeat(columns, exponents), 1
        slots = np.repeat(1 + np.searchsorted(plan.inputs, inputs), exponents)
    order = np.argsort(columns, kind="stable")
    columns, slots = columns[order], slots[order]
    places = np.arange(len(columns)) - np.searchsorted(columns, columns)
    table = np.full((places.max() + 1, plan.n_terms), ONE, np.int64)
    table[places, columns] = slots
    return Gathers(n_levels, tuple(table))


def _slices(plan: Plan, is_compiled: bool, keeps_inputs_apart: bool) -> tuple[Slices, int]:
    """The form, with its number of runs."""
    form = None if keeps_inputs_apart else _by_degree(plan, is_compiled)
    if form is None:
        widths = np.bincount(plan.factors[:, 1])[1:].tolist()
        form = Slices(widths, plan.stages, plan.outputs, is_compiled)
    return form, sum(map(len, form.stages)) + len(form.outputs)


def _by_degree(plan: Plan, is_compiled: bool) -> Slices | None:
    """Fewer runs, if each degree is every input times a suffix of the degree below."""
    options, d = plan.options, plan.n_features
    is_full = options.most_inputs == min(d, options.highest) and not options.has_patterns
    if options.degree is None or options.most_inputs == 1:
        return None
    if not (options.interaction_only or (options.family == "power" and is_full)):
        return None
    stages, edges, lengths = [], [1, 1 + d], np.ones(d, np.int64)
    for _ in range(2, options.degrees.stop):
        lengths = np.cumsum(lengths[::-1])[::-1] - lengths * options.interaction_only
        runs = np.column_stack([1 + np.arange(d), edges[-1] - lengths, lengths])
        stages.append(runs[lengths > 0])
        edges.append(edges[-1] + int(lengths.sum()))
        if edges[-1] > 2 * (plan.n_terms + plan.n_slots):
            return None  # most of the work would be on degrees below the lowest that is asked for
    # Eagerly, the highest degree goes straight into the result. XLA would then compute the degree
    # below it again for each of its uses.
    last = [] if is_compiled else [stages.pop()]
    first, stop = edges[options.degrees.start - 1], edges[len(stages) + 1]
    copies = np.array([[ONE, ONE, options.include_bias], [ONE, first, stop - first]])
    outputs = np.concatenate([join_runs(copies, (0, 1)), *last])
    return Slices([d], tuple(stages), outputs, is_compiled)
