"""The forms that can multiply a plan's factors out to its terms, and the choice among them.

Slices of the runs move the fewest values, and hold the least for a backward pass. Gathers take the
fewest operations, however wide the basis.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from polycore.lowered.forms import Form
from polycore.lowered.primitives import Primitives
from polycore.terms.plan import ONE, Plan, join_runs

# The most runs to slice out: each costs a graph a few nodes, and a compiler far more.
_MOST_RUNS, _MOST_COMPILED_RUNS = 512, 96
_USUAL_ROWS, _COMPILED_ROWS = 64, 10**6


class _Runs(NamedTuple):
    """As in a plan, with the number of factors of each degree."""

    level_widths: list[int]
    stages: tuple[np.ndarray, ...]
    outputs: np.ndarray


def _level_widths(plan: Plan) -> list[int]:
    return np.bincount(plan.factors[:, 1])[1:].tolist()


def _nested_runs(plan: Plan, joins_last: bool) -> _Runs | None:
    """Where each degree is the inputs times suffixes of the degree below: a run for each input."""
    options, d = plan.options, plan.n_features
    is_full = options.most_inputs == min(d, options.highest) and not options.has_patterns
    if options.degree is None or options.most_inputs == 1:
        return None
    if not (options.interaction_only or (options.family == "power" and is_full)):
        return None
    stages, edges, lengths = [], [1, 1 + d], np.ones(d, np.int64)
    for _ in range(2, options.degrees.stop):
        lengths = np.cumsum(lengths[::-1])[::-1] - lengths * options.interaction_only
        stages.append(
            np.column_stack([1 + np.arange(d), edges[-1] - lengths, lengths])[lengths > 0]
        )
        edges.append(edges[-1] + int(lengths.sum()))
        if edges[-1] > 2 * (plan.n_terms + plan.n_slots):
            return None  # mostly degrees below the lowest that is asked for
    last = [] if joins_last else [stages.pop()]
    first, stop = edges[options.degrees.start - 1], edges[len(stages) + 1]
    copies = np.array([[ONE, ONE, options.include_bias], [ONE, first, stop - first]])
    return _Runs([d], tuple(stages), np.concatenate([join_runs(copies, (0, 1)), *last]))


def _by_slices(runs: _Runs, is_compiled: bool) -> Form:
    # XLA fuses the gradient better where each slice has one use.
    form = Form(runs.level_widths, reuses_slices=not is_compiled)
    for stage in runs.stages:
        form.fill_slots(form.join(form.sliced_products(stage)))
    form.join(form.sliced_products(runs.outputs))
    return form


def _by_gathers(runs: _Runs, n_sliced: int) -> Form:
    """The first `n_sliced` runs of the outputs are sliced all the same."""
    form = Form(runs.level_widths)
    for stage in runs.stages:
        form.fill_slots(form.gathered_products(stage))
    parts = form.sliced_products(runs.outputs[:n_sliced])
    if n_sliced < len(runs.outputs):
        parts.append(form.gathered_products(runs.outputs[n_sliced:]))
    if n_sliced:
        form.join(parts)
    return form


def _by_place(columns: np.ndarray, slots: np.ndarray, n_terms: int) -> tuple[np.ndarray, ...]:
    """For every output column its first slot, its second, and so on; that of 1 past its last."""
    order = np.argsort(columns, kind="stable")
    columns, slots = columns[order], slots[order]
    places = np.arange(len(columns)) - np.searchsorted(columns, columns)
    table = np.full((places.max(initial=0) + 1, n_terms), ONE, np.int64)
    table[places, columns] = slots
    return tuple(table)


def factor_slots(plan: Plan) -> tuple[np.ndarray, ...]:
    """The terms as products of factors: for each place in a product, every term's slot."""
    columns, rows = plan.term_factors()
    return _by_place(columns, 1 + rows, plan.n_terms)


def _input_slots(plan: Plan) -> tuple[np.ndarray, ...]:
    """The same for powers, as products of inputs."""
    columns, rows = plan.term_factors()
    inputs, exponents = plan.factors[rows].T
    slots = 1 + np.searchsorted(plan.inputs, inputs)
    return _by_place(np.repeat(columns, exponents), np.repeat(slots, exponents), plan.n_terms)


def _directly(plan: Plan, of_inputs: bool) -> Form:
    """A gather for each place in a term's product, with no helpers."""
    widths = _level_widths(plan)[: 1 if of_inputs else None]
    table = _input_slots if of_inputs else factor_slots
    form = Form(widths)

    def slots(place: int) -> np.ndarray:
        return plan.derived(table)[place]

    def gather(place: int) -> int:
        return form.gather(partial(slots, place), ONE, sum(widths), plan.n_terms)

    *places, last = range(plan.options.highest if of_inputs else len(plan.stages) + 2)
    product = gather(last)
    for place in reversed(places):
        product = form.multiply(gather(place), product)
    return form


def candidates(plan: Plan, is_compiled: bool, keeps_inputs_apart: bool) -> Iterator[Form]:
    layouts = [_Runs(_level_widths(plan), plan.stages, plan.outputs)]
    # XLA computes a level again for each of its uses, unless the level is joined on its own.
    if not keeps_inputs_apart and (nested := _nested_runs(plan, joins_last=is_compiled)):
        layouts.append(nested)
    for runs in layouts:
        count = sum(map(len, runs.stages)) + len(runs.outputs)
        if count <= (_MOST_COMPILED_RUNS if is_compiled else _MOST_RUNS):
            yield _by_slices(runs, is_compiled)
        yield _by_gathers(runs, 0)
        n_copies = int(np.cumprod(runs.outputs[:, 0] == ONE).sum())
        if 0 < n_copies <= _MOST_COMPILED_RUNS:
            yield _by_gathers(runs, n_copies)
    if plan.stages:
        yield _directly(plan, of_inputs=False)
    options = plan.options
    if options.family == "power" and not (keeps_inputs_apart or options.interaction_only):
        yield _directly(plan, of_inputs=True)


def _contenders(plan: Plan, is_compiled: bool, keeps_inputs_apart: bool) -> list[Form]:
    forms = list(candidates(plan, is_compiled, keeps_inputs_apart))
    # A compiler fuses slices away, but not the scatter in a gather's gradient.
    return [form for form in forms if is_compiled and not form.has_gathers] or forms


def _cheapest(plan: Plan, row_bits: int, is_compiled: bool, keeps_inputs_apart: bool) -> Form:
    forms = plan.derived(_contenders, is_compiled, keeps_inputs_apart)
    return min(forms, key=lambda form: form.cost(2**row_bits))


def cheapest_form(primitives: Primitives, plan: Plan, keeps_inputs_apart: bool = False) -> Form:
    """With `keeps_inputs_apart`, products go in the kernels' order: their sides share no input."""
    if primitives.is_brief:
        return plan.derived(_cheapest, 0, False, keeps_inputs_apart)
    rows = _USUAL_ROWS if primitives.rows is None else primitives.rows
    rows = _COMPILED_ROWS if primitives.is_compiled else rows
    return plan.derived(_cheapest, rows.bit_length(), primitives.is_compiled, keeps_inputs_apart)
