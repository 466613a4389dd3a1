"""Iterative refinement of the seminormal equations, with residuals in double-double.

The method and its analysis are Björck's, "Stability analysis of the method of seminormal equations
for linear least squares problems" (1987). This is the solver's error bound. Write u for the unit
roundoff of double-double, A for the weighted design, c for the coefficients and r for the
residuals. After a step that moves A c by s, and with Q within e of orthonormal, A c is off
by about

    e ‖s‖  +  u ‖ |A| |c| ‖  +  u cond(A) ‖r‖.

The first part is what the step missed. The others are the rounding of the residuals and of A.T @ r,
which no further step removes. A fit is accepted if this error can move no row's fitted value by
more than `TOLERANCE` of its target. Unless the last resort would be instant, a row may be judged by
the lower quartile of the targets instead, or by the residuals' norm.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from polycore.fitting import passes
from polycore.fitting.model.decimals import Wide
from polycore.fitting.model.inverse_factor import InverseFactor
from polycore.fitting.passes import Pass, Rows, Runner, Summary, column_norms
from polycore.fitting.solve.cholesky import Factorization
from polycore.fitting.solve.frame import Frame
from polycore.kernels.cpu import precise
from polycore.kernels.cpu.precise import Residuals

TOLERANCE = 1e-9
_ROUNDOFF = 2.0**-104
_GOAL = 1e-21  # of the targets' spread, because converting to the user's units cancels many digits
_MOST_STEPS = 8  # each gains seven digits or more


class Solution(NamedTuple):
    frame: Frame
    coef: np.ndarray  # (2k, P), double-double
    wide: Wide | None
    inverse: InverseFactor
    error: float  # about how far Q is from orthonormal
    components: np.ndarray  # (k, rank)
    residual_norm: np.ndarray  # (k,), weighted like the next
    target_norm: np.ndarray
    smallest: np.ndarray  # (k,): of the targets that are not 0


def refine(
    frame: Frame, qr: Factorization, summary: Summary, run: Runner, is_strict: bool
) -> Solution | None:
    """The fit, or None if it cannot meet the tolerance. `is_strict` asks that of every target."""
    components = qr.components
    high, low = qr.inverse.times((components, 0 * components), is_transposed=True)
    high[:, 0], carry = precise.exact_sum(high[:, 0], frame.y_center)
    low[:, 0] += carry
    coef, last_size = (high, low), column_norms(components.T)
    reach = _reach(frame, qr, summary)
    spread = summary.y_range[1] - summary.y_range[0]
    goal = _GOAL * spread * np.sqrt(summary.weight * components.shape[1])
    for _ in range(_MOST_STEPS):
        sums = run(_residuals(frame, np.concatenate(coef)))
        gradient = sums.gradient
        if frame.penalty.any():
            gradient = precise.add(gradient, (-frame.penalty * coef[0], -frame.penalty * coef[1]))
        step = np.add(*qr.inverse.times(precise.exact_sum(*gradient)))
        change = qr.inverse.times((step, 0 * step), is_transposed=True)
        coef = precise.exact_sum(*precise.add(coef, change))
        components, size = components + step, column_norms(step.T)
        residual_norm = np.sqrt(np.maximum(sums.squares - size**2, 0))

        missed = size * np.fmin(np.fmax(qr.error, size / last_size), 1)
        rounding = _ROUNDOFF * (abs(coef[0]) @ qr.sizes + qr.growth * residual_norm)
        scale = np.maximum(summary.y_typical, residual_norm / np.sqrt(summary.w_range[1]))
        scale = sums.smallest if is_strict else scale
        allowed = TOLERANCE * np.maximum(np.sqrt(sums.smallest_weighted), scale / reach)
        # The residuals' norm is a difference of squares, and every standard error follows from it.
        is_norm_right = qr.error * size**2 <= TOLERANCE * residual_norm**2 + summary.rounding**2
        is_done = (missed <= np.minimum(goal, allowed / 2)) & is_norm_right
        if (is_done | ~(size > 4 * rounding)).all():
            break
        last_size = size
    if not (missed + rounding <= allowed).all():
        return None
    return Solution(
        frame, np.concatenate(coef), None, qr.inverse, qr.error, components,
        residual_norm, np.sqrt(sums.target_squares), sums.smallest,
    )  # fmt: skip


def _reach(frame: Frame, qr: Factorization, summary: Summary) -> float:
    """The most that a unit of weighted error can move a fitted value."""
    largest = np.ones(frame.basis.n_terms)
    if frame.basis.options.family == "power":
        ends = abs(summary.x_range - frame.mapping[0]).max(axis=0)
        largest = frame.basis.expand(ends * frame.mapping[2])
    through_terms = qr.growth * np.linalg.norm((largest / qr.sizes)[frame.free])
    return np.fmin(through_terms, 1 / np.sqrt(summary.w_range[0]))


def _residuals(frame: Frame, coef: np.ndarray) -> Pass:
    # The kernel reads the rows in place, so its tiles can be large.
    tile_rows = 8 * passes.rows_in_tile(frame.basis.n_features + 1 + len(coef) // 2)
    return Pass("refine", partial(_measure, frame, coef), Residuals.merge, tile_rows)


def _measure(frame: Frame, coef: np.ndarray, rows: Rows) -> Residuals:
    plan = frame.basis.plan
    return precise.residuals(plan, frame.mapping[:, plan.inputs], coef, *rows)
