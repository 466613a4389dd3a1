"""Which inputs matter to the flow through a borehole, from a surrogate of 100 model runs."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from polycore.adapters.sklearn import SparsePolynomialRegressor

RANGES = {
    "radius": (0.05, 0.15),
    "reach": (100, 50_000),
    "upper_flow": (63_070, 115_600),
    "upper_head": (990, 1110),
    "lower_flow": (63.1, 116),
    "lower_head": (700, 820),
    "length": (1120, 1680),
    "conductivity": (9855, 12_045),
}
random = np.random.default_rng(0)


def simulate(n):
    x = pd.DataFrame({name: random.uniform(*ends, n) for name, ends in RANGES.items()})
    rock = np.log(x.reach / x.radius) * (1 / x.upper_flow + 1 / x.lower_flow)
    pipe = 2 * x.length / (x.radius**2 * x.conductivity)
    return x, 2 * np.pi * (x.upper_head - x.lower_head) / (rock + pipe)


model = SparsePolynomialRegressor().fit(*simulate(100))
new_x, new_y = simulate(2000)
errors = model.predict(new_x) - new_y
print(f"{len(model.terms_)} terms; estimated error {model.loo_error_**0.5:.2f}")
print(f"error on new runs {np.sqrt(np.mean(errors**2)):.2f}, of a deviation of {new_y.std():.0f}")

indices = model.sobol_indices()
shares = pd.DataFrame({"alone": indices.first_order, "in total": indices.total_order}, list(RANGES))
print(shares.round(3))

figure, (fit, bars) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
fit.scatter(new_y, errors, s=4)
fit.set(xlabel="flow, m³ a year", ylabel="the surrogate's error", title="2,000 new runs")
shares.sort_values("in total").plot.barh(ax=bars)
bars.set(xlabel="share of the variance", title="Sobol indices")
figure.savefig("sensitivity.png", dpi=90)
