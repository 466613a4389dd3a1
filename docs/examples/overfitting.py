"""Least-squares curves through 50 noisy points, and the leave-one-out error of each degree."""

import matplotlib.pyplot as plt
import numpy as np

from polycore.adapters.sklearn import PolynomialRegressor, PolynomialRegressorCV

random = np.random.RandomState(0)
x = random.rand(50, 1)
y = 2 * x[:, 0] + 1 + 0.5 * random.randn(50)

best = PolynomialRegressorCV(max_degree=20).fit(x, y)
lowest = best.loo_errors_.argmin() + 1
print(f"the leave-one-out error is lowest at degree {lowest}, and the search picks {best.degree_}")
print(f"the lowest error is {best.loo_errors_.min():.4f}, and the line's {best.loo_errors_[0]:.4f}")

figure, panels = plt.subplots(2, 2, figsize=(10, 6.5), layout="constrained")
*fits, errors = panels.flat
line = np.linspace(x.min(), x.max(), 2000)[:, None]
for panel, degree in zip(fits, (1, lowest, 25), strict=True):
    model = PolynomialRegressor(degree).fit(x, y)
    residual = ((model.predict(x) - y) ** 2).sum()
    print(f"degree {degree}: residual sum of squares {residual:.4f}")
    for of, opacity in (("observation", 0.15), ("mean", 0.35)):
        low, high = model.predict_interval(line, of=of).T
        panel.fill_between(line[:, 0], low, high, color="C0", alpha=opacity, label=f"95%, {of}")
    panel.plot(line, model.predict(line), color="C0")
    panel.scatter(x, y, color="black", s=12)
    panel.set(ylim=(-0.5, 5), xlabel="x", ylabel="y", title=f"degree {degree}: RSS {residual:.2f}")
fits[0].legend(loc="upper left")

degrees = range(1, len(best.loo_errors_) + 1)
errors.semilogy(degrees, best.loo_errors_, ".-")
errors.set(xlabel="degree", xticks=degrees[::2], ylabel="leave-one-out mean squared error")
errors.set_title(f"lowest at degree {lowest}")
figure.savefig("overfitting.png", dpi=90)
