"""A distribution as weighted points, and the polynomials that are orthonormal on them.

This is the discretization method of Gautschi, "Orthogonal Polynomials: Computation and
Approximation" (2004). Moments are never formed, because a change in their last digit changes the
polynomials entirely.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

Function = Callable[[np.ndarray], np.ndarray]

# The ends of the tanh-sinh rule's variable, beyond which lie probabilities of 1e-275 and 1e-37. The
# second is for distributions whose furthest quantiles are wrong, as SciPy's `invgauss` are.
_REACHES = 6, 4
_STEPS = 2.0 ** -np.arange(4, 14)
# Halving the step doubles the digits of a smooth rule, so a change of 1e-7 leaves only rounding.
# Kinks and gaps converge slowly, and are accepted while shares of variance keep three digits.
_CONVERGED, _ROUGHEST = 1e-7, 1e-3
_MOST_IN_THE_TAIL = 1e-4  # the share of a squared polynomial that the last points may hold
_COUNTED = 2**17  # integers on each side of the median


class HeavyTail(ValueError):
    """A moment is infinite, or so nearly that the points do not reach far enough for it."""


class RoughQuantiles(ValueError):
    """The rule does not converge."""


class Quadrature(NamedTuple):
    """Weighted points with their orthonormal polynomials q. On m points, those from m on are 0."""

    nodes: np.ndarray  # (n,)
    masses: np.ndarray  # (degree + 1, n): each q squared, times the weights, which are row 0
    # Rows a and b, with x q[e] = b[e] q[e-1] + a[e] q[e] + b[e+1] q[e+1].
    recurrence: np.ndarray


def lanczos(nodes: np.ndarray, weights: np.ndarray, degree: int) -> Quadrature:
    """Lanczos's process, for points that lie around 0."""
    nodes, weights = nodes[weights > 0], weights[weights > 0]
    recurrence, values = np.zeros((2, degree + 1)), np.zeros((degree + 1, len(nodes)))
    values[0] = np.sqrt(weights / weights.sum())
    for e in range(1, min(degree + 1, len(nodes))):
        rest = nodes * values[e - 1]
        for _ in range(2):  # one projection leaves too much rounding
            rest -= (values[:e] @ rest) @ values[:e]
        recurrence[1, e] = linalg.norm(rest, check_finite=False)
        values[e] = rest / (recurrence[1, e] or 1)
    # The last a is never needed, and would ask for one more moment.
    recurrence[0, :-1] = values[:-1] ** 2 @ nodes
    return Quadrature(nodes, values**2, recurrence)


def of_quantiles(
    lower: Function, upper: Function, median: float, grain: float, degree: int
) -> Quadrature:
    """The tanh-sinh rule of Takahasi and Mori (1974) in the probability, about the median.

    `lower` and `upper` give the quantiles from each end, so that both tails keep their digits.
    `grain` is the relative size of their steps, if they are discrete: no finer rule would help.
    """
    rule = partial(_tanh_sinh, lower, upper, median, max(grain, _CONVERGED), degree)
    try:
        return rule(_REACHES[0])
    except (HeavyTail, RoughQuantiles):
        return rule(_REACHES[1])


def _tanh_sinh(
    lower: Function, upper: Function, median: float, aim: float, degree: int, reach: float
) -> Quadrature:
    last, last_change = np.full((2, degree + 1), np.inf), np.inf
    for step in _STEPS:
        t = np.arange(step / 2, reach, step)
        tails = special.expit(-np.pi * np.sinh(t))
        weights = np.cosh(t) * tails * (1 - tails)
        nodes = np.concatenate([lower(tails)[::-1], upper(tails)]) - median
        # Some distributions cannot give their furthest quantiles.
        weights = np.append(weights[::-1], weights) * np.isfinite(nodes)
        found = lanczos(nodes, weights, degree)
        change = abs(found.recurrence - last).sum(axis=0)[1:]
        change = (change / abs(found.recurrence).sum(axis=0)[1:]).max()
        # A small change that no longer falls is the noise in the quantiles themselves.
        if change < aim or last_change < change < _ROUGHEST / 10:
            break
        # A step that is too coarse for the degree also puts weight on the last points.
        if step * degree < 1 / 8 and not found.masses[-1, [0, -1]].sum() < _MOST_IN_THE_TAIL * step:
            raise HeavyTail
        last, last_change = found.recurrence, change
    if not change < _ROUGHEST:
        raise RoughQuantiles
    return found


def of_integers(
    pmf: Function, support: tuple[float, float], median: float, degree: int
) -> Quadrature:
    """Every integer within reach of the median, about it."""
    nodes = np.arange(max(support[0] - median, -_COUNTED), min(support[1] - median, _COUNTED) + 1)
    found = lanczos(nodes, pmf(nodes + median), degree)
    if not found.masses[-1, abs(found.nodes) > _COUNTED / 2].sum() < _MOST_IN_THE_TAIL:
        raise HeavyTail
    return found
