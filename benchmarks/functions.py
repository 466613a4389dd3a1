"""Standard test functions of uncertainty quantification, and two chaotic systems."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Function(NamedTuple):
    formula: Callable[..., np.ndarray]  # takes each input's column
    ranges: list[tuple[float, float]]
    is_smooth: bool = True

    def sample(self, n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Uniform random inputs, (n, d), and their values, (n,)."""
        low, high = np.array(self.ranges, float).T
        x = np.random.default_rng(seed).uniform(low, high, (n, len(low)))
        return x, self.formula(*x.T)


def ishigami(a, b, c):
    return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)


def borehole(radius, reach, upper_flow, upper_head, lower_flow, lower_head, length, conductivity):
    log = np.log(reach / radius)
    losses = (
        1 + 2 * length * upper_flow / (log * radius**2 * conductivity) + upper_flow / lower_flow
    )
    return 2 * np.pi * upper_flow * (upper_head - lower_head) / (log * losses)


def morris(*x):
    w = [2.2 * v / (v + 0.1) - 1 if i in (2, 4, 6) else 2 * v - 1 for i, v in enumerate(x)]
    y = 5 * w[0] * w[1] * w[2] * w[3]
    for i in range(20):
        y = y + (20 if i < 10 else (-1) ** (i + 1)) * w[i]
        for j in range(i + 1, 20):
            y = y + (-15 if j < 6 else (-1) ** (i + j)) * w[i] * w[j]
            y = y - 10 * w[i] * w[j] * sum(w[j + 1 : 5])
    return y


def sobol_g(*x):
    weights = [1, 2, 5, 10, 20, 50, 100, 500]
    return np.prod(
        [(abs(4 * v - 2) + a) / (1 + a) for v, a in zip(x, weights, strict=True)], axis=0
    )


def piston(mass, area, volume, spring, pressure, ambient, gas):
    force = pressure * area + 19.62 * mass - spring * volume / area
    energy = pressure * volume * ambient / gas
    filled = area / (2 * spring) * (np.sqrt(force**2 + 4 * spring * energy) - force)
    return 2 * np.pi * np.sqrt(mass / (spring + area**2 * energy / filled**2))


def otl_circuit(b1, b2, feedback, c1, c2, gain):
    load = gain * (c2 + 9)
    voltage = (12 * b2 / (b1 + b2) + 0.74) * load + 11.35 * feedback + 0.74 * feedback * load / c1
    return voltage / (load + feedback)


def wing_weight(area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint):
    cosine = np.cos(np.radians(sweep))
    shape = (aspect / cosine**2) ** 0.6 * taper**0.04 * (100 * thickness / cosine) ** -0.3
    loads = fuel**0.0035 * pressure**0.006 * (load * gross) ** 0.49
    return 0.036 * area**0.758 * shape * loads + area * paint


def friedman(a, b, c, d, e, *_):
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def robot_arm(*x):
    return abs((np.array(x[4:]) * np.exp(1j * np.cumsum(x[:4], axis=0))).sum(axis=0))


def corner_peak(*x):
    return (1 + sum(v / i**2 for i, v in enumerate(x, 1))) ** -(len(x) + 1.0)


def franke(a, b):
    a, b = 9 * a, 9 * b
    return (
        0.75 * np.exp(-((a - 2) ** 2 + (b - 2) ** 2) / 4)
        + 0.75 * np.exp(-((a + 1) ** 2) / 49 - (b + 1) / 10)
        + 0.5 * np.exp(-((a - 7) ** 2 + (b - 3) ** 2) / 4)
        - 0.2 * np.exp(-((a - 4) ** 2) - (b - 7) ** 2)
    )


def oscillatory(*x):
    return np.cos(1 + sum(3 * v / i for i, v in enumerate(x, 1)))


def gaussian_peak(*x):
    return np.exp(-sum((2 / i * (v - 0.4)) ** 2 for i, v in enumerate(x, 1)))


def cantilever(width, depth, modulus, across, down):
    return 4e6 / (modulus * width * depth) * np.hypot(down / depth**2, across / width**2)


def dette_pepelyshev(a, b, c, *rest):
    logs = sum(i * np.log1p(c + sum(rest[: i - 3])) for i in range(4, 9))
    bowl = 4 * (a - 2 + 8 * b - 8 * b**2) ** 2 + (3 - 4 * b) ** 2
    return bowl + 16 * np.sqrt(c + 1) * (2 * c - 1) ** 2 + logs


def park(a, b, c, d):
    return 2 / 3 * np.exp(a + b) - d * np.sin(c) + c


def kinked_peak(*x):
    return np.exp(-sum(3 / i * abs(v - 0.4) for i, v in enumerate(x, 1)))


# fmt: off
FUNCTIONS = {
    "Ishigami": Function(ishigami, [(-np.pi, np.pi)] * 3),
    "borehole": Function(borehole, [
        (0.05, 0.15), (100, 50_000), (63_070, 115_600), (990, 1110), (63.1, 116), (700, 820),
        (1120, 1680), (9855, 12_045),
    ]),
    "Morris": Function(morris, [(0, 1)] * 20, is_smooth=False),
    "Sobol's g": Function(sobol_g, [(0, 1)] * 8, is_smooth=False),
    "piston": Function(piston, [
        (30, 60), (0.005, 0.02), (0.002, 0.01), (1000, 5000), (90_000, 110_000), (290, 296),
        (340, 360),
    ]),
    "OTL circuit": Function(otl_circuit, [
        (50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300),
    ]),
    "wing weight": Function(wing_weight, [
        (150, 200), (220, 300), (6, 10), (-10, 10), (16, 45), (0.5, 1), (0.08, 0.18), (2.5, 6),
        (1700, 2500), (0.025, 0.08),
    ]),
    "Friedman": Function(friedman, [(0, 1)] * 10),
    "robot arm": Function(robot_arm, [(0, 2 * np.pi)] * 4 + [(0, 1)] * 4, is_smooth=False),
    "corner peak": Function(corner_peak, [(0, 1)] * 6),
    "Franke": Function(franke, [(0, 1)] * 2),
    "oscillatory": Function(oscillatory, [(0, 1)] * 6),
    "Gaussian peak": Function(gaussian_peak, [(0, 1)] * 5),
    "cantilever": Function(cantilever, [(2, 4), (2, 4), (2.5e7, 3.3e7), (300, 700), (800, 1200)]),
    "Dette and Pepelyshev": Function(dette_pepelyshev, [(0, 1)] * 8),
    "Park": Function(park, [(0, 1)] * 4),
    "kinked peak": Function(kinked_peak, [(0, 1)] * 4, is_smooth=False),
}
# fmt: on


class System(NamedTuple):
    """A differential equation, with the terms of each component's right-hand side."""

    velocity: Callable[[np.ndarray], np.ndarray]  # (d, ...) -> (d, ...)
    terms: list[set[tuple[int, ...]]]
    degree: int  # of the candidates

    def sample(self, n: int, seed: int, noise: float = 0.01) -> tuple[np.ndarray, np.ndarray]:
        """States on the attractor, (n, d), and velocities with this share of noise, (n, d)."""
        random, d, n_paths, dt = np.random.default_rng(seed), len(self.terms), -(-n // 1000), 0.01
        state, states = random.normal(1, 1, (d, n_paths)), np.empty((1000, n_paths, d))
        for step in range(-500, 1000):  # by Runge and Kutta
            a = self.velocity(state)
            b = self.velocity(state + dt / 2 * a)
            c = self.velocity(state + dt / 2 * b)
            state = state + dt / 6 * (a + 2 * b + 2 * c + self.velocity(state + dt * c))
            states[max(step, 0)] = state.T
        x = states.reshape(-1, d)[:n]
        y = np.ascontiguousarray(self.velocity(x.T).T)
        y += noise * y.std(axis=0) * random.standard_normal(y.shape)
        return x, y


def lorenz(state):
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def lorenz_96(x):
    return (np.roll(x, -1, 0) - np.roll(x, 2, 0)) * np.roll(x, 1, 0) - x + 8


def _lorenz_96_terms(i: int) -> set[tuple[int, ...]]:
    return {(), (i,), *(tuple(sorted([(i - 1) % 20, (i + j) % 20])) for j in (1, -2))}


SYSTEMS = {
    "Lorenz": System(lorenz, [{(0,), (1,)}, {(0,), (1,), (0, 2)}, {(2,), (0, 1)}], degree=5),
    "Lorenz-96": System(lorenz_96, list(map(_lorenz_96_terms, range(20))), degree=2),
}


def chosen_terms(model) -> list[set[tuple[int, ...]]]:
    """Each target's terms in a fitted `SparsePolynomialRegressor`, with () for the constant."""
    coef = np.column_stack([np.atleast_1d(model.intercept_), np.atleast_2d(model.coef_)])
    return [{term for term, c in zip([(), *model.terms_], row, strict=True) if c} for row in coef]
