"""Refining a fit with residuals of 32 digits, until its error is small beside every row.

A row's size is the larger of its target and its fitted value. Rows whose target is 0 have none.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from polycore.fitting import passes
from polycore.fitting.model.decimals import Wide
from polycore.fitting.model.directions import Directions
from polycore.fitting.passes import Pass, Rows, Runner, Summary
from polycore.fitting.solve.factor import Factor
from polycore.fitting.solve.frame import Frame
from polycore.kernels.cpu import precise
from polycore.kernels.cpu.precise import Residuals

_PAIR_EPSILON = 2.0**-102
_TOLERANCE = 1e-9  # of each row's size, for a bound on the error
_GOAL = 1e-21  # of the targets' spread, because converting to the user's units cancels many digits
_MOST_STEPS = 16


class Solution(NamedTuple):
    frame: Frame
    coef: np.ndarray  # (2k, P)
    wide: Wide | None
    directions: Directions
    error: float  # about how far the directions are from orthonormal
    components: np.ndarray  # (k, rank)
    residual_norm: np.ndarray  # (k,), weighted like the next
    target_norm: np.ndarray
    smallest: np.ndarray  # (k,): of the rows' sizes


def refine(
    frame: Frame, factor: Factor, summary: Summary, run: Runner, is_strict: bool
) -> Solution | None:
    """The fit, if it can be vouched for.

    Unless `is_strict`, the few rows that lie below the residuals of the others count as that large.
    """
    coef = high, low = factor.combine(factor.components)
    high[:, 0], error = precise.exact_sum(high[:, 0], frame.y_center)
    low[:, 0] += error
    components, last_size = factor.components, _norms(factor.components)
    largest_terms, reach = _reach(frame, factor, summary)
    root_weight = math.sqrt(summary.weight)
    goal = (summary.y_range[1] - summary.y_range[0]) * (
        _GOAL * root_weight * math.sqrt(components.shape[1])
    )
    for count in range(_MOST_STEPS):
        sums = run(_residuals(frame, np.concatenate(coef)))
        gradient = sums.gradient
        if frame.penalty.any():
            gradient = precise.add(gradient, (-frame.penalty * coef[0], -frame.penalty * coef[1]))
        step = factor.project(precise.exact_sum(*gradient))
        coef = precise.exact_sum(*precise.add(coef, factor.combine(step)))
        components, size = components + step, _norms(step)
        residual_norm = np.sqrt(np.maximum(sums.squares - size**2, 0))

        # Errors are weighted norms over the fitted values.
        rounding = _PAIR_EPSILON * (abs(coef[0]) @ factor.sizes)
        noise = rounding + _PAIR_EPSILON * factor.growth * np.sqrt(sums.squares)
        contraction = np.fmin(np.fmax(factor.error, size / last_size), 1)
        smallest = sums.smallest
        if not is_strict:
            floor = np.minimum(summary.y_typical, 1e3 / root_weight * residual_norm)
            smallest = np.maximum(smallest, floor)
        allowed = np.maximum(np.sqrt(sums.smallest_weighted), smallest / reach)
        # Until a step is small beside the rows, their fitted values say little about their sizes.
        is_right = (size < allowed / 4) & (size * contraction + noise <= _TOLERANCE * allowed)
        is_right &= _PAIR_EPSILON * (abs(coef[0]) @ largest_terms) <= _TOLERANCE * smallest
        if is_strict:  # the residuals' own norm too, from which every standard error follows
            doubt = factor.error * size**2 + rounding * (rounding + 2 * residual_norm)
            is_right &= doubt <= _TOLERANCE * residual_norm**2 + summary.rounding**2
        is_polished = size * contraction <= np.maximum(goal, noise)
        has_stalled = ~(size > noise) | (count > 0) & (contraction > 0.5)
        if (is_right & is_polished | has_stalled).all():
            break
        last_size = size
    if not is_right.all():
        return None
    return Solution(
        frame, np.concatenate(coef), None, factor.directions, factor.error, components,
        residual_norm, np.sqrt(sums.target_squares), sums.smallest,
    )  # fmt: skip


def _norms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _reach(frame: Frame, factor: Factor, summary: Summary) -> tuple[np.ndarray, float]:
    """The largest size of each term, and the most that a unit of error can move a fitted value."""
    if frame.basis.options.family == "power":
        ends = abs(summary.x_range - frame.mapping[0]).max(axis=0)
        largest = frame.basis.expand(ends * frame.mapping[2])
    else:
        largest = np.ones(frame.basis.n_terms)
    reach = factor.growth * np.linalg.norm((largest / factor.sizes)[frame.free])
    return largest, np.fmin(reach, 1 / np.sqrt(summary.w_range[0]))


def _residuals(frame: Frame, coef: np.ndarray) -> Pass:
    tile_rows = 8 * passes.rows_in_tile(frame.basis.n_features + 2)
    return Pass("refine", partial(_measure, frame, coef), Residuals.merge, tile_rows)


def _measure(frame: Frame, coef: np.ndarray, rows: Rows) -> Residuals:
    return precise.residuals(frame.basis.plan, frame.used_mapping, coef, *rows)
