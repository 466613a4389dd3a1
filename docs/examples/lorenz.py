"""The Lorenz equations, recovered from one path with noisy velocities, in any units."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

from polycore.adapters.sklearn import SparsePolynomialRegressor


def lorenz(x, y, z):
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def follow(velocity):
    times = np.linspace(0, 20, 4000)
    return solve_ivp(lambda _, at: velocity(*at), (0, 20), [-8, 7, 27], t_eval=times, rtol=1e-5).y


path = follow(lorenz)
velocities = lorenz(*path).T
velocities += np.random.default_rng(0).normal(0, 0.01 * velocities.std(axis=0), velocities.shape)

model = SparsePolynomialRegressor(5, family="power")
for unit in (1000, 1):
    model.fit(pd.DataFrame(unit * path.T, columns=["x", "y", "z"]), unit * velocities)
    sides = [line.split(" = ")[1] for line in model.equation(digits=3).splitlines()]
    text = "\n".join(f"d{name}/dt = {side}" for name, side in zip("xyz", sides, strict=True))
    print(f"with the states times {unit}: {np.count_nonzero(model.coef_)} terms\n{text}")

model.fit(path.T, velocities)  # arrays predict faster than frames
found = follow(lambda *state: model.predict(np.array([state]))[0])
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
left.plot(path[0], path[2], linewidth=0.6)
left.set(xlabel="x", ylabel="z", ylim=(-2, 46), title="The data")
right.plot(found[0], found[2], linewidth=0.6, color="C1")
right.set(xlabel="x", title="A path of the equations found")
right.text(0.98, 0.03, text, transform=right.transAxes, ha="right", ma="left")
figure.savefig("lorenz.png", dpi=90)
