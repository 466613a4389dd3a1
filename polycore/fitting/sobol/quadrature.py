"""The orthonormal polynomials of a density, by Lanczos's process on an adaptive quadrature.

Moments are never formed: a change in their last digit changes the polynomials entirely.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

_NODES = 24  # in a panel
# Chebyshev's points include the ends, so no jump can hide beside one.
_PLACES = (1 - np.cos(np.linspace(0, np.pi, _NODES))) / 2
_FEWEST_STEPS = 2048  # floats or integers in a panel, for rounded nodes to keep positive weights
_STRIDES = 4.0 ** np.arange(16)
_AIM, _MOST_ERROR = 1e-13, 1e-8
_MOST_PANELS, _FARTHEST = 10_000, 1e290


class HeavyTail(ValueError):
    """A moment is infinite, or so nearly that its integral goes on beyond float64."""


class RoughDensity(ValueError):
    """The density cannot be integrated accurately."""


class Density(NamedTuple):
    """Of real numbers, or of integers."""

    log: Callable[[np.ndarray], np.ndarray]
    cdf: Callable[[np.ndarray], np.ndarray]
    support: tuple[float, float]
    center: float
    spread: float  # the width of the bulk
    is_discrete: bool


class _Panels(NamedTuple):
    ends: np.ndarray  # (n, 2); integers run up to the second, without it
    nodes: np.ndarray  # (n, _NODES), less the center
    widths: np.ndarray  # the rule's weights
    log_density: np.ndarray
    probes: np.ndarray  # (n, _NODES, 2): from an integrand's shares to the rule's error


def lanczos(nodes: np.ndarray, roots: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """For points with the square roots of their weights: the recurrence, and the polynomials.

    The recurrence has rows a and b, with x q[e] = b[e] q[e-1] + a[e] q[e] + b[e+1] q[e+1]. The
    polynomials are (degree + 1, n), times the roots. On m points, those from m on are 0.
    """
    recurrence, values = np.zeros((2, degree + 1)), np.zeros((degree + 1, len(nodes)))
    values[0] = roots / linalg.norm(roots, check_finite=False)
    for e in range(1, min(degree + 1, int(np.count_nonzero(roots)))):
        rest = nodes * values[e - 1]
        for _ in range(2):  # once leaves too much rounding
            rest -= (values[:e] @ rest) @ values[:e]
        recurrence[1, e] = linalg.norm(rest, check_finite=False)
        values[e] = rest / (recurrence[1, e] or 1)
    recurrence[0] = (values * values) @ nodes
    return recurrence, values


def recurrence_of(density: Density, degree: int) -> np.ndarray:
    """As from `lanczos`, for the variable less the density's center.

    Panels are split, and tails extended, wherever the squared polynomials are not yet integrated.
    """
    low, high = density.support
    bounds = np.array([max(low, -_FARTHEST), min(high + density.is_discrete, _FARTHEST)])
    panels = _measure(density, _first_ends(density, bounds))
    while True:
        roots = np.exp(panels.log_density / 2) * np.sqrt(panels.widths)
        recurrence, values = lanczos(panels.nodes.ravel(), roots.ravel(), degree)
        shares = values.reshape(-1, *roots.shape).transpose(1, 0, 2) ** 2
        errors = abs(shares @ panels.probes).sum(axis=2).max(axis=1)
        tails = _next_tails(density, panels, shares, bounds)
        is_split = (errors > max(_AIM, errors.max() / 1e4)) & (len(errors) < _MOST_PANELS)
        if not (len(tails) or is_split.any()):
            break
        start, stop = panels.ends[is_split].T
        new = _measure(density, np.concatenate([tails, _between(np.linspace(start, stop, 5).T)]))
        panels = _Panels(
            *(np.concatenate([a[~is_split], b]) for a, b in zip(panels, new, strict=True))
        )
    _check_tails(panels, shares.max(axis=1), roots > 0)
    if not errors.sum() + abs((roots**2).sum() - 1) < _MOST_ERROR:
        raise RoughDensity
    return recurrence


def _first_ends(density: Density, bounds: np.ndarray) -> np.ndarray:
    """Panels that widen away from the center, and narrow again where the support ends."""
    outward = density.center + np.outer([-1, 1], density.spread / 4 * _STRIDES)
    is_near = (outward[0, -1] <= bounds) & (bounds <= outward[1, -1])
    inward = bounds[is_near, None] + np.outer(density.center - bounds[is_near], 1 / _STRIDES[1:])
    edges = np.concatenate([[density.center], outward.ravel(), inward.ravel()])
    return _between(np.unique(edges.clip(*bounds))[None])


def _between(edges: np.ndarray) -> np.ndarray:
    return np.stack([edges[:, :-1], edges[:, 1:]], axis=2).reshape(-1, 2)


def _next_tails(
    density: Density, panels: _Panels, shares: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """More panels, on each side whose last one still counts."""
    found = [np.empty((0, 2))]
    for side, last in enumerate([panels.ends[:, 0].argmin(), panels.ends[:, 1].argmax()]):
        end = panels.ends[last, side]
        if end != bounds[side] and shares[last].sum() > _AIM / 1e3:
            edges = density.center + (end - density.center) * _STRIDES[1:]
            found.append(_between(np.unique(np.append(edges, end).clip(*bounds))[None]))
    return np.concatenate(found)


def _check_tails(panels: _Panels, shares: np.ndarray, is_live: np.ndarray) -> None:
    """A tail that underflows, or outruns float64, must have stopped counting by then."""
    if not is_live.any():
        raise RoughDensity
    nodes, heights = panels.nodes[is_live], shares[is_live] / panels.widths[is_live]
    for last in (nodes.argmin(), nodes.argmax()):
        distance = abs(nodes[last])
        is_faint = panels.log_density[is_live][last] + np.log(distance) < -100
        if (is_faint or distance > _FARTHEST / 2) and heights[last] * distance > _MOST_ERROR / 100:
            raise HeavyTail


def _measure(density: Density, ends: np.ndarray) -> _Panels:
    if density.is_discrete:
        ends = np.floor(ends)
    start, stop = ends.T
    step = np.maximum(
        np.spacing(abs(ends).max(axis=1)), density.is_discrete or 1e-17 * density.spread
    )
    is_short = stop - start < _FEWEST_STEPS * step
    parts = [_interpolated(density, ends[~is_short])]
    if len(short := ends[is_short & (start < stop)]):
        is_countable = density.is_discrete & (abs(short).max(axis=1) < 2**53)
        parts += [_counted(density, short[is_countable]), _flat(density, short[~is_countable])]
    panels = _Panels(*map(np.concatenate, zip(*parts, strict=True)))
    # A pole then looks like a jump, and is split until its panel is flat.
    panels.log_density[~np.isfinite(panels.log_density)] = -np.inf
    return panels


def _interpolated(density: Density, ends: np.ndarray) -> _Panels:
    """The rule for the nodes as they are rounded, which matters beside a pole and on integers."""
    start, length = ends[:, :1], np.diff(ends)
    step = float(density.is_discrete)
    x = start + (length - step) * _PLACES
    x = np.round(x) if density.is_discrete else x
    t = (2 * (x - start) + step) / length - 1
    # Polynomials orthonormal on the panel: Gram's on integers, and in the limit Legendre's.
    e = np.arange(_NODES)[:, None, None]
    b = e * np.sqrt((1 - (e * step / length) ** 2) / abs(4 * e**2 - 1))
    table = [np.zeros_like(t), np.ones_like(t)]
    for degree in range(1, _NODES):
        table.append((t * table[-1] - b[degree - 1] * table[-2]) / b[degree])
    # The first coefficient of an integrand is its mean, and the last two show what is left out.
    rows = np.linalg.solve(np.stack(table[1:], axis=1), np.eye(_NODES)[:, [0, -2, -1]])
    probes = rows[:, :, 1:] / rows[:, :, :1]
    return _Panels(ends, x - density.center, rows[:, :, 0] * length, density.log(x), probes)


def _counted(density: Density, ends: np.ndarray) -> _Panels:
    """Every integer."""
    pieces = [
        (at, min(at + _NODES, b))
        for a, b in ends.astype(int).tolist()
        for at in range(a, b, _NODES)
    ]
    ends = np.array(pieces, float).reshape(-1, 2)
    x = ends[:, :1] + np.arange(_NODES)
    widths = (x < ends[:, 1:]).astype(float)
    return _Panels(ends, x - density.center, widths, density.log(x), np.zeros((*x.shape, 2)))


def _flat(density: Density, ends: np.ndarray) -> _Panels:
    """Panels too short to split. Their probability is spread evenly, unless it is only rounding."""
    length, mass = np.diff(ends), np.diff(density.cdf(ends))
    nodes = ends[:, :1] - density.center + length * (np.arange(_NODES) + 0.5) / _NODES
    widths, log = length / _NODES, np.log(mass * (mass > _AIM / 10) / length)
    return _Panels(
        ends, nodes, widths.repeat(_NODES, 1), log.repeat(_NODES, 1), np.zeros((*nodes.shape, 2))
    )
