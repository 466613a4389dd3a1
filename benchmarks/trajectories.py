"""Paths of polynomial differential equations, with velocities estimated as users estimate them."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.integrate import odeint
from scipy.signal import savgol_filter

_NAMES = "xyz"


class Flow(NamedTuple):
    """Each right-hand side maps its terms, such as "xxy" or "" for the constant, to numbers."""

    sides: list[dict[str, float]]
    start: list[float]
    step: float
    n_steps: int = 5000

    @property
    def terms(self) -> list[set[tuple[int, ...]]]:
        return [{tuple(map(_NAMES.index, term)) for term in side} for side in self.sides]


# fmt: off
TUNED_ON = {
    "Lorenz": Flow(
        [{"x": -10, "y": 10}, {"x": 28, "y": -1, "xz": -1}, {"z": -8 / 3, "xy": 1}],
        [-8, 8, 27], 0.002,
    ),
    "Van der Pol": Flow([{"y": 1}, {"x": -1, "y": 2, "xxy": -2}], [2, 0], 0.01),
    "Rössler": Flow(
        [{"y": -1, "z": -1}, {"x": 1, "y": 0.2}, {"": 0.2, "z": -5.7, "xz": 1}], [3, 5, 0], 0.01
    ),
    "Lotka-Volterra": Flow([{"x": 1.1, "xy": -0.4}, {"y": -0.4, "xy": 0.1}], [10, 5], 0.01),
    "cubic oscillator": Flow([{"xxx": -0.1, "yyy": 2}, {"xxx": -2, "yyy": -0.1}], [2, 0], 0.005),
    "linear oscillator": Flow([{"y": 1}, {"x": -4, "y": -0.1}], [2, 0], 0.01),
}
OTHERS = {
    "Duffing": Flow([{"y": 1}, {"x": 1, "y": -0.2, "xxx": -1}], [2, 1], 0.01),
    "Chen": Flow(
        [{"x": -35, "y": 35}, {"x": -7, "y": 28, "xz": -1}, {"z": -3, "xy": 1}], [-10, 0, 37], 0.001
    ),
    "Halvorsen": Flow(
        [
            {"x": -1.4, "y": -4, "z": -4, "yy": -1},
            {"x": -4, "y": -1.4, "z": -4, "zz": -1},
            {"x": -4, "y": -4, "z": -1.4, "xx": -1},
        ],
        [-5, 0, 0], 0.005,
    ),
    "Brusselator": Flow([{"": 1, "x": -4, "xxy": 1}, {"x": 3, "xxy": -1}], [1, 1], 0.005),
    "FitzHugh-Nagumo": Flow(
        [{"": 0.5, "x": 1, "y": -1, "xxx": -1 / 3}, {"": 0.056, "x": 0.08, "y": -0.064}],
        [-1, 1], 0.03,
    ),
    "Hopf": Flow(
        [{"x": 0.3, "y": -1, "xxx": -1, "xyy": -1}, {"x": 1, "y": 0.3, "xxy": -1, "yyy": -1}],
        [2, 0], 0.005,
    ),
    "Rucklidge": Flow(
        [{"x": -2, "y": 6.7, "yz": -1}, {"x": 1}, {"z": -1, "yy": 1}], [1, 0, 4.5], 0.01
    ),
    "Sprott B": Flow([{"yz": 1}, {"x": 1, "y": -1}, {"": 1, "xy": -1}], [0.5, 0.5, 0.5], 0.02),
}
# fmt: on
FLOWS = TUNED_ON | OTHERS


@cache
def _states(name: str) -> np.ndarray:
    flow = FLOWS[name]
    terms = sorted({term for side in flow.sides for term in side})
    powers = np.array([[term.count(v) for v in _NAMES[: len(flow.sides)]] for term in terms])
    coef = np.array([[side.get(term, 0) for term in terms] for side in flow.sides])
    times = flow.step * np.arange(flow.n_steps)
    return odeint(
        lambda x, _: coef @ (x**powers).prod(1), flow.start, times, rtol=1e-11, atol=1e-12
    )


def observe(name: str, noise: float = 0, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """States, (n, d), and their velocities from `np.gradient`.

    `noise` is a share of each state's deviation. Noisy states are first smoothed by Savitzky and
    Golay's filter.
    """
    x = _states(name)
    if noise:
        x = x + noise * x.std(axis=0) * np.random.default_rng(seed).standard_normal(x.shape)
        x = savgol_filter(x, 31, 3, axis=0)
    return x, np.gradient(x, FLOWS[name].step, axis=0)
