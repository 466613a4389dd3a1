"""Infers a pendulum's length and damping, by sampling a posterior through a compiled emulator."""

import time

import matplotlib.pyplot as plt
import numba
import numpy as np
from scipy.integrate import solve_ivp

from polycore.adapters.sklearn import PolynomialRegressor

LOW, HIGH = np.array([0.8, 0.1]), np.array([1.2, 0.7])  # the prior's ends: metres, and 1 / s
TRUTH, TIMES, NOISE = np.array([1.03, 0.35]), np.linspace(0.25, 3, 12), 0.03
random = np.random.default_rng(0)


def simulate(parameters):
    """The angles at TIMES, after a release from 1.2 radians."""
    length, damping = parameters

    def motion(_, state):
        return state[1], -9.81 / length * np.sin(state[0]) - damping * state[1]

    return solve_ivp(motion, (0, 3), (1.2, 0), "DOP853", TIMES, rtol=1e-8, atol=1e-8).y[0]


@numba.njit
def log_posterior(emulator, observed, point):
    if (point < LOW).any() or (point > HIGH).any():
        return -np.inf
    return -0.5 * np.sum((emulator(point) - observed) ** 2) / NOISE**2


@numba.njit
def metropolis(emulator, observed, steps, random):
    chain, point = np.empty((steps, 2)), (LOW + HIGH) / 2
    density = log_posterior(emulator, observed, point)
    for step in range(steps):
        proposal = point + (HIGH - LOW) * 0.03 * random.standard_normal(2)
        proposed = log_posterior(emulator, observed, proposal)
        if np.log(random.random()) < proposed - density:
            point, density = proposal, proposed
        chain[step] = point
    return chain


start = time.perf_counter()
runs = random.uniform(LOW, HIGH, (150, 2))
angles = np.array([simulate(run) for run in runs])
simulator_seconds = (time.perf_counter() - start) / len(runs)
emulator = PolynomialRegressor(degree=7).fit(runs, angles).polynomial_
exact = simulate(TRUTH)
print(f"emulator's error {abs(emulator(TRUTH) - exact).max():.6f}, beside noise of {NOISE}")

observed, steps = exact + NOISE * random.standard_normal(len(TIMES)), 1_000_000
metropolis(emulator, observed, 1, random)  # compiles it
start = time.perf_counter()
chain = metropolis(emulator, observed, steps, random)[1000:]
seconds = time.perf_counter() - start
print(f"{steps:,} steps in {seconds:.2f} s; the simulator needs {steps * simulator_seconds:,.0f} s")
for name, values, true in zip(("length", "damping"), chain.T, TRUTH, strict=True):
    print(f"{name} {values.mean():.3f} +- {values.std():.3f}, truly {true}")

figure, (fit, posterior) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
fit.plot(TIMES, emulator(chain[::10_000]).T, color="C0", alpha=0.05)
fit.errorbar(TIMES, observed, NOISE, fmt=".", color="black")
fit.set(xlabel="time, s", ylabel="angle, radians", title="The data, and 100 posterior draws")
posterior.hist2d(*chain.T, bins=60, cmap="Blues")
posterior.plot(*TRUTH, "r+", markersize=12, label="truth")
posterior.set(xlabel="length, m", ylabel="damping, 1 / s", title="The posterior")
posterior.legend()
figure.savefig("posterior.png", dpi=90)
